"""Makes the FlashAttention paper's key padding, in the form that each implementation takes."""

import random

import torch

from ioattn.bench import peers
from ioattn.bench.measure import Attention
from ioattn.bench.workload import Problem

MOST_PADDING = 20


class Padding:
    """Each sequence keeps from `length` - MOST_PADDING to `length` of its keys."""

    def __init__(self, problem: Problem) -> None:
        batch, length, _, _, dtype, device = problem
        draw = random.Random(0)
        self.length = length
        self.counts = [draw.randint(length - MOST_PADDING, length) for _ in range(batch)]
        self.kv_lengths = torch.tensor(self.counts, dtype=torch.int32, device=device)
        #: This mask and `bias` are (batch, 1, 1, keys).
        self.visible = torch.arange(length, device=device) < self.kv_lengths.view(-1, 1, 1, 1)
        self.bias = peers.as_bias(self.visible, dtype)

    def fa2(self) -> Attention:
        return peers.padded_fa2(self.counts, self.length, self.bias.device)
