"""The values of tangents and second derivatives, beside those of plain attention."""

import math
from functools import partial

import pytest
import torch

import ioattn
import reference
from accuracy import assert_no_faults, fault, root_mean_square
from cases import EVERYTHING, case
from derivatives_harness import check_derivatives, our_derivatives, random_direction, tensors_of
from harness import Shape, logits, padding, random_inputs, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

SHAPE = Shape(2, 70, 133, 4, 2, 24, 40)
FINEST = {"cpu": torch.float64, "cuda": torch.float32}


def checked(features, device, shape=SHAPE, dtype=None, **more):
    inputs, options = case(features, shape, device, dtype or FINEST[device])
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
def test_each_option(features, device):
    checked(features, device, dtype=torch.float16 if device == "cuda" else None)


@pytest.mark.parametrize("features", EVERYTHING)
def test_all_options_at_once(features, device, dtype):
    checked(features, device, dtype=dtype, causal=True)


@pytest.mark.parametrize("level", ["baseline", "avx2"])
def test_other_levels(level, monkeypatch):
    if level == "avx2" and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs AVX2")
    monkeypatch.setenv("IOATTN_CPU_ISA", level)
    checked(EVERYTHING[0], "cpu", dtype=torch.float32, causal=True)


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
def test_shapes(shape, device):
    for causal in False, True:
        checked("bias-softcap", device, shape, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(64, 64), (80, 80), (128, 128), (192, 128), (256, 256), (300, 36)]
)
def test_each_tile_of_a_gpu(dim, v_dim):
    for causal in False, True:
        checked(
            "plain", "cuda", Shape(2, 333, 400, 4, 2, dim, v_dim), torch.bfloat16, causal=causal
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [Shape(1, 70, 40000, 1, 1, 64), Shape(1, 20000, 70, 2, 1, 64)], ids=str
)
@pytest.mark.parametrize("precision", [torch.float16, torch.float32], ids=str)
def test_sums_of_several_runs(shape, precision):
    checked("plain", "cuda", shape, precision)


@pytest.mark.parametrize("shape", [(133,), (70, 1), (2, 1, 70, 133), (4, 1, 1)], ids=str)
def test_a_bias_that_broadcasts(shape):
    checked("softcap", "cpu", bias=logits(shape, "cpu", torch.float64))


@pytest.mark.gpu
def test_a_bias_that_broadcasts_on_a_gpu_gets_the_sums_of_a_whole_one():
    """Those sums may cancel, so their error is judged by the size of their terms."""
    inputs, options = case("softcap", SHAPE, "cuda", torch.float32)
    whole = 2, 4, 70, 133
    checked("softcap", "cuda", bias=logits(whole, "cuda", torch.float32))

    def of(bias):
        tensors = tensors_of(inputs, {"bias": bias})
        return our_derivatives(options, tensors, inputs[3:], tensors, tensors)["dbias'"].double()

    for shape in (133,), (70, 1), (2, 1, 70, 133), (4, 1, 1):
        bias = logits(shape, "cuda", torch.float32)
        terms = of(bias.expand(whole).contiguous())
        allowed = 4 * torch.finfo(torch.float32).eps * terms.abs().sum_to_size(shape)
        assert ((of(bias) - terms.sum_to_size(shape)).abs() <= allowed).all(), shape


@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_an_empty_axis(axis, device):
    inputs = random_inputs(SHAPE._replace(**{axis: 0}), device, torch.float32, dlse=True)
    tensors = tensors_of(inputs, {})
    found = our_derivatives({}, tensors, inputs[3:], tensors, tensors)
    assert not any(x.any() for x in found.values())


def test_sinks_without_keys(device):
    checked("sinks", device, SHAPE._replace(keys=0))


@pytest.mark.parametrize("features", ["plain", "packed-softcap-bias-dropout"])
def test_functions(features, device):
    table = torch.linspace(0.5, 1.5, 4, dtype=FINEST[device], device=device)
    checked(
        features,
        device,
        score_mod=lambda s, b, h, i, j: torch.sin(s * table[h]) + s * torch.sigmoid(s + j % 3),
        mask_mod=lambda b, h, i, j: (i + j) % 5 != 0,
    )


def test_a_score_mod_that_is_nan_where_keys_are_hidden(device):
    def score_mod(s, b, h, i, j):
        return torch.sqrt(i - j + 0.5 + s.sin() / 4)

    def clamped(s, b, h, i, j):
        return torch.sqrt((i - j).clamp(min=0) + 0.5 + s.sin() / 4)

    inputs, _ = case("plain", SHAPE, device, FINEST[device])
    tensors = tensors_of(inputs, {})
    directions = random_direction(tensors, 1), random_direction(tensors, 2)
    found = our_derivatives(
        {"score_mod": score_mod, "causal": True}, tensors, inputs[3:], *directions
    )
    assert_same(found, checked("plain", device, score_mod=clamped, causal=True))


def assert_same(found, expected):
    assert_no_faults(fault(name, found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("dim", [16, 320])
def test_nan_in_left_padding_and_its_tangents(with_sinks, dim, device):
    inputs, options = case("sinks" * with_sinks, Shape(queries=150, keys=150, dim=dim), device)
    inputs.dlse[..., :65] = 0
    options |= {"causal": True, "mask": torch.arange(150, device=device) >= 65}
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


def test_a_row_of_the_lowest_bias_has_the_mean_of_the_tangents_of_v(device):
    q, k, v, *_ = random_inputs(Shape(1, 12, 80, 1), device, torch.float32)
    bias = torch.full((80,), torch.finfo(torch.float32).min, device=device)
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


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 512])
def test_huge_scores_give_the_tangent_of_the_winning_value(dim):
    q, k, v, *_ = random_inputs(Shape(1, 200, 200, 2, 2, dim), "cuda")
    attend = partial(ioattn.attention, q * 1e4, k * 1e4)
    _, tangent = torch.func.jvp(attend, (v,), (k,))
    torch.testing.assert_close(tangent, attend(k))


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_float16_keeps_its_precision_over_many_keys_for_a_direction_of_any_size(size, device):
    q, k, v, *_ = random_inputs(Shape(1, 70, 40000, 1, 1, 64), device, torch.float16)
    v *= 10 / size**0.5

    def tangent_in(dtype, attend):
        def function(q):
            return attend(q, k.to(dtype), v.to(dtype))

        return torch.func.jvp(function, (q.to(dtype),), ((size * q.flip(1)).to(dtype),))[1]

    exact = tangent_in(
        torch.float64, lambda *qkv: reference.attention(*qkv, reference.Options())[0]
    )
    error = root_mean_square(tangent_in(torch.float16, ioattn.attention) - exact)
    assert error <= torch.finfo(torch.float16).eps * root_mean_square(exact)


@pytest.mark.gpu
@pytest.mark.usefixtures("unchecked")
def test_a_bad_length_gives_nan_in_its_sequence_alone():
    inputs, _ = case("plain", SHAPE, "cuda")
    tensors, options = tensors_of(inputs, {}), padding([100, 134], "cuda")
    for x in our_derivatives(options, tensors, inputs[3:], tensors, tensors).values():
        assert x[0].isfinite().all()
        assert x[1].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_memory_is_linear_at_length_65536_on_a_gpu(dim):
    """Its first rows are those of a shorter call. The scores alone would take 8 GiB."""
    inputs = random_inputs(Shape(1, 65536, 65536, 1, 1, dim), "cuda", dlse=True)
    for seed in inputs.dout[:, 1000:], inputs.dlse[..., 1000:]:
        seed.zero_()
    tensors = tensors_of(inputs, {})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = our_derivatives({"causal": True}, tensors, inputs[3:], tensors, tensors)
    assert torch.cuda.max_memory_allocated() - before < 64 * inputs.q.nbytes
    short = {name: x[:, :1000] for name, x in tensors.items()}
    seeds = inputs.dout[:, :1000], inputs.dlse[..., :1000]
    for name, expected in our_derivatives({"causal": True}, short, seeds, short, short).items():
        actual = found[name].narrow(-1 if "lse" in name else 1, 0, 1000)
        assert found[name].isfinite().all()
        assert root_mean_square(actual - expected) <= 0.02 * root_mean_square(expected), name
