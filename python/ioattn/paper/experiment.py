"""An experiment gets this context, which holds its device and the results that it fills."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench.chart import Chart, format_figure
from ioattn.bench.errors import UsageError
from ioattn.bench.harness import benchmark
from ioattn.bench.measure import Timing
from ioattn.bench.results import LESS_ACCURATE, Outcome, Results
from ioattn.bench.training import Loss, Trainer
from ioattn.paper.checkpoints import Checkpoints

T = TypeVar("T")

SPARSE = "block-sparse"
STANDARD = "standard"
OURS = ("ioattn", SPARSE)
MIB, GIB = 2**20, 2**30


@dataclass
class ExperimentContext:
    device: torch.device
    quick: bool
    results: Results
    path: Path
    failures: int = 0  #: ioattn failed this many times.
    saved: bool = False

    def __post_init__(self) -> None:
        self.checkpoints = Checkpoints(self.path.with_suffix(".checkpoints"))

    def add(self, chart: Chart) -> Chart:
        self.results.charts.append(chart)
        return chart

    def note(self, text: str) -> None:
        if text not in self.results.notes:
            self.results.notes.append(text)

    def cases(self, cases: Sequence[T], description: str) -> Iterator[T]:
        """Shows the progress, and saves after each."""
        for case in tqdm(cases, description, unit="case", leave=False):
            yield case
            self.save()

    def save(self) -> bool:
        """Returns whether there are figures. The first of them move an earlier run's file aside."""
        if not self.results.filled_charts:
            return False
        if not self.saved and self.path.exists() and not self._is_carried_on():
            self._move_aside()
        self.results.save(self.path)
        self.saved = True
        return True

    def _move_aside(self) -> None:
        """The run before last takes the first free number, since it may have cost hours."""
        previous = self.path.with_suffix(".previous.json")
        if previous.exists():
            numbered = (self.path.with_suffix(f".{number}.json") for number in count(1))
            previous.replace(next(path for path in numbered if not path.exists()))
        self.path.replace(previous)

    def _is_carried_on(self) -> bool:
        """Whether the saved results are the start of these, which must not displace older ones."""
        try:
            earlier = Results.load(self.path)
        except UsageError:
            return False
        resumes = bool(self.checkpoints.used) and earlier.command == self.results.command
        return resumes and not earlier.complete

    def time_steps(self, model: torch.nn.Module, losses: Mapping[str, Loss]) -> dict[str, Outcome]:
        """Measures whole training steps by the wall clock, all on the same weights."""
        trainer = Trainer(model)
        steps = {name: trainer.measurable(loss) for name, loss in losses.items()}
        timing = Timing(1, 1, wall_clock=True) if self.quick else Timing(wall_clock=True)
        return benchmark(lambda: steps, list(steps), "forward+backward", self.device, timing, True)

    def record(
        self,
        x: object,
        outcomes: Mapping[str, Outcome],
        times: tuple[Chart, Callable[[float], float]],
        peaks: tuple[Chart, float],
    ) -> None:
        """Each chart comes with its scale: a function of milliseconds, and the bytes in a unit."""
        (time_chart, of_ms), (peak_chart, unit) = times, peaks
        for name, outcome in outcomes.items():
            if outcome.ms:
                time_chart.put(x, name, of_ms(outcome.ms))
                peak_chart.put(x, name, (outcome.peak_bytes or 0) / unit)
                if outcome.status == LESS_ACCURATE:
                    self.note(f"{name}, {outcome.status} at {x}: {outcome.reason}")
                continue
            time_chart.put(x, name, outcome.status)
            peak_chart.put(x, name, outcome.status)
            self.failures += name in OURS
            if name in OURS or outcome.status != "out of memory":
                self.note(f"{name}, {outcome.status} at {x}: {outcome.reason}")

    def compare(self, chart: Chart, upper: str, lower: str, mean: bool = False) -> None:
        """Notes the ratios of two series."""
        if ratios := chart.ratios(upper, lower):
            if mean:
                ratios["geometric mean"] = statistics.geometric_mean(ratios.values())
            listed = ", ".join(f"{format_figure(ratio)}x ({x})" for x, ratio in ratios.items())
            self.note(f"{chart.title}, {upper} over {lower}: {listed}")
