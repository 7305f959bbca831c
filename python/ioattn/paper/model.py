"""This small transformer is given its attention with each call."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ioattn.bench.measure import Attention
from ioattn.paper.positions import Rotary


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


class BeforeAttention(nn.Module):
    def __init__(self, size: Layers) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.LayerNorm(size.width),
            nn.Linear(size.width, 3 * size.width),
            nn.Unflatten(-1, (3, size.heads, size.dim)),
        )

    def forward(self, x: Tensor, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.project(x).unbind(2)
        return (q, k, v) if rotary is None else (rotary.turn(q), rotary.turn(k), v)


class AfterAttention(nn.Module):
    def __init__(self, size: Layers) -> None:
        super().__init__()
        self.join = nn.Linear(size.width, size.width)
        self.feed = nn.Sequential(
            nn.LayerNorm(size.width),
            nn.Linear(size.width, size.hidden),
            nn.GELU(),
            nn.Linear(size.hidden, size.width),
        )

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = torch.add(x, self.join(attended.flatten(2)))
        return torch.add(x, self.feed(x))


class Layer(nn.Module):
    def __init__(self, size: Layers) -> None:
        super().__init__()
        self.before, self.after = BeforeAttention(size), AfterAttention(size)

    def forward(self, x: Tensor, attend: Attention, rotary: Rotary | None) -> Tensor:
        result: Tensor = self.after(x, attend(*self.before(x, rotary)))
        return result


class Transformer(nn.Module):
    """It has no position embedding: what it knows of positions comes through the attention."""

    def __init__(self, size: Layers, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, size.width)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.depth))
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, classes))

    def forward(
        self, tokens: Tensor, attend: Attention, rotary: Rotary | None = None, read: int | slice = 0
    ) -> Tensor:
        """Returns the logits at the positions `read`."""
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, attend, rotary)
        logits: Tensor = self.head(x[:, read])
        return logits


def compile_around_attention(model: nn.Module) -> None:
    """In narrow layers, unfused norms and rotations would take most of a step. The attention is
    left out, since the compiler would replace the standard one with a fused kernel."""
    torch.compiler.reset()  # Earlier models' shapes would count towards its limit on recompiling.
    for module in model.modules():
        if isinstance(module, BeforeAttention | AfterAttention):
            module.compile(dynamic=False)
