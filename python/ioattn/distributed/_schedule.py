"""Which blocks of the scores a rank of the ring computes, and when. It is arithmetic alone."""

from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ioattn.distributed._layout import Layout


class Band(NamedTuple):
    """The query of index i sees the keys from i + anchor - left to i + anchor + right."""

    anchor: int
    left: float
    right: float

    def touches(self, queries: range, keys: range) -> bool:
        least, most = self._distances(queries, keys)
        return least <= self.left and most >= -self.right

    def covers(self, queries: range, keys: range) -> bool:
        least, most = self._distances(queries, keys)
        return most <= self.left and least >= -self.right

    def _distances(self, queries: range, keys: range) -> tuple[int, int]:
        least = queries.start + self.anchor - (keys.stop - 1)
        return least, queries.stop - 1 + self.anchor - keys.start


class Run(NamedTuple):
    """Adjacent chunks of a shard."""

    tokens: slice
    spans: tuple[range, ...]  # Their positions in the whole sequence.


class Block(NamedTuple):
    """One call of a kernel."""

    queries: Run
    keys: Run
    banded: bool  # Causal or the window hides some of it.
    diagonal: bool  # Each query lies in exactly one such block, which counts its sink.


class Step(NamedTuple):
    hop: int  # How many ranks ahead the keys move before this step.
    blocks: tuple[Block, ...]


class Schedule(NamedTuple):
    """The first and last blocks use a rank's own keys, and hide the first and last transfers."""

    first: tuple[Block, ...]
    steps: tuple[Step, ...]
    last: tuple[Block, ...]


class Problem(NamedTuple):
    layout: Layout
    queries: int  # In a shard, as are the keys.
    keys: int
    band: Band
    joins: bool  # No option but the band needs a block's positions to be consecutive.


@lru_cache(maxsize=256)
def schedule(problem: Problem, rank: int) -> Schedule:
    """The keys stop only at the distances from home at which some rank needs them."""
    size = problem.layout.ranks
    steps, travelled = [], 0
    for distance in range(1, size):
        if any(_blocks(problem, other, (other - distance) % size) for other in range(size)):
            steps.append(
                Step(distance - travelled, _blocks(problem, rank, (rank - distance) % size))
            )
            travelled = distance
    own = _blocks(problem, rank, rank)
    first = tuple(block for block in own if block.diagonal)
    return Schedule(first, tuple(steps), tuple(block for block in own if not block.diagonal))


def _blocks(problem: Problem, rank: int, source: int) -> tuple[Block, ...]:
    """Those of the queries of `rank` and the keys of `source`."""
    layout, band = problem.layout, problem.band
    rows, columns = layout.spans(rank, problem.queries), layout.spans(source, problem.keys)
    lattice = list(product(range(layout.per_rank), repeat=2))
    diagonal = {(i, j) for i, j in lattice if rank == source and i == j}
    cells = [(i, j) for i, j in lattice if (i, j) in diagonal or band.touches(rows[i], columns[j])]
    banded = {(i, j) for i, j in cells if not band.covers(rows[i], columns[j])}
    if problem.joins and cells and not (banded or diagonal):
        # Whole blocks that fill a rectangle run as one, which is faster and leaves less to add up.
        (top, left), (bottom, right) = cells[0], cells[-1]
        if cells == list(product(range(top, bottom + 1), range(left, right + 1))):
            return (Block(_run(rows, top, bottom), _run(columns, left, right), False, False),)
    return tuple(
        Block(_run(rows, i, i), _run(columns, j, j), (i, j) in banded, (i, j) in diagonal)
        for i, j in cells
    )


def _run(spans: tuple[range, ...], first: int, last: int) -> Run:
    size = len(spans[0])
    return Run(slice(first * size, (last + 1) * size), spans[first : last + 1])
