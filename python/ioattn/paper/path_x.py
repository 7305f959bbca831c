"""Learn Path-X, whose 16,384 pixels are the tokens, beside two controls."""

from ioattn.paper import path_training
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.model import Layers
from ioattn.paper.path_training import Recipe, Stage
from ioattn.paper.tasks.pathfinder import PATH_X

SMALL = PATH_X._replace(side=64, start_distance=10, distractors=2, distractor_dashes=3)
RECIPE = Recipe(
    "Path-X",
    Layers(12, 2, 64, 256),
    reach=2,
    stages=[
        Stage(SMALL._replace(dashes=3), 64, 0.1),
        Stage(SMALL._replace(dashes=5), 64, 0.2),
        Stage(PATH_X._replace(dashes=10), 16, 0.2),
        Stage(PATH_X, 16, 0.5),
    ],
    steps=4000,
)


def run(ctx: ExperimentContext, steps: int | None, seed: int | None) -> None:
    path_training.run(ctx, RECIPE, steps, seed)
