"""ioattn.distributed. A function whose first argument is `group` runs on each rank of one.

On a GPU the ranks share the card, and gloo carries their tensors through the host.
"""

import inspect
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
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
from harness import (
    Inputs,
    Shape,
    coin_flips,
    differentiate,
    dropout,
    learned_among,
    logits,
    padding,
    random_inputs,
    results_with,
    run,
    sharpest,
    slopes,
)
from ioattn import _options, _passes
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
from ioattn.distributed._schedule import Band, Problem, schedule
from ranks import SECONDS, Ranks

pytestmark = pytest.mark.timeout(2 * SECONDS)

BOTH = [ring_attention, ulysses_attention]
LAYOUTS = ["zigzag", "contiguous"]
each_method = pytest.mark.parametrize("method", BOTH, ids=["ring", "ulysses"])
each_layout = pytest.mark.parametrize("layout", LAYOUTS)

SEQUENCE_AXES = (1, 2, 1, 1, 1)  # Of each of the results.
SMALL = Shape(batch=2, queries=48, keys=48, heads=12, kv_heads=2, dim=8, v_dim=12)
# Its chunks are ragged against a GPU's tiles, and span several.
LONG = Shape(batch=2, queries=1200, keys=1200, heads=4, kv_heads=2)


@pytest.fixture(scope="session")
def ranks():
    processes = Ranks()
    yield processes
    processes.stop()


def moved(options, device):
    def move(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return {name: move(x) if torch.is_tensor(x) else x for name, x in options.items()}


def both_passes(group, method, layout, device, inputs, options):
    """This rank's shards of the results, from whole inputs."""
    where, options = {"group": group, "layout": layout}, moved(options, device)
    whole = inputs.map(lambda tensor: tensor.to(device))
    dlse = None if whole.dlse is None else shard(whole.dlse, 2, **where)
    shards = Inputs(*(shard(tensor, **where) for tensor in whole[:4]), dlse)
    attention = partial(method, return_lse=True, **where, **options)
    results = differentiate(attention, shards, **learned_among(options))
    assert results.out.is_contiguous()
    assert results.lse.is_contiguous()
    assert {tensor.device.type for tensor in results} == {device}
    return [tensor.cpu() for tensor in results]


def joined(shards, layout):
    """The results of the whole, from each rank's."""
    stacks = list(map(torch.stack, zip(*shards, strict=True)))
    wholes = map(Layout.named(layout, len(shards)).join, stacks, SEQUENCE_AXES)
    return results_with(*wholes, **({"dsinks": stacks[5].sum(0)} if stacks[5:] else {}))


def spread(ranks, size, method, inputs, layout="zigzag", device="cpu", **options):
    return joined(ranks.run(size, both_passes, method, layout, device, inputs, options), layout)


def check(ranks, size, method, inputs, layout="zigzag", device="cpu", **options):
    __tracebackhide__ = True
    results = spread(ranks, size, method, inputs, layout, device, **options)
    assert_accurate(results, inputs, **options)
    return results


def small(group, dtype=torch.float32, **changes):
    """A rank's q, k and v."""
    inputs = random_inputs(SMALL._replace(**changes), "cpu", dtype)
    return [shard(tensor, group=group).requires_grad_() for tensor in inputs[:3]]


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
        *product([ulysses_attention], ["zigzag"], [4], ["scale", "sinks", "mask", "all"]),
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
    layout, options = Layout.named("zigzag", size), _options.parse(inputs.q, causal=True)

    def work(rank, q, k, v, dout):
        ring = _ring_passes.Ring.of(ThreadGroup(rank, size, queues), layout, 8, 8, options)
        outputs = _ring_passes.forward(ring, q, k, v, options.tensors)
        saved = q, k, v, *outputs, *options.tensors
        return *outputs[:2], *_ring_passes.backward(ring, False, dout, None, *saved)[:3]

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


# Work and traffic


@contextmanager
def recorded_events():
    """Each kernel's visible scores, each transfer's start with its tensors, and each wait."""
    events, shift = [], Group.shift

    def kernel(real):
        def recording(*arguments, **keywords):
            scalars = next(x for x in arguments if isinstance(x, _options.Options)).scalars
            seen = torch.ones(arguments[0].shape[1], arguments[1].shape[1], dtype=torch.int64)
            if seen.numel():
                seen = seen.tril(scalars.anchor) if scalars.causal else seen
                events.append(("compute", int(seen.sum())))
            return real(*arguments, **keywords)

        return recording

    def start(self, tensors, *arguments, **keywords):
        wait, number = shift(self, tensors, *arguments, **keywords), len(events)
        events.append(("start", [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]))
        return lambda: events.append(("wait", number)) or wait()

    passes = {"forward": kernel(_passes.forward), "backward": kernel(_passes.backward)}
    with mock.patch.object(Group, "shift", start), mock.patch.multiple(_passes, **passes):
        yield events


def events_of_each_pass(group, options):
    qkv = small(group, torch.bfloat16)
    with recorded_events() as forward:
        out = ring_attention(*qkv, group=group, **options)
    with recorded_events() as backward:
        out.sum().backward()
    return forward, backward


def work_between_transfers(events):
    work = [0]
    for kind, detail in events:
        if kind == "compute":
            work[-1] += detail
        elif work[-1]:
            work.append(0)
    return [scores for scores in work if scores]


@pytest.mark.parametrize("size", [2, 3, 4])
def test_causal_work_is_balanced_at_every_step(ranks, size):
    for events in zip(*ranks.run(size, events_of_each_pass, {"causal": True}), strict=True):
        work = [work_between_transfers(own) for own in events]
        assert work == [work[0]] * size
        assert len(work[0]) >= size
        assert size * sum(work[0]) == 48 * 49 // 2


def test_every_transfer_spans_compute(ranks, causal):
    keys, sums = (
        [((2, 12, 2, 8), dtype), ((2, 12, 2, 12), dtype)]
        for dtype in (torch.bfloat16, torch.float32)
    )
    for forward, backward in ranks.run(4, events_of_each_pass, {"causal": causal}):
        for events, sent in (
            (forward, [keys] * 3),
            (backward, [keys] * 2 + [sums, keys, sums, sums]),
        ):
            assert [detail for kind, detail in events if kind == "start"] == sent
            spans = [events[at:end] for end, (kind, at) in enumerate(events) if kind == "wait"]
            assert len(spans) == len(sent)
            assert all("compute" in dict(span) for span in spans)


def computing_before_the_neighbour_starts(group):
    """Rank 1 enters each pass only once rank 0 is in a kernel, which a blocking send would bar."""
    qkv, signal = small(group), torch.zeros(1)

    def staggered(name, function):
        if dist.get_rank(group):
            dist.recv(signal, group=group, group_src=0, tag=99)
            return function()
        real, pending = getattr(_passes, name), [signal]

        def kernel(q, *arguments, **keywords):
            if q.numel() and pending:
                dist.send(pending.pop(), group=group, group_dst=1, tag=99)
            return real(q, *arguments, **keywords)

        with mock.patch.object(_passes, name, kernel):
            return function()

    out = staggered("forward", partial(ring_attention, *qkv, group=group, check=False))
    staggered("backward", out.sum().backward)


def test_compute_does_not_wait_for_a_transfer(ranks):
    ranks.run(2, computing_before_the_neighbour_starts)


@pytest.mark.parametrize(("layout", "hops"), [("contiguous", [1]), ("zigzag", [1, 62])])
def test_keys_stop_only_where_a_window_needs_them(layout, hops):
    problem = Problem(Layout.named(layout, 64), 512, 512, Band(0, 256, 0), joins=True)
    assert [step.hop for step in schedule(problem, 5).steps] == hops


@each_layout
@pytest.mark.parametrize("size", [1, 2, 5, 8])
def test_schedule_meets_each_visible_score_once(size, layout):
    chunks, bounds = Layout.named(layout, size), [0, 3, 9, math.inf]
    for band in map(Band._make, product([-7, 0, 4], bounds, bounds)):
        met = []
        for rank in range(size):
            first, steps, last = schedule(Problem(chunks, 2, 4, band, joins=True), rank)
            source = rank
            for hop, blocks in (0, first + last), *steps:
                source = (source - hop) % size
                rows = [i for span in chunks.spans(rank, 2) for i in span]
                columns = [j for span in chunks.spans(source, 4) for j in span]
                met += [
                    (i, j)
                    for block in blocks
                    for i, j in product(rows[block.queries.tokens], columns[block.keys.tokens])
                    if not block.banded or -band.right <= i + band.anchor - j <= band.left
                ]
        scores = product(range(2 * size), range(4 * size))
        visible = [(i, j) for i, j in scores if -band.right <= i + band.anchor - j <= band.left]
        assert sorted(met) == visible, band


# Errors


def error_of(group, method, changes, culprits):
    """The culprits change their arguments. The group must work afterwards."""
    good = dict(zip("qkv", small(group), strict=True), group=group, **padding([48, 40], "cpu"))
    try:
        method(**good | (changes if dist.get_rank(group) in culprits else {}))
    except (TypeError, ValueError, NotImplementedError) as error:
        method(**good)
        return error
    raise AssertionError("the call raised nothing")


def leaf(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


DIFFERENCES = [
    ({"q": leaf(2, 16, 12, 8)}, r"q differs .* \(2, 12, 12, 8\) .* \(2, 16, 12, 8\) .* rank 2$"),
    ({"v": leaf(2, 12, 2, 4)}, r"v differs .* \(2, 12, 2, 4\)"),
    (
        {name: leaf(2, 12, 12, 8, dtype=torch.float16) for name in "qkv"},
        "q differs .*float32.*float16.*\nk differs .*\nv differs",
    ),
    ({"k": torch.zeros(2, 12, 2, 8)}, "k differs .* with a gradient on ranks 0, 1, 3; "),
    ({"causal": True}, "causal differs between ranks: False on ranks 0, 1, 3; True on rank 2$"),
    ({"layout": "contiguous"}, "layout differs"),
    ({"return_lse": True}, "return_lse differs"),
    ({"sinks": torch.zeros(12)}, "sinks differs between ranks: None on"),
    (padding([48, 41], "cpu"), r"kv_lengths differs .*\[48, 40\].*\[48, 41\]"),
]


@pytest.mark.parametrize(
    ("changes", "message"), DIFFERENCES, ids=["".join(case[0]) for case in DIFFERENCES]
)
def test_ranks_that_disagree(ranks, changes, message):
    for error in ranks.run(4, error_of, ulysses_attention, changes, [2]):
        assert type(error) is ValueError
        assert re.match(message, str(error)), error


FAULTS = [
    ({"q": None}, TypeError, "q is of type NoneType"),
    ({"q": leaf(12, 12, 8)}, ValueError, r"q has shape \(12, 12, 8\)"),
    ({"q": leaf(2, 11, 12, 8)}, ValueError, "q has length 11; a zigzag"),
    ({"k": leaf(2, 24, 5, 8)}, ValueError, "k has 5 heads"),
    ({"v": leaf(2, 14, 2, 8)}, ValueError, "v has length 14; it must be k's, 24"),
    ({"window": (-1, 0)}, ValueError, "window has a left bound of -1"),
    ({"sinks": torch.zeros(3)}, ValueError, "sinks has"),
    ({"alibi_slopes": leaf(12)}, ValueError, "alibi_slopes requires a gradient"),
    (padding([49, 0], "cpu"), ValueError, "kv_lengths"),
    ({"mask": torch.ones(24, 24).bool()}, ValueError, r"mask .* \(2, 12, 48, 48\)"),
    ({"bias": torch.zeros(48)}, NotImplementedError, "bias is not supported"),
    ({"block_mask": ioattn.BlockMask.butterfly(48)}, NotImplementedError, "block_mask is not"),
    ({"layout": "striped"}, ValueError, "layout is 'striped'"),
    ({"check": 0}, TypeError, "check is of type int"),
    ({"casual": True}, TypeError, "casual is not an option"),
]


@pytest.mark.parametrize(
    ("changes", "kind", "message"), FAULTS, ids=["".join(case[0]) for case in FAULTS]
)
def test_bad_argument_on_one_rank(ranks, changes, kind, message):
    other, own = ranks.run(2, error_of, ring_attention, changes, [1])
    assert type(own) is kind
    assert re.match(message, str(own)), own
    assert type(other) is ValueError
    assert str(other) == f"the call failed on rank 1 with {kind.__name__}: {own}"


def test_ulysses_needs_heads_for_every_rank(ranks):
    for error in ranks.run(4, error_of, ulysses_attention, {"q": leaf(2, 12, 6, 8)}, range(4)):
        assert str(error).startswith("q has 6 heads; that must be a multiple of the group's 4")


def misusing_the_rest(group):
    rank = dist.get_rank(group)
    with pytest.raises(ValueError, match=r"the function differs .*ring.* rank 0; .*ulysses"):
        BOTH[rank](*small(group), group=group)
    with pytest.raises(ValueError, match=r"tensor differs .* \(1, 2\) .* \(1, 4\)"):
        gather(torch.zeros(1, 2 + 2 * rank), group=group)
    with pytest.raises(ValueError, match=r"tensor's length is 6; .* multiple of 4"):
        shard(torch.zeros(1, 6), group=group)
    with pytest.raises(ValueError, match="dim is 1; it must be one of tensor's 1 axes"):
        shard(torch.zeros(8), group=group)
    with pytest.raises(ValueError, match="length is -4"):
        positions(-4, group=group)
    with pytest.raises(ValueError, match="group does not hold this process"):
        positions(8, group=dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(TypeError, match="group is of type list"):
        positions(8, group=[0, 1])


def test_other_errors(ranks):
    ranks.run(2, misusing_the_rest)


def counting_checks(group, method):
    qkv, counts = small(group), []
    for setting in (True, False):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
            method(*qkv, group=group, check=setting).sum().backward()
        counts.append(all_gather.call_count)
    return counts


@each_method
def test_check_costs_one_collective_or_none(ranks, method):
    assert ranks.run(2, counting_checks, method) == [[1, 0]] * 2


def test_without_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ioattn.distributed.positions(8)
    with (
        mock.patch.object(dist, "is_available", return_value=False),
        pytest.raises(RuntimeError, match=r"needs a PyTorch that has torch\.distributed"),
    ):
        ioattn.distributed.positions(8)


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
    for reply in replies:
        assert_accurate(results_with(*reply), inputs, causal=True)
