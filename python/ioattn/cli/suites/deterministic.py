"""The dense grid's backward pass with deterministic=True, beside ioattn's default."""

from dataclasses import replace
from functools import partial

from ioattn.cli.results import DEFAULT, Case
from ioattn.cli.suites import Selection, Suite, dense
from ioattn.cli.trial import Contender


def suite(selection: Selection) -> Suite:
    grid = replace(dense.grid_for(selection), peers=[DEFAULT])
    swept = dense.sweep("Deterministic attention", grid, selection)

    def build(case: Case) -> dict[str, Contender]:
        default = swept.build(case)["ioattn"]
        ours = replace(default, attend=partial(default.attend, deterministic=True))
        return {"ioattn": ours, DEFAULT: default}

    return replace(
        swept,
        build=build,
        passes=["backward"],
        notes=[f"ioattn has deterministic=True, and {DEFAULT} is ioattn without it."],
    )
