"""Hands an implementation its inputs in the order of axes that its function takes."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ioattn.bench.workload import Implementation

View = Callable[[Tensor], Tensor]
#: Each layout has a view from (batch, length, heads, dim), and a view back.
LAYOUTS: dict[str, tuple[View, View]] = {
    "batched": (lambda x: x, lambda x: x),
    "heads first": (lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2)),
    "packed": (lambda x: x[0], lambda x: x[None]),
}


def in_layout(built: Implementation, layout: str, recorded: bool = False) -> Implementation:
    """Views the inputs in the layout that a function takes, so that doing so is not timed."""
    (into, back), old = LAYOUTS[layout], built.workload
    workload = replace(
        old,
        inputs={name: into(x).detach().requires_grad_(recorded) for name, x in old.inputs.items()},
        grad=into(old.grad),
        check=lambda results: old.check({name: back(x) for name, x in results.items()}),
    )
    untimed = built.untimed and in_layout(built.untimed, layout, recorded)
    return replace(built, workload=workload, untimed=untimed)
