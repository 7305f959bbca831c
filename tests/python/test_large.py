"""Sizes at which counters, grids and memory give out."""

import pytest
import torch

import reference
from accuracy import allowance, assert_accurate, assert_no_faults, fault, largest
from harness import Results, Shape, poisoned_memory, random_inputs, run, run_into


def assert_finite(results):
    assert_no_faults(map(fault, Results._fields, results, (x.nan_to_num() for x in results)))


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize(
    "shape",
    [
        Shape(batch=8300, queries=1, keys=1, heads=16, dim=128),
        Shape(batch=80_000, queries=16, keys=16, heads=1, dim=8),
        Shape(batch=65_536, queries=1, keys=20, heads=2, kv_heads=1, dim=8),
        Shape(batch=1, queries=3, keys=5, heads=70_000, dim=8),
    ],
    ids=str,
)
def test_huge_batches(device, shape):
    inputs = random_inputs(shape, device, dlse=True)
    with poisoned_memory():
        results = run(inputs, causal=True)
    assert_finite(results)
    sample = torch.arange(shape.batch - 1, -1, -37, device=device)
    sampled = Results(*(tensor[sample] for tensor in results))
    assert_accurate(sampled, inputs.map(lambda tensor: tensor[sample]), causal=True)


def assert_rows_accurate(results, inputs, rows, causal):
    out, lse, dq, *_ = results
    sampled = Results(out[:, rows], lse[..., rows], dq[:, rows], None, None)
    few = inputs._replace(q=inputs.q[:, rows], dout=inputs.dout[:, rows])
    assert_accurate(sampled, few, causal=causal, anchor=rows.start)


def assert_keys_accurate(results, inputs, keys, causal):
    """Builds on the library's output and LSE, which the sampled rows vouch for."""
    q, k, v, dout, _ = inputs
    options = reference.Options(causal=causal, anchor=-keys.start)
    tensors = (q, k[:, keys], v[:, keys], results.out, results.lse, dout)
    plain = reference.key_gradients(*tensors, options)
    exact = reference.key_gradients(*(tensor.double() for tensor in tensors), options)
    faults = []
    for name, yardstick, expected in zip(("dk", "dv"), plain, exact, strict=True):
        allowed = allowance(name, q.dtype, largest(yardstick - expected), largest(expected))
        faults.append(fault(name, getattr(results, name)[:, keys], expected, allowed))
    assert_no_faults(faults, f"keys from {keys.start}")


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize(
    ("half", "dim", "masked"),
    [(torch.bfloat16, 128, True), (torch.bfloat16, 64, False), (torch.float16, 64, False)],
    ids=str,
)
def test_long_sequence(device, half, dim, masked):
    length = 262_144 if device == "cuda" else 4096
    inputs = random_inputs(Shape(1, length, length, heads=2, kv_heads=1, dim=dim), device, half)
    with poisoned_memory():
        results = run(inputs, causal=masked)
    assert_finite(results)
    # Apart, since under a causal mask the first rows' values dwarf the last rows' errors.
    for start in [0, length // 4 - 16, length // 2 + 1001, length - 32]:
        assert_rows_accurate(results, inputs, slice(start, start + 32), masked)
        assert_keys_accurate(results, inputs, slice(start, start + 32), masked)


@pytest.mark.parametrize("deterministic", [False, True])
def test_workspace_is_linear_in_length(device, deterministic):
    def workspace_bytes(length):
        inputs = random_inputs(Shape(1, length, length, heads=1), device, dlse=True)
        dq, dk, dv, out, lse = inputs.map(torch.empty_like)
        counts = []

        def allocate(q, count):
            counts.append(count)
            return q.new_empty(count, dtype=torch.uint8)

        options = {"causal": True, "deterministic": deterministic}
        run_into(Results(out, lse, dq, dk, dv), inputs, options, allocate)
        assert 0 not in counts
        return sum(counts)

    assert workspace_bytes(8192) <= 4.1 * workspace_bytes(2048)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "heads"), [(4096, 32), (65_536, 2)])
def test_peak_memory_is_a_few_tensors(length, heads):
    """These fill the GPU. A smaller call may take a fixed amount more, for its splits."""
    inputs = random_inputs(Shape(1, length, length, heads), "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(inputs, causal=True)
    # The output and three gradients, a float32 sum for each gradient, and the row statistics.
    assert torch.cuda.max_memory_allocated() - before <= 11 * inputs.q.nbytes
