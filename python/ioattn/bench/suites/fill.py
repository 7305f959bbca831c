"""Times calls whose tiles fill a large GPU badly: too few, just over a wave, or on few KV heads."""

from typing import NamedTuple

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Timing
from ioattn.bench.results import US, Case
from ioattn.bench.suites import Grid, Selection, Suite, dense
from ioattn.bench.workload import Implementations, Problem

CALLS = 10  # A round has this many. Among a few short calls, the events' own cost would show.
#: Only the dtype and the peers count, as each call has its own size.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("cuDNN", "FA3")),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}


class Size(NamedTuple):
    """Each call has a batch of one sequence."""

    dim: int
    length: int
    heads: int
    kv_heads: int

    @property
    def label(self) -> str:
        shared = f" on {self.kv_heads}" if self.kv_heads != self.heads else ""
        return f"{self.length} x {self.heads}{shared}"


#: The comments count tiles of 128 rows, of which an H100 runs 132 at a time.
SIZES = {
    "cuda": (
        Size(64, 512, 12, 12),  # 48: one request to a small encoder.
        Size(64, 1500, 12, 12),  # 144: a speech encoder.
        Size(64, 4096, 2, 2),  # 64: a long sequence, with its heads spread over GPUs.
        Size(128, 1024, 4, 4),  # 32
        Size(128, 4352, 4, 4),  # 136: an image's 4096 tokens and a prompt's 256.
        Size(128, 8192, 2, 2),  # 128, and very unequal ones if causal.
        Size(128, 640, 32, 8),  # 160 of queries and 40 of keys: a short prompt.
        Size(128, 2048, 32, 8),  # 512 and 128
        Size(128, 2048, 32, 1),  # 512 and 16
        Size(128, 4096, 8, 1),  # 256 and 32: an eighth of a model with 64 heads on 8.
        Size(256, 2048, 8, 1),  # 128 and 16: a small multi-query model.
    ),
    "cpu": (Size(64, 128, 2, 2), Size(64, 1024, 1, 1), Size(128, 256, 8, 1)),
}


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    sizes = {(size.dim, size.label): size for size in _chosen(selection)}

    def build(case: Case) -> Implementations:
        dim, length, heads, kv_heads = sizes[int(case["head dim"]), str(case["length x heads"])]
        problem = Problem(1, length, heads, dim, grid.dtype, grid.device)
        return dense.implementations(problem, dense.is_causal(case), kv_heads)

    return Suite(
        title=f"Calls that fill the device badly, in {grid.dtype_name}, batch = 1",
        cases=[
            {"mask": mask, "head dim": dim, "length x heads": label}
            for mask in selection.masks
            for dim, label in sizes
        ],
        peers=grid.peers,
        build=build,
        time_unit=US,
        timing=Timing(CALLS),
        notes=["8 on 1 is 8 query heads on 1 KV head."],
    )


def _chosen(selection: Selection) -> list[Size]:
    """The flags choose among the sizes: with another length, one might fill the GPU well."""
    sizes, dims, lengths = SIZES[selection.device.type], selection.dims, selection.lengths
    chosen = [
        size
        for size in sizes
        if (not dims or size.dim in dims) and (not lengths or size.length in lengths)
    ]
    if not chosen:
        known = ", ".join(dict.fromkeys(f"{each.dim} and {each.length}" for each in sizes))
        raise UsageError(f"--dims and --lengths: the fill suite has only {known}")
    return chosen
