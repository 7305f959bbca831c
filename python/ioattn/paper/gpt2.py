"""Compare GPT-2 small's training speed, memory and loss with eager attention, SDPA and ioattn."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ioattn.bench import huggingface
from ioattn.bench.chart import Chart
from ioattn.bench.errors import UsageError
from ioattn.bench.training import Trainer
from ioattn.paper import hf_steps
from ioattn.paper.experiment import GIB, ExperimentContext
from ioattn.paper.tasks import corpus

TOKENIZER = "openai-community/gpt2"
DROPOUTS = (0.1, 0.0)  # The first is GPT-2's own.
LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    lengths: tuple[int, ...]  #: The loss curves have the first.
    tokens: int  #: A step has at most this many, or else one sequence.
    steps: int

    def batch(self, length: int) -> int:
        return max(1, self.tokens // length)


# Three sequences of 4096 are the most that eager attention fits into 80 GB.
FULL = Size(layers=12, heads=12, lengths=(1024, 4096, 16384), tokens=12288, steps=200)
QUICK = Size(layers=2, heads=2, lengths=(64, 128), tokens=128, steps=12)


def run(
    ctx: ExperimentContext, text: Path, tokenizer: str | None, tokens: int | None, steps: int | None
) -> None:
    size = QUICK if ctx.quick else FULL
    size = replace(size, tokens=tokens or size.tokens, steps=steps or size.steps)
    words = corpus.read_text(text)
    transformers = hf_steps.load_transformers(ctx)
    tokenizer = tokenizer or ("bytes" if ctx.quick else TOKENIZER)
    ids, vocabulary = _tokenize(transformers, tokenizer, words)
    corpus.require_tokens(text, len(ids), max(size.lengths))
    ids = ids.to(ctx.device)
    ctx.results.title = (
        f"Training GPT-2 with {size.layers} layers of {size.heads} heads, "
        f"on a text of {len(ids)} tokens"
    )
    ctx.note(
        f"A step has as many sequences as make at most {size.tokens} tokens, and at least one."
    )

    def build(length: int, dropout: float) -> Any:
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=-(-vocabulary // 128) * 128,  # An odd size would slow the last product.
            n_positions=length,
            n_embd=64 * size.heads,
            n_layer=size.layers,
            n_head=size.heads,
            activation_function="gelu_pytorch_tanh",  # It is GPT-2's function, as one kernel.
            use_cache=False,
            bos_token_id=None,
            eos_token_id=None,
            **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout),
        )
        with ctx.device:
            model = transformers.GPT2LMHeadModel(config)
        model.loss_type = "ForCausalLM"  # It would guess as much, with a warning.
        return model

    _time(ctx, size, ids, build)
    _draw_curves(ctx, size, ids, partial(build, size.lengths[0], 0.0))


def _tokenize(transformers: ModuleType, name: str, words: str) -> tuple[Tensor, int]:
    """Returns the tokens, and how many kinds there are."""
    if name == "bytes":
        return corpus.as_bytes(words.encode()).long(), corpus.BYTE_VALUES
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # For a damaged file, the tokenizers library raises this very class.
        raise UsageError(
            f"--tokenizer: {name} cannot be loaded; `bytes` needs no download. {error}"
        ) from error
    return torch.tensor(tokenizer.encode(words, verbose=False)), len(tokenizer)


def _time(
    ctx: ExperimentContext, size: Size, tokens: Tensor, build: Callable[[int, float], Any]
) -> None:
    speeds = {
        dropout: ctx.add(Chart(f"Speed with dropout {dropout:g}", "length", "tokens/s", "bars"))
        for dropout in DROPOUTS
    }
    peaks = {
        dropout: ctx.add(Chart(f"Peak memory with dropout {dropout:g}", "length", "GiB", "bars"))
        for dropout in DROPOUTS
    }
    generator = torch.Generator(ctx.device).manual_seed(0)

    def measure(dropout: float, length: int) -> None:
        model = build(length, dropout)
        batch = corpus.draw_sequences(tokens, size.batch(length), length, generator)
        setting = f"With dropout {dropout:g}"
        outcomes = hf_steps.time_steps(ctx, setting, model, input_ids=batch, labels=batch)
        speed = speeds[dropout], lambda ms: batch.numel() / ms * 1e3
        ctx.record(length, outcomes, speed, (peaks[dropout], GIB))

    for dropout, length in ctx.cases(list(product(DROPOUTS, size.lengths)), "timing"):
        measure(dropout, length)
    for chart, baseline in product(speeds.values(), ("eager", "SDPA")):
        ctx.compare(chart, "ioattn", baseline)


def _draw_curves(
    ctx: ExperimentContext, size: Size, tokens: Tensor, build: Callable[[], Any]
) -> None:
    """Dropout is off, as each implementation would draw a different mask from the same seed."""
    length = size.lengths[0]
    chart = ctx.add(
        Chart(f"Training loss at length {length}, no dropout", "step", "nats", "curves", digits=4)
    )

    def train(name: str) -> list[float]:
        model = huggingface.with_attention(name, build())
        generator = torch.Generator(ctx.device).manual_seed(0)

        def loss() -> Tensor:
            batch = corpus.draw_sequences(tokens, size.batch(length), length, generator)
            return huggingface.loss_of(model, input_ids=batch, labels=batch)

        return Trainer(model, LEARNING_RATE).train(loss, size.steps, name)

    curves = {}
    for name in ctx.cases(list(huggingface.IMPLEMENTATIONS), "loss curves"):
        try:
            curves[name] = train(name)
        except torch.OutOfMemoryError:
            if name == "ioattn":
                raise
            ctx.note(f"{name} has no loss curve, as it ran out of memory.")
        for step, loss in enumerate(curves.get(name, ()), 1):
            chart.put(step, name, loss)
    first, *others = curves
    for name in others:
        gaps = [abs(a - b) for a, b in zip(curves[name], curves[first], strict=True)]
        ctx.note(
            f"{name}'s loss differs from {first}'s by {statistics.fmean(gaps):.2g} on average, "
            f"and by {max(gaps):.2g} at most."
        )
