"""Keeps a KV cache out of the GPU's L2 cache, as the other layers of a model would."""

import math
from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from ioattn.bench.measure import Attention
from ioattn.bench.workload import Implementation, Workload

L2_MULTIPLE = 6
MOST_COPIES = 512
ROTATION = (
    f"Each implementation rotates among copies of its cache, which come to at least "
    f"{L2_MULTIPLE} times the L2 cache (or {MOST_COPIES} copies), so that it reads device memory. "
    "Calls follow one another directly; from Hopper on, ioattn's may start under the one before."
)


def rotating(
    workload: Workload, attend: Attention, cache: Callable[[], tuple[Tensor, ...]]
) -> Implementation:
    """The workload's one input is q, and each call reads the next copy of the cache's tensors. No
    two implementations share a copy."""

    def prepare() -> dict[str, Any]:
        tensors = cache()
        k = tensors[0]
        l2 = torch.cuda.get_device_properties(k.device).L2_cache_size if k.is_cuda else 1
        count = min(math.ceil(L2_MULTIPLE * l2 / workload.read_bytes), MOST_COPIES)
        return {"copies": cycle([[x.clone() for x in tensors] for _ in range(count)])}

    return Implementation(workload, lambda q, copies: attend(q, *next(copies)), prepare)
