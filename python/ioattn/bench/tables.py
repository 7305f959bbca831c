"""Lays results out as text or Markdown."""

import math
import statistics
from collections.abc import Iterator, Sequence

from ioattn.bench.chart import Chart, format_figure
from ioattn.bench.results import LESS_ACCURATE, Ceilings, Cell, Outcome, Results

MANY_CELLS = 100  # The ratios of so many are also given as a distribution.
MOST_ROWS = 12  # A longer chart is printed as a sample of its rows.


def render(results: Results, markdown: bool = False) -> str:
    return "\n\n".join(filter(None, _blocks(results, markdown)))


def _blocks(results: Results, markdown: bool) -> Iterator[str]:
    bold = "**{}**" if markdown else "{}"
    yield f"{results.title}.\n{results.setting}.\nCommand: `{results.command}`"
    if results.charts and not results.complete:
        yield "Incomplete: the run ended early."
    for chart in results.filled_charts:
        yield bold.format(f"{chart.title}, {chart.unit}")
        yield table(_chart_rows(chart), markdown)
    if results.ceilings:
        yield describe_ceilings(results.ceilings)
    if len(results.cells) < results.planned_cells:
        yield f"Incomplete: {len(results.cells)} of {results.planned_cells} cells ran."
    for name, cells in results.by_pass().items():
        rows = [_row(results, cell) for cell in cells]
        yield bold.format(f"{name.capitalize()}, {results.unit}")
        yield table([list(rows[0]), *(list(row.values()) for row in rows)], markdown)
        yield "\n".join(_summaries(results, cells))
    yield "\n".join([*_notes(results), *_less_accurate(results)])


def table(rows: Sequence[Sequence[str]], markdown: bool = False) -> str:
    """Aligns the columns to the right. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (width - 1) + (":" if markdown else "-") for width in widths]
    padded = (map(str.rjust, row, widths) for row in (rows[0], rule, *rows[1:]))
    return "\n".join(f"| {' | '.join(row)} |" if markdown else "  ".join(row) for row in padded)


def describe_ceilings(ceilings: Ceilings) -> str:
    return (
        f"Measured ceilings: {format_figure(ceilings.matrix_rate / 1e12)} TFLOP/s in a matrix "
        f"product, {format_figure(ceilings.bandwidth / 1e9)} GB/s in a copy."
    )


def format_share(share: float | None) -> str:
    return f"{share:.0%}" if share else "-"


def _chart_rows(chart: Chart) -> list[list[str]]:
    step = math.ceil(len(chart.rows) / MOST_ROWS)
    shown = list(chart.places())[::-step][::-1]
    rows = ([x, *(chart.text(x, name) for name in chart.series)] for x in shown)
    return [[chart.x, *chart.series], *rows]


def _row(results: Results, cell: Cell) -> dict[str, str]:
    """Returns each column's text, by its heading."""
    row = {label: str(value) for label, value in cell.case.items()}
    row |= dict.fromkeys(results.implementations, "-")
    for name, outcome in cell.outcomes.items():
        figure = results.figure(cell, name)
        row[name] = format_figure(figure) if figure else outcome.status
        if outcome.status == LESS_ACCURATE:
            row[name] += f" (error {outcome.error:.1e})"
    for baseline in [name for name in results.versus if name in results.baselines] or results.peers[
        :1
    ]:
        ratio = results.speedup(cell, baseline)
        row[f"vs {baseline}"] = f"{ratio:.2f}x" if ratio else "-"
    if any(each.outcomes["ioattn"].read_bytes for each in results.cells):
        ours = cell.outcomes["ioattn"]
        row["GB/s"] = format_figure(ours.read_bytes / ours.ms / 1e6) if ours.ms else "-"
    if any(map(results.share_of_peak, results.cells)):
        row["of peak"] = format_share(results.share_of_peak(cell))
    if results.ceilings:
        limit = results.limit(cell)
        row["limit"] = format_figure(limit) if limit else "-"
        row["of limit"] = format_share(cell.share_of_limit)
    if any(outcome.peak_bytes for each in results.cells for outcome in each.outcomes.values()):
        for name in results.implementations:
            peak = cell.outcomes.get(name, Outcome()).peak_bytes
            row[f"{name}, MiB"] = f"{peak / 2**20:.1f}" if peak else "-"
    return row


def _summaries(results: Results, cells: Sequence[Cell]) -> Iterator[str]:
    for baseline in results.baselines:
        shared = [cell for cell in cells if cell.members(baseline)]
        ratios = {
            cell.label: ratio for cell in shared if (ratio := results.speedup(cell, baseline))
        }
        if ratios:
            worst = min(ratios, key=ratios.__getitem__)
            mean = statistics.geometric_mean(ratios.values())
            yield (
                f"- vs {baseline}: geometric mean {mean:.3f}x "
                f"over {len(ratios)} of {len(shared)} cells; worst {ratios[worst]:.3f}x ({worst})"
            )
        if len(ratios) >= MANY_CELLS:
            deciles = statistics.quantiles(ratios.values(), n=10)
            behind = sum(ratio < 1 for ratio in ratios.values())
            yield f"  deciles {', '.join(f'{x:.2f}x' for x in deciles)}; behind in {behind} cells"
    if of_peak := [share for cell in cells if (share := results.share_of_peak(cell))]:
        yield (
            f"- share of the measured peak, {format_figure(results.peak / 1e9)} GFLOP/s: "
            f"geometric mean {statistics.geometric_mean(of_peak):.0%}"
        )
    if of_limit := {cell.label: cell.share_of_limit for cell in cells if cell.share_of_limit}:
        worst = min(of_limit, key=of_limit.__getitem__)
        yield (
            "- share of the hardware's limit: geometric mean "
            f"{statistics.geometric_mean(of_limit.values()):.0%}; "
            f"worst {of_limit[worst]:.0%} ({worst})"
        )
    for peer in results.peers:
        shared = [cell for cell in cells if cell.members(peer)]
        peaks = [(c.outcomes["ioattn"].peak_bytes, c.outcomes[peer].peak_bytes) for c in shared]
        if shares := [ours / theirs for ours, theirs in peaks if ours and theirs]:
            yield f"- peak memory vs {peer}: at most {max(shares):.3f}x"


def _notes(results: Results) -> Iterator[str]:
    """Yields the suite's notes, and why figures are missing, with one line for each reason."""
    yield from (f"- {note}" for note in results.notes)
    for name, reason in results.absent.items():
        yield f"- {name} is not installed, or does not load: {reason}"
    places: dict[tuple[str, str, str], list[Cell]] = {}
    for cell in results.cells:
        for name, outcome in cell.outcomes.items():
            if outcome.status not in ("ok", LESS_ACCURATE):
                places.setdefault((name, outcome.status, outcome.reason), []).append(cell)
    for (name, status, reason), (first, *others) in places.items():
        more = f"; and {len(others)} more" if others else ""
        yield f"- {name}, {status} ({first.pass_name}, {first.label}{more}): {reason}"


def _less_accurate(results: Results) -> Iterator[str]:
    for peer in results.peers:
        ran = (cell for cell in results.cells if peer in cell.outcomes)
        if cells := [cell for cell in ran if cell.outcomes[peer].status == LESS_ACCURATE]:
            worst = max(cells, key=lambda cell: cell.outcomes[peer].error)
            yield (
                f"- {peer} is {LESS_ACCURATE} than the rule allows in {len(cells)} of "
                f"{len(results.cells)} cells; at worst ({worst.pass_name}, {worst.label}), "
                + worst.outcomes[peer].reason
            )
