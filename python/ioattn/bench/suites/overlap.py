"""Times a step of ring attention while another kernel holds multiprocessors, as NCCL's do."""

from dataclasses import dataclass, replace

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.measure import DEVICE_TIME, Call, Tensors, spin
from ioattn.bench.results import ALONE, Case
from ioattn.bench.suites import Grid, Selection, Suite, dense
from ioattn.bench.workload import Implementation, Implementations

GRIDS = {"cuda": Grid(8192, 32, (128,), (4096, 8192), torch.bfloat16, (ALONE,), fixed_heads=True)}
HELD = 8  # This many multiprocessors are held.
SHARE = 0.9  # They are held for this share of the time that the step takes alone.
HEAD_START = 20_000  # In so many cycles, the other kernel gets its multiprocessors first.


@dataclass(frozen=True)
class Step(Implementation):
    """Runs beside the softmax of a few long rows, which takes a block for each, and awaits it."""

    held: int = 0

    def bind(self, pass_name: str) -> Call:
        call, device = super().bind(pass_name), self.workload.grad.device
        rows = torch.zeros(self.held, _columns_to_last(call, device), device=device)
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]

        def step() -> Tensors:
            side.wait_stream(main)
            with torch.cuda.stream(side):
                rows.softmax(1)
            spin(HEAD_START)
            results = call()
            main.wait_stream(side)
            return results

        return step


def _columns_to_last(call: Call, device: torch.device) -> int:
    """Returns the length of the rows whose softmax takes SHARE of the call's time."""
    sample = torch.zeros(HELD, 1 << 22, device=device)

    def time_of(timed: Call) -> float:
        timed()
        return DEVICE_TIME.time_round(timed, device)

    ratio = time_of(call) / time_of(lambda: {"out": sample.softmax(1)})
    return round(SHARE * ratio * sample.shape[1] / 1024) * 1024 + 1024


def suite(selection: Selection) -> Suite:
    if selection.device.type != "cuda":
        raise UsageError("the overlap suite needs a GPU")
    grid = selection.grid(GRIDS)

    def build(case: Case) -> Implementations:
        ours = dense.implementations(grid.problem_of(case), dense.is_causal(case))["ioattn"]
        alone = Step(ours.workload, ours.attend)
        return {"ioattn": replace(alone, held=HELD), ALONE: alone}

    note = f"Another kernel holds {HELD} multiprocessors for {SHARE:.0%} of {ALONE}'s time."
    return replace(dense.sweep("A step of the ring", grid, selection), build=build, notes=[note])
