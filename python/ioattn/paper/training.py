"""Trains one model of an experiment, with a learning curve and checkpoints."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.training import Trainer, mixed_precision
from ioattn.paper.checkpoints import State
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.model import compile_around_attention

T = TypeVar("T")
Figure = TypeVar("Figure")

CHECKPOINT_SECONDS = 30.0
CURVE_POINTS, QUICK_CURVE_POINTS = 20, 2


@dataclass(frozen=True)
class Job(Generic[T]):
    name: str
    model: torch.nn.Module
    steps: int
    learning_rate: float
    seed: int
    loss_at: Callable[[int], Tensor]  #: Its batch must depend on the step alone.
    validate: Callable[[], float]
    test: Callable[[], T]  #: It runs after the last step, and the checkpoint keeps its result.
    settings: Sequence[object]  #: These are the data and whatever else decides the result.


class Point(NamedTuple):
    step: int
    loss: float  #: This is the mean since the point before.
    validation: float


@dataclass(frozen=True)
class Trained(Generic[T]):
    test: T
    seconds: float  #: They count the steps alone, without evaluation or the warm-up.


def train(ctx: ExperimentContext, job: Job[T], show: Callable[[Point], None]) -> Trained[T]:
    """Goes on from the job's checkpoint, if it has one. `show` gets every point of the curve."""
    run = _Run(job, ctx.device)
    settings = job.model, job.steps, job.learning_rate, job.seed, ctx.device.type, *job.settings
    path = ctx.checkpoints.path_of(job.name, settings)
    ctx.checkpoints.resume(path, run.restore)
    for point in run.curve:
        show(point)
    if run.step:
        ctx.note("This run went on from checkpoints.")
    if run.test is None:
        count = QUICK_CURVE_POINTS if ctx.quick else CURVE_POINTS
        stops = sorted({-(-job.steps * n // count) for n in range(1, count + 1)})
        if not ctx.quick:
            compile_around_attention(job.model)
        run.warm_up()
        saved = time.monotonic()
        with tqdm(
            desc=job.name, total=job.steps, initial=run.step, unit="step", leave=False
        ) as bar:
            while run.step < job.steps:
                stop = next(stop for stop in stops if stop > run.step)
                run.advance(stop, saved + CHECKPOINT_SECONDS, bar.update)
                if run.step == stop:
                    show(run.add_point())
                    bar.set_postfix(loss=run.curve[-1].loss, validation=run.curve[-1].validation)
                    ctx.save()
                if time.monotonic() >= saved + CHECKPOINT_SECONDS:
                    ctx.checkpoints.save(path, run.state())
                    saved = time.monotonic()
        run.test = run.evaluate(job.test)
        ctx.checkpoints.save(path, run.state())
    return Trained(run.test, run.seconds)


def shuffled(count: int, batch: int, seed: int, device: torch.device) -> Callable[[int], Tensor]:
    """Gives each step's samples. Every pass over all `count` of them has an order of its own."""
    batch = min(batch, count)

    @lru_cache(1)
    def order(epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(_mixed(seed, epoch))
        return torch.randperm(count, generator=generator).to(device)

    def at(step: int) -> Tensor:
        epoch, index = divmod(step, count // batch)
        return order(epoch)[index * batch : (index + 1) * batch]

    return at


def _mixed(seed: int, number: int) -> int:
    """The CPU's generator reads only 32 bits of a seed."""
    return (seed * 1_000_003 + number) % 2**32


@dataclass
class _Run(Generic[T]):
    job: Job[T]
    device: torch.device
    step: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0  #: It sums the steps since the last point.
    curve: list[Point] = field(default_factory=list)
    test: T | None = None

    def __post_init__(self) -> None:
        self.trainer = Trainer(self.job.model, self.job.learning_rate)

    def state(self) -> State:
        return {
            "model": self.job.model.state_dict(),
            "optimizer": self.trainer.optimizer.state_dict(),
            "curve": [tuple(point) for point in self.curve],
            **{name: getattr(self, name) for name in ("step", "seconds", "loss_sum", "test")},
        }

    def restore(self, state: State) -> None:
        self.job.model.load_state_dict(state["model"])
        self.trainer.optimizer.load_state_dict(state["optimizer"])
        self.curve = [Point(*point) for point in state["curve"]]
        self.step, self.seconds = state["step"], state["seconds"]
        self.loss_sum, self.test = state["loss_sum"], state["test"]

    def warm_up(self) -> None:
        """Compiles the kernels, and changes no weight."""
        with mixed_precision(self.device):
            loss = self.job.loss_at(min(self.step, self.job.steps - 1))
        loss.backward()  # type: ignore[no-untyped-call]
        self.trainer.optimizer.zero_grad()
        torch.get_device_module(self.device).synchronize(self.device)

    def advance(self, stop: int, deadline: float, on_step: Callable[[], object]) -> None:
        """Takes one step, and more until `stop` or the deadline."""
        began, losses = time.monotonic(), list[Tensor]()
        while self.step < stop and not (losses and time.monotonic() >= deadline):
            torch.manual_seed(_mixed(self.job.seed, self.step))  # Dropout resumes exactly too.
            self.trainer.schedule(self.step, self.job.steps)
            losses.append(self.trainer.step(lambda: self.job.loss_at(self.step)))
            self.step += 1
            on_step()
        self.loss_sum += float(torch.stack(losses).double().sum())  # This waits for the device.
        self.seconds += time.monotonic() - began

    def add_point(self) -> Point:
        steps = self.step - (self.curve[-1].step if self.curve else 0)
        self.curve.append(Point(self.step, self.loss_sum / steps, self.evaluate(self.job.validate)))
        self.loss_sum = 0.0
        return self.curve[-1]

    def evaluate(self, measure: Callable[[], Figure]) -> Figure:
        """It runs uncompiled, since each size of batch would need a compile of its own."""
        self.job.model.eval()
        with (
            torch.no_grad(),
            mixed_precision(self.device),
            torch.compiler.set_stance("force_eager"),
        ):
            figure = measure()
        self.job.model.train()
        return figure
