"""Benchmark suites. Each module here defines `suite(selection)`, and `--suite` finds it by name."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ioattn.cli.errors import UsageError
from ioattn.cli.measure import CALLS_PER_ROUND
from ioattn.cli.results import Case, Ceilings
from ioattn.cli.trial import Contender, Shape

ONLY_16_BITS = ("cuDNN", "FA3", "FA2")  #: These peers take no float32.


@dataclass(frozen=True)
class Grid:
    """A suite's sizes and peers on one kind of device."""

    tokens: int  #: batch x length
    width: int  #: heads x dim; with `fixed_heads`, the heads alone
    dims: Sequence[int]
    lengths: Sequence[int]
    dtype: torch.dtype
    peers: Sequence[str]
    fixed_heads: bool = False

    def shape(self, length: int, dim: int) -> Shape:
        heads = self.width if self.fixed_heads else max(1, self.width // dim)
        return max(1, self.tokens // length), length, heads, dim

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
    """What the flags ask for. `None` leaves the choice to the suite."""

    device: torch.device
    dtype: torch.dtype | None = None
    dims: Sequence[int] | None = None
    lengths: Sequence[int] | None = None
    causal: bool | None = None
    passes: Sequence[str] | None = None

    def grid(self, defaults: Mapping[str, Grid]) -> Grid:
        grid = defaults[self.device.type]
        dtype = self.dtype or grid.dtype
        return replace(
            grid,
            dtype=dtype,
            peers=[peer for peer in grid.peers if dtype.itemsize == 2 or peer not in ONLY_16_BITS],
            dims=self.dims or grid.dims,
            lengths=self.lengths or grid.lengths,
        )

    @property
    def masks(self) -> list[str]:
        return {None: ["none", "causal"], False: ["none"], True: ["causal"]}[self.causal]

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
    build: Callable[[Case], dict[str, Contender]]  #: Gives "ioattn" and each of the peers.
    passes: Sequence[str] = ("forward", "backward")
    versus: Sequence[str] = ()  #: Whose ratios the table shows; by default the first peer's.
    time_unit: str = ""  #: MS or US, to show and compare times in place of rates.
    calls: int = CALLS_PER_ROUND  #: In each timed round on a GPU, or by the wall.
    by_the_wall: bool = False  #: Times the host too.
    memory: bool = False  #: Shows peak memory too.
    enters: Callable[[str, Case], bool] = lambda peer, case: True  #: Whether a peer runs a case.
    notes: Sequence[str] = ()  #: What a reader needs to know of the setting, beyond the title.
    #: Measures the hardware, to show each cell's share of its limit. The figures must be rates.
    ceilings: Callable[[], Ceilings] | None = None


def suite_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_suite(name: str, selection: Selection) -> Suite:
    suite: Suite = importlib.import_module(f"{__name__}.{name}").suite(selection)
    return suite
