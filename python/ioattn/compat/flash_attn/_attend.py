"""The body of the six differentiable functions."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import Function

from ioattn._ops import eager
from ioattn._ops.arguments import autocast, plain_inputs, plain_tensor
from ioattn._ops.gradients import unpacked
from ioattn._ops.options import Keywords, parse
from ioattn.compat.flash_attn._conventions import seeded, with_empty_rows_at
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn._sequences import Sequences, attend_as_cache, offsets_of, s_dmask_of


@reworded()
def attend(
    inputs: Sequence[Tensor],
    sequences: Sequences | None,
    options: Keywords,
    return_attn_probs: bool,
    out: Tensor | None = None,
) -> Any:
    """`inputs` is (qkv,), (q, kv) or (q, k, v)."""
    inputs = plain_inputs(*inputs) if len(inputs) == 3 else packed_inputs(inputs, sequences)
    if not return_attn_probs:
        return _attend(inputs, sequences, options, False, out)
    with_s_dmask = "dropout_p" in options
    if with_s_dmask:
        options = seeded(inputs[0], options)
    out, lse = _attend(inputs, sequences, options, True, out)
    q, k, _ = unpacked(inputs)
    s_dmask = s_dmask_of(q, k, sequences, options) if with_s_dmask else q.new_empty(0)
    return out, with_empty_rows_at(math.inf, lse), s_dmask


def packed_inputs(inputs: Sequence[Tensor], sequences: Sequences | None) -> Sequence[Tensor]:
    names = ("qkv",) if len(inputs) == 1 else ("q", "kv")
    plain = [plain_tensor(name, tensor) for name, tensor in zip(names, inputs, strict=True)]
    parts, last = len(names[-1]), plain[-1]
    tokens, rank = ("batch, length", 5) if sequences is None else ("tokens", 4)
    if last.dim() != rank or last.shape[-3] != parts:
        raise ValueError(
            f"{names[-1]} has shape {tuple(last.shape)}; it must be ({tokens}, {parts}, heads, dim)"
        )
    return autocast(*plain)


def _attend(
    inputs: Sequence[Tensor],
    sequences: Sequences | None,
    options: Keywords,
    with_lse: bool,
    out: Tensor | None,
) -> Any:
    """The output or, `with_lse`, the output and the LSE."""
    if sequences is None or not sequences.need_cache():
        return eager.attend(
            inputs, parse(inputs[0], options, *offsets_of(sequences)), with_lse, out
        )
    q, k, v = unpacked(inputs)
    out, lse = attend_as_cache(q, k, v, sequences, options, out)
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        out = _NoBackward.apply(out, q, k, v)  # type: ignore[no-untyped-call]
    return (out, lse) if with_lse else out


class _NoBackward(Function):
    """Paged attention runs in grad mode, but must not leave its inputs without a gradient."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> NoReturn:
        raise NotImplementedError("flash_attn_varlen_func has no backward pass with a block_table")
