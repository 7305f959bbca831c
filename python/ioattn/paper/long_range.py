"""Learn a generated long-range task, dense and block-sparse, beside a local window."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import ioattn
from ioattn.bench.chart import Chart
from ioattn.bench.measure import Attention
from ioattn.bench.training import Trainer, mixed_precision
from ioattn.paper.experiment import SPARSE, ExperimentContext
from ioattn.paper.model import Layers, Transformer
from ioattn.paper.tasks import recall

CONTROL = "local window"
LEARNING_RATE = 3e-3


class Stage(NamedTuple):
    length: int
    batch: int
    steps: int
    rate: float  #: It scales the learning rate, which small batches need lower.


class Size(NamedTuple):
    layers: Layers
    #: Untrained, attention gives a token 1 / length of its weight, which at the full length is too
    #: little to learn from. So the same model goes from short sequences to long ones.
    stages: Sequence[Stage]
    longest_dense: int
    block: int  #: It is the BigBird pattern's block, and the window's reach to either side.
    held_out: int


FULL = Size(
    Layers(2, 2, 64, 256),
    [
        Stage(64, 256, 200, 1.0),
        Stage(256, 128, 60, 0.5),
        Stage(1024, 64, 60, 0.3),
        Stage(4096, 32, 60, 0.2),
        Stage(16384, 16, 60, 0.1),
        Stage(65536, 8, 60, 0.1),
    ],
    longest_dense=16384,
    block=128,
    held_out=1024,
)
QUICK = Size(Layers(2, 1, 32, 32), [Stage(16, 64, 120, 2.0), Stage(128, 16, 10, 0.5)], 128, 16, 128)


def run(ctx: ExperimentContext, seed: int | None) -> None:
    size = QUICK if ctx.quick else FULL
    ctx.results.title = f"Recall across half the sequence, by {size.layers}. This is not Path-X"
    chance = 1 / recall.CLASSES
    error = math.sqrt(chance * (1 - chance) / size.held_out)
    ctx.note(
        f"Chance is {chance:.1%}, with a standard error of {error:.1%} on {size.held_out} samples."
    )
    ctx.note("The first token asks for a class that one token of the second half holds.")
    ctx.note("Each model goes through the lengths in turn, and answers at the first token.")
    ctx.note(
        f"{SPARSE} is ioattn under the BigBird pattern, where the first token sees every other. "
        f"The window reaches {size.layers.depth * size.block} tokens over all layers."
    )
    chart = ctx.add(Chart("Held-out accuracy after each stage", "length", "%", "growth"))
    for name in ctx.cases(("ioattn", SPARSE, CONTROL), "models"):
        for length, accuracy in _learn(name, size, seed or 0, ctx.device):
            chart.put(length, name, 100 * accuracy)


def _attention(name: str, length: int, block: int, device: torch.device) -> Attention:
    if name == SPARSE:
        mask = ioattn.BlockMask.bigbird(length, block, device=device)
        return partial(ioattn.attention, block_mask=mask)
    return partial(ioattn.attention, window=(block, block) if name == CONTROL else None)


def _learn(name: str, size: Size, seed: int, device: torch.device) -> Iterator[tuple[int, float]]:
    """Yields each stage's length, and the accuracy there."""
    torch.manual_seed(seed)
    model = Transformer(size.layers, recall.VOCABULARY, recall.CLASSES).to(device)
    trainer = Trainer(model, LEARNING_RATE)
    learned, held = (torch.Generator(device).manual_seed(2 * seed + i) for i in range(2))

    def loss(stage: Stage, attend: Attention) -> Tensor:
        tokens, labels = recall.draw(stage.batch, stage.length, learned)
        return cross_entropy(model(tokens, attend), labels)

    @torch.no_grad()
    def accuracy(stage: Stage, attend: Attention) -> float:
        tokens, labels = recall.draw(stage.batch, stage.length, held)
        with mixed_precision(device):
            return float((model(tokens, attend).argmax(1) == labels).float().mean())

    for stage in size.stages:
        if name == "ioattn" and stage.length > size.longest_dense:
            return
        attend = _attention(name, stage.length, size.block, device)
        trainer.train(
            partial(loss, stage, attend), stage.steps, f"length {stage.length}", stage.rate
        )
        batches = size.held_out // stage.batch
        yield stage.length, sum(accuracy(stage, attend) for _ in range(batches)) / batches
