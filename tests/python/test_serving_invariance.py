"""What must change no bit of a server's results."""

import math

import pytest
import torch

from accuracy import assert_identical
from cache_harness import (
    cache_call,
    decode,
    draft_trees,
)
from serving_harness import (
    DEVICE,
    MIXED,
    PREFIX,
    SHARING,
    check,
    grouped,
    options_for,
    packed_call,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]


@pytest.mark.parametrize(
    ("features", "float8", "group"),
    [("causal", False, 4), ("causal", True, 7), ("causal-window", False, 1), ("drafts", False, 16)],
)
@pytest.mark.parametrize("own", [(5000, 1), (3000, 4), (6000, 17), (700, 130), (0, 300)], ids=str)
def test_batch_invariance(own, features, float8, group):
    shape = {"float8": float8, "own_scales": True, **grouped(group)}
    (length, queries), tree = own, draft_trees(1, 300, DEVICE)

    def bits(call, n, size):
        options = {"draft_mask": tree[:, :size, :size]}
        options = options if features == "drafts" else options_for(features, [own])
        return decode(call, batch_invariant=True, **options).of_sequence(call, n)

    def in_a_batch(lengths, n, **more):
        seeds = [0 if i == n else 1 + i for i in range(len(lengths))]
        call = cache_call(lengths, DEVICE, queries=queries, seeds=seeds, **shape, **more)
        return bits(call, n, queries)

    alone = in_a_batch([length], 0)
    assert alone.out.isfinite().all()
    assert_identical(in_a_batch([length], 0, page_size=5, room=50_000), alone, "paged")
    assert_identical(in_a_batch([3] * 40 + [length, 7000], 40, page_size=64), alone, "in a crowd")
    padded = in_a_batch([length + 21], 0, page_size=16, starts=[21])
    assert_identical(padded, alone, "after padding")
    call = packed_call([*MIXED, own], seeds=range(len(MIXED), -1, -1), **shape)
    assert_identical(bits(call, len(MIXED), 300), alone, "in a mixed batch")


def test_pages_do_not_decide_which_rows_a_nan_reaches():
    def reached(page_size):
        call = packed_call([(0, 256)], page_size=page_size)
        call["new_v"][100] = math.nan
        return decode(call, causal=True, batch_invariant=True).out.isnan()

    assert torch.equal(reached(16), reached(5))


def test_an_idle_slots_queries_change_no_bit_of_those_that_share_a_prefix():
    call = cache_call([2000, -1, 2000, 2000, 2000], DEVICE, page_size=16, prefix=1024)
    expected = check(call, causal=True)
    call["q"][1] *= 1e6
    assert_identical(decode(call, causal=True), expected)


@pytest.mark.parametrize("queries", [1, 8])
def test_an_idle_slot_may_have_any_scale(queries):
    call = cache_call([500, -1], DEVICE, queries=queries, float8=True, own_scales=True)
    expected = check(call, causal=True)
    call["k_scale"][1] = call["v_scale"][1] = 0
    assert_identical(decode(call, causal=True), expected)


@pytest.mark.parametrize("power", [-80, 80])
def test_queries_beyond_the_range_of_fp16_on_an_8_bit_cache(power):
    call = cache_call([700, 90], DEVICE, float8=True, new=0)
    expected = check(call, scale=0.125)
    call["q"] *= 2.0**power
    assert_identical(decode(call, scale=0.125 / 2.0**power), expected)


def test_a_shared_prefix_leaves_invariant_bits_alone():
    call, options = packed_call(SHARING, prefix=PREFIX), {"causal": True, "batch_invariant": True}
    assert_identical(check(call, **options), decode(call | {"shared_prefix": None}, **options))


@pytest.mark.parametrize(
    ("sequences", "prefix"), [(MIXED, 0), (SHARING, PREFIX)], ids=["mixed", "prefix"]
)
def test_repeats_give_the_same_bits(sequences, prefix):
    call = packed_call([*sequences, (12_000, 40)], prefix=prefix)
    expected = check(call, causal=True)
    for results in [decode(call, causal=True) for _ in range(100)]:
        assert_identical(results, expected)
