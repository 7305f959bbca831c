"""Times the widest heads: decoding from a latent cache, and training at a dim of 512."""

from dataclasses import replace

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Timing
from ioattn.bench.paged import PagedBatch, ServingStep
from ioattn.bench.paged_calls import latent_implementations
from ioattn.bench.results import FASTEST, Case
from ioattn.bench.rotation import ROTATION
from ioattn.bench.shape import NOTE, Shape
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.suites.serve import ragged, uniform
from ioattn.bench.workload import Implementations

LATENT_DIM, LATENT_V_DIM = 576, 512
#: Only the dtype and the peers count, as each call has its own size.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("FA3", "efficient")),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}
NOTES = (
    f'A latent step of "128 x 2 on 4096" has 128 sequences, each with 2 causal queries and 4096 '
    f"keys of {LATENT_DIM} channels, of which the first {LATENT_V_DIM} are the values.",
    NOTE,
)
GPU_NOTES = (
    "FA3 takes a latent cache through qv, and chooses its own splits. It refuses the dense calls, "
    "as cuDNN does.",
    ROTATION,
)


def latent(step: ServingStep, heads: int, page: int = 64) -> ServingStep:
    label = f"{step.label}, {heads} heads, pages of {page}"
    return replace(step, label=label, heads=heads, kv_heads=1, page=page, latent=LATENT_V_DIM)


CALLS: dict[str, dict[str, list[ServingStep | Shape]]] = {
    "cuda": {
        "latent": [latent(uniform(128, n, 4096), heads) for heads in (128, 16) for n in (1, 2)],
        "dense": [Shape(16384 // length, length, 16, 512, True, 2) for length in (4096, 16384)],
        "others": [
            latent(uniform(1, 1, 2000), 16),
            latent(uniform(4, 1, 65536), 128),
            latent(uniform(48, 4, 3000), 32, page=16),
            latent(uniform(1, 512, 8192), 16),
            latent(ragged(200, 8192), 64),
            latent(ragged(64, 4096), 128, page=1),
            Shape(16, 700, 8, 512, True, 1),
            Shape(2, 4096, 1, 512),
            Shape(4, 3000, 8, 320),
        ],
    },
    "cpu": {
        "latent": [latent(uniform(2, 2, 100), 4)],
        "dense": [Shape(1, 128, 2, 512, True, 1)],
    },
}


def suite(selection: Selection) -> Suite:
    if selection.dims or selection.lengths or selection.causal is not None:
        raise UsageError("--dims, --lengths and --causal: the wide suite has fixed calls")
    grid = selection.grid(GRIDS)
    calls = {
        (kind, call.label): call
        for kind, listed in CALLS[grid.device.type].items()
        for call in listed
    }

    def call_of(case: Case) -> ServingStep | Shape:
        return calls[str(case["kind"]), str(case["call"])]

    def build(case: Case) -> Implementations:
        if isinstance(call := call_of(case), Shape):
            return call.implementations(grid)
        return latent_implementations(PagedBatch(call, LATENT_DIM, grid.dtype, grid.device))

    def has_peer(peer: str, case: Case) -> bool:
        if isinstance(call := call_of(case), Shape):
            return peer != "FA3" and call.suits(peer)
        return peer == "FA3"

    return Suite(
        title=f"Latent attention and wide heads in {grid.dtype_name}",
        cases=[{"kind": kind, "call": label} for kind, label in calls],
        peers=grid.peers,
        build=build,
        versus=(FASTEST,),
        timing=Timing(6),
        has_peer=has_peer,
        has_pass=lambda name, case: name == "forward" or isinstance(call_of(case), Shape),
        notes=[*NOTES, *GPU_NOTES] if grid.device.type == "cuda" else NOTES,
    )
