"""Classify labelled documents from their first 256, 1024 and 4096 bytes."""

from collections.abc import Sequence
from pathlib import Path

from ioattn.bench.chart import Chart
from ioattn.paper import classifier
from ioattn.paper.classifier import Recipe
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.model import Layers
from ioattn.paper.tasks import folders

#: A recipe's length is the longest. The others are a quarter and a sixteenth of it.
FULL = Recipe(Layers(4, 2, 64, 512), length=4096, batch=32, steps=2500, stem=7)
QUICK = Recipe(Layers(1, 1, 16, 16), length=128, batch=16, steps=40, learning_rate=1e-2, stem=3)
QUICK_READ = 64


def run(
    ctx: ExperimentContext,
    folder: Path,
    lengths: Sequence[int] | None,
    steps: int | None,
    seed: int | None,
) -> None:
    recipe = QUICK if ctx.quick else FULL
    recipe = recipe._replace(steps=steps or recipe.steps)
    lengths = sorted(set(lengths or (recipe.length // 16, recipe.length // 4, recipe.length)))
    most = QUICK_READ if ctx.quick else None
    task = folders.read_documents("The folder", folder, lengths[-1], most)
    ctx.results.title = f"Classifying documents from their first bytes, with {recipe.layers}"
    ctx.note(f"{task.describe()} Each model trains for {recipe.steps} steps of {recipe.batch}.")
    accuracies = ctx.add(Chart("Test accuracy", "bytes", "%", "bars"))
    curves = ctx.add(Chart("Validation accuracy", "step", "%", "curves"))
    for length in ctx.cases(lengths, "lengths"):
        curve = curves, f"{length} bytes"
        cut = recipe._replace(length=length)
        trained = classifier.learn(ctx, task, cut, "ioattn", seed or 0, curve)
        accuracies.put(length, "ioattn", trained.test)
        whole = (task.test.lengths < length).float().mean()
        ctx.note(f"{whole:.0%} of the test documents are shorter than {length} bytes.")
