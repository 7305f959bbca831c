"""Checks arguments while a call is traced, and puts them into the form that the handler takes.

The library checks the rest, such as the range of a number, when the call runs.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

_FLOATS = "float16", "bfloat16", "float32", "float64"
#: These are the C interface's IOATTN_ANCHOR constants.
_ANCHORS = {"end": 1, "length": 2, "start": 3}


def check_inputs(q: Array, k: Array, v: Array) -> None:
    shapes = f"query is {q.shape}, key {k.shape} and value {v.shape}"
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"{shapes}; they must be (batch, queries, heads, dim), (batch, keys, kv_heads, dim) "
            "and (batch, keys, kv_heads, v_dim)"
        )
    if k.shape[-2] and q.shape[-2] % k.shape[-2]:
        raise ValueError(f"{shapes}; the query's heads must be a multiple of the key's")
    if not q.dtype == k.dtype == v.dtype or q.dtype.name not in _FLOATS:
        raise ValueError(
            f"query is {q.dtype}, key {k.dtype} and value {v.dtype}; they must share one of "
            + ", ".join(_FLOATS)
        )


def with_rank(name: str, given: ArrayLike, rank: int) -> Array:
    """Adds leading axes of 1."""
    x = jnp.asarray(given)
    if x.ndim > rank:
        raise ValueError(f"{name} is {x.shape}; it must have at most {rank} axes")
    return x.reshape((1,) * (rank - x.ndim) + x.shape)


def broadcastable(name: str, given: ArrayLike, shape: Sequence[int | None]) -> Array:
    """An extent of None is left for the library to check. The array is never expanded."""
    x = with_rank(name, given, len(shape))
    if any(
        want is not None and has not in (1, want) for has, want in zip(x.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} is {jnp.shape(given)}; it must broadcast to {tuple(shape)}")
    return x


def boolean(name: str, x: Array) -> Array:
    if x.dtype != bool:
        raise ValueError(f"{name} is {x.dtype}; it must be bool")
    return x


def integers(name: str, given: ArrayLike, length: int | None = None) -> Array:
    x = jnp.asarray(given)
    if x.ndim != 1 or length not in (None, len(x)) or x.dtype.name not in ("int32", "int64"):
        shape = "have one axis" if length is None else f"have the shape ({length},)"
        raise ValueError(f"{name} is {x.dtype} {x.shape}; it must be int32 or int64, and {shape}")
    return x


def addend(x: Array, q: Array) -> Array:
    """What is added to the scores has q's dtype, or float32."""
    return x if x.dtype == q.dtype else x.astype(jnp.promote_types(q.dtype, "float32"))


def pair(names: tuple[str, str], given: Any) -> dict[str, int]:
    """One number stands for both, and None for a setting that is left out."""
    both = given if isinstance(given, Sequence) else (given, given)
    return {name: operator.index(x) for name, x in zip(names, both, strict=True) if x is not None}


def block_settings(block_size: int | tuple[int, int]) -> dict[str, int]:
    """The C interface would take a size of zero for its default."""
    sizes = pair(("query_block", "key_block"), block_size)
    if 0 in sizes.values():
        raise ValueError(f"block_size is {block_size}; it must be at least 16")
    return sizes


def anchor_settings(anchor: str | int) -> dict[str, int]:
    if not isinstance(anchor, str):
        return {"anchor": _ANCHORS["start"], "anchor_position": operator.index(anchor)}
    if anchor not in _ANCHORS:
        raise ValueError(f"anchor is {anchor!r}; it must be 'start', 'end', 'length' or an integer")
    return {"anchor": _ANCHORS[anchor]}
