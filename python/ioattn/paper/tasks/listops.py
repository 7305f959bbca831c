"""Generates ListOps, whose label is the value of nested operations on digits."""

import torch

from ioattn._native import _core
from ioattn.paper.tasks.samples import Samples

CLASSES = tuple("0123456789")


def draw(longest: int, count: int, seed: int) -> Samples:
    """Lengths lie strictly between a quarter of `longest` and `longest`, which the Arena sets to
    2000."""
    tokens = torch.empty(count, longest, dtype=torch.uint8)
    lengths, values = (torch.empty(count, dtype=dtype) for dtype in (torch.int32, torch.int64))
    _core.draw_listops(seed, longest // 4, tokens, lengths, values)
    return Samples(tokens, lengths, values)
