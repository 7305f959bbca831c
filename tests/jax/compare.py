"""Makes inputs, and compares two functions' results and gradients."""

import jax
import jax.numpy as jnp
import numpy as np

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, DIM = 2, 37, 70, 4, 2, 16


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def inputs(*leading, queries=QUERIES, keys=KEYS, dim=DIM):
    leading = leading or (BATCH,)
    return (
        normal(*leading, queries, HEADS, dim),
        normal(*leading, keys, KV_HEADS, dim, seed=1),
        normal(*leading, keys, KV_HEADS, dim, seed=2),
    )


def with_gradients(function):
    """The new function returns the output, and then the gradient of each argument."""

    def both(*arguments):
        out, pull = jax.vjp(function, *arguments)
        return out, *pull(jnp.asarray(normal(*out.shape, seed=3), out.dtype))

    return both


def assert_close(found, expected, tolerance=3e-5):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        scale = max(1, np.abs(y).max(initial=0, where=np.isfinite(y)))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_same_passes(function, reference, *arguments):
    assert_close(*(jax.jit(with_gradients(f))(*arguments) for f in (function, reference)))


def unfused(q, k, v, change=lambda s, b, h, i, j: s, sinks=None):
    """`change` is a score_mod, which here gets whole arrays."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    scores = change(scores, *jnp.indices(scores.shape, sparse=True))
    if sinks is not None:
        column = jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
        scores = jnp.concatenate([scores, column], axis=-1)
    return jnp.einsum("bhij,bjhd->bihd", jax.nn.softmax(scores)[..., : k.shape[1]], v)


def hiding(mask_mod):
    return lambda s, b, h, i, j: jnp.where(mask_mod(b, h, i, j), s, -jnp.inf)
