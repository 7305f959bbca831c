"""vmap's rule for attention's passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ioattn._ops.operators import Batched, Results, slice_by_slice
from ioattn._ops.schema import OPTION_COUNT, OPTION_NAMES, flatten, unflatten
from ioattn._torch import is_batched_tensor

#: The options that have a batch axis when they have this many.
_RANKS = {"bias": 4, "mask": 4, "alibi_slopes": 2, "kv_lengths": 1}


def within_the_batch(
    operator: Callable[..., Results],
    count: int,
    flag_count: int,
    is_backward: bool,
    info: Any,
    axes: Sequence[Any],
    *arguments: Any,
) -> Batched:
    """Makes one call of all slices where the batch axis can take them, and no broadcast operand
    grows large by it. `arguments` are `count` tensors that have that axis, `flag_count` flags, and
    the options."""
    flags, flat = arguments[count : count + flag_count], arguments[count + flag_count :]
    options: Any = unflatten(flat)
    option_axes = dict(zip(OPTION_NAMES, axes[count + flag_count :], strict=False))
    numbered = any(
        name in options
        for name in ("dropout_seed", "cu_seqlens_q", "blocks", "score_mod", "mask_mod")
    )
    if numbered or option_axes["sinks"] is not None or (is_backward and any(flags)):
        return slice_by_slice(operator, info, axes, *arguments)

    slices = info.batch_size

    def mapped(tensor: Tensor, axis: int | None) -> Tensor:
        return tensor.expand(slices, *tensor.shape) if axis is None else tensor.movedim(axis, 0)

    operands: list[Any] = [
        None if tensor is None else mapped(tensor, axis)
        for tensor, axis in zip(arguments[:count], axes[:count], strict=True)
    ]
    q, k, v = operands[:3]
    batch = q.shape[1]
    varying = {}
    for name, rank in _RANKS.items():
        tensor, axis = options.get(name), option_axes[name]
        if tensor is None or (
            axis is None and rank > 1 and (tensor.dim() < rank or len(tensor) == 1)
        ):
            continue
        tensor = mapped(tensor, axis)
        while tensor.dim() <= rank:
            tensor = tensor.unsqueeze(1)
        # Lengths do not broadcast.
        varying[name] = tensor if rank == 1 else tensor.expand(slices, batch, *tensor.shape[2:])

    # A pass takes this much memory anyway: for q and the output, or for the gradients.
    allowed = q.numel() + k.numel() + v.numel() if is_backward else 2 * q.numel()
    grows = any(_growth(tensor) > allowed for tensor in (k, v, *varying.values()))
    # The kernel sums a bias's gradient over the batch before it rounds, and autograd would after.
    bias = varying.get("bias")
    if grows or (bias is not None and _may_learn(bias) and _growth(bias) > 0):
        return slice_by_slice(operator, info, axes, *arguments)

    joined = [None if tensor is None else tensor.flatten(0, 1) for tensor in operands]
    options.update({name: tensor.flatten(0, 1) for name, tensor in varying.items()})
    results = operator(*joined, *flags, *flatten(options, len(flat) > OPTION_COUNT))
    # A result with one axis stands for None.
    return (
        tuple(torch.unflatten(x, 0, (slices, batch)) if x.dim() > 1 else x for x in results),
        tuple(0 if x.dim() > 1 else None for x in results),
    )


def _growth(tensor: Tensor) -> int:
    """By how many elements `tensor`, or its gradient, exceeds the memory that it spans, once its
    first two axes are joined."""
    if tensor.numel() == 0:
        return 0
    slices, batch = tensor.shape[:2]
    stays_a_view = slices == 1 or batch == 1 or tensor.stride(0) == batch * tensor.stride(1)
    if stays_a_view and not _may_learn(tensor):
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() - 1 - sum((extent - 1) * stride for extent, stride in steps)


def _may_learn(tensor: Tensor) -> bool:
    """A tensor of an outer vmap does not say whether it requires a gradient."""
    unknown = is_batched_tensor(tensor) and tensor.is_floating_point()
    return (tensor.requires_grad or unknown) and torch.is_grad_enabled()
