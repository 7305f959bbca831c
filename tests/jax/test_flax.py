"""Flax's attention layers switch to ioattn with one argument."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

from compare import assert_close, assert_same_passes, normal
from ioattn_jax import flax_attention

pytestmark = pytest.mark.usefixtures("devices")

SWITCH = {"attention_fn": flax_attention}


def test_linen_with_two_batch_axes_and_a_float_mask():
    x = normal(2, 3, 20, 32)
    mask = linen.make_causal_mask(x[:, :1, :, 0])
    ours, theirs = (linen.MultiHeadAttention(4, **options) for options in (SWITCH, {}))
    assert_same_passes(
        lambda weights, x: ours.apply(weights, x, mask=mask),
        lambda weights, x: theirs.apply(weights, x, mask=mask),
        *(jax.jit(ours.init)(jax.random.key(0), x), x),
    )


def nnx_layer(**options):
    def weights(key, shape, dtype):
        return jax.numpy.asarray(normal(*shape) / 6)

    return nnx.MultiHeadAttention(4, 32, kernel_init=weights, rngs=nnx.Rngs(0), **options)


@pytest.mark.exhaustive
def test_nnx_trains_and_decodes():
    x = normal(2, 3, 32)
    ours, theirs = (nnx_layer(num_kv_heads=2, decode=False, **o) for o in (SWITCH, {}))
    assert_same_passes(lambda x: ours(x, is_causal=True), lambda x: theirs(x, is_causal=True), x)
    ours.init_cache(x.shape)
    step = nnx.jit(lambda layer, token: layer(token, decode=True))
    steps = [step(ours, x[:, i : i + 1]) for i in range(3)]
    assert_close(np.concatenate(steps, axis=1), jax.jit(lambda x: theirs(x, is_causal=True))(x))


def test_dropout():
    x = normal(2, 3, 32)
    layer = nnx_layer(dropout_rate=0.5, broadcast_dropout=False, decode=False, **SWITCH)
    run = nnx.jit(lambda layer, off: layer(x, deterministic=off), static_argnums=1)
    assert not np.array_equal(run(layer, False), run(layer, False))
    assert np.array_equal(run(layer, True), run(layer, True))


def test_what_cannot_be_served_is_named():
    x, key = normal(2, 3, 32), jax.random.key(0)
    for options, call, name in (
        ({"dropout_rate": 0.1, "deterministic": False}, {}, "broadcast_dropout=False"),
        ({}, {"sow_weights": True}, "sow_weights"),
    ):
        layer = linen.MultiHeadAttention(4, **options, **SWITCH)
        with pytest.raises(NotImplementedError, match=name):
            jax.eval_shape(lambda layer=layer, call=call: layer.init(key, x, **call))
