"""ioattn.warmup and ioattn.forbid_compiles."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.types import Device

from ioattn import _core
from ioattn._arguments import flag, integer, wrong_type
from ioattn._model_config import ModelConfig

_T = TypeVar("_T")


class WarmupCounts(NamedTuple):
    """What a warm-up did. Kernels that were neither compiled nor read were loaded already."""

    kernels: int
    compiled: int
    from_disk: int


def warmup(
    config: object = None,
    *,
    device: Device = None,
    dtype: torch.dtype | None = None,
    dim: int | None = None,
    v_dim: int | None = None,
    cache_dtype: torch.dtype | None = None,
    window: bool | None = None,
    mask: bool = False,
    block_mask: bool = False,
    bias: torch.dtype | None = None,
    alibi: bool | None = None,
    softcap: bool | None = None,
    sinks: bool | None = None,
    dropout: bool | None = None,
    allow_tf32: bool = False,
    training: bool = False,
    deterministic: bool | None = None,
    unaligned: bool = False,
) -> WarmupCounts:
    """Compiles and loads every GPU kernel that a model can reach, so that no later call stalls.

    An option that is on here may be on or off in any call, so each about doubles the kernels. All
    else is free: the batch, heads and lengths, packing, paging, rotary embedding, the anchor,
    causal, the LSE and the options' values. It compiles even under `forbid_compiles`.

    Args:
        config: A transformers config, as an object or a dict. It gives dtype, dim, v_dim, window,
            alibi, softcap, sinks and, in training, dropout, where those are left at None.
        device: By default the current GPU, if PyTorch has one. The CPU has nothing to compile.
        dtype: That of q.
        dim: The head dim.
        v_dim: By default, dim.
        cache_dtype: torch.float8_e4m3fn for an 8-bit cache. Caches of dtype are always served.
        window: Whether a window may have a left bound.
        bias: The dtype of the bias, if there is one.
        training: Whether there are backward passes.
        deterministic: By default, torch.are_deterministic_algorithms_enabled().
        unaligned: Whether keys or values, in a cache or under few queries, may have columns that
            are not adjacent or rows that do not start on 16 bytes. Contiguous ones never need it.

    Raises:
        TypeError, ValueError: For a bad or missing argument, which the message names.
    """
    model = ModelConfig(config)
    dtype = _required("dtype", model.dtype if dtype is None else dtype, config)
    dim = _head_dim("dim", _required("dim", model.dim if dim is None else dim, config))
    v_dim = _head_dim("v_dim", (model.v_dim or dim) if v_dim is None else v_dim)
    if deterministic is None:
        deterministic = torch.are_deterministic_algorithms_enabled()
    options = {
        "window": model.window if window is None else window,
        "mask": mask,
        "block_mask": block_mask,
        "alibi": model.alibi if alibi is None else alibi,
        "softcap": model.softcap if softcap is None else softcap,
        "sinks": model.sinks if sinks is None else sinks,
        "dropout": (bool(training) and model.dropout) if dropout is None else dropout,
        "allow_tf32": allow_tf32,
        "training": training,
        "deterministic": deterministic,
        "unaligned": unaligned,
    }
    counts = _core.warmup(
        _gpu_index(device),
        _like("dtype", dtype),
        dim,
        v_dim,
        None if cache_dtype is None else _like("cache_dtype", cache_dtype),
        None if bias is None else _like("bias", bias),
        **{name: flag(name, value) for name, value in options.items()},
    )
    return WarmupCounts(*counts)


def forbid_compiles(forbid: bool = True) -> None:
    """Makes a call raise RuntimeError if its kernel is neither loaded nor in the disk cache.

    It holds for all threads. Until it is called, IOATTN_NO_COMPILE=1 in the environment forbids.
    """
    _core.forbid_compiles(flag("forbid", forbid))


def _required(name: str, value: _T | None, config: object) -> _T:
    if value is None:
        source = "pass it, or a config" if config is None else "the config has none, so pass it"
        raise ValueError(f"{name} is missing; {source}")
    return value


def _head_dim(name: str, value: object) -> int:
    dim = integer(name, value, "an integer")
    if abs(dim) >= 2**31:  # The library judges all that it can be given.
        raise ValueError(f"{name} is {dim}; no head is that wide")
    return dim


def _like(name: str, dtype: object) -> Tensor:
    if not isinstance(dtype, torch.dtype):
        wrong_type(name, dtype, "a torch.dtype")
    return torch.empty(1, dtype=dtype, device="cpu")


def _gpu_index(device: Device) -> int | None:
    """None stands for the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device}; it must be the CPU or a CUDA device")
    if device.type == "cpu":
        return None
    if device.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return device.index or 0
