"""The wall time of a tiny eager call, which is nearly all the host's."""

from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

import ioattn
from ioattn.cli import peers
from ioattn.cli.check import Piece
from ioattn.cli.measure import Tensors
from ioattn.cli.results import US, Case
from ioattn.cli.suites import Grid, Selection, Suite
from ioattn.cli.trial import Contender, Shape, Trial, random_trial

CALLS = 1000  # In a round.
FUNCTIONS = ("attention", "scaled_dot_product_attention")
GRIDS = {
    "cuda": Grid(1, 2, (64,), (128,), torch.bfloat16, ("SDPA",), fixed_heads=True),
    "cpu": Grid(1, 2, (16,), (16,), torch.float32, ("SDPA",), fixed_heads=True),
}


def suite(selection: Selection) -> Suite:
    grid = selection.grid(GRIDS)
    masks = ["causal"] if selection.causal is None else selection.masks
    cells = product(grid.dims, masks, FUNCTIONS, ("no", "yes"), grid.lengths)

    def build(case: Case) -> dict[str, Contender]:
        causal = case["mask"] == "causal"
        shape = grid.shape(int(case["length"]), int(case["head dim"]))
        trial = _trial(shape, causal, grid.dtype, selection.device)
        if case["recorded"] == "yes":
            leaves = {name: x.detach().requires_grad_() for name, x in trial.inputs.items()}
            trial = replace(trial, inputs=leaves)
        theirs = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
        ours = Contender(trial, partial(ioattn.attention, causal=causal))
        if case["function"] != "attention":
            drop_in = partial(ioattn.scaled_dot_product_attention, is_causal=causal)
            ours = Contender(_heads_first(trial), drop_in)
        return {"ioattn": ours, "SDPA": Contender(_heads_first(trial), theirs)}

    labels = "head dim", "mask", "function", "recorded", "length"
    return Suite(
        title=f"Wall time of an eager call on one sequence of {grid.width} heads, in "
        + grid.dtype_name,
        cases=[dict(zip(labels, cell, strict=True)) for cell in cells],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        time_unit=US,
        calls=CALLS,
        by_the_wall=True,
        notes=["SDPA chooses its own back end. A recorded call's inputs require gradients."],
    )


def _trial(shape: Shape, causal: bool, dtype: torch.dtype, device: torch.device) -> Trial:
    def plain(q: Tensor, k: Tensor, v: Tensor, piece: Piece) -> Tensor:
        return peers.unfused(q, k, v, causal=causal, first_row=piece.rows.start)

    return random_trial(shape, dtype, device, plain, shape[1] ** 2 / (2 if causal else 1))


def _heads_first(trial: Trial) -> Trial:
    """Transposed beforehand, so that no contender is timed doing it."""

    def turned(tensors: Tensors) -> Tensors:
        return {name: tensor.transpose(1, 2) for name, tensor in tensors.items()}

    return replace(
        trial,
        inputs=turned(trial.inputs),
        grad=trial.grad.transpose(1, 2),
        check=lambda results: trial.check(turned(results)),
    )
