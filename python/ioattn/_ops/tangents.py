"""The passes that differentiate attention along a direction, as operators."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple

from torch import Tensor

from ioattn._native import _core
from ioattn._ops.arguments import allocate
from ioattn._ops.autograd import no_derivative
from ioattn._ops.operators import Batched, Results, define, or_empty, slice_by_slice
from ioattn._ops.options import Options
from ioattn._ops.passes import new_gradients, turned, with_prepared_blocks
from ioattn._ops.schema import OPTION_NAMES, OPTIONS_SCHEMA, flatten, unflatten, with_extensions
from ioattn._ops.vmap import within_the_batch

#: The options that can have a tangent.
PARAMETERS = "bias", "sinks"


class ForwardPass(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    rest: Tensor | None


class Tangents(NamedTuple):
    """A direction. Only second derivatives need `out` and `lse`."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor | None = None
    lse: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None


#: So many of a direction's tensors, its first, have a batch axis.
_BATCHED = len(Tangents._fields) - len(PARAMETERS)
_AT, _OTHERS = len(ForwardPass._fields), len(PARAMETERS)
_NO_DIRECTION = (None,) * len(Tangents._fields)


def tangent(at: ForwardPass, options: Options, directions: Sequence[Tangents]) -> Results:
    """The derivatives of the output and the LSE along one direction, or along two in turn."""
    first, second, *_ = *(_in_order(each, options) for each in directions), _NO_DIRECTION
    batched = *_in_order(at, options), *first[:_BATCHED], *second[:_BATCHED]
    out, lse = _tangent(*batched, *first[_BATCHED:], *second[_BATCHED:], *flatten(options, True))
    return *turned(options, "out_heads_first", out), lse


def backward_tangent(
    at: ForwardPass,
    options: Options,
    dout: Tensor,
    dlse: Tensor | None,
    direction: Tangents,
    wanted: Collection[str],
) -> tuple[Sequence[Tensor], Mapping[str, Tensor]]:
    """The tangents of dq, dk and dv, and of the `wanted` parameters' gradients."""
    flags = [name in wanted for name in PARAMETERS]
    given = *_in_order(at, options), *turned(options, "out_heads_first", dout), dlse
    dq, dk, dv, *others = _backward_tangent(
        *given, *_in_order(direction, options), *flags, *flatten(options, True)
    )
    learned = dict(compress(zip(PARAMETERS, others, strict=True), flags))
    return turned(options, "heads_first", dq, dk, dv), learned


def _in_order(tensors: ForwardPass | Tangents, options: Options) -> tuple[Tensor | None, ...]:
    """The operators know one order of axes."""
    q, k, v, out, *others = tensors
    (out,) = (None,) if out is None else turned(options, "out_heads_first", out)
    return *turned(options, "heads_first", q, k, v), out, *others


def options_among(arguments: Sequence[Any]) -> Options:
    """Both operators end with every option."""
    return unflatten(arguments[-len(OPTION_NAMES) :])


def has_two_directions(arguments: Sequence[Any]) -> bool:
    return arguments[_AT + _BATCHED] is not None


def _take(arguments: Sequence[Any], *counts: int) -> list[list[Any]]:
    remaining = iter(arguments)
    return [list(islice(remaining, count)) for count in counts]


def _for_binding(batched: Sequence[Any], parameters: Sequence[Any]) -> tuple[Any, ...]:
    q, k, v, out, lse = batched
    return q, k, v, *parameters, out, lse


def _tangent_kernel(runs: bool, *arguments: Any) -> Results:
    given, first, second, of_first, of_second = _take(
        arguments, _AT, _BATCHED, _BATCHED, _OTHERS, _OTHERS
    )
    at = ForwardPass(*given)
    results = at.out.new_empty(at.out.shape), at.lse.new_empty(at.lse.shape)
    if runs:
        along = _for_binding(first, of_first)
        then_along = _for_binding(second, of_second) if has_two_directions(arguments) else None
        options = with_prepared_blocks(options_among(arguments))
        _core.tangent(*at, along, then_along, *results, options, allocate)
    return results


def _backward_tangent_kernel(runs: bool, *arguments: Any) -> Results:
    at, (dout, dlse), batched, parameters, flags = _take(
        arguments, _AT, 2, _BATCHED, _OTHERS, _OTHERS
    )
    (q, k, v, out, lse, rest), options = at, options_among(arguments)
    (dq, dk, dv), learned = new_gradients(q, k, v, options, list(compress(PARAMETERS, flags)))
    dbias, dsinks = map(learned.get, PARAMETERS)
    if runs:
        tensors = q, k, v, out, lse, dout, dlse, dq, dk, dv
        along, prepared = _for_binding(batched, parameters), with_prepared_blocks(options)
        _core.backward(*tensors, prepared, allocate, rest, dbias, dsinks, along=along)
    return or_empty(dq, (dq, dk, dv, dbias, dsinks))


def _vmap(operator: Any, count: int, others: int, info: Any, axes: Any, *arguments: Any) -> Batched:
    """After `count` tensors that have a batch axis come the parameters' tangents and flags."""
    if any(x is not None and x is not False for x in arguments[count : count + others]):
        return slice_by_slice(operator, info, axes, *arguments)
    return within_the_batch(operator, count, others, True, info, axes, *arguments)


def _define(
    name: str, batched: Sequence[str], others: Sequence[str], results: int, kernel: Any
) -> Any:
    """`batched` and `others` are the arguments between those of a forward pass and the options."""
    tensors = [f"Tensor? {each}" for each in (*ForwardPass._fields, *batched)]
    schema = f"({', '.join([*tensors, *others, with_extensions(OPTIONS_SCHEMA)])})"
    operator = define(name, schema, results, partial(kernel, True), partial(kernel, False))
    operator.register_vmap(partial(_vmap, operator, len(tensors), len(others)))
    no_derivative("attention", operator)
    return operator


_tangent = _define(
    "attention_tangent",
    [f"{name}_{n}" for n in (1, 2) for name in Tangents._fields[:_BATCHED]],
    [f"Tensor? {name}_{n}" for n in (1, 2) for name in PARAMETERS],
    2,
    _tangent_kernel,
)
_backward_tangent = _define(
    "attention_backward_tangent",
    ["dout", "dlse", *(f"{name}_1" for name in Tangents._fields[:_BATCHED])],
    [*(f"Tensor? {name}_1" for name in PARAMETERS), *(f"bool with_d{x}" for x in PARAMETERS)],
    5,
    _backward_tangent_kernel,
)
