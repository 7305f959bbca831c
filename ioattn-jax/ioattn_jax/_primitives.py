"""Expresses JAX's elementwise primitives in the operations of the library's functions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ioattn_jax._tape import Line, Tape

_SAME = {
    *(
        "abs",
        "add",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log1p",
        "sqrt",
        "sin",
        "cos",
        "tanh",
        "atan",
    ),
    *("erf", "floor", "shift_left"),
}
_RENAMED = {
    "neg": "negate",
    "sub": "subtract",
    "mul": "multiply",
    "min": "minimum",
    "max": "maximum",
    "pow": "power",
    "logistic": "sigmoid",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "and": "bit_and",
    "or": "bit_or",
    "xor": "bit_xor",
    "not": "invert",
    "shift_right_arithmetic": "shift_right",
}
#: Each takes Tape.apply, and then the operands.
_COMPOSED: dict[str, Callable[..., Line]] = {
    "gt": lambda op, a, b: op("less", b, a),
    "ge": lambda op, a, b: op("less_equal", b, a),
    "ne": lambda op, a, b: op("invert", op("equal", a, b)),
    "square": lambda op, a: op("multiply", a, a),
    "rsqrt": lambda op, a: op("divide", 1.0, op("sqrt", a)),
    "tan": lambda op, a: op("divide", op("sin", a), op("cos", a)),
    "ceil": lambda op, a: op("negate", op("floor", op("negate", a))),
    "sign": lambda op, a: op("where", op("less", 0, a), 1, op("where", op("less", a, 0), -1, a)),
    "is_finite": lambda op, a: op("less", op("abs", a), float("inf")),
    "clamp": lambda op, low, a, high: op("minimum", op("maximum", a, low), high),
}


def translate(tape: Tape, equation: JaxprEqn, operands: list[Any]) -> Line | None:
    """Returns None for a primitive that has no counterpart."""
    name, op = equation.primitive.name, tape.apply
    result: Any = equation.outvars[0].aval
    is_real = jnp.issubdtype(result.dtype, jnp.floating)
    if name in _SAME or name in _RENAMED:
        return op(_RENAMED.get(name, name), *operands)
    if name in _COMPOSED:
        return _COMPOSED[name](op, *operands)
    if name == "div" and is_real:
        return op("divide", *operands)
    if name == "integer_pow":
        return op("power", *operands, equation.params["y"])
    if name == "round" and equation.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return op("round", *operands)
    if name == "select_n" and len(operands) == 3:
        return op("where", operands[0], operands[2], operands[1])
    if name == "convert_element_type":
        return _convert(tape, operands[0], result.dtype)
    if name in ("copy", "pvary"):
        return tape.line_of(operands[0])
    return None


def _convert(tape: Tape, x: Any, dtype: Any) -> Line | None:
    if jnp.issubdtype(dtype, jnp.floating):
        return tape.apply("to_real" if dtype == jnp.float64 else "to_single", x)
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return tape.apply("to_integer", x)
    return tape.apply("to_boolean", x) if jnp.issubdtype(dtype, jnp.bool_) else None
