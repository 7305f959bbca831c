"""Learn Path-256, whose 65,536 pixels are the tokens, beside two controls."""

from ioattn.paper import path_training, path_x
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.path_training import Stage
from ioattn.paper.tasks.pathfinder import PATH_256

#: The model sees only neighbourhoods, so it learns most of the task on smaller images.
MEDIUM = PATH_256._replace(side=128, padding=1, start_distance=20, distractors=4)
SMALL = MEDIUM._replace(side=64, start_distance=10, distractors=2, distractor_dashes=3)
RECIPE = path_x.RECIPE._replace(
    name="Path-256",
    stages=[
        Stage(SMALL._replace(dashes=3), 64, 0.1),
        Stage(SMALL._replace(dashes=5), 64, 0.2),
        Stage(MEDIUM._replace(dashes=10), 16, 0.4),
        Stage(PATH_256, 8, 0.3),
    ],
    steps=3000,
    validated=128,
    tested=4096,
)


def run(ctx: ExperimentContext, steps: int | None, seed: int | None) -> None:
    path_training.run(ctx, RECIPE, steps, seed)
