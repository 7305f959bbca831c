"""Draws results as a grid of charts."""

import textwrap
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator

from ioattn.bench.chart import Chart
from ioattn.bench.results import Cell, Results, describe
from ioattn.bench.tables import describe_ceilings, format_share

COLOURS = "#e4572e #1d4e73 #4c93b8 #9cc7d6 #b9b9b9 #7a6f9b #4f9d69 #c9a227 #222222".split()  # noqa: SIM905
LIMIT_COLOUR = "#a0a0a0"
BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}  # It hides lines behind a label.
TICK_CHARACTERS = 48  # About as many fit side by side under a panel.
#: A series named "subject, qualifier" has its subject's colour and the next of these styles, so
#: that it shows where it coincides with the first.
QUALIFIED = ("-", "o", "s:")


@dataclass
class Panel(Chart):
    """A chart of a suite's cells also has the hardware's limit at each x, where that is known."""

    limits: dict[str, float | None] = field(default_factory=dict)


def draw(results: Results) -> Figure:
    rows = _rows_of_cells(results) if results.cells else _rows_of_charts(results.filled_charts)
    charts = [chart for row in rows for chart in row if chart]
    series = (*results.implementations, *(name for chart in charts for name in chart.series))
    subjects = dict.fromkeys(map(_subject, series))
    colours = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(subjects)}

    width, height = max(map(len, rows)), 2.6 if results.cells else 3.7
    figure = Figure(figsize=(max(8, 4.6 * width), 1 + height * len(rows)), layout="constrained")
    grid = figure.subplots(
        len(rows), width, sharey="row" if results.cells else False, squeeze=False
    )
    for axes_row, row in zip(grid, rows, strict=True):
        for axes, chart in zip_longest(axes_row, row):
            axes.set_visible(chart is not None)
            if chart:
                _draw_chart(axes, chart, colours)
    warning = " (a quick run, which proves nothing)" * ("--quick" in results.command)
    figure.suptitle(f"{results.title}{warning}\n{results.setting}", fontsize=10, wrap=True)

    # Bars leave no room for a legend in their panel, so they share one beneath the grid.
    barred = dict.fromkeys(name for c in charts if c.style == "bars" for name in c.series)
    keys: list[Patch | Line2D] = [Patch(color=colours[_subject(n)], label=n) for n in barred]
    title = describe_ceilings(results.ceilings) if results.ceilings else None
    if results.ceilings:
        keys.append(Line2D([], [], color=LIMIT_COLOUR, linestyle="--", label="hardware limit"))
    if keys:
        figure.legend(
            handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, title=title
        )
    return figure


def _rows_of_charts(charts: list[Chart]) -> list[tuple[Chart | None, ...]]:
    width = 2 if len(charts) == 4 else 3
    return [tuple(charts[first : first + width]) for first in range(0, len(charts), width)]


def _rows_of_cells(results: Results) -> list[tuple[Chart | None, ...]]:
    """Each pass gets a block of rows, with a column for each value of the cases' first label."""
    rows: list[tuple[Chart | None, ...]] = []
    for pass_name, cells in results.by_pass().items():
        columns: dict[str, dict[str, Panel]] = {}
        for cell in cells:
            *outer, (label, _) = cell.case.items()
            title = ", ".join(filter(None, (pass_name.capitalize(), describe(dict(outer)))))
            label += ", and ioattn's share of the limit" if results.ceilings else ""
            column = columns.setdefault(describe(dict(outer[:1])), {})
            _put(column.setdefault(title, Panel(title, label, results.unit, "bars")), results, cell)
        rows += zip_longest(*(column.values() for column in columns.values()))
    return rows


def _put(panel: Panel, results: Results, cell: Cell) -> None:
    x = str(list(cell.case.values())[-1])
    x += f"\n{format_share(cell.share_of_limit)}" if results.ceilings else ""
    panel.limits[x] = results.limit(cell)
    for name, outcome in cell.outcomes.items():
        panel.put(x, name, results.figure(cell, name) or outcome.status)


def _subject(series: str) -> str:
    return series.partition(",")[0]


def _draw_chart(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    (_draw_bars if chart.style == "bars" else _draw_lines)(axes, chart, colours)
    axes.set_title(textwrap.fill(chart.title, 40), loc="left", fontsize=10, fontweight="bold")
    axes.set(xlabel=chart.x, ylabel=chart.unit, axisbelow=True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(length=0, labelsize=9, labelleft=True)
    axes.grid(axis="y", color="#e8e8e8")


def _draw_bars(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    width = 0.84 / len(chart.series)
    for place, (x, row) in enumerate(chart.rows.items()):
        for index, (name, figure) in enumerate(row.items()):
            centre = place + (index - (len(row) - 1) / 2) * width
            height = 0 if isinstance(figure, str) else figure
            bar = axes.bar(centre, height, width, color=colours[_subject(name)])
            axes.bar_label(
                bar, [chart.text(x, name)], padding=2, fontsize=7, rotation=90, bbox=BACKING
            )
        if isinstance(chart, Panel) and (limit := chart.limits[x]):
            axes.hlines(limit, place - 0.42, place + 0.42, LIMIT_COLOUR, "--", linewidth=1)
    axes.set_xticks(range(len(chart.rows)), list(chart.rows))
    if sum(len(x.partition("\n")[0]) for x in chart.rows) > TICK_CHARACTERS:
        for tick in axes.get_xticklabels():
            tick.set(rotation=35, horizontalalignment="right", rotation_mode="anchor")
    axes.margins(y=0.25)


def _draw_lines(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    places = chart.places()
    for index, name in enumerate(chart.series):
        figures = chart.figures(name)
        xs, ys = [places[x] for x in figures], list(figures.values())
        plot = partial(axes.plot, xs, ys, color=colours[_subject(name)], label=name)
        if name != _subject(name):
            siblings = [other for other in chart.series if _subject(other) == _subject(name)]
            plot(QUALIFIED[siblings.index(name) % len(QUALIFIED)], fillstyle="none")
        elif chart.style == "curves":  # Each is thinner than the one that it may cover.
            plot("-" if len(xs) > 1 else "o", linewidth=1.3 * (len(chart.series) - index) - 0.5)
        else:
            plot(".-", zorder=3 if name == "ioattn" else 2)
    if chart.style != "curves":
        axes.set_xscale("log")
        axes.set_xticks(list(places.values()), list(places), rotation=35)
    if chart.style == "log" and any(map(chart.figures, chart.series)):
        axes.set_yscale("log")
        lowest, highest = axes.get_ylim()
        if highest < 100 * lowest:  # Powers of ten alone might label just one tick.
            axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.minorticks_off()
    axes.legend(fontsize=7, frameon=False)
