"""Joins the two passes into one differentiable function."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal

from ioattn_jax._call import Arrays, Settings, varying_as
from ioattn_jax._vmap import mappable_call

#: These are the backward pass's operands but for dout, and the names that need gradients as keys.
_Saved = tuple[Arrays, dict[str, None]]


@partial(jax.jit, static_argnums=(0, 1))
def attend(settings: Settings, wanted: tuple[str, ...], operands: Arrays) -> Arrays:
    """Returns the `wanted` results of the forward pass, of which only `out` has a gradient."""
    # Within shard_map, the transpose of this cast sums a shared operand's gradient over shards.
    results: Arrays = _attend(settings, wanted, varying_as(operands, operands))
    return {name: x if name == "out" else jax.lax.stop_gradient(x) for name, x in results.items()}


def _forward(
    settings: Settings, wanted: tuple[str, ...], primals: dict[str, CustomVJPPrimal]
) -> tuple[Arrays, _Saved]:
    operands = {name: primal.value for name, primal in primals.items()}
    learned = [
        name
        for name, primal in primals.items()
        if primal.perturbed and jnp.issubdtype(primal.value.dtype, jnp.floating)
    ]
    if "alibi_slopes" in learned:
        raise NotImplementedError(
            "alibi_slopes get no gradient; pass them through jax.lax.stop_gradient, or learn them "
            "in a score_mod"
        )
    kept = ("out", "lse", "lse_rest") if _needs_rest(settings, operands) else ("out", "lse")
    results = mappable_call(settings, tuple(dict.fromkeys(kept + wanted)), operands)
    saved = operands | {name: results[name] for name in kept}
    names = dict.fromkeys(name for name in learned if not name.startswith("mask_mod"))
    return {name: results[name] for name in wanted}, (saved, names)


def _needs_rest(settings: Settings, operands: Arrays) -> bool:
    """Rounding the LSE matters in 32 bits or more, and where a whole row's scores may be huge."""
    return operands["q"].dtype.itemsize > 2 or "bias" in operands or "score_mod" in dict(settings)


def _backward(
    settings: Settings, wanted: tuple[str, ...], saved: _Saved, cotangents: dict[str, Any]
) -> tuple[dict[str, jax.Array | None]]:
    operands, learned = saved
    gradients = {}
    if not isinstance(cotangents["out"], jax.custom_derivatives.SymbolicZero):
        names = tuple(f"d{name}" for name in dict.fromkeys(["q", "k", "v", *learned]))
        gradients = mappable_call(settings, names, operands | {"dout": cotangents["out"]})
    inputs = operands.keys() - {"out", "lse", "lse_rest"}
    return ({name: gradients.get(f"d{name}") for name in inputs},)


_attend = jax.custom_vjp(mappable_call, nondiff_argnums=(0, 1))
_attend.defvjp(_forward, _backward, symbolic_zeros=True)
