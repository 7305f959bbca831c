"""ioattn.attention_with_cache."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from ioattn._ops.arguments import (
    autocast_dtype,
    flag,
    in_place,
    integer,
    numbers,
    plain_tensor,
    shape_of,
    wrong_type,
)
from ioattn._ops.autograd import recorded, refuse_gradients
from ioattn._ops.cache_pass import Cache, forward_with_cache, local_cache
from ioattn._ops.destination import destination
from ioattn._ops.eager import results
from ioattn._ops.float8 import E4M3, SCALES, output_dtype, scale_of
from ioattn._ops.options import Keywords, parse, spell_out_options
from ioattn._ops.shards import Shards, axes_of
from ioattn._torch import is_dtensor


class Rotary(NamedTuple):
    """Turns each pair of channels (x, y) into (x cos - y sin, x sin + y cos).

    Attributes:
        cos: (positions, pairs), float32 or of q's dtype. Channels from 2 * pairs on are left alone.
        sin: Like cos.
        interleaved: Pair c is channels 2c and 2c + 1, in place of c and c + pairs.
    """

    cos: Tensor
    sin: Tensor
    interleaved: bool = False


class SamePositionRotary(Rotary):
    """Every query takes row cache_lengths, as in flash_attn without causal or a window."""


_AnyRotary = tuple[Tensor, Tensor] | tuple[Tensor, Tensor, bool]


class _CacheKeywords(Keywords, total=False):
    """For type checkers."""

    new_k: Tensor | None
    new_v: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cache_rows: Tensor | None
    cache_starts: Tensor | None
    rotary: _AnyRotary | None
    q_scale: Tensor | float | None
    k_scale: Tensor | float | None
    v_scale: Tensor | float | None
    allow_fp8: bool
    draft_mask: Tensor | None
    shared_prefix: Tensor | int | None
    batch_invariant: bool
    out: Tensor | None


# fmt: off
@overload
def attention_with_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_lengths: Tensor | int,
    *, return_lse: Literal[False] = False, **_: Unpack[_CacheKeywords],
) -> Tensor: ...
@overload
def attention_with_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_lengths: Tensor | int,
    *, return_lse: Literal[True], **_: Unpack[_CacheKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_with_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, cache_lengths: Tensor | int,
    *, return_lse: bool = ..., return_max: bool = ..., **_: Unpack[_CacheKeywords],
) -> Any: ...
# fmt: on
@spell_out_options
def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor | int,
    *,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cache_rows: Tensor | None = None,
    cache_starts: Tensor | None = None,
    rotary: _AnyRotary | None = None,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    allow_fp8: bool = False,
    draft_mask: Tensor | None = None,
    shared_prefix: Tensor | int | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    out: Tensor | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Appends new keys and values to a KV cache in place, and attends to it. It has no gradient.

    The options are those of `attention`, but for kv_lengths. A sequence's keys are the positions
    of its row from its start up to the end of its new keys. Its own lengths set its anchor, and
    masks and bias count from its start. Their last axis is 1, or covers the longest sequence. The
    host never reads a length, so one CUDA graph serves them all if they are in a tensor: a graph
    keeps the Python numbers that it captured. Under torch.compile, Inductor appends in place too.

    Under autocast, q and the new tokens take the cache's dtype, or autocast's if the cache has 8
    bits.

    Args:
        q: (batch, queries, heads, dim).
        k_cache: (rows, capacity, kv_heads, dim), or with a page table (pages, page size, kv_heads,
            dim). It is of q's dtype or float8_e4m3fn, has any strides, and is never copied.
        v_cache: Like k_cache, with v_dim. In a latent cache it is a view of k_cache's first
            channels. v_scale is then k_scale by default, and an append takes no new_v, v_scale or
            rotary.
        cache_lengths: (batch,) int32 or int64, or one integer for all: the positions in use before
            the append. It is never advanced. A negative length marks an idle slot, which writes
            nothing and gets output 0 and LSE -inf, even with sinks.
        new_k: (batch, new tokens, kv_heads, dim), in q's dtype. They need not be as many as the
            queries, and with no queries the call only appends.
        new_v: Like new_k, with v_dim.
        page_table: (rows, pages in a row) int32 or int64. Position p lies in slot p % page size of
            page page_table[row, p // page size]. Entries that are not in use may hold anything.
        cu_seqlens_q: (sequences + 1,) int32 or int64. With it q, new_k, new_v and the results are
            packed as in `attention_varlen`, and each query brings one new key, if any does. Tokens
            in no sequence are not appended.
        cache_rows: (batch,) each sequence's row of the cache or of the page table; by default, its
            own number.
        cache_starts: (batch,) each sequence's first position. Those before it are padding.
        rotary: A Rotary, or a tuple of its fields, for q and new_k. Query t, and new key t,
            take row cache_lengths + t of the tables. It needs new_k, and changes neither tensor.
        q_scale: For a q of float8_e4m3fn, as in `attention`. The caches, new_k and new_v then have
            8 bits too. New tokens are stored as they are, and take no rotary.
        k_scale: For an 8-bit cache: a positive number, or float32 (batch, kv_heads), (kv_heads,) or
            one value, positive even for an idle slot. A stored number stands for itself times the
            scale of the sequence that reads or appends it. An append needs both scales, and a call
            that only reads takes 1 for a missing one. An append rounds to the nearest, ties to
            even, keeps NaN, and cuts off values beyond 448 times the scale. Attention sees the new
            tokens as they were stored.
        v_scale: The same for the values.
        allow_fp8: No call with a cache gains by it, as it would quantise the whole cache anew. Give
            the cache and q 8 bits instead.
        draft_mask: Bool, broadcast to (batch, queries, queries), as for a tree of speculative
            tokens. A query sees all keys before its sequence's last `queries`, and of those the
            ones marked, as far as the other masks allow. It needs no causal. With packed queries,
            its last two axes are each 1 or cover the longest sequence, and a sequence uses their
            first entries.
        shared_prefix: An integer, or an int32 or int64 tensor with no axes. It promises that all
            sequences' first so many positions lie in the same slots, so that a GPU can read them
            once, and changes only speed and rounding. Positions count from the row's start,
            whatever cache_starts says. A sequence may be shorter than the prefix, or idle.
        batch_invariant: Makes a sequence's results bitwise the same whatever else is in the batch,
            wherever its keys lie, and whether or not the queries are packed. Dropout's bits still
            follow its place in the batch. It can cost speed: the CPU then never splits a sequence's
            keys among threads, and a GPU splits them only under one query, or under at most 16
            over the heads of a group.

    Returns:
        The output, and with return_lse also the LSE, shaped as those of `attention` or, if
        packed, of `attention_varlen`.

    Raises:
        TypeError, ValueError: For a bad argument, which the message names. On a GPU, a bad length,
            row, start, page id or tensor of scales, or an append that does not fit, raises only
            under IOATTN_CHECK=1. Otherwise the queries that it touches get NaN. The same goes for
            two appends to one slot, except that unchecked they leave its content unspecified, and
            for a prefix that is not shared, which unchecked gives unspecified results.
    """
    q = plain_tensor("q", q)
    k_cache, v_cache = in_place("k_cache", k_cache), in_place("v_cache", v_cache)
    new_k, new_v = _optional("new_k", new_k), _optional("new_v", new_v)
    if dtype := autocast_dtype(q):  # A cache cannot be cast, so the tokens follow it.
        dtype = dtype if k_cache.dtype.itemsize == 1 else k_cache.dtype
        q, new_k, new_v = q.to(dtype), _cast(new_k, dtype), _cast(new_v, dtype)
    cos, sin, interleaved = (None, None, False) if rotary is None else _rotary(rotary, q)
    parsed = parse(q, options, cu_seqlens_q)
    if out is not None:
        out = destination("attention_with_cache", out)
    cache = Cache(
        k_cache,
        v_cache,
        _lengths(cache_lengths, q, parsed.get("cu_seqlens_q")),
        new_k,
        new_v,
        _optional("page_table", page_table),
        _optional("cache_rows", cache_rows),
        _optional("cache_starts", cache_starts),
        cos,
        sin,
        interleaved,
        None if k_scale is None else scale_of("k_scale", k_scale, q),
        None if v_scale is None else scale_of("v_scale", v_scale, q),
        isinstance(rotary, SamePositionRotary),
        _optional("draft_mask", draft_mask),
        *_prefix(shared_prefix),
        None if q_scale is None else scale_of("q_scale", q_scale, q),
        output_dtype(out) if q.dtype is E4M3 else None,
    )
    if recorded(torch.is_grad_enabled()):
        _refuse_gradients(q, cache, parsed)
    flag("allow_fp8", allow_fp8)
    if flag("return_max", return_max):
        parsed["return_max"] = True
    flags = flag("batch_invariant", batch_invariant), flag("return_lse", return_lse)
    if type(q) is not Tensor and is_dtensor(q):
        of_q, of_k, of_out, _ = axes_of(parsed)
        shards = Shards(q, of_q)
        local = shards.local("q", q, of_q), local_cache(shards, cache, of_k), shards.options(parsed)
        found = forward_with_cache(*local, *flags, shards.destination(out, of_out))
        return shards.results(results(*found), parsed, out)
    return results(*forward_with_cache(q, cache, parsed, *flags, out))


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return tensor.to(dtype) if tensor is not None and autocast_dtype(tensor) else tensor


def _optional(name: str, tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else plain_tensor(name, tensor)


def _rotary(rotary: object, q: Tensor) -> tuple[Tensor, Tensor, bool]:
    allowed = "an ioattn.Rotary, or a tuple (cos, sin) or (cos, sin, interleaved)"
    if not isinstance(rotary, (tuple, list)):
        wrong_type("rotary", rotary, allowed)
    if len(rotary) not in (2, 3):
        raise ValueError(f"rotary has length {len(rotary)}; it must be {allowed}")
    interleaved = len(rotary) == 3 and flag("rotary.interleaved", rotary[2])
    return numbers("rotary.cos", rotary[0], q), numbers("rotary.sin", rotary[1], q), interleaved


def _prefix(prefix: Tensor | int | None) -> tuple[int, Tensor | None]:
    """The number and the tensor, of which at most one counts."""
    if prefix is None:
        return 0, None
    if isinstance(prefix, Tensor):
        return 0, plain_tensor("shared_prefix", prefix)
    return integer("shared_prefix", prefix, "a torch.Tensor or a 64-bit integer"), None


def _lengths(lengths: Tensor | int, q: Tensor, offsets: Tensor | None) -> Tensor:
    """A number becomes a tensor by a fill. A copy from the host would synchronise."""
    if isinstance(lengths, Tensor):
        return plain_tensor("cache_lengths", lengths)
    length = integer("cache_lengths", lengths, "a torch.Tensor or a 64-bit integer")
    count = shape_of(q, 4)[0] if offsets is None else max(offsets.numel() - 1, 0)
    return q.new_full((count,), length, dtype=torch.int64)


def _refuse_gradients(q: Tensor, cache: Cache, options: Any) -> None:
    names = "k_cache", "v_cache", "new_k", "new_v", *SCALES
    tensors = {"q": q, "rotary.cos": cache.cos, "rotary.sin": cache.sin}
    tensors |= {name: getattr(cache, name) for name in names}
    refuse_gradients("attention_with_cache", tensors, options, "train with ioattn.attention")
