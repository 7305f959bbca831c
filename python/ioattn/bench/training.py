"""Trains a model, and makes its steps measurable by the harness."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.check import Check, require_finite
from ioattn.bench.measure import Call, peak_bytes
from ioattn.bench.results import Outcome

Loss = Callable[[], Tensor]

WARMUP_SHARE = 0.1


def mixed_precision(device: torch.device, dtype: torch.dtype | None = None) -> torch.autocast:
    """By default a GPU computes in bfloat16, and the CPU in the weights' dtype."""
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    on = dtype.itemsize == 2
    return torch.autocast(device.type, dtype if on else None, enabled=on)


@dataclass(frozen=True)
class Step:
    """A model's whole step is one call, whichever pass names it."""

    call: Call
    check: Check
    device: torch.device
    resident_bytes: int = 0  #: The model holds this many between steps.
    work: float = 0.0  #: One step does this much of what its suite counts.

    def bind(self, pass_name: str) -> Call:
        return self.call

    def verify(self, pass_name: str, call: Call) -> dict[str, float]:
        return self.check(call())

    def new_outcome(self, pass_name: str) -> Outcome:
        return Outcome(work=self.work)

    def peak_bytes(self, pass_name: str) -> int:
        return self.resident_bytes + peak_bytes(self.call, self.device)


class Trainer:
    """Runs AdamW on float32 weights, with clipped gradients, under `mixed_precision`."""

    def __init__(
        self, model: torch.nn.Module, learning_rate: float = 1e-4, dtype: torch.dtype | None = None
    ) -> None:
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.learning_rate, self.dtype, self.device = learning_rate, dtype, self.weights[0].device
        self.optimizer = torch.optim.AdamW(self.weights, learning_rate, (0.9, 0.95), fused=True)

    def step(self, loss_of: Loss) -> Tensor:
        try:
            with mixed_precision(self.device, self.dtype):
                loss = loss_of()
            loss.backward()  # type: ignore[no-untyped-call]
            torch.nn.utils.clip_grad_norm_(self.weights, 1.0)
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
        return loss.detach()

    def schedule(self, step: int, steps: int, rate: float = 1.0) -> None:
        """Sets the learning rate, which warms up and then decays. `rate` scales it."""
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / steps)
        share = min(cosine, (step + 1) / (WARMUP_SHARE * steps))
        for group in self.optimizer.param_groups:
            group["lr"] = self.learning_rate * rate * share

    def train(self, loss_of: Loss, steps: int, description: str, rate: float = 1.0) -> list[float]:
        """Returns each step's loss."""
        losses = []
        for step in tqdm(range(steps), description, unit="step", leave=False):
            self.schedule(step, steps, rate)
            losses.append(self.step(loss_of))
        return [float(loss) for loss in torch.stack(losses).cpu()]

    def measurable(self, loss_of: Loss, check: Check = require_finite) -> Step:
        resident = 3 * sum(weight.nbytes for weight in self.weights)  # AdamW keeps two moments.
        return Step(lambda: {"the loss": self.step(loss_of)}, check, self.device, resident)
