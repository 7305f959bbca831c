"""Times the butterfly pattern on short and long sequences, beside ioattn's dense kernel."""

from functools import partial
from itertools import product

import torch

import ioattn
from ioattn.bench.results import DENSE, MS, Case
from ioattn.bench.suites import Grid, Selection, Suite, dense
from ioattn.bench.suites.sparse import BLOCK, block_workload
from ioattn.bench.workload import Implementations

GRIDS = {
    "cuda": Grid(65536, 1024, (64, 128), (128, 256, 512, 768, 65536), torch.bfloat16, (DENSE,)),
    "cpu": Grid(4096, 64, (64,), (4096,), torch.float32, (DENSE,)),
}


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("butterfly")
    grid = selection.grid(GRIDS)

    def build(case: Case) -> Implementations:
        problem = grid.problem_of(case)
        mask = partial(ioattn.BlockMask.butterfly, problem.length, BLOCK, device=grid.device)
        workload = block_workload(problem, mask().layout)
        return {
            "ioattn": workload.run_by(ioattn.attention, lambda: {"block_mask": mask()}),
            DENSE: dense.implementations(problem, False)["ioattn"],
        }

    return Suite(
        title=grid.title(f"The butterfly pattern with blocks of {BLOCK}"),
        cases=[{"head dim": dim, "length": n} for dim, n in product(grid.dims, grid.lengths)],
        peers=grid.peers,
        build=build,
        time_unit=MS,
        memory=True,
    )
