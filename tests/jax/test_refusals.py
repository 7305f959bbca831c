"""A call that cannot be served raises, and names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compare import inputs, normal
from ioattn_jax import dot_product_attention

pytestmark = pytest.mark.usefixtures("devices")

Q, K, V = inputs()
OFFSETS = np.int32([0, 5])


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": K[:1]}, "they must be .batch, queries"),
        ({"query": Q[:, :, :3]}, "multiple of the key's"),
        ({"query": Q[None]}, "query is .* at most 4 axes"),
        ({"value": np.float16(V)}, "must share one of"),
        ({"mask": normal(1, 1)}, "mask is float32; it must be bool"),
        ({"bias": normal(3, 1, 1)}, "bias is .* must broadcast"),
        ({"key_value_seq_lengths": np.int32([1])}, "key_value_seq_lengths is"),
        ({"query_seq_lengths": np.float32([1, 2])}, "query_seq_lengths is"),
        ({"implementation": "cudnn"}, "implementation"),
        ({"anchor": "middle"}, "anchor"),
        ({"block_mask": True, "block_size": 0}, "block_size"),
        ({"dropout_p": 0.1}, "dropout_rng"),
        ({"query": Q[0], "key": K[0], "value": V[0], "cu_seqlens_q": OFFSETS}, "together"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "must return one bool"),
        ({"score_mod": lambda s, *_: jax.lax.lgamma(s)}, "uses lgamma"),
        ({"score_mod": lambda s, *_: (s * jnp.ones(3)).sum()}, "uses mul"),
        ({"score_mod": lambda s, *_: straight_through(s)}, "uses custom_jvp_call"),
    ],
)
def test_while_tracing(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dot_product_attention(**{"query": Q, "key": K, "value": V} | changes)


def test_the_librarys_message_comes_through():
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="ioattn: softcap"):
        dot_product_attention(Q, K, V, softcap=-1).block_until_ready()


def test_derivatives_that_do_not_exist():
    def total(q, slopes=None):
        return dot_product_attention(q, K, V, alibi_slopes=slopes).sum()

    with pytest.raises(NotImplementedError, match="alibi_slopes get no gradient"):
        jax.grad(total, 1)(Q, normal(4))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(total, (Q,), (Q,))
    with pytest.raises(ValueError, match="ioattn_attention` cannot be differentiated"):
        jax.grad(lambda q: jax.grad(total)(q).sum())(Q)
