"""The five functions of flash_attn's compiled extension, which xformers calls directly.

They are the entry points and `flash_attn_with_kvcache` with their arguments in another order. A
result is written to `out`, `dq`, `dk` or `dv` where that is given. Nothing has a gradient.
"""

import math

import torch
from torch import Tensor

from ioattn.compat.flash_attn._conventions import Length, keywords, with_empty_rows_at
from ioattn.compat.flash_attn._entry_points import (
    _flash_attn_backward,
    _flash_attn_varlen_backward,
    forward,
)
from ioattn.compat.flash_attn._errors import BadValue
from ioattn.compat.flash_attn._in_place import if_direct
from ioattn.compat.flash_attn._kvcache import attend_to_blocks
from ioattn.compat.flash_attn._sequences import Sequences

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
    /,
) -> list[Tensor]:
    """The output, the LSE, S_dmask and rng_state."""
    _refuse(generator)
    window = window_size_left, window_size_right
    options = keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    result, *rest = forward(q, k, v, None, options, return_softmax, out=if_direct(out, q, v, k))
    return [_delivered(result, out, q), *rest]


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
    num_splits: int = 0,
    /,
) -> list[Tensor]:
    """`fwd` for packed sequences."""
    _refuse(generator)
    window = window_size_left, window_size_right
    options = keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    sequences = Sequences(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, leftpad_k, seqused_k
    )
    direct = if_direct(out, q, v, k)
    result, *rest = forward(q, k, v, sequences, options, return_softmax, zero_tensors, direct)
    return [_delivered(result, out, q), *rest]


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
    /,
) -> list[Tensor]:
    """dq, dk, dv and an empty stand-in for scratch space."""
    _refuse(generator)
    dq, dk, dv = _room(dq, q), _room(dk, k), _room(dv, v)
    options = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap
    scratch = _flash_attn_backward(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq,
        dk,
        dv,
        *options,
        alibi_slopes,
        deterministic,
        rng_state,
    )
    return [dq, dk, dv, scratch]


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
    /,
) -> list[Tensor]:
    """`bwd` for packed sequences."""
    _refuse(generator)
    dq, dk, dv = _room(dq, q), _room(dk, k), _room(dv, v)
    scratch = _flash_attn_varlen_backward(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq,
        dk,
        dv,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size_left,
        window_size_right,
        softcap,
        alibi_slopes,
        deterministic,
        rng_state,
        zero_tensors,
    )
    return [dq, dk, dv, scratch]


def fwd_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    out: Tensor | None,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    rotary_interleaved: bool,
    num_splits: int,
    /,
) -> list[Tensor]:
    """The output and the LSE."""
    window = window_size_left, window_size_right
    result, lse = attend_to_blocks(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        (rotary_cos, rotary_sin, rotary_interleaved),
        keywords(0.0, softmax_scale, causal, window, softcap, alibi_slopes),
        True,
        new_k=k,
        new_v=v,
        page_table=block_table,
        cache_rows=cache_batch_idx,
        cache_starts=cache_leftpad,
        out=if_direct(out, q, v_cache, k_cache, k, v),
    )
    return [_delivered(result, out, q), with_empty_rows_at(math.inf, lse)]


def _refuse(generator: object) -> None:
    if generator is not None:
        raise BadValue("generator must be None; dropout draws from the device's default generator")


def _room(gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.empty_like(like) if gradient is None else gradient


def _delivered(result: Tensor, out: Tensor | None, q: Tensor) -> Tensor:
    if result is out:
        return result
    if out is None:
        if q.is_contiguous() or result.shape != q.shape:
            return result
        # xformers promises torch.compile that the output has the strides of empty_like(q).
        out = torch.empty_like(q, dtype=result.dtype)
        return result if out.stride() == result.stride() else out.copy_(result)
    if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
        raise BadValue(
            f"out is {tuple(out.shape)} of {out.dtype} on {out.device}; it must be"
            f" {tuple(result.shape)} of {result.dtype} on {result.device}"
        )
    out.detach().copy_(result)
    return out
