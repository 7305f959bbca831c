"""Times the CPU's kernels on all of PyTorch's threads, beside the same call on one."""

from dataclasses import dataclass

import torch

from ioattn.bench.errors import UsageError
from ioattn.bench.measure import Call, Tensors
from ioattn.bench.results import MS, SERIAL, Case
from ioattn.bench.shape import NOTE, Shape
from ioattn.bench.suites import Grid, Selection, Suite
from ioattn.bench.workload import Implementation, Implementations

#: Only the dtype and the peers count, as each call has its own size.
GRID = Grid(0, 0, (), (), torch.float32, (SERIAL,))
SHAPES = (
    Shape(8, 512, 12, 64),
    Shape(1, 2048, 16, 64, True, 4),
    Shape(1, 8192, 1, 64),
    Shape(1, 8192, 1, 64, True),
)


@dataclass(frozen=True)
class OnOneThread(Implementation):
    def bind(self, pass_name: str) -> Call:
        call = super().bind(pass_name)

        def serial() -> Tensors:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                return call()
            finally:
                torch.set_num_threads(threads)

        return serial


def suite(selection: Selection) -> Suite:
    if selection.device.type != "cpu":
        raise UsageError("the threads suite needs --device cpu")
    grid = selection.grid({"cpu": GRID})
    shapes = {x.label: x for x in SHAPES if selection.admits(x.dim, x.length, x.causal)}
    if not shapes:
        raise UsageError("--dims, --lengths and --causal leave no call of the threads suite")

    def build(case: Case) -> Implementations:
        ours = shapes[str(case["call"])].implementations(grid)["ioattn"]
        return {"ioattn": ours, SERIAL: OnOneThread(ours.workload, ours.attend)}

    return Suite(
        title=f"{torch.get_num_threads()} threads beside one, in {grid.dtype_name}",
        cases=[{"call": label} for label in shapes],
        peers=grid.peers,
        build=build,
        time_unit=MS,
        notes=[NOTE],
    )
