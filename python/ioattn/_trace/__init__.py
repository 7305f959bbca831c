"""Records what a user's score_mod or mask_mod does, in the form of the C++ library's Function.

A function runs on symbols that pass for tensors with no axes. It does so at every call, unless its
fingerprint shows that it would repeat itself. So a call reads the present value of each capture.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ioattn._torch import dispatched
from ioattn._trace.compiled import run_compiled
from ioattn._trace.fingerprint import ValueReads, fingerprint
from ioattn._trace.operations import add_methods
from ioattn._trace.symbols import BOOLEAN, INTEGER, REAL, Trace

add_methods()

_MOST_REMEMBERED = 256
#: By fingerprint, a trace's other options and its tensors' places among the fingerprint's. It is
#: None for a function that has to run every time.
_remembered: dict[tuple[Any, ...], tuple[dict[str, Any], dict[str, int]] | None] = {}


def trace(name: str, function: Callable[..., Any], like: Tensor) -> dict[str, Any]:
    """The options for `name`, which is "score_mod" or "mask_mod", in a call on `like`."""
    if not callable(function):
        raise TypeError(f"{name} is of type {type(function).__name__}; it must be a function")
    if dispatched():
        return _run(name, function, like)
    parts = [name, like.dtype, like.device, torch.is_grad_enabled()]
    tensors: list[Tensor] = []
    if not fingerprint(function, parts, tensors):
        return _run(name, function, like)
    key = tuple(parts)
    if (known := _remembered.get(key)) is not None:
        others, places = known
        return others | {option: tensors[place] for option, place in places.items()}
    if key in _remembered:
        return _run(name, function, like)

    with ValueReads() as reads:
        options = _run(name, function, like)
    ids = [id(tensor) for tensor in tensors]
    places = {option: ids.index(id(x)) for option, x in options.items() if id(x) in ids}
    others = {option: x for option, x in options.items() if option not in places}
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    # The tracer's own copies of tensors, and its reads of the host's numbers, pass the mode by.
    copies = any(isinstance(x, Tensor) for x in others.values())
    numbers = not like.is_cpu and any(x.is_cpu and x.dim() == 0 for x in tensors)
    _remembered[key] = None if reads.seen or copies or numbers else (others, places)
    return options


def _run(name: str, function: Callable[..., Any], like: Tensor) -> dict[str, Any]:
    tape = Trace(name, like)
    inputs = tape.positions()
    if name == "score_mod":
        inputs = [tape.line("score", REAL), *inputs]
    returned = run_compiled(function, tape, inputs) if tape.compiling else function(*inputs)
    if returned is None:
        wanted = "a score" if name == "score_mod" else "a boolean"
        raise TypeError(f"{name} returns None; it must return {wanted}")
    result = tape.scalar(returned)
    if name == "mask_mod" and result.kind != BOOLEAN and result.kind != INTEGER:
        raise TypeError("mask_mod returns a floating-point value; it must return a boolean")
    if name == "score_mod" and result.kind == BOOLEAN:
        raise TypeError("score_mod returns a boolean, not a score; to hide keys, use mask_mod")
    options: dict[str, Any] = {name: ";".join([*tape.lines, f"return {result.number}"])}
    if tape.integers:
        options[f"{name}_integers"] = tape.integers
    if tape.reals:
        options[f"{name}_reals"] = tape.reals
    for number, tensor in enumerate(tape.readable):
        options[f"{name}_{number}"] = tensor
    return options
