"""ioattn.merge."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import ioattn
import reference
from accuracy import assert_accurate, assert_no_faults, fault, largest, rule_fault
from harness import (
    Shape,
    accumulator_of,
    attend,
    coin_flips,
    differentiate,
    logits,
    nan_workspace,
    packing,
    random_inputs,
)
from ioattn._native import _core
from test_layouts import each_layout, numbers_in_buffer

NAMES = ("out", "lse", "dout", "dlse")


def random_parts(count, device, dtype=torch.bfloat16, shape=(2, 37, 3, 24), seed=0):
    """The stacked outputs and LSEs, and the gradients of the merged ones."""
    generator = torch.Generator().manual_seed(seed)
    *batch, queries, heads, _ = shape
    outs = torch.randn(count + 1, *shape, generator=generator).to(device, dtype)
    lses = torch.randn(count + 1, *batch, heads, queries, generator=generator)
    lses = lses.to(device, accumulator_of(dtype))
    return outs[1:], 2 * lses[1:], outs[0], lses[0]


def merge_stacks(outs, lses):
    return ioattn.merge(outs.unbind(), lses.unbind())


def both_passes(outs, lses, dout, dlse, merge=merge_stacks):
    """The results, and the stacked gradients of the parts."""
    leaves = outs.detach().requires_grad_(), lses.detach().requires_grad_()
    out, lse = merge(*leaves)
    given = [(x, dx) for x, dx in [(out, dout), (lse, dlse)] if dx is not None]
    results, gradients = zip(*given, strict=True)
    gradients = torch.autograd.grad(results, leaves, gradients, materialize_grads=True)
    return out.detach(), lse.detach(), *gradients


def assert_same(actual, expected, context=""):
    assert_no_faults(map(fault, NAMES, actual, expected), context)


def check(*parts):
    """The accuracy rule. An LSE's gradient is a difference, so its floor is that of a term."""
    outs, _, dout, _ = parts
    results = both_passes(*parts)
    exact = both_passes(*(x if x is None else x.double() for x in parts), reference.merge)
    plain, units = both_passes(*parts, reference.merge), 1.0
    if outs.dtype == torch.float64:  # As in accuracy.py.
        plain = both_passes(*(x if x is None else x.float() for x in parts), reference.merge)
        units = 2 * torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
    term = 0 if dout is None else largest((dout.double() * exact[0]).norm(dim=-1))
    faults = []
    for name, actual, yardstick, expected in zip(NAMES, results, plain, exact, strict=True):
        assert actual.dtype == (accumulator_of(outs.dtype) if "lse" in name else outs.dtype)
        errors, terms = units * (yardstick - expected), {"lse": 1, "dlse": term}.get(name, 0)
        faults.append(rule_fault(name, actual, expected, outs.dtype, errors, terms))
    assert_no_faults(faults, f"{len(outs)} parts of {tuple(outs.shape[1:])}, {outs.dtype}")
    return results


@pytest.mark.parametrize("count", [1, 2, 3, 9, 70])
@pytest.mark.parametrize("shape", [(2, 37, 3, 24), (37, 3, 24)], ids=["batched", "packed"])
def test_accuracy(device, dtype, count, shape):
    check(*random_parts(count, device, dtype, shape))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 5, 3, 7), (3, 700, 4, 128), (9, 2, 300), (70_000, 1, 2, 8)], ids=str
)
def test_shapes(device, shape):
    check(*random_parts(3, device, shape=shape))


@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8), (2, 5, 0, 8), (0, 2, 8)], ids=str)
def test_empty_tensors(device, shape):
    outs, lses, *_ = parts = random_parts(2, device, shape=shape)
    assert [x.shape for x in both_passes(*parts)] == [
        x.shape for x in (outs[0], lses[0], outs, lses)
    ]


def test_gradient_of_one_result_alone(device):
    outs, lses, dout, dlse = random_parts(3, device)
    check(outs, lses, dout, None)
    check(outs, lses, None, dlse)


@pytest.mark.parametrize("shift", [-30_000, 30_000, 1e30])
def test_lses_far_from_zero(device, dtype, shift):
    outs, lses, dout, _ = random_parts(3, device, dtype)
    check(outs, (lses + shift).float().to(lses.dtype), dout, None)


def test_empty_part_adds_nothing_whatever_it_holds(device, dtype):
    outs, lses, dout, dlse = random_parts(4, device, dtype)
    empty = ~coin_flips(lses.shape, device, density=0.5)
    empty[2] &= ~empty.all(dim=0)
    lses[empty] = -math.inf
    expected = check(outs, lses, dout, dlse)
    assert not expected[2][empty.mT].any()
    assert not expected[3][empty].any()
    outs[empty.mT] = math.nan
    assert_same(both_passes(outs, lses, dout, dlse), expected)


def test_row_that_is_empty_in_every_part(device, dtype):
    outs, lses, *_ = parts = random_parts(3, device, dtype)
    out, lse, douts, dlses = both_passes(*parts)
    lses[..., 5], outs[:, :, 5] = -math.inf, math.nan
    out[:, 5], lse[..., 5], douts[:, :, 5], dlses[..., 5] = 0, -math.inf, 0, 0
    assert_same(both_passes(*parts), (out, lse, douts, dlses))


def test_nan_propagates(device):
    outs, lses, *_ = random_parts(3, device)
    out, lse = merge_stacks(outs, lses)
    outs[1, 0, 4, 2, 7] = out[0, 4, 2, 7] = math.nan
    lses[2, 1, 0, 9] = out[1, 9, 0] = lse[1, 0, 9] = math.nan
    assert_same(merge_stacks(outs, lses), (out, lse))


@each_layout
def test_inputs_and_outputs_amid_nan(device, place):
    outs, lses, dout, dlse = parts = random_parts(2, device)
    expected = both_passes(*parts)
    # Each part has a layout of its own.
    outs, lses = ((place(x[0]).copy_(x[0]), x[1]) for x in (outs, lses))
    dout, dlse = (place(x).copy_(x) for x in (dout, dlse))
    out, lse, douts, dlses = place(dout), place(dlse), *(tuple(map(place, x)) for x in (outs, lses))
    _core.merge(outs, lses, out, lse, nan_workspace)
    _core.merge_backward(outs, lses, dout, dlse, douts, dlses, nan_workspace)
    assert_same((out, lse, torch.stack(douts), torch.stack(dlses)), expected)
    for tensor in (out, lse, *douts, *dlses):
        assert numbers_in_buffer(tensor) == tensor.numel(), "memory beside a result was written"


def test_one_part_given_twice_and_the_gradient_of_a_sum(device):
    (out,), (lse,), *_ = random_parts(1, device)
    out, lse = out.clone().requires_grad_(), lse.clone().requires_grad_()
    merged, total = ioattn.merge([out, out], [lse, lse])
    (merged.sum() + total.sum()).backward()
    torch.testing.assert_close((merged, total), (out, lse + math.log(2)))
    torch.testing.assert_close(out.grad, torch.ones_like(out))
    torch.testing.assert_close(lse.grad, torch.ones_like(lse), rtol=0, atol=1e-4)


@pytest.mark.parametrize("cuts", [(0, 300), (0, 170, 300), (0, 1, 1, 128, 250, 300)], ids=str)
def test_parts_give_attention_over_the_union(device, dtype, causal, cuts):
    """Under the causal mask, later parts have empty rows, and the first 40 are empty in all."""
    inputs = random_inputs(Shape(queries=340), device, dtype, dlse=True)

    def in_parts(q, k, v):
        parts = [
            attend(q, k[:, first:last], v[:, first:last], causal=causal, anchor=-40 - first)
            for first, last in pairwise(cuts)
        ]
        return ioattn.merge(*zip(*parts, strict=True))

    assert_accurate(differentiate(in_parts, inputs), inputs, causal=causal)


def test_sinks_in_one_part(device):
    inputs, sinks = random_inputs(Shape(), device), logits((2,), device, torch.float32, mean=5)

    def in_parts(q, k, v, sinks):
        parts = attend(q, k[:, :99], v[:, :99], sinks=sinks), attend(q, k[:, 99:], v[:, 99:])
        return ioattn.merge(*zip(*parts, strict=True))

    assert_accurate(differentiate(in_parts, inputs, sinks=sinks), inputs, sinks=sinks)


def test_packed_parts_give_attention_over_the_union(device):
    """The parts are each sequence's even and odd keys."""
    queries, keys = [70, 0, 129, 3], [70, 10, 0, 258]
    inputs = random_inputs(Shape(1, sum(queries) + 2, sum(keys)), device, dlse=True)
    halves = packing(queries, [n // 2 for n in keys], device)

    def in_parts(q, k, v):
        attention = partial(ioattn.attention_varlen, return_lse=True, **halves)
        parts = [attention(q[0], k[0, first::2], v[0, first::2]) for first in (0, 1)]
        out, lse = ioattn.merge(*zip(*parts, strict=True))
        return out[None], lse[None]

    assert_accurate(differentiate(in_parts, inputs), inputs, **packing(queries, keys, device))


@pytest.mark.parametrize("shape", [(2, 3, 2, 2), (3, 2, 2)], ids=["batched", "packed"])
def test_gradcheck(shape):
    outs, lses, *_ = random_parts(3, "cpu", torch.float64, shape)
    assert torch.autograd.gradcheck(merge_stacks, (outs.requires_grad_(), lses.requires_grad_()))


@pytest.mark.parametrize("index", range(4))
def test_one_tensor_requires_a_gradient(index):
    outs, lses, dout, dlse = parts = random_parts(2, "cpu")
    *_, douts, dlses = both_passes(*parts)
    tensors = [x.clone() for x in (*outs, *lses)]
    tensors[index].requires_grad_()
    torch.autograd.backward(ioattn.merge(tensors[:2], tensors[2:]), (dout, dlse))
    assert torch.equal(tensors[index].grad, (*douts, *dlses)[index])


def test_same_results_without_autograd_and_when_recomputed(device):
    outs, lses, *_ = parts = random_parts(3, device)
    expected = both_passes(*parts)
    with torch.inference_mode():
        assert_same(merge_stacks(outs, lses), expected)
    recomputed = partial(checkpoint, merge_stacks, use_reentrant=False)
    assert_same(both_passes(*parts, recomputed), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 70])
def test_graph_of_both_passes(count):
    parts = random_parts(count, "cuda")
    both_passes(*parts)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes(*parts)
    for seed in range(1, 3):
        fresh = random_parts(count, "cuda", seed=seed)
        for tensor, values in zip(parts, fresh, strict=True):
            tensor.copy_(values)
        expected = both_passes(*fresh)
        graph.replay()
        assert_same(results, expected, f"replay {seed}")


def test_double_backward_raises():
    outs, lses, dout, _ = random_parts(2, "cpu")
    out, _ = merge_stacks(outs, lses.requires_grad_())
    (dlses,) = torch.autograd.grad(out, lses, dout, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"merge .*double backward"):
        (dlses.square().sum() + lses.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_raises():
    outs, lses, *_ = random_parts(2, "cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=r"merge .*forward-mode"):
        merge_stacks(outs, forward_ad.make_dual(lses, torch.ones_like(lses)))


BAD_PARTS = {
    "stack": (lambda o, s: (o, list(s)), TypeError, r"outs .*unbind"),
    "generator": (lambda o, s: (list(o), iter(s)), TypeError, r"lses .*list or tuple"),
    "none": (lambda o, s: ([o[0], None], list(s)), TypeError, r"outs\[1\] .*NoneType"),
    "no-parts": (lambda o, s: ([], []), ValueError, r"outs is empty"),
    "no-lses": (lambda o, s: (list(o), []), ValueError, r"lses is empty"),
    "too-few": (lambda o, s: (list(o), [s[0]]), ValueError, r"lses has 1 .*outs has 2"),
    "too-many": (lambda o, s: ([o[0]], list(s)), ValueError, r"lses has 2 .*outs has 1"),
    "rank": (lambda o, s: (list(o[:, 0, 0]), list(s)), ValueError, r"outs\[0\] .*axes"),
    "shape": (lambda o, s: ([o[0], o[1, :, 1:]], list(s)), ValueError, r"outs\[1\] .*shape"),
    "dtype": (lambda o, s: ([o[0], o[1].half()], list(s)), ValueError, r"outs\[1\] .*float16"),
    "complex": (lambda o, s: ([o[0], o[1].cfloat()], list(s)), ValueError, r"outs\[1\] .*complex"),
    "lse-dtype": (lambda o, s: (list(o), list(s.half())), ValueError, r"lses\[0\] .*float32"),
    "lse-axes": (lambda o, s: (list(o), list(s.mT)), ValueError, r"lses\[0\] .*heads, queries"),
    "swapped": (lambda o, s: (list(s), list(o)), ValueError, r"lses\[0\] .*axes"),
}


@pytest.mark.parametrize("kind", BAD_PARTS)
def test_bad_parts(kind):
    change, error, message = BAD_PARTS[kind]
    with pytest.raises(error, match=f"^{message}"):
        ioattn.merge(*change(*random_parts(2, "cpu")[:2]))


@pytest.mark.gpu
def test_parts_on_different_devices():
    outs, lses, *_ = random_parts(2, "cuda")
    with pytest.raises(ValueError, match=r"^lses\[1\] .*cpu.*cuda"):
        ioattn.merge(list(outs), [lses[0], lses[1].cpu()])
