"""The options that ioattn adds to jax.nn's agree with unfused attention."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compare import (
    HEADS,
    KEYS,
    KV_HEADS,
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

SLOPES = np.float32([0.5, 0.25, 0.1, 0.01])
LENGTHS = np.int32([50, 61])
BLOCKS = np.array([[1, 0, 1], [0, 1, 0], [1, 1, 0]], bool)
#: Each case has the options, and a score_mod that does the same.
CASES = {
    "softcap and ALiBi": (
        {"softcap": 1.5, "alibi_slopes": SLOPES, "anchor": 3, "deterministic": True},
        lambda s, b, h, i, j: 1.5 * jnp.tanh(s / 1.5) - jnp.array(SLOPES)[h] * abs(i + 3 - j),
    ),
    "anchor at the end": (
        {"local_window_size": (None, 0), "anchor": "end"},
        hiding(lambda b, h, i, j: j <= i + KEYS - QUERIES),
    ),
    "anchor at the length": (
        {"is_causal": True, "anchor": "length", "key_value_seq_lengths": LENGTHS},
        hiding(lambda b, h, i, j: j <= i + jnp.array(LENGTHS)[b] - QUERIES),
    ),
    "block mask": (
        {"block_mask": BLOCKS, "block_size": (16, 32)},
        hiding(lambda b, h, i, j: jnp.array(BLOCKS)[i // 16, j // 32]),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_option(name):
    options, change = CASES[name]
    ours, reference = partial(dot_product_attention, **options), partial(unfused, change=change)
    assert_same_passes(ours, reference, *inputs())


def test_sinks_and_wider_values():
    q, k, _ = inputs()
    assert_same_passes(
        lambda q, k, v, sinks: dot_product_attention(q, k, v, sinks=sinks),
        lambda q, k, v, sinks: unfused(q, k, v, sinks=sinks),
        *(q, k, normal(2, KEYS, KV_HEADS, 24), normal(HEADS)),
    )


def test_packed_sequences():
    offsets = {"cu_seqlens_q": np.int32([0, 10, QUERIES]), "cu_seqlens_k": np.int32([0, 45, KEYS])}
    mask = (np.arange(QUERIES)[:, None] < 10) == (np.arange(KEYS) < 45)
    assert_same_passes(
        partial(dot_product_attention, **offsets),
        partial(jax.nn.dot_product_attention, mask=mask),
        *(x[0] for x in inputs()),
    )


def test_return_max():
    q, k, v = inputs()
    _, largest = dot_product_attention(q, k, v, scale=1, return_max=True)
    assert_close(largest, np.einsum("bihd,bjhd->bihj", q, k.repeat(2, axis=2)).max(-1))


def test_dropout_drops_the_same_weights_in_both_passes():
    q, k, v = inputs()
    attend = partial(dot_product_attention, dropout_p=0.25, dropout_rng=jax.random.key(0))
    # Values that are the identity matrix make the output the weights.
    identity = np.tile(np.eye(KEYS, dtype="float32")[:, None], (2, 1, KV_HEADS, 1))
    kept = np.array(attend(q, k, identity)) != 0
    assert abs(kept.mean() - 0.75) < 0.02
    assert (kept != (attend(q, k, identity, dropout_rng=jax.random.key(1)) != 0)).any()

    def reference(q, k, v):
        weights = unfused(q, k, identity) * kept / 0.75
        return jnp.einsum("bihj,bjhd->bihd", weights, v.repeat(2, axis=2))

    assert_same_passes(attend, reference, q, k, v)


def test_float64(devices):
    if devices[0].platform != "cpu":
        pytest.skip("float64 runs only on the CPU")
    with jax.enable_x64():
        arguments = [np.float64(x) for x in inputs()]
        both = (jax.jit(with_gradients(f))(*arguments) for f in (dot_product_attention, unfused))
        assert_close(*both, tolerance=1e-13)
