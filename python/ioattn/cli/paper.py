"""Reproduce a result of the FlashAttention paper."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from ioattn.bench import machine
from ioattn.bench.errors import UsageError
from ioattn.bench.suites.dropout import SHORTEST
from ioattn.cli import report
from ioattn.cli.device import add_device_argument, choose_device
from ioattn.cli.flags import add_output_argument, at_least
from ioattn.paper import EXPERIMENTS, context, documents, gpt2, lra_accuracy, path_256, path_x
from ioattn.paper.experiment import ExperimentContext
from ioattn.paper.tasks.packages import SUFFIXES

_TEXT = {"type": Path, "required": True, "metavar": "FILE", "help": "a text file, in UTF-8"}
_SETTING = {
    "action": argparse.BooleanOptionalAction,
    "help": "give either to run one setting (default: a run with neither, and one with both)",
}
_SEED = {"type": at_least(0, 2**62), "help": "default: 0"}
_FOLDER = {"type": Path, "metavar": "FOLDER"}
_LABELLED = "as LABEL/FILE, or as train/LABEL/FILE and test/LABEL/FILE"


def _steps(default: object) -> dict[str, Any]:
    return {"type": at_least(1), "help": f"of each model (default: {default})"}


#: An experiment's own flags become the keyword arguments of its `run`.
FLAGS: dict[str, dict[str, dict[str, Any]]] = {
    "scaling": {
        "lengths": {
            "nargs": "+",
            "type": at_least(SHORTEST),
            "metavar": "LENGTH",
            "help": "default: the powers of two from 128 to 65536",
        },
        "dropout": _SETTING,
        "padding": _SETTING,
    },
    "gpt2": {
        "text": _TEXT,
        "tokenizer": {
            "metavar": "NAME",
            "help": "a hub name, a folder or `bytes` "
            f"(default: {gpt2.TOKENIZER}; with --quick, bytes)",
        },
        "tokens": {"type": at_least(1, 2**20), "help": f"in a step (default: {gpt2.FULL.tokens})"},
        "steps": {"type": at_least(1), "help": f"of each loss curve (default: {gpt2.FULL.steps})"},
    },
    "context": {
        "text": {**_TEXT, "metavar": "PATH", "help": "a text file in UTF-8, or a folder of them"},
        "suffixes": {
            "nargs": "+",
            "metavar": "SUFFIX",
            "help": f"of the files to read in a folder (default: {' '.join(SUFFIXES)})",
        },
        "steps": _steps(f"one pass, up to {context.FULL.most_steps}"),
        "seed": {"type": at_least(0, 2**63 - 1), "help": "default: both 0 and 1"},
    },
    "documents": {
        "folder": {**_FOLDER, "required": True, "help": f"text files in UTF-8, {_LABELLED}"},
        "lengths": {
            "nargs": "+",
            "type": at_least(1, 2**16),
            "metavar": "BYTES",
            "help": "default: 256 1024 4096",
        },
        "steps": _steps(documents.FULL.steps),
        "seed": _SEED,
    },
    "lra-accuracy": {
        "tasks": {
            "nargs": "+",
            "choices": list(lra_accuracy.FULL),
            "help": "default: the generated ones, and those whose folder is given",
        },
        "imdb": {**_FOLDER, "help": f"IMDb's reviews for text, {_LABELLED}"},
        "cifar": {**_FOLDER, "help": f"CIFAR-10's pictures for image, {_LABELLED}"},
        "steps": _steps("by task"),
        "seed": _SEED,
    },
    "path-x": {"steps": _steps(path_x.RECIPE.steps), "seed": _SEED},
    "path-256": {"steps": _steps(path_256.RECIPE.steps), "seed": _SEED},
    "long-range": {"seed": _SEED},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    experiments = parser.add_subparsers(dest="experiment", required=True, title="experiments")
    for name, module in EXPERIMENTS.items():
        own = experiments.add_parser(name, help=module.__doc__, description=module.__doc__)
        for flag, options in FLAGS.get(name, {}).items():
            own.add_argument(f"--{flag}", **options)
        own.add_argument(
            "--quick",
            action="store_const",
            const=True,
            help="tiny sizes, which take seconds and prove nothing; the CPU always runs these",
        )
        add_device_argument(own)
        add_output_argument(own, "paper-results", name)


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    if device.type == "cpu" and not args.quick:
        print("The full sizes need a GPU, so this run is --quick.", file=sys.stderr)
        args.quick = True
    args.output.mkdir(parents=True, exist_ok=True)
    # A quick run must not replace the results of a full one.
    path = args.output / f"{args.experiment}{'-quick' if args.quick else ''}.json"
    ctx = ExperimentContext(
        device, bool(args.quick), machine.begin_run(device, _command(args)), path
    )
    flags = {name: getattr(args, name) for name in FLAGS.get(args.experiment, ())}
    try:
        EXPERIMENTS[args.experiment].run(ctx, **flags)
        ctx.results.complete = True
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"the GPU ran out of memory. The full sizes need 80 GB, and --quick little. {error}"
        ) from error
    finally:
        if ctx.save():
            report.present(ctx.results, path)
    ctx.checkpoints.retire()
    if ctx.failures:
        print(f"ioattn failed in {ctx.failures} cases.", file=sys.stderr)
    return 1 if ctx.failures else 0


def _command(args: argparse.Namespace) -> list[str]:
    """The command lacks --output and the folders of files, as results get published."""
    words = ["ioattn", "paper", args.experiment]
    for name, value in vars(args).items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None and name not in ("command", "experiment", "output"):
            values = value if isinstance(value, list) else [value]
            words += [f"--{name}", *(Path(str(v)).name if _is_local(v) else str(v) for v in values)]
    return words


def _is_local(value: object) -> bool:
    return isinstance(value, Path) or Path(str(value)).is_absolute()
