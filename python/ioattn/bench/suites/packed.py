"""Times packed sequences of random lengths, beside ioattn's dense rate at half the longest."""

import random
from functools import partial
from itertools import product

import torch
from torch import Tensor

import ioattn
from ioattn.bench import peers
from ioattn.bench.results import DENSE, Case
from ioattn.bench.suites import Grid, Selection, Suite, dense
from ioattn.bench.workload import Implementations

SHORTEST = 16
GRIDS = {
    "cuda": Grid(65536, 2048, (64, 128), (4096,), torch.bfloat16, (DENSE, "FA2")),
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
    """The packed tokens form a batch of one, which is checked under a block-diagonal mask."""
    dim, longest, causal = int(case["head dim"]), int(case["longest"]), dense.is_causal(case)
    lengths, device = random_lengths(longest, grid.tokens, shortest), grid.device
    offsets = peers.offsets(lengths, device)
    sequence_of = torch.repeat_interleave(torch.tensor(lengths)).to(device)

    def ours(*inputs: Tensor) -> Tensor:
        q, k, v = (tensor.squeeze(0) for tensor in inputs)  # Indexing would copy the gradients.
        return ioattn.attention_varlen(q, k, v, offsets, offsets, causal=causal).unsqueeze(0)

    workload = grid.problem(sum(lengths), dim).workload(
        sum(length**2 for length in lengths),
        bias=lambda chunk: peers.as_bias(sequence_of[chunk.rows, None] == sequence_of, grid.dtype),
        causal=causal,
    )
    return {
        "ioattn": workload.run_by(ours),
        DENSE: dense.implementations(grid.problem(max(longest // 2, 1), dim), causal)["ioattn"],
        "FA2": workload.run_by(peers.packed_fa2(lengths, lengths, device), causal=causal),
    }
