"""The tests' own tools: the reference is attention, and the rule catches small faults."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import reference
from accuracy import assert_accurate, check, largest
from harness import DTYPES, Results, Shape, logits, packing, random_inputs, run


@pytest.mark.parametrize("centred", [False, True])
def test_reference_agrees_with_pytorch(causal, centred):
    q, k, v, *_ = random_inputs(Shape(heads=6, kv_heads=2, v_dim=24), "cpu", torch.float64)
    options = reference.Options(causal=causal, anchor="start")
    expected = scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in (q, k, v)), is_causal=causal, enable_gqa=True
    )
    out, _ = reference.attention(q, k, v, options, centred)
    torch.testing.assert_close(out, expected.transpose(1, 2), rtol=0, atol=1e-13)


def test_reference_masks_by_hand():
    """Two sequences, of 17 and 2 tokens; the first hides its first block from its 17th query."""
    layout = torch.tensor([[[[1, 1], [0, 1]]], [[[1, 0], [0, 0]]]], dtype=torch.bool)
    mask = SimpleNamespace(layout=layout, block_size=(16, 16))
    options = reference.Options(causal=True, block_mask=mask, **packing([17, 2], [17, 2], "cpu"))
    tokens = torch.zeros(1, 20, 1, 1)
    seen = reference.visible(tokens, tokens, options)[0, 0]
    expected = [*(list(range(i + 1)) for i in range(16)), [16], [17], [17, 18], []]
    assert [row.nonzero().flatten().tolist() for row in seen] == expected


def test_reference_scores_one_by_one():
    q, k, v, *_ = random_inputs(Shape(1, 3, 5, heads=1, dim=4), "cpu", torch.float64)
    bias, mask = logits((3, 5), "cpu", torch.float64).detach(), torch.arange(5) != 2
    per_head = {"alibi_slopes": torch.tensor([0.25]), "sinks": torch.tensor([0.5])}
    options = reference.Options(window=(2, 1), mask=mask, bias=bias, softcap=1.5, **per_head)
    out, lse = reference.attention(q, k, v, options)
    for row, keys in enumerate([[0, 1, 3], [1, 3, 4], [3, 4]]):
        capped = {j: 1.5 * math.tanh(q[0, row, 0] @ k[0, j, 0] / 2 / 1.5) for j in keys}
        terms = {j: math.exp(s - 0.25 * abs(row + 2 - j) + bias[row, j]) for j, s in capped.items()}
        total = sum(terms.values()) + math.exp(0.5)
        expected = sum(term / total * v[0, j, 0] for j, term in terms.items())
        torch.testing.assert_close(out[0, row, 0], expected, rtol=0, atol=1e-13)
        assert lse[0, 0, row].item() == pytest.approx(math.log(total), abs=1e-13)


@pytest.mark.parametrize("name", ["dbias", "dsinks"])
@pytest.mark.parametrize("precision", DTYPES["cpu"], ids=str)
def test_rule_catches_a_sum_that_leaves_out_a_few_rows(precision, name):
    inputs = random_inputs(Shape(), "cpu", precision)
    options = {
        "bias": logits((300,), "cpu", precision),
        "sinks": logits((2,), "cpu", precision, mean=5),
    }
    fewer = inputs._replace(dout=inputs.dout.clone())
    fewer.dout[1, -8:] = 0
    results = run(inputs, **options)._replace(**{name: getattr(run(fewer, **options), name)})
    with pytest.raises(AssertionError, match=rf"\n{name} .*\n  worst at"):
        assert_accurate(results, inputs, **options)


@pytest.mark.parametrize("name", Results._fields)
@pytest.mark.parametrize("precision", DTYPES["cpu"], ids=str)
def test_rule_catches_one_key_too_many(precision, name):
    inputs = random_inputs(Shape(), "cpu", precision)
    wrong = getattr(run(inputs, causal=True, anchor=101), name)
    results = run(inputs, causal=True, anchor=100)._replace(**{name: wrong})
    with pytest.raises(AssertionError, match=rf"\n{name} .*\n  worst at"):
        assert_accurate(results, inputs, causal=True, anchor=100)


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv", "dbias"])
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_only_the_rows_bounds_catch_a_small_fault_in_late_causal_rows(half, name):
    inputs = random_inputs(Shape(1, 512, 512, heads=1), "cpu", half)
    options = {"causal": True, "bias": logits((1, 512, 512), "cpu", half)}
    results = check(inputs, **options)
    spoiled = getattr(results, name)
    # The tensor's floor is an epsilon of its largest value, which is in an early row.
    spoiled[:, -16:] += torch.finfo(half).eps * largest(spoiled)
    with pytest.raises(AssertionError, match=rf"(?s)\n{name} .*within the tensor's bound, but"):
        assert_accurate(results, inputs, **options)


def with_fewer_bits(tensor, bits):
    mantissa, exponent = tensor.frexp()
    return torch.ldexp((mantissa * 2**bits).round() / 2**bits, exponent)


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_only_the_mean_error_catches_a_small_fault_in_every_float32_element(name):
    inputs = random_inputs(Shape(), "cpu", torch.float32)
    results = check(inputs)
    spoiled = results._replace(**{name: getattr(results, name) * (1 + 16 * torch.finfo().eps)})
    with pytest.raises(AssertionError, match=rf"\n{name} .*the root-mean-square error is"):
        assert_accurate(spoiled, inputs)


@pytest.mark.parametrize("shape", [Shape(1, 1, 3, 1), Shape(1, 12, 40), Shape()], ids=str)
@pytest.mark.parametrize("planted", ["keys of 14 bits", "scale", "a lost key", "one element"])
def test_float32_rule_catches_a_planted_fault_at_every_size(shape, planted):
    inputs = random_inputs(shape, "cpu", torch.float32)
    results = check(inputs)
    if planted == "keys of 14 bits":
        results = run(inputs._replace(k=with_fewer_bits(inputs.k, 14)))
    elif planted == "scale":
        results = run(inputs, scale=1.00005 * shape.dim**-0.5)
    elif planted == "a lost key":
        results = run(inputs, mask=torch.arange(shape.keys) > 0)
    else:
        results.out[0, 0, 0, 0] += 3e-5 * largest(results.out)
    with pytest.raises(AssertionError, match=r"\n(out|dq|dk|dv) "):
        assert_accurate(results, inputs)


def test_rule_catches_and_locates_one_nan():
    inputs = random_inputs(Shape(), "cpu")
    results = run(inputs)
    results.dk[1, 17, 0, 5] = torch.nan
    with pytest.raises(AssertionError, match=r"1 NaN.*\n  worst at \(1, 17, 0, 5\)"):
        assert_accurate(results, inputs)
