"""What the differentiable functions share."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from ioattn._ops.arguments import plain_tensor
from ioattn._ops.operators import FORWARD_MODE, refuse
from ioattn._ops.options import CAPTURED
from ioattn._torch import in_forward_mode, jit_tracing

Gradients = tuple[Tensor | None, ...]


def recorded(learns: bool) -> bool:
    """Autograd costs microseconds, so a call that nothing records goes round it. `learns` says
    whether the call needs a backward pass."""
    return learns or in_forward_mode() or jit_tracing()


def refuse_gradients(
    function: str, tensors: Mapping[str, Tensor | None], options: Any, remedy: str
) -> None:
    """For a function that has no derivative. It looks at `tensors`, and at the options' own."""
    if jit_tracing():  # The trace would hold an empty tensor in the call's place.
        refuse(function, "torch.jit.trace")
    backward, forward = torch.is_grad_enabled(), in_forward_mode()
    named = [*tensors.items(), *((x, options.get(x)) for x in ("bias", "sinks", "alibi_slopes"))]
    named += [("a tensor that score_mod captures", options.get(x)) for x in CAPTURED["score_mod"]]
    for name, tensor in named:
        if tensor is None:
            continue
        if backward and tensor.requires_grad:
            raise ValueError(
                f"{name} requires a gradient, but {function} has none; call it under"
                f" torch.no_grad() or torch.inference_mode(), or {remedy}"
            )
        if forward and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
            refuse(function, FORWARD_MODE)


def differentiable() -> bool:
    """Whether something may differentiate the backward pass that is running."""
    return torch.is_grad_enabled() or in_forward_mode()


def incoming(out: Tensor, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The gradients of an output like `out` and of its LSE, as the binding takes them."""
    return (
        torch.zeros_like(out) if dout is None else plain_tensor("dout", dout),
        None if dlse is None else plain_tensor("dlse", dlse),
    )


class _LastDerivative(Function):
    """A backward pass under create_graph=True, where differentiating it must raise.

    once_differentiable would not do: unless dout itself requires a gradient it returns constants,
    and a gradient penalty silently loses its terms.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(name: str, backward: Callable[..., Gradients], *arguments: object) -> Gradients:
        return backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        ctx.function_name = inputs[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse(ctx.function_name, "double backward")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        refuse(ctx.function_name, FORWARD_MODE)


def once(name: str, backward: Callable[..., Gradients], *arguments: object) -> Gradients:
    """Runs the backward pass of the function `name`. Its results cannot be differentiated."""
    if not differentiable():
        return backward(*arguments)
    gradients: Gradients = _LastDerivative.apply(name, backward, *arguments)  # type: ignore[no-untyped-call]
    return gradients


def no_derivative(name: str, backward_operator: Any) -> None:
    backward_operator.register_autograd(lambda *_: refuse(name, "double backward"))
