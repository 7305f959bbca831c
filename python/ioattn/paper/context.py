"""Compare a small language model's held-out loss at three contexts, on the same tokens."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import ioattn
from ioattn.bench.chart import Chart
from ioattn.paper import positions
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.model import Layers, Transformer
from ioattn.paper.tasks import corpus, packages
from ioattn.paper.training import Job, Point, shuffled, train

SEEDS = 0, 1


class Size(NamedTuple):
    layers: Layers
    contexts: Sequence[int]
    batch: int  #: A step has this many sequences of the longest context.
    most_steps: int
    learning_rate: float
    validated: int  #: The learning curve uses this many such sequences.
    most_tested: int | None
    rotary_base: int = 500_000  #: Some channels then barely turn over the longest context.


FULL = Size(Layers(6, 4, 64, 1024), (1024, 4096, 16384), 4, 8000, 2e-3, 32, None)
QUICK = Size(Layers(1, 2, 16, 32), (8, 32, 128), 2, 10, 2e-2, 2, 8)


def run(
    ctx: ExperimentContext,
    text: Path,
    suffixes: Sequence[str] | None,
    steps: int | None,
    seed: int | None,
) -> None:
    size = QUICK if ctx.quick else FULL
    longest = max(size.contexts)
    *parts, notes = packages.split(text, suffixes or packages.SUFFIXES, longest + 1)
    # A shorter context cuts these sequences up, so every model meets the same tokens in each step.
    learned, held = (
        corpus.as_bytes(part).to(ctx.device).unfold(0, longest + 1, longest) for part in parts
    )
    held = held[: size.most_tested]
    size = size._replace(batch=min(size.batch, len(learned)))
    steps = steps or min(size.most_steps, len(learned) // size.batch)
    ctx.results.title = f"A language model of bytes, with {size.layers}"
    ctx.note(
        f"It makes {steps * size.batch / len(learned):.2f} passes over {len(parts[0])} bytes, "
        f"{size.batch * longest} a step, and is tested on {len(held) * longest} others."
    )
    ctx.note(" ".join(notes))
    losses = ctx.add(Chart("Held-out loss", "context", "bits a byte", "bars", digits=4))
    seeds = SEEDS if seed is None else [seed]
    curves = {
        each: ctx.add(Chart(f"Held-out loss, seed {each}", "step", "bits a byte", "curves", 4))
        for each in seeds
    }
    for each, context in ctx.cases(list(product(seeds, size.contexts)), "models"):
        job = _job(size, context, learned, held, steps, each)
        trained = train(ctx, job, partial(_show, curves[each], f"context {context}"))
        losses.put(context, f"seed {each}", trained.test)


def _show(chart: Chart, series: str, point: Point) -> None:
    chart.put(point.step, series, point.validation)


def _job(
    size: Size, context: int, learned: Tensor, held: Tensor, steps: int, seed: int
) -> Job[float]:
    torch.manual_seed(seed)
    model = Transformer(size.layers, corpus.BYTE_VALUES, corpus.BYTE_VALUES).to(learned.device)
    # Rotary positions have no weights to learn, which would hold the longer contexts back.
    rotary = positions.along_sequence(context, size.layers.dim, learned.device, size.rotary_base)
    attend = partial(ioattn.attention, causal=True)
    batch_at = shuffled(len(learned), size.batch, seed, learned.device)

    def loss_on(sequences: Tensor) -> Tensor:
        logits = model(sequences[:, :-1].reshape(-1, context).int(), attend, rotary, slice(None))
        return cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten().long())

    def bits(sequences: Tensor) -> float:
        sums = [loss_on(some) * len(some) for some in torch.split(sequences, size.batch)]
        return float(torch.stack(sums).sum()) / len(sequences) / math.log(2)

    return Job(
        name=f"context {context}, seed {seed}",
        model=model,
        steps=steps,
        learning_rate=size.learning_rate,
        seed=seed,
        loss_at=lambda step: loss_on(learned[batch_at(step)]),
        validate=partial(bits, held[:: -(-len(held) // size.validated)]),
        test=partial(bits, held),
        settings=(size, learned, held),
    )
