"""Why a call stays with PyTorch. Each reason is a sentence that the user reads in the counts."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ioattn._native._core import MAX_HEAD_DIM
from ioattn._ops.shards import Shards
from ioattn._torch import (
    constant_result,
    exporting,
    is_collective_result,
    is_dtensor,
    is_stand_in,
    jit_tracing,
)
from ioattn.compat._patch.counts import SERVED

WEIGHTS = "need_weights is True"

_GPU_DTYPES = torch.bfloat16, torch.float16, torch.float32
_CPU_DTYPES = *_GPU_DTYPES, torch.float64


def reason_in_types(tensors: Sequence[object]) -> str:
    """A subclass may give PyTorch's function a meaning of its own."""
    sharded = False
    for tensor in tensors:
        if type(tensor) is Tensor or tensor is None or type(tensor) is torch.nn.Parameter:
            continue
        if is_dtensor(tensor):
            sharded = True
        elif not (isinstance(tensor, Tensor) and _is_known(tensor)):
            return f"an argument is of type {type(tensor).__name__}"
    if sharded and not _suit_shards(*tensors):
        return "the DTensors are not sharded alike, by batch or head"
    return SERVED


def _is_known(tensor: Tensor) -> bool:
    return tensor.is_nested or is_stand_in(tensor) or is_collective_result(tensor)


def _suit_shards(query: Any, key: Any, value: Any, mask: Any) -> bool:
    """PyTorch redistributes what ioattn would refuse, and has its own context parallelism."""
    if not is_dtensor(query) or value.dim() != 4:
        return False
    try:
        shards = Shards(query, "bh..")
        shards.require_groups("key", key, "bg..")
        shards.cuts("key", key, "bg..")
        shards.cuts("value", value, "bg..")
        if mask is not None:
            shards.cuts("attn_mask", mask, "bh..", broadcasts=True)
    except ValueError:
        return False
    return True


def reason_in_call(query: Tensor, dim: int) -> str:
    if query.is_cpu:
        dtypes: tuple[torch.dtype, ...] = _CPU_DTYPES
    elif not query.is_cuda:
        return f"the device is {query.device.type}"
    elif _serves_gpu(query.device):
        dtypes = _GPU_DTYPES
    else:
        return "the GPU is not NVIDIA's, or is older than Turing"
    if query.dtype not in dtypes:
        return f"the dtype is {query.dtype} on {query.device.type}"
    if dim > MAX_HEAD_DIM:
        return f"the head dim is above {MAX_HEAD_DIM}"
    if jit_tracing() or exporting():
        return "the program is being exported"
    if _only_math_is_allowed():
        return "sdpa_kernel allows only the math back end"
    return SERVED


@constant_result
def _serves_gpu(device: torch.device) -> bool:
    return torch.version.hip is None and _capability(device) >= (7, 5)


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@constant_result
def _only_math_is_allowed() -> bool:
    """Such a program may take derivatives beyond the second."""
    flags: Any = torch.backends.cuda
    return not (
        flags.flash_sdp_enabled() or flags.mem_efficient_sdp_enabled() or flags.cudnn_sdp_enabled()
    )
