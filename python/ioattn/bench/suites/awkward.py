"""Times the shapes of real models that the dense grid lacks. `--cases` picks a kind."""

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.results import FASTEST, US
from ioattn.bench.shape import NOTE, Shape
from ioattn.bench.suites import Grid, Selection, Suite, dense

#: Only the dtype and the peers count, as each call has its own size.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, dense.FUSED_PEERS),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}


SHAPES = {
    "cuda": {
        "dims": [
            Shape(16384 // length, length, 16, dim)
            for dim in (40, 72, 80, 88)
            for length in (256, 1024, 4096)
        ],
        "values": [
            Shape(16384 // length, length, 16, 192, causal, v_dim=128)
            for length in (1024, 4096)
            for causal in (False, True)
        ],
        "groups": [
            Shape(16384 // length, length, heads, 128, True, kv_heads)
            for heads, kv_heads in ((32, 8), (40, 8), (28, 4))
            for length in (3000, 4096, 8192)
        ],
        "few-queries": [
            Shape(1, 64, 1, 64, keys=2**22),
            Shape(1, 17, 8, 128, keys=65536),
            Shape(2, 64, 16, 64, keys=2048),
            Shape(4, 100, 8, 64, keys=16384),
            Shape(1, 256, 32, 128, kv_heads=8, keys=32768),
        ],
        "few-keys": [
            Shape(2, 4096, 8, 40, keys=77),
            Shape(2, 4096, 10, 64, keys=77),
            Shape(2, 16384, 16, 128, keys=512),
            Shape(1, 65536, 8, 64, keys=256),
        ],
        "one-kv-head": [
            Shape(1, 2048, 32, 128, True, 1),
            Shape(1, 4096, 8, 128, True, 1),
            Shape(2, 1024, 16, 64, False, 1),
        ],
    },
    "cpu": {
        "dims": [Shape(2, 256, 4, 40)],
        "values": [Shape(1, 256, 2, 48, True, v_dim=32)],
        "groups": [Shape(1, 300, 7, 32, True, 1)],
        "few-queries": [Shape(1, 17, 2, 64, keys=4096)],
        "few-keys": [Shape(1, 1024, 2, 40, keys=77)],
    },
}


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    shapes = {
        (kind, shape.label): shape
        for kind, listed in SHAPES[grid.device.type].items()
        for shape in listed
        if selection.admits(shape.dim, shape.length, shape.causal)
    }
    if not shapes:
        raise UsageError("--dims, --lengths and --causal leave no call of the awkward suite")
    return Suite(
        title=f"Awkward shapes in {grid.dtype_name}",
        cases=[{"kind": kind, "call": label} for kind, label in shapes],
        peers=grid.peers,
        build=lambda case: shapes[str(case["kind"]), str(case["call"])].implementations(grid),
        versus=(FASTEST,),
        time_unit=US,
        has_peer=lambda peer, case: shapes[str(case["kind"]), str(case["call"])].suits(peer),
        notes=[NOTE],
    )
