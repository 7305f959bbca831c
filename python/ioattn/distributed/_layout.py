"""Which tokens each rank holds."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

LayoutName = Literal["zigzag", "contiguous"]


class Layout(NamedTuple):
    """The sequence is cut into equal chunks, and each of `ranks` holds `per_rank` of them."""

    ranks: int
    per_rank: int

    @staticmethod
    def named(name: LayoutName, ranks: int) -> "Layout":
        if name not in ("zigzag", "contiguous"):
            raise ValueError(f'layout is {name!r}; it must be "zigzag" or "contiguous"')
        return Layout(ranks, 2 if name == "zigzag" else 1)

    def chunks(self, rank: int) -> tuple[int, ...]:
        """In rising order. A zigzag pairs a chunk from the front with its mirror image."""
        return (rank, 2 * self.ranks - 1 - rank)[: self.per_rank]

    def spans(self, rank: int, length: int) -> tuple[range, ...]:
        """The positions in each chunk of a shard of `length` tokens."""
        size = length // self.per_rank
        return tuple(range(chunk * size, (chunk + 1) * size) for chunk in self.chunks(rank))

    def require_shard(self, name: str, length: int) -> None:
        if length % self.per_rank:
            raise ValueError(f"{name} has length {length}; a zigzag shard's must be even")

    def shard_length(self, name: str, length: int) -> int:
        """That of a whole sequence of `length` tokens."""
        if length < 0 or length % (self.ranks * self.per_rank):
            raise ValueError(
                f"{name} is {length}; for this layout and {self.ranks} ranks it must be 0 or a"
                f" positive multiple of {self.ranks * self.per_rank}"
            )
        return length // self.ranks

    def pieces(self, whole: Tensor, dim: int, rank: int) -> list[Tensor]:
        """Views of a rank's chunks."""
        spans = self.spans(rank, whole.shape[dim] // self.ranks)
        return [whole.narrow(dim, span.start, len(span)) for span in spans]

    def split(self, whole: Tensor, dim: int) -> Tensor:
        """A stack of every rank's shard."""
        shape = list(whole.shape)
        shape[dim] //= self.ranks
        stack = whole.new_empty((self.ranks, *shape))
        for rank in range(self.ranks):
            torch.cat(self.pieces(whole, dim, rank), dim, out=stack[rank])
        return stack

    def join(self, stack: Tensor, dim: int) -> Tensor:
        """The inverse of `split`."""
        pieces: dict[int, Tensor] = {}
        for rank, shard in enumerate(stack):
            pieces.update(
                zip(self.chunks(rank), shard.tensor_split(self.per_rank, dim), strict=True)
            )
        return torch.cat([pieces[chunk] for chunk in sorted(pieces)], dim)
