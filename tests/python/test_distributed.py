"""The results of ioattn.distributed, beside those of one process and the reference."""

import inspect
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from queue import SimpleQueue
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import CheckpointFunction

import ioattn
from accuracy import assert_accurate, assert_identical, assert_no_faults, fault
from distributed_harness import (
    BOTH,
    LAYOUTS,
    LONG,
    SMALL,
    both_passes,
    check,
    each_method,
    joined,
    small,
    spread,
)
from harness import (
    Inputs,
    Shape,
    coin_flips,
    dropout,
    logits,
    padding,
    random_inputs,
    random_mask,
    results_with,
    run,
    sharpest,
    slopes,
)
from ioattn._ops import block_mask as _block_mask
from ioattn._ops import options as _options
from ioattn.distributed import (
    _ring_passes,
    gather,
    positions,
    ring_attention,
    shard,
    ulysses_attention,
)
from ioattn.distributed._group import Group
from ioattn.distributed._layout import Layout
from ranks import SECONDS

pytestmark = pytest.mark.timeout(2 * SECONDS)


# Results


@each_method
@pytest.mark.parametrize(
    ("size", "layout", "causal"),
    [
        *product([2, 3, 4], ["zigzag"], [True]),
        (2, "contiguous", False),
        (4, "contiguous", True),
        (4, "zigzag", False),
    ],
)
def test_equals_one_process(ranks, size, method, layout, causal):
    inputs = random_inputs(SMALL, "cpu", torch.float64, dlse=True)
    results = spread(ranks, size, method, inputs, layout, causal=causal)
    expected = run(inputs, causal=causal)
    assert_no_faults(map(partial(fault, allowed=1e-13), results._fields, results, expected))


@each_method
@pytest.mark.parametrize(("size", "dtype"), [(2, torch.float16), (4, torch.bfloat16)], ids=str)
def test_accuracy(ranks, size, method, dtype):
    check(ranks, size, method, random_inputs(SMALL, "cpu", dtype), causal=True)


OPTIONS = {
    "scale": {"scale": -0.7, "deterministic": True, "allow_tf32": True},
    "causal window": {"causal": True, "window": (7, None)},
    "wide window": {"window": (29, 17)},
    "anchor": {"causal": True, "anchor": -19},
    "distant anchor": {"causal": True, "anchor": 2**62},
    "alibi": {"alibi_slopes": slopes((12,), "cpu")},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": logits((12,), "cpu", torch.float32), "causal": True, "anchor": -19},
    "padding": padding([31, 0], "cpu"),
    "mask": {"mask": coin_flips((12, 48, 48), "cpu")},
    "mask of keys": {"mask": coin_flips((2, 1, 1, 48), "cpu"), "causal": True},
    "bias": {"bias": logits((12, 48, 48), "cpu", torch.float32), "causal": True},
    "bias of keys": {
        "bias": logits((2, 1, 1, 48), "cpu", torch.float32),
        **padding([9, 40], "cpu"),
    },
    "bias of queries": {"bias": logits((12, 48, 1), "cpu", torch.float32)},
    "all": {
        "window": (20, 3),
        "alibi_slopes": slopes((2, 12), "cpu"),
        "softcap": 3.0,
        "sinks": logits((12,), "cpu", torch.float32),
        **padding([48, 9], "cpu", torch.int64),
    },
}


@pytest.mark.parametrize(
    ("method", "layout", "size", "name"),
    [
        *product([ring_attention], ["zigzag"], [4], OPTIONS),
        *product([ring_attention], ["contiguous"], [3], ["causal window", "all"]),
        *product([ulysses_attention], ["zigzag"], [4], ["scale", "sinks", "mask", "bias", "all"]),
    ],
)
def test_options(ranks, method, layout, size, name):
    inputs = random_inputs(SMALL, "cpu", torch.float32, dlse=True)
    check(ranks, size, method, inputs, layout, **OPTIONS[name])


@each_method
@pytest.mark.parametrize(("queries", "keys"), [(4, 24), (24, 4), (8, 0), (0, 8)])
def test_other_lengths(ranks, method, queries, keys):
    inputs = random_inputs(SMALL._replace(queries=queries, keys=keys), "cpu", torch.float32)
    check(ranks, 2, method, inputs, causal=True)


@pytest.mark.parametrize("kv_heads", [1, 3, 4, 6])
def test_ulysses_with_any_number_of_kv_heads(ranks, kv_heads):
    inputs = random_inputs(SMALL._replace(kv_heads=kv_heads), "cpu")
    check(ranks, 4, ulysses_attention, inputs, causal=True)


def test_ring_keeps_what_rounding_took_from_the_lse(ranks):
    """The scores are exact and near 4096, where the LSE's last bit is 5e-4."""
    inputs = random_inputs(SMALL, "cpu", torch.float32)
    q, k = inputs.q.round(), inputs.k.round()
    q[..., 0] = k[..., 0] = 64
    check(ranks, 4, ring_attention, inputs._replace(q=q, k=k), scale=1.0)


@each_method
@pytest.mark.parametrize("layout", LAYOUTS)
def test_block_mask_and_bias(ranks, device, method, layout):
    shape = Shape(batch=2, queries=128, keys=192, heads=2, dim=16)
    blocks = random_mask(128, 192, (32, 16), "cpu", planes=(2, 2), density=0.7)
    bias = logits((128, 192), "cpu", torch.float32)
    inputs = random_inputs(shape, "cpu", dlse=True)
    check(ranks, 2, method, inputs, layout, device, block_mask=blocks, bias=bias)


def test_ring_under_a_bias_that_swamps_the_lse(ranks):
    """All keys count alike, which only what rounding took from the blocks' LSEs can tell."""
    inputs = random_inputs(SMALL, "cpu")
    bias = torch.full((48, 1), torch.finfo(torch.float32).min)
    check(ranks, 2, ring_attention, inputs, bias=bias, causal=True)


def with_a_sparse_pattern(group, method):
    q, k, v = small(group, queries=128, keys=128)
    dense = ioattn.BlockMask.butterfly(128, 16)
    with mock.patch.object(_block_mask, "_MOST_DENSE_BLOCKS", 0):
        sparse = ioattn.BlockMask.butterfly(128, 16)
    assert sparse._sparse_shape == (8, 8)
    assert torch.equal(*(method(q, k, v, block_mask=x, group=group) for x in (sparse, dense)))


@each_method
def test_a_pattern_that_is_stored_sparse(ranks, method):
    ranks.run(2, with_a_sparse_pattern, method)


def test_ring_rounds_its_sums_once(ranks):
    """The four ranks' terms of dv are 256, 1, 1 and 1, to which bfloat16 sums cannot add up."""
    zeros = torch.zeros(1, 4, 1, 8, dtype=torch.bfloat16)
    dout = zeros + torch.tensor([1024, 4, 4, 4], dtype=zeros.dtype)[:, None, None]
    results = spread(ranks, 4, ring_attention, Inputs(zeros, zeros, dout, dout), "contiguous")
    assert torch.equal(results.out, torch.full_like(zeros, 259))
    assert torch.equal(results.dv, torch.full_like(zeros, 259))


class ThreadGroup:
    """Enough of a Group for a ring of more ranks than there can be processes."""

    def __init__(self, rank, size, queues):
        self.rank, self.size, self._queues = rank, size, queues

    def shift(self, tensors, distance, first_tag=0):
        self._queues[(self.rank + distance) % self.size, self.rank, first_tag].put(tensors)
        queue = self._queues[self.rank, (self.rank - distance) % self.size, first_tag]
        return partial(queue.get, timeout=SECONDS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_accuracy_of_a_ring_of_32(dtype):
    size = 32
    queues = {route: SimpleQueue() for route in product(range(size), range(size), (0, 2))}
    inputs = random_inputs(Shape(batch=1, queries=256, keys=256, dim=16), "cpu", dtype)
    layout, options = Layout.named("zigzag", size), _options.parse(inputs.q, {"causal": True})

    def work(rank, q, k, v, dout):
        ring = _ring_passes.Ring.of(ThreadGroup(rank, size, queues), layout, 8, 8, options)
        outputs = _ring_passes.forward(ring, q, k, v)
        saved = q, k, v, *outputs
        return *outputs[:2], *_ring_passes.backward(ring, [], dout, None, *saved)[:3]

    with ThreadPoolExecutor(size) as threads:
        shards = threads.map(work, range(size), *(layout.split(x, 1) for x in inputs[:4]))
        results = joined(list(shards), "zigzag")
    assert_accurate(results, inputs, causal=True)


@each_method
def test_padding_may_hold_nan(ranks, method):
    inputs, options = random_inputs(SMALL, "cpu"), padding([31, 5], "cpu")
    k, v = inputs.k.clone(), inputs.v.clone()
    k[0, 31:] = v[0, 31:] = k[1, 5:] = v[1, 5:] = math.nan
    dirty = spread(ranks, 4, method, inputs._replace(k=k, v=v), **options)
    assert_identical(dirty, spread(ranks, 4, method, inputs, **options))


@each_method
def test_dropout(ranks, method):
    """Where v is the identity, the output shows which weights were kept."""
    shape = Shape(batch=1, queries=64, keys=64, heads=4, dim=8, v_dim=64)
    inputs = random_inputs(shape, "cpu", torch.float32)
    inputs = inputs._replace(v=torch.eye(64)[None, :, None].repeat(1, 1, 4, 1))
    results = spread(ranks, 4, method, inputs, **dropout(0.5, "cpu"))
    kept = results.out.transpose(1, 2) != 0
    with mock.patch.object(ioattn, "dropout_mask", return_value=kept):
        assert_accurate(results, inputs, **dropout(0.5, "cpu"))
    assert abs(kept.float().mean() - 0.5) < 0.02
    by_head_and_chunks = kept.view(4, 8, 8, 8, 8).transpose(2, 3).reshape(-1, 64)
    assert len(by_head_and_chunks.unique(dim=0)) == 4 * 8 * 8


# With the rest of PyTorch


def under_autocast(group, method):
    q, k, v = small(group)
    with torch.autocast("cpu", torch.bfloat16):
        out = method(q, k, v.bfloat16(), group=group)
    assert torch.equal(out, method(q.bfloat16(), k.bfloat16(), v.bfloat16(), group=group))
    assert torch.autograd.grad(out.sum(), q)[0].dtype == torch.float32


def with_drawn_seed_and_checkpoint(group, method):
    def gradients(wrap):
        torch.manual_seed(0)
        qkv = small(group)
        out = wrap(partial(method, group=group, causal=True, dropout_p=0.3), *qkv)
        out.square().sum().backward()
        return [tensor.grad for tensor in qkv]

    # `checkpoint` itself imports the compiler, which takes seconds.
    recomputed = gradients(lambda function, *qkv: CheckpointFunction.apply(function, True, *qkv))
    assert_identical(recomputed, gradients(lambda function, *qkv: function(*qkv)))


def differentiated_twice(group, method):
    qkv = small(group)
    (dq,) = torch.autograd.grad(method(*qkv, group=group).sum(), qkv[0], create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{method.__name__} does not support double"):
        dq.sum().backward()


def with_losses_of_different_results(group, method):
    """Rank 0 uses only the LSE, and the other only the output."""
    inputs = random_inputs(SMALL, "cpu", torch.float64)
    q, k, v = small(group, torch.float64)
    out, lse = method(q, k, v, group=group, return_lse=True)
    (dk,) = torch.autograd.grad((out if dist.get_rank(group) else lse).sum(), k)
    first = (torch.arange(48) - 12) % 48 >= 24
    dout, dlse = ~first[:, None, None] * torch.ones_like(inputs.dout), first.double()
    expected = run(inputs._replace(dout=dout, dlse=dlse.expand(2, 12, 48)))
    assert_no_faults([fault("dk", gather(dk, group=group), expected.dk, allowed=1e-13)])


@each_method
@pytest.mark.parametrize(
    "body",
    [
        under_autocast,
        with_drawn_seed_and_checkpoint,
        differentiated_twice,
        with_losses_of_different_results,
    ],
)
def test_with_pytorch(ranks, method, body):
    ranks.run(2, body, method)


@each_method
def test_signature_lists_every_option(method):
    own = {"q", "k", "v", "group", "layout", "check", "return_lse"}
    assert inspect.signature(method).parameters.keys() - own == _options.Keywords.__optional_keys__


# Sharding


def shard_and_gather(group, layout, device):
    where, rank = {"group": group, "layout": layout}, dist.get_rank(group)
    own, everyone = positions(12, device=device, **where), torch.arange(12, device=device)
    assert torch.equal(gather(own, 0, **where), everyone)
    whole = torch.arange(72.0, device=device).view(2, 3, 12).requires_grad_()
    part = shard(whole, -1, **where)
    assert torch.equal(part, whole[..., own])
    again = gather(part, -1, **where)
    assert torch.equal(again, whole)
    (gradient,) = torch.autograd.grad(again, whole, (rank + 1) * whole.detach())
    factors = sum(range(1, dist.get_world_size(group) + 1))
    assert torch.equal(gradient, factors * whole * torch.isin(everyone, own))
    return own.tolist()


def test_shard_gather_and_positions(ranks, device):
    zigzag, contiguous = (ranks.run(3, shard_and_gather, layout, device) for layout in LAYOUTS)
    assert zigzag == [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    assert contiguous == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


# On a GPU too


@each_method
def test_several_tiles(ranks, method, device):
    shape = LONG if device == "cuda" else LONG._replace(batch=1, queries=272, keys=272, dim=16)
    inputs = random_inputs(shape, "cpu", sharpest(device))
    check(ranks, 4, method, inputs, device=device, causal=True)


@pytest.mark.gpu
def test_ring_options_on_a_gpu(ranks):
    options = {"sinks": logits((4,), "cpu", torch.float32), **padding([1200, 700], "cpu")}
    inputs = random_inputs(LONG, "cpu", dlse=True)
    check(ranks, 2, ring_attention, inputs, device="cuda", window=(500, 0), **options)


def alone_in_a_new_group(_, backend, device, inputs):
    """One rank never sends in a ring, so the transfer is also tried alone, to itself."""
    group = dist.new_group([dist.get_rank()], backend=backend, use_local_synchronization=True)
    replies = [both_passes(group, x, "zigzag", device, inputs, {"causal": True}) for x in BOTH]
    shard_and_gather(group, "zigzag", device)
    if backend == "nccl":
        sent = [tensor.to(device) for tensor in inputs[1:3]]
        assert_identical(Group(group).shift(sent, 1)(), sent)
        message = torch.arange(2, device=Group(group).control_device())
        assert Group(group).all_gather(message).tolist() == [[0, 1]]
        with pytest.raises(ValueError, match="q is on cpu; the group serves only cuda"):
            ring_attention(*inputs[:3], group=group)
    dist.destroy_process_group(group)
    return replies


def test_own_back_end_with_one_rank(ranks, device):
    backend, shape = ("nccl", LONG) if device == "cuda" else ("gloo", SMALL)
    inputs = random_inputs(shape, "cpu")
    (replies,) = ranks.run(1, alone_in_a_new_group, backend, device, inputs)
    ranks.stop()  # PyTorch names groups by a count, in which that rank is now ahead.
    for reply in replies:
        assert_accurate(results_with(*reply), inputs, causal=True)


@each_method
def test_a_query_that_sees_only_its_sink_may_hold_nan(ranks, method):
    inputs = random_inputs(SMALL, "cpu", torch.float64)
    mask = (torch.arange(SMALL.queries) != 40)[:, None]
    options = {"causal": True, "mask": mask, "sinks": logits((SMALL.heads,), "cpu", torch.float64)}
    expected = check(ranks, 2, method, inputs, "contiguous", **options)
    inputs.q[:, 40] = inputs.dout[:, 40] = math.nan
    assert_identical(spread(ranks, 2, method, inputs, "contiguous", **options), expected)


@pytest.mark.gpu
@each_method
def test_an_unchecked_bad_length_gives_nan(ranks, method):
    inputs = random_inputs(LONG, "cpu")
    results = spread(ranks, 2, method, inputs, device="cuda", **padding([77, 1201], "cpu"))
    assert all(x[0].isfinite().all() and x[1].isnan().all() for x in results)


def anchored(group, method, anchor):
    qkv = small(group, queries=8)
    try:
        method(*qkv, group=group, causal=True, anchor=anchor, **padding([48, 20], "cpu"))
    except (ValueError, NotImplementedError) as error:
        return str(error)


@each_method
def test_the_anchor_with_kv_lengths(ranks, method):
    unnamed, end, length = (ranks.run(2, anchored, method, x)[0] for x in (None, "end", "length"))
    assert unnamed.startswith("anchor is missing")
    assert end is None
    assert (length is None) == (method is ulysses_attention)
