"""Times query heads that share KV heads, as in training a recent language model."""

from dataclasses import replace

import torch

from ioattn.bench.suites import Grid, Selection, Suite, dense

GROUP = 4  # This many query heads share a KV head.
GRIDS = {
    "cuda": Grid(
        16384, 32, (128,), (2048, 8192), torch.bfloat16, ("cuDNN", "FA3"), fixed_heads=True
    ),
    "cpu": Grid(1024, 8, (128,), (256, 1024), torch.float32, ("SDPA",), fixed_heads=True),
}


def suite(selection: Selection) -> Suite:
    if selection.causal is None:
        selection = replace(selection, causal=True)
    grid = selection.grid(GRIDS)
    kv_heads = grid.width // GROUP
    swept = dense.sweep(f"Query heads on {kv_heads} KV heads", grid, selection, kv_heads)
    return replace(swept, passes=["forward+backward"])
