"""Rotary positions, along a sequence or across an image."""

from typing import NamedTuple

import torch
from torch import Tensor

from ioattn.compat.flash_attn.layers.rotary import apply_rotary_emb

#: The slowest pair of channels turns by about a radian over this many tokens, or pixels.
SEQUENCE_BASE, IMAGE_BASE = 10000, 100


class Rotary(NamedTuple):
    cos: Tensor
    sin: Tensor

    def turn(self, x: Tensor) -> Tensor:
        return apply_rotary_emb(x, self.cos, self.sin)


def along_sequence(
    length: int, dim: int, device: torch.device, base: int = SEQUENCE_BASE
) -> Rotary:
    return _rotary(torch.arange(length, device=device)[:, None], dim, base)


def across_image(pixels: Tensor, side: int, dim: int) -> Rotary:
    """`pixels` numbers each token's pixel by rows. Rows and columns turn half the channels each."""
    return _rotary(torch.stack([pixels // side, pixels % side], 1), dim, IMAGE_BASE)


def _rotary(coordinates: Tensor, dim: int, base: int) -> Rotary:
    pairs = dim // 2 // coordinates.shape[1]
    frequencies = base ** (torch.arange(pairs, device=coordinates.device) / -pairs)
    angles = (coordinates[:, :, None] * frequencies).flatten(1)
    return Rotary(angles.cos(), angles.sin())
