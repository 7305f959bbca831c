"""Times dense self-attention over head dims, masks and lengths, at a fixed number of tokens."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import peers
from ioattn.bench.results import Case
from ioattn.bench.roofline import measure_ceilings
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementations, Problem

FUSED_PEERS = ("cuDNN", "FA3", "FA2", "efficient")
GPU_PEERS = ("cuDNN", "FA3", "FA2", "unfused")
GRIDS = {
    "cuda": Grid(16384, 2048, (64, 128, 256), (512, 1024, 4096, 16384), torch.bfloat16, GPU_PEERS),
    "cpu": Grid(4096, 256, (64, 128), (512, 1024, 2048, 4096), torch.float32, ("SDPA", "unfused")),
}
# A GPU is some ten times slower in float32, so the longest length would take minutes.
FLOAT32_GRIDS = GRIDS | {
    "cuda": replace(GRIDS["cuda"], lengths=(512, 1024, 4096), peers=("efficient",))
}


def suite(selection: Selection) -> Suite:
    grid, device = grid_for(selection), selection.device
    ceilings = partial(measure_ceilings, device, grid.dtype) if device.type == "cuda" else None
    return replace(sweep("Dense attention", grid, selection), ceilings=ceilings)


def grid_for(selection: Selection) -> Grid:
    return selection.grid(FLOAT32_GRIDS if selection.dtype is torch.float32 else GRIDS)


def sweep(subject: str, grid: Grid, selection: Selection, kv_heads: int = 0) -> Suite:
    """Runs each of the grid's head dims and lengths, under each of the selected masks."""
    cells = product(grid.dims, selection.masks, grid.lengths)
    return Suite(
        title=grid.title(subject),
        cases=[{"head dim": dim, "mask": mask, "length": length} for dim, mask, length in cells],
        peers=grid.peers,
        build=lambda case: implementations(grid.problem_of(case), is_causal(case), kv_heads),
    )


def is_causal(case: Case) -> bool:
    return case["mask"] == "causal"


def implementations(
    problem: Problem, causal: bool, kv_heads: int = 0, keys: int = 0, v_dim: int = 0
) -> Implementations:
    """By default k and v have the shape of q."""
    workload = problem.workload(kv_heads=kv_heads, keys=keys, v_dim=v_dim, causal=causal)
    run_by = workload.moving_all().run_by
    sdpa = partial(peers.sdpa, is_causal=causal, enable_gqa=kv_heads not in (0, problem.heads))
    flash = run_by(partial(sdpa, SDPBackend.FLASH_ATTENTION))
    return {
        "ioattn": run_by(ioattn.attention, causal=causal),
        "cuDNN": run_by(partial(sdpa, SDPBackend.CUDNN_ATTENTION)),
        "FA3": run_by(peers.fa3, causal=causal),
        "FA2": flash,
        "efficient": run_by(partial(sdpa, SDPBackend.EFFICIENT_ATTENTION)),
        "SDPA": flash,  # On the CPU, this back end is PyTorch's own fused kernel.
        "unfused": run_by(peers.unfused, causal=causal),
    }
