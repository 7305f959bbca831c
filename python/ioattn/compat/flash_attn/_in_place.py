"""Writes to a caller's tensors, which flash_attn allows more freely than ioattn does."""

import torch
from torch import Tensor

from ioattn._ops.autograd import recorded
from ioattn._ops.overlap import overlap
from ioattn._torch import dispatched, is_any_autocast_enabled


def if_direct(out: Tensor | None, q: Tensor, v: Tensor, *others: Tensor | None) -> Tensor | None:
    """`out`, if ioattn can write attention's output straight into it.

    Otherwise the caller checks it and copies, which also serves an `out` that is one of the inputs.
    """
    if out is None or dispatched() or is_any_autocast_enabled():
        return None
    inputs = [q, v, *(tensor for tensor in others if tensor is not None)]
    if any(type(tensor) is not Tensor or tensor.is_nested for tensor in (out, *inputs)):
        return None
    learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *inputs))
    suits = (out.shape, out.dtype, out.device) == (q.shape[:-1] + v.shape[-1:], q.dtype, q.device)
    if recorded(learns) or not suits or any(overlap(out, tensor) for tensor in inputs):
        return None
    return out


def overwrite(target: Tensor, result: Tensor) -> Tensor:
    """Writes `result` to `target` unseen by autograd, and returns the one to differentiate."""
    if not (target.requires_grad or result.requires_grad):
        return target.copy_(result)
    # Autograd would refuse a write to a leaf or to one of unbind's views, which callers do pass.
    target.data.copy_(result.detach())
    return result if result.requires_grad else target
