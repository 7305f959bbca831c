"""A suite builds these for each case: a workload, and the implementations that run it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from ioattn.bench.check import Check, NoiseCheck, Options, SampledCheck
from ioattn.bench.measure import PASS_COSTS, Attention, Call, Tensors, bind_pass, peak_bytes
from ioattn.bench.results import Outcome

#: It makes the keyword arguments that a user would make once and reuse, and is not timed.
Prepare = Callable[[], dict[str, Any]]


class Problem(NamedTuple):
    """Holds the shape, the dtype and the device of a case's queries."""

    batch: int
    length: int
    heads: int
    dim: int
    dtype: torch.dtype
    device: torch.device

    def workload(
        self, scores: float = 0, kv_heads: int = 0, keys: int = 0, v_dim: int = 0, **options: Any
    ) -> "Workload":
        """Draws normal inputs for the attention that these Options describe. `scores` counts those
        that one head sees over the batch, by default all. With `causal`, half of them count. By
        default k and v have the shape of q."""
        batch, length, heads, dim, dtype, device = self
        kv_heads, keys, v_dim = kv_heads or heads, keys or length, v_dim or dim
        generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.randn, batch, dtype=dtype, device=device, generator=generator)
        inputs = {
            "q": draw(length, heads, dim),
            "k": draw(keys, kv_heads, dim),
            "v": draw(keys, kv_heads, v_dim),
        }
        grad = draw(length, heads, v_dim)
        visible = (scores or batch * length * keys) / (2 if options.get("causal") else 1)
        work = 2 * heads * (dim + v_dim) * visible
        return Workload(inputs, grad, SampledCheck(options, inputs, grad), work, options=options)


@dataclass(frozen=True)
class Workload:
    #: These are the positional arguments, and backward gives each a gradient. If they require one
    #: already, the forward pass is that of training too.
    inputs: Tensors
    grad: torch.Tensor  #: This is the gradient of the output.
    check: Check
    work: float  #: The forward pass takes this many operations.
    read_bytes: int = 0  #: That pass must read this many, where memory sets its speed.
    least_bytes: int = 0  #: q, k, v and out have this many, where that pass must move them all.
    options: Options = field(default_factory=dict)

    def run_by(self, attend: Attention, prepare: Prepare = dict, **given: Any) -> "Implementation":
        return Implementation(self, partial(attend, **given), prepare)

    def moving_all(self) -> "Workload":
        """Returns the same workload, for a pass that must move every input and its output."""
        return replace(self, least_bytes=sum(x.nbytes for x in (*self.inputs.values(), self.grad)))

    def checked_with(self, **options: Any) -> "Workload":
        """Returns the same inputs with a new check, whose reference also has these options."""
        return replace(self, check=SampledCheck(self.options | options, self.inputs, self.grad))

    def with_dropout(self, rate: float) -> Callable[..., "Implementation"]:
        """Returns a `run_by` for functions that take `dropout_p`. A timed call draws its own mask,
        so its statistics are checked. Its untimed form is checked exactly, with dropout off."""
        on = replace(self, check=NoiseCheck(self.options, rate, self.inputs, self.grad))
        return lambda attend, **given: replace(
            on.run_by(attend, **given, dropout_p=rate), untimed=self.run_by(attend, **given)
        )


@dataclass(frozen=True)
class Implementation:
    workload: Workload
    attend: Attention
    prepare: Prepare = dict
    #: This form is only checked. It shows faults that the timed one hides, as random results do.
    untimed: "Implementation | None" = None

    def bind(self, pass_name: str) -> Call:
        attend = partial(self.attend, **self.prepare())
        return bind_pass(pass_name, attend, self.workload.inputs, self.workload.grad)

    def verify(self, pass_name: str, call: Call) -> dict[str, float]:
        errors, other = self.workload.check(call()), self.untimed
        return other.verify(pass_name, other.bind(pass_name)) | errors if other else errors

    def new_outcome(self, pass_name: str) -> Outcome:
        (work, traffic), forward = PASS_COSTS[pass_name], self.workload
        least = forward.least_bytes * traffic
        return Outcome(work=forward.work * work, read_bytes=forward.read_bytes, least_bytes=least)

    def peak_bytes(self, pass_name: str) -> int:
        """Counts what `prepare` makes, and for backward the forward pass that it needs."""

        def afresh(*inputs: torch.Tensor) -> torch.Tensor:
            return self.attend(*inputs, **self.prepare())

        whole = "forward" if pass_name == "forward" else "forward+backward"
        call = bind_pass(whole, afresh, self.workload.inputs, self.workload.grad)
        return peak_bytes(call, self.workload.grad.device)


Implementations = dict[str, Implementation]
