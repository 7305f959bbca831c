"""flash_attn_with_kvcache."""

import math
from typing import Any

import torch
from torch import Tensor

from ioattn._api.cache import Rotary, SamePositionRotary, attention_with_cache
from ioattn._ops.options import Keywords
from ioattn.compat.flash_attn._conventions import (
    Window,
    keywords,
    tensor_of_rank,
    with_empty_rows_at,
)
from ioattn.compat.flash_attn._errors import reworded

#: The names that flash_attn 2 and 3 share for ioattn's arguments.
CACHE_WORDS = {
    "new_k": "k",
    "new_v": "v",
    "cache_lengths": "cache_seqlens",
    "cache_rows": "cache_batch_idx",
    "cache_starts": "cache_leftpad",
}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, and attends to them. The results have no gradient.

    The options not listed here are those of `flash_attn_func`. Unlike flash_attn's, it takes
    block_table together with cache_batch_idx or cache_leftpad, a negative cache_seqlens as an idle
    slot, and rotary tables in float32 or of any width that fits the head.

    Args:
        q: (batch, queries, heads, dim).
        k_cache, v_cache: (rows, capacity, kv_heads, dim), or with block_table (pages, page size,
            kv_heads, dim).
        k, v: (batch, new tokens, kv_heads, dim). Token t goes to position cache_seqlens + t.
        rotary_cos, rotary_sin: (positions, pairs). They turn q and k. Without causal or a window,
            every query takes the position of the first new token. A window counts even if it is as
            long as the cache.
        cache_seqlens: (batch,) or one integer: the positions in use before the append. It is not
            advanced. None stands for the whole cache.
        cache_batch_idx: (batch,) each sequence's row.
        cache_leftpad: (batch,) each sequence's first position.
        block_table: (batch, pages in a row).
        rotary_interleaved: Pair c is channels 2c and 2c + 1, in place of c and c + pairs.
        num_splits: A hint for speed, which has no effect: ioattn divides the keys itself.

    Returns:
        The output; with return_softmax_lse also the LSE, (batch, heads, queries).
    """
    options = keywords(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = attend_to_blocks(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        (rotary_cos, rotary_sin, rotary_interleaved),
        options,
        return_softmax_lse,
        new_k=k,
        new_v=v,
        page_table=block_table,
        cache_rows=cache_batch_idx,
        cache_starts=cache_leftpad,
    )
    return (result[0], with_empty_rows_at(math.inf, result[1])) if return_softmax_lse else result


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    rotary: tuple[Tensor | None, Tensor | None, bool],
    options: Keywords,
    with_lse: bool,
    **tensors: Any,
) -> Any:
    """attention_with_cache under flash_attn's rules for missing lengths and rotary positions."""
    if lengths is None:
        if tensors["new_k"] is not None:
            raise ValueError("cache_lengths is missing; new_k needs it")
        lengths = _capacity(k_cache, tensors["page_table"])
    cos, sin, interleaved = rotary
    if cos is not None and sin is not None:
        # The only mask function here is FlashAttention-3's attention_chunk.
        advance = options["causal"] or "window" in options or "mask_mod" in options
        tensors["rotary"] = (Rotary if advance else SamePositionRotary)(cos, sin, bool(interleaved))
    elif cos is not None or sin is not None:
        raise ValueError("rotary_cos and rotary_sin must be given together")
    with torch.no_grad():
        return attention_with_cache(
            q, k_cache, v_cache, lengths, return_lse=bool(with_lse), **tensors, **options
        )


attend_to_blocks = reworded(**CACHE_WORDS, page_table="block_table")(attend_to_cache)


def _capacity(k_cache: Tensor, page_table: Tensor | None) -> int:
    slots = tensor_of_rank("k_cache", k_cache, "rows or pages", "slots", "heads", "dim").shape[1]
    if page_table is None:
        return slots
    return slots * tensor_of_rank("page_table", page_table, "batch", "pages in a row").shape[1]
