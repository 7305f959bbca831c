"""Error does not grow with length. Terms of one sign show a sum that is cut towards zero."""

import pytest
import torch

import ioattn
from harness import Inputs, run

pytestmark = pytest.mark.parametrize(
    "dim", [64, 128, 256, pytest.param(512, marks=pytest.mark.gpu)]
)


def normal(length, heads, dim, device, dtype, mean=0.0, deviation=1.0):
    seed = torch.Generator(device).manual_seed(round(100 * (mean + deviation)) + length)
    values = torch.empty(1, length, heads, dim, device=device, dtype=dtype)
    return values.normal_(mean, deviation, generator=seed)


def long_length(device, dim):
    return (2**26 if device == "cuda" else 2**19) // dim


def assert_rounded_well(actual, exact):
    """Nothing cancels, so each value keeps to the accuracy rule's floor of two epsilons alone."""
    allowed = max(2 * torch.finfo(actual.dtype).eps, 4e-6)
    assert ((actual - exact) / exact).abs().max() <= allowed


@pytest.mark.parametrize("queries", [128, 1])
def test_many_keys(device, dtype, queries, dim):
    keys = long_length(device, dim)
    q, k = (normal(length, 1, dim, device, dtype) for length in (queries, keys))
    v = normal(keys, 1, dim, device, dtype, 3, 0.25)
    k[:, keys // 3 : keys // 2] *= 1.25  # The largest score then rises whichever end comes first.
    scores = q[0, :, 0].double() @ k[0, :, 0].double().T * dim**-0.5
    exact = scores.softmax(-1) @ v[0, :, 0].double()
    out, lse = ioattn.attention(q, k, v, return_lse=True)
    assert_rounded_well(out[0, :, 0], exact)
    assert_rounded_well(lse[0, 0], scores.logsumexp(-1))
    cached = ioattn.attention_with_cache(q, k, v, keys, batch_invariant=True)
    assert_rounded_well(cached[0, :, 0], exact)


def test_many_queries(device, dtype, dim):
    queries = long_length(device, dim) // 2
    q = normal(queries, 2, dim, device, dtype, 1, 0.25)
    k = normal(128, 1, dim, device, dtype, 0, 0.25)
    dout = normal(queries, 2, dim, device, dtype, 0.2, 0.02)
    # With no values, dS is P times the LSE's gradient, and so dK too has terms of one sign.
    dlse = torch.ones(1, 2, queries, device=device)
    results = run(Inputs(q, k, torch.zeros_like(k), dout, dlse))
    q, dout = q.flatten(0, 2).double(), dout.flatten(0, 2).double()
    weights = (q @ k[0, :, 0].double().T * dim**-0.5).softmax(-1)
    assert_rounded_well(results.dv[0, :, 0], weights.T @ dout)
    assert_rounded_well(results.dk[0, :, 0], weights.T @ q * dim**-0.5)
