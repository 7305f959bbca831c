"""Calls whose tiles fill a large GPU badly: too few, just over a wave, or on few KV heads."""

from typing import NamedTuple

import torch

from ioattn.cli.errors import UsageError
from ioattn.cli.results import US, Case
from ioattn.cli.suites import Grid, Selection, Suite, dense
from ioattn.cli.trial import Contender

CALLS = 10  # In a round. Among a few short calls, the events' own cost would show.
#: Only the dtype and the peers count, as each problem has its own sizes.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("cuDNN",)),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}


class Problem(NamedTuple):
    """A batch of one sequence."""

    dim: int
    length: int
    heads: int
    kv_heads: int

    @property
    def label(self) -> str:
        shared = f" on {self.kv_heads}" if self.kv_heads != self.heads else ""
        return f"{self.length} x {self.heads}{shared}"


#: The comments count tiles of 128 rows, of which an H100 runs 132 at a time.
PROBLEMS = {
    "cuda": (
        Problem(64, 512, 12, 12),  # 48: one request to a small encoder.
        Problem(64, 1500, 12, 12),  # 144: a speech encoder.
        Problem(64, 4096, 2, 2),  # 64: a long sequence, with its heads spread over GPUs.
        Problem(128, 1024, 4, 4),  # 32
        Problem(128, 4352, 4, 4),  # 136: an image's 4096 tokens and a prompt's 256.
        Problem(128, 8192, 2, 2),  # 128, and very unequal ones if causal.
        Problem(128, 640, 32, 8),  # 160 of queries and 40 of keys: a short prompt.
        Problem(128, 2048, 32, 8),  # 512 and 128
        Problem(128, 2048, 32, 1),  # 512 and 16
        Problem(128, 4096, 8, 1),  # 256 and 32: an eighth of a model with 64 heads on 8.
        Problem(256, 2048, 8, 1),  # 128 and 16: a small multi-query model.
    ),
    "cpu": (Problem(64, 128, 2, 2), Problem(64, 1024, 1, 1), Problem(128, 256, 8, 1)),
}


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    problems = {(problem.dim, problem.label): problem for problem in _chosen(selection)}

    def build(case: Case) -> dict[str, Contender]:
        dim, length, heads, kv_heads = problems[int(case["head dim"]), str(case["length x heads"])]
        shape, causal = (1, length, heads, dim), case["mask"] == "causal"
        return dense.contenders(shape, causal, grid.dtype, selection.device, kv_heads)

    return Suite(
        title=f"Calls that fill the device badly, in {grid.dtype_name}, batch = 1",
        cases=[
            {"mask": mask, "head dim": dim, "length x heads": label}
            for mask in selection.masks
            for dim, label in problems
        ],
        peers=grid.peers,
        build=build,
        time_unit=US,
        calls=CALLS,
        notes=["8 on 1 is 8 query heads on 1 KV head."],
    )


def _chosen(selection: Selection) -> list[Problem]:
    """The flags choose among the problems: with another length, one might fill the GPU well."""
    problems, dims, lengths = PROBLEMS[selection.device.type], selection.dims, selection.lengths
    chosen = [
        problem
        for problem in problems
        if (not dims or problem.dim in dims) and (not lengths or problem.length in lengths)
    ]
    if not chosen:
        known = ", ".join(dict.fromkeys(f"{each.dim} and {each.length}" for each in problems))
        raise UsageError(f"--dims and --lengths: the fill suite has only {known}")
    return chosen
