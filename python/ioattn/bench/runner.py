"""Runs a suite's cells, and saves the results after each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from ioattn.bench import machine
from ioattn.bench.errors import UsageError
from ioattn.bench.harness import benchmark
from ioattn.bench.peers import load_fa3
from ioattn.bench.results import OURS, Cell, Results, describe
from ioattn.bench.suites import Selection, Suite


def require_known_peers(suites: Mapping[str, Suite], selection: Selection) -> None:
    known = dict.fromkeys(name.lower() for suite in suites.values() for name in suite.peers)
    if unknown := [name for name in selection.peers or () if name not in known]:
        raise UsageError(
            f"--peers: --suite {' '.join(suites)} has no peer {unknown[0]!r} on "
            f"{selection.device.type}; choose from {', '.join(known)}"
        )


def plan(suite: Suite, selection: Selection, command: Sequence[str]) -> Results:
    """Returns the suite's results, as yet without cells."""
    device, wanted = selection.device, selection.peers
    rate, work_per_unit = ("TFLOP/s", 1e12) if device.type == "cuda" else ("GFLOP/s", 1e9)
    if suite.counts:
        rate, work_per_unit = f"{suite.counts}/s", 1.0
    results = replace(
        machine.begin_run(device, command),
        title=suite.title,
        unit=suite.time_unit or rate,
        work_per_unit=work_per_unit,
        peers=[name for name in suite.peers if wanted is None or name.lower() in wanted],
        planned_cells=sum(len(suite.passes_of(case, selection)) for case in suite.cases),
        versus=list(suite.versus),
        notes=list(suite.notes),
        backend=machine.backend(device, selection.dtype, selection.dims),
    )
    if results.planned_cells == 0 and (selection.cases or selection.passes):
        raise UsageError(f"--cases and --passes leave nothing to run of: {suite.title}")
    results.versions |= suite.versions
    if "FA3" in results.peers:  # Every other peer comes with PyTorch.
        try:
            load_fa3()
        except (ImportError, OSError) as error:
            if wanted:
                raise UsageError(f"--peers: FA3 cannot be loaded: {error}") from error
            results.peers.remove("FA3")
            results.absent["FA3"] = str(error)
    return results


def run(suite: Suite, selection: Selection, results: Results, path: Path) -> None:
    """Adds to `results`, which keeps the cells that ran however the run ends."""
    device = selection.device
    if suite.ceilings:
        try:
            results.ceilings = suite.ceilings()
        except RuntimeError as error:  # Memory may be short, and the times are still of use.
            reason = str(error).partition("\n")[0]
            results.notes.append(f"The hardware's limit could not be measured: {reason}")
    with tqdm(total=results.planned_cells, unit="cell", leave=False) as progress:
        for case in (case for case in suite.cases if suite.passes_of(case, selection)):
            progress.set_description(describe(case))
            build = cache(partial(suite.build, case))
            names = ["ioattn", *(peer for peer in results.peers if suite.has_peer(peer, case))]
            peers = set(names).difference(OURS)
            if device.type == "cpu" and not suite.counts:
                # It is measured often, so that a busy moment cannot lower it.
                results.peak = max(results.peak, machine.cpu_peak(selection.dtype))
            for name in suite.passes_of(case, selection):
                timing = suite.own_passes.get(name, suite.timing)
                timed = "forward" if name in suite.own_passes else name
                outcomes = benchmark(build, names, timed, device, timing, suite.memory, peers)
                share = results.ceilings.share(outcomes["ioattn"]) if results.ceilings else None
                results.cells.append(Cell(name, case, outcomes, share))
                results.save(path)
                progress.update()
