"""Inputs that broke other libraries' caches. Every call here has NaN in the slots that are not in
use, and garbage in the page table's entries that are not."""

import math

import pytest
import torch

from accuracy import assert_accurate, assert_identical, assert_no_faults, fault
from cache_harness import (
    GARBAGE,
    assert_decoded,
    bits,
    cache_call,
    check_cache,
    copy_to,
    decode,
)
from harness import Shape, logits, random_inputs
from test_cache import each_cache, each_width
from test_layouts import each_layout

CACHES = ["k_cache", "v_cache"]


@each_width
@pytest.mark.parametrize("page_size", [None, 1, 5, 16, 256])
def test_unused_memory(device, page_size, float8):
    """Lengths and starts on either side of every tile's edge."""
    lengths = [0, 1, 14, 15, 16, 31, 62, 63, 64, 127, 128, 255, 256, 300]
    starts = [0, 1, 3, 0, 16, 1, 17, 63, 15, 64, 65, 127, 129, 257]
    shape = {"page_size": page_size, "float8": float8, "room": 70, "shuffled": True}
    check_cache(cache_call(lengths, device, **shape))
    check_cache(cache_call(lengths, device, starts=starts, new=0, **shape))


@pytest.mark.parametrize("queries", [1, 20])
def test_pages_behind_the_window_may_be_freed(device, queries):
    call = cache_call([300, 228], device, queries=queries, page_size=16)
    options = {"causal": True, "window": (100, 0)}
    expected = check_cache(copy_to(device, call), **options)
    for row, freed in enumerate([200 // 16, 128 // 16]):
        for name in CACHES:
            call[name][call["page_table"][row, :freed].long()] = math.nan
        call["page_table"][row, :freed] = torch.tensor(GARBAGE * 3)[:freed]
    assert_identical(decode(call, **options), expected)


@each_cache
def test_rows_with_no_key(device, page_size):
    """An idle slot has no sink either."""
    shape = {"queries": 3, "page_size": page_size, "starts": [0, 0, 0, 9, 50, 0]}
    lengths, sinks = [0, -1, 1, 9, 20, -(2**31)], logits((8,), device).detach()
    for options in [{"causal": True}, {"sinks": sinks}]:
        check_cache(cache_call(lengths, device, new=0, **shape), **options)
        check_cache(cache_call(lengths, device, new=1, **shape), **options)


def test_empty_tensors(device):
    check_cache(cache_call([5, 9], device, queries=0, new=2))
    check_cache(cache_call([5, 9], device, queries=[0, 0]))
    call = cache_call([0, 0], device, new=0)
    check_cache(call | {name: call[name][:, :0] for name in CACHES})
    out, lse = decode({name: x[:0] for name, x in cache_call([5], device).items()})
    assert (out.shape, lse.shape) == ((0, 1, 8, 128), (0, 8, 1))


@each_layout
@each_cache
def test_any_strides(device, place, page_size):
    """An append reaches the caller's memory, and nothing beside it."""
    call = cache_call([70, 3, 40], device, queries=2, page_size=page_size, pairs=32)
    for name in ["q", "new_k", "new_v", *CACHES]:
        call[name] = place(call[name]).copy_(call[name])
    check_cache(call, causal=True)
    for cache in (call[name] for name in CACHES):
        buffer = cache.new_empty(0).set_(cache.untyped_storage())
        assert int((~buffer.isnan()).sum()) == int((~cache.isnan()).sum())


def test_keys_and_values_in_one_tensor(device):
    call = cache_call([70, 3, 40], device, page_size=16)
    both = torch.stack([call[name] for name in CACHES], dim=1)
    table = call["page_table"].mT.contiguous().mT
    lengths = call["cache_lengths"].repeat_interleave(2)[::2]
    views = dict(zip(CACHES, both.unbind(1), strict=True))
    check_cache(call | views | {"page_table": table, "cache_lengths": lengths})


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("paged", [False, True], ids=["rows", "pages"])
def test_batch_stride_of_2_to_the_30(device, paged):
    """The caches share 9 GB of address space, nearly all of it untouched."""
    call = cache_call([100, 129, 7, 64, 128], device)
    if paged:
        call = {name: x.flip(0) if name in CACHES else x for name, x in call.items()}
        call["page_table"] = torch.arange(4, -1, -1, device=device)[:, None]
    shape, room = call["k_cache"].shape, call["k_cache"][0].numel()
    buffer = call["q"].new_empty(2**32 + 2 * room)
    for slot, name in enumerate(CACHES):
        strides = 2**30, *call[name].stride()[1:]
        call[name] = buffer.as_strided(shape, strides, slot * room).copy_(call[name])
    check_cache(call)


@pytest.mark.parametrize("paged", [False, True], ids=["rows", "pages"])
def test_batch_of_65536(device, paged):
    batch, keys, dim = 65_536, 8, 64 if device == "cuda" else 4
    inputs = random_inputs(Shape(batch, 1, keys, heads=2, kv_heads=1, dim=dim), device)
    entry, position = torch.arange(batch, device=device), torch.arange(keys, device=device)
    lengths = entry * 5 % 7
    call = {"q": inputs.q, "cache_lengths": lengths}
    if paged:
        call["page_table"] = torch.arange(2 * batch, device=device).view(batch, 2)

    def cache_of(x, counts):
        cache = x.masked_fill((position >= counts[:, None])[..., None, None], math.nan)
        return cache.view(-1, keys // 2, 1, dim) if paged else cache

    for x, whole in zip("kv", inputs[1:3], strict=True):
        call |= {f"{x}_cache": cache_of(whole, lengths), f"new_{x}": whole[entry, lengths, None]}
    out, lse = decode(call)
    appended = [cache_of(whole, lengths + 1) for whole in inputs[1:3]]
    assert_no_faults(map(fault, CACHES, (call[name] for name in CACHES), appended))
    assert out.isfinite().all()
    assert lse.isfinite().all()
    sample = entry.flip(0)[::37]
    few = inputs.map(lambda tensor: tensor[sample])
    assert_accurate((out[sample], lse[sample], *[None] * 3), few, kv_lengths=lengths[sample] + 1)


@pytest.mark.parametrize("room", [0, 5000])
@pytest.mark.parametrize("lengths", [[256, 256], [256, 1], [1023, 4096], [0, 2500]], ids=str)
def test_split_keys(device, lengths, room):
    """The host knows only the capacity, so some of the pieces are empty."""
    call = cache_call(lengths, device, heads=4, kv_heads=1, dim=32, page_size=256, room=room)
    check_cache(call, apart=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_split_keys_with_scores_far_apart(device, sign):
    """One piece holds all of the weight, and the others' shares underflow."""
    call = cache_call([3000, 3000], device, heads=4, kv_heads=1, dim=32, new=0)
    call["q"].fill_(sign)
    call["k_cache"][0, 5] = call["k_cache"][1, 2990] = 40
    check_cache(call, scale=float(sign))


@each_width
@each_cache
def test_long_sequence_among_short_ones(device, page_size, float8):
    long, dim = (100_000, 128) if device == "cuda" else (10_000, 16)
    shape = {"heads": 4, "kv_heads": 1, "dim": dim, "page_size": page_size, "float8": float8}
    call = cache_call([3, long, -1, 700, long // 3, 0], device, queries=2, **shape)
    check_cache(call, causal=True, apart=True)


@each_cache
def test_append_that_just_fits(device, page_size):
    check_cache(cache_call([62, 5, 62], device, queries=2, page_size=page_size, room=0))


# Each spoils the middle one of three sequences of 40 keys, in rows of 48:
# (page size, new tokens, argument, index, value).
FAULTS = {
    "full": (None, 1, "cache_lengths", 1, 48),
    "room-for-some": (None, 4, "cache_lengths", 1, 46),
    "full-table": (16, 1, "cache_lengths", 1, 48),
    "too-long-to-read": (None, 0, "cache_lengths", 1, 49),
    "length-that-wraps": (16, 4, "cache_lengths", 1, 2**31 - 1),
    "length-beyond-32-bits": (None, 1, "cache_lengths", 1, 2**32 + 5),
    "row-past-the-end": (None, 1, "cache_rows", 1, 3),
    "negative-row": (16, 1, "cache_rows", 1, -1),
    "negative-start": (None, 1, "cache_starts", 1, -1),
    "read-past-the-pages": (16, 0, "page_table", (1, 1), 11),
    "read-negative-page": (16, 0, "page_table", (1, 0), -1),
    "read-page-beyond-32-bits": (16, 0, "page_table", (1, 2), 2**32),
    "write-past-the-pages": (16, 1, "page_table", (1, 2), 11),
    "write-negative-page": (16, 1, "page_table", (1, 2), -1),
}


def faulty_call(kind, device):
    """The call, and the buffers in whose middle its caches lie."""
    page_size, new, name, index, value = FAULTS[kind]
    shape = {"page_size": page_size, "new": new, "room": 8 - new, "integers": torch.int64}
    call = cache_call([40] * 3, device, starts=[0] * 3, **shape)
    assert len(call["k_cache"]) == (11 if page_size else 3)
    call["cache_rows"] = torch.arange(3, device=device)
    call[name][index] = value
    guard = torch.ones_like(call["k_cache"][:1])
    buffers = [torch.cat([guard, call[cache], guard]) for cache in CACHES]
    return call | {cache: x[1:-1] for cache, x in zip(CACHES, buffers, strict=True)}, buffers


@pytest.mark.parametrize("kind", FAULTS)
def test_checked_fault_raises_and_writes_nothing(device, monkeypatch, kind):
    if device == "cuda":
        monkeypatch.setenv("IOATTN_CHECK", "1")
    call, buffers = faulty_call(kind, device)
    before = [buffer.clone() for buffer in buffers]
    _, _, name, _, value = FAULTS[kind]
    with pytest.raises(ValueError, match=rf"^{name} has {value} at index \(?1"):
        decode(call)
    assert_no_faults(map(fault, CACHES, map(bits, buffers), map(bits, before)))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FAULTS)
def test_unchecked_fault_gives_nan_and_spares_the_rest(monkeypatch, kind):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    call, buffers = faulty_call(kind, "cuda")
    before = copy_to("cpu", call)
    results = decode(call)
    assert results.out[1].isnan().all()
    assert results.lse[1].isnan().all()
    assert all((buffer[[0, -1]] == 1).all() for buffer in buffers)
    # In all else it is as if that sequence were idle.
    results.out[1], results.lse[1], before["cache_lengths"][1] = 0, -math.inf, -1
    assert_decoded(results, before, call)


@pytest.mark.gpu
def test_checks_let_garbage_in_unused_entries_pass(monkeypatch):
    monkeypatch.setenv("IOATTN_CHECK", "1")
    check_cache(cache_call([70, -1, 3], "cuda", page_size=16, room=50, shuffled=True))
