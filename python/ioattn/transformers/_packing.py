"""The offsets of packed sequences, from the tokens at which they start."""

import torch
from torch import Tensor

from ioattn._ops.options import MaskMod
from ioattn._torch import assume, is_recording, unbacked_size


def restarts(position_ids: Tensor, padding: Tensor | None) -> Tensor:
    """The rule of transformers' flash attention, for one row: bool (1, length).

    Each return to the lowest position starts a sequence, unless the row has padding.
    """
    starts = position_ids == position_ids.min()
    if padding is not None:
        starts = starts & padding.all()
    return starts | (torch.arange(starts.shape[1], device=starts.device) == 0)


def can_count(tensor: Tensor) -> bool:
    """A CUDA graph cannot synchronise, a jit trace would fix the count, and meta has no values."""
    return torch.compiler.is_compiling() or not (
        is_recording() or type(tensor) is not Tensor or tensor.is_meta
    )


def same_sequence(starts: Tensor) -> Tensor:
    """Bool (batch, 1, length, length), for when the sequences cannot be counted."""
    sequences = starts.cumsum(1)
    return sequences[:, None, :, None] == sequences[:, None, None, :]


def same_sequence_function(starts: Tensor) -> MaskMod:
    """The same rule for one row, as a mask_mod."""
    sequences = starts[0].cumsum(0)
    return lambda b, h, i, j: sequences[i] == sequences[j]


def offsets_of(starts: Tensor) -> Tensor:
    """From bool (batch, length) to offsets into the flattened batch. It synchronises."""
    offsets: Tensor = (_operator if torch.compiler.is_dynamo_compiling() else _offsets)(starts)
    return offsets


def _offsets(starts: Tensor) -> Tensor:
    return torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero().flatten()


_operator = torch.library.custom_op(
    "ioattn::sequence_offsets", _offsets, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operator.register_fake
def _(starts: Tensor) -> Tensor:
    count = unbacked_size()
    assume(count >= 2)
    return starts.new_empty(count, dtype=torch.int64)
