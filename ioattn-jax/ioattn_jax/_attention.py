"""Stands in for jax.nn.dot_product_attention, and adds ioattn's options to it."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ioattn_jax import _arguments as arguments
from ioattn_jax._call import Arrays
from ioattn_jax._gradient import attend
from ioattn_jax._trace import trace


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    implementation: None = None,
    return_residual: bool = False,
    anchor: Literal["start", "end", "length"] | int = "start",
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    block_mask: ArrayLike | None = None,
    block_size: int | tuple[int, int] = 128,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_k: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    dropout_p: float = 0.0,
    dropout_rng: Array | None = None,
    deterministic: bool = False,
    allow_tf32: bool = False,
    return_max: bool = False,
) -> Any:
    """Exact attention in memory linear in the lengths, with jax.nn's signature and meaning.

    It differs in one result: a query that sees no key gives zeros and a residual of -inf, where
    jax.nn's function gives the mean of the hidden values.

    It works under jit, grad, vmap and shard_map, but has no forward-mode or second derivative.
    Outside shard_map, XLA gathers sharded arguments and every device computes the whole. Under
    vmap the slices share one call where they can without large copies.

    Args:
        query: (batch, queries, heads, dim). The three inputs may lack the batch axis.
        key: (batch, keys, kv_heads, dim). Query head h reads head h // (heads // kv_heads).
        value: (batch, keys, kv_heads, v_dim).
        bias: Added to the scores. It broadcasts to (batch, heads, queries, keys), and gets a
            gradient.
        mask: Bool, True where a key is visible. It broadcasts as the bias does.
        scale: dim ** -0.5 by default. A traced one multiplies the query first, which rounds it.
            The other plain numbers here cannot be traced.
        is_causal: A query sees no key after its own position.
        query_seq_lengths: (batch,). Each entry's later queries are padding, and see no key.
        key_value_seq_lengths: (batch,). Each entry's later keys are padding.
        local_window_size: (left, right), or one number for both. None leaves a side unbounded.
        implementation: It must be None, since its other values name JAX's own back ends.
        return_residual: Also returns the LSE, (batch, queries, heads) in the inputs' dtype. It has
            no gradient.
        anchor: With "start" the first query meets the first key, and with an integer that key.
            With "end" the last query meets the last key, and with "length" the last key within
            key_value_seq_lengths.
        softcap: Turns a scaled product x into softcap * tanh(x / softcap).
        alibi_slopes: (heads,) or (batch, heads). They get no gradient.
        sinks: (heads,). These logits join each row's denominator, and get a gradient.
        block_mask: Bool. It broadcasts to (batch, heads, query blocks, key blocks).
        block_size: The queries and keys in a block, or one number for both. Each is at least 16.
        cu_seqlens_q: (sequences + 1,). These are the offsets of packed sequences in inputs that
            have no batch axis. Masks and the bias are then indexed by sequence and within it.
        cu_seqlens_k: The keys' offsets, which come with the queries'.
        score_mod: score_mod(score, b, h, i, j) changes each score, as in FlexAttention. It may use
            jax.numpy's elementwise functions on scalars, and index the arrays that it captures,
            which get gradients. Its integers have 64 bits, and its other numbers at least 32.
        mask_mod: mask_mod(b, h, i, j) is True where a key is visible. Hidden tiles are skipped.
            Within shard_map, both functions' b and h count in the shard.
        dropout_p: The chance that a weight is dropped. The rest are multiplied by 1 / (1 - p).
        dropout_rng: The key for dropout. Within shard_map, fold the shard's index into it.
        deterministic: Makes gradients bitwise repeatable, as the output always is.
        allow_tf32: Lets a GPU round the operands of float32 products to TF32.
        return_max: Also returns each row's largest visible score, last. It is shaped as the
            residual, has at least 32 bits and has no gradient.

    Returns:
        The output, (batch, queries, heads, v_dim), or a tuple that starts with it.
    """
    if implementation is not None:
        raise ValueError(f"implementation is {implementation!r}; leave it out to run ioattn")
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    inputs = {"query": query, "key": key, "value": value}
    q, k, v = (arguments.with_rank(name, x, 3 if packed else 4) for name, x in inputs.items())
    arguments.check_inputs(q, k, v)

    if isinstance(scale, jax.core.Tracer):
        q, scale = (q.astype(jnp.promote_types(q.dtype, "float32")) * scale).astype(q.dtype), 1.0

    operands = {"q": q, "k": k, "v": v}
    operands |= _score_operands(q, k, bias, mask, block_mask, alibi_slopes, sinks)
    settings: dict[str, Any] = {
        "causal": bool(is_causal),
        "deterministic": bool(deterministic),
        "allow_tf32": bool(allow_tf32),
        **{name: float(x) for name, x in (("scale", scale), ("softcap", softcap)) if x is not None},
        **arguments.anchor_settings(anchor),
        **arguments.pair(("window_left", "window_right"), local_window_size),
        **arguments.block_settings(block_size),
    }
    if packed:
        if cu_seqlens_q is None or cu_seqlens_k is None:
            raise ValueError("cu_seqlens_q and cu_seqlens_k must be given together")
        if query_seq_lengths is not None or key_value_seq_lengths is not None:
            raise ValueError("packed sequences take no query_seq_lengths or key_value_seq_lengths")
        operands["cu_seqlens_q"] = arguments.integers("cu_seqlens_q", cu_seqlens_q)
        operands["cu_seqlens_k"] = arguments.integers("cu_seqlens_k", cu_seqlens_k)
    if key_value_seq_lengths is not None:
        lengths = arguments.integers("key_value_seq_lengths", key_value_seq_lengths, len(q))
        # To jax.nn a length is a bound on positions, and so may lie beyond either end.
        operands["kv_lengths"] = lengths.clip(0, k.shape[1])
    if dropout_p:
        if dropout_rng is None:
            raise ValueError("dropout_p needs a key in dropout_rng")
        settings["dropout_p"] = float(dropout_p)
        operands["dropout_seed"] = jax.random.bits(dropout_rng, (4,), "uint32")
    for name, function in ("score_mod", score_mod), ("mask_mod", mask_mod):
        if function is not None:
            traced, captured = trace(name, function, jnp.promote_types(q.dtype, "float32"))
            settings |= traced
            operands |= captured

    present = None
    if query_seq_lengths is not None:
        lengths = arguments.integers("query_seq_lengths", query_seq_lengths, len(q))
        present = (jnp.arange(q.shape[1]) < lengths[:, None])[..., None]
        operands["q"] = jnp.where(present[..., None], q, 0)

    wanted = ("out",) + ("lse",) * bool(return_residual) + ("max_scores",) * bool(return_max)
    results = _finish(attend(tuple(settings.items()), wanted, operands), present)
    extra_axes = (0,) * (q.ndim - jnp.ndim(query))
    outputs = tuple(results[name][extra_axes] for name in wanted)
    return outputs if len(outputs) > 1 else outputs[0]


def _score_operands(
    q: Array,
    k: Array,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    block_mask: ArrayLike | None,
    alibi_slopes: ArrayLike | None,
    sinks: ArrayLike | None,
) -> Arrays:
    heads = q.shape[-2]
    batch, queries, keys = (len(q), q.shape[1], k.shape[1]) if q.ndim == 4 else (None, None, None)
    scores = batch, heads, queries, keys
    operands = {}
    for name, given, shape in (
        ("bias", bias, scores),
        ("mask", mask, scores),
        ("block_mask", block_mask, (batch, heads, None, None)),
        ("alibi_slopes", alibi_slopes, (batch, heads)),
        ("sinks", sinks, (heads,)),
    ):
        if given is not None:
            x = arguments.broadcastable(name, given, shape)
            operands[name] = (
                arguments.boolean(name, x) if "mask" in name else arguments.addend(x, q)
            )
    return operands


def _finish(results: Arrays, present: Array | None) -> Arrays:
    """Gives the results jax.nn's axes and dtypes, and clears the queries that are not present."""
    out = results["out"]
    rows = {name: x.swapaxes(-1, -2) for name, x in results.items() if name != "out"}
    if "lse" in rows:
        rows["lse"] = rows["lse"].astype(out.dtype)
    if present is not None:
        out = jnp.where(present[..., None], out, 0)
        rows = {name: jnp.where(present, x, -jnp.inf) for name, x in rows.items()}
    return {"out": out, **rows}
