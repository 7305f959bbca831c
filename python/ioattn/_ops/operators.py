"""PyTorch's dispatcher, through which calls go while they are traced or transformed."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ioattn._ops.seeds import save_seeds_of
from ioattn._torch import carries_tangents

Results = tuple[Tensor, ...]
Batched = tuple[Results, tuple[int | None, ...]]

FORWARD_MODE = "forward-mode differentiation"


def refuse(name: str, feature: str) -> NoReturn:
    raise NotImplementedError(f"ioattn.{name} does not support {feature}")


def define(
    name: str,
    arguments: str,
    results: int | str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: Sequence[str] = (),
) -> Any:
    """torch.ops.ioattn.`name`, which returns so many tensors or the type that `results` spells.
    `fake` makes results of the same shapes and strides."""
    returned = results if isinstance(results, str) else f"({', '.join(['Tensor'] * results)})"
    schema = f"{arguments} -> {returned}"

    def without_tangents(kernel: Callable[..., Any]) -> Callable[..., Any]:
        """PyTorch would drop them silently, and a kernel cannot see whether there are any."""

        def guarded(*arguments: Any) -> Any:
            if carries_tangents():
                refuse(name, f"{FORWARD_MODE} of its operator, as in a compiled or exported graph")
            return kernel(*arguments)

        return guarded

    operator = torch.library.custom_op(
        f"ioattn::{name}", without_tangents(run), mutates_args=mutates, schema=schema
    )
    operator.register_fake(without_tangents(fake))
    if "dropout_seed" in schema:
        save_seeds_of(operator)
    return operator


def or_empty(like: Tensor, results: Sequence[Tensor | None]) -> Results:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if result is None else result for result in results)


def expect_alike(rank: int, q: Tensor, key_rank: int, **keys: Tensor) -> None:
    """What a trace needs in order to go on. The library checks the rest when the call runs."""
    for name, tensor in {"q": q, **keys}.items():
        axes = rank if name == "q" else key_rank
        if tensor.device != q.device:
            raise ValueError(f"q is on device {q.device}; it must be on {name}'s, {tensor.device}")
        if tensor.dim() != axes:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have {axes} axes")


def slice_by_slice(
    operator: Callable[..., Sequence[Tensor]], info: Any, axes: Sequence[Any], *arguments: Any
) -> Batched:
    """A rule for vmap that suits any operator."""

    def split(argument: Any, axis: Any) -> Sequence[Any]:
        if isinstance(axis, list | tuple):
            parts = [split(*pair) for pair in zip(argument, axis, strict=True)]
            return [[part[n] for part in parts] for n in range(info.batch_size)]
        each: Sequence[Any] = (
            [argument] * info.batch_size if axis is None else argument.unbind(axis)
        )
        return each

    if info.batch_size == 0:
        raise ValueError("vmap's axis is empty; this call runs slice by slice, and needs one")
    slices = [operator(*each) for each in split(arguments, axes)]
    kind: Any = type(slices[0])  # A list or a tuple.
    return kind(map(torch.stack, zip(*slices, strict=True))), kind([0] * len(slices[0]))
