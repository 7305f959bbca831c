"""Times dense attention at lengths and head dims that tiles fit badly."""

from dataclasses import replace
from itertools import product

import torch

from ioattn.bench.suites import Grid, Selection, Suite, dense

DIMS = (32, 64, 80, 96, 128, 192)
GRIDS = {
    "cuda": Grid(16384, 2048, DIMS, (197, 777, 3000), torch.bfloat16, ("cuDNN", "FA3")),
    "cpu": Grid(1024, 256, (32, 80), (197, 777), torch.float32, ("SDPA",)),
}


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    cells = product(grid.lengths, selection.masks, grid.dims)
    return replace(
        dense.sweep("Awkward lengths and head dims", grid, selection),
        # The dims are many, so they go on a plot's x axis.
        cases=[{"length": length, "mask": mask, "head dim": dim} for length, mask, dim in cells],
        notes=["The batch and the number of heads are rounded down."],
    )
