"""Times a dense bias that the batch shares. It is constant, or learned and so has a gradient."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import ioattn
from ioattn.bench import flex, peers
from ioattn.bench.measure import Attention
from ioattn.bench.results import ALIGNED, FASTEST
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementation, Implementations, Problem

GPU_PEERS = ("cuDNN", "efficient", "Flex", "unfused")
CPU_PEERS = ("SDPA", "unfused")
LEARNED_ONLY = ("Flex", "unfused")
#: Dims up to NARROW run at the first length, and wider ones at the second.
GRIDS = {
    "cuda": Grid(16384, 16, (64, 128), (2048, 4096), torch.bfloat16, GPU_PEERS, fixed_heads=True),
    "cpu": Grid(1024, 4, (64, 128), (256, 512), torch.float32, CPU_PEERS, fixed_heads=True),
}
NARROW = 64


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("bias")
    grid = selection.grid(GRIDS)

    return Suite(
        title=grid.title("A bias of shape (1, heads, length, length)"),
        cases=[
            {"head dim": dim, "length": length, "bias": kind}
            for kind in ("constant", "learned")
            for dim in grid.dims
            for length in selection.lengths or [grid.lengths[dim > NARROW]]
        ],
        peers=grid.peers,
        build=lambda case: implementations(grid.problem_of(case), case["bias"] == "learned"),
        versus=(GRIDS[selection.device.type].peers[0], FASTEST),
        has_peer=lambda peer, case: case["bias"] == "learned" or peer not in LEARNED_ONLY,
        notes=["A learned bias requires a gradient in both passes, and backward computes it."],
    )


def implementations(problem: Problem, learned: bool) -> Implementations:
    _, length, heads, _, dtype, device = problem
    generator = torch.Generator(device).manual_seed(1)
    bias = torch.randn((1, heads, length, length), dtype=dtype, device=device, generator=generator)
    workload = problem.workload(
        bias=lambda chunk: chunk.bias if learned else bias[0, chunk.head, chunk.rows].unsqueeze(1)
    )
    if learned:
        # A peer that cannot give the gradient then refuses the forward pass too.
        inputs = workload.inputs | {"bias": bias}
        leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
        workload = replace(workload, inputs=leaves).checked_with()

    def wrap(attend: Attention, keyword: str = "bias") -> Implementation:
        def biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor = bias) -> Tensor:
            return attend(q, k, v, **{keyword: bias})

        return workload.run_by(biased)

    def aligned() -> dict[str, Tensor]:
        return {"bias": torch.nn.functional.pad(bias, (0, -length % 8))[..., :length]}

    return {
        "ioattn": wrap(ioattn.attention),
        ALIGNED: workload.run_by(ioattn.attention, aligned),
        "cuDNN": wrap(partial(peers.sdpa, SDPBackend.CUDNN_ATTENTION), "attn_mask"),
        "efficient": wrap(partial(peers.sdpa, SDPBackend.EFFICIENT_ATTENTION), "attn_mask"),
        "SDPA": wrap(partial(peers.sdpa, SDPBackend.FLASH_ATTENTION), "attn_mask"),
        "Flex": wrap(flex.attend_with_bias),
        "unfused": wrap(peers.unfused),
    }
