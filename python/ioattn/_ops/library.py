"""Attention as a differentiable operator, for calls that are traced or transformed."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ioattn._ops import passes
from ioattn._ops.autograd import Gradients, no_derivative
from ioattn._ops.derivatives import Point, differentiate, push_forward
from ioattn._ops.gradients import needs_rest
from ioattn._ops.operators import Batched
from ioattn._ops.options import Options, joined, split
from ioattn._ops.schema import OPTION_NAMES, is_extended, unflatten
from ioattn._ops.vmap import within_the_batch
from ioattn._torch import hidden_from_compiler, honouring_no_grad, in_forward_mode, transformed

_ARGUMENT_NAMES = "q", "k", "v", "with_lse", "with_rest", *OPTION_NAMES


def attend(
    inputs: Sequence[Tensor], options: Options, learns: bool, with_lse: bool
) -> passes.Outputs:
    q, k, v = inputs
    operator: Callable[..., Any] = passes.call_operator
    # Their tensors need not say that they require a gradient.
    if transformed() or (in_forward_mode() and not torch.compiler.is_compiling()):
        operator, learns = _transformable, True
    with_rest = learns and needs_rest(q, options)
    return passes.dispatch_forward(operator, q, k, v, options, with_lse or learns, with_rest)


def _transformable(*arguments: Any) -> tuple[Tensor, ...]:
    return honouring_no_grad(_Transformable.apply(*arguments))  # type: ignore[no-untyped-call]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, with_lse, with_rest, *flat = inputs
    scalars, tensors = split(unflatten(flat))
    ctx.saved = scalars, tuple(tensors), 3
    ctx.with_lse, ctx.with_rest = with_lse, with_lse and with_rest
    out, lse, rest, *_ = output
    kept = out, lse, rest if ctx.with_rest else None, q, k, v, *tensors.values()
    ctx.save_for_backward(*kept)
    if in_forward_mode():
        ctx.save_for_forward(*kept)
    ctx.mark_non_differentiable(*output[2 if with_lse else 1 :])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *others: Any) -> Any:
    scalars, names, _ = saved = ctx.saved
    out, lse, rest, q, k, v, *tensors = ctx.saved_tensors
    with_rest = needs_rest(q, {*scalars, *names})
    # A program that was exported for inference may yet be trained.
    if not ctx.with_lse or (with_rest and not ctx.with_rest):
        with torch.no_grad():
            options = joined(scalars, names, tensors)
            out, lse, rest, _ = passes.forward(q, k, v, options, True, with_rest)
    wanted = frozenset(compress(_ARGUMENT_NAMES, ctx.needs_input_grad))
    point = Point(saved, (out, lse, rest if with_rest else None), (q, k, v, *tensors))
    found = differentiate(point, wanted, dout, dlse if ctx.with_lse else None)
    by_name = dict(zip(("q", "k", "v", *names), found, strict=True))
    return tuple(
        [None] * len(needs) if isinstance(needs, list) else by_name.get(name)
        for name, needs in zip(_ARGUMENT_NAMES, ctx.needs_input_grad, strict=False)
    )


class _Transformable(Function):
    """torch.func does not take an operator's own derivative."""

    setup_context = staticmethod(_save)
    backward = staticmethod(_differentiate)

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return passes.call_operator(*arguments)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Gradients:
        scalars, names, _ = ctx.saved
        out, lse, rest, *tensors = ctx.saved_tensors
        by_name = dict(zip(_ARGUMENT_NAMES, tangents, strict=False))
        direction = tuple(by_name.get(name) for name in ("q", "k", "v", *names))
        found = push_forward(Point(ctx.saved, (out, lse, rest), tensors), direction)
        return *found, *[None] * (1 + is_extended(scalars))

    @staticmethod
    @hidden_from_compiler  # The compiler would take this frame for a function of its own.
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> Batched:
        """Autograd records the calls that this makes, so an operand that the slices share gets one
        gradient. A generated rule would hold one for each slice."""
        return within_the_batch(_Transformable.apply, 3, 2, False, info, axes, *arguments)


for _forward, _backward in zip(passes.forward_operators, passes.backward_operators, strict=True):
    _forward.register_autograd(_differentiate, setup_context=_save)
    no_derivative("attention", _backward)
