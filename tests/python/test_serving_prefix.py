"""A server's calls whose sequences share a prefix."""

import pytest
import torch

from cache_harness import (
    cache_call,
    check_cache,
)
from serving_harness import (
    ALL_AT_ONCE,
    DEVICE,
    PAGE_SIZES,
    PREFIX,
    SHARING,
    check,
    each_dim,
    each_group,
    grouped,
    options_for,
    packed_call,
)
from test_cache import each_width

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]


@each_width
@pytest.mark.parametrize("page_size", PAGE_SIZES[:-1])
def test_a_shared_prefix_in_any_pages(page_size, float8):
    shape = {"float8": float8, "own_scales": True, "shuffled": True}
    check(packed_call(SHARING, prefix=PREFIX, page_size=page_size, **shape), causal=True)


@each_dim
def test_a_shared_prefix_at_each_dim(dim, v_dim):
    check(packed_call(SHARING, prefix=PREFIX, dim=dim, v_dim=v_dim, pairs=16), causal=True)


@each_group
@pytest.mark.parametrize("queries", [1, 5])
def test_a_shared_prefix_under_each_group(queries, group):
    lengths = [2048 + 11 * n for n in range(4 if group > 16 else 37)]
    call = cache_call(lengths, DEVICE, queries=queries, page_size=16, prefix=2040, **grouped(group))
    check(call, causal=True)


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize("prefix", [1, 128, 1003, 1500, 2**40])
def test_a_prefix_longer_than_some_sequences(prefix, page_size, causal):
    """Their queries lie within it, and the first sequences do not have its later pages."""
    sequences = [(-1, 2), (0, 1), (17, 4), (1003, 1), (1500, 3), (1002, 200), (1010, 20), (640, 1)]
    check(packed_call(sequences, new=0, prefix=prefix, page_size=page_size), causal=causal)


@pytest.mark.parametrize(
    ("features", "float8"),
    [
        *((f"causal-{name}", False) for name in ("window", "softcap", "alibi", "sinks", "bias")),
        *((name, False) for name in ("drafts", "mask", "sparse", "dropout", "functions")),
        ("drafts", True),
        (ALL_AT_ONCE, True),
    ],
)
@pytest.mark.parametrize("padded", [False, True], ids=["whole", "starts"])
def test_a_shared_prefix_with_each_option(features, float8, padded):
    """Sequences start within the prefix and beyond it, and so do their windows."""
    starts = [5 + n * 211 % 1020 for n in range(len(SHARING))] if padded else None
    call = packed_call(SHARING, prefix=PREFIX, float8=float8, own_scales=True, starts=starts)
    call["shared_prefix"] = torch.tensor(PREFIX, device=DEVICE)
    check(call, **options_for(features, SHARING))


def test_drafts_within_a_shared_prefix():
    sequences = [(1003, 8), (1006, 8), (500, 40), (1200, 4), (1100, 150)]
    check(packed_call(sequences, new=0, prefix=PREFIX), **options_for("drafts", sequences))


def test_a_long_prefix_under_few_sequences():
    call = cache_call([20_016, 20_300, 20_017], DEVICE, page_size=16, prefix=20_001, kv_heads=1)
    check(call, causal=True)


def test_a_short_prefix_under_many_sequences():
    lengths = [-1 if n % 50 == 0 else 304 + n % 90 for n in range(270)]
    check_cache(cache_call(lengths, DEVICE, page_size=16, prefix=300, dim=64), causal=True)
