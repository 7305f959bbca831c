"""Makes one call of XLA's handler, whose buffers and attributes have the C interface's names."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ioattn_jax._library import TARGET

Arrays = dict[str, Array]
#: The options that are no arrays, as names and values. They can be hashed, as jit needs.
Settings = tuple[tuple[str, Any], ...]


def call(settings: Settings, wanted: tuple[str, ...], operands: Arrays) -> Arrays:
    """Returns the `wanted` results. The pass is the backward one if the operands include `dout`."""
    types = [_type_of(name, operands) for name in wanted]
    attributes = {name: _attribute(value) for name, value in settings}
    results = jax.ffi.ffi_call(TARGET, types)(
        *operands.values(), buffers=" ".join([*operands, *wanted]), **attributes
    )
    placed = {name: _placed(name, x, operands) for name, x in zip(wanted, results, strict=True)}
    return varying_as(operands, placed)


def varying_as(models: Arrays, arrays: Arrays) -> Arrays:
    """Within shard_map, marks the arrays as varying over each mesh axis that any model does."""
    axes = frozenset[str]().union(*map(_varying, models.values()))
    return {
        name: jax.lax.pcast(x, tuple(missing), to="varying")
        if (missing := sorted(axes - _varying(x), key=str))
        else x
        for name, x in arrays.items()
    }


def _varying(array: Array) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _placed(name: str, result: Array, operands: Arrays) -> Array:
    """On a mesh with explicit axes, `out` is sharded as q is, and a gradient as its operand is."""
    model = operands.get("q" if name == "out" else name.removeprefix("d"))
    if model is None or not any(jax.typeof(model).sharding.spec):
        return result
    placed: Array = jax.sharding.reshard(result, jax.typeof(model).sharding)
    return placed


def _type_of(result: str, operands: Arrays) -> jax.ShapeDtypeStruct:
    q = operands["q"]
    *batch, queries, heads, _ = q.shape
    if result == "out":
        return jax.ShapeDtypeStruct((*batch, queries, heads, operands["v"].shape[-1]), q.dtype)
    if result in ("lse", "lse_rest", "max_scores"):
        return jax.ShapeDtypeStruct((*batch, heads, queries), jnp.promote_types(q.dtype, "float32"))
    primal = operands[result.removeprefix("d")]
    return jax.ShapeDtypeStruct(primal.shape, primal.dtype)


def _attribute(value: Any) -> Any:
    """The handler takes numbers of 64 bits, whether or not JAX's arrays have them."""
    if isinstance(value, bool | str):
        return value
    return np.array(value) if isinstance(value, tuple) else np.array(value)[()]
