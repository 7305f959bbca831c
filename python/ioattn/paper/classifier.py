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
from ioattn.paper.experiment import SPARSE, STANDARD, ExperimentContext
from ioattn.paper.model import Layers, Transformer
from ioattn.paper.tasks.corpus import BYTE_VALUES
from ioattn.paper.tasks.samples import Samples, Task
from ioattn.paper.training import Job, Trained, shuffled, train

DROPOUT = 0.1
VALIDATED = 2048  # The learning curve uses at most this many samples.


class Recipe(NamedTuple):
    layers: Layers
    length: int  #: Longer samples are cut to it.
    batch: int
    steps: int
    learning_rate: float = 1e-3
    block: int = 128  #: The butterfly pattern has blocks of this size.


class Classifier(nn.Module):
    """It has rotary positions and learned ones, and reads the mean over the real tokens."""

    def __init__(self, recipe: Recipe, task: Task, kind: str) -> None:
        super().__init__()
        layers, device = recipe.layers, task.test.tokens.device
        self.places = torch.arange(task.test.tokens.shape[1], device=device)
        self.body = Transformer(layers, BYTE_VALUES, layers.hidden)
        self.learned = nn.Parameter(torch.zeros(len(self.places), layers.width))
        self.head = nn.Sequential(nn.GELU(), nn.Linear(layers.hidden, len(task.classes)))
        self.is_padded = task.side is None
        if task.side is None:
            self.rotary = positions.along_sequence(len(self.places), layers.dim, device)
        else:
            self.rotary = positions.across_image(self.places, task.side, layers.dim)
        self.kind, self.mask = kind, None
        if kind == SPARSE:
            self.mask = ioattn.BlockMask.butterfly(len(self.places), recipe.block, device=device)

    def forward(self, samples: Samples) -> Tensor:
        real = self.places < samples.lengths[:, None]
        attend = partial(self._attention(samples.lengths, real), dropout_p=DROPOUT * self.training)
        x = self.body.embed(samples.tokens.int()) + self.learned
        x = self.body.encode(x, attend, self.rotary)
        mean = (x * real[:, :, None]).sum(1) / samples.lengths.clamp(min=1)[:, None]
        logits: Tensor = self.head(self.body.head(mean))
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
    batch_at = shuffled(len(task.training), recipe.batch, seed, ctx.device)

    def loss_at(step: int) -> Tensor:
        samples = task.training[batch_at(step)]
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
