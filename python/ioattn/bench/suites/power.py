"""Times training passes back to back for about a second, which holds a GPU at its power limit."""

from dataclasses import replace

from ioattn.bench.measure import Timing
from ioattn.bench.results import FASTEST
from ioattn.bench.suites import Selection, Suite, grouped

LENGTHS = {"cuda": 8192, "cpu": 256}
CALLS = {"cuda": 160, "cpu": 4}  # A round has this many.


def suite(selection: Selection) -> Suite:
    kind = selection.device.type
    brief = grouped.suite(replace(selection, lengths=selection.lengths or [LENGTHS[kind]]))
    return replace(
        brief,
        versus=(FASTEST,),
        timing=Timing(CALLS[kind], rounds=3, wall_clock=True),
        notes=[f"Each round times {CALLS[kind]} calls by the wall clock."],
    )
