"""Rotary positions, along a sequence or across an image."""

from collections.abc import Callable

import torch
from torch import Tensor

from ioattn.bench.measure import Attention
from ioattn.compat.flash_attn.layers.rotary import apply_rotary_emb

#: The slowest pair of channels turns by about a radian over this many tokens, or pixels.
SEQUENCE_BASE, IMAGE_BASE = 10000, 100

Rotary = Callable[[Attention], Attention]


def along_sequence(length: int, dim: int, device: torch.device) -> Rotary:
    return _rotary(torch.arange(length, device=device)[:, None], dim, SEQUENCE_BASE)


def across_image(pixels: Tensor, side: int, dim: int) -> Rotary:
    """`pixels` numbers each token's pixel by rows. Rows and columns turn half the channels each."""
    return _rotary(torch.stack([pixels // side, pixels % side], 1), dim, IMAGE_BASE)


def _rotary(coordinates: Tensor, dim: int, base: int) -> Rotary:
    pairs = dim // 2 // coordinates.shape[1]
    frequencies = base ** (torch.arange(pairs, device=coordinates.device) / -pairs)
    angles = (coordinates[:, :, None] * frequencies).flatten(1)
    cos, sin = angles.cos(), angles.sin()

    def around(attend: Attention) -> Attention:
        def turned(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend(apply_rotary_emb(q, cos, sin), apply_rotary_emb(k, cos, sin), v)

        return turned

    return around
