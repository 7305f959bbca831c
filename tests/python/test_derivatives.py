"""The values of tangents and second derivatives, beside those of plain attention."""

import math

import pytest
import torch

import ioattn
from accuracy import assert_no_faults, fault
from cases import EVERYTHING, case
from derivatives_harness import check_derivatives, our_derivatives, random_direction, tensors_of
from harness import DTYPES, Shape, logits, random_inputs, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

SHAPE = Shape(2, 70, 133, 4, 2, 24, 40)


def checked(features, shape=SHAPE, dtype=torch.float64, **more):
    inputs, options = case(features, shape, "cpu", dtype)
    return check_derivatives(inputs, **options | more)


@pytest.mark.parametrize(
    "features",
    [
        "plain",
        "window",
        "mask",
        "bias",
        "alibi",
        "softcap",
        "sinks",
        "dropout",
        "padded",
        "packed",
        "sparse",
    ],
)
def test_each_option(features):
    checked(features)


@pytest.mark.parametrize("features", EVERYTHING)
@pytest.mark.parametrize("dtype", DTYPES["cpu"], ids=str)
def test_all_options_at_once(features, dtype):
    checked(features, dtype=dtype, causal=True)


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_other_levels(level, monkeypatch):
    if level == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    monkeypatch.setenv("IOATTN_CPU_ISA", level)
    checked(EVERYTHING[0], dtype=torch.float32, causal=True)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(1, 1, 1, 1, 1, 1, 1),
        Shape(2, 3, 1100, 2, 1, 16),  # Its keys are split.
        Shape(1, 1100, 90, 1, 1, 8),  # It has several blocks of queries.
        Shape(1, 20, 20, 1, 1, 512, 300),
    ],
    ids=str,
)
def test_shapes(shape, causal):
    checked("bias-softcap", shape, causal=causal)


@pytest.mark.parametrize("shape", [(133,), (70, 1), (2, 1, 70, 133), (4, 1, 1)], ids=str)
def test_a_bias_that_broadcasts(shape):
    checked("softcap", bias=logits(shape, "cpu", torch.float64))


@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_an_empty_axis(axis):
    inputs = random_inputs(SHAPE._replace(**{axis: 0}), "cpu", torch.float32, dlse=True)
    tensors = tensors_of(inputs, {})
    found = our_derivatives({}, tensors, inputs[3:], tensors, tensors)
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("features", ["plain", "packed-softcap-bias-dropout"])
def test_functions(features):
    table = torch.linspace(0.5, 1.5, 4, dtype=torch.float64)
    checked(
        features,
        score_mod=lambda s, b, h, i, j: torch.sin(s * table[h]) + s * torch.sigmoid(s + j % 3),
        mask_mod=lambda b, h, i, j: (i + j) % 5 != 0,
    )


def test_a_score_mod_that_is_nan_where_keys_are_hidden():
    def score_mod(s, b, h, i, j):
        return torch.sqrt(i - j + 0.5 + s.sin() / 4)

    def clamped(s, b, h, i, j):
        return torch.sqrt((i - j).clamp(min=0) + 0.5 + s.sin() / 4)

    inputs, _ = case("plain", SHAPE, "cpu", torch.float64)
    tensors = tensors_of(inputs, {})
    directions = random_direction(tensors, 1), random_direction(tensors, 2)
    found = our_derivatives(
        {"score_mod": score_mod, "causal": True}, tensors, inputs[3:], *directions
    )
    assert_same(found, checked("plain", score_mod=clamped, causal=True))


def assert_same(found, expected):
    assert_no_faults(fault(name, found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("with_sinks", [False, True])
def test_nan_in_left_padding_and_its_tangents(with_sinks):
    inputs, options = case("sinks" * with_sinks, Shape(queries=150, keys=150, dim=16), "cpu")
    inputs.dlse[..., :65] = 0
    options |= {"causal": True, "mask": torch.arange(150) >= 65}
    tensors = tensors_of(inputs, options)
    directions = random_direction(tensors, 1), random_direction(tensors, 2)
    expected = our_derivatives(options, tensors, inputs[3:], *directions)
    for tensor in inputs.dout, *(each[name] for each in (tensors, *directions) for name in "qkv"):
        tensor[:, :65] = math.nan
    assert_same(our_derivatives(options, tensors, inputs[3:], *directions), expected)


def test_the_number_of_threads_changes_no_bit():
    inputs, options = case("bias-sinks-dropout", Shape(1, 300, 300, 1, 1, 16), "cpu", torch.float32)
    tensors = tensors_of(inputs, options)
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 5:
            torch.set_num_threads(count)
            results.append(our_derivatives(options, tensors, inputs[3:], tensors, tensors))
    finally:
        torch.set_num_threads(threads)
    assert_same(*results)


def test_a_row_of_the_lowest_bias_has_the_mean_of_the_tangents_of_v():
    q, k, v, *_ = random_inputs(Shape(1, 12, 80, 1), "cpu", torch.float32)
    bias = torch.full((80,), torch.finfo(torch.float32).min)
    _, tangent = torch.func.jvp(lambda v: ioattn.attention(q, k, v, bias=bias), (v,), (k,))
    torch.testing.assert_close(tangent, k.mean(1, keepdim=True).expand_as(tangent))


def test_memory_is_linear_at_length_65536():
    """The scores alone would take 16 GiB."""
    program = """
import resource, torch, ioattn
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
def both(length):
    q, k, v = (torch.randn(1, length, 1, 16, requires_grad=True) for _ in range(3))
    def attend(q, k, v): return ioattn.attention(q, k, v, window=(100, 0))
    out, tangent = torch.func.jvp(attend, (q, k, v), (v, q, k))
    (dq,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
    (dq.square().sum() + tangent.sum()).backward()
    assert k.grad.isfinite().all() and k.grad.any()
both(64)
before = peak()
both(65536)
print((peak() - before) // 1024)
"""
    assert int(run_python("-c", program)) < 256
