"""Generates a task whose answer depends on two tokens at least half the length apart.

The first token names one of CLASSES keys. The second half holds a token for each key, at random
places among random filler, and each such token also carries a class. The label is the class that
goes with the key named. Every class occurs once, so neither half alone says anything of it.
"""

import torch
from torch import Tensor

CLASSES = 8
FILLERS = 56
FIRST_QUESTION = FILLERS
FIRST_PAIR = FIRST_QUESTION + CLASSES
VOCABULARY = FIRST_PAIR + CLASSES**2


def draw(batch: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draws (batch, length) tokens and their labels."""
    device = generator.device

    def below(end: int, count: int) -> Tensor:
        return torch.randint(end, (batch, count), generator=generator, device=device)

    def shuffled() -> Tensor:
        return torch.rand(batch, CLASSES, generator=generator, device=device).argsort()

    tokens, asked, classes = below(FILLERS, length), below(CLASSES, 1), shuffled()
    tokens[:, :1] = FIRST_QUESTION + asked
    # Each pair has a stretch of its own, so that none overwrites another.
    stretch = length // 2 // CLASSES
    places = length - 1 - (shuffled() * stretch + below(stretch, CLASSES))
    tokens.scatter_(
        1, places, FIRST_PAIR + torch.arange(CLASSES, device=device) * CLASSES + classes
    )
    return tokens, classes.gather(1, asked)[:, 0]
