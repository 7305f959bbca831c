"""vmap's rule for the two passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ioattn._operators import Batched, Results, slice_by_slice
from ioattn._options import Options, Tensors

#: The options that have a batch axis when they have this many.
_RANKS = {"bias": 4, "mask": 4, "alibi_slopes": 2, "kv_lengths": 1}


def within_the_batch(
    operator: Callable[..., Results],
    count: int,
    is_backward: bool,
    info: Any,
    axes: Sequence[Any],
    *arguments: Any,
) -> Batched:
    """Makes one call of all slices where the batch axis can take them. `arguments` are `count`
    tensors that have that axis, two flags, and the options."""
    flags, options = arguments[count : count + 2], Options.of_flat(arguments[count + 2 :])
    tensors, option_axes = options.tensors, Tensors(*axes[-len(Tensors._fields) :])
    numbered = tensors.dropout_seed, tensors.cu_seqlens_q, tensors.blocks, option_axes.sinks
    if any(x is not None for x in numbered) or (is_backward and any(flags)):
        return slice_by_slice(operator, info, axes, *arguments)

    slices = info.batch_size

    def mapped(tensor: Tensor, axis: int | None) -> Tensor:
        return tensor.expand(slices, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

    batch = mapped(arguments[0], axes[0]).shape[1]

    def option(name: str, rank: int) -> Tensor | None:
        tensor: Tensor | None = getattr(tensors, name)
        axis = getattr(option_axes, name)
        if tensor is None:
            return None
        if axis is None and rank > 1 and (tensor.dim() < rank or len(tensor) == 1):
            return tensor
        tensor = mapped(tensor, axis)
        while tensor.dim() <= rank:
            tensor = tensor.unsqueeze(1)
        if rank == 1:  # Lengths do not broadcast.
            return tensor.flatten(0, 1)
        return tensor.expand(slices, batch, *tensor.shape[2:]).flatten(0, 1)

    joined = [
        None if tensor is None else mapped(tensor, axis).flatten(0, 1)
        for tensor, axis in zip(arguments[:count], axes[:count], strict=True)
    ]
    changed = tensors._replace(**{name: option(name, rank) for name, rank in _RANKS.items()})
    results = operator(*joined, *flags, *options._replace(tensors=changed).flat())
    # A result with one axis stands for None.
    return (
        tuple(torch.unflatten(x, 0, (slices, batch)) if x.dim() > 1 else x for x in results),
        tuple(0 if x.dim() > 1 else None for x in results),
    )
