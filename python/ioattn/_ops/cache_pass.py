"""The pass over a cache, directly or as an operator."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ioattn._native import _core
from ioattn._ops.arguments import allocate
from ioattn._ops.destination import copied_to, refuse_overlap
from ioattn._ops.float8 import SCALES, with_dtype
from ioattn._ops.operators import (
    Results,
    define,
    expect_alike,
    or_empty,
    slice_by_slice,
)
from ioattn._ops.options import Options, rank_of
from ioattn._ops.passes import new_outputs, with_prepared_blocks
from ioattn._ops.schema import (
    OPTION_COUNT,
    OPTIONS_SCHEMA,
    flatten,
    is_extended,
    unflatten,
    with_extensions,
)
from ioattn._ops.shards import Shards, refuse_dtensors
from ioattn._torch import dispatched


class Cache(NamedTuple):
    """In the order of the binding, which lacks the last. The operators take the last six after the
    options."""

    k_cache: Tensor
    v_cache: Tensor
    cache_lengths: Tensor
    new_k: Tensor | None
    new_v: Tensor | None
    page_table: Tensor | None
    cache_rows: Tensor | None
    cache_starts: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    k_scale: Tensor | None
    v_scale: Tensor | None
    same_query_position: bool = False
    draft_mask: Tensor | None = None
    shared_prefix: int = 0
    shared_prefix_tensor: Tensor | None = None
    q_scale: Tensor | None = None
    out_dtype: torch.dtype | None = None  # It is given if q has 8 bits.


#: So many fields come before the options.
_EARLY = Cache._fields.index("same_query_position")
#: These arguments follow the options, and come before those of an extended operator.
_LATER = {
    "same_query_position": "bool same_query_position=False",
    "version": "int version=1",
    "draft_mask": "Tensor? draft_mask=None",
    "shared_prefix": "SymInt shared_prefix=0",
    "shared_prefix_tensor": "Tensor? shared_prefix_tensor=None",
    "q_scale": "Tensor? q_scale=None",
    "out_dtype": "ScalarType? out_dtype=None",
}
#: The format version of the calls that are made now. A program that has none is of version 1.
_VERSION = 2


def forward_with_cache(
    q: Tensor,
    cache: Cache,
    options: Options,
    batch_invariant: bool,
    with_lse: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, the LSE and the rows' largest scores."""
    if not (dispatched() or q.is_meta):
        if out is not None:
            refuse_overlap(out, {"q": q, **cache._asdict(), **options})
            increment_version(out)
        return _run(q, cache, options, batch_invariant, with_lse, out)
    operators = _read_operators if cache.new_k is None else _append_operators
    operator = operators[int(is_extended(options))]
    flat = flatten(options)
    flat[OPTION_COUNT:OPTION_COUNT] = cache.same_query_position, _VERSION, *cache[_EARLY + 1 :]
    result, lse, *more = operator(q, *cache[:_EARLY], batch_invariant, with_lse, *flat)
    largest = more[0] if "return_max" in options else None
    return copied_to(out, result), lse if with_lse else None, largest


def local_cache(shards: Shards, cache: Cache, of_new_keys: str) -> Cache:
    """This rank's part, whose k_cache and v_cache share the whole's memory."""
    if shards.divides("b") and not (cache.page_table is None and cache.cache_rows is None):
        raise ValueError(
            "q is sharded by batch, but a page_table or cache_rows may point to any rank's memory;"
            " shard by head, or pass each rank's own tensors with to_local()"
        )
    shards.require_groups("k_cache", cache.k_cache, "b.g.")
    broadcast = {**dict.fromkeys(SCALES, "bg"), "draft_mask": "b.."}
    axes = {"cache_lengths": "b", "cache_starts": "b", **broadcast}
    axes.update(k_cache="b.g.", v_cache="b.g.", new_k=of_new_keys, new_v=of_new_keys)
    parts: list[Any] = [
        shards.local(name, x, axes.get(name, ""), name in broadcast, name.endswith("_cache"))
        if isinstance(x, Tensor)
        else x
        for name, x in zip(Cache._fields, cache, strict=True)
    ]
    return Cache(*parts)


def _run(
    q: Tensor,
    cache: Cache,
    options: Options,
    batch_invariant: bool,
    with_lse: bool,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    out, lse, _, largest = new_outputs(
        _like(q, cache), cache.v_cache, options, with_lse, False, out
    )
    options = with_prepared_blocks({**options, "batch_invariant": batch_invariant})
    k_cache, v_cache, lengths = cache[:3]
    try:
        _core.forward_with_cache(
            q, k_cache, v_cache, lengths, out, lse, options, allocate, *cache[3:-1], largest
        )
    except ValueError:
        refuse_dtensors({"out": out, **cache._asdict(), **options})
        raise
    if cache.new_k is not None:
        increment_version(cache[:2])
    return out, lse, largest


def _like(q: Tensor, cache: Cache) -> Tensor:
    return q if cache.out_dtype is None else with_dtype(q, cache.out_dtype)


def unpack(arguments: tuple[Any, ...]) -> tuple[Cache, Options, bool, bool]:
    """An operator's arguments after q. The flags are batch_invariant and with_lse."""
    batch_invariant, with_lse, *flat = arguments[_EARLY:]
    later = dict(zip(_LATER, flat[OPTION_COUNT:], strict=False))
    del flat[OPTION_COUNT : OPTION_COUNT + len(_LATER)]
    version = later.pop("version", 1)
    cache, options = Cache(*arguments[:_EARLY], **later), unflatten(flat)
    if version == 1:
        cache = _from_version_1(cache, options)
    return cache, options, batch_invariant, with_lse


def _from_version_1(cache: Cache, options: Options) -> Cache:
    """There the queries advanced only under causal or a window, and a missing scale was 1."""
    advance = options["causal"] or "left" in options or "right" in options
    cache = cache._replace(same_query_position=not advance)
    if cache.k_cache.dtype is not torch.float8_e4m3fn:
        return cache
    k_scale, v_scale = (
        cache.k_cache.new_ones(1, dtype=torch.float32) if scale is None else scale
        for scale in (cache.k_scale, cache.v_scale)
    )
    return cache._replace(k_scale=k_scale, v_scale=v_scale)


def _kernel(appends: bool, count: int, q: Tensor, *arguments: Any) -> Results:
    """It has `count` results."""
    cache, *others = unpack(arguments)
    if cache.new_k is not None and not appends:
        raise ValueError("new_k is given; only the operator append_and_attend writes to a cache")
    return or_empty(q, _run(q, cache, *others)[:count])  # type: ignore[arg-type]


def _fake_kernel(count: int, q: Tensor, *arguments: Any) -> Results:
    cache, options, _, with_lse = unpack(arguments)
    expect_alike(rank_of(options), q, 4, k_cache=cache.k_cache, v_cache=cache.v_cache)
    out, lse, _, largest = new_outputs(_like(q, cache), cache.v_cache, options, with_lse)
    return or_empty(q, (out, lse, largest)[:count])


def _define(name: str, appends: bool, extended: bool) -> Any:
    caches = (
        "Tensor(a!) k_cache, Tensor(b!) v_cache" if appends else "Tensor k_cache, Tensor v_cache"
    )
    options = ", ".join([OPTIONS_SCHEMA, *_LATER.values()])
    count = 3 if extended else 2
    operator = define(
        f"{name}_extended" if extended else name,
        f"(Tensor q, {caches}, Tensor cache_lengths, Tensor? new_k, Tensor? new_v,"
        " Tensor? page_table, Tensor? cache_rows, Tensor? cache_starts, Tensor? cos, Tensor? sin,"
        " bool interleaved, Tensor? k_scale, Tensor? v_scale, bool batch_invariant, bool with_lse,"
        f" {with_extensions(options) if extended else options})",
        count,
        partial(_kernel, appends, count),
        partial(_fake_kernel, count),
        mutates=("k_cache", "v_cache") if appends else (),
    )
    if not appends:
        operator.register_vmap(partial(slice_by_slice, operator))
    return operator


#: Each is a pair: the plain operator, and the extended one.
_read_operators = [_define("attention_with_cache", False, extended) for extended in (False, True)]
_append_operators = [_define("append_and_attend", True, extended) for extended in (False, True)]
