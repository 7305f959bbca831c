"""Times the output with its tangent, and a gradient penalty's step, beside unfused attention."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product

import torch
from torch.autograd import forward_ad

import ioattn
from ioattn.bench import peers
from ioattn.bench.check import Check, allowed_errors, apply_rule, require_finite
from ioattn.bench.measure import Attention, Tensors
from ioattn.bench.results import DEFAULT, MS, Case
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.training import Step

Work = Callable[[Attention, Tensors], Tensors]

PEERS = "unfused", DEFAULT
GRIDS = {
    "cuda": Grid(8192, 1024, (64, 128), (4096,), torch.bfloat16, PEERS),
    "cpu": Grid(4096, 256, (64, 128), (1024, 4096), torch.float32, PEERS),
}
LONGEST_CHECKED = 8192  # The reference stores a head's scores several times over.


def tangent(attend: Attention, given: Tensors) -> Tensors:
    with forward_ad.dual_level():
        duals = (forward_ad.make_dual(given[name], given[f"{name}'"]) for name in "qkv")  # type: ignore[no-untyped-call]
        out, change = forward_ad.unpack_dual(attend(*duals))  # type: ignore[no-untyped-call]
    return {"out": out, "out'": change}


def penalty(attend: Attention, given: Tensors) -> Tensors:
    leaves = [given[name].detach().requires_grad_() for name in "qkv"]
    first = torch.autograd.grad(attend(*leaves), leaves, given["dout"], create_graph=True)
    second = torch.autograd.grad([x.square().sum() for x in first], leaves)
    return dict(zip(("dq", "dk", "dv"), second, strict=True))


WORKS: dict[str, Work] = {"tangent": tangent, "penalty": penalty}


def _first_head(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {name: x[:1, :, :1].to(dtype) for name, x in tensors.items()}


def _check_of(work: Work, attend: Attention, given: Tensors) -> Check:
    """Holds the first head to the accuracy rule. The others need only be finite."""
    dtype = given["q"].dtype

    @cache
    def reference(dtype: torch.dtype) -> Tensors:
        return work(attend, _first_head(given, dtype))

    def check(results: Tensors) -> dict[str, float]:
        require_finite(results)
        exact = reference(torch.float64)
        allowed = allowed_errors(reference(dtype), exact, dtype)
        return apply_rule(_first_head(results, torch.float64), exact, allowed)

    return check if given["q"].shape[1] <= LONGEST_CHECKED else require_finite


def suite(selection: Selection) -> Suite:
    grid, causal = selection.grid(GRIDS), bool(selection.causal)
    ours, unfused = (partial(f, causal=causal) for f in (ioattn.attention, peers.unfused))

    def build(case: Case) -> dict[str, Step]:
        workload, work = grid.problem_of(case).workload(causal=causal), WORKS[str(case["work"])]
        inputs = workload.inputs
        given = inputs | {f"{name}'": x.flip(1) for name, x in inputs.items()}
        given["dout"] = workload.grad
        check = _check_of(work, unfused, given)
        return {
            "ioattn": Step(partial(work, ours, given), check, grid.device),
            "unfused": Step(partial(work, unfused, given), check, grid.device),
            DEFAULT: Step(lambda: {"out": ours(*inputs.values())}, workload.check, grid.device),
        }

    return Suite(
        title=grid.title(f"Higher derivatives{', causal,' if causal else ''}"),
        cases=[
            {"work": work, "head dim": dim, "length": length}
            for work, dim, length in product(WORKS, grid.dims, grid.lengths)
        ],
        peers=grid.peers,
        build=build,
        passes=["forward"],
        versus=grid.peers,
        time_unit=MS,
        memory=True,
        notes=[
            "A penalty is both passes, and then the gradient of the gradients' squared norm. "
            f"{DEFAULT} is ioattn's forward pass alone.",
            f"Beyond length {LONGEST_CHECKED}, results are only checked to be finite.",
        ],
    )
