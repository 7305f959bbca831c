"""Each module here defines `suite(selection)`, and `--suite` finds it by the module's name."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.harness import Measurable
from ioattn.bench.measure import DEVICE_TIME, PASS_COSTS, Timing
from ioattn.bench.results import Case, Ceilings
from ioattn.bench.workload import Problem

ONLY_16_BITS = ("cuDNN", "FA3", "FA2")  #: These peers take no float32.
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Grid:
    """Holds a suite's sizes and peers on one kind of device."""

    tokens: int  #: This is batch x length.
    width: int  #: This is heads x dim or, with `fixed_heads`, the heads alone.
    dims: Sequence[int]
    lengths: Sequence[int]
    dtype: torch.dtype
    peers: Sequence[str]
    fixed_heads: bool = False
    device: torch.device = _CPU  #: `Selection.grid` sets it.

    def problem(self, length: int, dim: int) -> Problem:
        heads = self.width if self.fixed_heads else max(1, self.width // dim)
        return Problem(max(1, self.tokens // length), length, heads, dim, self.dtype, self.device)

    def problem_of(self, case: Case) -> Problem:
        return self.problem(int(case["length"]), int(case["head dim"]))

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def title(self, subject: str) -> str:
        width = "heads" if self.fixed_heads else "heads x dim"
        return (
            f"{subject} in {self.dtype_name}, "
            f"batch x length = {self.tokens}, {width} = {self.width}"
        )


@dataclass(frozen=True)
class Selection:
    """Holds what the flags ask for. `None` leaves the choice to the suite."""

    device: torch.device
    dtype: torch.dtype | None = None
    dims: Sequence[int] | None = None
    lengths: Sequence[int] | None = None
    causal: bool | None = None
    passes: Sequence[str] | None = None
    peers: Sequence[str] | None = None  #: The names are in lower case.
    cases: Sequence[str] | None = None  #: A case runs if it has one of these labels, in lower case.

    def grid(self, defaults: Mapping[str, Grid]) -> Grid:
        grid = defaults[self.device.type]
        dtype = self.dtype or grid.dtype
        return replace(
            grid,
            dtype=dtype,
            device=self.device,
            peers=[peer for peer in grid.peers if dtype.itemsize == 2 or peer not in ONLY_16_BITS],
            dims=self.dims or grid.dims,
            lengths=self.lengths or grid.lengths,
        )

    @property
    def masks(self) -> list[str]:
        return {None: ["none", "causal"], False: ["none"], True: ["causal"]}[self.causal]

    def admits(self, dim: int, length: int, causal: bool) -> bool:
        """Where a suite lists its calls, the flags choose among them."""
        chosen = dim in (self.dims or [dim]) and length in (self.lengths or [length])
        return chosen and self.causal in (None, causal)

    def refuse_shorter(self, suite: str, shortest: int) -> None:
        if self.lengths and min(self.lengths) < shortest:
            raise UsageError(f"--lengths: the {suite} suite needs at least {shortest}")

    def refuse_causal(self, suite: str) -> None:
        if self.causal:
            raise UsageError(f"--causal: the {suite} suite has no causal cases")


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Sequence[Case]  #: A plot has a column for the first label, and the last on its x axis.
    peers: Sequence[str]
    build: Callable[[Case], Mapping[str, Measurable]]  #: It gives "ioattn" and each of the peers.
    passes: Sequence[str] = ("forward", "backward")
    versus: Sequence[str] = ()  #: The table shows the ratios to these, or else to the first peer.
    time_unit: str = ""  #: With MS or US, times are shown and compared in place of rates.
    #: If an outcome's work counts these, such as "tokens", rates are in so many a second.
    counts: str = ""
    timing: Timing = DEVICE_TIME
    #: These further passes, such as HOST, each time a forward call in a way of their own.
    own_passes: Mapping[str, Timing] = field(default_factory=dict)
    memory: bool = False  #: Peak memory is shown too.
    has_peer: Callable[[str, Case], bool] = lambda peer, case: True
    has_pass: Callable[[str, Case], bool] = lambda pass_name, case: True
    notes: Sequence[str] = ()  #: They tell a reader what the title does not say of the setting.
    versions: Mapping[str, str] = field(default_factory=dict)  #: It needs these further libraries.
    #: It measures the hardware, to show each cell's share of its limit. The figures must be rates.
    ceilings: Callable[[], Ceilings] | None = None

    def passes_of(self, case: Case, selection: Selection) -> list[str]:
        labels = {str(value).lower() for value in case.values()}
        if selection.cases and labels.isdisjoint(selection.cases):
            return []
        return [
            name
            for name in selection.passes or self.passes
            if (name in PASS_COSTS or name in self.own_passes) and self.has_pass(name, case)
        ]


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_suite(name: str, selection: Selection) -> Suite:
    suite: Suite = importlib.import_module(f"{__name__}.{name}").suite(selection)
    return suite
