"""Calls so large that a GPU divides them differently. sm90_rules_test.cpp pins the choices."""

import re
from itertools import pairwise, starmap
from pathlib import Path

import pytest
import torch

from accuracy import assert_accurate, assert_identical, check
from cases import case
from harness import (
    TILE_DIMS,
    Inputs,
    Shape,
    packing,
    padding,
    poisoned_memory,
    random_inputs,
    run,
    with_tokens,
)

pytestmark = pytest.mark.gpu

HEADER = Path(__file__).parents[1] / "cpp/cuda/schedule_sizes.h"
SIZES = {
    name: tuple(map(int, numbers.split(",")))
    for name, numbers in re.findall(r"(\w+) = \{(.*)\};", HEADER.read_text())
}
MANY_JOBS = Shape(*SIZES["kManyJobs"])
LONG = Shape(*SIZES["kLong"])
ONE_KV_HEAD = Shape(*SIZES["kOneKvHead"])
LONG_JOBS = Shape(*SIZES["kLongJobs"])
LONG_JOBS_WINDOW = SIZES["kLongJobsWindow"]
PACKED_LENGTHS = SIZES["kPackedQueries"], SIZES["kPackedKeys"]
WIDTHS = [{"dim": dim, "v_dim": v_dim} for dim, v_dim in [*TILE_DIMS, (512, 512)]]


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("features", ["", "padded", "packed", "dropout", "bias", "alibi-sinks"])
@pytest.mark.parametrize(("shape", "causal"), [(MANY_JOBS, False), (LONG, True)], ids=str)
def test_three_groups(shape, causal, features):
    inputs, options = case(features, shape, "cuda")
    check(inputs, causal=causal, **options)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("features", ["", "padded", "packed", "window"])
@pytest.mark.parametrize("dims", WIDTHS, ids=str)
@pytest.mark.parametrize("shape", [MANY_JOBS, ONE_KV_HEAD], ids=str)
def test_jobs_that_join_their_gradients(shape, dims, features, deterministic, causal):
    inputs, options = case(features, shape._replace(**dims), "cuda")
    check(inputs, causal=causal, deterministic=deterministic, **options)


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("features", ["", "grouped", "padded", "window"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_jobs_that_add_in_order(dim, features, causal):
    shape = LONG_JOBS._replace(dim=dim, kv_heads=4 if features == "grouped" else None)
    inputs = random_inputs(shape, "cuda")
    options = {"causal": causal, "anchor": "start", "deterministic": True}
    if features == "padded":
        options |= padding([900], "cuda")
    if features == "window":
        options["window"] = LONG_JOBS_WINDOW
    expected = check(inputs, **options)
    for _ in range(3):
        assert_identical(run(inputs, **options), expected)


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_packed_jobs_that_add_in_order(dim, causal):
    """The reference takes each sequence alone, as both at once would not fit the memory."""
    queries, keys = PACKED_LENGTHS
    shape = LONG_JOBS._replace(queries=sum(queries), keys=sum(keys), dim=dim)
    inputs = random_inputs(shape, "cuda")
    options = {"causal": causal, "anchor": "start", "deterministic": True}
    offsets = packing(queries, keys, "cuda")
    with poisoned_memory():
        results = run(inputs, **options, **offsets)
    for _ in range(3):
        assert_identical(run(inputs, **options, **offsets), results)

    q, k, v, dout, _ = inputs
    spans = (starmap(slice, pairwise(x.tolist())) for x in offsets.values())
    for rows, columns in zip(*spans, strict=True):
        alone = Inputs(q[:, rows], k[:, columns], v[:, columns], dout[:, rows])
        assert_accurate(with_tokens(results, rows, columns), alone, **options)


@pytest.mark.parametrize("dims", WIDTHS, ids=str)
def test_a_relay_gives_zero_to_queries_that_no_job_visits(dims):
    inputs = random_inputs(MANY_JOBS._replace(**dims), "cuda")
    first_keys = torch.arange(0, 440, 40, device="cuda").view(-1, 1, 1, 1)
    left_padding = torch.arange(400, device="cuda") >= first_keys
    assert not check(inputs, causal=True, mask=left_padding).dq[-1].any()
    assert not check(inputs, causal=True, anchor=-300).dq[:, :300].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("rise", [2, 5.4, 5.7, 30])
@pytest.mark.parametrize("level", [-40, 0, 700])
def test_scores_that_rise_by_about_what_a_stale_maximum_allows(level, rise, dim, dtype):
    """Tiles of 128 keys go last to first, and a weight may reach 2^8 = e^5.55."""
    inputs = random_inputs(MANY_JOBS._replace(dim=dim), "cuda", dtype)
    inputs.q[..., 0] = dim**0.5
    inputs.k[..., 0] = level + rise * (3 - torch.arange(400, device="cuda") // 128)[:, None]
    check(inputs, centred=True)


@pytest.mark.parametrize("dim", [64, 256])
def test_graph_of_calls_that_draw_their_jobs(dim):
    inputs = random_inputs(MANY_JOBS._replace(dim=dim), "cuda")
    expected = run(inputs, causal=True, deterministic=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(inputs, causal=True, deterministic=True)
    for _ in range(3):
        graph.replay()
        assert_identical(results, expected)


@pytest.mark.parametrize("dim", [64, 72, 128])
@pytest.mark.parametrize("length", [150, 400, 1024])
def test_a_sequences_bits_do_not_depend_on_the_number_of_groups(length, dim):
    inputs = random_inputs(MANY_JOBS._replace(queries=length, keys=length, dim=dim), "cuda")
    alone = check(inputs.map(lambda tensor: tensor[:1]))
    together = run(inputs)
    assert_identical(alone[:2], (together.out[:1], together.lse[:1]))


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_rows_bits_do_not_depend_on_other_queries(dim):
    inputs = random_inputs(MANY_JOBS._replace(dim=dim), "cuda")
    before = run(inputs)
    inputs.q[:, 1::2] *= 20
    after = run(inputs)
    assert_identical(*((x.out[:, ::2], x.lse[..., ::2]) for x in (after, before)))
