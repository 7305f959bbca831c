"""Values that random normal inputs never reach: empty rows, extreme scores, NaN."""

import math

import pytest
import torch

import ioattn
import reference
from accuracy import assert_accurate, assert_identical, assert_no_faults, check, fault
from harness import Results, Shape, poisoned_memory, random_inputs, run


@pytest.mark.parametrize(("queries", "keys"), [(34, 1), (500, 130), (40, 0)])
def test_rows_that_see_no_key(device, dtype, queries, keys):
    inputs = random_inputs(Shape(queries=queries, keys=keys), device, dtype, dlse=True)
    results = check(inputs, causal=True)
    empty = slice(queries - keys)
    assert (results.out[:, empty] == 0).all()
    assert (results.lse[..., empty] == -math.inf).all()
    assert (results.dq[:, empty] == 0).all()


def test_nan_gradient_of_an_empty_rows_lse_has_no_effect(device):
    """torch.logaddexp(-inf, -inf) sends one back when partial results are merged."""
    inputs = random_inputs(Shape(queries=300, keys=130), device, dlse=True)
    expected = run(inputs, causal=True, deterministic=True)
    inputs.dlse[..., :170] = math.nan
    assert_identical(run(inputs, causal=True, deterministic=True), expected)


def test_keys_that_no_query_sees_get_no_gradient(device):
    results = check(random_inputs(Shape(queries=70, keys=600), device), causal=True, anchor="start")
    assert (results.dk[:, 70:] == 0).all()
    assert (results.dv[:, 70:] == 0).all()


@pytest.mark.parametrize(
    "shape",
    [Shape(batch=0), Shape(queries=0), Shape(keys=0), Shape(queries=0, keys=0), Shape(heads=0)],
    ids=str,
)
def test_empty_tensors(device, causal, shape):
    inputs = random_inputs(shape, device, dlse=True)
    with poisoned_memory():
        results = run(inputs, causal=causal)
    dq, dk, dv, out, lse = inputs.map(torch.zeros_like)
    assert_identical(results, Results(out, lse - math.inf, dq, dk, dv))


@pytest.mark.parametrize("scale", [0.0, -0.125, -1.0, 1e-30, 1])
def test_scales(device, dtype, causal, scale):
    check(random_inputs(Shape(batch=1), device, dtype), causal=causal, scale=scale)


@pytest.mark.parametrize(
    ("product", "length"), [(-800, 64), (-800, 192), (-800, 1216), (-800, 77), (-250_000, 203)]
)
def test_very_negative_scores(device, dtype, causal, product, length):
    """A zero-filled key past the end would score 0, and take all the weight."""
    inputs = random_inputs(Shape(batch=1, queries=length, keys=length), device, dtype)
    inputs.q[..., 0] = math.sqrt(-product)
    inputs.k[..., 0] = -math.sqrt(-product)
    check(inputs, causal=causal, centred=True)


@pytest.mark.parametrize("length", [64, 192, 1216])
def test_lse_gradient_at_scores_near_minus_100(device, dtype, causal, length):
    """Not centred: this gradient inherits the rounding of the whole LSE, as PyTorch's does."""
    inputs = random_inputs(Shape(batch=1, queries=70, keys=length), device, dtype, dlse=True)
    inputs.q[..., 0] = 28
    inputs.k[..., 0] = -28
    check(inputs, causal=causal)


@pytest.mark.parametrize("scale", [1.0, -0.7])
def test_very_large_scores(device, dtype, causal, scale):
    q, k, *_ = inputs = random_inputs(Shape(queries=64, keys=333), device, dtype)
    q *= 8000
    k *= 8000
    inputs.dout[:] = torch.eye(64, device=device)[:, None]  # So dv holds the rebuilt weights.
    results = run(inputs, causal=causal, scale=scale)
    assert results.lse.median() > 5e8
    assert_no_faults(map(fault, Results._fields, results, (x.nan_to_num() for x in results)))
    assert_no_faults([fault("dv", results.dv, results.dv.clamp(0, 1))])
    assert results.dv.sum(dim=1).min() > 0.99, "a query's largest weight is lost"
    forward = Results(results.out, results.lse, None, None, None)
    assert_accurate(forward, inputs, causal=causal, scale=scale, centred=True)


@pytest.mark.parametrize("dim", [64, 128])
def test_one_huge_lse_among_ordinary_ones(device, dtype, causal, dim):
    """A GPU treats that row's tile in another way than the tiles before and after it."""
    inputs = random_inputs(Shape(batch=1, queries=600, keys=640, dim=dim), device, dtype)
    inputs.k[..., 0] = 32
    inputs.q[..., 0] = 0
    inputs.q[:, 300, :, 0] = 256
    check(inputs, causal=causal, scale=0.125, centred=True)


@pytest.mark.parametrize("step", [0.25, -0.25])
def test_maximum_that_moves_with_every_tile(device, dtype, causal, step):
    inputs = random_inputs(Shape(batch=1, queries=150, keys=700), device, dtype)
    inputs.q[..., 0] = 8
    inputs.k[..., 0] = step * torch.arange(700, device=device)[:, None]
    check(inputs, causal=causal, centred=True)


def test_nan_in_a_query_reaches_its_row_alone(device, dtype, causal):
    inputs = random_inputs(Shape(), device, dtype)
    expected = run(inputs, causal=causal, deterministic=True)
    inputs.q[1, 70, 1, 3] = math.nan
    results = run(inputs, causal=causal, deterministic=True)
    expected.out[1, 70, 1] = expected.lse[1, 1, 70] = expected.dq[1, 70, 1] = math.nan
    seen = 171 if causal else 300
    for actual, gradient in [(results.dk, expected.dk), (results.dv, expected.dv)]:
        gradient[1, :seen, 1] = math.nan
        gradient[1, seen:, 1] = actual[1, seen:, 1]  # Hidden keys' gradients carry no promise.
    assert_identical(results, expected)


@pytest.mark.parametrize("key", [0, 170, 299])
def test_nan_in_a_key_reaches_only_queries_that_see_it(device, dtype, key):
    q, k, v, *_ = random_inputs(Shape(), device, dtype)
    out, lse = ioattn.attention(q, k, v, causal=True, return_lse=True)
    k[1, key, 1, 3] = math.nan
    first = max(key - 100, 0)
    out[1, first:, 1] = lse[1, 1, first:] = math.nan
    assert_identical(ioattn.attention(q, k, v, causal=True, return_lse=True), (out, lse))


def test_nan_in_a_value_reaches_its_column(device, dtype):
    q, k, v, *_ = random_inputs(Shape(), device, dtype)
    out = ioattn.attention(q, k, v)
    v[1, 170, 1, 3] = out[1, :, 1, 3] = math.nan
    assert_identical([ioattn.attention(q, k, v)], [out])


@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_is_unbiased_with_tied_maxima(device, sign):
    q, k, v, *_ = random_inputs(Shape(batch=16, queries=64, keys=200, heads=4), device)
    q[..., 0] = torch.linspace(4, 16, 64, device=device)[:, None]
    k[:, 5, :, 0] = 8
    k[:, 150] = k[:, 5]
    v = sign * (1 + torch.special.ndtr(v.float())).bfloat16()  # Uniform from 1 to 2.
    exact, _ = reference.attention(q.double(), k.double(), v.double(), reference.Options())
    bias = (ioattn.attention(q, k, v) - exact).mean().item() / torch.finfo(torch.bfloat16).eps
    assert abs(bias) < 0.03, f"the mean error is {bias:.3f} units in the last place"


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("gap", [1.3, 4.4, 8.5])
@pytest.mark.parametrize("tied", [slice(5, 7), slice(0, 128), slice(254, 256)], ids=str)
def test_rounding_is_unbiased_when_every_row_has_the_same_ties(device, dim, gap, tied):
    _, _, v, *_ = inputs = random_inputs(Shape(64, 64, 256, heads=4, dim=dim), device)
    q, k = torch.zeros_like(inputs.q), torch.zeros_like(inputs.k)
    q[..., 0] = gap
    k[:, tied, :, 0] = 1
    v = (1 + torch.special.ndtr(v.float())).bfloat16()
    exact, _ = reference.attention(q.double(), k.double(), v.double(), reference.Options(scale=1))
    # Against the exact result's own rounding, which is biased when it is a mean of two values.
    error = ioattn.attention(q, k, v, scale=1).double() - exact.bfloat16().double()
    bias = error.mean().item() / torch.finfo(torch.bfloat16).eps
    assert abs(bias) < 0.15, f"the mean error is {bias:.3f} units in the last place"
