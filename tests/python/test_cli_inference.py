"""The suites of real models' calls, of whole pretrained models, of threads and of derivatives."""

import pytest
import torch

import ioattn
from ioattn.bench.errors import UsageError, WrongResultError
from ioattn.bench.harness import benchmark
from ioattn.bench.results import Results
from ioattn.bench.suites import Selection, inference, load_suite, pretrained
from ioattn.cli import report

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("suite", "flags", "cells", "peer"),
    [
        ("inference", "--lengths 40 49 50", 4, "SDPA"),
        ("threads", "--lengths 512 --passes forward", 1, "serial"),
        ("derivatives", "--lengths 256 --dims 64 --causal", 2, "unfused"),
    ],
)
def test_suite_checks_and_times_every_cell(cli, tmp_path, monkeypatch, suite, flags, cells, peer):
    monkeypatch.setattr(report, "save_plot", lambda *_: None)
    threads = torch.get_num_threads()
    ran = cli("bench", "--suite", suite, "--device", "cpu", *flags.split(), "--output", tmp_path)
    assert ran.status == 0, ran.out
    found = Results.load(tmp_path / f"{suite}.json").cells
    assert len(found) == cells
    assert all(outcome.ms for cell in found for outcome in cell.outcomes.values()), ran.out
    assert f"vs {peer}: geometric mean" in ran.out
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("length", "ignored"), [(40, "attn_mask"), (49, "attn_mask"), (50, "is_causal")]
)
def test_inference_catches_an_ignored_option(monkeypatch, length, ignored):
    def forgetful(*qkv, **options):
        del options[ignored]
        return ioattn.scaled_dot_product_attention(*qkv, **options)

    monkeypatch.setitem(inference.FUNCTIONS, "ioattn", forgetful)
    suite = load_suite("inference", Selection(CPU, lengths=[length]))
    outcomes = benchmark(lambda: suite.build(suite.cases[-1]), ["ioattn"], "forward", CPU)
    assert outcomes["ioattn"].status == "wrong"


@pytest.mark.parametrize("case", [0, 1])
def test_derivatives_catches_a_lost_term(monkeypatch, case):
    def forgetful(q, k, v, attention=ioattn.attention, **options):
        return attention(q, 0.9 * k + 0.1 * k.detach(), v, **options)

    monkeypatch.setattr(ioattn, "attention", forgetful)
    suite = load_suite("derivatives", Selection(CPU, lengths=[64], dims=[64]))
    outcomes = benchmark(lambda: suite.build(suite.cases[case]), ["ioattn"], "forward", CPU)
    assert outcomes["ioattn"].status == "wrong"


@pytest.mark.parametrize("model", ["MiniLM", "Whisper-tiny"])
def test_pretrained_model_passes_its_check_and_a_wrong_output_does_not(monkeypatch, model):
    monkeypatch.setattr(pretrained, "NEW_TOKENS", 3)
    suite = load_suite("pretrained", Selection(CPU))
    try:
        step = suite.build(next(case for case in suite.cases if case["model"] == model))["ioattn"]
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    results = step.call()
    assert step.check(results)["out"] < 1e-4
    with pytest.raises(WrongResultError):
        step.check(results | {"out": results["out"] * 1.1})


@pytest.mark.parametrize(
    ("suite", "selection", "message"),
    [
        ("inference", Selection(CPU, dims=[3]), "leave no call"),
        ("threads", Selection(CPU, dims=[3]), "leave no call"),
        ("threads", Selection(torch.device("cuda")), "needs --device cpu"),
        ("pretrained", Selection(CPU, lengths=[3]), "fixed inputs"),
    ],
)
def test_flags_that_do_not_apply_are_refused(suite, selection, message):
    with pytest.raises(UsageError, match=message):
        load_suite(suite, selection)
