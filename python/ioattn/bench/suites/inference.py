"""Times the calls that real models make in inference, through the SDPA function."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import ioattn
from ioattn.bench import peers
from ioattn.bench.errors import UsageError
from ioattn.bench.layouts import in_layout
from ioattn.bench.measure import Timing
from ioattn.bench.results import US
from ioattn.bench.shape import NOTE, Shape
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementations

TIMING = Timing(calls=10, rounds=15, wall_clock=True)
#: Only the dtype and the peers count, as each call has its own size.
GRIDS = {
    "cuda": Grid(0, 0, (), (), torch.bfloat16, ("SDPA",)),
    "cpu": Grid(0, 0, (), (), torch.float32, ("SDPA",)),
}
FUNCTIONS = {
    "ioattn": ioattn.scaled_dot_product_attention,
    "SDPA": torch.nn.functional.scaled_dot_product_attention,
}
NOTES = (
    NOTE,
    "Padding is a boolean mask of (batch, 1, queries, keys), as transformers makes it. The "
    "sequences keep from three quarters of the keys to half of them.",
    "Swin's bias and shift mask are one tensor of (windows, heads, queries, keys), as in timm.",
)


class Call(NamedTuple):
    model: str
    shape: Shape
    option: Literal["padding", "bias"] | None = None

    @property
    def label(self) -> str:
        return self.shape.label + (f", {self.option}" if self.option else "")

    def attn_mask(self, grid: Grid) -> Tensor | None:
        batch, length, heads = self.shape[:3]
        with grid.device:
            if self.option == "padding":
                kept = torch.linspace(length * 3 // 4, length // 2, batch).view(-1, 1, 1, 1)
                return (torch.arange(length) < kept).repeat(1, 1, length, 1)
            if self.option == "bias":
                draw = torch.Generator(grid.device).manual_seed(1)
                return torch.randn(batch, heads, length, length, dtype=grid.dtype, generator=draw)
        return None

    def implementations(self, grid: Grid) -> Implementations:
        shape, mask = self.shape, self.attn_mask(grid)
        scores = int(mask.sum()) if mask is not None and self.option == "padding" else 0
        workload = shape.problem(grid).workload(
            scores, kv_heads=shape.kv_heads, keys=shape.keys, causal=shape.causal
        )
        options: dict[str, Any] = {"attn_mask": mask, "is_causal": shape.causal}
        if shape.kv_heads:
            options["enable_gqa"] = True
        if mask is not None:
            bias = mask if self.option == "bias" else peers.as_bias(mask, grid.dtype)
            bias = bias.expand(-1, shape.heads, -1, -1)
            workload = workload.checked_with(
                bias=lambda chunk: bias[chunk.batch, chunk.head, None, chunk.rows]
            )
        return {
            name: in_layout(workload.run_by(function, **options), "heads first")
            for name, function in FUNCTIONS.items()
        }


CALLS = (
    Call("MiniLM", Shape(1, 12, 12, 32)),
    Call("MiniLM", Shape(1, 40, 12, 32), "padding"),
    Call("MiniLM", Shape(32, 64, 12, 32), "padding"),
    Call("BERT-base", Shape(1, 128, 12, 64)),
    Call("BERT-base", Shape(4, 384, 12, 64), "padding"),
    Call("ViT-B", Shape(1, 197, 12, 64)),
    Call("ViT-B", Shape(8, 197, 12, 64)),
    Call("Swin-T", Shape(64, 49, 3, 32), "bias"),
    Call("Swin-T", Shape(4, 49, 12, 32), "bias"),
    Call("Whisper-tiny", Shape(1, 1500, 6, 64)),
    Call("Whisper-tiny", Shape(1, 1, 6, 64, keys=1500)),
    Call("Whisper-tiny", Shape(1, 1, 6, 64, keys=30)),
    Call("SmolLM2", Shape(1, 50, 9, 64, True, 3)),
    Call("SmolLM2", Shape(1, 1000, 9, 64, True, 3)),
    Call("SmolLM2", Shape(1, 1, 9, 64, kv_heads=3, keys=700)),
    Call("SmolLM2", Shape(1, 12, 9, 64, kv_heads=3, keys=3000)),
    Call("Stable-Diffusion", Shape(2, 4096, 8, 40, keys=77)),
    Call("Stable-Diffusion", Shape(2, 256, 8, 160, keys=77)),
)


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    calls = {
        call.label: call
        for call in CALLS
        if selection.admits(call.shape.dim, call.shape.length, call.shape.causal)
    }
    if not calls:
        raise UsageError("--dims, --lengths and --causal leave no call of the inference suite")
    return Suite(
        title=f"Wall time of real models' calls of the SDPA function, in {grid.dtype_name}",
        cases=[{"model": call.model, "call": label} for label, call in calls.items()],
        peers=grid.peers,
        build=lambda case: calls[str(case["call"])].implementations(grid),
        passes=["forward"],
        time_unit=US,
        timing=TIMING,
        notes=NOTES,
    )
