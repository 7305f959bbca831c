"""The plainest eager calls, with the least work in Python. A tiny one's time is all there."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ioattn import _core
from ioattn._arguments import accumulator_of, allocate
from ioattn._autograd import Gradients, incoming, once, recorded
from ioattn._derivatives import gradients, needs_rest
from ioattn._operators import dispatched
from ioattn._options import Options, Tensors, parse

#: The options, bound and not, and whether the heads come before the length.
_Setting = tuple[_core.Options, Options, bool]


def quick(
    q: Tensor, k: Tensor, v: Tensor, scale: object, causal: object, heads_first: bool
) -> Tensor | None:
    """The output, or None for any call that is not that plain, or has a fault.

    With `heads_first` the tensors, and the anchor, are those of scaled_dot_product_attention.
    """
    if (
        dispatched()
        or not (type(q) is type(k) is type(v) is Tensor)
        or type(causal) is not bool
        or not (scale is None or type(scale) is float)
        or torch._C._is_any_autocast_enabled()
        or recorded(False)
        or (q.is_nested or v.is_nested or q.is_neg() or k.is_neg() or v.is_neg())
    ):
        return None
    try:
        if (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
            deterministic = torch.are_deterministic_algorithms_enabled()
            out: Tensor = _record(q, k, v, _setting(scale, causal, heads_first, deterministic))
            return out
        out = _new_output(q, v, heads_first)
        bound = _setting(scale, causal, heads_first, False)[0]
        _core.forward(q, k, v, out, None, bound, allocate, None, heads_first)
    except (ValueError, NotImplementedError):
        return None
    return out


@lru_cache(maxsize=64)
def _setting(scale: float | None, causal: bool, heads_first: bool, deterministic: bool) -> _Setting:
    keywords: dict[str, Any] = {"anchor": "start"} if heads_first else {}
    options = parse(
        torch.empty(0), scale=scale, causal=causal, deterministic=deterministic, **keywords
    )
    return options.bind(), options, heads_first


def _new_output(q: Tensor, v: Tensor, heads_first: bool) -> Tensor:
    batch, second, third, _ = q.shape
    _, _, _, dim = v.shape
    if not heads_first:
        return q.new_empty((batch, second, third, dim))
    strides = third * second * dim, dim, second * dim, 1
    return q.new_empty_strided((batch, second, third, dim), strides)


class _Quick(Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, setting: _Setting) -> Tensor:
        bound, options, heads_first = ctx.setting = setting
        out = _new_output(q, v, heads_first)
        batch, second, third, _ = out.shape
        shape = (batch, second, third) if heads_first else (batch, third, second)
        lse = q.new_empty(shape, dtype=accumulator_of(q))
        rest = torch.empty_like(lse) if needs_rest(q, options.tensors) else None
        _core.forward(q, k, v, out, lse, bound, allocate, rest, heads_first)
        ctx.save_for_backward(q, k, v, out, lse, rest)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Gradients:
        _, options, heads_first = ctx.setting

        def turned(tensor: Any) -> Any:
            return tensor.transpose(1, 2) if heads_first else tensor

        *rows, lse, rest = ctx.saved_tensors
        given = incoming(rows[3], turned(dout), None)
        saved = *map(turned, rows), lse, rest, *Tensors()
        found = once("attention", gradients, options.scalars, (False, False), *given, *saved)
        return *map(turned, found[:3]), None


# Function.apply only adds what torch.func needs.
_record: Any = super(Function, _Quick).apply
