"""A chart holds figures by x and by series, and is shown as a table and as a plot."""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal


def format_figure(figure: float, digits: int = 3) -> str:
    if figure >= 10 ** (digits - 1):
        return f"{figure:.0f}"
    return f"{figure:#.{digits}g}".removesuffix(".")


@dataclass
class Chart:
    title: str
    x: str
    unit: str
    #: "log" has two logarithmic axes, and "growth" one for x alone. Only "bars" takes names for x.
    style: Literal["bars", "curves", "growth", "log"]
    digits: int = 3  #: A figure is shown with this many significant digits.
    #: Each x maps each series to a figure, or to why there is none.
    rows: dict[str, dict[str, float | str]] = field(default_factory=dict)

    def put(self, x: object, series: str, figure: float | str) -> None:
        finite = isinstance(figure, str) or math.isfinite(figure)
        self.rows.setdefault(str(x), {})[series] = figure if finite else "not finite"

    @property
    def series(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows.values() for name in row))

    def figures(self, series: str) -> dict[str, float]:
        """Returns the series' figures that were measured, by x."""
        found = {x: self.rows[x].get(series, "") for x in self.places()}
        return {x: figure for x, figure in found.items() if not isinstance(figure, str)}

    def ratios(self, upper: str, lower: str) -> dict[str, float]:
        """Returns the ratio at each x where both series were measured."""
        below = self.figures(lower)
        return {x: figure / below[x] for x, figure in self.figures(upper).items() if below.get(x)}

    def places(self) -> dict[str, float]:
        """Returns where each row lies along a plot's x axis, from left to right."""
        if self.style == "bars":
            return {x: index for index, x in enumerate(self.rows)}
        return {x: float(Fraction(x)) for x in sorted(self.rows, key=Fraction)}

    def text(self, x: str, series: str) -> str:
        figure = self.rows[x].get(series, "-")
        return figure if isinstance(figure, str) else format_figure(figure, self.digits)

    def validate(self, place: str) -> None:
        """Raises ValueError unless the chart has what a table and a plot need."""
        if not 1 <= self.digits <= 17:
            raise ValueError(f"{place}.digits must be from 1 to 17")
        if not all(self.rows.values()):
            raise ValueError(f"{place} has an empty row")
        try:
            self.places()
        except (ValueError, ArithmeticError) as error:
            raise ValueError(f"{place} has a row whose x is not a number") from error
