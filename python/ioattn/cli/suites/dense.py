"""Dense self-attention over head dims, masks and lengths, at a fixed number of tokens."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.cli import peers
from ioattn.cli.check import Piece, SampledCheck
from ioattn.cli.results import Case
from ioattn.cli.suites import Grid, Selection, Suite
from ioattn.cli.trial import Contender, Shape, random_trial

GPU_PEERS = ("cuDNN", "FA3", "FA2", "unfused")
GRIDS = {
    "cuda": Grid(16384, 2048, (64, 128, 256), (512, 1024, 4096, 16384), torch.bfloat16, GPU_PEERS),
    "cpu": Grid(4096, 256, (64, 128), (512, 1024, 2048, 4096), torch.float32, ("SDPA", "unfused")),
}
# A GPU is some ten times slower in float32, so the longest length would take minutes.
FLOAT32_GRIDS = GRIDS | {
    "cuda": replace(GRIDS["cuda"], lengths=(512, 1024, 4096), peers=("efficient",))
}
LENIENCE = (
    "In float32 the efficient back end has larger errors, so it is held only to "
    "float16's floor. The JSON file has each contender's errors."
)


def suite(selection: Selection) -> Suite:
    grid = selection.grid(FLOAT32_GRIDS if selection.dtype is torch.float32 else GRIDS)
    cells = product(grid.dims, selection.masks, grid.lengths)

    def build(case: Case) -> dict[str, Contender]:
        shape = grid.shape(int(case["length"]), int(case["head dim"]))
        return contenders(shape, case["mask"] == "causal", grid.dtype, selection.device)

    return Suite(
        title=grid.title("Dense attention"),
        cases=[{"head dim": dim, "mask": mask, "length": length} for dim, mask, length in cells],
        peers=grid.peers,
        build=build,
        notes=[LENIENCE] if "efficient" in grid.peers else [],
    )


def contenders(
    shape: Shape, causal: bool, dtype: torch.dtype, device: torch.device
) -> dict[str, Contender]:
    def plain(q: Tensor, k: Tensor, v: Tensor, piece: Piece) -> Tensor:
        return peers.unfused(q, k, v, causal=causal, first_row=piece.rows.start)

    scores = shape[0] * shape[1] ** 2 / (2 if causal else 1)
    trial = lenient = random_trial(shape, dtype, device, plain, scores)
    if dtype is torch.float32:
        lenient = replace(trial, check=SampledCheck(plain, trial.inputs, trial.grad, torch.float16))
    enter = partial(Contender, trial)
    flash = enter(partial(peers.sdpa, SDPBackend.FLASH_ATTENTION, is_causal=causal))
    return {
        "ioattn": enter(partial(ioattn.attention, causal=causal)),
        "cuDNN": enter(partial(peers.sdpa, SDPBackend.CUDNN_ATTENTION, is_causal=causal)),
        "FA3": enter(partial(peers.fa3, causal=causal)),
        "FA2": flash,
        "efficient": Contender(
            lenient, partial(peers.sdpa, SDPBackend.EFFICIENT_ATTENTION, is_causal=causal)
        ),
        "SDPA": flash,  # On the CPU, this back end is PyTorch's own fused kernel.
        "unfused": enter(partial(peers.unfused, causal=causal)),
    }
