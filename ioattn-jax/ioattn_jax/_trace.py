"""Traces a score_mod or a mask_mod with JAX, and turns its jaxpr into the library's function.

Whatever does not depend on the function's arguments is left to JAX, and its results are captured.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.typing import DTypeLike

from ioattn_jax._call import Arrays
from ioattn_jax._primitives import translate
from ioattn_jax._tape import Line, Tape

_POSITIONS = "batch", "head", "query", "key"
#: JAX composes these of many primitives, whose bounds would be too loose for skipping tiles.
_WHOLE = "floor_divide", "remainder"


@dataclass(frozen=True)
class _Slice:
    """This is a captured array that has been indexed along some of its axes."""

    array: jax.Array
    indices: dict[int, Any]
    axes: tuple[int, ...]  #: These axes of the array have not been squeezed away.


def trace(
    name: str, function: Callable[..., Any], score_dtype: DTypeLike
) -> tuple[dict[str, Any], Arrays]:
    """Returns the settings and the operands for `name`, which is "score_mod" or "mask_mod"."""
    inputs = {"score": score_dtype} if name == "score_mod" else {}
    inputs |= dict.fromkeys(_POSITIONS, jnp.int32)
    # JAX caches a trace by its function, and a new function makes it read the captured values anew.
    closed = jax.make_jaxpr(lambda *scalars: function(*scalars))(
        *(jax.ShapeDtypeStruct((), dtype) for dtype in inputs.values())
    )
    results: list[Any] = closed.out_avals
    if len(results) != 1 or results[0].shape or (name == "mask_mod" and results[0].dtype != bool):
        kind = "bool" if name == "mask_mod" else "number"
        raise TypeError(f"{name} returns {results}; it must return one {kind}")

    tape = Tape()
    used = [x for equation in closed.jaxpr.eqns for x in equation.invars] + closed.jaxpr.outvars
    lines = [
        tape.write(text) if any(variable is x for x in used) else None
        for text, variable in zip(inputs, closed.jaxpr.invars, strict=True)
    ]
    (result,) = _Translator(name, tape).run(closed, lines)
    tape.apply("return", result)
    numbers: dict[str, list[Any]] = {f"{name}_integers": tape.integers, f"{name}_reals": tape.reals}
    settings = {name: ";".join(tape.lines), **{key: tuple(x) for key, x in numbers.items() if x}}
    return settings, {f"{name}_{slot}": _readable(x) for slot, x in enumerate(tape.arrays)}


def _readable(array: jax.Array) -> jax.Array:
    narrow = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize < 4
    return array.astype("int32") if narrow else array


def _name_in_jax(closed: Any) -> str | None:
    """Returns a traced function's name if the function is one of JAX's own."""
    name, _, path = closed.jaxpr.debug_info.func_src_info.partition(" at ")
    return str(name) if path.startswith(os.path.dirname(jax.__file__) + os.sep) else None


class _Translator:
    """A value is a Line, a _Slice, or a constant, which is a number or an array of JAX's."""

    def __init__(self, name: str, tape: Tape) -> None:
        self.name, self.tape = name, tape

    def run(self, closed: Any, arguments: list[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        constants = [x if jnp.ndim(x) == 0 else jnp.asarray(x) for x in closed.consts]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], constants + arguments, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        if primitive.name == "jit":
            whole = _name_in_jax(params["jaxpr"])
            if whole in _WHOLE and any(isinstance(x, Line) for x in operands):
                return [self.tape.apply(whole, *operands)]
            return self.run(params["jaxpr"], operands)
        # The library differentiates the function itself, and would ignore a user's own derivative.
        if primitive.name == "custom_jvp_call" and _name_in_jax(params["call_jaxpr"]):
            return self.run(params["call_jaxpr"], operands)

        result: Line | _Slice | None = None
        if primitive.name.startswith("custom_"):
            pass
        elif not any(isinstance(x, Line | _Slice) for x in operands):
            return self._constant(equation, operands)
        elif primitive.name in ("dynamic_slice", "slice", "squeeze"):
            result = self._index(equation, *operands)
        elif not any(
            isinstance(x, _Slice) or jnp.ndim(x) for x in operands if not isinstance(x, Line)
        ):
            result = translate(self.tape, equation, operands)
        if result is None:
            raise TypeError(
                f"{self.name} uses {primitive.name} in a way that ioattn's kernels cannot; it may "
                "apply elementwise functions to scalars, and index captured arrays with scalars"
            )
        return [result]

    def _constant(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        """A plain number stays one, since a function may capture only a few arrays."""
        primitive, avals = equation.primitive, [x.aval for x in equation.outvars]
        if not any(isinstance(x, jax.Array) for x in operands) and not getattr(
            avals[0], "shape", 1
        ):
            line = (
                translate(self.tape, equation, operands)
                if not any(map(jnp.ndim, operands))
                else None
            )
            if line is not None:
                return [line]
        results = primitive.bind(*operands, **equation.params)
        return list(results) if primitive.multiple_results else [results]

    def _index(self, equation: JaxprEqn, source: Any, *starts: Any) -> Line | _Slice | None:
        if not isinstance(source, _Slice):
            source = _Slice(jnp.asarray(source), {}, tuple(range(jnp.ndim(source))))
        params, array, indices = equation.params, source.array, dict(source.indices)
        if equation.primitive.name == "squeeze":
            axes = tuple(x for n, x in enumerate(source.axes) if n not in params["dimensions"])
            if axes:
                return _Slice(array, indices, axes)
            return self.tape.load(array, *(indices.get(axis, 0) for axis in range(array.ndim)))

        result: Any = equation.outvars[0].aval
        starts = starts or params["start_indices"]
        for axis, start, size in zip(source.axes, starts, result.shape, strict=True):
            if axis in indices or size == array.shape[axis]:
                continue
            if size != 1:
                return None
            # JAX clamps an index that is out of range.
            low = self.tape.apply("maximum", start, 0)
            indices[axis] = self.tape.apply("minimum", low, array.shape[axis] - 1)
        return _Slice(array, indices, source.axes)
