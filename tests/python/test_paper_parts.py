"""What the paper's experiments are made of."""

import os
import sys

import pytest
import torch

import ioattn
from ioattn.bench import machine, peers, plot
from ioattn.bench.chart import Chart
from ioattn.bench.errors import UsageError
from ioattn.bench.measure import bind_pass, peak_bytes
from ioattn.paper import baselines, probes, profiler
from ioattn.paper.tasks import corpus, recall

CPU = torch.device("cpu")


def random_inputs(length):
    generator = torch.Generator().manual_seed(0)
    *qkv, grad = torch.randn(4, 2, length, 2, 8, generator=generator)
    return dict(zip("qkv", qkv, strict=True)), grad


def test_chunked_attention_is_exact_in_linear_memory(monkeypatch):
    monkeypatch.setattr(baselines, "CHUNK", 48)
    short, long = (
        bind_pass("forward+backward", baselines.chunked, *random_inputs(n)) for n in (200, 400)
    )
    exact = bind_pass("forward+backward", peers.unfused, *random_inputs(200))
    torch.testing.assert_close(short(), exact())
    assert peak_bytes(long, CPU) < 2.1 * peak_bytes(short, CPU)


def test_linformer_attends_to_mixtures_of_the_visible_keys():
    q, k, v = random_inputs(300)[0].values()
    projections = baselines.linformer_projections(300, torch.float32, CPU)
    assert projections.shape == (2, 256, 300)
    visible = (torch.arange(300) < 290).expand(2, 1, 1, 300)
    mixed = (
        torch.einsum("rn,bnhd->brhd", projection[:, :290], tensor[:, :290])
        for projection, tensor in zip(projections, (k, v), strict=True)
    )
    found = baselines.linformer(q, k, v, projections=projections, visible=visible)
    torch.testing.assert_close(found, ioattn.attention(q, *mixed))


def test_tiles_as_heads_are_the_same_attention():
    q, k, v = (tensor[:, :, :1] for tensor in random_inputs(96)[0].values())
    found = ioattn.attention(probes.as_heads(q, 32), k, v)
    assert found.shape == (2, 32, 3, 8)
    torch.testing.assert_close(found, probes.as_heads(ioattn.attention(q, k, v), 32))


@pytest.mark.parametrize("length", [16, 100, 1024])
def test_the_answer_needs_both_ends(length):
    tokens, labels = recall.draw(2000, length, torch.Generator().manual_seed(0))
    assert tokens.max() < recall.VOCABULARY
    assert (tokens[:, 1 : length // 2] < recall.FILLERS).all()
    pairs = tokens[tokens >= recall.FIRST_PAIR].view(2000, recall.CLASSES) - recall.FIRST_PAIR
    keys, classes = pairs // recall.CLASSES, pairs % recall.CLASSES
    for each_once in (keys, classes):
        assert (each_once.sort().values == torch.arange(recall.CLASSES)).all()
    asked = tokens[:, :1] - recall.FIRST_QUESTION
    assert torch.equal(classes[keys == asked], labels)
    for guess in (asked[:, 0], *classes.T):  # From the question alone, or from the pairs alone.
        assert (guess == labels).float().mean() == pytest.approx(1 / 8, abs=0.03)


def test_text_from_windows_is_the_same_text(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffGenèse\r\n1\r\n".encode())
    tokens = corpus.as_bytes(corpus.read_text(tmp_path / "text").encode())
    assert bytes(tokens.tolist()) == "Genèse\n1\n".encode()


@pytest.mark.parametrize("figures", [(0.3, 0.4), (2, 9), (3, 60), (1, 5000)])
def test_a_logarithmic_axis_can_be_read(figures):
    results = machine.begin_run(CPU, ["--quick"])
    results.charts.append(chart := Chart("", "", "", "log"))
    for x, figure in enumerate(figures, 1):
        chart.put(x, "ioattn", figure)
    drawing = plot.draw(results)
    lowest, highest = drawing.axes[0].get_ylim()
    assert sum(lowest <= tick <= highest for tick in drawing.axes[0].get_yticks()) >= 2
    assert "a quick run" in drawing.get_suptitle()


TABLE = """\
"ID","Kernel Name","dram__bytes_read.sum","dram__bytes_write.sum","lts__t_sectors_srcunit_tex.sum"
"","","byte","byte","sector"
"0","ioattn_prepare","2,132,224","0","132,711"
"1","ioattn_backward","6,398,976","1,792","1,189,952"
"2","cuda::<unnamed>::spin_kernel(long)","256","0","1"
"3","void softmax<float, 8>(int, int)","100","20","3"
"4","cuda::<unnamed>::spin_kernel(long)","256","0","1"
"""


@pytest.fixture
def measure_with(tmp_path, monkeypatch):
    """Profiles two calls with a stand-in for ncu."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def measure(table=None, status=0):
        if table is not None:
            script = f"#!{sys.executable}\nprint({table!r}); raise SystemExit({status})"
            (tmp_path / "ncu").write_text(script)
            os.chmod(tmp_path / "ncu", 0o755)
        return profiler.measure([probes.Probe("tiled", 256, 1)] * 2, torch.device("cuda", 0))

    return measure


def test_a_calls_kernels_are_summed(measure_with):
    assert measure_with(TABLE) == [(1_322_663 * 32, 8_532_992), (96, 120)]


@pytest.mark.parametrize(
    ("table", "status", "message"),
    [
        (None, 0, "is not on the PATH"),
        (
            "==PROF== Connected\n==ERROR== ERR_NVGPUCTRPERM",
            1,
            "failed:\n==ERROR== ERR_NVGPUCTRPERM",
        ),
        (TABLE.replace('"100"', '"n/a"'), 0, "lacks a counter"),
        (TABLE.rpartition('"4"')[0], 0, "saw 1 of 2 calls"),
    ],
)
def test_the_profilers_failures(measure_with, table, status, message):
    with pytest.raises(UsageError, match=message):
        measure_with(table, status)
