"""allow_tf32, and its absence."""

import os

import pytest
import torch

import reference
from accuracy import assert_identical, check, largest
from cases import EVERYTHING, case
from harness import Shape, differentiate, random_inputs, run

SHAPE = Shape(batch=1, queries=140, keys=200, kv_heads=1)


def has_tf32(device):
    if device == "cpu" or os.environ.get("IOATTN_FAMILY") == "mma_sm75":
        return False
    return torch.cuda.get_device_capability() >= (8, 0)


def test_it_changes_only_float32_on_a_gpu_that_has_it(device, dtype):
    inputs = random_inputs(SHAPE, device, dtype)
    strict = run(inputs, deterministic=True)
    if dtype == torch.float32 and has_tf32(device):
        rounded = check(inputs, deterministic=True, allow_tf32=True)
        for name, a, b in zip(strict._fields, strict, rounded, strict=True):
            assert largest(a - b) > 1e-5, name
    else:
        assert_identical(run(inputs, deterministic=True, allow_tf32=True), strict)


@pytest.mark.gpu
def test_with_all_options():
    inputs, options = case(EVERYTHING[1], SHAPE._replace(batch=2), "cuda", torch.float32)
    check(inputs, allow_tf32=True, **options)


def test_pytorchs_own_switch_has_no_effect(device):
    inputs = random_inputs(SHAPE, device, torch.float32)
    expected = check(inputs, deterministic=True)
    torch.set_float32_matmul_precision("high")
    try:
        results = run(inputs, deterministic=True)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_identical(results, expected)


@pytest.mark.parametrize(("allow_tf32", "least", "most"), [(False, 0, 1e-5), (True, 1e-4, 3e-3)])
def test_the_yardstick_rounds_only_if_asked(device, allow_tf32, least, most):
    def plain(inputs):
        options = reference.Options(allow_tf32=allow_tf32)
        return differentiate(lambda q, k, v: reference.attention(q, k, v, options), inputs)

    inputs = random_inputs(SHAPE, device, torch.float32)
    found, exact = plain(inputs), plain(inputs.map(torch.Tensor.double))
    for name in ("out", "dq", "dk", "dv"):
        actual, expected = getattr(found, name), getattr(exact, name)
        assert least < largest(actual - expected) / largest(expected) < most, name
