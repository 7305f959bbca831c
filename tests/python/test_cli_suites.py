"""The suites beyond the dense grid: what they run, count and catch."""

import re
from dataclasses import replace
from fractions import Fraction
from functools import partial

import pytest
import torch

import ioattn
from ioattn.bench import flex
from ioattn.bench.harness import benchmark
from ioattn.bench.results import Results
from ioattn.bench.suites import (
    Selection,
    decode,
    dropout,
    functions,
    load_suite,
    packed,
    sparse,
    suite_names,
)
from ioattn.bench.workload import Problem
from ioattn.cli import main

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def first_case(suite, **flags):
    suite = load_suite(suite, Selection(CPU, **flags))
    return suite.build(suite.cases[0])


def outcome_of(implementation):
    return benchmark(lambda: {"a": implementation}, ["a"], "forward+backward", CPU)["a"]


@pytest.mark.parametrize(
    ("suite", "length", "cells", "summaries"),
    [
        ("dropout", 64, 1, ["Forward+backward, ms", "vs the fastest peer: geo", "vs unfused: geo"]),
        ("sparse", 2100, 4, ["Backward, GFLOP/s", "vs SDPA: geo"]),
        ("butterfly", 1000, 2, ["Forward, ms", "vs dense: geo", "peak memory vs dense: at most"]),
        ("packed", 100, 4, ["Forward, GFLOP/s", "vs dense: geo"]),
    ],
)
def test_suite_checks_and_times_every_implementation(
    tmp_path, capsys, suite, length, cells, summaries
):
    flags = f"--suite {suite} --device cpu --dims 64 --lengths {length}".split()
    status = main(["bench", *flags, "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert status == 0, printed
    results = Results.load(tmp_path / f"{suite}.json")
    assert len(results.cells) == cells
    for cell in results.cells:
        for outcome in cell.outcomes.values():
            assert outcome.ms, outcome.reason
            assert 0 < max(outcome.errors.values()) < 1e-5
    assert [text for text in summaries if text not in printed] == []


def test_decode_shows_microseconds_and_bandwidth(tmp_path, capsys):
    flags = ["--suite", "decode", "--device", "cpu", "--dims", "8", "--lengths", "1000"]
    status = main(["bench", *flags, "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert re.search(r"Forward, us\n.*vs SDPA +vs contiguous +GB/s", printed, re.DOTALL)
    results = Results.load(tmp_path / "decode.json")
    assert [cell.case["cache"] for cell in results.cells] == ["contiguous", "paged", "e4m3", "none"]
    for cell in results.cells:
        ours, sdpa = cell.outcomes["ioattn"], cell.outcomes["SDPA"]
        assert all(0 < outcome.errors["out"] < 1e-5 for outcome in cell.outcomes.values())
        assert ours.read_bytes == 2 * 4 * 1000 * 8 * 8 * (1 if cell.case["cache"] == "e4m3" else 4)
        assert results.figure(cell, "ioattn") == pytest.approx(1000 * ours.ms)
        assert results.speedup(cell, "SDPA") == pytest.approx(sdpa.ms / ours.ms)
    assert main(["bench", *flags, "--passes", "backward"]) == 2


@pytest.mark.parametrize(("cache", "option"), [("paged", "page_table"), ("e4m3", "v_scale")])
def test_decode_catches_a_misread_cache(monkeypatch, cache, option):
    right = ioattn.attention_with_cache

    def careless(*arguments, **options):
        return right(*arguments, **options | {option: options[option].flip(0)})

    monkeypatch.setattr(ioattn, "attention_with_cache", careless)
    implementations = decode.implementations(Problem(2, 40, 2, 8, torch.bfloat16, CPU), cache)
    assert (
        benchmark(lambda: implementations, ["ioattn"], "forward", CPU)["ioattn"].status == "wrong"
    )


@pytest.mark.parametrize(
    ("suite", "function", "ignored"),
    [
        ("dropout", "attention", "kv_lengths"),
        ("dropout", "attention", "dropout_p"),
        ("dropout", "attention", "dropout_seed"),
        ("sparse", "attention", "block_mask"),
        ("butterfly", "attention", "block_mask"),
        ("packed", "attention_varlen", "causal"),
    ],
)
def test_an_ignored_option_is_caught(monkeypatch, suite, function, ignored):
    right = getattr(ioattn, function)

    def careless(*arguments, **options):
        options.pop(ignored, None)
        return right(*arguments, **options)

    monkeypatch.setattr(ioattn, function, careless)
    lengths = [2048 if suite in ("sparse", "butterfly") else 64]
    implementations = first_case(suite, dims=[64], lengths=lengths, causal=suite == "packed")
    assert outcome_of(implementations["ioattn"]).status == "wrong"


@pytest.mark.parametrize(
    ("rate", "gain", "complaint"),
    [(0.0, 1, "noise of out is 0.000"), (0.075, 1, "noise of out"), (0.1, 0.9, "mean of out")],
)
def test_a_peer_with_other_dropout_is_caught(rate, gain, complaint):
    peer = dropout.implementations(Problem(8, 128, 8, 32, torch.float32, CPU))["unfused"]
    other = partial(peer.attend, dropout_p=rate)
    outcome = outcome_of(replace(peer, attend=lambda *qkv: gain * other(*qkv)))
    assert outcome.status == "wrong"
    assert re.match(f"with dropout, the {complaint}", outcome.reason)


@pytest.mark.parametrize("density", [Fraction(1, 4), Fraction(1, 16)])
def test_flex_gets_the_same_blocks_and_all_are_full(density):
    layout = sparse.random_layout(16384, density)
    assert int(layout.sum()) == density * 128**2
    assert layout.diagonal().all()
    assert len(layout.sum(-1).unique()) > 1
    mask = flex.full_blocks(layout, 128, 16384)
    assert torch.equal(mask.to_dense().bool(), layout[None, None])
    assert not mask.kv_num_blocks.any()
    assert torch.equal(mask.full_q_num_blocks[0, 0].long(), layout.sum(0))


def test_float32_on_a_gpu_has_only_peers_that_take_it():
    selection = Selection(torch.device("cuda"), torch.float32)
    dense = load_suite("dense", selection)
    assert dense.peers == ["efficient"]
    assert {case["length"] for case in dense.cases} == {512, 1024, 4096}
    for name in set(suite_names()) - {"threads", "float8"}:
        assert not {"cuDNN", "FA2", "FA3"} & set(load_suite(name, selection).peers), name


def test_sparse_work_counts_visible_scores_and_a_ragged_edge():
    layout = torch.tensor([[True, False], [True, True]])
    workload = sparse.block_workload(Problem(3, 130, 2, 8, torch.float32, CPU), layout)
    assert workload.work == 4 * 3 * 2 * 8 * (128 * 128 + 2 * 130)


def test_packed_and_dense_each_count_their_own_work():
    lengths = packed.random_lengths(512, 2048)
    assert 16 <= min(lengths) < max(lengths) <= 512
    assert 2048 <= sum(lengths) < 2048 + 512
    implementations = first_case("packed", causal=True)
    assert implementations["ioattn"].workload.work == 2 * 128 * sum(length**2 for length in lengths)
    assert implementations["dense"].workload.work == 2 * 128 * 2048 * 256


def test_functions_runs_every_program_and_kind_of_pass(cli, tmp_path):
    flags = "--suite functions --device cpu --dims 64 --lengths 100 --peers built-in unprepared"
    passes = "forward+backward", "new-mask", "host"
    done = cli("bench", *flags.split(), "--passes", *passes, "--output", tmp_path)
    assert done.status == 0, done.out
    cells = Results.load(tmp_path / "functions.json").by_pass()
    assert [len(cells[name]) for name in passes] == [9, 1, 1]
    assert "dbias" in cells["forward+backward"][-1].outcomes["ioattn"].errors
    assert "vs built-in: geometric mean" in done.out


def test_cases_picks_rows_by_any_label(cli, tmp_path):
    flags = f"bench --suite functions --device cpu --lengths 64 --peers --output {tmp_path}".split()
    assert cli(*flags, "--dims", 64, "--cases", "alibi", "2-D").status == 0
    results = Results.load(tmp_path / "functions.json")
    assert [cell.case["program"] for cell in results.cells] == ["2-D", "ALiBi"]
    for nothing in ["--cases", "other"], ["--suite", "dense", "--passes", "host"]:
        done = cli(*flags, *nothing)
        assert (done.status, "leave nothing to run" in done.err) == (2, True)


@pytest.mark.parametrize("program", [*functions.MASKS, *functions.SCORES])
def test_an_ignored_function_is_caught(monkeypatch, program):
    right = ioattn.flex_attention
    monkeypatch.setattr(ioattn, "flex_attention", lambda *qkv, **options: right(*qkv))
    suite = load_suite("functions", Selection(CPU))
    built = suite.build({"head dim": 64, "length": 512, "program": program})
    assert benchmark(lambda: built, ["ioattn"], "forward", CPU)["ioattn"].status == "wrong"


def test_a_wrong_block_mask_is_caught():
    def causal_alone(mask_mod, *sizes):
        return ioattn.create_block_mask(lambda b, h, i, j: j <= i, *sizes)

    built = {"a": replace(functions.new_mask(2048, CPU)["ioattn"], create=causal_alone)}
    assert benchmark(lambda: built, ["a"], "forward", CPU)["a"].status == "wrong"
