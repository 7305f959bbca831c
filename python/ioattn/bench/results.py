"""Holds what a suite or an experiment measured, and saves and loads it."""

import statistics
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path

from ioattn.bench.chart import Chart
from ioattn.bench.errors import UsageError
from ioattn.bench.saved import decode, read_json, write_json

#: A case is one row of a suite, named by labels such as its head dim and length.
Case = dict[str, int | str]

FASTEST = "the fastest peer"
DENSE = "dense"  #: This baseline is ioattn's own dense kernel.
KV_LENGTHS = "kv_lengths"  #: This is ioattn with lengths in place of a padding mask.
CONTIGUOUS = "contiguous"  #: This is ioattn on a contiguous cache.
DEFAULT = "default"  #: This is ioattn without deterministic=True.
BUILT_IN = "built-in"  #: This is ioattn with an option in place of a function.
UNPREPARED = "unprepared"  #: This is ioattn with a mask function, and no block mask.
CAUSAL = "causal"  #: This is ioattn with causal=True in place of a draft mask.
UNSHARED = "unshared"  #: This is ioattn without shared_prefix.
UNQUANTISED = "unquantised"  #: This is ioattn on a cache of the queries' dtype.
ALIGNED = "aligned"  #: This is ioattn with a bias whose rows start at multiples of 16 bytes.
SERIAL = "serial"  #: This is ioattn on one thread.
ALONE = "alone"  #: This is ioattn with the whole GPU to itself.
OURS = (
    *("ioattn", DENSE, KV_LENGTHS, CONTIGUOUS, DEFAULT, BUILT_IN, UNPREPARED),
    *(CAUSAL, UNSHARED, UNQUANTISED, ALIGNED, SERIAL, ALONE),
)
LESS_ACCURATE = "less accurate"  #: A peer with this status breaks the rule, but is timed.
MS, US = "ms", "us"
PER_MS = {MS: 1.0, US: 1e3}  #: A millisecond has this many of each unit of time.
_EXPERIMENT_FIELDS = {"title", "device", "versions", "command", "notes", "complete", "charts"}


@dataclass
class Outcome:
    """Records how one implementation did in one cell."""

    #: Any other status has a reason. LESS_ACCURATE has times; "wrong", "out of memory" and
    #: "refused" have none.
    status: str = "ok"
    reason: str = ""
    errors: dict[str, float] = field(default_factory=dict)
    rounds_ms: list[float] = field(default_factory=list)
    work: float = 0.0  #: One call takes this many operations.
    peak_bytes: int | None = None
    read_bytes: int = 0  #: One call must read this many, where memory sets its speed.
    #: One call must read and write this many; 0 means that they are not counted.
    least_bytes: int = 0

    @property
    def ms(self) -> float | None:
        return statistics.median(self.rounds_ms) if self.rounds_ms else None

    @property
    def error(self) -> float:
        """Returns the relative root-mean-square error of the worst result."""
        return max(self.errors.values(), default=0.0)


@dataclass(frozen=True)
class Ceilings:
    """Holds the best rates that were measured on a GPU."""

    matrix_rate: float  #: It counts operations a second.
    bandwidth: float  #: It counts bytes read plus bytes written, a second.

    def share(self, outcome: Outcome) -> float | None:
        """Returns the least time that the ceilings allow a call, over the time that it took."""
        seconds = max(outcome.work / self.matrix_rate, outcome.least_bytes / self.bandwidth)
        return seconds * 1e3 / outcome.ms if outcome.ms else None


@dataclass
class Cell:
    """A cell is one pass of one case."""

    pass_name: str
    case: Case
    outcomes: dict[str, Outcome]  #: Only the implementations that run this case have one.
    share_of_limit: float | None = None  #: Ceilings.share gives it for ioattn.

    @property
    def label(self) -> str:
        return describe(self.case)

    def members(self, baseline: str) -> set[str]:
        """Returns those of this cell's implementations that a baseline's name stands for."""
        return (
            self.outcomes.keys() - OURS
            if baseline == FASTEST
            else self.outcomes.keys() & {baseline}
        )


@dataclass
class Results:
    """A suite fills `cells` with measurements. An experiment derives its figures itself, and fills
    `charts`. A saved file has only the fields that its command uses."""

    title: str
    device: str
    versions: dict[str, str]
    command: str
    unit: str = ""  #: The cells' figures are in MS, US, or a rate such as "TFLOP/s".
    work_per_unit: float = 0.0
    peers: list[str] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  #: It says why a peer did not load.
    planned_cells: int = 0
    cells: list[Cell] = field(default_factory=list)
    versus: list[str] = field(default_factory=list)  #: The table shows the ratios to these.
    notes: list[str] = field(default_factory=list)
    backend: str = ""  #: ioattn ran on this one.
    peak: float = 0.0  #: On the CPU, machine.cpu_peak found at most this many operations a second.
    ceilings: Ceilings | None = None  #: Some suites measure them on a GPU.
    complete: bool = False  #: The experiment ran to its end.
    charts: list[Chart] = field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Results":
        data = read_json(path)
        if not (isinstance(data, dict) and data.keys() & {"cells", "charts"}):
            raise UsageError(f"{path} is not a result of `ioattn bench` or `ioattn paper`")
        try:
            results = decode(Results, data)
            results._validate()
        except ValueError as error:
            command = "bench" if "cells" in data else "paper"
            raise UsageError(f"{path} is not a result of `ioattn {command}`: {error}") from error
        return results

    def save(self, path: Path) -> None:
        data = asdict(self)
        own = _EXPERIMENT_FIELDS if self.charts else data.keys() - {"complete", "charts"}
        write_json({name: value for name, value in data.items() if name in own}, path)

    @property
    def filled_charts(self) -> list[Chart]:
        return [chart for chart in self.charts if chart.rows]

    @property
    def implementations(self) -> list[str]:
        return ["ioattn", *self.peers]

    @property
    def setting(self) -> str:
        device = f"{self.device}; back end: {self.backend}" if self.backend else self.device
        return f"{device}; " + ", ".join(" ".join(item) for item in self.versions.items())

    def by_pass(self) -> dict[str, list[Cell]]:
        passes: dict[str, list[Cell]] = {}
        for cell in self.cells:
            passes.setdefault(cell.pass_name, []).append(cell)
        return passes

    @property
    def baselines(self) -> list[str]:
        """ioattn is compared with each peer, and with FASTEST if there is a choice."""
        return self.peers + [FASTEST] * (sum(name not in OURS for name in self.peers) > 1)

    def figure(self, cell: Cell, implementation: str) -> float | None:
        outcome = cell.outcomes[implementation]
        if not outcome.ms:
            return None
        if self.unit in PER_MS:
            return outcome.ms * PER_MS[self.unit]
        return outcome.work / self.work_per_unit / (outcome.ms / 1e3)

    def share_of_peak(self, cell: Cell) -> float | None:
        """Returns ioattn's share, if it was timed and the peak was measured."""
        ours = cell.outcomes["ioattn"]
        return ours.work / (ours.ms / 1e3) / self.peak if ours.ms and self.peak else None

    def limit(self, cell: Cell) -> float | None:
        """Returns the rate at the hardware's limit, in the figures' unit, where ioattn has a
        share."""
        ours = self.figure(cell, "ioattn")
        return ours / cell.share_of_limit if ours and cell.share_of_limit else None

    def speedup(self, cell: Cell, baseline: str) -> float | None:
        """Returns ioattn's speed over a baseline's, by their figures, if both were timed."""
        theirs = [figure for name in cell.members(baseline) if (figure := self.figure(cell, name))]
        ours = self.figure(cell, "ioattn")
        if not (ours and theirs):
            return None
        return min(theirs) / ours if self.unit in PER_MS else ours / max(theirs)

    def _validate(self) -> None:
        """Raises ValueError unless the parts agree, as they do in a file that was saved here."""
        if not (self.cells or self.filled_charts):
            raise ValueError("it has no cells, and it has no figures")
        for index, chart in enumerate(self.charts):
            chart.validate(f".charts[{index}]")
        rates = [self.work_per_unit, *(astuple(self.ceilings) if self.ceilings else ())]
        if (self.cells and min(rates) <= 0) or self.peak < 0:
            raise ValueError("work_per_unit, peak and the ceilings must be positive")
        if self.cells and not self.unit:
            raise ValueError("its cells have no unit")
        for index, cell in enumerate(self.cells):
            if not cell.case or cell.case.keys() != self.cells[0].case.keys():
                raise ValueError(f".cells[{index}].case must have the same labels as every other")
            if not {"ioattn"} <= cell.outcomes.keys() <= set(self.implementations):
                raise ValueError(f".cells[{index}].outcomes must have ioattn, and only its peers")
            for outcome in cell.outcomes.values():
                if min([outcome.work, *outcome.rounds_ms]) < 0:
                    raise ValueError(f".cells[{index}] has a negative time or negative work")


def describe(case: Case) -> str:
    return ", ".join(f"{name} {value}" for name, value in case.items())
