"""flash_attn's private entry points: the two passes outside autograd, as ring attention needs.

Autocast does not cast their inputs.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ioattn._ops import passes
from ioattn._ops.arguments import plain_tensor
from ioattn._ops.options import Keywords, parse
from ioattn.compat.flash_attn._conventions import Length, keywords, seeded, with_empty_rows_at
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn._sequences import Sequences, attend_as_cache, offsets_of, s_dmask_of


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE, S_dmask (empty unless asked for) and rng_state, with no gradient."""
    window = window_size_left, window_size_right
    options = keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    return forward(q, k, v, None, options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` for packed sequences.

    Args:
        leftpad_k: (sequences,) how many of each sequence's first keys are padding.
        seqused_k: (sequences,) how many of its keys are in use, that padding included.
        zero_tensors: Tokens in no sequence get an LSE of -inf. Their output is always 0.
        num_splits: A hint for speed, which has no effect.
    """
    window = window_size_left, window_size_right
    options = keywords(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes)
    sequences = Sequences(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, leftpad_k, seqused_k
    )
    return forward(q, k, v, sequences, options, return_softmax, zero_tensors)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills those of dq, dk and dv that are given, and returns an empty stand-in for scratch space.

    `out` and `softmax_lse` may be those of attention over more keys than k holds. With dropout and
    no rng_state, a seed is drawn as the forward pass draws it. It has only the rounded LSE, whose
    last bit shows in float32 gradients.
    """
    window = window_size_left, window_size_right
    options = keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    )
    return backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, None, options, rng_state)


def _flash_attn_varlen_backward(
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
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for packed sequences. Tokens in no sequence always get zeros."""
    window = window_size_left, window_size_right
    options = keywords(
        dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic
    )
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, sequences, options, rng_state)


@reworded()
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences | None,
    options: Keywords,
    return_softmax: bool,
    zero_tensors: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = _constant("q", q), _constant("k", k), _constant("v", v)
    options = seeded(q, options)
    lse: Tensor | None
    if sequences is not None and sequences.need_cache():
        out, lse = attend_as_cache(q, k, v, sequences, options, out)
    else:
        run = passes.forward if out is None else partial(passes.forward_into, out)
        out, lse, *_ = run(q, k, v, parse(q, options, *offsets_of(sequences)), True)
    assert lse is not None
    lse = with_empty_rows_at(math.inf, lse)
    if zero_tensors and sequences is not None:
        token, offsets = torch.arange(q.shape[0], device=q.device), sequences.cu_seqlens_q
        lse = lse.masked_fill((token < offsets[0]) | (token >= offsets[-1]), -math.inf)
    s_dmask = s_dmask_of(q, k, sequences, options) if return_softmax else q.new_empty(0)
    seed = options["dropout_seed"]
    rng_state = q.new_zeros(2, dtype=torch.int64) if seed is None else seed
    return out, lse, s_dmask, rng_state


@reworded(lse="softmax_lse", dropout_seed="rng_state")
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    sequences: Sequences | None,
    options: Keywords,
    rng_state: Tensor | None,
) -> Tensor:
    q, k, v = _constant("q", q), _constant("k", k), _constant("v", v)
    out, dout = _constant("out", out), _constant("dout", dout)
    lse = with_empty_rows_at(-math.inf, plain_tensor("lse", lse))
    if "dropout_p" in options:
        options["dropout_seed"] = rng_state
    into = _room("dq", dq, q), _room("dk", dk, k), _room("dv", dv, v)
    parsed = parse(q, options, *offsets_of(sequences))
    passes.backward(q, k, v, out, lse, dout, parsed, into=into)
    return q.new_empty(0, dtype=torch.float32)


def _constant(name: str, tensor: Tensor) -> Tensor:
    return plain_tensor(name, tensor).detach()


def _room(name: str, gradient: Tensor | None, like: Tensor) -> Tensor:
    return torch.empty_like(like) if gradient is None else plain_tensor(name, gradient)
