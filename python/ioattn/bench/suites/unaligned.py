"""Times a bias with rows of an odd length, as in BEiT, beside the same values in aligned rows."""

from itertools import product

import torch

from ioattn.bench.results import ALIGNED, FASTEST, US
from ioattn.bench.suites import Grid, Selection, Suite, bias

GPU_PEERS = (ALIGNED, "cuDNN", "efficient")
GRIDS = {
    "cuda": Grid(16384, 1024, (64,), (197, 257, 577), torch.bfloat16, GPU_PEERS),
    "cpu": Grid(1024, 128, (64,), (197,), torch.float32, (ALIGNED, "SDPA")),
}


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("unaligned")
    grid = selection.grid(GRIDS)
    return Suite(
        title=grid.title("A contiguous bias of shape (1, heads, length, length)"),
        cases=[{"head dim": dim, "length": n} for dim, n in product(grid.dims, grid.lengths)],
        peers=grid.peers,
        build=lambda case: bias.implementations(grid.problem_of(case), learned=False),
        versus=(ALIGNED, FASTEST),
        time_unit=US,
    )
