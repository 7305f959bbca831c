"""Writes a score or mask function in the form of the C interface's ioattn_function."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Line:
    """This is a scalar that the kernel computes."""

    number: int


class Tape:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.arrays: list[jax.Array] = []

    def write(self, text: str) -> Line:
        self.lines.append(text)
        return Line(len(self.lines) - 1)

    def apply(self, operation: str, *operands: Any) -> Line:
        return self.write(" ".join([operation, *(str(self.line_of(x).number) for x in operands)]))

    def load(self, array: jax.Array, *indices: Any) -> Line:
        if not any(array is known for known in self.arrays):
            self.arrays.append(array)
        slot = [array is known for known in self.arrays].index(True)
        return self.apply(f"load {slot}", *indices)

    def line_of(self, x: Any) -> Line:
        """Numbers and arrays become arguments, so that new values compile no kernel."""
        if isinstance(x, Line):
            return x
        if isinstance(x, jax.Array):
            return self.load(x)
        number = np.asarray(x)
        if jnp.issubdtype(number.dtype, jnp.floating):
            self.reals.append(float(number))
            return self.write(f"real {len(self.reals) - 1}")
        self.integers.append(int(number))
        kind = "boolean" if number.dtype == bool else "integer"
        return self.write(f"{kind} {len(self.integers) - 1}")
