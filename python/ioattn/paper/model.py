"""This small transformer is given its attention with each call."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ioattn.bench.measure import Attention


class Layers(NamedTuple):
    depth: int
    heads: int
    dim: int  #: A head has this many channels.
    hidden: int  #: The feed-forward network has this many.

    @property
    def width(self) -> int:
        return self.heads * self.dim

    def __str__(self) -> str:
        return f"{self.depth} layer{'s' * (self.depth > 1)} of width {self.width}"


class Layer(nn.Module):
    def __init__(self, size: Layers) -> None:
        super().__init__()
        width = size.width
        self.project = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Unflatten(-1, (3, size.heads, size.dim)),
        )
        self.join = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, size.hidden),
            nn.GELU(),
            nn.Linear(size.hidden, width),
        )

    def forward(self, x: Tensor, attend: Attention) -> Tensor:
        x = torch.add(x, self.join(attend(*self.project(x).unbind(2)).flatten(2)))
        return torch.add(x, self.feed(x))


class Transformer(nn.Module):
    """It has no position embedding: what it knows of positions comes through the attention."""

    def __init__(self, size: Layers, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, size.width)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.depth))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, classes))

    def forward(self, tokens: Tensor, attend: Attention, read: int | slice = 0) -> Tensor:
        """Returns the logits at the positions `read`."""
        logits: Tensor = self.head(self.encode(self.embed(tokens), attend)[:, read])
        return logits

    def encode(self, x: Tensor, attend: Attention) -> Tensor:
        for layer in self.layers:
            x = layer(x, attend)
        return x
