"""Prompts, chunks, drafts and single tokens through a cache, at a GPU's sizes."""

import math

import pytest
import torch

import ioattn
from cache_harness import (
    Decoded,
    assert_decoded,
    cache_call,
    check_cache,
    copy_to,
    decode,
    draft_trees,
    largest_scores,
)
from harness import coin_flips
from serving_harness import (
    ALL_AT_ONCE,
    DEVICE,
    FEW,
    MIXED,
    PAGE_SIZES,
    PREFIX,
    PROMPTS,
    SHARING,
    check,
    each_dim,
    each_group,
    grouped,
    options_for,
    packed_call,
)
from test_cache import each_width
from test_cache_streams import capture
from test_layouts import LAYOUTS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]


@each_width
@pytest.mark.parametrize("page_size", PAGE_SIZES)
def test_prompts_and_chunks_through_any_pages(page_size, float8):
    check(packed_call(PROMPTS, page_size=page_size, float8=float8, shuffled=True), causal=True)


@pytest.mark.parametrize("page_size", [5, 16, None])
@pytest.mark.parametrize("queries", [17, 64, 129, 700])
def test_chunks_of_one_size(queries, page_size, causal):
    call = cache_call([0, 515, -1, 128], DEVICE, queries=queries, page_size=page_size, room=0)
    check(call, causal=causal)


def test_chunks_that_were_appended_before(causal):
    """Some have fewer keys than queries, or none."""
    check(packed_call([(700, 700), (90, 300), (0, 40), (1029, 33)], new=0), causal=causal)


@each_width
@each_dim
def test_a_mixed_batch_at_each_dim(dim, v_dim, float8):
    shape = {"dim": dim, "v_dim": v_dim, "float8": float8, "own_scales": True}
    check(packed_call(MIXED, **shape), causal=True)
    check(packed_call(PROMPTS[:4], page_size=5, **grouped(3), **shape))
    check(packed_call(FEW, page_size=None, **grouped(7), **shape), causal=True)


@pytest.mark.parametrize(("dim", "float8"), [(128, False), (64, True)])
def test_float16(dim, float8):
    check(packed_call(MIXED, torch.float16, dim=dim, float8=float8, page_size=48), causal=True)


@each_width
@each_group
def test_each_group_of_heads(group, float8):
    sequences = [(300, 1), (0, 130), (-1, 3), (200, 2), (500, 17), (77, 5), (129, 43)]
    check(packed_call(sequences, float8=float8, **grouped(group)), causal=True)


@each_group
@pytest.mark.parametrize("queries", [1, 4, 9, 33])
def test_each_group_of_heads_without_packing(group, queries):
    call = cache_call([400, 0, 131], DEVICE, queries=queries, page_size=8, **grouped(group))
    check(call, causal=True)


def test_a_chunk_among_many_single_tokens():
    sequences = [(n * 89 % 600 - 1, 1) for n in range(300)]
    sequences[170] = 800, 400
    check_cache(packed_call(sequences, **grouped(4), dim=64), causal=True)


@each_width
def test_rotary_embedding(float8):
    check(packed_call(MIXED, pairs=48, float8=float8, own_scales=True), causal=True)


@pytest.mark.parametrize("layout", ["heads-outside-rows", "padded-by-8", "every-other-column"])
def test_queries_and_out_with_other_strides(layout):
    call, place = cache_call([300, 0], DEVICE, queries=150, page_size=16), LAYOUTS[layout]
    call["q"] = place(call["q"]).copy_(call["q"])
    check(call, causal=True, out=place(call["q"]))


@pytest.mark.parametrize("page_size", [16, 64, None])
def test_a_cache_with_heads_outside_its_slots(page_size):
    call = packed_call(PROMPTS, page_size=page_size)
    for name in ("k_cache", "v_cache"):
        call[name] = LAYOUTS["heads-outside-rows"](call[name]).copy_(call[name])
    check(call, causal=True)


@each_width
@pytest.mark.parametrize(
    "sequences",
    [[(30_000, 1)], [(20_001, 40)], [(16_383, 130), (9, 1), (9000, 4), (-1, 1)]],
    ids=["token", "chunk", "mixed"],
)
def test_long_keys_under_few_rows(sequences, float8):
    check(packed_call(sequences, heads=4, kv_heads=1, float8=float8), causal=True)


@pytest.mark.parametrize("features", ["causal-sinks", "causal-alibi", "drafts", "causal-window"])
def test_long_keys_with_options(features):
    sequences = [(15_000, 33), (9000, 2)]
    call = packed_call(sequences, heads=4, kv_heads=1, page_size=48, starts=[1001, 0])
    check(call, **options_for(features, sequences, heads=4))


@pytest.mark.parametrize("page_size", [5, 16, 64, None])
def test_starts(page_size, causal):
    """The last three start at their length, among their new tokens and beyond them."""
    sequences = [(900, 200), (700, 1), (515, 17), (128, 150), (40, 70), (3, 20)]
    call = packed_call(sequences, page_size=page_size, starts=[131, 699, 256, 128, 75, 50])
    check(call, causal=causal)


@pytest.mark.parametrize(("dim", "float8"), [(128, False), (64, True)])
@pytest.mark.parametrize("window", [(0, 0), (127, 0), (300, 70), (1000, None), (None, 20)], ids=str)
def test_windows(window, dim, float8):
    check(packed_call(MIXED, dim=dim, float8=float8, page_size=8), window=window)


@pytest.mark.parametrize("page_size", [1, 16, 48])
def test_pages_before_a_window_are_not_read(page_size):
    sequences, left = [(1500, 200), (900, 1), (700, 20)], 333
    call = packed_call(sequences, page_size=page_size)
    before, freed = copy_to("cpu", call), call["page_table"].clone()
    for row, (length, _) in zip(freed, sequences, strict=True):
        row[: (length - left) // page_size] = -1
    results = decode(call | {"page_table": freed}, window=(left, 0))
    assert_decoded(results, before, call, apart=True, window=(left, 0))


@pytest.mark.parametrize("anchor", ["start", 100, -2])
def test_anchors_and_a_negative_scale(anchor):
    check(packed_call(MIXED), causal=True, anchor=anchor, scale=-0.1)


@pytest.mark.parametrize(
    ("features", "float8"),
    [
        *((f"causal-{name}", False) for name in ("softcap", "alibi", "sinks", "bias", "dropout")),
        *((name, False) for name in ("mask", "sparse", "functions")),
        (ALL_AT_ONCE, True),
    ],
)
def test_each_option(features, float8):
    starts = [n * 7 % 30 for n in range(len(MIXED))]
    call = packed_call(MIXED, float8=float8, own_scales=True, starts=starts)
    check(call, **options_for(features, MIXED))
    chunks = [(200, 50), (0, 50), (413, 50)]
    call = cache_call([200, 0, 413], DEVICE, queries=50, page_size=5, float8=float8, **grouped(3))
    check(call, **options_for(features, chunks, heads=6))


@pytest.mark.parametrize(
    ("sequences", "prefix"), [(MIXED, 0), (SHARING, PREFIX)], ids=["mixed", "prefix"]
)
def test_largest_scores(sequences, prefix):
    call = packed_call([*sequences, (9000, 20)], prefix=prefix)
    _, found = ioattn.attention_with_cache(**call, causal=True, return_max=True)
    offsets = call["cu_seqlens_q"].tolist()
    for n, length in enumerate(call["cache_lengths"].tolist()):
        rows = found[:, offsets[n] : offsets[n + 1]].double()
        hidden = torch.full_like(rows, -math.inf)
        expected = hidden if length < 0 else largest_scores(call, n, causal=True)
        torch.testing.assert_close(rows, expected, rtol=1e-4, atol=1e-4)


@each_width
@pytest.mark.parametrize("group", [1, 4, 7, 16])
@pytest.mark.parametrize("queries", [2, 8, 31, 64, 150])
def test_trees_of_drafts(queries, group, float8):
    """The drafts start on a tile's edge, cross one, and are all the keys."""
    lengths = [1024, 255, -1, 0, 3000 - queries // 2]
    call = cache_call(
        lengths, DEVICE, queries=queries, page_size=16, float8=float8, **grouped(group)
    )
    check(call, draft_mask=draft_trees(len(lengths), queries, DEVICE))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_any_draft_mask_in_a_mixed_batch(dim, causal):
    """Without causal a query may see later drafts. The mask is wider than any sequence."""
    marks = coin_flips((len(MIXED), 333, 310), DEVICE, density=0.4).mT
    check(packed_call(MIXED, dim=dim), draft_mask=marks, causal=causal)


@pytest.mark.parametrize("shape", [(40, 40), (3, 1, 40), (3, 40, 1), ()], ids=str)
def test_a_draft_mask_broadcasts(shape):
    """The last sequence has fewer keys than queries."""
    call = cache_call([500, 40, 9], DEVICE, queries=40, new=0, page_size=16)
    check(call, draft_mask=coin_flips(shape, DEVICE, density=0.4))


@each_width
def test_drafts_that_no_query_sees_may_hold_nan(float8):
    call, options = packed_call(MIXED, float8=float8), options_for("drafts", MIXED)
    options["draft_mask"][..., 1::5] = False
    before, spoiled = copy_to("cpu", call), copy_to(DEVICE, call)
    for first, (_, queries) in zip(call["cu_seqlens_q"].tolist(), MIXED, strict=False):
        for name in ("new_k", "new_v"):
            spoiled[name][first + 1 : first + queries : 5] = math.nan
    decode(call, **options)
    assert_decoded(decode(spoiled, **options), before, call, apart=True, **options)


@pytest.mark.parametrize(
    ("features", "float8", "prefix"),
    [("causal", False, 0), ("causal", False, 500), ("drafts", True, 500)],
)
def test_one_graph_serves_any_mix(features, float8, prefix):
    """The lengths, the offsets, the scales, the draft mask and the prefix all change."""
    torch.manual_seed(0)
    room = [(6000, 400), (2000, 400), (2000, 1), (2000, 1)]
    call = packed_call(room, float8=float8, own_scales=True, prefix=prefix)
    if prefix:
        call["shared_prefix"] = torch.tensor(prefix, dtype=torch.int32, device=DEVICE)
    options = options_for(features, room) | {"out": torch.empty_like(call["q"])}
    graph, results = capture(
        lambda x: Decoded(*ioattn.attention_with_cache(**x, **options, return_lse=True)), call
    )
    for number, (shared, lengths, queries) in enumerate(
        [
            (500, [6000, 512, 700, 1999], [1, 1, 1, 1]),
            (0, [0, 600, -1, 1000], [400, 400, 1, 1]),
            (333, [5000, -1, 1500, 900], [20, 30, 300, 4]),
            (500, [-1, -1, -1, -1], [5, 0, 100, 1]),
            (17, [512, 513, 514, 515], [0, 129, 0, 8]),
        ]
    ):
        call["cache_lengths"].copy_(torch.tensor(lengths))
        call["cu_seqlens_q"].copy_(torch.tensor([0, *queries]).cumsum(0))
        if prefix:
            call["shared_prefix"].fill_(shared)
        if float8:
            call["k_scale"].copy_(call["k_scale"].roll(1, 0))
        if "draft_mask" in options:
            options["draft_mask"].copy_(draft_trees(4, 400, DEVICE, seed=number))
        for name in ("q", "new_k", "new_v"):
            call[name].normal_()
        for tensor in results:
            tensor.fill_(math.nan)
        before = copy_to("cpu", call)
        graph.replay()
        assert_decoded(results, before, call, apart=True, **options)
