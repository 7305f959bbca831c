"""Seeded random calls with a cache: all of its features, with all of attention's options."""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from cache_harness import bits, cache_call, check_cache
from harness import DTYPES, coin_flips, dropout, logits, random_mask, slopes
from seeds import seed_examples
from test_layouts import LAYOUTS
from test_random_calls import (
    BLOCK_SIZES,
    SWITCHES,
    draw_bias,
    draw_broadcast,
    draw_layout,
    draw_mask,
)


class Variant(NamedTuple):
    """All that decides which kernels a GPU compiles, but for the number of queries."""

    features: str
    dim: int = 64
    v_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    float32_bias: bool = False
    learned_bias: bool = False

    def __str__(self):
        return f"{self.features}-d{self.dim}"


GPU_VARIANTS = [
    Variant("paged-rotary", 128),
    Variant("paged-prefix-drafts", 128),
    Variant("float8-paged-prefix-rotary-window-sinks", 64),
    Variant("float8-drafts-mask-softcap", 128, dtype=torch.float16),
    Variant("prefix-rotary-sparse-dropout-window-mask", 96, dtype=torch.float16),
    Variant("paged-prefix-drafts-sparse-bias-alibi-softcap", 50, 61, float32_bias=True),
    Variant("float8-drafts-rotary-dropout-bias-sinks", 256),
    Variant("paged-prefix-drafts-window-mask-alibi-softcap-sinks", 192, 128, torch.float16),
    Variant("float8-paged-rotary-alibi", 27, 40),
    Variant("paged-rotary-bias-sinks", 512, 320),
    Variant("paged-prefix-drafts-rotary-window-mask-bias", 80, dtype=torch.float32),
    Variant("float8-sparse-alibi-softcap-sinks", 24, 72, torch.float32),
]

FEATURES = ["float8", "paged", "prefix", "drafts", "rotary", *SWITCHES]
ANY_VARIANT = st.builds(
    Variant,
    features=st.tuples(*(st.sampled_from(["", name]) for name in FEATURES)).map("-".join),
    dim=st.integers(2, 80),
    v_dim=st.none() | st.integers(8, 80),
    dtype=st.sampled_from(DTYPES["cpu"]),
    float32_bias=st.booleans(),
    learned_bias=st.just(False),
)

# Longest first, since Hypothesis favours the first and the smallest.
LENGTHS = st.sampled_from(range(400, 0, -1)) | st.sampled_from([1500, 256, 127, 64, 15, 0, -1])
PREFIXES = st.sampled_from([300, 256, 37, 1, 0, 1400])
QUERIES = st.sampled_from([1, 1, 2, 3, 5, 8, 17, 70])


def appending_apart(lengths, prefix, page_size):
    """Lengths with which only the first sequence appends to the slots that all share."""
    if page_size is None:
        return [lengths[0], *[-1] * len(lengths[1:])]
    shared = math.ceil(prefix / page_size) * page_size
    return [lengths[0], *(length if length < 0 else max(length, shared) for length in lengths[1:])]


def draw_cache_call(draw, variant, device, number):
    """The call, and extents that cover its scores."""
    on, count = variant.features, draw(st.integers(1, 4))

    def each(strategy):
        return [draw(strategy) for _ in range(count)]

    lengths = each(LENGTHS)
    queries = each(QUERIES | st.just(0)) if draw(st.booleans()) else draw(QUERIES)
    most = max(queries) if isinstance(queries, list) else queries
    new = draw(st.sampled_from([None, None, 1, 6, *([] if "rotary" in on else [0])]))
    kv_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([4, 1, 2, 3, 7, 16]))
    page_size = draw(st.sampled_from([16, 1, 3, 48, 64, 256])) if "paged" in on else None
    prefix = draw(PREFIXES) if "prefix" in on else 0
    if prefix and new != 0:
        lengths = appending_apart(lengths, prefix, page_size)
    call = cache_call(
        lengths,
        device,
        variant.dtype,
        queries=queries,
        new=new,
        heads=kv_heads * group,
        kv_heads=kv_heads,
        dim=variant.dim,
        v_dim=variant.v_dim,
        page_size=page_size,
        room=draw(st.sampled_from([0, 1, 700])),
        starts=each(st.integers(0, 140)) if draw(st.booleans()) else None,
        shuffled=draw(st.booleans()),
        pairs=draw(st.sampled_from(range(variant.dim // 2, 0, -1))) if "rotary" in on else 0,
        interleaved=draw(st.booleans()),
        tables=draw(st.sampled_from([torch.float32, variant.dtype])),
        float8="float8" in on,
        own_scales=draw(st.booleans()),
        prefix=prefix,
        integers=draw(st.sampled_from([torch.int32, torch.int64])),
        seeds=range(number, number + count),
    )
    if prefix and draw(st.booleans()):
        call["shared_prefix"] = call["cache_lengths"].new_tensor(prefix)
    if name := draw(st.none() | st.sampled_from(list(LAYOUTS))):
        for x in ("k_cache", "v_cache"):
            moved = LAYOUTS[name](call[x])
            bits(moved).copy_(bits(call[x]))
            call[x] = moved
    most = max(most, 1)
    return call, (count, kv_heads * group, most, max(*lengths, 0) + max(most, 6))


def draw_drafts(draw, whole, device, number):
    count, _, queries, _ = whole
    extents = draw_broadcast(draw, (count, queries, queries))
    density = draw(st.sampled_from([0.5, 0.05, 0.95]))
    return draw_layout(draw, coin_flips(extents, device, density=density, seed=number + 1))


def draw_out(draw, call):
    """No `out`, or one in any layout."""
    name = draw(st.none() | st.sampled_from(list(LAYOUTS)))
    shape = *call["q"].shape[:-1], call["v_cache"].shape[-1]
    return {} if name is None else {"out": LAYOUTS[name](call["q"].new_empty(shape))}


def draw_options(draw, variant, whole, device, number):
    dtypes, bounds = st.sampled_from([torch.float32, variant.dtype]), st.integers(0, 320)
    block_size = st.tuples(BLOCK_SIZES, BLOCK_SIZES)
    makers = {
        "sparse": lambda: {
            "block_mask": random_mask(
                *whole[2:], draw(block_size), device, planes=whole[:2], density=0.7, seed=number
            )
        },
        "dropout": lambda: dropout(draw(st.integers(1, 60)) / 100, device, number),
        "window": lambda: {"window": (draw(bounds), draw(st.none() | bounds))},
        "mask": lambda: {"mask": draw_mask(draw, whole, device, number)},
        "drafts": lambda: {"draft_mask": draw_drafts(draw, whole, device, number)},
        "bias": lambda: {"bias": draw_bias(draw, whole, device, number, variant)},
        "alibi": lambda: {
            "alibi_slopes": slopes(
                draw_broadcast(draw, whole[:2]), device, draw(dtypes), seed=number
            )
        },
        "softcap": lambda: {"softcap": draw(st.sampled_from([0.5, 2.5, 30.0]))},
        "sinks": lambda: {
            "sinks": logits(whole[1:2], device, draw(dtypes), mean=2, seed=number).detach()
        },
    }
    options = {
        "causal": draw(st.booleans()),
        "anchor": draw(st.sampled_from(["end", "end", "end", "start", 100, -2])),
        "scale": draw(st.sampled_from([None, None, -0.1])),
        "batch_invariant": draw(st.booleans()),
    }
    for name, make in makers.items():
        options |= make() if name in variant.features else {}
    return options


def assert_holds(variants, device, examples, salt=0):
    # Shrinking would take a GPU longer than all other tests; the message describes the call.
    phases = [Phase.generate] if device == "cuda" else [Phase.generate, Phase.shrink]
    limits = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}

    @seed_examples(salt)
    @settings(max_examples=examples, database=None, phases=phases, **limits)
    @given(variants, st.data())
    def holds(variant, data):
        number = data.draw(st.integers(0, 99))
        call, whole = draw_cache_call(data.draw, variant, device, number)
        options = draw_options(data.draw, variant, whole, device, number)
        check_cache(call, **options, **draw_out(data.draw, call))

    holds()


@pytest.mark.parametrize("salt", range(2))
def test_any_call_on_the_cpu(salt):
    assert_holds(ANY_VARIANT, "cpu", 40, salt)


@pytest.mark.parametrize("variant", GPU_VARIANTS, ids=str)
def test_any_shape_of_a_variant(device, variant):
    assert_holds(st.just(variant), device, 25 if device == "cuda" else 2, str(variant))
