"""This transformer has a token for each pixel, which attends to the patches around its own."""

from functools import cache, partial

import torch
from torch import Tensor, nn

import ioattn
from ioattn.bench.measure import Attention
from ioattn.paper import positions
from ioattn.paper.model import Layer, Layers

PATCH = 8  # The tokens come in square patches of this side, each a block of the mask.
STEM = 7  # A token is embedded from the square of this side around its pixel.
MARKS = 3  # A path has no disc, one or two.
WITNESSES = 16  # The answer is the mean of the pixels that are surest of a connection.


class PixelTransformer(nn.Module):
    def __init__(self, size: Layers, reach: int) -> None:
        """Each layer sees `reach` patches in every direction."""
        super().__init__()
        self.dim, self.reach = size.dim, reach
        self.stem = nn.Conv2d(1, size.width, STEM, padding=STEM // 2)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.depth))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, 1 + MARKS))

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Gives each image's logit, and each token's logits of the number of discs on its path."""
        side, device = pixels.shape[1], pixels.device
        x = in_patches(self.stem(pixels[:, None] / 255).movedim(1, 3)).float()
        for layer in self.layers:
            x = layer(x, _attention(side, self.reach, device), _rotary(side, self.dim, device))
        logits = self.head(x).float()
        return logits[:, :, 0].topk(WITNESSES).values.mean(1), logits[:, :, 1:]


def in_patches(images: Tensor) -> Tensor:
    """Turns (batch, side, side, ...) into (batch, tokens, ...)."""
    patches = torch.unflatten(torch.unflatten(images, 2, (-1, PATCH)), 1, (-1, PATCH))
    return patches.transpose(2, 3).flatten(1, 4)


def neighbourhood(side: int, reach: int, device: torch.device) -> ioattn.BlockMask:
    places = torch.arange(side // PATCH, device=device)
    near = (places[:, None] - places).abs() <= reach
    return ioattn.BlockMask(torch.kron(near, near), PATCH**2)


@cache
def _attention(side: int, reach: int, device: torch.device) -> Attention:
    mask = neighbourhood(side, reach, device) if reach < side // PATCH - 1 else None
    return partial(ioattn.attention, block_mask=mask)


@cache
def _rotary(side: int, dim: int, device: torch.device) -> positions.Rotary:
    numbers = in_patches(torch.arange(side**2, device=device).view(1, side, side))[0]
    return positions.across_image(numbers, side, dim)
