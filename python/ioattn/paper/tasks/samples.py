"""A classification task is three sets of labelled sequences of bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

#: Held-out samples are generated from the first two seeds, and a run's own from those after.
TEST_SEED, VALIDATION_SEED, FIRST_TRAINING_SEED = range(3)
NAMED = 10  # A description names at most this many classes.


@dataclass(frozen=True)
class Samples:
    tokens: Tensor  #: They are uint8, (samples, length), with zeros for padding.
    lengths: Tensor
    labels: Tensor

    @classmethod
    def of_images(cls, pixels: Tensor, labels: Tensor) -> "Samples":
        tokens = pixels.flatten(1)
        return cls(tokens, torch.full_like(labels, tokens.shape[1], dtype=torch.int32), labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "Samples":
        return Samples(self.tokens[index], self.lengths[index], self.labels[index])

    def cut(self, length: int, device: torch.device) -> "Samples":
        """Keeps the first tokens of each."""
        tensors = self.tokens[:, :length], self.lengths.clamp(max=length), self.labels
        return Samples(*(tensor.to(device) for tensor in tensors))


@dataclass(frozen=True)
class Task:
    name: str
    training: Samples
    validation: Samples  #: The learning curve is measured on these.
    test: Samples
    classes: Sequence[str]  #: A label indexes these names.
    side: int | None = None  #: The tokens are the rows of a square image of this side.
    repeated: int | None = None  #: So many test samples equal a training one, if they were counted.
    easier: Sequence[Samples] = ()  #: Training starts on these, in turn.

    def cut(self, length: int, device: torch.device) -> "Task":
        return replace(
            self,
            training=self.training.cut(length, device),
            validation=self.validation.cut(length, device),
            test=self.test.cut(length, device),
            easier=[each.cut(length, device) for each in self.easier],
        )

    @property
    def tensors(self) -> list[Tensor]:
        sets = *self.easier, self.training, self.validation, self.test
        return [x for each in sets for x in (each.tokens, each.lengths, each.labels)]

    def describe(self) -> str:
        share = self.test.labels.bincount().max() / len(self.test)
        names = ", ".join(map(repr, self.classes[:NAMED])) + " and more" * (
            len(self.classes) > NAMED
        )
        repeats = (
            "" if self.repeated is None else f", of which {self.repeated} equal a training one"
        )
        return (
            f"{self.name} has {len(self.training)} training and {len(self.test)} test samples"
            f"{repeats}. The classes are {names}, and the commonest has {share:.1%}."
        )


def generated(
    draw: Callable[[int, int], Samples], counts: Sequence[int], seed: int
) -> tuple[Samples, Samples, Samples]:
    """Calls `draw(count, seed)` for a task's three sets."""
    training, validation, test = map(
        draw, counts, (FIRST_TRAINING_SEED + seed, VALIDATION_SEED, TEST_SEED)
    )
    return training, validation, test
