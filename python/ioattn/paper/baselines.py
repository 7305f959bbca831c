"""These baselines of the paper take (batch, length, heads, dim)."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ioattn.bench import peers

CHUNK = 1024
LINFORMER_RANK = 256


def standard(
    q: Tensor, k: Tensor, v: Tensor, *, bias: Tensor | None = None, dropout_p: float = 0.0
) -> Tensor:
    """Under autocast its softmax would run in float32, and be slower than it need be."""
    with torch.autocast(q.device.type, enabled=False):
        bias = None if bias is None else bias.to(q.dtype)
        return peers.unfused(q, k, v, bias=bias, dropout_p=dropout_p)


def chunked(
    q: Tensor, k: Tensor, v: Tensor, *, bias: Tensor | None = None, dropout_p: float = 0.0
) -> Tensor:
    """Runs exact attention on a chunk of queries at a time, which backward computes again."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return peers.unfused(q, k.to(q.dtype), v.to(q.dtype), bias=bias, dropout_p=dropout_p)

    # With k and v in float32, the chunks' gradients are summed in float32.
    run = partial(checkpoint, attend, k=k.float(), v=v.float(), use_reentrant=False)
    return torch.cat([run(chunk) for chunk in torch.split(q, CHUNK, dim=1)], dim=1)


def linformer_projections(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Draws a random projection for k, and another for v."""
    generator = torch.Generator(device).manual_seed(0)
    shape = 2, min(length, LINFORMER_RANK), length
    return torch.randn(shape, dtype=dtype, device=device, generator=generator) / math.sqrt(length)


def linformer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    projections: Tensor,
    visible: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Approximates attention by attending to a few mixtures of the keys, and as many of the values.
    `visible` is (batch, 1, 1, keys)."""

    def mix(tensor: Tensor, projection: Tensor) -> Tensor:
        if visible is not None:
            tensor = tensor * visible.movedim(3, 1)
        mixed = torch.bmm(projection.expand(len(tensor), -1, -1), tensor.flatten(2))
        return torch.unflatten(mixed, 2, tensor.shape[2:])

    return peers.unfused(q, mix(k, projections[0]), mix(v, projections[1]), dropout_p=dropout_p)
