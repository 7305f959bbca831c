"""Check and time ioattn beside each peer that is installed."""

import argparse
import subprocess
import sys
from collections.abc import Sequence

import torch

from ioattn._native._core import MAX_HEAD_DIM
from ioattn.bench import runner
from ioattn.bench.errors import DeviceFaultError
from ioattn.bench.measure import HOST, NEW_MASK, PASS_COSTS
from ioattn.bench.results import OURS
from ioattn.bench.suites import Selection, load_suite, suite_names
from ioattn.cli import report
from ioattn.cli.device import add_device_argument, choose_device
from ioattn.cli.flags import add_output_argument, at_least

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite",
        nargs="+",
        choices=suite_names(),
        default=["dense"],
        metavar="SUITE",
        help="any of %(choices)s (default: dense)",
    )
    add(
        "--peers",
        nargs="*",
        type=str.lower,
        metavar="PEER",
        help="names from a table's columns, such as cudnn or unfused (default: all installed)",
    )
    add(
        "--passes",
        nargs="+",
        choices=[*PASS_COSTS, NEW_MASK, HOST],
        metavar="PASS",
        help="any of %(choices)s "
        "(default: the first two; for dropout, the first three, and on the CPU the third; "
        "for overhead and models, the first and the third; "
        "for decode, serve and batching, forward; "
        "for deterministic, backward; for grouped and power, the third; "
        "for functions, which alone has the last two, all, and on the CPU no backward pass)",
    )
    add(
        "--cases",
        nargs="+",
        type=str.lower,
        metavar="LABEL",
        help="only the rows of a table that have one of these labels, such as alibi or paged",
    )
    add("--dims", nargs="+", type=at_least(1, MAX_HEAD_DIM), metavar="DIM", help="head dims")
    add("--lengths", nargs="+", type=at_least(2), metavar="LENGTH", help="sequence lengths")
    add(
        "--causal",
        action=argparse.BooleanOptionalAction,
        help="default: both, where a suite has both",
    )
    add(
        "--dtype",
        choices=list(DTYPES),
        help="default: bf16 on a GPU (for dropout, fp16), fp32 on the CPU",
    )
    add_device_argument(parser)
    add_output_argument(parser, "bench-results", "SUITE")


def run(args: argparse.Namespace) -> int:
    device, dtype = choose_device(args.device), DTYPES.get(args.dtype)
    dims, lengths, passes = (
        values and list(dict.fromkeys(values)) for values in (args.dims, args.lengths, args.passes)
    )
    selection = Selection(device, dtype, dims, lengths, args.causal, passes, args.peers, args.cases)
    suites = {name: load_suite(name, selection) for name in args.suite}
    runner.require_known_peers(suites, selection)
    plans = {name: runner.plan(suites[name], selection, _command([name], args)) for name in suites}
    args.output.mkdir(parents=True, exist_ok=True)
    status = 0
    for index, (name, results) in enumerate(plans.items()):
        if index:
            print()
        path = args.output / f"{name}.json"
        try:
            try:
                runner.run(suites[name], selection, results, path)
            finally:
                if results.cells:
                    report.present(results, path)
        except DeviceFaultError as fault:
            print(f"The {name} suite ends early: {fault}", file=sys.stderr, flush=True)
            if rest := list(plans)[index + 1 :]:  # Only a new process can use the GPU again.
                command = [*_command(rest, args), "--output", str(args.output)]
                subprocess.run([sys.executable, "-m", *command], check=False)
            return 1
        failed = sum(
            any(outcome.status != "ok" for who, outcome in cell.outcomes.items() if who in OURS)
            for cell in results.cells
        )
        if failed:
            print(f"ioattn failed in {failed} of {len(results.cells)} cells.", file=sys.stderr)
            status = 1
    return status


def _command(suites: Sequence[str], args: argparse.Namespace) -> list[str]:
    """Returns the command for these suites alone. It lacks --output, as reports get published."""
    words = ["ioattn", "bench", "--suite", *suites]
    for flag in ("peers", "passes", "cases", "dims", "lengths", "dtype", "device"):
        if (value := getattr(args, flag)) is not None:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return words + {None: [], True: ["--causal"], False: ["--no-causal"]}[args.causal]
