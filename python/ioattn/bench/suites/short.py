"""Times very many short sequences, such as video frames, where memory sets the speed."""

from functools import partial
from itertools import product

import torch

from ioattn.bench.results import FASTEST, Case
from ioattn.bench.roofline import measure_ceilings
from ioattn.bench.suites import Grid, Selection, Suite, dense, packed
from ioattn.bench.workload import Implementations

PACKED_PEERS = ("FA2", "efficient")
GRIDS = {
    "cuda": Grid(65536, 1024, (32, 64), (8, 16, 32, 64), torch.bfloat16, dense.FUSED_PEERS),
    "cpu": Grid(2048, 128, (32, 64), (8, 64), torch.float32, ("SDPA",)),
}


def suite(selection: Selection) -> Suite:
    grid, device = selection.grid(GRIDS), selection.device
    ceilings = partial(measure_ceilings, device, grid.dtype) if device.type == "cuda" else None
    cells = product(("dense", "packed"), grid.dims, selection.masks, grid.lengths)

    def build(case: Case) -> Implementations:
        if case["layout"] == "dense":
            return dense.implementations(grid.problem_of(case), dense.is_causal(case))
        return packed.implementations(grid, case | {"longest": case["length"]}, shortest=1)

    return Suite(
        title=grid.title("Short sequences"),
        cases=[
            {"layout": layout, "head dim": dim, "mask": mask, "length": length}
            for layout, dim, mask, length in cells
        ],
        peers=grid.peers,
        build=build,
        versus=(FASTEST,),
        has_peer=lambda peer, case: case["layout"] == "dense" or peer in PACKED_PEERS,
        notes=[
            "Packed sequences have from one token to the given length.",
            "They do not run on cuDNN, nor on FA3, which faults on thousands of them.",
        ],
        ceilings=ceilings,
    )
