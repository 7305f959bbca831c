"""The suites for servers: what they run, count and catch."""

from functools import partial

import pytest
import torch

import ioattn
from ioattn.bench import machine, peers
from ioattn.bench.errors import WrongResultError
from ioattn.bench.harness import benchmark
from ioattn.bench.measure import Timing
from ioattn.bench.paged import PagedBatch
from ioattn.bench.results import Results
from ioattn.bench.suites import Selection, load_suite, serve
from ioattn.compat import flash_attn_3

CPU = torch.device("cpu")
ONCE = Timing(rounds=0)
KINDS = [kind.name for kind in serve.KINDS["cpu"]]


def outcome_of(kind, name="ioattn", dtype=None):
    suite = load_suite("serve", Selection(CPU, dtype))
    built = suite.build(next(case for case in suite.cases if case["kind"] == kind))
    return benchmark(lambda: built, [name], "forward", CPU, ONCE)[name]


def test_serve_checks_and_times_every_kind_of_step(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "cpu_peak", lambda dtype: 1e12)
    done = cli("bench", "--suite", "serve", "--device", "cpu", "--output", tmp_path)
    assert done.status == 0, done.out
    cells = Results.load(tmp_path / "serve.json").cells
    assert [cell.case["kind"] for cell in cells] == KINDS
    for cell in cells:
        for outcome in cell.outcomes.values():
            assert outcome.ms, outcome.reason
            assert 0 < outcome.error < 1e-5
    prefill = cells[0].outcomes
    assert prefill["ioattn"].work == prefill["dense"].work == 4 * 32 * 64 * 2 * sum(range(161, 201))


@pytest.mark.parametrize("kind", ["prefill", "mixed", "ragged", "drafts", "prefix"])
def test_the_calls_of_fa3_do_the_same_work(kind, monkeypatch):
    """ioattn's own functions of the same names stand in for FlashAttention-3's."""
    monkeypatch.setattr(peers, "load_fa3", lambda: flash_attn_3)
    outcome = outcome_of(kind, "FA3", torch.bfloat16)
    assert outcome.status == "ok", outcome.reason


@pytest.mark.parametrize(
    ("kind", "ignored"),
    [("prefill", "causal"), ("mixed", "causal"), ("tree", "draft_mask"), ("e4m3", "v_scale")],
)
def test_an_ignored_option_is_caught(monkeypatch, kind, ignored):
    right = ioattn.attention_with_cache

    def careless(*arguments, **options):
        del options[ignored]
        return right(*arguments, **options)

    monkeypatch.setattr(ioattn, "attention_with_cache", careless)
    assert outcome_of(kind, dtype=torch.bfloat16).status == "wrong"


def test_the_wide_suite_gives_fa3_the_same_latent_step(monkeypatch):
    monkeypatch.setattr(peers, "load_fa3", lambda: flash_attn_3)
    suite = load_suite("wide", Selection(CPU))
    latent, dense = map(suite.build, suite.cases)
    outcomes = [
        *benchmark(lambda: latent, ["ioattn", "FA3"], "forward", CPU, ONCE).values(),
        *benchmark(lambda: dense, ["ioattn", "SDPA"], "backward", CPU, ONCE).values(),
    ]
    assert [outcome.status for outcome in outcomes] == ["ok"] * 4
    assert outcomes[0].work == 2 * 4 * (576 + 512) * 2 * (99 + 100)


def test_the_float8_suite_catches_a_small_bias(monkeypatch):
    suite = load_suite("float8", Selection(CPU, causal=True))

    def statuses():
        runs = (
            benchmark(partial(suite.build, x), ["ioattn"], "forward", CPU, ONCE)
            for x in suite.cases
        )
        return [outcomes["ioattn"].status for outcomes in runs]

    def biased(right):
        return lambda *arguments, **options: right(*arguments, **options) * 0.95

    assert statuses() == ["ok"] * 3
    for name in "attention", "attention_with_cache":
        monkeypatch.setattr(ioattn, name, biased(getattr(ioattn, name)))
    assert statuses() == ["wrong"] * 3


def test_only_the_prefix_has_shared_pages():
    batch = PagedBatch(serve.prefixed(3, 32, 20), 8, torch.float32, CPU)
    assert (batch.table[:, :2] == batch.table[0, :2]).all()
    assert len(batch.table.unique()) == len(batch.k) == 2 + 3 * 2


def test_each_row_on_a_gpu_has_its_own_labels_and_a_peer():
    suite = load_suite("serve", Selection(torch.device("cuda")))
    assert len({tuple(case.values()) for case in suite.cases}) == len(suite.cases)
    assert all(any(suite.has_peer(peer, case) for peer in suite.peers) for case in suite.cases)


def test_batching_counts_new_tokens_and_catches_wrong_ones():
    pytest.importorskip("transformers")
    suite = load_suite("batching", Selection(CPU))
    built = suite.build(suite.cases[0])
    for name, step in built.items():
        results = step.call()
        assert step.check(results)["out"] < 1e-5, name
        assert step.new_outcome("forward").work == results["tokens"].numel()
    with pytest.raises(WrongResultError):
        step.check(results | {"tokens": results["tokens"].roll(1, 0)})
