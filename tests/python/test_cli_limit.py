"""The hardware's limit: how it is measured, counted, saved and shown."""

import json
import re
from dataclasses import replace

import pytest
import torch

from ioattn.bench import plot, roofline, tables
from ioattn.bench.chart import format_figure
from ioattn.bench.measure import Timing
from ioattn.bench.results import Ceilings, Cell, Outcome, Results
from ioattn.bench.suites import Selection, dense
from ioattn.cli import main, report

CPU = torch.device("cpu")


@pytest.fixture
def bench_with(monkeypatch, tmp_path):
    """Runs one dense case on the CPU, with this in place of a GPU's measurement."""
    real = dense.suite
    monkeypatch.setattr(report, "save_plot", lambda *_: None)

    def run(ceilings):
        monkeypatch.setattr(dense, "suite", lambda flags: replace(real(flags), ceilings=ceilings))
        flags = "--device cpu --dims 128 --lengths 16 --causal --peers --passes"
        passes = "forward", "backward", "forward+backward"
        assert main(["bench", f"--output={tmp_path}", *flags.split(), *passes]) == 0
        return tmp_path / "dense.json"

    return run


def test_the_ceilings_count_both_operations_and_both_directions(monkeypatch):
    times, shapes = iter([99, 1, 2, 2, 2, 9, 99, 4, 4, 4, 1, 9]), set()

    def time_round(timing, call, device):
        out = call()["out"]
        assert (out.dtype, bool(out.any())) == (torch.bfloat16, True)
        shapes.add(out.shape)
        return next(times)

    monkeypatch.setattr(Timing, "time_round", time_round)
    monkeypatch.setitem(roofline.MATRIX_SIDE, 2, 10)
    monkeypatch.setattr(roofline, "COPY_BYTES", 64)
    assert roofline.measure_ceilings(CPU, torch.bfloat16) == Ceilings(2000 / 2e-3, 128 / 4e-3)
    assert shapes == {(10, 10), (32,)}


@pytest.mark.gpu
def test_a_gpus_ceilings_are_plausible():
    ceilings = roofline.measure_ceilings(torch.device("cuda"), torch.float16)
    assert 1e11 < ceilings.matrix_rate < 1e16
    assert 1e9 < ceilings.bandwidth < 3e13


def test_only_a_gpu_is_measured_and_in_the_runs_dtype(monkeypatch):
    monkeypatch.setattr(dense, "measure_ceilings", lambda *arguments: arguments)
    gpu = torch.device("cuda", 1)
    assert dense.suite(Selection(gpu)).ceilings() == (gpu, torch.bfloat16)
    assert dense.suite(Selection(gpu, torch.float16)).ceilings() == (gpu, torch.float16)
    assert dense.suite(Selection(CPU)).ceilings is None


@pytest.mark.parametrize(("work", "least_bytes", "share"), [(1e9, 1e5, 0.25), (1e9, 2e6, 0.5)])
def test_the_nearer_ceiling_sets_the_limit(work, least_bytes, share):
    outcome = Outcome(rounds_ms=[4.0], work=work, least_bytes=least_bytes)
    assert Ceilings(1e12, 1e9).share(outcome) == pytest.approx(share)


def test_a_figure_that_rounds_up_to_a_whole_number_has_no_point():
    assert [format_figure(x) for x in (99.94, 99.9999, 100.0)] == ["99.9", "100", "100"]


def test_shares_are_saved_and_printed_again(bench_with, capsys):
    path = bench_with(lambda: Ceilings(2e12, 5e10))
    printed, saved = capsys.readouterr().out, json.loads(path.read_text())
    assert saved["ceilings"] == {"matrix_rate": 2e12, "bandwidth": 5e10}
    assert "Measured ceilings: 2.00 TFLOP/s in a matrix product, 50.0 GB/s in a copy." in printed
    for cell, tensors in zip(saved["cells"], (4, 8, 12), strict=True):
        ours, share = Outcome(**cell["outcomes"]["ioattn"]), cell["share_of_limit"]
        assert ours.least_bytes == tensors * 4096 * 256 * 4
        assert share == pytest.approx(ours.least_bytes / 5e7 / ours.ms)
        assert f"limit: geometric mean {share:.0%}; worst {share:.0%} (head dim 128" in printed
    assert re.search(r"limit +of limit\n.*\n.* 100 +\d+%\n", printed)
    assert main(["report", str(path)]) == 0
    assert capsys.readouterr().out == printed


def test_the_suite_runs_without_ceilings_that_cannot_be_measured(bench_with, capsys):
    def fail():
        raise torch.OutOfMemoryError("Tried to allocate 512 MiB")

    cells = Results.load(bench_with(fail)).cells
    assert [cell.share_of_limit for cell in cells] == [None] * 3
    printed = capsys.readouterr().out
    assert "limit could not be measured: Tried to allocate 512 MiB" in printed
    assert "of limit" not in printed


def test_a_saved_file_is_drawn_with_its_limits_and_shares(tmp_path):
    cells = [
        Cell("forward", {"length": 1}, {"ioattn": Outcome(rounds_ms=[1.0], work=4e11)}, 0.5),
        Cell("forward", {"length": 2}, {"ioattn": Outcome("wrong", "It is off")}),
    ]
    results = Results("T", "Card", {}, "c", "TFLOP/s", 1e12, [], {}, 2, cells)
    replace(results, ceilings=Ceilings(8e14, 3e12)).save(tmp_path / "saved.json")
    loaded = Results.load(tmp_path / "saved.json")
    assert re.search(r"1 +400 +800 +50%\n +2 +wrong +- +-\n", tables.render(loaded))
    (axes,) = plot.draw(loaded).axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["1\n50%", "2\n-"]
    assert [line.get_segments()[0][0, 1] for line in axes.collections] == [800]
