"""Each experiment, run quickly by the command that the manual gives for it."""

import math
import shutil

import pytest
import torch

import ioattn
from ioattn import paper
from ioattn.bench.results import Results
from manual import PAGES, ROOT, commands
from paper_harness import write_files, write_pictures, write_reviews

TEXT = ROOT / "examples/ecclesiastes.txt"
LINES = [
    words[1:] for page in PAGES for words in commands(page) if words[:2] == ["ioattn", "paper"]
]


@pytest.fixture
def results_of(cli, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(TEXT, "kjv.txt")
    write_files(
        tmp_path / ".venv", {f"{n}.py": x for n, x in enumerate(TEXT.read_text().split("."))}
    )
    write_reviews(tmp_path / "aclImdb")
    write_pictures(tmp_path / "cifar10")

    def run(name):
        (line,) = [line for line in LINES if line[1] == name]
        done = cli(*line, "--quick", "--device", device)
        assert done.status == 0, done.out + done.err
        path = tmp_path / f"paper-results/{name}-quick.json"
        assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        assert cli("report", path).out == done.out
        results = Results.load(path)
        assert results.complete
        for chart in results.charts:
            figures = [figure for row in chart.rows.values() for figure in row.values()]
            assert figures
            assert not any(isinstance(figure, str) for figure in figures), done.out
        return results

    return run


def test_the_manual_has_a_line_for_each():
    assert sorted(line[1] for line in LINES) == sorted(paper.EXPERIMENTS)


def test_scaling(results_of):
    charts = results_of("scaling").charts
    assert len(charts) == 4
    for memory in charts[1::2]:
        assert {"ioattn", "block-sparse", "standard", "chunked", "Linformer"} < set(memory.series)
        before, after = memory.rows["256"], memory.rows["512"]
        assert after["ioattn"] <= 2.1 * before["ioattn"]
        assert after["standard"] >= 3 * before["standard"]
        assert after["block-sparse"] == pytest.approx(after["ioattn"], rel=0.05)


def test_io(results_of, device):
    if device == "cuda" and not shutil.which("ncu"):
        pytest.skip("needs Nsight Compute")
    forward, _, by_tile, by_density, memory = results_of("io").charts
    predicted = ioattn.predict_io("standard", 512, 128).traffic / 2**20
    assert forward.rows["512"]["standard, predicted"] == predicted
    measure = "predicted" if device == "cpu" else "L2"
    assert by_tile.rows["32"][f"tiled, {measure}"] > 1.5 * by_tile.rows["64"][f"tiled, {measure}"]
    sparse = by_density.figures(f"block-sparse, {measure}")
    assert sparse["1"] > 3 * sparse["1/4"]
    assert 0.8 < memory.ratios("standard, measured", "standard, predicted")["512"] < 1.4


def test_gpt2(results_of, device):
    *costs, curves = results_of("gpt2").charts
    assert [chart.series for chart in costs] == [["eager", "SDPA", "ioattn"]] * 4
    eager, ours = (list(curves.figures(name).values()) for name in ("eager", "ioattn"))
    assert eager[0] == pytest.approx(math.log(256), abs=0.1)
    assert eager[-1] < eager[0] - 0.3
    assert ours == pytest.approx(eager, abs=1e-5 if device == "cpu" else 1e-2)


def test_context(results_of):
    chart, *curves = results_of("context").charts
    assert (list(chart.rows), chart.series) == (["8", "32", "128"], ["seed 0", "seed 1"])
    figures = [bits for row in chart.rows.values() for bits in row.values()]
    assert len(set(figures)) == 6
    assert all(3 < bits < 7 for bits in figures)
    assert [len(curve.series) for curve in curves] == [3, 3]


def test_documents(results_of):
    accuracy = results_of("documents").charts[0].figures("ioattn")
    assert max(accuracy["8"], accuracy["32"]) < 70
    assert accuracy["128"] == 100


def test_lra_accuracy(results_of):
    accuracies, times, *curves = results_of("lra-accuracy").charts
    assert set(accuracies.rows) == set(times.rows) == {"ListOps", "Pathfinder", "Text", "Image"}
    for chart in accuracies, times, *curves:
        assert chart.series == ["standard", "ioattn", "block-sparse"]


def test_a_task_without_its_folder(cli, tmp_path):
    done = cli("paper", "lra-accuracy", "--tasks", "listops", "image", "--output", tmp_path)
    assert done.status == 2
    assert "image needs the folder of its data in --cifar" in done.err


@pytest.mark.parametrize(("name", "tokens"), [("path-x", 16384), ("path-256", 65536)])
def test_pathfinder(results_of, name, tokens):
    results = results_of(name)
    assert f"with {tokens} tokens" in results.title
    assert results.charts[0].series == ["ioattn", "own patch alone", "discs' places alone"]


def test_bert(results_of):
    results = results_of("bert")
    assert results.charts[0].series == ["eager", "SDPA", "ioattn"]
    assert "dropout is 0.1" in results.notes[0]


def test_lra(results_of):
    _, memory = results_of("lra").charts
    for name in ("ioattn", "block-sparse"):
        assert memory.ratios("standard", name)["1 x 512"] > 2


def test_long_range(results_of):
    (chart,) = results_of("long-range").charts
    accuracy = chart.rows["128"]
    beyond_chance = 12.5 + 4 * 2.9
    assert min(accuracy["ioattn"], accuracy["block-sparse"]) > beyond_chance
    assert accuracy["local window"] < beyond_chance


@pytest.mark.parametrize("experiment", ["gpt2", "context"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "has 0 tokens; this run needs"),
        (b"In the beginning", "has 16 tokens; this run needs"),
        ("Genèse".encode("utf-16"), "cannot be read as UTF-8"),
    ],
)
def test_a_bad_text_leaves_earlier_results_alone(cli, tmp_path, experiment, content, cause):
    text, earlier = tmp_path / "text", tmp_path / f"{experiment}-quick.json"
    earlier.write_text("earlier")
    if content is not None:
        text.write_bytes(content)
    done = cli("paper", experiment, "--quick", "--text", text, "--output", tmp_path)
    assert done.status == 2
    assert f" {text} " in done.err
    assert cause in done.err
    assert earlier.read_text() == "earlier"


@pytest.mark.parametrize("content", [None, "{}", '{"added_tokens": []}'])
def test_a_tokenizer_that_does_not_load(cli, tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    flags = "--quick", "--text", TEXT, "--tokenizer", tmp_path, "--output", tmp_path
    done = cli("paper", "gpt2", *flags)
    assert done.status == 2
    assert "`bytes` needs no download" in done.err.splitlines()[-1]


@pytest.fixture
def scaling(cli, tmp_path):
    def run(*flags):
        done = cli("paper", "scaling", "--device", "cpu", "--output", tmp_path, *flags)
        done.results = Results.load(tmp_path / "scaling-quick.json")
        return done

    return run


def test_one_setting_and_the_command_that_repeats_it(scaling):
    done = scaling("--lengths", "64", "--padding", "--no-dropout")
    assert "so this run is --quick" in done.err
    assert done.results.charts[0].title == "Time with padding"
    flags = "--lengths 64 --no-dropout --padding --quick --device cpu"
    assert done.results.command == f"ioattn paper scaling {flags}"


def test_a_wrong_result_gets_no_time(scaling, monkeypatch):
    real = ioattn.attention
    monkeypatch.setattr(ioattn, "attention", lambda *qkv, **options: 1.01 * real(*qkv, **options))
    done = scaling("--lengths", "64", "--no-dropout")
    assert done.status == 1
    assert done.results.charts[0].rows["64"]["ioattn"] == "wrong"
    assert "ioattn, wrong at 64: the root-mean-square error" in done.out


def test_an_interrupted_run_keeps_its_figures_and_the_last_runs(scaling, tmp_path, monkeypatch):
    real = paper.scaling.implementations

    def implementations(shape, *others):
        if shape[1] > 64:
            raise KeyboardInterrupt
        return real(shape, *others)

    monkeypatch.setattr(paper.scaling, "implementations", implementations)
    earlier = scaling("--lengths", "64", "--dropout").results
    done = scaling("--lengths", "64", "128")
    assert Results.load(tmp_path / "scaling-quick.previous.json") == earlier
    assert done.status == 130
    assert list(done.results.charts[0].rows) == ["64"]
    assert "Incomplete" in done.out


def exhausted(*_, **__):
    raise torch.OutOfMemoryError


def test_a_lack_of_memory_is_named(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(paper.long_range.recall, "draw", exhausted)
    done = cli("paper", "long-range", "--quick", "--output", tmp_path)
    assert done.status == 2
    assert "ran out of memory" in done.err


def test_a_baseline_that_runs_out_of_memory_is_no_failure(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(paper.baselines, "standard", exhausted)
    assert cli("paper", "lra", "--device", "cpu", "--output", tmp_path).status == 0
    row = Results.load(tmp_path / "lra-quick.json").charts[0].rows["1 x 512"]
    assert row["standard"] == "out of memory"
    assert row["ioattn"] > 0
