"""Score and mask functions written with jax.numpy mean in the kernels what they mean in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compare import BATCH, HEADS, KEYS, assert_same_passes, hiding, inputs, normal, unfused
from ioattn_jax import dot_product_attention

pytestmark = pytest.mark.usefixtures("devices")


def real_functions(s, b, h, i, j):
    waves = jnp.sin(s) * jnp.cos(j / 3) + jnp.tan(h / 4) * jnp.arctan(s) + jax.lax.erf(s)
    positive = 1 + jnp.square(s)
    logs = jnp.log(positive) - jnp.log1p(abs(s)) + jnp.log2(positive) + jax.lax.rsqrt(positive)
    powers = jnp.exp(-positive) + jnp.exp2(-h) * jnp.expm1(-positive) + positive**0.3 - s**3 / 50
    activations = jax.nn.relu(s) + jax.nn.sigmoid(s) + jax.nn.softplus(s) - jax.nn.gelu(s)
    return (waves + logs + powers + activations + jnp.sqrt(positive)) / 3


def integer_functions(s, b, h, i, j):
    steps = (i - j) // 7 + (i - j) % -5 + ((i ^ j) >> 3) - ((h << 1) & 3 | b) + jnp.sign(i - j)
    rounded = jnp.ceil(j / 4) - jnp.floor(i / 4) + jnp.round(j / 2) - (j / -8).astype(int)
    return jnp.where((i != j) & ~(j > 60) & jnp.isfinite(s), s * (i >= 2), (steps + rounded) / 9)


@pytest.mark.parametrize("score_mod", [real_functions, integer_functions])
def test_operations(score_mod):
    ours = partial(dot_product_attention, score_mod=score_mod)
    assert_same_passes(ours, partial(unfused, change=score_mod), *inputs())


def test_captured_arrays_get_gradients():
    def attend(function, name, q, k, v, table, gain):
        def score_mod(s, b, h, i, j):
            near = (2 * table)[h, jnp.clip(i - j, -8, 8)]
            return s * gain + near + table[1][-1 - b] * table[0, 3] * j / KEYS

        return function(q, k, v, **{name: score_mod})

    assert_same_passes(
        partial(attend, dot_product_attention, "score_mod"),
        partial(attend, unfused, "change"),
        *(*inputs(), normal(HEADS, 17), np.float32(0.7)),
    )


def test_mask_function():
    document = jnp.asarray(np.arange(BATCH * KEYS).reshape(BATCH, KEYS) // 25, "int8")

    def mask_mod(b, h, i, j):
        return document[b, i] == document[b, j]

    ours = partial(dot_product_attention, mask_mod=mask_mod)
    assert_same_passes(ours, partial(unfused, change=hiding(mask_mod)), *inputs())


def test_each_call_reads_the_captured_values():
    def mask_mod(b, h, i, j):
        return j < visible

    for visible in (0, 1):
        assert np.any(dot_product_attention(*inputs(), mask_mod=mask_mod)) == visible
