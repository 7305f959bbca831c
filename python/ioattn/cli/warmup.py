"""Compile every GPU kernel that a model can reach, into the kernel cache."""

import argparse
import json
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch

import ioattn
from ioattn._native import _core
from ioattn._warmup import keywords_by_layer
from ioattn.bench import machine
from ioattn.bench.errors import UsageError
from ioattn.cli.bench import DTYPES
from ioattn.cli.device import add_device_argument, choose_device

NAMED_DTYPES = DTYPES | {"e4m3": torch.float8_e4m3fn}
#: The keywords of ioattn.warmup that are flags, and what each says of the model's calls.
SWITCHES = {
    "window": "a window with a left bound",
    "mask": "a boolean mask",
    "block_mask": "a BlockMask",
    "alibi": "ALiBi slopes",
    "softcap": "a softcap",
    "sinks": "sinks",
    "dropout": "dropout",
    "allow_tf32": "allow_tf32",
    "fp8_inputs": "q, k and v in e4m3",
    "allow_fp8": "allow_fp8",
    "training": "a backward pass",
    "deterministic": "deterministic gradients",
    "unaligned": "keys or values whose rows do not start on 16 bytes",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="a transformers config.json; flags override it")
    add("--dtype", choices=list(DTYPES), help="that of the queries")
    add("--dim", type=int, help="the head dim")
    add("--v-dim", type=int, help="the values' head dim (default: the same)")
    add("--cache-dtype", choices=list(NAMED_DTYPES), help="e4m3 for an 8-bit cache")
    add("--bias", choices=list(DTYPES), help="calls may have a bias of this dtype")
    for name, meaning in SWITCHES.items():
        add(
            f"--{name.replace('_', '-')}",
            action=argparse.BooleanOptionalAction,
            help=f"calls may have {meaning}",
        )
    add_device_argument(parser)


def run(args: argparse.Namespace) -> int:
    config = _read_config(args.config) if args.config else None
    given = {name: getattr(args, name) for name in ("dim", "v_dim", *SWITCHES)} | {
        name: NAMED_DTYPES.get(getattr(args, name)) for name in ("dtype", "cache_dtype", "bias")
    }
    device = choose_device(args.device)
    began, compiled, found = time.perf_counter(), 0, 0
    try:
        for keywords in _layers(config, given, device):
            counts = ioattn.warmup(device=device, **keywords)
            compiled, found = compiled + counts.compiled, found + counts.from_disk
            print(f"{_describe(keywords)}: {counts.kernels} kernels", flush=True)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from error
    except RuntimeError as error:
        print(f"ioattn warmup: error: {error}", file=sys.stderr)
        return 1
    if device.type == "cpu":
        print("The CPU's kernels are built in, so there is nothing to compile.")
        return 0
    directory = _core.system_info().cache_directory
    if compiled and not os.access(directory, os.W_OK):
        raise UsageError("the kernels were not kept; set IOATTN_CACHE_DIR to a writable folder")
    print(
        f"For {machine.device_name(device)}, {compiled} were compiled and {found} found, in "
        f"{time.perf_counter() - began:.1f} s."
    )
    print(f"They are in {directory}")
    return 0


def _layers(config: object, given: dict[str, Any], device: torch.device) -> list[dict[str, Any]]:
    """A warning gets one line, without Python's file name and source."""
    with warnings.catch_warnings(record=True) as caught:
        layers = keywords_by_layer(config, given, device)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"ioattn warmup: warning: {message}", file=sys.stderr)
    return layers


def _describe(keywords: dict[str, Any]) -> str:
    """As the flags that would warm the same kernels. Only a config gives a mask_mod."""
    names = {dtype: name for name, dtype in NAMED_DTYPES.items()}
    words = []
    for name, value in keywords.items():
        if value and name != "mask_mod" and (name, value) != ("v_dim", keywords["dim"]):
            flag = f"--{name.replace('_', '-')}"
            words.append(flag if value is True else f"{flag} {names.get(value, value)}")
    return " ".join(words) + (", and for a packed row" if "mask_mod" in keywords else "")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"--config: {path} is not JSON ({error})") from error
    if not isinstance(config, dict):
        raise UsageError(f"--config: {path} must hold a JSON object")
    return config
