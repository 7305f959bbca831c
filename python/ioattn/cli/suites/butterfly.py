"""The butterfly pattern on a long sequence, beside ioattn's dense kernel on the same inputs."""

from functools import partial
from itertools import product

import torch

import ioattn
from ioattn.cli.results import DENSE, MS, Case
from ioattn.cli.suites import Grid, Selection, Suite, dense
from ioattn.cli.suites.sparse import BLOCK, block_trial
from ioattn.cli.trial import Contender

GRIDS = {
    "cuda": Grid(65536, 1024, (64, 128), (65536,), torch.bfloat16, (DENSE,)),
    "cpu": Grid(4096, 64, (64,), (4096,), torch.float32, (DENSE,)),
}


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("butterfly")
    grid, device = selection.grid(GRIDS), selection.device

    def build(case: Case) -> dict[str, Contender]:
        length = int(case["length"])
        shape = grid.shape(length, int(case["head dim"]))
        mask = partial(ioattn.BlockMask.butterfly, length, block_size=BLOCK, device=device)
        trial = block_trial(shape, grid.dtype, mask().layout)
        return {
            "ioattn": Contender(trial, ioattn.attention, lambda: {"block_mask": mask()}),
            DENSE: dense.contenders(shape, False, grid.dtype, device)["ioattn"],
        }

    return Suite(
        title=grid.title(f"The butterfly pattern with blocks of {BLOCK}"),
        cases=[{"head dim": dim, "length": n} for dim, n in product(grid.dims, grid.lengths)],
        peers=grid.peers,
        build=build,
        time_unit=MS,
        memory=True,
    )
