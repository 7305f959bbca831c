"""Trains a model of pixels on Pathfinder through a curriculum, beside two controls."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.chart import Chart
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.model import Layers
from ioattn.paper.path_model import PATCH, STEM, PixelTransformer, in_patches
from ioattn.paper.tasks import pathfinder
from ioattn.paper.tasks.pathfinder import Pictures, Style
from ioattn.paper.tasks.samples import FIRST_TRAINING_SEED, TEST_SEED, VALIDATION_SEED
from ioattn.paper.training import Job, Point, shuffled, train

MODEL, NEAR_SIGHTED, MARKERS = "ioattn", "own patch alone", "discs' places alone"
LIT = 64  # The loss for each pixel counts those that are at least this bright.
CONTROL_SHARE = 0.25  # The near-sighted control takes this share of the model's steps.
MARKER_BATCH = 512


class Stage(NamedTuple):
    style: Style
    batch: int
    share: float  #: It takes this share of the steps.


class Recipe(NamedTuple):
    name: str
    layers: Layers
    reach: int  #: Each layer sees this many patches in every direction.
    stages: Sequence[Stage]  #: The last one's style is that of the test.
    steps: int
    learning_rate: float = 1e-3
    validated: int = 512
    tested: int = 8192
    marker_images: int = 51200  #: The control that sees the discs' places learns from so many.
    marker_steps: int = 10000

    def quick(self) -> "Recipe":
        first, last = (
            stage._replace(batch=1, share=0.5) for stage in (self.stages[0], self.stages[-1])
        )
        return Recipe(self.name, Layers(1, 1, 8, 8), 1, [first, last], 2, 1e-3, 1, 2, 2, 2)


def run(ctx: ExperimentContext, recipe: Recipe, steps: int | None, seed: int | None) -> None:
    recipe = recipe.quick() if ctx.quick else recipe
    recipe = recipe._replace(steps=steps or recipe.steps)
    near_sighted = recipe._replace(reach=0, steps=math.ceil(CONTROL_SHARE * recipe.steps))
    _describe(ctx, recipe)
    style = recipe.stages[-1].style
    held = (
        _drawn(style, recipe.validated, VALIDATION_SEED, 0, ctx.device),
        _drawn(style, recipe.tested, TEST_SEED, 0, ctx.device),
    )
    jobs: dict[str, Callable[[], Job[Tensor]]] = {
        MODEL: partial(_pixel_job, MODEL, recipe, held, seed or 0),
        NEAR_SIGHTED: partial(_pixel_job, NEAR_SIGHTED, near_sighted, held, seed or 0),
        MARKERS: partial(_marker_job, recipe, held, seed or 0),
    }
    matched = pathfinder.matched_by_places(held[1])
    ctx.note(
        f"Of the test images, {len(matched)} are matched: they have as many of each label for "
        "each quadrant of the disc at a path's start and each offset to the other."
    )
    accuracies = ctx.add(Chart("Test accuracy", "images", "%", "bars"))
    curves = ctx.add(Chart("Validation accuracy at the test's difficulty", "step", "%", "curves"))
    losses = ctx.add(Chart("Training loss", "step", "nats", "curves"))

    def show(name: str, point: Point) -> None:
        if name != MARKERS:  # Its steps are of another kind.
            curves.put(point.step, name, point.validation)
            losses.put(point.step, name, point.loss)

    for name in ctx.cases(list(jobs), "models"):
        trained = train(ctx, jobs[name](), partial(show, name))
        accuracies.put("all", name, _percent(trained.test))
        if matched:
            accuracies.put("matched", name, _percent(trained.test[matched]))
        ctx.note(f"With {name}, training took {trained.seconds:.0f} s.")


def _describe(ctx: ExperimentContext, recipe: Recipe) -> None:
    side, seen = recipe.stages[-1].style.side, (2 * recipe.reach + 1) * PATCH
    ctx.results.title = f"{recipe.name}, regenerated, with {side**2} tokens and {recipe.layers}"
    ctx.note(
        f"Chance is 50%, with a standard error of {50 / math.sqrt(recipe.tested):.1f}% on "
        f"{recipe.tested} images. The test gives pixels alone, at the published difficulty."
    )
    ctx.note(
        f"Each pixel is a token, embedded from the {STEM} by {STEM} around it, with 2-D rotary "
        f"positions. Each layer shows it the {seen} by {seen} pixels around its patch."
    )
    ctx.note(
        "Training draws fresh images of growing size and difficulty, and also learns how many "
        "discs lie on each pixel's path. So the figures and the paper's are not like for like."
    )


def _drawn(style: Style, count: int, seed: int, first: int, device: torch.device) -> Pictures:
    pictures = pathfinder.draw(style, count, seed, first)
    if device.type == "cpu":
        return pictures
    return Pictures(*(x.pin_memory().to(device, non_blocking=True) for x in pictures))


def _percent(is_right: Tensor) -> float:
    return 100 * float(is_right.float().mean())


def _measures(
    logits_of: Callable[[Pictures], Tensor], held: Sequence[Pictures], batch: int
) -> tuple[Callable[[], float], Callable[[], Tensor]]:
    """Gives a job's validation, which is the accuracy, and its test, which marks right answers."""

    def is_right(pictures: Pictures) -> Tensor:
        batches = zip(*(torch.split(x, batch) for x in pictures), strict=True)
        logits = torch.cat([logits_of(Pictures(*some)) for some in batches])
        return ((logits > 0) == pictures.labels).cpu()

    return lambda: _percent(is_right(held[0])), lambda: is_right(held[1])


def _pixel_job(name: str, recipe: Recipe, held: Sequence[Pictures], seed: int) -> Job[Tensor]:
    device, stages = held[0].labels.device, recipe.stages
    torch.manual_seed(seed)
    model = PixelTransformer(recipe.layers, recipe.reach).to(device)
    ends = list(accumulate(stage.share for stage in stages[:-1]))
    most = max(stage.batch for stage in stages)

    def loss_at(step: int) -> Tensor:
        style, batch, _ = stages[bisect_right(ends, step / recipe.steps)]
        pictures = _drawn(style, batch, FIRST_TRAINING_SEED + seed, step * most, device)
        logits, of_pixels = model(pictures.pixels)
        marks = in_patches(pictures.marks.long().where(pictures.pixels >= LIT, -1))
        for_pixels = cross_entropy(of_pixels.flatten(0, 1), marks.flatten(), ignore_index=-1)
        return binary_cross_entropy_with_logits(logits, pictures.labels.float()) + for_pixels

    validate, test = _measures(lambda x: model(x.pixels)[0], held, stages[-1].batch)
    rate = recipe.learning_rate
    return Job(name, model, recipe.steps, rate, seed, loss_at, validate, test, [recipe])


def _marker_job(recipe: Recipe, held: Sequence[Pictures], seed: int) -> Job[Tensor]:
    device, style, count = held[0].labels.device, recipe.stages[-1].style, recipe.marker_images
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(5, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1), nn.Flatten(0)
    )
    model.to(device)
    places, labels = [], []
    for first in tqdm(range(0, count, MARKER_BATCH), "drawing", unit="batch", leave=False):
        drawn = pathfinder.draw(
            style, min(MARKER_BATCH, count - first), FIRST_TRAINING_SEED + seed, first
        )
        places.append(_marker_places(drawn))
        labels.append(drawn.labels)
    inputs, targets = (torch.cat(x).to(device, torch.float32) for x in (places, labels))
    batch_at = shuffled(count, MARKER_BATCH, seed, device)

    def loss_at(step: int) -> Tensor:
        batch = batch_at(step)
        return binary_cross_entropy_with_logits(model(inputs[batch]), targets[batch])

    validate, test = _measures(lambda x: model(_marker_places(x)), held, recipe.tested)
    return Job(MARKERS, model, recipe.marker_steps, 1e-2, seed, loss_at, validate, test, [recipe])


def _marker_places(pictures: Pictures) -> Tensor:
    """Gives the discs' coordinates and distance. An image does not show which disc is at a start,
    so they come in the order of the pixels."""
    side, markers = pictures.pixels.shape[1], pictures.markers
    order = (markers[:, :, 0] * side + markers[:, :, 1]).argsort()
    centred = markers.take_along_dim(order[:, :, None], 1).flatten(1) - side / 2
    distances = torch.hypot(*(centred[:, :2] - centred[:, 2:]).unbind(1))
    return 4 / side * torch.cat([centred, distances[:, None]], 1)
