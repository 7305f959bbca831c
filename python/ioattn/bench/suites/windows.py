"""Times Swin's shifted windows, which have a learned bias for each head and a mask."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import peers
from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Attention
from ioattn.bench.results import FASTEST, US
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementation, Implementations, Problem

SIDE = 7  # A window has this many patches a side.
#: Swin-T's stages that shift their windows have these heads, and so many windows a side.
STAGES = {3: 8, 6: 4, 12: 2}
IMAGES = {"cuda": 128, "cpu": 1}
GRIDS = {
    "cuda": Grid(0, 0, (32,), (), torch.bfloat16, ("cuDNN", "efficient", "unfused")),
    "cpu": Grid(0, 0, (32,), (), torch.float32, ("SDPA", "unfused")),
}


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("windows")
    if selection.lengths:
        raise UsageError(f"--lengths: the windows suite has only {SIDE**2}")
    grid = selection.grid(GRIDS)
    return Suite(
        title=f"Shifted windows of {SIDE**2} with a learned bias, in {grid.dtype_name}",
        cases=[{"head dim": dim, "heads": heads} for dim in grid.dims for heads in STAGES],
        peers=grid.peers,
        build=lambda case: implementations(grid, int(case["head dim"]), int(case["heads"])),
        versus=(FASTEST,),
        time_unit=US,
        notes=[
            f"The batch has the windows of {IMAGES[grid.device.type]} images at a stage of Swin-T.",
            "The peers take one tensor, so their time includes the sum of the bias and the mask.",
        ],
    )


def shift_mask(windows: int, device: torch.device) -> Tensor:
    """Returns (windows**2, 1, patches, patches). The shift brings patches from the image's far edge
    into the last windows, where they must not meet the others."""
    wrapped = torch.arange(windows * SIDE, device=device) >= windows * SIDE - SIDE // 2
    regions = 2 * wrapped[:, None] + wrapped
    regions = regions.view(windows, SIDE, windows, SIDE).transpose(1, 2).reshape(-1, 1, SIDE**2)
    return regions[..., None] == regions[..., None, :]


def implementations(grid: Grid, dim: int, heads: int) -> Implementations:
    dtype, device = grid.dtype, grid.device
    mask = shift_mask(STAGES[heads], device).repeat(IMAGES[device.type], 1, 1, 1)
    hiding = peers.as_bias(mask, dtype)
    generator = torch.Generator(device).manual_seed(1)
    bias = torch.randn((1, heads, *mask.shape[2:]), dtype=dtype, device=device, generator=generator)
    workload = Problem(len(mask), SIDE**2, heads, dim, dtype, device).workload(
        bias=lambda chunk: chunk.bias + hiding[chunk.batch, :, chunk.rows]
    )
    leaves = {name: x.requires_grad_() for name, x in (workload.inputs | {"bias": bias}).items()}
    workload = replace(workload, inputs=leaves).checked_with()

    def summed(attend: Attention, keyword: str = "attn_mask") -> Implementation:
        return workload.run_by(lambda q, k, v, bias: attend(q, k, v, **{keyword: bias + hiding}))

    return {
        "ioattn": workload.run_by(
            lambda q, k, v, bias: ioattn.attention(q, k, v, bias=bias, mask=mask)
        ),
        "cuDNN": summed(partial(peers.sdpa, SDPBackend.CUDNN_ATTENTION)),
        "efficient": summed(partial(peers.sdpa, SDPBackend.EFFICIENT_ATTENTION)),
        "SDPA": summed(partial(peers.sdpa, SDPBackend.MATH)),
        "unfused": summed(peers.unfused, "bias"),
    }
