"""The suites of short sequences and awkward shapes: what they run, and what they catch."""

import pytest
import torch

import ioattn
from ioattn.bench.errors import UsageError
from ioattn.bench.harness import benchmark
from ioattn.bench.results import Results
from ioattn.bench.shape import Shape
from ioattn.bench.suites import Selection, load_suite, sweep, windows
from ioattn.cli import report

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(
    ("suite", "flags", "cells"),
    [
        ("short", "--dims 32 --lengths 64 --causal --passes backward", 2),
        ("windows", "--cases 12 --peers sdpa", 2),
        ("awkward", "--cases values few-queries", 4),
        ("unaligned", "--dims 64 --lengths 19 --passes forward", 1),
        ("power", "--dims 8 --lengths 16", 1),
        ("sweep", "--dims 16 --passes forward", 3),
    ],
)
def test_suite_checks_and_times_every_cell(cli, tmp_path, monkeypatch, suite, flags, cells):
    monkeypatch.setattr(report, "save_plot", lambda *_: None)
    ran = cli("bench", "--suite", suite, "--device", "cpu", *flags.split(), "--output", tmp_path)
    assert ran.status == 0, ran.out
    found = Results.load(tmp_path / f"{suite}.json").cells
    assert len(found) == cells
    assert all(outcome.ms for cell in found for outcome in cell.outcomes.values()), ran.out
    assert "vs SDPA: geometric mean" in ran.out


def test_overlap_needs_a_gpu():
    with pytest.raises(UsageError, match="needs a GPU"):
        load_suite("overlap", Selection(CPU))


@pytest.mark.gpu
def test_steps_are_right_while_multiprocessors_are_held(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "save_plot", lambda *_: None)
    ran = cli("bench", "--suite", "overlap", "--lengths", "4096", "--output", tmp_path)
    assert ran.status == 0, ran.out
    cells = Results.load(tmp_path / "overlap.json").cells
    assert [outcome.status for cell in cells for outcome in cell.outcomes.values()] == ["ok"] * 8


@pytest.mark.parametrize("ignored", ["bias", "mask"])
def test_windows_catch_an_ignored_option(monkeypatch, ignored):
    right = ioattn.attention
    monkeypatch.setattr(
        ioattn, "attention", lambda *qkv, **options: right(*qkv, **options | {ignored: None})
    )
    suite = load_suite("windows", Selection(CPU))
    outcomes = benchmark(lambda: suite.build(suite.cases[-1]), ["ioattn"], "forward", CPU)
    assert outcomes["ioattn"].status == "wrong"


def test_shift_mask_keeps_wrapped_patches_apart():
    # A shift by three cuts the last windows into parts of four and three patches a side.
    visible = windows.shift_mask(2, CPU).sum((1, 2, 3)).tolist()
    halves = 4**2 + 3**2
    assert visible == [49**2, 49 * halves, 49 * halves, halves**2]


def test_sweep_draws_the_same_200_calls_with_every_option():
    first, second = (load_suite("sweep", Selection(GPU)).cases for _ in range(2))
    assert first == second
    assert len(first) == 200
    assert {case["option"] for case in first} == set(sweep.OPTIONS)


@pytest.mark.parametrize("suite", ["awkward", "sweep"])
def test_flags_that_leave_no_call_are_refused(suite):
    with pytest.raises(UsageError, match=f"leave no call of the {suite} suite"):
        load_suite(suite, Selection(CPU, dims=[3]))


def test_a_label_names_only_the_sizes_that_differ():
    assert Shape(2, 64, 8, 32, kv_heads=8).label == "2 x 64 x 8 x 32"
    assert Shape(1, 17, 8, 192, True, 2, 99, 128).label == (
        "1 x 17 on 99 x 8 on 2 x 192 on 128, causal"
    )
