"""Wraps other implementations of attention, on (batch, length, heads, dim) tensors."""

import importlib
import math
import os
from collections.abc import Sequence
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ioattn._torch import aten_efficient_attention_forward, aten_flash_attention_forward
from ioattn.bench.measure import Attention

FA3_MODULE = "flash_attn_interface"
FA3_MOST_PACKED = 990


def unfused(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    first_row: int = 0,
    softcap: float | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    kept: Tensor | None = None,
) -> Tensor:
    """Runs standard attention, which stores every score. `first_row` is the position of the first
    query, and `kept` a dropout mask to use in place of a random one. k and v have q's heads, or
    one."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    if q.is_cpu:
        _require_host_memory(4 * math.prod(q.shape[:3]) * k.shape[2] * q.element_size())
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores += bias
    if causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        scores.masked_fill_(later.triu_(first_row + 1), -math.inf)
    weights = scores.softmax(-1)
    del scores
    if kept is not None:
        weights = weights / (1 - dropout_p) * kept
    elif dropout_p:
        weights = torch.nn.functional.dropout(weights, dropout_p)
    return torch.matmul(weights, v).transpose(1, 2)


def as_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a boolean mask in the form that SDPA gives it for cuDNN, which mishandles -inf."""
    return torch.full_like(visible, -65504, dtype=dtype).masked_fill_(visible, 0)


def offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Runs PyTorch's fused attention, held to one back end."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def packed_fa2(queries: Sequence[int], keys: Sequence[int], device: torch.device) -> Attention:
    """Runs FlashAttention-2 on the tokens of a whole batch, cut into sequences of these lengths. It
    calls the operator behind torch.nn.attention.varlen, which itself hides the dropout."""
    cuts = offsets(queries, device), offsets(keys, device), max(queries), max(keys)

    def attend(*inputs: Tensor, causal: bool = False, dropout_p: float = 0.0) -> Tensor:
        packed = (tensor.flatten(0, 1) for tensor in inputs)
        operator = aten_flash_attention_forward()
        out: Tensor = operator(*packed, *cuts, dropout_p, causal, False)[0]
        return out.view_as(inputs[0])

    return attend


def packed_efficient(lengths: Sequence[int], device: torch.device) -> Attention:
    """Runs SDPA's memory-efficient kernel on packed tokens, as nested tensors do."""
    cuts, longest = offsets(lengths, device), max(lengths)

    def attend(*inputs: Tensor, causal: bool) -> Tensor:
        operator, keeps_lse = aten_efficient_attention_forward(), inputs[0].requires_grad
        out: Tensor = operator(
            *inputs, None, cuts, cuts, longest, longest, 0.0, int(causal), keeps_lse
        )[0]
        return out

    return attend


def padded_fa2(counts: Sequence[int], length: int, device: torch.device) -> Attention:
    """FA2 has no padding, so each sequence's becomes a packed sequence that has no queries."""
    queries = [part for _ in counts for part in (length, 0)]
    keys = [part for count in counts for part in (count, length - count)]
    return packed_fa2(queries, keys, device)


def load_fa3() -> ModuleType:
    """Refuses the shim's module of the same name, which would time ioattn against itself."""
    module = importlib.import_module(FA3_MODULE)
    if module.flash_attn_func.__module__.startswith("ioattn."):
        raise ImportError(f"{FA3_MODULE} is ioattn's shim, not FlashAttention-3")
    return module


def _output_of_fa3(result: Any) -> Tensor:
    """Its early releases always return the LSE too."""
    out: Tensor = result[0] if isinstance(result, tuple) else result
    return out


def fa3(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return _output_of_fa3(load_fa3().flash_attn_func(q, k, v, **options))


def packed_fa3(*inputs: Tensor, longest: int, causal: bool) -> Tensor:
    """Takes q, k, v and their two tensors of offsets."""
    if len(inputs[-1]) > FA3_MOST_PACKED:
        raise ValueError(f"it gets at most {FA3_MOST_PACKED} sequences, as thousands make it fault")
    attend = load_fa3().flash_attn_varlen_func
    return _output_of_fa3(attend(*inputs, longest, longest, causal=causal))


def _require_host_memory(size: int) -> None:
    """Out of host memory, a process is killed where a GPU would raise an error."""
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        raise MemoryError(f"the scores need {size / 2**30:.0f} GiB, over half of this machine's")
