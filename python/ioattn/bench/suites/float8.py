"""Times the forward pass in 8 bits: on e4m3 inputs, on a paged cache, and with allow_fp8."""

from dataclasses import replace
from itertools import product

import torch

import ioattn
from ioattn.bench import peers
from ioattn.bench.check import Float8Check
from ioattn.bench.errors import UsageError
from ioattn.bench.paged import PagedBatch
from ioattn.bench.paged_calls import float8_implementations
from ioattn.bench.results import UNQUANTISED, Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.suites.dense import is_causal
from ioattn.bench.suites.serve import uniform
from ioattn.bench.workload import Implementations, Problem

E4M3, PAGED, ALLOWED = "e4m3", "paged", "allow_fp8"
GRIDS = {
    "cuda": Grid(
        16384, 2048, (128, 256), (1024, 4096, 16384), torch.bfloat16, ("FA3", UNQUANTISED)
    ),
    "cpu": Grid(512, 128, (64,), (256,), torch.bfloat16, (UNQUANTISED,)),
}
#: These are a chunk's queries and its cache's keys, and the lengths for allow_fp8.
CHUNKS = {"cuda": (2048, 32768), "cpu": (40, 200)}
ALLOWED_LENGTHS = {"cuda": (8192, 16384), "cpu": (256,)}


def suite(selection: Selection) -> Suite:
    if set(selection.passes or ()) - {"forward"}:
        raise UsageError("--passes: the float8 suite has only a forward pass")
    if selection.dtype not in (None, torch.bfloat16):
        raise UsageError("--dtype: the float8 suite's outputs are bfloat16")
    grid, kind = selection.grid(GRIDS), selection.device.type
    queries, keys = CHUNKS[kind]
    first_dims = selection.dims or grid.dims[:1]
    cells = [
        *product([E4M3], grid.dims, selection.masks, grid.lengths),
        *product(
            [ALLOWED], first_dims, selection.masks, selection.lengths or ALLOWED_LENGTHS[kind]
        ),
        *product([PAGED], first_dims, {"causal"} & {*selection.masks}, [keys]),
    ]

    def build(case: Case) -> Implementations:
        if case["inputs"] != PAGED:
            return _dense(grid.problem_of(case), is_causal(case), case["inputs"] == ALLOWED)
        step = uniform(1, queries, keys, e4m3=True)
        batch = PagedBatch(step, int(case["head dim"]), grid.dtype, grid.device)
        return float8_implementations(batch)

    labels = "inputs", "head dim", "mask", "length"
    return Suite(
        title=grid.title("Attention in 8 bits, with outputs"),
        cases=[dict(zip(labels, cell, strict=True)) for cell in cells],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        versus=grid.peers,
        has_peer=lambda peer, case: peer != "FA3" or case["inputs"] == E4M3,
        notes=[
            f"{UNQUANTISED} is ioattn on the same numbers in 16 bits. The time of {ALLOWED} "
            "includes its quantising.",
            f"The {PAGED} call has {queries} queries of 32 heads on 8, and shuffled pages of 16.",
        ],
    )


def _dense(problem: Problem, causal: bool, allowed: bool) -> Implementations:
    wide = problem.workload(causal=causal)
    narrow = {name: x.to(torch.float8_e4m3fn) for name, x in wide.inputs.items()}
    if not allowed:
        for name, x in wide.inputs.items():
            x.copy_(narrow[name])
    check = Float8Check(wide.options, wide.inputs, wide.grad)
    rounded = replace(wide, inputs=wide.inputs if allowed else narrow, check=check)
    return {
        "ioattn": rounded.run_by(ioattn.attention, causal=causal, allow_fp8=allowed),
        "FA3": rounded.run_by(peers.fa3, causal=causal),
        UNQUANTISED: wide.run_by(ioattn.attention, causal=causal),
    }
