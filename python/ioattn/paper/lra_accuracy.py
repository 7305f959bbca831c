"""Train on the Long Range Arena with standard attention, ioattn and block-sparse ioattn."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ioattn.bench.chart import Chart
from ioattn.bench.errors import UsageError
from ioattn.paper import classifier
from ioattn.paper.classifier import Recipe
from ioattn.paper.experiment import OURS, STANDARD, ExperimentContext
from ioattn.paper.model import Layers
from ioattn.paper.tasks import folders, listops, pathfinder
from ioattn.paper.tasks.pathfinder import PATHFINDER_32
from ioattn.paper.tasks.samples import FIRST_TRAINING_SEED, Samples, Task, generated

#: It has the size of Nystromformer's model, which the paper follows.
MODEL, TINY = Layers(2, 2, 32, 128), Layers(1, 1, 16, 16)
FULL = {
    "listops": Recipe(MODEL, length=2000, batch=32, steps=5000),
    "pathfinder": Recipe(MODEL, length=1024, batch=128, steps=16000, stem=7),
    "text": Recipe(MODEL, length=4096, batch=32, steps=2500),
    "image": Recipe(MODEL, length=1024, batch=256, steps=3000, learning_rate=4e-3),
}
QUICK = {
    name: FULL[name]._replace(layers=TINY, length=length, batch=batch, steps=4, block=16)
    for name, length, batch in (
        ("listops", 64, 8),
        ("pathfinder", 1024, 1),
        ("text", 64, 8),
        ("image", 1024, 1),
    )
}
#: The generated tasks have this many samples for training, for validation and for the test.
SPLITS = {"listops": (96000, 2000, 2000), "pathfinder": (160000, 20000, 20000)}
QUICK_SPLIT, QUICK_READ = (32, 2, 4), 8
IMAGE_SIDE = 32
EASIER_DASHES = 3, 6, 10  # Without these shorter paths, Pathfinder takes far longer to learn.
NOTES = (
    "The model has rotary and learned positions, and max pooling. Block-sparse has the butterfly "
    "pattern, and each block also sees its neighbours.",
    "ListOps and Pathfinder are regenerated. Pathfinder's training starts on shorter paths, and "
    "embeds each pixel from those around it.",
    "ioattn skips padded keys, which standard attention computes. The host may set the pace of "
    "steps this small; `ioattn paper lra` times larger ones, without padding.",
)


def run(
    ctx: ExperimentContext,
    tasks: Sequence[str] | None,
    imdb: Path | None,
    cifar: Path | None,
    steps: int | None,
    seed: int | None,
) -> None:
    recipes, seed = QUICK if ctx.quick else FULL, seed or 0
    sources = _sources(ctx.quick, seed, imdb, cifar)
    for name, flag in ("text", "--imdb"), ("image", "--cifar"):
        if name in (tasks or ()) and name not in sources:
            raise UsageError(f"--tasks: {name} needs the folder of its data in {flag}")
    # Files are read first, so that a bad one costs no training.
    chosen = {name: sources[name]() for name in sources if name in (tasks or sources)}
    ctx.results.title = f"Accuracy on the Long Range Arena, with {recipes['text'].layers}"
    for note in NOTES:
        ctx.note(note)
    accuracies = ctx.add(Chart("Test accuracy", "task", "%", "bars"))
    times = ctx.add(Chart("Training time", "task", "s", "bars"))
    for name, task in chosen.items():
        recipe = recipes[name]._replace(steps=steps or recipes[name].steps)
        ctx.note(f"{task.describe()} It trains for {recipe.steps} steps of {recipe.batch}.")
        curve = ctx.add(Chart(f"Validation accuracy on {task.name}", "step", "%", "curves"))
        for kind in ctx.cases((STANDARD, *OURS), task.name):
            trained = classifier.learn(ctx, task, recipe, kind, seed, (curve, kind))
            accuracies.put(task.name, kind, trained.test)
            times.put(task.name, kind, trained.seconds)
    for kind in OURS:
        ctx.compare(times, STANDARD, kind, mean=True)


def _sources(
    quick: bool, seed: int, imdb: Path | None, cifar: Path | None
) -> dict[str, Callable[[], Task]]:
    recipes, most = (QUICK, QUICK_READ) if quick else (FULL, None)
    splits = dict.fromkeys(SPLITS, QUICK_SPLIT) if quick else SPLITS
    sources: dict[str, Callable[[], Task]] = {}
    if imdb:
        length = recipes["text"].length
        sources["text"] = partial(folders.read_documents, "Text", imdb, length, most)
    if cifar:
        sources["image"] = partial(folders.read_images, "Image", cifar, IMAGE_SIDE, most)
    sources["listops"] = partial(_listops, recipes["listops"].length, splits["listops"], seed)
    sources["pathfinder"] = partial(_pathfinder, splits["pathfinder"], seed)
    return sources


def _listops(length: int, counts: Sequence[int], seed: int) -> Task:
    return Task("ListOps", *generated(partial(listops.draw, length), counts, seed), listops.CLASSES)


def _pathfinder(counts: Sequence[int], seed: int) -> Task:
    def draw(dashes: int, count: int, seed: int) -> Samples:
        drawn = pathfinder.draw(PATHFINDER_32._replace(dashes=dashes), count, seed)
        return Samples.of_images(drawn.pixels, drawn.labels)

    sets = generated(partial(draw, PATHFINDER_32.dashes), counts, seed)
    easier = [draw(dashes, counts[0] // 2, FIRST_TRAINING_SEED + seed) for dashes in EASIER_DASHES]
    return Task("Pathfinder", *sets, pathfinder.CLASSES, IMAGE_SIDE, easier=easier)
