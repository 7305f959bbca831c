"""mask_mod over prompts and chunks, where its bounds decide which tiles are visited and masked."""

import math

import pytest
import torch

from cache_harness import assert_decoded, copy_to, decode, slots
from serving_harness import DEVICE, check, grouped, packed_call

pytestmark = pytest.mark.gpu

# The first has over 32 tiles of keys and is split. The third ends on a tile's edge.
SEQUENCES = [(9000, 150), (0, 700), (1000, 24), (-1, 9), (4500, 1), (333, 4), (0, 1)]
LONGEST = 9150


@pytest.fixture(params=["", "mma"], ids=["own", "mma"], autouse=True)
def _family(request, monkeypatch):
    monkeypatch.setenv("IOATTN_FAMILY", request.param)


def prefix_lm():
    prefixes = torch.tensor([9100, 300, 0, 5, 10, 2000, 1], device=DEVICE)
    return lambda b, h, i, j: (j <= i) | (j < prefixes[b])


def documents():
    lengths = torch.tensor([130, 1, 381, 500, 4000, 4050, 88], device=DEVICE)
    ids = torch.repeat_interleave(lengths)
    return lambda b, h, i, j: ids[i] == ids[j]


def first_keys_and_a_window_by_head():
    return lambda b, h, i, j: (j <= i) & ((j < 4) | (i - j < 100 + 90 * h))


@pytest.mark.parametrize("make", [prefix_lm, documents, first_keys_and_a_window_by_head])
def test_masks_that_hide_or_show_whole_tiles(make):
    check(packed_call(SEQUENCES), mask_mod=make())
    check(packed_call(SEQUENCES, page_size=5, **grouped(3)), mask_mod=make(), scale=-0.1)
    check(packed_call(SEQUENCES[:3], page_size=None, **grouped(1)), mask_mod=make(), causal=True)


@pytest.mark.parametrize(("dim", "float8"), [(64, False), (256, False), (128, True)])
def test_other_tiles(dim, float8):
    check(packed_call(SEQUENCES, dim=dim, float8=float8), mask_mod=documents())


@pytest.mark.parametrize("causal", [False, True])
def test_keys_that_no_query_sees_may_hold_nan(causal):
    """They are single keys, whole tiles, both ends, and all of one sequence."""
    shown = torch.ones(len(SEQUENCES), LONGEST, dtype=torch.bool)
    shown[0, :1500] = shown[0, 2000:7000] = shown[0, 8200::7] = False
    shown[1, 600:] = shown[2] = shown[4, 127:257] = False
    shown = shown.to(DEVICE)
    options = {"mask_mod": lambda b, h, i, j: shown[b, j], "causal": causal}
    sequences = [(length + queries * (length >= 0), queries) for length, queries in SEQUENCES]
    call = packed_call(sequences, new=0)
    before, spoiled = copy_to("cpu", call), copy_to("cpu", call)
    for n, (length, _) in enumerate(sequences):
        hidden = ~shown[n, : max(length, 0)].cpu()
        pages, indices = slots(before, n, 0, length)
        for name in ("k_cache", "v_cache"):
            spoiled[name][pages[hidden], indices[hidden]] = math.nan
    assert_decoded(decode(copy_to(DEVICE, spoiled), **options), before, call, apart=True, **options)
