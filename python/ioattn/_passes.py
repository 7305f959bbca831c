"""The two passes on tensors from PyTorch's allocator, and their place in autograd."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from ioattn import _core
from ioattn._arguments import accumulator_of, allocate, shape_of
from ioattn._autograd import Gradients, incoming, once, recorded
from ioattn._options import Options, Scalars, Tensors

_CONSTANTS = (None,) * (len(Tensors._fields) - 2)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, with_lse: bool, with_rest: bool = False
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    rank = options.rank()
    *batch, queries, heads, _ = shape_of(q, rank)
    out = q.new_empty((*batch, queries, heads, shape_of(v, rank)[-1]))
    lse = rest = None
    if with_lse:
        lse = q.new_empty((*batch, heads, queries), dtype=accumulator_of(q))
        rest = torch.empty_like(lse) if with_rest else None
    _core.forward(q, k, v, out, lse, options.bind(), allocate, rest)
    return out, lse, rest


def _backward(
    scalars: Scalars, wanted: tuple[bool, bool], dout: Tensor, dlse: Tensor | None, *saved: Tensor
) -> Gradients:
    """dq, dk, dv and, where `wanted`, dbias and dsinks."""
    q, k, v, out, lse, rest, *tensors = saved
    # Bound anew, since checkpointing and offloading bring saved tensors back at other addresses.
    options = Options(scalars, Tensors(*tensors)).bind()
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    dbias = torch.empty_like(tensors[0]) if wanted[0] else None
    dsinks = torch.empty_like(tensors[1]) if wanted[1] else None
    _core.backward(
        q, k, v, out, lse, dout, dlse, dq, dk, dv, options, allocate, rest, dbias, dsinks
    )
    return dq, dk, dv, dbias, dsinks


def _needs_rest(q: Tensor, tensors: Tensors) -> bool:
    """A bias can make a whole row so large that its LSE rounds the log of the sum away. Gradients
    wider than 16 bits miss even the last bits: in float32, and under ALiBi far from the keys."""
    far = tensors.alibi_slopes is not None and q.element_size() > 2
    return far or tensors.bias is not None or q.dtype == torch.float32


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, scalars: Scalars, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        options = Options(scalars, Tensors(*tensors))
        out, lse, rest = _forward(q, k, v, options, True, _needs_rest(q, options.tensors))
        ctx.save_for_backward(q, k, v, out, lse, rest, *tensors)
        ctx.set_materialize_grads(False)
        ctx.scalars = scalars
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[4:6]
        arguments = ctx.scalars, wanted, *incoming(saved[3], dout, dlse), *saved
        return None, *once("attention", _backward, *arguments), *_CONSTANTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise NotImplementedError("ioattn.attention does not support forward-mode differentiation")


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    scalars, tensors = options
    bias, sinks, slopes = tensors[:3]
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient, but gets none; pass alibi_slopes.detach(), or to"
            " learn the slopes, build a bias from them"
        )
    out: Tensor
    if recorded(
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (bias is not None and bias.requires_grad)
        or (sinks is not None and sinks.requires_grad)
    ):
        out, lse = _Attention.apply(scalars, q, k, v, *tensors)  # type: ignore[no-untyped-call]
    else:
        out, lse, _ = _forward(q, k, v, options, return_lse)
    return (out, lse) if return_lse and lse is not None else out
