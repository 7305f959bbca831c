"""Attention over a sequence whose shards lie on the ranks of a torch.distributed group."""

from ioattn.distributed._ring import ring_attention
from ioattn.distributed._sequence import gather, positions, shard
from ioattn.distributed._ulysses import ulysses_attention

__all__ = ["gather", "positions", "ring_attention", "shard", "ulysses_attention"]
