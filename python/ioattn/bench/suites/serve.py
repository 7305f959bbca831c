"""Times the steps of a server on a paged cache: prompts, chunks, drafts, tokens and mixes."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Timing
from ioattn.bench.paged import HEADS, KV_HEADS, PAGE, PagedBatch, ServingStep
from ioattn.bench.paged_calls import implementations, peers_of
from ioattn.bench.results import CAUSAL, DENSE, UNQUANTISED, UNSHARED, US, Case
from ioattn.bench.rotation import ROTATION
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementations

CALLS = 12  # A round has this many.
OWN_PEERS = (DENSE, CAUSAL, UNSHARED, UNQUANTISED)
#: Only the dtype and the peers count, as each step has its own sizes.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("FA3", "cuDNN", *OWN_PEERS)),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA", *OWN_PEERS)),
}
NOTES = (
    'A step of "16 x 8 on 512" has 16 sequences, each with 8 queries and 512 keys. The mask is '
    f"causal, and nothing is appended. Unless said, there are {HEADS} heads on {KV_HEADS}, and "
    f"shuffled pages of {PAGE}.",
    "Ragged sequences have one query each, and from 1/32 of the given keys to all of them.",
    f"These peers are ioattn itself: {DENSE} reads contiguous keys, {CAUSAL} has no draft mask, "
    f"{UNSHARED} is not told of the prefix, and {UNQUANTISED} has a cache of the queries' dtype.",
    "GB/s counts each byte of the cache once.",
)
GPU_NOTES = (
    "FA3 reads the same pages, chooses its own splits and packing of heads, and like ioattn plans "
    "its work in each call. It takes a shared prefix in two calls, which ioattn.merge joins.",
    "cuDNN reads a contiguous cache, and takes the causal mask of drafts as a bias.",
    ROTATION,
)


class Kind(NamedTuple):
    name: str
    dims: Sequence[int]
    steps: Sequence[ServingStep]


def uniform(batch: int, queries: int, keys: int, remark: str = "", **changes: Any) -> ServingStep:
    label = f"{batch} x {queries} on {keys}{remark}"
    return ServingStep(label, [queries] * batch, [keys] * batch, **changes)


def ragged(batch: int, most_keys: int, packed: bool = False) -> ServingStep:
    draw = random.Random(0)
    keys = [draw.randint(max(1, most_keys // 32), most_keys) for _ in range(batch)]
    label = f"{batch} ragged on {most_keys}" + ", packed" * packed
    return ServingStep(label, [1] * batch, keys, packed=packed)


def mixed(queries: int, keys: int, tokens: ServingStep) -> ServingStep:
    """The chunk comes last, where a server puts the request that it has admitted last."""
    label = f"{queries} on {keys}, {tokens.label}"
    return ServingStep(label, [*tokens.queries, queries], [*tokens.keys, keys], packed=True)


def prefixed(batch: int, prefix: int, own: int) -> ServingStep:
    return uniform(batch, 1, prefix + own, f", {prefix} shared", shared_prefix=prefix)


PREFILLS = (
    uniform(1, 8192, 8192),
    uniform(16, 512, 512, ", packed", packed=True),
    *(uniform(1, queries, keys) for keys in (8192, 32768) for queries in (512, 2048)),
)
DRAFTS = (uniform(32, 4, 4096), uniform(32, 8, 4096), uniform(32, 8, 4096, heads=64, kv_heads=4))
GROUPS = [uniform(32, 1, 4096, heads=KV_HEADS * group) for group in (1, 2, 4, 8, 16)]
OTHERS = (
    uniform(1, 256, 256),
    uniform(64, 40, 40, ", packed", packed=True),
    uniform(1, 4000, 4000, heads=32, kv_heads=32),
    uniform(1, 600, 8192),
    uniform(1, 100, 20000),
    uniform(3, 1000, 3000, ", pages of 32", heads=28, kv_heads=4, page=32),
    *(uniform(1, 2048, 8192, f", pages of {page}", page=page) for page in (1, 8)),
    uniform(4, 1, 30000, ", packed", heads=40, packed=True),
    uniform(8, 1, 1000, ", packed", packed=True),
    uniform(48, 1, 2500, ", packed, pages of 1", page=1, packed=True),
    uniform(200, 3, 700, ", packed", heads=12, kv_heads=2, packed=True),
    uniform(5, 6, 9000, heads=24),
    mixed(77, 900, ragged(20, 9000)),
    mixed(1500, 1500, ragged(250, 1500)),
)
KINDS = {
    "cuda": (
        Kind("prefill", (64, 128, 256), PREFILLS),
        Kind("pages", (128,), [uniform(1, 2048, 8192, ", pages of 256", page=256)]),
        Kind(
            "mixed",
            (128,),
            [mixed(2048, 8192, ragged(63, 4096)), mixed(512, 4096, ragged(127, 4096))],
        ),
        Kind("ragged", (128,), [ragged(128, 4096), ragged(128, 4096, packed=True)]),
        Kind("drafts", (128,), DRAFTS),
        Kind("groups", (64, 128, 256), GROUPS),
        Kind("tree", (128,), [uniform(32, drafts, 4096, tree=True) for drafts in (4, 8)]),
        Kind("prefix", (128,), [prefixed(256, 32768, 512)]),
        Kind("e4m3", (128,), [uniform(1, 2048, 16384, e4m3=True), uniform(32, 1, 4096, e4m3=True)]),
        Kind("others", (128,), OTHERS),
    ),
    "cpu": (
        Kind("prefill", (64,), [uniform(2, 40, 200, ", packed", packed=True)]),
        Kind("mixed", (64,), [mixed(40, 200, ragged(3, 256))]),
        Kind("ragged", (64,), [ragged(8, 256)]),
        Kind("drafts", (64,), [uniform(2, 4, 200)]),
        Kind("groups", (64,), [uniform(2, 1, 200, heads=16, kv_heads=1)]),
        Kind("tree", (64,), [uniform(2, 8, 200, tree=True)]),
        Kind("prefix", (64,), [prefixed(4, 256, 20)]),
        Kind("e4m3", (64,), [uniform(2, 1, 200, e4m3=True)]),
    ),
}


def suite(selection: Selection) -> Suite:
    if selection.lengths or selection.causal is False:
        raise UsageError("--lengths and --no-causal: the serve suite has fixed, causal steps")
    if set(selection.passes or ()) - {"forward"}:
        raise UsageError("--passes: the serve suite has only a forward pass")
    grid, device = selection.grid(GRIDS), selection.device
    rows = [
        (_case(kind, dim, step), step)
        for kind in KINDS[device.type]
        for dim in selection.dims or kind.dims
        for step in kind.steps
    ]

    def step_of(case: Case) -> ServingStep:
        return next(step for labels, step in rows if labels == case)

    def build(case: Case) -> Implementations:
        return implementations(PagedBatch(step_of(case), int(case["head dim"]), grid.dtype, device))

    return Suite(
        title=f"Serving from a paged cache in {grid.dtype_name}",
        cases=[case for case, _ in rows],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        versus=("FA3", "cuDNN", "SDPA", DENSE),
        time_unit=US,
        timing=Timing(CALLS),
        has_peer=lambda peer, case: peer in peers_of(step_of(case)),
        notes=[*NOTES, *GPU_NOTES] if device.type == "cuda" else NOTES,
    )


def _case(kind: Kind, dim: int, step: ServingStep) -> Case:
    heads = step.heads, step.kv_heads
    remark = "" if heads == (HEADS, KV_HEADS) else f", {step.heads} heads on {step.kv_heads}"
    return {"head dim": dim, "kind": kind.name, "step": step.label + remark}
