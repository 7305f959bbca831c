"""Latent caches and heads beyond 256, at a GPU's sizes. Hopper has a kernel for each."""

import math

import pytest
import torch

import ioattn
from accuracy import assert_identical
from cache_harness import (
    Decoded,
    cache_call,
    check_cache,
    check_latent,
    decode,
    draft_trees,
    largest_scores,
    separate_and_latent,
)
from ioattn.compat import flash_attn_3 as fa3
from serving_harness import (
    ALL_AT_ONCE,
    DEVICE,
    FEW,
    MIXED,
    PREFIX,
    PROMPTS,
    SHARING,
    options_for,
    packed_call,
)
from test_cache import each_width
from test_cache_streams import capture

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]

DEEPSEEK = {"dim": 576, "v_dim": 512, "kv_heads": 1}
GEMMA = {"dim": 512, "v_dim": 512, "kv_heads": 2}
each_kind = pytest.mark.parametrize(
    ("check", "shape"), [(check_latent, DEEPSEEK), (check_cache, GEMMA)], ids=["latent", "separate"]
)


@each_kind
@each_width
@pytest.mark.parametrize("page_size", [5, 16, 64, None])
def test_a_mixed_batch_through_any_pages(check, shape, page_size, float8):
    call = packed_call(MIXED, page_size=page_size, float8=float8, own_scales=True, **shape)
    check(call, apart=True, causal=True)


@each_kind
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (128, 1), (128, 2), (40, 3)])
@pytest.mark.parametrize("lengths", [[9000], [n * 89 % 300 - 1 for n in range(150)]], ids=len)
def test_few_long_sequences_and_many_short_ones(check, shape, heads, queries, lengths):
    call = cache_call(lengths, DEVICE, queries=queries, heads=heads, page_size=64, **shape)
    check(call, causal=True)


@pytest.mark.parametrize(
    ("check", "dim", "v_dim", "dtype"),
    [
        (check_latent, 288, 256, torch.bfloat16),
        (check_latent, 264, 264, torch.float16),
        (check_latent, 512, 512, torch.bfloat16),
        (check_latent, 300, 100, torch.bfloat16),
        (check_cache, 320, 64, torch.float16),
        (check_cache, 72, 392, torch.bfloat16),
        (check_cache, 576, 512, torch.bfloat16),
    ],
)
def test_other_dims(check, dim, v_dim, dtype):
    check(packed_call(PROMPTS[:4], dtype, dim=dim, v_dim=v_dim), apart=True, causal=True)
    check(packed_call(FEW, dtype, dim=dim, v_dim=v_dim, page_size=5), apart=True)


@each_kind
@pytest.mark.parametrize("features", [ALL_AT_ONCE, "functions", "mask-bias-dropout"])
def test_options(check, shape, features):
    starts = [n * 7 % 30 for n in range(len(MIXED))]
    check(packed_call(MIXED, starts=starts, **shape), apart=True, **options_for(features, MIXED))


@each_kind
def test_a_shared_prefix(check, shape):
    check(packed_call(SHARING, prefix=PREFIX, **shape), apart=True, causal=True)


@each_kind
def test_long_sums_under_rising_scores(check, shape):
    """Invariance leaves these rows unsplit, and float16 sums in runs of 16,384 keys."""
    call = cache_call([40_000], DEVICE, torch.float16, queries=20, new=0, **shape)
    call["k_cache"] *= torch.linspace(3, 1, 40_003, device=DEVICE)[:, None, None]
    check(call, causal=True, batch_invariant=True)


def test_a_sequences_bits_do_not_depend_on_its_batch():
    calls = [packed_call(sequences, **DEEPSEEK) for sequences in (MIXED, MIXED[:2])]
    results = [check_latent(call, causal=True, batch_invariant=True) for call in calls]
    for n in range(2):
        assert_identical(*(x.of_sequence(call, n) for x, call in zip(results, calls, strict=True)))


def test_largest_scores():
    separate, call = separate_and_latent(packed_call(PROMPTS[:1], **DEEPSEEK))
    _, found = ioattn.attention_with_cache(**call, causal=True, return_max=True)
    expected = largest_scores(separate | call, 0, causal=True)
    torch.testing.assert_close(found[:, :17].double(), expected, rtol=1e-4, atol=1e-4)


def test_drafts_that_no_query_sees_may_hold_nan():
    _, call = separate_and_latent(cache_call([700, 62], DEVICE, queries=5, **DEEPSEEK))
    marks = draft_trees(2, 5, DEVICE)
    marks[..., 1] = False
    expected = decode(call, draft_mask=marks)
    call["new_k"][:, 1] = math.nan
    assert_identical(decode(call, draft_mask=marks), expected)


def test_one_graph_serves_any_lengths():
    _, call = separate_and_latent(cache_call([3000] * 3, DEVICE, heads=128, **DEEPSEEK))

    def step(call):
        latent = call | {"v_cache": call["k_cache"][..., :512]}
        return Decoded(*ioattn.attention_with_cache(**latent, return_lse=True))

    graph, results = capture(step, call)
    for lengths in [3000, 0, 64], [-1, 2999, 700]:
        call["cache_lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        assert_identical(results, step(call))


def test_flash_attention_3_takes_qv():
    _, call = separate_and_latent(cache_call([700, 62], DEVICE, page_size=64, new=0, **DEEPSEEK))
    (qv, q), (v, k) = (call[name].split(512, -1) for name in ("q", "k_cache"))
    where = {"cache_seqlens": call["cache_lengths"], "page_table": call["page_table"]}
    assert torch.equal(fa3.flash_attn_with_kvcache(q, k, v, qv=qv, **where), decode(call).out)
