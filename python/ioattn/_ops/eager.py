"""The path of every call of attention, and its node in eager autograd."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ioattn._ops import library, passes
from ioattn._ops.autograd import Gradients, recorded
from ioattn._ops.derivatives import Point, differentiate, push_forward
from ioattn._ops.destination import destination
from ioattn._ops.gradients import Saved, needs_rest, unpacked
from ioattn._ops.options import Options, joined, split
from ioattn._ops.shards import Shards, axes_of
from ioattn._torch import dispatched, in_forward_mode, is_dtensor, raw_apply, traced


def attend(
    inputs: Sequence[Tensor], options: Options, with_lse: bool = False, out: Tensor | None = None
) -> Any:
    """The output alone, or a tuple with the LSE and the largest scores if those are asked for.

    `inputs` is as `unpacked` takes it.
    """
    if out is not None:
        learns = torch.is_grad_enabled() and _requires_grad(inputs, options)
        out = destination("attention", out, learns)
    if type(inputs[0]) is not Tensor and is_dtensor(inputs[0]):
        return _attend_to_shards(unpacked(inputs), options, with_lse, out)
    if out is not None:
        q, k, v = unpacked(inputs)
        _, lse, _, largest = passes.forward_into(out, q, k, v, options, with_lse)
        return results(out, lse, largest)
    learns = recorded(torch.is_grad_enabled() and _requires_grad(inputs, options))
    if (intercepted := dispatched() or inputs[0].is_meta) and (inputs[0].is_meta or traced()):
        out, lse, _, largest = library.attend(unpacked(inputs), options, learns, with_lse)
    elif learns:
        scalars, tensors = split(options)
        saved = scalars, tuple(tensors), len(inputs)
        return _record(saved, with_lse, intercepted, *inputs, *tensors.values())
    else:
        q, k, v = unpacked(inputs)
        run = passes.forward if intercepted else passes.run_forward
        out, lse, _, largest = run(q, k, v, options, with_lse)
    return results(out, lse if with_lse else None, largest)


def _attend_to_shards(
    inputs: Sequence[Tensor], options: Options, with_lse: bool, out: Tensor | None
) -> Any:
    of_q, _, of_out, _ = axes_of(options)
    shards = Shards(inputs[0], of_q)
    local = shards.inputs(inputs, options), shards.options(options)
    return shards.results(attend(*local, with_lse, shards.destination(out, of_out)), options, out)


def results(out: Tensor, lse: Tensor | None, largest: Tensor | None) -> Any:
    if largest is None:
        return out if lse is None else (out, lse)
    return (out, largest) if lse is None else (out, lse, largest)


def _requires_grad(inputs: Sequence[Tensor], options: Options) -> bool:
    if "alibi_slopes" in options and options["alibi_slopes"].requires_grad:
        raise ValueError(
            "alibi_slopes requires a gradient, but gets none; pass alibi_slopes.detach(), or to"
            " learn the slopes, use them in a score_mod or build a bias from them"
        )
    for tensor in inputs:
        if tensor.requires_grad:
            return True
    given: Any = options
    for name in passes.LEARNED:
        if name in given:
            if given[name].requires_grad:
                return True
        elif name not in ("bias", "sinks"):
            break  # The captured tensors are numbered without gaps.
    return False


class _Attention(Function):
    """It costs a fraction of what the operator's node does. It takes and saves only the tensors
    that the call has, and they are the same whether or not a dispatch mode watches."""

    @staticmethod
    def forward(ctx: Any, saved: Saved, with_lse: bool, watched: bool, *tensors: Tensor) -> Any:
        scalars, names, count = ctx.saved = saved
        options = joined(scalars, names, tensors[count:])
        q, k, v = unpacked(tensors[:count])
        run = passes.forward if watched else passes.run_forward
        out, lse, rest, largest = run(q, k, v, options, True, needs_rest(q, options))
        if watched and "out_heads_first" in options:
            out = out.detach()  # Autograd forbids changing a view that is made here.
        ctx.save_for_backward(out, lse, rest, *tensors)
        if dual := in_forward_mode():
            ctx.save_for_forward(out, lse, rest, *tensors)
        if not (with_lse or dual) and largest is None:
            return out
        ctx.with_lse = with_lse
        ctx.set_materialize_grads(False)
        if largest is not None:
            ctx.mark_non_differentiable(largest)
        return results(out, lse if with_lse else None, largest)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, *others: Tensor | None) -> Gradients:
        dlse = others[0] if others and ctx.with_lse else None
        _, names, _ = saved = ctx.saved
        out, lse, rest, *tensors = ctx.saved_tensors
        wanted = names and set(compress(names, ctx.needs_input_grad[-len(names) :]))
        point = Point(saved, (out, lse, rest), tensors)
        return None, None, None, *differentiate(point, wanted, dout, dlse)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        out, lse, rest, *tensors = ctx.saved_tensors
        found = push_forward(Point(ctx.saved, (out, lse, rest), tensors), tangents[3:])
        return *found[: 1 + ctx.with_lse], *[None] * ("return_max" in ctx.saved[0])


_record = raw_apply(_Attention)
