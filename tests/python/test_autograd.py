"""ioattn.attention among PyTorch's ways of differentiating and recording."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ioattn
from accuracy import assert_accurate, assert_identical
from harness import Shape, differentiate, logits, nan_workspace, random_inputs, run
from ioattn._native import _core

TINY = Shape(batch=2, queries=5, keys=7, heads=4, kv_heads=2, dim=3, v_dim=2)


def leaves(inputs):
    return [tensor.clone().requires_grad_() for tensor in inputs[:3]]


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"causal": True, "anchor": "start", "scale": -0.7}, {"scale": 0}],
    ids=str,
)
def test_gradcheck(options):
    attention = partial(ioattn.attention, return_lse=True, **options)
    assert torch.autograd.gradcheck(attention, leaves(random_inputs(TINY, "cpu", torch.float64)))


def test_gradcheck_with_empty_rows():
    def attention(q, k, v):
        out, lse = ioattn.attention(q, k, v, causal=True, anchor=-2, return_lse=True)
        return out, lse.exp()

    assert torch.autograd.gradcheck(attention, leaves(random_inputs(TINY, "cpu", torch.float64)))


def test_output_is_the_same_with_and_without_lse_or_autograd(device, dtype):
    inputs = random_inputs(Shape(), device, dtype)
    expected = run(inputs)
    assert_identical([ioattn.attention(*inputs[:3])], expected)
    assert_identical([ioattn.attention(*leaves(inputs))], expected)
    with torch.inference_mode():
        assert_identical(ioattn.attention(*inputs[:3], return_lse=True), expected)


def test_lse_is_skipped_when_nothing_needs_it():
    q, k, v = leaves(random_inputs(TINY, "cpu"))
    with mock.patch.object(_core, "forward", wraps=_core.forward) as forward, torch.no_grad():
        assert not ioattn.attention(q, k, v).requires_grad
    assert forward.call_args.args[4] is None


def test_gradient_of_the_lse_alone(device):
    inputs = random_inputs(Shape(), device, dlse=True)
    qkv = leaves(inputs)
    out, lse = ioattn.attention(*qkv, return_lse=True)
    results = (out, lse, *torch.autograd.grad(lse, qkv, inputs.dlse))
    assert_accurate(results, inputs._replace(dout=torch.zeros_like(out)))


@pytest.mark.parametrize("index", range(3), ids=list("qkv"))
def test_one_input_requires_a_gradient(index):
    inputs = random_inputs(TINY, "cpu")
    expected = run(inputs)
    inputs[index].requires_grad_()
    ioattn.attention(*inputs[:3]).backward(inputs.dout)
    assert torch.equal(inputs[index].grad, expected[2 + index])


def learned_options():
    return {"bias": logits((4, 1, 7), "cpu"), "sinks": logits((4,), "cpu")}


@pytest.mark.parametrize("name", ["bias", "sinks"])
def test_only_an_option_requires_a_gradient(name):
    inputs, options = random_inputs(TINY, "cpu"), learned_options()
    expected = getattr(run(inputs, **options), f"d{name}")
    constants = {other: tensor.detach() for other, tensor in options.items() if other != name}
    ioattn.attention(*inputs[:3], **options | constants).backward(inputs.dout)
    assert torch.equal(options[name].grad, expected)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("sinks", [False, True])
def test_only_required_gradients_are_computed(bias, sinks):
    options = learned_options()
    options["bias"].requires_grad_(bias)
    options["sinks"].requires_grad_(sinks)
    with mock.patch.object(_core, "backward", wraps=_core.backward) as backward:
        run(random_inputs(TINY, "cpu"), **options)
    rest, dbias, dsinks, *_ = *backward.call_args.args[12:], None, None
    assert [x is not None for x in (rest, dbias, dsinks)] == [True, bias, sinks]


def test_rest_of_the_lse_is_kept_only_for_backward_with_a_bias():
    inputs = random_inputs(TINY, "cpu")
    with mock.patch.object(_core, "forward", wraps=_core.forward) as forward:
        run(inputs, sinks=learned_options()["sinks"])
        with torch.no_grad():
            ioattn.attention(*inputs[:3], return_lse=True, **learned_options())
    assert [call.args[7] for call in forward.call_args_list] == [None, None]


def test_slopes_may_require_a_gradient_where_none_is_recorded():
    q, k, v, *_ = random_inputs(TINY, "cpu")
    slopes = torch.nn.Parameter(torch.ones(4))
    expected = ioattn.attention(q, k, v, alibi_slopes=slopes.detach())
    with torch.no_grad():
        assert torch.equal(ioattn.attention(q, k, v, alibi_slopes=slopes), expected)
    assert not ioattn.attention_weights(q, k, alibi_slopes=slopes).requires_grad


def test_backward_takes_the_output_and_lse_of_more_keys(device):
    q, k, v, dout, _ = inputs = random_inputs(Shape(), device)
    out, lse = ioattn.attention(q, k, v, causal=True, return_lse=True)
    shares, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for dq, keys in zip(shares, [slice(0, 170), slice(170, 300)], strict=True):
        options = {"causal": True, "anchor": 100 - keys.start}
        tensors = (q, k[:, keys], v[:, keys], out, lse, dout, None, dq, dk[:, keys], dv[:, keys])
        _core.backward(*tensors, options, nan_workspace)
    assert_accurate((out, lse, shares.sum(dim=0), dk, dv), inputs, causal=True)


@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize("given", [None, False, True])
def test_deterministic_follows_pytorch_unless_given(switch, given):
    with (
        mock.patch("torch.are_deterministic_algorithms_enabled", return_value=switch),
        mock.patch.object(_core, "backward", wraps=_core.backward) as backward,
    ):
        run(random_inputs(TINY, "cpu"), deterministic=given)
    options = backward.call_args.args[10]
    assert options.get("deterministic", False) is (switch if given is None else given)


def test_activation_checkpointing(device):
    inputs = random_inputs(Shape(), device)
    attention = partial(ioattn.attention, deterministic=True, return_lse=True)
    results = differentiate(partial(checkpoint, attention, use_reentrant=False), inputs)
    assert_identical(results, run(inputs, deterministic=True))


def test_a_graph_of_the_backward_pass_changes_no_bit(device):
    inputs = random_inputs(Shape(), device)
    q, k, v = leaves(inputs)
    out = ioattn.attention(q, k, v, deterministic=True)
    (dq,) = torch.autograd.grad(out, q, inputs.dout, create_graph=True)
    assert torch.equal(dq, run(inputs, deterministic=True).dq)


def test_negated_views_count_as_their_values():
    inputs = random_inputs(TINY, "cpu", dlse=True)
    assert_identical(run(inputs.map(lambda x: torch._neg_view(-x))), run(inputs))


def test_zero_gradient_that_has_no_memory():
    q, k, v = leaves(random_inputs(TINY, "cpu"))
    ioattn.attention(q, k, v).sgn().sum().backward()
    assert (q.grad == 0).all()


def test_parameters_and_plain_subclasses():
    class Tagged(torch.Tensor):
        pass

    q, k, v, *_ = random_inputs(TINY, "cpu")
    out = ioattn.attention(q.as_subclass(Tagged), torch.nn.Parameter(k), v)
    assert torch.equal(out, ioattn.attention(q, k, v))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float32], ids=str)
def test_the_output_is_the_same_with_no_lse_and_no_gradient(device, precision, causal):
    inputs = random_inputs(Shape(queries=40, keys=50, heads=4, kv_heads=2), device, precision)
    expected = run(inputs, causal=causal, scale=0.1, deterministic=True)
    qkv = leaves(inputs)
    with mock.patch("torch.are_deterministic_algorithms_enabled", return_value=True):
        unrecorded = ioattn.attention(*inputs[:3], causal=causal, scale=0.1)
        out = ioattn.attention(*qkv, causal=causal, scale=0.1)
    assert_identical([unrecorded], expected)
    assert_identical((out, expected.lse, *torch.autograd.grad(out, qkv, inputs.dout)), expected)
