"""FlashAttention-3's three differentiable functions.

Callers find the options by inspection, so each signature is spelled out. The results are typed Any,
as a flag chooses between a tensor and a tuple.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ioattn._ops.arguments import integer, plain_tensor
from ioattn.compat.flash_attn._conventions import NO_WINDOW, Length, Window
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn_3._attend import attend, attend_within
from ioattn.compat.flash_attn_3._latent import with_qv
from ioattn.compat.flash_attn_3._options import descales, keywords
from ioattn.compat.flash_attn_3._sequences import Lengths


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Exact attention over a batch. The last query stands at the last key.

    The options not listed here are those of `ioattn.compat.flash_attn.flash_attn_func`.

    Args:
        q: (batch, queries, heads, dim).
        k, v: (batch, keys, kv_heads, dim), where kv_heads divides heads. v may have another dim.
        qv: Like q, with the dim of v. Its product with a key's value joins that key's score, and
            the default scale follows the sum of the two dims.
        q_descale, k_descale, v_descale: (batch, kv_heads) float32, for q, k and v of
            float8_e4m3fn. The output is then bfloat16.
        attention_chunk: If positive, the positions are cut into chunks of this many, and a query
            sees only keys of its own chunk.
        num_splits, pack_gqa, sm_margin: Hints for speed, which have no effect.
        return_attn_probs: Also return the LSE, which has no gradient.

    Returns:
        The output, or (output, LSE). The LSE is (batch, heads, queries), and -inf for a query that
        sees no key.

    Raises:
        NotImplementedError: For qv with FP8 inputs.
        RuntimeError: For a bad argument. It is also a ValueError or a TypeError.
    """
    scales = descales(q_descale, k_descale, v_descale)
    options = keywords(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic)
    return attend(with_qv(q, k, v, qv), None, scales, options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv of shape (batch, length, 3, heads, dim) or, with num_heads_q,
    (batch, length, num_heads_q + 2 * kv_heads, dim)."""
    scales = descales(q_descale, k_descale, v_descale)
    options = keywords(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic)
    return attend(_split_heads(qkv, num_heads_q), None, scales, options, return_attn_probs)


@reworded()
def _split_heads(qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    shape = tuple(plain_tensor("qkv", qkv).shape)
    if num_heads_q is None:
        if len(shape) == 4:
            raise ValueError(f"num_heads_q is missing; qkv of shape {shape} needs it")
        return (qkv,)
    heads = integer("num_heads_q", num_heads_q)
    if len(shape) == 5 and shape[3] == heads:
        return (qkv,)
    if len(shape) != 4 or not 0 < heads < shape[2] or (shape[2] - heads) % 2:
        raise ValueError(
            f"qkv has shape {shape}; with num_heads_q={heads} it must be (batch, length,"
            f" {heads} + 2 * kv_heads, dim)"
        )
    kv_heads = (shape[2] - heads) // 2
    return qkv.split_with_sizes([heads, kv_heads, kv_heads], 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Length | None,
    max_seqlen_k: Length | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` within each of many sequences that are packed end to end.

    Tokens that are not in use get zeros, and zero gradients.

    Args:
        q: (query tokens, heads, dim). The LSE is (heads, query tokens).
        k, v: (key tokens, kv_heads, dim).
        cu_seqlens_q, cu_seqlens_k: (sequences + 1,) offsets. Where one is None, its tensors are a
            padded batch, as in `flash_attn_func`.
        max_seqlen_q, max_seqlen_k: The longest lengths, which ioattn does not need.
        seqused_q, seqused_k: (sequences,) how many of each sequence's first tokens are in use. The
            last query in use stands at the last key in use.
    """
    scales = descales(q_descale, k_descale, v_descale)
    options = keywords(softmax_scale, causal, window_size, attention_chunk, softcap, deterministic)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return attend_within(*with_qv(q, k, v, qv), lengths, scales, options, return_attn_probs)
