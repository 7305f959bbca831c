"""Times tiny eager calls by the wall clock, which then shows little but the host's cost."""

from itertools import product
from typing import Any

import torch

import ioattn
from ioattn.bench import peers
from ioattn.bench.layouts import in_layout
from ioattn.bench.measure import Attention, Timing
from ioattn.bench.results import US, Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.suites.dropout import RATE
from ioattn.bench.workload import Implementation, Implementations, Problem

TIMING = Timing(calls=200, rounds=25, wall_clock=True)  # Short rounds interleave finely.
FUNCTIONS = ("attention", "scaled_dot_product_attention", "flash_attn")
#: --causal and --no-causal choose among the options.
OPTIONS = {
    None: ("causal", "dropout", "padding"),
    True: ("causal",),
    False: ("none", "dropout", "padding"),
}
SHORTEST_WITH_DROPOUT = 16  # Shorter rows drop too few weights for the statistical check.
GRIDS = {
    "cuda": Grid(1, 2, (64,), (128,), torch.bfloat16, ("SDPA",), fixed_heads=True),
    "cpu": Grid(1, 2, (16,), (16,), torch.float32, ("SDPA",), fixed_heads=True),
}
NOTES = (
    "SDPA chooses its own back end. A recorded call's inputs require gradients.",
    f"Dropout is {RATE}. Padding hides the last quarter of the keys, by the same boolean mask for "
    "SDPA as for ioattn. flash_attn takes no mask, so it gets offsets, which are made beforehand.",
)


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    cells = product(OPTIONS[selection.causal], grid.dims, grid.lengths, ("no", "yes"), FUNCTIONS)

    def build(case: Case) -> Implementations:
        option, recorded = str(case["option"]), case["recorded"] == "yes"
        built = implementations(grid.problem_of(case), option, recorded)
        return {"ioattn": built[str(case["function"])], "SDPA": built["SDPA"]}

    return Suite(
        title=f"Wall time of an eager call on one sequence of {grid.width} heads, in "
        + grid.dtype_name,
        cases=[
            {"option": option, "head dim": dim, "length": n, "recorded": recorded, "function": name}
            for option, dim, n, recorded, name in cells
            if option != "dropout" or n >= SHORTEST_WITH_DROPOUT
        ],
        peers=grid.peers,
        build=build,
        passes=["forward", "forward+backward"],
        has_pass=lambda pass_name, case: pass_name == "forward" or case["recorded"] == "yes",
        time_unit=US,
        timing=TIMING,
        notes=NOTES,
    )


def implementations(problem: Problem, option: str, recorded: bool) -> Implementations:
    """Returns each of FUNCTIONS, and SDPA, on a batch of one sequence."""
    _, length, _, _, dtype, device = problem
    causal, padded = option == "causal", option == "padding"
    keys = length * 3 // 4 if padded else length
    mask = (torch.arange(length, device=device) < keys).view(1, 1, 1, -1) if padded else None
    bias = None if mask is None else peers.as_bias(mask, dtype)
    workload = problem.workload(length * keys, causal=causal, bias=bias)
    run_by = workload.with_dropout(RATE) if option == "dropout" else workload.run_by

    def given(**options: Any) -> dict[str, Any]:
        """A user passes only the options that are on."""
        return {name: x for name, x in options.items() if x is not None and x is not False}

    def sdpa(function: Attention) -> Implementation:
        built = run_by(function, **given(is_causal=causal, attn_mask=mask))
        return in_layout(built, "heads first", recorded)

    flash_attn = ioattn.compat.flash_attn
    flash = run_by(flash_attn.flash_attn_func, **given(causal=causal))
    if padded:  # The padding becomes a second sequence, which has no queries.
        flash = run_by(
            flash_attn.flash_attn_varlen_func,
            cu_seqlens_q=peers.offsets([length, 0], device),
            cu_seqlens_k=peers.offsets([keys, length - keys], device),
            max_seqlen_q=length,
            max_seqlen_k=keys,
        )
    ours = run_by(ioattn.attention, **given(causal=causal, mask=mask))
    return {
        "attention": in_layout(ours, "batched", recorded),
        "scaled_dot_product_attention": sdpa(ioattn.scaled_dot_product_attention),
        "flash_attn": in_layout(flash, "packed" if padded else "batched", recorded),
        "SDPA": sdpa(torch.nn.functional.scaled_dot_product_attention),
    }
