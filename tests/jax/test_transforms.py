"""Attention works under vmap, checkpoint, scan, shard_map and export."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from compare import (
    BATCH,
    HEADS,
    KEYS,
    QUERIES,
    assert_close,
    assert_same_passes,
    inputs,
    normal,
    unfused,
    with_gradients,
)
from ioattn_jax import dot_product_attention

pytestmark = pytest.mark.usefixtures("devices")

BOTH = dot_product_attention, jax.nn.dot_product_attention
#: Each case has the bias's shape, the mapped axes, and whether the slices take a call each.
MAPS = {
    "all mapped": ((3, BATCH, 1, QUERIES, KEYS), (0, 0, 0, 0), False),
    "shared keys and bias": ((BATCH, HEADS, 1, KEYS), (0, None, None, None), True),
    "a bias for all entries": ((3, 1, HEADS, 1, KEYS), (None, 0, 0, 0), True),
}


@pytest.mark.parametrize("name", MAPS)
def test_grad_of_vmap(name):
    shape, axes, loops = MAPS[name]
    qkv = [x if axis == 0 else x[0] for x, axis in zip(inputs(3, BATCH), axes[:3], strict=True)]
    ours, theirs = (jax.vmap(f, axes) for f in BOTH)
    assert_same_passes(ours, theirs, *qkv, normal(*shape))
    assert ("while" in jax.jit(ours).lower(*qkv, normal(*shape)).as_text()) == loops


def test_nested_vmap_of_grad_gives_each_slice_its_own_gradients():
    def per_slice(function):
        inner = jax.vmap(with_gradients(partial(function, is_causal=True)), (0, 0, 0, None))
        return jax.jit(jax.vmap(inner, (1, 1, 1, None)))

    arguments = *inputs(3, 2, 1), normal(HEADS, QUERIES, KEYS)
    assert_close(*(per_slice(f)(*arguments) for f in BOTH))


@pytest.mark.parametrize("option", ["dropout", "score_mod", "sinks"])
def test_vmap_equals_a_loop(option):
    def attend(q, k, v, sinks):
        options = {
            "dropout": {"dropout_p": 0.5, "dropout_rng": jax.random.key(0)},
            "score_mod": {"score_mod": lambda s, b, h, i, j: s * (b + 1)},
            "sinks": {"sinks": sinks},
        }
        return dot_product_attention(q, k, v, **options[option])

    passes = partial(with_gradients(lambda sinks, *qkv: attend(*qkv, sinks)), normal(HEADS))
    mapped, single, slices = jax.jit(jax.vmap(passes)), jax.jit(passes), inputs(3, BATCH)
    looped = [single(*one) for one in zip(*slices, strict=True)]
    assert_close(mapped(*slices), [np.stack(x) for x in zip(*looped, strict=True)])


@pytest.mark.exhaustive
def test_checkpointed_layers_in_a_scan():
    def model(function, q, k, v):
        layer = jax.checkpoint(lambda x, _: (x + function(x, k, v, is_causal=True), None))
        return jax.lax.scan(layer, q, length=2)[0]

    assert_same_passes(*(partial(model, f) for f in BOTH), *inputs())


def mesh_of(devices, kind=AxisType.Auto):
    """With one GPU, each axis has one shard."""
    side = 2 if len(devices) >= 4 else 1
    return Mesh(
        np.reshape(devices[: side * side], (side, side)), ("data", "model"), axis_types=(kind, kind)
    )


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_shard_map_by_batch_and_head(devices, check_vma):
    def attend(function, name, q, k, v, gain, sinks):
        return function(q, k, v, sinks=sinks, **{name: lambda s, b, h, i, j: s * gain[j]})

    spec = P("data", None, "model")
    sharded = jax.shard_map(
        partial(attend, dot_product_attention, "score_mod"),
        mesh=mesh_of(devices),
        in_specs=(spec, spec, spec, P(), P("model")),
        out_specs=spec,
        check_vma=check_vma,
    )
    arguments = *inputs(), normal(KEYS), normal(HEADS)
    assert_same_passes(sharded, partial(attend, unfused, "change"), *arguments)
    assert "all-gather" not in jax.jit(sharded).lower(*arguments).compile().as_text()


@pytest.mark.exhaustive
def test_sharded_arguments_outside_shard_map(devices):
    sharding = NamedSharding(mesh_of(devices), P("data", None, "model"))
    assert_same_passes(*BOTH, *jax.device_put(inputs(), sharding))


def test_results_keep_an_explicit_sharding(devices):
    mesh = mesh_of(devices, AxisType.Explicit)
    passes = jax.jit(lambda *x: jax.vjp(BOTH[0], *x)[1](x[0]))
    with jax.set_mesh(mesh):
        arguments = jax.device_put(inputs(), P("data", None, "model"))
        found = passes(*arguments)
    assert [jax.typeof(x) for x in found] == [jax.typeof(x) for x in arguments]
    assert_close(jax.device_get(found), passes(*inputs()))


@pytest.mark.exhaustive
def test_export(devices):
    platform = "cpu" if devices[0].platform == "cpu" else "cuda"
    allowed = [jax.export.DisabledSafetyCheck.custom_call("ioattn_attention")]
    export = jax.export.export(jax.jit(BOTH[0]), platforms=[platform], disabled_checks=allowed)
    assert_close(export(*inputs()).call(*inputs()), BOTH[0](*inputs()))


def test_memory_is_linear():
    x = jax.ShapeDtypeStruct((1, 65536, 1, 64), jnp.bfloat16)
    gradient = jax.grad(lambda q, k, v: dot_product_attention(q, k, v).sum(), (0, 1, 2))
    compiled = jax.jit(gradient).lower(x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**26
