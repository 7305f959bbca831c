"""The suites that build on the dense suite: grouped, deterministic, shapes and fill."""

import re

import pytest
import torch
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import check, peers
from ioattn.bench.errors import UsageError, WrongResultError
from ioattn.bench.results import Results
from ioattn.bench.suites import Selection, dense, fill, load_suite
from ioattn.bench.workload import Problem
from ioattn.cli import main, report

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def built_for_a_gpu(monkeypatch):
    """What a suite would ask of `dense.implementations` on a GPU: (shape, causal, KV heads)."""

    def record(problem, causal, kv_heads):
        assert (problem.dtype, problem.device) == (torch.bfloat16, GPU)
        return problem[:4], causal, kv_heads

    def build(name, **flags):
        suite = load_suite(name, Selection(GPU, **flags))
        assert suite.peers == ["cuDNN", "FA3"]
        return [suite.build(case) for case in suite.cases]

    monkeypatch.setattr(dense, "implementations", record)
    return build


@pytest.mark.parametrize(
    ("suite", "flags", "passes", "peer"),
    [
        ("grouped", "--dims 8 --lengths 16", ["forward+backward"], "SDPA"),
        ("deterministic", "--dims 128 --lengths 16 --causal", ["backward"], "default"),
        ("shapes", "--dims 80 --lengths 19 --causal", ["forward", "backward"], "SDPA"),
        ("fill", "--lengths 128 --no-causal", ["forward", "backward"], "SDPA"),
    ],
)
def test_suite_gives_the_mean_and_the_worst_cell(
    tmp_path, capsys, monkeypatch, suite, flags, passes, peer
):
    monkeypatch.setattr(report, "save_plot", lambda *_: None)
    # In float32, SDPA's errors on so few heads come near to what the check allows.
    flags = f"--suite {suite} --device cpu --dtype bf16 {flags}".split()
    status = main(["bench", *flags, "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert status == 0, printed
    cells = Results.load(tmp_path / f"{suite}.json").cells
    assert [cell.pass_name for cell in cells] == passes
    for cell in cells:
        assert list(cell.outcomes) == ["ioattn", peer]
        for outcome in cell.outcomes.values():
            assert outcome.ms, outcome.reason
            assert 0 < max(outcome.errors.values()) < 2e-2
    assert re.search(rf"vs {peer}: geometric mean \S+ over 1 of 1 cells; worst", printed)


@pytest.mark.parametrize("kv_heads", [1, 3])
@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_check_of_grouped_heads_catches_a_fault_in_any_result(monkeypatch, kv_heads, name):
    monkeypatch.setitem(check.SAMPLE_SCORES, "cpu", 0)
    monkeypatch.setitem(check.CHUNK_SCORES, "cpu", 3000)  # Several chunks.
    implementation = dense.implementations(
        Problem(2, 40, 6, 8, torch.bfloat16, CPU), True, kv_heads
    )["ioattn"]
    workload, results = implementation.workload, implementation.bind("forward+backward")()
    assert results["dk"].shape == (2, 40, kv_heads, 8)
    assert workload.work == 4 * 2 * 6 * 8 * 40**2 / 2
    workload.check(results)
    results[name][-1, 10:20, -1] = 0
    with pytest.raises(WrongResultError, match=f"error of {name} is"):
        workload.check(results)


def test_grouped_heads_do_not_enlarge_the_sample(monkeypatch):
    monkeypatch.setitem(check.SAMPLE_SCORES, "cpu", 12 * 16**2)
    workload = dense.implementations(Problem(4, 16, 8, 8, torch.float32, CPU), False, 2)[
        "ioattn"
    ].workload
    assert workload.check.exact["out"].shape == (3, 16, 4, 8)


@pytest.mark.parametrize(("kv_heads", "grouped"), [(0, False), (4, False), (2, True)])
def test_cudnn_is_told_of_grouped_heads(monkeypatch, kv_heads, grouped):
    monkeypatch.setattr(peers, "sdpa", lambda backend, **options: (backend, options))
    cudnn = dense.implementations(Problem(1, 4, 4, 8, torch.float32, CPU), True, kv_heads)["cuDNN"]
    options = {"is_causal": True, "enable_gqa": grouped}
    assert cudnn.attend() == (SDPBackend.CUDNN_ATTENTION, options)


def test_deterministic_differs_from_dense_only_in_the_option(monkeypatch):
    on_a_gpu = [load_suite(name, Selection(GPU)).cases for name in ("deterministic", "dense")]
    assert on_a_gpu[0] == on_a_gpu[1]
    monkeypatch.setattr(ioattn, "attention", lambda **options: options)
    suite = load_suite("deterministic", Selection(CPU, lengths=[16], causal=True))
    ours, default = suite.build(suite.cases[0]).values()
    assert ours.attend() == {"causal": True, "deterministic": True}
    assert default.attend() == {"causal": True}
    assert ours.workload is default.workload


def test_grouped_and_shapes_have_their_sizes_on_a_gpu(built_for_a_gpu):
    shapes = [(8, 2048, 32, 128), (2, 8192, 32, 128)]
    assert built_for_a_gpu("grouped") == [(shape, True, 8) for shape in shapes]
    assert built_for_a_gpu("grouped", causal=False) == [(shape, False, 8) for shape in shapes]
    built = built_for_a_gpu("shapes")
    assert len(set(built)) == 3 * 6 * 2
    assert ((21, 777, 25, 80), True, 0) in built


def test_fill_runs_each_problem_and_flags_choose_among_them(built_for_a_gpu):
    assert len(set(built_for_a_gpu("fill"))) == 2 * len(fill.SIZES["cuda"])
    chosen = built_for_a_gpu("fill", dims=[128], lengths=[2048], causal=True)
    assert chosen == [((1, 2048, 32, 128), True, kv_heads) for kv_heads in (8, 1)]
    with pytest.raises(UsageError, match="the fill suite has only 64 and 512, "):
        built_for_a_gpu("fill", dims=[256], lengths=[512])
