"""flash_attn_with_kvcache, and the schedule that its callers may prepare."""

from typing import Any

import torch
from torch import Tensor

from ioattn._ops.options import Keywords
from ioattn.compat.flash_attn._conventions import NO_WINDOW, Length, Window
from ioattn.compat.flash_attn._errors import BadValue, reworded
from ioattn.compat.flash_attn._kvcache import CACHE_WORDS, attend_to_cache
from ioattn.compat.flash_attn_3._latent import cache_with_qv
from ioattn.compat.flash_attn_3._options import DESCALE_WORDS, keywords, refuse


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to them. The results have no gradient.

    The options not listed here are those of `flash_attn_func`, or of the function of this name in
    `ioattn.compat.flash_attn`, whose block_table is page_table here.

    Args:
        qv: It needs v_cache and k_cache to be the first and the last channels of one tensor, and
            takes no rotary tables. torch.compile breaks its graph to check that.
        cu_seqlens_q: (sequences + 1,) offsets, with which q is (tokens, heads, dim) and the LSE is
            (heads, tokens).
        cu_seqlens_k_new: The offsets of k and v, which are packed if q is. It must be the same
            tensor as cu_seqlens_q, since each query brings one new key.
        k_descale, v_descale: (batch, kv_heads) float32, for caches of float8_e4m3fn. An append of
            16 bits or more divides by the descales, and needs both.
        q_descale: The same for a q of float8_e4m3fn. k and v then have 8 bits too, and are
            stored as they are.
        max_seqlen_q, scheduler_metadata: Hints for speed, which have no effect.

    Returns:
        The output; with return_softmax_lse also the LSE, and two empty tensors in place of
        FlashAttention-3's scratch space.

    Raises:
        NotImplementedError: For rotary_seqlens, qv with FP8 or separate caches, or new keys that
            are not packed as the queries are.
    """
    if rotary_seqlens is not None:
        refuse("rotary_seqlens", "a token's rotary position is its position in the cache")
    result = attend_to_pages(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        (rotary_cos, rotary_sin, rotary_interleaved),
        keywords(softmax_scale, causal, window_size, attention_chunk, softcap),
        return_softmax_lse,
        cu_seqlens_k_new,
        qv,
        new_k=k,
        new_v=v,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cache_rows=cache_batch_idx,
        cache_starts=cache_leftpad,
        q_scale=q_descale,
        k_scale=k_descale,
        v_scale=v_descale,
    )
    return with_scratch(*result) if return_softmax_lse else result


@reworded(**CACHE_WORDS, **DESCALE_WORDS)
def attend_to_pages(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    rotary: tuple[Tensor | None, Tensor | None, bool],
    options: Keywords,
    with_lse: bool,
    cu_seqlens_k_new: Tensor | None,
    qv: Tensor | None,
    **tensors: Any,
) -> Any:
    """attend_to_cache, less what this layer does not serve."""
    if tensors["new_k"] is None and cu_seqlens_k_new is not None:
        raise BadValue("cu_seqlens_k_new is given, but there is no k")
    if tensors["new_k"] is not None and cu_seqlens_k_new is not tensors["cu_seqlens_q"]:
        refuse(
            "a cu_seqlens_k_new other than cu_seqlens_q",
            "each packed query brings one new key, so pass the same tensor for both",
        )
    if tensors["k_scale"] is not None and tensors["v_scale"] is None and tensors["new_k"] is None:
        tensors["v_scale"] = 1.0  # Even in a latent cache.
    if qv is not None:
        new = tensors["new_k"], tensors.pop("new_v")
        q, k_cache, tensors["new_k"] = cache_with_qv(q, k_cache, v_cache, *new, qv)
    return attend_to_cache(q, k_cache, v_cache, lengths, rotary, options, with_lse, **tensors)


def with_scratch(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """FlashAttention-3 also returns its splits' partial results, which are empty without splits."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor, since ioattn schedules the work within each call."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
