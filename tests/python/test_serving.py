"""A server's calls at a GPU's sizes: prompts, chunks, drafts and single tokens through a cache.

Every unused slot holds NaN. Shapes vary freely, but each set of options, dims and dtypes costs a
compile, so the tests share a few.
"""

import math

import pytest
import torch

import ioattn
from accuracy import assert_identical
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
from harness import coin_flips, dropout, logits, random_mask, slopes
from test_cache import each_width
from test_cache_streams import capture
from test_layouts import LAYOUTS

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
PAGE_SIZES = [1, 5, 8, 16, 48, 64, 256, None]
DIMS = [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256)]
each_dim = pytest.mark.parametrize(("dim", "v_dim"), DIMS)
each_group = pytest.mark.parametrize("group", [1, 3, 4, 7, 16, 160])

# Each sequence is its length before the call, and its number of queries.
PROMPTS = [(0, 17), (0, 700), (1000, 129), (333, 256), (0, 128), (65, 63)]
MIXED = [
    *((900, 1), (0, 300), (-1, 1), (257, 4), (1500, 70), (0, 1), (40, 0)),
    *((127, 8), (-1, 40), (2100, 1), (15, 17), (640, 2)),
]
FEW = [(700, 1), (255, 4), (-1, 2), (0, 3), (1300, 8), (126, 5)]

# With a prefix of PREFIX, only the first of these appends to a shared page, at any page size.
PREFIX = 1003
SHARING = [(600, 3), *((1024 + 37 * n, 1 + n % 4) for n in range(20)), (-1, 1), (1100, 150)]


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)


def packed_call(sequences, dtype=torch.bfloat16, **shape):
    lengths, queries = map(list, zip(*sequences, strict=True))
    return cache_call(lengths, DEVICE, dtype, queries=queries, **{"page_size": 16} | shape)


def grouped(group):
    kv_heads = 1 if group > 16 else 2
    return {"heads": group * kv_heads, "kv_heads": kv_heads}


def options_for(features, sequences, heads=8):
    """`features` names them, as in "causal-window"."""
    count, queries = len(sequences), max(n for _, n in sequences)
    keys = max(length + n for length, n in sequences)
    gains = torch.linspace(0.5, 1.5, count, device=DEVICE)
    makers = {
        "causal": lambda: {"causal": True},
        "window": lambda: {"window": (200, 3)},
        "softcap": lambda: {"softcap": 2.5},
        "alibi": lambda: {"alibi_slopes": slopes((count, heads), DEVICE) / 8},
        "sinks": lambda: {"sinks": logits((heads,), DEVICE, mean=4).detach()},
        "bias": lambda: {"bias": logits((heads, queries, keys), DEVICE).detach()},
        "mask": lambda: {"mask": coin_flips((count, 1, queries, keys), DEVICE)},
        "sparse": lambda: {
            "block_mask": random_mask(queries, keys, (48, 80), DEVICE, planes=(count, heads))
        },
        "dropout": lambda: dropout(0.2, DEVICE),
        "functions": lambda: {
            "score_mod": lambda s, b, h, i, j: s * gains[b] + (i - j + h) % 3,
            "mask_mod": lambda b, h, i, j: (i // 100 + j // 150 + b + h) % 3 > 0,
        },
        "drafts": lambda: {"draft_mask": draft_trees(count, queries, DEVICE)},
    }
    return {n: x for name in features.split("-") if name for n, x in makers[name]().items()}


def check(call, **options):
    __tracebackhide__ = True
    return check_cache(call, apart=True, **options)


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


ALL_AT_ONCE = "drafts-window-softcap-alibi-sinks"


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
