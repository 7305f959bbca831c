"""A caller's own tensor for the output.

An eager call writes straight into it. The operators return their results, so a call that goes
through the dispatcher copies the output there.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ioattn._ops.arguments import in_place
from ioattn._ops.operators import FORWARD_MODE, refuse
from ioattn._ops.overlap import overlap
from ioattn._ops.shards import spoken
from ioattn._torch import in_forward_mode, jit_tracing


def destination(function: str, out: Tensor, learns: bool = False) -> Tensor:
    """Checks `out`. `learns` says whether an input requires a gradient."""
    out = in_place("out", out)
    if learns or (torch.is_grad_enabled() and out.requires_grad):
        raise ValueError(
            f"out is given, but {'an input' if learns else 'it'} requires a gradient, and autograd"
            " cannot follow the write; leave out unset, or call under torch.no_grad()"
        )
    if in_forward_mode():
        refuse(function, f"out in {FORWARD_MODE}")
    if jit_tracing():
        refuse(function, "out under torch.jit.trace")
    return out


def refuse_overlap(out: Tensor, inputs: Mapping[str, object]) -> None:
    for name, tensor in inputs.items():
        if isinstance(tensor, Tensor) and overlap(out, tensor):
            raise ValueError(f"out shares its memory with {spoken(name)}; an output needs its own")


def copied_to(out: Tensor | None, result: Tensor) -> Tensor:
    """Unlike copy_ alone, it neither broadcasts nor converts."""
    if out is None:
        return result
    if out.device != result.device:
        raise ValueError(f"out is on device {out.device}; it must be on {result.device}")
    if out.dtype != result.dtype:
        raise ValueError(f"out has dtype {out.dtype}; it must be {result.dtype}")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}; it must be {tuple(result.shape)}")
    return out.copy_(result)
