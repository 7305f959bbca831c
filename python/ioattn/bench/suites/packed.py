"""Times packed sequences of random lengths, beside ioattn's dense rate at half the longest."""

import random
from functools import partial
from itertools import product

import torch

import ioattn
from ioattn.bench import peers
from ioattn.bench.measure import Attention
from ioattn.bench.results import DENSE, Case
from ioattn.bench.suites import Grid, Selection, Suite, dense
from ioattn.bench.workload import Implementation, Implementations, Problem

SHORTEST = 16
GRIDS = {
    "cuda": Grid(65536, 2048, (64, 128), (4096,), torch.bfloat16, (DENSE, "FA3", "FA2")),
    "cpu": Grid(2048, 128, (64, 128), (512,), torch.float32, (DENSE,)),
}


def suite(selection: Selection) -> Suite:
    selection.refuse_shorter("packed", SHORTEST)
    grid = selection.grid(GRIDS)
    cells = product(grid.dims, grid.lengths, selection.masks)

    return Suite(
        title=grid.title(f"Packed lengths from {SHORTEST} to the longest")
        + f"; {DENSE} is ioattn at half the longest, unpacked",
        cases=[{"head dim": dim, "longest": n, "mask": mask} for dim, n, mask in cells],
        peers=grid.peers,
        build=partial(implementations, grid),
    )


def random_lengths(longest: int, tokens: int, shortest: int = SHORTEST) -> list[int]:
    """Draws lengths uniformly, until they hold `tokens`."""
    draw = random.Random(0)
    lengths: list[int] = []
    while sum(lengths) < tokens:
        lengths.append(draw.randint(shortest, longest))
    return lengths


def implementations(grid: Grid, case: Case, shortest: int = SHORTEST) -> Implementations:
    dim, longest, causal = int(case["head dim"]), int(case["longest"]), dense.is_causal(case)
    lengths = random_lengths(longest, grid.tokens, shortest)
    unpacked = dense.implementations(grid.problem(max(longest // 2, 1), dim), causal)
    return pack(grid.problem(sum(lengths), dim), lengths, causal) | {DENSE: unpacked["ioattn"]}


def pack(problem: Problem, lengths: list[int], causal: bool, kv_heads: int = 0) -> Implementations:
    """The packed tokens form a batch of one, which is checked under a block-diagonal mask."""
    dtype, device = problem.dtype, problem.device
    offsets = peers.offsets(lengths, device)
    sequence_of = torch.repeat_interleave(torch.tensor(lengths)).to(device)

    def varlen(attend: Attention) -> Implementation:
        # Indexing in place of squeeze() would copy the gradients.
        return workload.run_by(
            lambda *qkv: attend(*(x.squeeze(0) for x in qkv), offsets, offsets, causal=causal)[None]
        )

    workload = problem.workload(
        sum(length**2 for length in lengths),
        kv_heads,
        bias=lambda chunk: peers.as_bias(sequence_of[chunk.rows, None] == sequence_of, dtype),
        causal=causal,
    ).moving_all()
    return {
        "ioattn": varlen(ioattn.attention_varlen),
        "FA3": varlen(partial(peers.packed_fa3, longest=max(lengths))),
        "FA2": workload.run_by(peers.packed_fa2(lengths, lengths, device), causal=causal),
        "efficient": workload.run_by(peers.packed_efficient(lengths, device), causal=causal),
    }
