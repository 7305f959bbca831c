"""The commands, run as a user runs them."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import ioattn
from ioattn._native import _core
from ioattn.bench import harness, machine, peers
from ioattn.bench.errors import DeviceFaultError
from ioattn.bench.results import Cell, Outcome, Results
from ioattn.cli import demo

ONE_CASE = ["--dims", "64", "--lengths", "64", "--causal"]


@pytest.fixture
def bench(cli, tmp_path):
    def run(*flags):
        done = cli("bench", "--device", "cpu", "--output", tmp_path, *ONE_CASE, *flags)
        saved = tmp_path / "dense.json"
        done.cells = Results.load(saved).cells if saved.exists() else None
        return done

    return run


@pytest.fixture
def pretend_gpu(monkeypatch):
    real = _core.system_info()
    fields = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}

    def pretend(name, architecture, backend, gigabytes=12):
        gpu = SimpleNamespace(name=name, architecture=architecture, backend=backend)
        gpu.multiprocessors, gpu.memory_bytes = 13, gigabytes << 30
        system = SimpleNamespace(**fields | {"gpus": [gpu]})
        monkeypatch.setattr(_core, "system_info", lambda: system)
        return torch.device("cuda", 0)

    return pretend


def test_module_prints_the_version():
    printed = subprocess.check_output([sys.executable, "-m", "ioattn", "--version"], text=True)
    assert printed == f"ioattn {ioattn.__version__}\n"


def test_info_names_the_back_end_the_compiler_and_the_cache(cli):
    system, done = _core.system_info(), cli("info")
    assert done.status == 0
    assert f"back end: {system.cpu_backend}" in done.out
    assert (system.compiler_problem or system.compiler_path) in done.out
    assert (system.cache_directory or "in memory only") in done.out


def test_a_gpu_that_is_not_served_is_named(cli, pretend_gpu):
    pretend_gpu("Tesla K80", 37, "")
    assert re.search(r"GPU 0 +Tesla K80, sm_37.*12 GiB; back end: none", cli("info").out)
    done = cli("demo")
    assert done.status == 0
    assert "Running on the CPU: ioattn has no back end for Tesla K80" in done.err
    done = cli("demo", "--device", "cuda")
    assert done.status == 2
    assert "no back end for Tesla K80" in done.err


def test_the_back_end_is_named_for_the_dtype_the_dims_and_the_override(
    cli, pretend_gpu, monkeypatch
):
    gpu = pretend_gpu("H100", 90, "hopper")
    assert "back end: hopper, and mma for float32" in cli("info").out
    assert machine.backend(gpu, None, None) == "hopper"
    assert machine.backend(gpu, torch.float32, None) == machine.backend(gpu, None, [512]) == "mma"
    assert machine.backend(gpu, None, [256, 257]) == "hopper, and mma above dim 256"
    monkeypatch.setenv("IOATTN_FAMILY", "mma_sm86")
    gpu = pretend_gpu("H100", 90, "mma_sm86")
    assert machine.backend(gpu, torch.float32, [64, 512]) == "mma_sm86"
    assert re.search(r"back end: mma_sm86\nOverride +IOATTN_FAMILY=mma_sm86", cli("info").out)


def test_demo_suits_a_small_turing_card(pretend_gpu):
    gpu = pretend_gpu("RTX 2060", 75, "mma", gigabytes=6)
    assert demo.problem_for(gpu) == (2, 4096, 4, 64, torch.float16, gpu)


def test_demo_shows_small_errors_and_less_memory(cli, device):
    done = cli("demo", "--device", device)
    assert done.status == 0, done.err
    rows = re.findall(r"(\S+) +(ioattn|standard) +(\S+) +\S+ ms +(\S+) MiB", done.out)
    assert len(rows) == 4
    assert all(0 < float(error) < (1e-5 if device == "cpu" else 2e-2) for _, _, error, _ in rows)
    memory = {(step, name): float(mib) for step, name, _, mib in rows}
    for step in ("forward", "forward+backward"):
        assert 0 < memory[step, "ioattn"] < memory[step, "standard"] / 2


def test_bench_checks_times_saves_and_plots(bench, cli, tmp_path, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("these peers need Ampere")
    names = ["cuDNN", "FA2"] if device == "cuda" else ["SDPA", "unfused"]
    done = bench("--device", device, "--lengths", 256, "--peers", *names)
    assert done.status == 0, done.out
    forward, backward = done.cells
    work = forward.outcomes["ioattn"].work
    assert work == 4 * 256 * (16384 * 2048 if device == "cuda" else 4096 * 256) / 2
    assert backward.outcomes["ioattn"].work == 2.5 * work
    for cell, checked in ((forward, ["out"]), (backward, ["dq", "dk", "dv"])):
        assert list(cell.outcomes) == ["ioattn", *names]
        for outcome in cell.outcomes.values():
            assert outcome.status == "ok", outcome.reason
            assert (list(outcome.errors), len(outcome.rounds_ms)) == (checked, 5)
    assert f"vs {names[0]}: geometric mean" in done.out
    assert f"PyTorch {torch.__version__}" in done.out
    assert (tmp_path / "dense.png").read_bytes().startswith(b"\x89PNG")
    assert cli("report", tmp_path / "dense.json").out == done.out


def test_bench_in_float32_records_the_override_and_the_back_end(
    bench, tmp_path, monkeypatch, device
):
    name, value = ("IOATTN_FAMILY", "mma") if device == "cuda" else ("IOATTN_CPU_ISA", "baseline")
    monkeypatch.setenv(name, value)
    done = bench("--device", device, "--dtype", "fp32", "--peers")
    assert done.status == 0, done.out
    assert all(max(cell.outcomes["ioattn"].errors.values()) < 2e-6 for cell in done.cells)
    assert f"Command: `{name}={value} ioattn bench --suite dense" in done.out
    assert f"; back end: {value};" in done.out
    assert Results.load(tmp_path / "dense.json").backend == value


def test_bench_on_the_cpu_gives_the_share_of_the_measured_peak(bench, cli, tmp_path):
    done = bench("--peers", "--passes", "forward")
    results = Results.load(tmp_path / "dense.json")
    share = results.figure(results.cells[0], "ioattn") * 1e9 / results.peak
    assert 0 < share < 1
    assert re.search(rf"of peak\n.*\n.* {share:.0%}\n", done.out)
    assert re.search(rf"measured peak, \S+ GFLOP/s: geometric mean {share:.0%}", done.out)

    saved = json.loads((tmp_path / "dense.json").read_text())
    del saved["peak"]
    (tmp_path / "without.json").write_text(json.dumps(saved))
    without = cli("report", tmp_path / "without.json")
    assert without.status == 0
    assert "peak" not in without.out


def test_the_cpu_back_end_follows_pytorchs_thread_count():
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert _core.system_info().cpu_threads == threads
    finally:
        torch.set_num_threads(before)


def test_a_wrong_result_is_not_timed_and_fails_the_command(bench, cli, monkeypatch):
    right = ioattn.attention
    monkeypatch.setattr(ioattn, "attention", lambda *qkv, causal: right(*qkv, causal=not causal))
    done = bench("--peers", "sdpa")
    assert done.status == 1
    for cell in done.cells:
        assert (cell.outcomes["ioattn"].status, cell.outcomes["ioattn"].ms) == ("wrong", None)
    assert "ioattn failed in 2 of 2 cells" in done.err
    assert cli("demo", "--device", "cpu").status == 1


@pytest.mark.parametrize(("gain", "status"), [(1 + 1e-4, "less accurate"), (1.1, "wrong")])
def test_a_peer_that_is_only_less_accurate_is_timed(
    bench, cli, tmp_path, monkeypatch, gain, status
):
    right = peers.sdpa
    monkeypatch.setattr(peers, "sdpa", lambda *given, **options: gain * right(*given, **options))
    done = bench("--peers", "sdpa")
    assert done.status == 0
    outcomes = [cell.outcomes["SDPA"] for cell in done.cells]
    assert [(x.status, bool(x.ms)) for x in outcomes] == [(status, status != "wrong")] * 2
    if status != "wrong":
        assert list(outcomes[1].errors) == ["dq", "dk", "dv"]
        assert len(re.findall(r"\d \(error 1.0e-04\) +[\d.]+x", done.out)) == 2
        assert "- SDPA is less accurate than the rule allows in 2 of 2 cells" in done.out
    assert cli("report", tmp_path / "dense.json").out == done.out


def test_ioattn_itself_may_not_be_less_accurate(bench, monkeypatch):
    right = ioattn.attention
    monkeypatch.setattr(ioattn, "attention", lambda *qkv, **x: (1 + 1e-4) * right(*qkv, **x))
    done = bench("--peers")
    assert done.status == 1
    assert [cell.outcomes["ioattn"].status for cell in done.cells] == ["wrong"] * 2


def test_a_peer_that_fails_is_shown_with_its_reason(bench, monkeypatch):
    def refuse(*args, **options):
        raise RuntimeError("No available kernel.")

    monkeypatch.setattr(peers, "sdpa", refuse)
    done = bench("--passes", "forward")
    assert done.status == 0
    assert re.search(r"- SDPA, refused \(forward, .*\): No available kernel", done.out)
    assert "vs unfused: geometric mean" in done.out


def test_an_interrupted_run_keeps_its_results(bench, monkeypatch):
    right = ioattn.attention

    def interrupted(q, k, v, causal):
        if q.shape[1] == 32:
            raise KeyboardInterrupt
        return right(q, k, v, causal=causal)

    monkeypatch.setattr(ioattn, "attention", interrupted)
    done = bench("--lengths", 64, 32, "--peers")
    assert done.status == 130
    assert [cell.case["length"] for cell in done.cells] == [64, 64]
    assert "Incomplete: 2 of 4 cells" in done.out


def test_each_suite_records_its_own_command_without_the_output_folder(bench, tmp_path, monkeypatch):
    monkeypatch.delenv("IOATTN_CPU_ISA", raising=False)
    done = bench("--suite", "packed", "dense", "--peers", "sdpa", "dense", f"--out={tmp_path}")
    assert done.status == 0
    flags = "--peers sdpa dense --dims 64 --lengths 64 --device cpu --causal"
    for suite, peer in (("packed", "dense"), ("dense", "SDPA")):
        results = Results.load(tmp_path / f"{suite}.json")
        assert (results.command, results.peers) == (f"ioattn bench --suite {suite} {flags}", [peer])
    assert str(tmp_path) not in done.out


def test_suites_after_a_device_fault_run_in_a_new_process(bench, tmp_path, monkeypatch):
    def fault(*args):
        raise DeviceFaultError("an illegal memory access")

    monkeypatch.setattr(harness, "_checked", fault)
    monkeypatch.setattr(harness, "_failure", fault)
    done = bench("--suite", "packed", "dense", "--peers")
    assert done.status == 1
    assert "The packed suite ends early: an illegal memory access" in done.err
    assert [cell.outcomes["ioattn"].status for cell in done.cells] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--peers", "cudnn"], "no peer 'cudnn' on cpu; choose from sdpa, unfused"),
        (["--dims", "1000"], "--dims: '1000' is more than 512"),
        (["--dims", "0"], "--dims: '0' is not an integer of at least 1"),
        (["--lengths", "4k"], "--lengths: '4k' is not an integer"),
        (["--passes", "sideways"], "--passes: invalid choice"),
        (["--suite", "other"], "--suite: invalid choice"),
        (["--suite", "dense", "dropout"], "--causal: the dropout suite has no causal cases"),
        (["--suite", "sparse", "--no-causal"], "--lengths: the sparse suite needs at least 2048"),
        (["--suite", "packed", "--lengths", "8"], "--lengths: the packed suite needs at least 16"),
        (["--suite", "mask", "--lengths", "8"], "--lengths: the mask suite needs at least 32"),
        (["--suite", "bias"], "--causal: the bias suite has no causal cases"),
        (["--dtype", "int8"], "--dtype: invalid choice"),
        (["--output", __file__], "File exists"),
    ],
)
def test_bad_flags_are_named(bench, flags, message):
    done = bench(*flags)
    assert (done.status, done.cells) == (2, None)
    assert message in done.err


def test_report_computes_rates_and_ratios(cli, tmp_path):
    def cell(length, ours, cudnn, fa3):
        times = {"ioattn": Outcome(rounds_ms=ours), "cuDNN": Outcome(rounds_ms=[cudnn]), "FA3": fa3}
        for outcome in times.values():
            outcome.work = 4e11
        return Cell("forward", {"length": length}, times)

    cells = [
        cell(1, [1.0, 9.0, 0.1], 8.0, Outcome(rounds_ms=[2.0])),
        cell(2, [2.0], 1.0, Outcome("out of memory", "It needs 90 GiB")),
    ]
    path = tmp_path / "saved.json"
    Results("T", "Card", {}, "c", "TFLOP/s", 1e12, ["cuDNN", "FA3"], {}, 2, cells).save(path)
    done = cli("report", path, "--markdown", "--plot", tmp_path / "plot.svg")
    text = re.sub(" +", " ", done.out)
    assert "| 1 | 400 | 50.0 | 200 | 8.00x |\n| 2 | 200 | 400 | out of memory | 0.50x |" in text
    assert "cuDNN: geometric mean 2.000x over 2 of 2 cells; worst 0.500x (length 2)" in text
    assert "FA3: geometric mean 2.000x over 1 of 2 cells" in text
    assert "the fastest peer: geometric mean 1.000x" in text
    assert "FA3, out of memory (forward, length 2): It needs 90 GiB" in text
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(("unit", "ratios"), [("ms", (0.5, 3)), ("TFLOP/s", (2, 1.5))])
def test_report_compares_times_or_rates_and_dense_is_no_peer(cli, tmp_path, unit, ratios):
    outcomes = {
        "ioattn": Outcome(rounds_ms=[2.0], work=4e11, peak_bytes=3 << 20),
        "dense": Outcome(rounds_ms=[1.0], work=1e11, peak_bytes=2 << 20),
        "a": Outcome(rounds_ms=[6.0], work=8e11),
        "b": Outcome(rounds_ms=[8.0], work=8e11),
    }
    cells, path = [Cell("forward", {"length": 1}, outcomes)], tmp_path / "saved.json"
    Results("T", "Card", {}, "c", unit, 1e12, ["dense", "a", "b"], {}, 1, cells).save(path)
    text = cli("report", path).out
    for baseline, ratio in zip(("dense", "the fastest peer"), ratios, strict=True):
        assert f"vs {baseline}: geometric mean {ratio:.3f}x" in text
    assert "peak memory vs dense: at most 1.500x" in text


@pytest.mark.parametrize("command", ["info", "demo"])
def test_a_bad_override_is_bad_usage(cli, monkeypatch, command):
    monkeypatch.setenv("IOATTN_CPU_ISA", "mmx")
    done = cli(command)
    assert done.status == 2
    assert 'IOATTN_CPU_ISA is "mmx"' in done.err
