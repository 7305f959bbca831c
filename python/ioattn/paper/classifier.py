"""Trains a transformer to classify sequences, with one of three kinds of attention."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import ioattn
from ioattn.bench import peers
from ioattn.bench.chart import Chart
from ioattn.bench.measure import Attention
from ioattn.paper import baselines, positions
from ioattn.paper.embeddings import ByteEmbedding, GreyEmbedding
from ioattn.paper.experiment import SPARSE, STANDARD, ExperimentContext
from ioattn.paper.model import Layer, Layers
from ioattn.paper.tasks.samples import Samples, Task
from ioattn.paper.training import Job, Trained, shuffled, train

VALIDATED = 2048  # The learning curve uses at most this many samples.


class Recipe(NamedTuple):
    layers: Layers
    length: int  #: Longer samples are cut to it.
    batch: int
    steps: int
    learning_rate: float = 1e-3
    stem: int = 1  #: A token is embedded from so many around it, along each axis.
    block: int = 128  #: The block mask has blocks of this size.
    dropout: float = 0.1
    easier_share: float = 0.15  #: Each of a task's easier sets takes this share of the steps.


def butterfly_and_neighbours(length: int, block: int, device: torch.device) -> ioattn.BlockMask:
    """In a butterfly alone, the two middle blocks are more hops apart than a model has layers."""
    butterfly = ioattn.BlockMask.butterfly(length, block, device=device)
    neighbours = ioattn.BlockMask.sliding_window(length, block, window=1, device=device)
    return ioattn.BlockMask(butterfly.layout | neighbours.layout, block)


class Classifier(nn.Module):
    """It has rotary positions and learned ones, and reads each channel's maximum over the real
    tokens."""

    def __init__(self, recipe: Recipe, task: Task, kind: str) -> None:
        super().__init__()
        size, device = recipe.layers, task.test.tokens.device
        self.places = torch.arange(task.test.tokens.shape[1], device=device)
        self.is_padded = task.side is None
        if task.side is None:
            self.embed: nn.Module = ByteEmbedding(size.width, recipe.stem)
            self.rotary = positions.along_sequence(len(self.places), size.dim, device)
        else:
            self.embed = GreyEmbedding(size.width, recipe.stem, task.side)
            self.rotary = positions.across_image(self.places, task.side, size.dim)
        self.position_table = nn.Parameter(torch.zeros(len(self.places), size.width))
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.depth))
        self.head = nn.Sequential(
            nn.LayerNorm(size.width),
            nn.Linear(size.width, size.hidden),
            nn.GELU(),
            nn.Linear(size.hidden, len(task.classes)),
        )
        self.kind, self.dropout, self.mask = kind, recipe.dropout, None
        if kind == SPARSE:
            self.mask = butterfly_and_neighbours(len(self.places), recipe.block, device)

    def forward(self, samples: Samples) -> Tensor:
        lengths = samples.lengths.clamp(min=1)  # An empty document needs a maximum too.
        real = self.places < lengths[:, None]
        attend = partial(self._attention(lengths, real), dropout_p=self.dropout * self.training)
        x = self.embed(samples.tokens) + self.position_table
        for layer in self.layers:
            x = layer(x, attend, self.rotary)
        logits: Tensor = self.head(x.where(real[:, :, None], -torch.inf).amax(1))
        return logits

    def _attention(self, lengths: Tensor, real: Tensor) -> Attention:
        if self.kind != STANDARD:
            kv_lengths = lengths if self.is_padded else None
            return partial(ioattn.attention, kv_lengths=kv_lengths, block_mask=self.mask)
        bias = peers.as_bias(real[:, None, None], torch.float32) if self.is_padded else None
        return partial(baselines.standard, bias=bias)


def accuracy(logits_of: Callable[[Samples], Tensor], samples: Samples, batch: int) -> float:
    """It is in percent."""
    batches = (samples[first : first + batch] for first in range(0, len(samples), batch))
    right = [(logits_of(some).argmax(1) == some.labels).sum() for some in batches]
    return 100 * float(torch.stack(right).sum()) / len(samples)


def learn(
    ctx: ExperimentContext,
    task: Task,
    recipe: Recipe,
    kind: str,
    seed: int,
    curve: tuple[Chart, str],
) -> Trained[float]:
    """Every kind of attention starts from the same weights, and sees the same batches. `curve` is
    the chart of the learning curve, and its series."""
    task, (chart, series) = task.cut(recipe.length, ctx.device), curve
    torch.manual_seed(seed)
    model = Classifier(recipe, task, kind).to(ctx.device)
    stages = [
        (each, shuffled(len(each), recipe.batch, seed, ctx.device))
        for each in (*task.easier, task.training)
    ]

    def loss_at(step: int) -> Tensor:
        stage = min(int(step / recipe.steps / recipe.easier_share), len(task.easier))
        training, batch_at = stages[stage]
        samples = training[batch_at(step)]
        return cross_entropy(model(samples), samples.labels)

    job = Job(
        name=f"{task.name}, {series}",
        model=model,
        steps=recipe.steps,
        learning_rate=recipe.learning_rate,
        seed=seed,
        loss_at=loss_at,
        validate=partial(accuracy, model, task.validation[:VALIDATED], recipe.batch),
        test=partial(accuracy, model, task.test, recipe.batch),
        settings=(recipe, kind, *task.tensors),
    )
    return train(ctx, job, lambda point: chart.put(point.step, series, point.validation))
