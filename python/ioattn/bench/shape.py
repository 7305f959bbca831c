"""Describes a call by all its sizes, for the suites that have no grid."""

from typing import NamedTuple

from ioattn.bench.suites import Grid, dense
from ioattn.bench.workload import Implementations, Problem


class Shape(NamedTuple):
    """Where the keys' and values' sizes are 0, they are as the queries'."""

    batch: int
    length: int
    heads: int
    dim: int
    causal: bool = False
    kv_heads: int = 0
    keys: int = 0
    v_dim: int = 0

    @property
    def label(self) -> str:
        def on(count: int, other: int) -> str:
            return f"{count} on {other}" if other not in (0, count) else str(count)

        sizes = [
            on(self.length, self.keys),
            on(self.heads, self.kv_heads),
            on(self.dim, self.v_dim),
        ]
        return " x ".join([str(self.batch), *sizes]) + (", causal" if self.causal else "")

    def problem(self, grid: Grid) -> Problem:
        return Problem(self.batch, self.length, self.heads, self.dim, grid.dtype, grid.device)

    def implementations(self, grid: Grid) -> Implementations:
        problem = self.problem(grid)
        return dense.implementations(problem, self.causal, self.kv_heads, self.keys, self.v_dim)

    def suits(self, peer: str) -> bool:
        """Tells whether the peer takes such a call at all."""
        if peer == "efficient":
            return self.kv_heads in (0, self.heads)
        return peer not in ("FA2", "SDPA") or self.v_dim in (0, self.dim)


NOTE = "A call is batch x queries on keys x heads on KV heads x dim on the values' dim."
