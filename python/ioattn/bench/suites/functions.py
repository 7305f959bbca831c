"""Times variants that are written as functions, beside compiled FlexAttention and built-in options.

It also times the building of a new mask, and the host's cost of a call.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import ioattn
from ioattn._ops.options import MaskMod
from ioattn.bench import flex, peers, programs
from ioattn.bench.check import Chunk
from ioattn.bench.harness import Measurable
from ioattn.bench.layouts import in_layout
from ioattn.bench.mask_building import MaskBuilding
from ioattn.bench.measure import HOST, NEW_MASK, Attention, Timing
from ioattn.bench.results import BUILT_IN, UNPREPARED, US, Case
from ioattn.bench.suites import Grid, Selection, Suite, overhead, variants
from ioattn.bench.workload import Implementation, Implementations, Problem

PEERS = ("Flex", BUILT_IN, UNPREPARED)
GRIDS = {
    "cuda": Grid(16384, 2048, (64, 128), (4096, 16384), torch.bfloat16, PEERS),
    "cpu": Grid(4096, 256, (64, 128), (1024, 4096), torch.float32, PEERS),
}
DOCUMENTS = 12
#: A window has this many keys, and a dilated one as many at every other position.
WINDOW_KEYS = {"cuda": 1024, "cpu": 256}
NEW_MASK_LENGTHS = {"cuda": 131_072, "cpu": 8192}
MASKS: dict[str, Callable[[int, torch.device], MaskMod]] = {
    "documents": lambda n, on: programs.causal_documents(
        programs.random_documents(n, DOCUMENTS, on)
    ),
    "prefix-LM": lambda n, on: programs.prefix_lm(n // 4),
    "dilated": lambda n, on: programs.dilated_window(WINDOW_KEYS[on.type], 2),
    "2-D": lambda n, on: programs.neighbourhood(programs.grid_of(n, 2), 13),
    "3-D": lambda n, on: programs.neighbourhood(programs.grid_of(n, 3), 7),
    "window": lambda n, on: programs.window(WINDOW_KEYS[on.type]),
}
NOTES = (
    "ioattn is ioattn.flex_attention. It and Flex get a block mask that is made beforehand, and "
    f"{UNPREPARED} is ioattn.attention with mask_mod, which finds the hidden tiles in each call.",
    f"The masks are {DOCUMENTS} causal documents, a prefix of a quarter of the length, a "
    "two-sided window with a step of 2, and neighbourhoods of 13 x 13 and 7 x 7 x 7. The plain "
    "window is causal, and runs without Flex. ALiBi, softcap and T5 have no mask.",
    "Flex has its promises about blocks where there is no mask, a form of ALiBi that is tuned for "
    "it, and in 16 bits a GPU's approximate tanh. On a GPU, T5's table requires a gradient in "
    "both passes. On the CPU, Flex has no backward pass.",
    f"'{NEW_MASK}' is create_block_mask, compiled for Flex. ioattn's makes PyTorch's lists only if "
    f"they are read. '{HOST}' is a tiny forward call with ALiBi and a document mask. Both are "
    "timed by the wall clock.",
)


def suite(selection: Selection) -> Suite:
    selection.refuse_causal("functions")
    grid, device = selection.grid(GRIDS), selection.device
    tiny = replace(overhead.GRIDS[device.type], dtype=grid.dtype, device=device)
    cells: list[tuple[int | str, int, str]] = [
        *product(grid.dims, grid.lengths, [*MASKS, *SCORES]),
        ("-", NEW_MASK_LENGTHS[device.type], NEW_MASK),
        (tiny.dims[0], tiny.lengths[0], HOST),
    ]
    own_passes = {NEW_MASK: Timing(calls=1, rounds=15, wall_clock=True), HOST: overhead.TIMING}

    def build(case: Case) -> Mapping[str, Measurable]:
        name = str(case["program"])
        if name == NEW_MASK:
            return new_mask(int(case["length"]), device)
        if name == HOST:
            return host(tiny.problem_of(case))
        problem = grid.problem_of(case)
        return masked(problem, name) if name in MASKS else SCORES[name](problem)

    def has_peer(peer: str, case: Case) -> bool:
        name = case["program"]
        if peer == BUILT_IN:
            return name in ("window", "ALiBi", "softcap")
        return name in MASKS if peer == UNPREPARED else name != "window"

    def has_pass(pass_name: str, case: Case) -> bool:
        if pass_name in own_passes or case["program"] in own_passes:
            return pass_name == case["program"]
        return pass_name != "forward+backward" or case["program"] == "T5" or bool(selection.passes)

    training = ["backward", "forward+backward"] if device.type == "cuda" else []
    return Suite(
        title=grid.title("Variants as functions"),
        cases=[{"head dim": dim, "length": n, "program": name} for dim, n, name in cells],
        peers=grid.peers,
        build=build,
        passes=["forward", *training, *own_passes],
        own_passes=own_passes,
        versus=PEERS,
        time_unit=US,
        has_peer=has_peer,
        has_pass=has_pass,
        notes=NOTES,
    )


def masked(problem: Problem, name: str) -> Implementations:
    batch, length, _, _, dtype, device = problem
    mask_mod = MASKS[name](length, device)

    def visible(rows: slice) -> Tensor:
        return _evaluate(mask_mod, length, rows, device)

    scores = sum(int(visible(slice(i, i + 1024)).sum()) for i in range(0, length, 1024))
    workload = problem.workload(
        batch * scores, bias=lambda c: peers.as_bias(visible(c.rows), dtype)
    )
    sizes = mask_mod, None, None, length, length, device
    run_by = workload.run_by
    return {
        "ioattn": run_by(attend, lambda: {"block_mask": ioattn.create_block_mask(*sizes)}),
        "Flex": run_by(flex.attend, lambda: {"block_mask": create_block_mask(*sizes)}),
        UNPREPARED: run_by(ioattn.attention, mask_mod=mask_mod),
        BUILT_IN: run_by(ioattn.attention, window=(WINDOW_KEYS[device.type] - 1, 0)),
    }


def alibi(problem: Problem) -> Implementations:
    built = variants.alibi(problem, causal=False)
    score_mod = programs.alibi(variants.slopes_of(problem))
    return _with_ours(built, built["ioattn"].workload.run_by(attend, score_mod=score_mod))


def softcap(problem: Problem) -> Implementations:
    built = variants.softcap(problem, causal=False)
    option = built["ioattn"]
    assert option.untimed is not None
    tight = option.untimed.workload.run_by(attend, score_mod=programs.softcap(variants.TIGHT_CAP))
    ours = option.workload.run_by(attend, score_mod=programs.softcap(variants.CAP))
    return _with_ours(built, replace(ours, untimed=tight))


def t5(problem: Problem) -> Implementations:
    """The check takes the table for a bias with one row, which has a column for each bucket."""
    _, length, heads, dim, dtype, device = problem
    buckets = programs.t5_buckets(length, device)
    generator = torch.Generator(device).manual_seed(1)
    shape = 1, heads, 1, programs.T5_BUCKETS
    table = torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def bias(chunk: Chunk) -> Tensor:
        """Row i is a run of the values for each distance, which is far faster than an index."""
        assert chunk.bias is not None
        first, end, _ = chunk.rows.indices(length)
        line = chunk.bias[:, :, 0, buckets[length - end : 2 * length - 1 - first]]
        return line.unfold(-1, length, 1).flip(-2)

    workload = problem.workload(bias=bias)
    inputs = workload.inputs | {"bias": table}
    leaves = {name: x.requires_grad_(device.type == "cuda") for name, x in inputs.items()}
    run_by = replace(workload, inputs=leaves).checked_with().run_by

    def with_table(function: Attention, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        return function(q, k, v, score_mod=programs.t5(table.view(heads, -1), buckets))

    # At dim 64, Flex's default forward kernel needs more shared memory than an H100 has.
    hints = flex.PROMISES | ({"fwd_num_stages": 2} if dim <= 64 else {})
    return {
        "ioattn": run_by(partial(with_table, attend)),
        "Flex": run_by(partial(with_table, partial(flex.attend, kernel_options=hints))),
    }


SCORES = {"ALiBi": alibi, "softcap": softcap, "T5": t5}


def new_mask(length: int, device: torch.device) -> dict[str, MaskBuilding]:
    document = programs.random_documents(length, DOCUMENTS, device)
    return {
        "ioattn": MaskBuilding(ioattn.create_block_mask, document),
        "Flex": MaskBuilding(flex.compiled(create_block_mask), document),
    }


def host(problem: Problem) -> Implementations:
    _, length, _, _, dtype, device = problem
    mask_mod, slopes = MASKS["documents"](length, device), variants.slopes_of(problem)

    def bias(chunk: Chunk) -> Tensor:
        hidden = peers.as_bias(_evaluate(mask_mod, length, chunk.rows, device), dtype)
        return variants.alibi_bias(slopes, length, chunk) + hidden

    run_by = problem.workload(bias=bias).run_by

    def call(function: Attention, create: Callable[..., Any]) -> Implementation:
        def prepare() -> dict[str, Any]:
            return {"block_mask": create(mask_mod, None, None, length, length, device)}

        built = run_by(function, prepare, score_mod=programs.alibi(slopes))
        return in_layout(built, "heads first", recorded=False)

    return {
        "ioattn": call(ioattn.flex_attention, ioattn.create_block_mask),
        "Flex": call(flex.compiled(), create_block_mask),
    }


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Takes (batch, length, heads, dim) tensors."""
    out: Tensor = ioattn.flex_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options
    )
    return out.transpose(1, 2)


def _with_ours(built: Implementations, ours: Implementation) -> Implementations:
    return {"ioattn": ours, "Flex": built["Flex"], BUILT_IN: built["ioattn"]}


def _evaluate(mask_mod: MaskMod, length: int, rows: slice, device: torch.device) -> Tensor:
    """The mask is the same for every batch entry and head."""
    positions = torch.arange(length, device=device)
    return mask_mod(positions[0], positions[0], positions[rows, None], positions)
