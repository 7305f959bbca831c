"""Attention's first and second derivatives, in both modes of autograd.

Each is linear in its directions, and in the gradients of the outputs if it takes those:

    gradients given   directions   result
    yes               0            the inputs' gradients
    no                1            the outputs' tangents
    yes               1            the tangents of the inputs' gradients
    no                2            the outputs' second derivatives

So to differentiate one by those arguments is to exchange them, and to differentiate it by the
call's own tensors is to add a direction. One autograd node serves all four.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from ioattn._ops import tangents
from ioattn._ops.autograd import Gradients, differentiable, incoming
from ioattn._ops.gradients import Saved, gradients, unpacked
from ioattn._ops.operators import refuse
from ioattn._ops.options import CAPTURED, joined
from ioattn._torch import forward_mode_enabled, honouring_no_grad

_CAPTURED = "tangents or second derivatives by the tensors that score_mod captures; use a bias"
_THIRD = (
    "third derivatives. A backward pass from a tangent takes one inside forward_ad.dual_level(), so"
    " run it after that block"
)


class Point(NamedTuple):
    """A forward pass, at which attention is differentiated."""

    saved: Saved
    outputs: Gradients  # These are the output, the LSE and its rest.
    tensors: Sequence[Tensor]


def differentiate(
    point: Point, wanted: Collection[str], dout: Tensor | None, dlse: Tensor | None
) -> Gradients:
    """A gradient for each of the point's tensors. Only the `wanted` options get one."""
    if differentiable():
        return _derivative(point, (dout, dlse), [], wanted)
    return _first_gradients(point, wanted, dout, dlse)


def push_forward(point: Point, direction: Gradients) -> Gradients:
    """The tangents of the output and the LSE, given one or None for each of the point's tensors."""
    return _Direction(point, direction).results


@dataclass
class _Direction:
    point: Point
    tensors: Gradients

    def __post_init__(self) -> None:
        _, names, count = self.point.saved
        for name, tangent in zip(names, self.tensors[count:], strict=True):
            if tangent is not None and name == "alibi_slopes":
                refuse("attention", "a tangent of alibi_slopes; build a bias from them")
            if tangent is not None and name in CAPTURED["score_mod"]:
                refuse("attention", _CAPTURED)

    @cached_property
    def results(self) -> Gradients:
        return _apply(self.point, None, [(*self.tensors, None, None)], ())


def _derivative(
    point: Point,
    given: Gradients | None,
    directions: Sequence[_Direction],
    wanted: Collection[str] = (),
) -> Gradients:
    """`given` holds dout and dlse."""
    if given is None and len(directions) == 1:
        return directions[0].results
    return _apply(point, given, [(*x.tensors, *_detached(x.results)) for x in directions], wanted)


def _detached(tensors: Gradients) -> Gradients:
    """The node's own rules cover what reaches it through the results of earlier passes."""
    return tuple(None if x is None else x.detach() for x in tensors)


@dataclass(frozen=True)
class _Form:
    """Says which derivative a node is, and how its tensors are laid out."""

    saved: Saved
    takes_gradients: bool
    directions: int
    wanted: Collection[str]

    @property
    def is_second(self) -> bool:
        return self.takes_gradients + self.directions == 2

    def divide(self, flat: Sequence[Any]) -> tuple[Point, Any, list[Any]]:
        """Gives the point, dout and dlse, and for each direction its tangents and their results.

        The point's three outputs come first. Runs of equal length follow, each with an entry for
        every tensor of the call, and then one for the output and one for the LSE. The first run
        has the tensors themselves with dout and dlse, and each later one is a direction.
        """
        _, names, count = self.saved
        size = count + len(names) + 2
        runs = [tuple(flat[start : start + size]) for start in range(3, len(flat), size)]
        given = runs[0][-2:] if self.takes_gradients else None
        return Point(self.saved, tuple(flat[:3]), runs[0][:-2]), given, runs[1:]

    def learned(self, needs: Sequence[bool]) -> frozenset[str]:
        _, names, count = self.saved
        return frozenset(compress(names, needs[count:]))


def _apply(
    point: Point, given: Gradients | None, directions: Sequence[Gradients], wanted: Collection[str]
) -> Gradients:
    form = _Form(point.saved, given is not None, len(directions), wanted)
    _, names, count = point.saved
    tensors = list(point.tensors)
    for place, name in enumerate([""] * count + list(names)):
        if form.is_second and (place < count or name in tangents.PARAMETERS):
            tensors[place] = _Limit.apply(tensors[place], _THIRD)  # type: ignore[no-untyped-call]
        elif name in CAPTURED["score_mod"] and tensors[place].is_floating_point():
            tensors[place] = _Limit.apply(tensors[place], _CAPTURED)  # type: ignore[no-untyped-call]
    flat = [x for direction in directions for x in direction]
    arguments = *_detached(point.outputs), *tensors, *(given or (None, None)), *flat
    return honouring_no_grad(_Derivative.apply(form, *arguments))  # type: ignore[no-untyped-call]


class _Limit(Function):
    """Stands before an input by which a node has no derivative. Autograd then raises only if that
    one is asked for, whereas the node itself is told only which inputs require a gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, feature: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        _, ctx.feature = inputs

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        refuse("attention", ctx.feature)

    jvp = backward


class _Derivative(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(form: _Form, *flat: Any) -> Gradients:
        point, given, directions = form.divide(flat)
        if not directions:
            return _first_gradients(point, form.wanted, *given)
        return _along(point, given, directions, form.wanted)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Gradients) -> None:
        ctx.form, *flat = inputs
        ctx.save_for_backward(*flat)
        ctx.save_for_forward(*flat)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Gradients:
        form: _Form = ctx.form
        if not _any(seeds):
            return (None,) * len(ctx.needs_input_grad)
        point, given, directions = _restored(ctx)
        needs, needs_given, needs_directions = form.divide(ctx.needs_input_grad[1:])
        # The seeds take the place of what the node computed.
        every = directions if given is None else [*directions, _Direction(point, seeds)]
        given = seeds if given is None else given

        def by_inputs(needed: Sequence[Any], along: Sequence[_Direction]) -> Gradients:
            if not any(needed):
                return (None,) * len(point.tensors)
            return _derivative(point, given, along, form.learned(needed))

        found = [*by_inputs(() if form.is_second else needs.tensors, every)]
        found += _derivative(point, None, every) if needs_given and any(needs_given) else [None] * 2
        for i, needed in enumerate(needs_directions):
            found += *by_inputs(needed[:-2], every[:i] + every[i + 1 :]), None, None
        found = [None] * (1 + len(point.outputs)) + found  # The form and the outputs get none.
        return tuple(
            x if need else None for x, need in zip(found, ctx.needs_input_grad, strict=True)
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *flat: Tensor | None) -> Gradients:
        form: _Form = ctx.form
        point, given, directions = _restored(ctx)
        of_point, of_given, of_directions = form.divide(flat)
        terms = []
        if of_given and _any(of_given):
            terms.append(_derivative(point, of_given, directions, form.wanted))
        for i, changed in enumerate(of_directions):
            if _any(changed):
                along = [*directions[:i], _Direction(point, changed[:-2]), *directions[i + 1 :]]
                terms.append(_derivative(point, given, along, form.wanted))
        if not form.is_second and _any(of_point.tensors):
            if given is not None and not set(form.wanted).isdisjoint(CAPTURED["score_mod"]):
                refuse("attention", _CAPTURED)
            along = [*directions, _Direction(point, tuple(of_point.tensors))]
            terms.append(_derivative(point, given, along, form.wanted))
        with forward_mode_enabled():  # An outer torch.func.jvp has to see the sums.
            sums = zip(*terms, strict=True)
            return tuple(None if x[0] is None else reduce(torch.add, x) for x in sums)


def _restored(ctx: Any) -> tuple[Point, Gradients | None, list[_Direction]]:
    point, given, directions = ctx.form.divide(ctx.saved_tensors)
    return point, given, [_Direction(point, each[:-2]) for each in directions]


def _any(tensors: Sequence[Tensor | None]) -> bool:
    return any(x is not None for x in tensors)


def _first_gradients(point: Any, wanted: Collection[str], dout: Any, dlse: Any) -> Gradients:
    given = incoming(point.outputs[0], dout, dlse)
    return gradients(point.saved, wanted, *given, *point.outputs, *point.tensors)


def _along(
    point: Any, given: Gradients | None, directions: Sequence[Gradients], wanted: Collection[str]
) -> Gradients:
    """Runs a pass that has a direction."""
    scalars, names, count = point.saved
    inputs = point.tensors[:count]
    options = joined(scalars, names, point.tensors[count:])
    at = tangents.ForwardPass(*unpacked(inputs), *point.outputs)
    along = [_named(point, direction) for direction in directions]
    if given is None:
        return tangents.tangent(at, options, along)
    dout, dlse = incoming(at.out, *given)
    qkv, learned = tangents.backward_tangent(at, options, dout, dlse, along[0], wanted)
    if count < 3:
        qkv = *qkv[: count - 1], torch.stack(tuple(qkv[count - 1 :]), -3)
    return *qkv, *map(learned.get, names)


def _named(point: Point, direction: Gradients) -> tangents.Tangents:
    _, names, count = point.saved
    *given, out, lse = direction
    pairs = list(zip(point.tensors, given, strict=True))
    inputs = [
        x.new_zeros(()).expand_as(x) if t is None else t.to(x.dtype) for x, t in pairs[:count]
    ]
    parameters = {
        name: t.to(x.dtype)
        for name, (x, t) in zip(names, pairs[count:], strict=True)
        if name in tangents.PARAMETERS and t is not None
    }
    q, k, v = unpacked(inputs)
    return tangents.Tangents(q, k, v, out, lse, **parameters)
