"""ioattn.merge."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import increment_version

from ioattn._native import _core
from ioattn._ops.arguments import allocate, plain_tensor, wrong_type
from ioattn._ops.autograd import Gradients, incoming, no_derivative, once, recorded
from ioattn._ops.destination import copied_to, destination, refuse_overlap
from ioattn._ops.operators import (
    FORWARD_MODE,
    Results,
    define,
    refuse,
    slice_by_slice,
)
from ioattn._ops.shards import Shards, refuse_dtensors
from ioattn._torch import dispatched, honouring_no_grad, is_dtensor, transformed


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Joins attention over separate sets of keys into attention over their union.

    A part whose LSE is -inf adds nothing to that row, whatever its output holds. Sinks count as
    keys, so give them to only one part. A row that is -inf in every part gets output 0 and
    LSE -inf.

    The parts' shares are only as exact as their LSEs. Under a whole row of the lowest bias those
    round to one value, so the parts count equally, whatever their lengths.

    Args:
        outs: A list or tuple of one or more outputs of `attention`, or of `attention_varlen`, for
            the same queries.
        lses: Their LSEs.
        out: Where to write the output, as in `attention`. It must not overlap a part.

    Returns:
        The output and the LSE, shaped like a part's. Both are differentiable.

    Raises:
        TypeError, ValueError: For a bad argument, which the message names.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    learns = torch.is_grad_enabled() and any(part.requires_grad for part in outs + lses)
    if out is not None:
        out = destination("merge", out, learns)
    if is_dtensor(outs[0]):
        return _merge_shards(outs, lses, out)
    if out is not None:
        return out, _forward_into(out, outs, lses)
    if transformed() or (recorded(learns) and not dispatched()):
        out, lse = honouring_no_grad(_Merge.apply(len(outs), *outs, *lses))  # type: ignore[no-untyped-call]
    else:
        out, lse = _forward(outs, lses)
    return out, lse


def _merge_shards(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    of_out, of_lse = (".h.", "h.") if outs[0].dim() == 3 else ("b.h.", "bh.")
    shards = Shards(outs[0], of_out, "outs[0]")
    local, lse = merge(
        [shards.local(f"outs[{i}]", part, of_out) for i, part in enumerate(outs)],
        [shards.local(f"lses[{i}]", part, of_lse) for i, part in enumerate(lses)],
        out=shards.destination(out, of_out),
    )
    return shards.whole(local, of_out) if out is None else out, shards.whole(lse, of_lse)


def _parts(name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    # A stack is refused, since it looks the same as one part whose batch entries are packed parts.
    if not isinstance(tensors, (list, tuple, Sequence)):
        wrong_type(name, tensors, "a list or tuple of tensors (unbind() splits a stack into one)")
    if not tensors:
        raise ValueError(f"{name} is empty; merge needs at least one part")
    return tuple([plain_tensor(f"{name}[{i}]", tensor) for i, tensor in enumerate(tensors)])


def _forward(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Results:
    run = _merge_operator if dispatched() or outs[0].is_meta else _run_forward
    return tuple(run(list(outs), list(lses)))


def _forward_into(out: Tensor, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Tensor:
    """Returns the LSE."""
    if dispatched() or outs[0].is_meta:
        result, lse = _forward(outs, lses)
        copied_to(out, result)
        return lse
    for name, parts in ("outs", outs), ("lses", lses):
        refuse_overlap(out, {f"{name}[{i}]": part for i, part in enumerate(parts)})
    _, lse = _run_forward(list(outs), list(lses), out)
    increment_version(out)
    return lse


def _backward(count: int, dout: Tensor, dlse: Tensor | None, *parts: Tensor) -> Gradients:
    """`parts` are `count` outputs, and then their LSEs."""
    run = _backward_operator if dispatched() or dout.is_meta else _run_backward
    return tuple(run(list(parts[:count]), list(parts[count:]), dout, dlse))


def _new_results(outs: list[Tensor], lses: list[Tensor], out: Tensor | None = None) -> Results:
    return outs[0].new_empty(outs[0].shape) if out is None else out, lses[0].new_empty(
        lses[0].shape
    )


def _run_forward(outs: list[Tensor], lses: list[Tensor], out: Tensor | None = None) -> Results:
    out, lse = _new_results(outs, lses, out)
    try:
        _core.merge(tuple(outs), tuple(lses), out, lse, allocate)
    except ValueError:
        for part in *outs, *lses:
            refuse_dtensors({"a part": part}, "outs[0]")
        refuse_dtensors({"out": out}, "outs[0]")
        raise
    return out, lse


def _new_gradients(outs: list[Tensor], lses: list[Tensor], *_: Tensor | None) -> list[Tensor]:
    return [torch.empty_like(part) for part in outs + lses]


def _run_backward(
    outs: list[Tensor], lses: list[Tensor], dout: Tensor, dlse: Tensor | None
) -> list[Tensor]:
    gradients = _new_gradients(outs, lses)
    douts, dlses = tuple(gradients[: len(outs)]), tuple(gradients[len(outs) :])
    _core.merge_backward(tuple(outs), tuple(lses), dout, dlse, douts, dlses, allocate)
    return gradients


class _Merge(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *parts: Tensor) -> Results:
        return _forward(parts[:count], parts[count:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        ctx.count, *parts = inputs
        ctx.save_for_backward(*parts)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
        parts = ctx.saved_tensors
        return None, *once("merge", _backward, ctx.count, *incoming(parts[0], dout, dlse), *parts)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        refuse("merge", FORWARD_MODE)


def _save_lists(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: Results) -> None:
    outs, lses = inputs
    _Merge.setup_context(ctx, (len(outs), *outs, *lses), output)


def _differentiate_lists(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None
) -> tuple[list[Tensor | None], ...]:
    _, *gradients = _Merge.backward(ctx, dout, dlse)
    return gradients[: ctx.count], gradients[ctx.count :]


_PARTS = "Tensor[] outs, Tensor[] lses"
_merge_operator = define("merge", f"({_PARTS})", 2, _run_forward, _new_results)
_backward_operator = define(
    "merge_backward",
    f"({_PARTS}, Tensor dout, Tensor? dlse)",
    "Tensor[]",
    _run_backward,
    _new_gradients,
)
_merge_operator.register_autograd(_differentiate_lists, setup_context=_save_lists)
no_derivative("merge", _backward_operator)
for _operator in _merge_operator, _backward_operator:
    _operator.register_vmap(partial(slice_by_slice, _operator))
