"""Python's arguments as the binding takes them.

Only what is peculiar to Python and PyTorch is checked here. The rules for shapes, dtypes, devices
and values are the C++ library's.
"""

import math
from numbers import Integral, Real
from typing import NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ioattn._torch import (
    Awaited,
    dispatched,
    is_any_autocast_enabled,
    is_collective_result,
    is_dtensor,
    is_zero_tensor,
    unwrap_if_dead,
)


def wrong_type(name: str, value: object, allowed: str) -> NoReturn:
    raise TypeError(f"{name} is of type {type(value).__name__}; it must be {allowed}")


def plain_tensor(name: str, tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its memory does not hold its values, which DLPack cannot tell.

    It waits for a collective's result. A DTensor passes, and `Shards` takes it apart later.
    """
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            wrong_type(name, tensor, "a torch.Tensor")
        if not dispatched() and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            if is_collective_result(tensor):
                tensor = Awaited.apply(tensor)  # type: ignore[no-untyped-call]
            elif not is_dtensor(tensor):
                wrong_type(name, tensor, "a tensor that holds its own data (no __torch_dispatch__)")
    if tensor.is_nested or tensor.layout is not torch.strided:
        kind = "is a nested tensor" if tensor.is_nested else f"has layout {tensor.layout}"
        raise ValueError(f"{name} {kind}; it must be a dense tensor")
    if is_dynamo_compiling():
        return tensor
    # A tensor that was made under torch.func, as a cached mask may be, keeps a wrapper afterwards.
    return tensor.clone() if tensor.is_neg() or is_zero_tensor(tensor) else unwrap_if_dead(tensor)


def in_place(name: str, tensor: Tensor) -> Tensor:
    """`plain_tensor`, for one that may be written."""
    plain = plain_tensor(name, tensor)
    if plain is not tensor and (tensor.is_neg() or is_zero_tensor(tensor)):
        raise ValueError(
            f"{name} is a lazily negated or zero tensor; it is never copied, so its memory must"
            " hold its values"
        )
    return plain


def local_tensor(name: str, tensor: Tensor) -> Tensor:
    """`plain_tensor`, where a DTensor has no meaning."""
    if is_dtensor(tensor):
        wrong_type(name, tensor, "a plain tensor, such as its to_local() or its full_tensor()")
    return plain_tensor(name, tensor)


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """What autocast would make of `like`, if it applies."""
    if not is_any_autocast_enabled():
        return None
    kind = like.device.type
    applies = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    eligible = like.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return torch.get_autocast_dtype(kind) if applies and eligible else None


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As PyTorch's own attention does."""
    if not is_any_autocast_enabled():
        return tensors
    return tuple([tensor.to(autocast_dtype(tensor) or tensor.dtype) for tensor in tensors])


def plain_inputs(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    inputs = plain_tensor("q", q), plain_tensor("k", k), plain_tensor("v", v)
    return autocast(*inputs) if is_any_autocast_enabled() else inputs


def numbers(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    """A tensor that must be float32 or of q's dtype, which autocast may have changed."""
    tensor = plain_tensor(name, tensor)
    suits = tensor.dtype in (q.dtype, torch.float32) or autocast_dtype(tensor) is None
    return tensor if suits else tensor.float()


def flag(name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, torch.SymBool):
        wrong_type(name, value, "a bool")
    return bool(value)


def number(name: str, value: object, allowed: str = "a number") -> float:
    if isinstance(value, float):
        return value
    if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
        wrong_type(name, value, allowed)
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf  # The library says what is allowed.


def integer(name: str, value: object, allowed: str = "a 64-bit integer") -> int:
    if isinstance(value, torch.SymInt) or (is_compiling() and type(value) is int):
        return value  # type: ignore[return-value]  # A check would tie the trace to its range.
    if isinstance(value, bool) or not isinstance(value, Integral):
        wrong_type(name, value, allowed)
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} is {value}; it must be {allowed}")
    return int(value)


def integer_pair(name: str, value: object) -> tuple[int, int]:
    """One integer stands for both."""
    allowed = "a 64-bit integer or a pair of them"
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} is {value}; it must be {allowed}")
    return integer(name, pair[0], allowed), integer(name, pair[1], allowed)


def shape_of(tensor: Tensor, rank: int) -> tuple[int, ...]:
    """Sizes a result. A tensor of the wrong rank gives zeros, and the library then names it."""
    shape = tensor.shape
    return shape if len(shape) == rank else (0,) * rank


def accumulator_of(like: Tensor) -> torch.dtype:
    """The dtype of the LSE."""
    return torch.float64 if like.dtype is torch.float64 else torch.float32


def allocate(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, dtype=torch.uint8)


def allocate_unless_small(like: Tensor, count: int) -> Tensor | None:
    """None lets the binding use the heap. A tensor would take a tenth of a tiny call's time."""
    return None if count <= 2**20 and like.is_cpu else like.new_empty(count, dtype=torch.uint8)
