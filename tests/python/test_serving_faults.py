"""Bad pages, lengths and masks in a server's calls, which give NaN only where they apply."""

import pytest

from cache_harness import (
    assert_decoded,
    copy_to,
    decode,
    draft_trees,
)
from serving_harness import DEVICE, PREFIX, SHARING, packed_call
from test_cache import each_width

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]


def assert_only_these_are_nan(changes, call, first_rows, **options):
    """Under those changes to a good call that appends nothing.

    `first_rows` has, for each faulty sequence, the first of its queries that must be NaN.
    """
    before = copy_to("cpu", call)
    results, good = decode(call | options | changes), decode(call, **options)
    for n, first in first_rows.items():
        out, lse = results.of_sequence(call, n)
        assert out[first:].isnan().all(), n
        assert lse[:, first:].isnan().all(), n
        for part, values in zip((out, lse), good.of_sequence(call, n), strict=True):
            part.copy_(values)
    assert_decoded(results, before, call, apart=True, **options)


@each_width
@pytest.mark.parametrize("page_size", [1, 5, 16, 256])
def test_a_bad_page_gives_nan_to_the_queries_that_read_it(page_size, float8):
    sequences = [(900, 300), (600, 1), (700, 700), (800, 40), (9000, 20), (300, 130)]
    call = packed_call(sequences, new=0, page_size=page_size, float8=float8)
    table = call["page_table"].clone()
    bad = [(0, 255, -1), (1, 599, len(call["k_cache"])), (2, 520, 2**31 - 1), (4, 7000, -(2**31))]
    for n, position, page in bad:
        table[n, position // page_size] = page
    first_rows = {0: 0, 1: 0, 2: 520, 4: 0}
    assert_only_these_are_nan({"page_table": table}, call, first_rows, causal=True)


def test_a_bad_page_in_a_shared_prefix():
    call = packed_call(SHARING, new=0, prefix=PREFIX)
    table = call["page_table"].clone()
    table[:, 700 // 16] = -1
    readers = {n: 0 for n, (length, _) in enumerate(SHARING) if length > 700}
    assert_only_these_are_nan({"page_table": table}, call, readers, causal=True)


@pytest.mark.parametrize("prefix", [0, PREFIX])
def test_faulty_sequences_beside_good_ones(prefix):
    sequences = [(1100, 100), (1200, 200), (1300, 1), (1400, 50), (1024, 2), (1030, 90)]
    call = packed_call(sequences, new=0, prefix=prefix, shuffled=True, starts=[0] * 6)
    spoiled = copy_to(DEVICE, call)
    spoiled["cache_lengths"][0] = 2**31 - 1
    spoiled["cache_rows"][2] = -1
    spoiled["cache_starts"][3] = -5
    assert_only_these_are_nan(spoiled, call, {0: 0, 2: 0, 3: 0}, causal=True)


def test_a_sequence_that_the_draft_mask_does_not_cover_gets_nan():
    call = packed_call([(300, 8), (300, 9), (500, 200), (90, 1)], new=0)
    mask = draft_trees(4, 200, DEVICE)
    assert_only_these_are_nan({"draft_mask": mask[:, :8, :8]}, call, {1: 0, 2: 0}, draft_mask=mask)
