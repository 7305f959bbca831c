"""Checks outputs and gradients against fp64, on a sample of whole heads."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ioattn.bench import peers
from ioattn.bench.errors import InaccurateError, WrongResultError
from ioattn.bench.measure import Tensors

SAMPLE_SCORES = {"cuda": 2**29, "cpu": 2**22}  # The sample holds about this many scores.
CHUNK_SCORES = {"cuda": 2**26, "cpu": 2**20}  # This many of them are stored at once.
MOST_HEADS = 128

# Early causal rows are the largest, so the maximum alone would miss a fault in the late ones.
NORMS = {"largest": math.inf, "root-mean-square": 2}
FLOOR_ULPS = {"largest": 2, "root-mean-square": 0.25}
# In float32 a few roundings decide the largest error, so its bound is this many times looser.
LOOSENESS = 4
WIDE_FLOOR_ULPS = {"largest": 4, "root-mean-square": 2}
# Few rows are no average. For n rows of one size, the other bound grows by 1 + FEW_ROWS / n.
FEW_ROWS = 16

# Rounding can explain this many times the allowed error, plus the floor of the coarsest dtype.
ROUNDING_FACTOR = 2
COARSEST_PLACE = torch.finfo(torch.bfloat16).eps

# In 8 bits, the root-mean-square error may be this much of the output's.
FLOAT8_ERROR = 0.04

# Dropout's statistics may be off by a floor, which admits peers that round the rate to 1/256, and
# by chance, which shrinks with the root of the number of rows.
NOISE_FLOOR = 0.015
NOISE_SPREAD = 3


#: A check returns each result's relative root-mean-square error, or raises WrongResultError.
Check = Callable[[Tensors], dict[str, float]]


def apply_rule(
    results: Tensors, exact: Tensors, allowed: dict[tuple[str, str], float]
) -> dict[str, float]:
    """Holds results to the accuracy rule, as a Check does."""
    errors, complaints = {}, []
    for name, found in results.items():
        for norm in NORMS:
            error, most = _error(found, exact[name], norm), allowed[name, norm]
            if not error <= most:
                complaints.append(
                    f"the {norm} error of {name} is {error:.1e}, relative to "
                    f"fp{torch.finfo(exact[name].dtype).bits}; {most:.1e} is allowed"
                )
            if not error <= ROUNDING_FACTOR * most + FLOOR_ULPS[norm] * COARSEST_PLACE:
                raise WrongResultError(complaints[-1])
        errors[name] = error
    if complaints:
        raise InaccurateError(complaints[0], errors)
    return errors


def apply_float8_rule(found: Tensor, exact: Tensor) -> dict[str, float]:
    error = _error(found, exact, "root-mean-square")
    if not error <= FLOAT8_ERROR:
        raise WrongResultError(f"the error of out is {error:.1%}; {FLOAT8_ERROR:.0%} is allowed")
    return {"out": error}


def allowed_errors(
    unfused: Tensors, exact: Tensors, dtype: torch.dtype
) -> dict[tuple[str, str], float]:
    """The rule allows a multiple of the error of unfused attention in `dtype`, plus a floor. The
    inputs are random, so every floor can lie in the last place of the result itself."""
    allowed = {}
    wide = dtype.itemsize > 2
    floors = WIDE_FLOOR_ULPS if wide else FLOOR_ULPS
    for name, found in unfused.items():
        for norm in NORMS:
            factor = 2 if name == "out" or (wide and norm != "largest") else 3
            error = _error(found, exact[name], norm)
            allowed[name, norm] = factor * error + floors[norm] * torch.finfo(dtype).eps
        if wide:
            allowed[name, "largest"] *= LOOSENESS
            rows = exact[name].square().sum(-1)
            allowed[name, "root-mean-square"] *= 1 + FEW_ROWS * float(rows.max() / rows.sum())
    return allowed


def require_finite(results: Tensors) -> dict[str, float]:
    """This Check measures no error."""
    for name, tensor in results.items():
        if not tensor.isfinite().all():
            raise WrongResultError(f"{name} holds NaN or infinity")
    return {}


def _error(found: Tensor, exact: Tensor, norm: str) -> float:
    size = partial(torch.linalg.vector_norm, ord=NORMS[norm])
    return float(size(found - exact) / size(exact))


@dataclass(frozen=True)
class Chunk:
    """A chunk says where some queries come from. Entry n is KV head `head[n]` of sequence
    `batch[n]`."""

    batch: Tensor
    head: Tensor
    rows: slice
    dtype: torch.dtype  #: The reference computes in this one.
    bias: Tensor | None = None  #: A bias among the inputs is (entries, 1, rows, keys) here.


#: A case's attention is `peers.unfused` with these options, on (entries, length, 1, dim) tensors.
#: Where query heads share a KV head, q has them all on its third axis. An option that is a
#: function is called with each Chunk.
Options = dict[str, Any]


def _reference(options: Options, q: Tensor, k: Tensor, v: Tensor, chunk: Chunk) -> Tensor:
    given = {name: x(chunk) if callable(x) else x for name, x in options.items()}
    return peers.unfused(q, k, v, first_row=chunk.rows.start, **given)


class _Sample:
    """Holds some whole heads, and their results in fp64, which are computed at the first check. The
    other heads' results need only be finite. A KV head comes with all the query heads that share
    it, as its gradients are sums over them.

    The inputs are q, k, v and perhaps a "bias" of shape (1, heads, queries or 1, columns). Its
    gradient is a sum over the batch, so the sample then takes its heads from every sequence."""

    def __init__(self, options: Options, inputs: Tensors, grad: Tensor) -> None:
        batch, length, query_heads, _ = grad.shape
        self.kv_heads = heads = inputs["k"].shape[2]
        group = query_heads // heads
        self.keys = inputs["k"].shape[1]
        count = min(SAMPLE_SCORES[grad.device.type] // (length * self.keys), MOST_HEADS) // group
        self.bias_heads = sample(heads, count // batch) if "bias" in inputs else []
        entries = [first + h for first in range(0, batch * heads, heads) for h in self.bias_heads]
        chosen = torch.tensor(entries or sample(batch * heads, count), device=grad.device)
        self.batch, self.head = chosen // heads, chosen % heads
        self.options, self.inputs, self.grad = options, inputs, grad

    @cached_property
    def exact(self) -> Tensors:
        return self._evaluate(self.options, torch.float64)

    def _select_finite(self, results: Tensors) -> Tensors:
        require_finite(results)
        return {name: self._select(name, tensor).double() for name, tensor in results.items()}

    def _select(self, name: str, tensor: Tensor) -> Tensor:
        """The second axis of the result is the length."""
        if name in ("bias", "dbias"):
            return tensor.detach()[0, self.bias_heads]
        return torch.unflatten(tensor.detach(), 2, (self.kv_heads, -1))[self.batch, :, self.head]

    def _evaluate(self, options: Options, dtype: torch.dtype) -> Tensors:
        """Runs both passes, a few rows at a time, so that a long head needs little memory."""
        inputs = {name: self._select(name, t).to(dtype) for name, t in self.inputs.items()}
        grad = self._select("out", self.grad).to(dtype)
        out = torch.zeros_like(grad, dtype=torch.float64)
        totals = {name: torch.zeros_like(t, dtype=torch.float64) for name, t in inputs.items()}
        entries, length, group, _ = grad.shape
        step = max(1, CHUNK_SCORES[grad.device.type] // (entries * group * self.keys))
        for first in range(0, length, step):
            rows = slice(first, first + step)
            leaves = {name: t.detach().requires_grad_() for name, t in _cut(inputs, rows).items()}
            if (bias := leaves.get("bias")) is not None:
                bias = bias.repeat(entries // len(bias), 1, 1).unsqueeze(1)
            chunk = Chunk(self.batch, self.head, rows, dtype, bias)
            found = _reference(options, leaves["q"], leaves["k"], leaves["v"], chunk)
            out[:, rows] = found.detach()
            parts = torch.autograd.grad(found, list(leaves.values()), grad[:, rows])
            for total, part in zip(_cut(totals, rows).values(), parts, strict=True):
                total.add_(part)
        return {"out": out} | {f"d{name}": total for name, total in totals.items()}


class SampledCheck(_Sample):
    """Holds the sample to the accuracy rule."""

    @cached_property
    def allowed(self) -> dict[tuple[str, str], float]:
        dtype = self.grad.dtype
        return allowed_errors(self._evaluate(self.options, dtype), self.exact, dtype)

    def __call__(self, results: Tensors) -> dict[str, float]:
        return apply_rule(self._select_finite(results), self.exact, self.allowed)


class Float8Check(_Sample):
    """Holds the sample's output to the rule for 8 bits."""

    def __call__(self, results: Tensors) -> dict[str, float]:
        return apply_float8_rule(self._select_finite(results)["out"], self.exact["out"])


class DecodeCheck(SampledCheck):
    """Applies the accuracy rule to the output of one query a sequence. The query heads that share
    a KV head count as that head's queries."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.kv_heads = k.shape[2]
        q = self._regroup(q)
        super().__init__({}, {"q": q, "k": k, "v": v}, q)

    def __call__(self, results: Tensors) -> dict[str, float]:
        return super().__call__({"out": self._regroup(results["out"])})

    def _regroup(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor[:, 0], 1, (self.kv_heads, -1)).transpose(1, 2)

    def _evaluate(self, options: Options, dtype: torch.dtype) -> Tensors:
        q, k, v = (self._select(name, t).to(dtype) for name, t in self.inputs.items())
        return {"out": peers.unfused(q, k, v).double()}


class NoiseCheck(_Sample):
    """Checks dropout with an unknown mask. Every result is linear in the mask, so it is that
    without dropout plus noise of mean zero, whose size follows from the rate."""

    def __init__(self, options: Options, rate: float, inputs: Tensors, grad: Tensor) -> None:
        super().__init__(options, inputs, grad)
        self.noisy = options | {"dropout_p": rate}
        _, length, _, dim = grad.shape
        rows = len(self.head) * length * min(1, dim / 64)  # A narrow row tells less.
        self.tolerance = NOISE_FLOOR + NOISE_SPREAD / math.sqrt(rows)

    @cached_property
    def noise(self) -> dict[str, float]:
        results = self._evaluate(self.noisy, torch.float64)
        return {name: self._spread(name, found) for name, found in results.items()}

    def _spread(self, name: str, found: Tensor) -> float:
        """Takes the mean absolute error, as a few large weights would sway the root-mean-square."""
        return float((found - self.exact[name]).abs().mean())

    def __call__(self, results: Tensors) -> dict[str, float]:
        """Raises if a result's mean or noise is off. It cannot tell rounding errors from noise."""
        for name, found in self._select_finite(results).items():
            exact = self.exact[name]
            ratios = {
                "mean": float((found * exact).sum() / exact.square().sum()),
                "noise": self._spread(name, found) / self.noise[name],
            }
            for statistic, ratio in ratios.items():
                if not abs(ratio - 1) <= self.tolerance:
                    raise WrongResultError(
                        f"with dropout, the {statistic} of {name} is {ratio:.3f} times what it "
                        f"should be; a difference of {self.tolerance:.3f} is allowed"
                    )
        return {}


def _cut(inputs: Tensors, rows: slice) -> Tensors:
    """Returns views of what these queries read."""
    return {
        name: t if name in ("k", "v") or t.shape[1] == 1 else t[:, rows]
        for name, t in inputs.items()
    }


def sample(total: int, count: int) -> list[int]:
    """Picks about `count` of range(total), always with the first and the last."""
    middle = range(1, total - 1)
    others = random.Random(0).sample(middle, min(len(middle), max(0, count - 2)))
    return sorted({0, total - 1, *others})
