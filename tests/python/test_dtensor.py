"""DTensors and the results of functional collectives, in each interface.

A function whose first argument is `_` or `group` runs on each of four ranks.
"""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import ioattn
from accuracy import assert_accurate, assert_identical
from dtensor_harness import mesh_of, sharded, sharded_inputs, whole, wholes
from harness import (
    Inputs,
    Results,
    Shape,
    coin_flips,
    differentiate,
    dropout,
    logits,
    packing,
    padding,
    random_inputs,
    random_mask,
    run,
    sharpest,
    slopes,
)
from ioattn.compat import flash_attn
from ioattn.distributed import gather, ring_attention, shard, ulysses_attention
from ranks import SECONDS

pytestmark = pytest.mark.timeout(2 * SECONDS)

SHAPE = Shape(batch=3, queries=32, keys=32, heads=8, kv_heads=4, dim=8)
#: A letter for each axis of the mesh: it shards the batch or the heads, or replicates.
each_mesh = pytest.mark.parametrize("roles", ["b", "h", "bh", "hh", "rh"])


def inputs_on(device, **changes):
    return random_inputs(SHAPE._replace(**changes), device, sharpest(device), dlse=True)


def with_options(_, device, roles):
    inputs = inputs_on(device)
    options = {
        "causal": True,
        "mask": coin_flips((3, 1, 32, 32), device),
        "block_mask": random_mask(32, 32, 16, device, planes=(3, 8), density=0.8),
        "bias": logits((8, 1, 32), device, inputs.q.dtype),
        "sinks": logits((8,), device, inputs.q.dtype),
        "alibi_slopes": slopes((3, 8), device),
        **padding([32, 9, 20], device),
    }
    given = options | {
        "bias": sharded(options["bias"], roles, "h.."),
        "sinks": sharded(options["sinks"], roles, "."),
        "kv_lengths": sharded(options["kv_lengths"], roles, "b"),
    }
    if device == "cuda":  # Gloo could not gather the gradient of a replicated tensor.
        given["sinks"] = sharded(options["sinks"], roles, "h")
    parts = sharded_inputs(inputs, roles)
    results = run(parts, **given)
    assert results.out.placements == results.dq.placements == parts.q.placements
    assert_accurate(wholes(results), inputs, **options)


@each_mesh
def test_options_describe_the_whole(ranks, device, roles):
    """With three batch entries, the ranks' shares differ, and one may be empty."""
    ranks.run(4, with_options, device, roles)


def with_heads(_, heads, kv_heads, of_keys):
    inputs = inputs_on("cpu", heads=heads, kv_heads=kv_heads)
    sinks = logits((heads,), "cpu", torch.float64)  # A plain tensor gets the whole gradient.
    parts = sharded_inputs(inputs, "h", of_keys)
    with CommDebugMode() as traffic:
        ioattn.attention(*parts[:3], sinks=sinks)
    assert traffic.get_total_counts() == 0
    assert_accurate(wholes(run(parts, sinks=sinks)), inputs, sinks=sinks)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "of_keys"), [(5, 5, "b.h."), (6, 1, "...."), (8, 4, "....")]
)
def test_uneven_heads_and_replicated_keys(ranks, heads, kv_heads, of_keys):
    ranks.run(4, with_heads, heads, kv_heads, of_keys)


def with_functions(_, roles):
    inputs, table = inputs_on("cpu"), logits((3, 8), "cpu", torch.float64)

    def attention(q, k, v, table):
        return ioattn.attention(
            *(q, k, v),
            score_mod=lambda score, b, h, i, j: score * table[b, h],
            mask_mod=lambda b, h, i, j: j <= i + 2 * b + h,
            return_lse=True,
        )

    expected = differentiate(attention, inputs, table=table)
    for captured in table, sharded(table, roles, ".."):
        results = differentiate(attention, sharded_inputs(inputs, roles), table=captured)
        torch.testing.assert_close(tuple(wholes(results)), tuple(expected), rtol=0, atol=1e-12)


@each_mesh
def test_functions_get_indices_in_the_whole(ranks, roles):
    ranks.run(4, with_functions, roles)


def with_dropout(_):
    x = sharded(torch.ones(2, 32, 2, 8), "bh", "b.h.")
    options = dropout(0.5, "cpu")
    weights = whole(ioattn.attention_weights(x, x, **options))
    assert len(weights.flatten(0, 1).unique(dim=0)) == 4
    out = whole(ioattn.attention(x, x, x, **options))
    assert torch.equal(out[..., 0], weights.sum(-1).mT)


def test_each_shard_drops_other_weights(ranks):
    ranks.run(4, with_dropout)


def heads_first(function, *qkv, **keywords):
    return function(*(x.transpose(1, 2) for x in qkv), **keywords).transpose(1, 2)


def patched_sdpa(*qkv):
    with ioattn.patch() as patch:
        out = heads_first(F.scaled_dot_product_attention, *qkv, is_causal=True)
    assert (patch.served, patch.unserved) == (1, 0)
    return out


def merged(q, k, v):
    halves = [
        ioattn.attention(
            q, k[:, n : n + 16], v[:, n : n + 16], causal=True, anchor=-n, return_lse=True
        )
        for n in (0, 16)
    ]
    return ioattn.merge(*zip(*halves, strict=True))[0]


def flex(q, k, v):
    blocks = ioattn.create_block_mask(lambda b, h, i, j: j <= i, 3, 8, 32, 32, q.device, 64)
    return heads_first(ioattn.flex_attention, q, k, v, block_mask=blocks)


def in_transformers(*qkv):
    from ioattn.transformers._attend import attend

    turned = (x.transpose(1, 2) for x in qkv)
    return attend(torch.nn.Module(), *turned, is_causal=True)[0]


def kv_packed(q, k, v):
    return flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True)


INTERFACES = {
    "sdpa": partial(heads_first, ioattn.scaled_dot_product_attention, is_causal=True),
    "patch": patched_sdpa,
    "merge": merged,
    "flex": flex,
    "transformers": in_transformers,
    "flash_attn": partial(flash_attn.flash_attn_func, causal=True),
    "kvpacked": kv_packed,
}


def through(_, device, name):
    inputs = inputs_on(device, kv_heads=8)._replace(dlse=None)

    def both_passes(q, k, v, dout, _):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = INTERFACES[name](*leaves)
        assert type(out) is type(q)
        return Results(out.detach(), None, *torch.autograd.grad(out, leaves, dout))

    assert_accurate(wholes(both_passes(*sharded_inputs(inputs, "bh"))), inputs, causal=True)


@pytest.mark.parametrize("name", INTERFACES)
def test_interfaces(ranks, device, name):
    if name == "transformers" and find_spec(name) is None:
        pytest.skip("needs transformers")
    ranks.run(4, through, device, name)


def packed(_, device):
    inputs, offsets = inputs_on(device, batch=1), packing([10, 22], [20, 12], device)
    assert_accurate(wholes(run(sharded_inputs(inputs, "h"), **offsets)), inputs, **offsets)


def test_packed_sequences(ranks, device):
    ranks.run(4, packed, device)


def with_a_cache(_, device, roles):
    q, k, v, *_ = inputs_on(device, queries=2)
    lengths, new = torch.tensor([5, 30, 0], device=device), inputs_on(device, keys=2)
    options = {"causal": True, "return_lse": True, "batch_invariant": True}
    if "b" not in roles:
        options["page_table"] = torch.tensor([[2], [0], [1]], device=device)
    drafts = torch.arange(12, device=device).view(3, 2, 2) % 3 == 0
    scales = torch.linspace(0.5, 2, 3 * k.shape[2], device=device).view(3, -1)

    def step(q, k, v, new_k, new_v):
        out, lse = ioattn.attention_with_cache(
            q, k, v, lengths, new_k=new_k, new_v=new_v, **options
        )
        again, dense, merged = (torch.empty_like(q) for _ in range(3))
        assert ioattn.attention_with_cache(q, k, v, 7, draft_mask=drafts, out=again) is again
        assert ioattn.attention(q, k, v, out=dense) is dense
        assert ioattn.merge([out, again], [lse, lse], out=merged)[0] is merged
        narrow = [x.to(torch.float8_e4m3fn) for x in (q, k, v)]
        scaled = ioattn.attention_with_cache(q, *narrow[1:], 7, k_scale=scales, v_scale=scales)
        all_narrow = ioattn.attention(*narrow, q_scale=scales, k_scale=scales, v_scale=scales)
        others = dense, merged, scaled, all_narrow
        return [whole(x) for x in (out, lse, again, k, v)], [*map(whole, others)]

    tensors = q, k, v, new.k, new.v
    found = step(*(sharded(x.clone(), roles, "b.h.") for x in tensors))
    for actual, expected in zip(found, step(*tensors), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("roles", ["bh", "h"])
def test_a_cache_is_appended_to_in_place(ranks, device, roles):
    ranks.run(4, with_a_cache, device, roles)


def across_a_second_axis(_, method):
    """One axis of the mesh shards the heads, and the other the sequence."""
    inputs, mesh = inputs_on("cpu"), mesh_of("cpu", 2)
    line, group = mesh["second"], mesh.get_group(0)
    options = {"alibi_slopes": slopes((8,), "cpu"), "mask_mod": lambda b, h, i, j: j <= i + h}

    def part(tensor, sequence, head):
        own = shard(tensor, sequence, group=group).chunk(2, head)[line.get_local_rank()]
        return DTensor.from_local(own, line, [Shard(head)])

    parts = Inputs(*(part(x, 1, 2) for x in inputs[:4]), part(inputs.dlse, 2, 1))
    results = differentiate(partial(method, group=group, return_lse=True, **options), parts)
    pairs = zip(results, (1, 2, 1, 1, 1), strict=True)
    joined = Results(*(gather(x.full_tensor(), axis, group=group) for x, axis in pairs))
    assert_accurate(joined, inputs, **options)


@pytest.mark.parametrize("method", [ring_attention, ulysses_attention], ids=["ring", "ulysses"])
def test_context_parallelism_beside_tensor_parallelism(ranks, method):
    ranks.run(4, across_a_second_axis, method)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.back = torch.nn.Linear(8, 32), torch.nn.Linear(32, 8)

    def forward(self, x):
        x = self.into(x).view(2, 6, 4, 8)
        out = ioattn.attention(x, x, x, score_mod=lambda score, b, h, i, j: score * h)
        return self.back(out.flatten(2))


def compiled_layer(group):
    torch.manual_seed(0)
    layer, x = Layer().double(), torch.randn(2, 6, 8, dtype=torch.float64, requires_grad=True)

    def both_passes(model):
        out = model(x)
        return out, *torch.autograd.grad(out.square().sum(), x)

    expected = both_passes(layer)
    plan = {"into": ColwiseParallel(use_local_output=False), "back": RowwiseParallel()}
    parallelize_module(layer, dist.DeviceMesh.from_group(group, "cpu"), plan, src_data_rank=None)
    for model in layer, torch.compile(layer, backend="aot_eager", fullgraph=True):
        torch.testing.assert_close(both_passes(model), expected, rtol=0, atol=1e-12)


def test_tensor_parallelism_eager_and_compiled(ranks):
    ranks.run(2, compiled_layer)


def after_collectives(_):
    inputs, world = inputs_on("cpu", batch=4), dist.group.WORLD

    def received(tensor):
        """Every rank has the same tensor, so each gets four copies of its own batch entry."""
        result = collectives.all_to_all_single_autograd(tensor, None, None, world)
        assert type(result) is collectives.AsyncCollectiveTensor
        return result

    def waited(tensor):
        return received(tensor).clone()

    def results_after(move):
        def attention(*qkv):
            return ioattn.attention(
                *map(move, qkv),
                bias=move(inputs.k[:, None, None, :, 0, 0].contiguous()),
                return_lse=True,
            )

        return differentiate(attention, inputs._replace(dout=move(inputs.dout)))

    assert_identical(results_after(received), results_after(waited))
    with ioattn.patch() as patch:
        found, expected = (
            F.scaled_dot_product_attention(*map(f, inputs[:3]), enable_gqa=True)
            for f in (received, waited)
        )
    assert patch.served == 2
    assert torch.equal(found, expected)
    found, expected = (
        ioattn.attention_with_cache(*map(f, inputs[:3]), 9) for f in (received, waited)
    )
    assert torch.equal(found, expected)


def test_results_of_functional_collectives(ranks):
    ranks.run(4, after_collectives)


def misused(_):
    inputs = inputs_on("cpu")
    q, k, v, *_ = sharded_inputs(inputs, "h")
    by_batch, by_token = (sharded(inputs.q, role, "bs..") for role in "bs")
    summed = DTensor.from_local(inputs.q, q.device_mesh, [Partial()])
    table, copies = sharded(torch.zeros(8), "h", "h"), sharded(inputs.k, "h", "....")
    attention, cached = ioattn.attention, ioattn.attention_with_cache
    rows = torch.arange(3)
    for kind, message, call in [
        (
            ValueError,
            r"redistribute it to Shard\(dim=0\), Shard\(dim=2\) or Rep.*ring_attention",
            lambda: attention(by_token, k, v),
        ),
        (ValueError, r"q has the placements \(Partial", lambda: attention(summed, k, v)),
        (
            ValueError,
            r"k has .* redistribute it to \(Shard\(dim=2\),\)",
            lambda: attention(q, by_batch, v),
        ),
        (ValueError, "over 4 ranks, .* repeat the KV", lambda: attention(q, copies[:, :, :2], v)),
        (ValueError, "v is not; make it one", lambda: attention(q, k, inputs.v)),
        (
            ValueError,
            "v is on another mesh",
            lambda: attention(q, k, sharded(inputs.v, "hr", "..h.")),
        ),
        (
            ValueError,
            "bias .* must have 8 heads",
            lambda: attention(q, k, v, bias=torch.zeros(4, 1, 1)),
        ),
        (
            ValueError,
            r"score_mod captures .* to \(Replicate",
            lambda: attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[h]),
        ),
        (ValueError, "k_cache has the placements", lambda: cached(q, copies, v, 1)),
        (ValueError, "shard by head", lambda: cached(*[by_batch] * 3, 1, cache_rows=rows)),
        (TypeError, "k is a DTensor, but q is not", lambda: attention(inputs.q, k, v)),
        (
            TypeError,
            "sinks is a DTensor, but q is not",
            lambda: attention(*inputs[:3], sinks=table),
        ),
        (TypeError, "k_cache is a DTensor, but q", lambda: cached(inputs.q, k, v, 1)),
        (TypeError, "k is a DTensor, but q", lambda: ioattn.attention_weights(inputs.q, k)),
        (TypeError, "a part is a DTensor", lambda: ioattn.merge([inputs.q, q], [inputs.dlse] * 2)),
        (TypeError, "tensor is of type DTensor; .* to_local", lambda: shard(q)),
    ]:
        with pytest.raises(kind, match=message):
            call()

    # On the CPU, PyTorch takes DTensors only in its math back end, which a narrow value selects.
    qkv = [sharded(x.transpose(1, 2), "s", "..s.") for x in (inputs.k, inputs.k, inputs.v[..., :4])]
    expected = F.scaled_dot_product_attention(*qkv)
    with ioattn.patch() as patch:
        found = F.scaled_dot_product_attention(*qkv)
    assert patch.reasons == {"the DTensors are not sharded alike, by batch or head": 1}
    assert torch.equal(whole(found), whole(expected))


def test_other_placements_say_what_to_do(ranks):
    ranks.run(4, misused)
