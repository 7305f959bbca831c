"""The options as arguments of an operator.

Saved programs hold the operators' schemas, so an argument is only ever appended, with a default
that keeps those programs' meaning. Nor can an operator gain a result, and each argument costs every
call some time. So each operator has an extended twin, which serves the calls with functions or
return_max. PyTorch allows an operator 64 arguments, so mask_mod's tensors share one. Those of
score_mod cannot, as torch.func gives no gradient to a tensor in a list.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from ioattn._ops.options import CAPTURED, Options, without


class _Argument(NamedTuple):
    kind: str
    name: str
    off: object = None
    default: str | None = None  # As the schema spells it.


_TENSORS = (
    *("bias", "sinks", "alibi_slopes", "mask", "dropout_seed", "kv_lengths"),
    *("cu_seqlens_q", "cu_seqlens_k", "blocks", "prepared"),
)
_ARGUMENTS = (
    _Argument("float?", "scale"),
    _Argument("bool", "causal", False),
    _Argument("SymInt?", "anchor"),
    _Argument("bool", "deterministic", False),
    _Argument("float", "dropout_p", 0.0),
    _Argument("int", "query_block", 0),
    _Argument("int", "key_block", 0),
    _Argument("SymInt?", "left"),
    _Argument("SymInt?", "right"),
    _Argument("float?", "softcap"),
    _Argument("bool", "allow_tf32", False),
    *(_Argument("Tensor?", name) for name in _TENSORS),
    _Argument("str?", "anchor_name", default='"end"'),
    _Argument("int[]?", "sparse_shape", default="None"),
)
_EXTENSIONS = (
    _Argument("bool?", "return_max"),
    *(_Argument("Tensor?", name) for name in ("full_blocks", "full_prepared")),
    *(
        _Argument(kind, name)
        for function in CAPTURED
        for kind, name in (
            ("str?", function),
            ("SymInt[]?", f"{function}_integers"),
            ("float[]?", f"{function}_reals"),
        )
    ),
    *(_Argument("Tensor?", name) for name in CAPTURED["score_mod"]),
    _Argument("Tensor[]", "mask_mod_tensors"),
)


def _schema(arguments: Sequence[_Argument]) -> str:
    return ", ".join(
        f"{kind} {name}" + (f"={default}" if default else "")
        for kind, name, _, default in arguments
    )


OPTION_COUNT = len(_ARGUMENTS)
OPTION_NAMES = tuple(argument.name for argument in (*_ARGUMENTS, *_EXTENSIONS))
OPTIONS_SCHEMA = _schema(_ARGUMENTS)
_OFF = {argument.name: argument.off for argument in _ARGUMENTS}


def with_extensions(schema: str) -> str:
    """A list of tensors can have no default, and so neither can the arguments before it."""
    return f"{re.sub('=[^,]+', '', schema)}, {_schema(_EXTENSIONS)}"


def is_extended(options: Options) -> bool:
    return "score_mod" in options or "mask_mod" in options or "return_max" in options


def flatten(options: Options, always_extended: bool = False) -> list[Any]:
    flat = [options.get(name, off) for name, off in _OFF.items()]
    if always_extended or is_extended(options):
        listed = [options.get(name) for name in CAPTURED["mask_mod"] if name in options]
        given = {**options, "mask_mod_tensors": listed}
        flat += [given.get(name) for name in OPTION_NAMES[OPTION_COUNT:]]
    return flat


def unflatten(arguments: Sequence[Any]) -> Options:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    named = {"anchor_name": "end", **dict(zip(OPTION_NAMES, arguments, strict=False))}
    named.update(zip(CAPTURED["mask_mod"], named.pop("mask_mod_tensors", ()), strict=False))
    options = cast(Options, {name: value for name, value in named.items() if value is not None})
    return without(options, "anchor_name") if "anchor" in options else options
