"""Times a seeded draw of shapes and options, beside the fastest peer for each."""

import math
import random
from typing import NamedTuple

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Timing
from ioattn.bench.results import FASTEST, US, Case
from ioattn.bench.shape import NOTE, Shape
from ioattn.bench.suites import Grid, Selection, Suite, bias, dense, dropout, mask, packed
from ioattn.bench.workload import Implementations

SEED = 1
CALLS = {"cuda": 200, "cpu": 16}
#: The tokens and the lengths are the most that a call has.
GRIDS = {
    "cuda": Grid(
        32768,
        0,
        (32, 40, 64, 64, 72, 80, 96, 128, 128, 256),
        (8192,),
        torch.bfloat16,
        dense.FUSED_PEERS,
    ),
    "cpu": Grid(512, 0, (16, 40, 64), (256,), torch.float32, ("SDPA",)),
}
HEADS = (4, 6, 8, 12, 16, 20, 24, 28, 32)
GROUPS = (2, 4, 5, 7, 8)
#: Each option has these odds, and these of the peers serve it.
OPTIONS = {
    "none": (4, (*dense.FUSED_PEERS, "SDPA")),
    "cross": (1, (*dense.FUSED_PEERS, "SDPA")),
    "packed": (2, ("FA3", "FA2", "efficient")),
    "padding": (1, ("cuDNN", "FA2", "efficient", "SDPA")),
    "dropout": (1, ("cuDNN", "FA2", "efficient", "SDPA")),
    "bias": (1, ("cuDNN", "efficient", "SDPA")),
}
MOST_PACKED = 900  # FA3 takes about so many.
LONGEST_BIAS = 2048


class Call(NamedTuple):
    option: str
    shape: Shape

    def implementations(self, grid: Grid) -> Implementations:
        shape, problem = self.shape, self.shape.problem(grid)
        if self.option == "packed":
            tokens = min(shape.batch, MOST_PACKED // 2) * shape.length
            lengths = packed.random_lengths(shape.length, tokens, shortest=1)
            whole = problem._replace(batch=1, length=sum(lengths))
            return packed.pack(whole, lengths, shape.causal, shape.kv_heads)
        if self.option == "padding":
            return mask.padding(problem)
        if self.option == "dropout":
            return dropout.implementations(problem)
        if self.option == "bias":
            return bias.implementations(problem, learned=False)
        return shape.implementations(grid)


def draw_call(draw: random.Random, grid: Grid) -> Call:
    """Lengths and token counts are uniform in their logarithms."""

    def between(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    (option,) = draw.choices(list(OPTIONS), [odds for odds, _ in OPTIONS.values()])
    longest = min(grid.lengths[0], LONGEST_BIAS) if option == "bias" else grid.lengths[0]
    length = between(dropout.SHORTEST if option == "dropout" else 16, longest)
    batch = max(1, between(grid.tokens // 16, grid.tokens) // length)
    heads = draw.choice(HEADS)
    shape = Shape(batch, length, heads, draw.choice(grid.dims))
    if option == "cross":
        keys = between(16, longest)
        shape = shape._replace(keys=keys, batch=max(1, min(batch, 4 * grid.tokens // keys)))
    if option in ("none", "packed"):
        group = draw.choice([1, draw.choice([size for size in GROUPS if heads % size == 0])])
        shape = shape._replace(causal=draw.random() < 0.5, kv_heads=heads // group)
    return Call(option, shape)


def suite(selection: Selection) -> Suite:
    grid, kind, draw = selection.grid(GRIDS), selection.device.type, random.Random(SEED)
    drawn = sorted(draw_call(draw, GRIDS[kind]) for _ in range(CALLS[kind]))
    calls = {
        (option, shape.label): Call(option, shape)
        for option, shape in drawn
        if selection.admits(shape.dim, shape.length, shape.causal)
    }
    if not calls:
        raise UsageError("--dims, --lengths and --causal leave no call of the sweep suite")

    def has_peer(peer: str, case: Case) -> bool:
        call = calls[str(case["option"]), str(case["call"])]
        return peer in OPTIONS[call.option][1] and call.shape.suits(peer)

    return Suite(
        title=f"Random shapes and options in {grid.dtype_name}",
        cases=[{"option": option, "call": label} for option, label in calls],
        peers=grid.peers,
        build=lambda case: calls[str(case["option"]), str(case["call"])].implementations(grid),
        versus=(FASTEST,),
        time_unit=US,
        timing=Timing(rounds=3),
        has_peer=has_peer,
        notes=[
            NOTE,
            "Packed sequences have from one token to the given length.",
            f"Dropout is {dropout.RATE}, with a few keys of padding. The batch shares the bias.",
        ],
    )
