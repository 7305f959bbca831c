"""Serves as the `attention_fn` of Flax's attention layers. It does not import Flax."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ioattn_jax._attention import dot_product_attention


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: Any = None,
    *,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    **options: Any,
) -> Array:
    """Has the signature and meaning of Flax's dot_product_attention, in Linen and in NNX.

    Pass it as `attention_fn`. Further options, such as is_causal, go to `dot_product_attention`,
    and functools.partial sets them. The softmax has at least 32 bits, and products are as exact as
    the highest `precision` makes them. A query that sees no key gives zeros.

    Raises:
        NotImplementedError: For sow_weights and custom einsums, which need the weights in memory,
            and for dropout with broadcast_dropout, which is Flax's default.
    """
    if module is not None:
        raise NotImplementedError("sow_weights needs the weights, which ioattn never stores")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError(
            "qk_attn_weights_einsum and attn_weights_value_einsum cannot replace ioattn's products"
        )
    dropout_p = 0.0 if deterministic else dropout_rate
    if dropout_p and broadcast_dropout:
        raise NotImplementedError(
            "ioattn drops other weights in each head and batch entry; give the layer "
            "broadcast_dropout=False"
        )
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    batch = query.shape[:-3]
    q, k, v = (_one_batch_axis(x.astype(dtype), batch) for x in (query, key, value))
    out: Array = dot_product_attention(
        q,
        k,
        v,
        None if bias is None else _shared_or_one_axis(bias, batch),
        None if mask is None else _shared_or_one_axis(mask.astype(bool), batch),
        dropout_p=dropout_p,
        dropout_rng=dropout_rng,
        **options,
    )
    return out.reshape(*batch, *out.shape[1:])


def _one_batch_axis(x: Array, batch: tuple[int, ...]) -> Array:
    rest = x.shape[-3:]
    return jnp.broadcast_to(x, batch + rest).reshape(math.prod(batch), *rest)


def _shared_or_one_axis(x: Array, batch: tuple[int, ...]) -> Array:
    """A mask or a bias that all entries share is not expanded."""
    return x.reshape(x.shape[-3:]) if math.prod(x.shape[:-3]) == 1 else _one_batch_axis(x, batch)
