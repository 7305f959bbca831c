"""dot_product_attention has the signature and the meaning of jax.nn's."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compare import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    assert_close,
    assert_same_passes,
    hiding,
    inputs,
    normal,
    unfused,
    with_gradients,
)
from ioattn_jax import dot_product_attention

pytestmark = pytest.mark.usefixtures("devices")

BOTH = dot_product_attention, jax.nn.dot_product_attention
OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.4},
    "window": {"local_window_size": (5, 9)},
    "symmetric window": {"local_window_size": 3},
    "mask": {"mask": normal(BATCH, 1, QUERIES, KEYS) > 0},
    "lengths": {
        "is_causal": True,
        "query_seq_lengths": np.int32([20, 37]),
        "key_value_seq_lengths": np.int32([KEYS + 5, 9]),
    },
}


def test_parameters_start_with_jaxs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in BOTH
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("name", OPTIONS)
def test_option(name):
    assert_same_passes(*(partial(f, **OPTIONS[name]) for f in BOTH), *inputs())


@pytest.mark.parametrize("shape", [(BATCH, HEADS, QUERIES, KEYS), (HEADS, 1, KEYS)], ids=str)
def test_bias_and_its_gradient(shape):
    assert_same_passes(*BOTH, *inputs(), normal(*shape))


def test_a_traced_scale_and_its_gradient():
    functions = (lambda q, k, v, scale, f=f: f(q, k, v, scale=scale) for f in BOTH)
    assert_same_passes(*functions, *inputs(), np.float32(0.3))


def test_residual_without_a_batch_axis_or_jit():
    arguments = [x[0] for x in inputs()]
    ours, theirs = (partial(f, return_residual=True) for f in BOTH)
    assert_close(ours(*arguments), jax.jit(theirs)(*arguments))
    assert not jax.grad(lambda q: ours(q, *arguments[1:])[1].sum())(arguments[0]).any()


@pytest.mark.parametrize(
    ("dtype", "dim"), [("bfloat16", 128), pytest.param("float16", 64, marks=pytest.mark.exhaustive)]
)
def test_16_bits_err_at_most_twice_as_much_as_unfused_attention(dtype, dim):
    narrow = [x.astype(jnp.dtype(dtype)) for x in inputs(queries=200, keys=300, dim=dim)]
    reference = partial(unfused, change=hiding(lambda b, h, i, j: j <= i))

    def passes(function, arguments):
        both = jax.jit(with_gradients(lambda *x: function(*x).astype(dtype)))
        return [np.float32(x) for x in both(*arguments)]

    ours = passes(partial(dot_product_attention, is_causal=True), narrow)
    theirs, exact = passes(reference, narrow), passes(reference, map(np.float32, narrow))
    for x, y, truth in zip(ours, theirs, exact, strict=True):
        assert np.abs(x - truth).max() <= 2 * np.abs(y - truth).max()


def test_padding_may_hold_anything():
    lengths = np.int32([20, 0])
    attend = partial(
        dot_product_attention, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )
    passes, clean, dirty = jax.jit(with_gradients(attend)), inputs(), inputs()
    for x in dirty:
        x[0, 20:] = x[1] = np.nan
    assert_close(passes(*dirty), passes(*clean))


def test_a_query_that_sees_no_key_gives_zeros():
    out, lse = dot_product_attention(*inputs(), mask=False, return_residual=True)
    assert not np.any(out)
    assert np.isneginf(lse).all()


@pytest.mark.parametrize("empty", [{"queries": 0}, {"keys": 0}], ids=str)
def test_empty_axes(empty):
    assert not any(map(np.any, jax.jit(with_gradients(dot_product_attention))(*inputs(**empty))))
