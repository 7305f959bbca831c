"""Repeats, threads, streams and CUDA graphs."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ioattn
from accuracy import assert_identical, assert_no_faults, check, fault, largest
from harness import Shape, random_inputs, run, run_python
from ioattn._native import _core

SHAPE = Shape(batch=3, queries=520, keys=700, heads=8, kv_heads=4, dim=128)
OPTIONS = {"causal": True, "deterministic": True}


def assert_repeats(inputs, repeats, **options):
    """Bit for bit, but for gradients whose sums may come in any order. Never waits for the GPU."""
    first = run(inputs, **options)
    low, high = [x.clone() for x in first], [x.clone() for x in first]
    for _ in range(repeats):
        for least, most, result in zip(low, high, run(inputs, **options), strict=True):
            torch.minimum(least, result, out=least)
            torch.maximum(most, result, out=most)
    faults = []
    for name, least, most in zip(first._fields, low, high, strict=True):
        exact = options["deterministic"] or name in ("out", "lse")
        allowed = 0 if exact else torch.finfo(most.dtype).eps * largest(most)
        faults.append(fault(name, most, least.nan_to_num(neginf=-torch.inf), allowed))
    assert_no_faults(faults, f"the highest of {repeats} repeats, against the lowest")


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_no_race_in_a_thousand_repeats(device, causal, dim, deterministic):
    if device == "cuda":
        shape = SHAPE._replace(batch=5, dim=dim)
    else:
        shape = Shape(batch=1, queries=130, keys=200, kv_heads=1, dim=dim // 16)
    inputs = random_inputs(shape, device)
    check(inputs, causal=causal, deterministic=deterministic)
    assert_repeats(inputs, 1000, causal=causal, deterministic=deterministic)


def test_deterministic_at_length_4096(device, causal):
    shape = Shape(1, 4096, 4096, heads=8, kv_heads=2, dim=128)
    if device == "cpu":
        shape = shape._replace(heads=1, kv_heads=1, dim=8)
    assert_repeats(random_inputs(shape, device), 30, causal=causal, deterministic=True)


def test_two_threads(device):
    """On a GPU each has a stream of its own."""
    shape = SHAPE if device == "cuda" else Shape()
    cases = [random_inputs(shape, device, seed=seed) for seed in range(2)]
    expected = [check(inputs, **OPTIONS) for inputs in cases]
    barrier = threading.Barrier(2)

    def work(inputs, answer):
        barrier.wait()
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for results in [run(inputs, **OPTIONS) for _ in range(10)]:
                assert_identical(results, answer)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, cases, expected))


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_other_threads_run_during_a_pass(name):
    q, k, v, dout, _ = inputs = random_inputs(Shape(1, 1024, 1024), "cpu", torch.float32)
    out, lse, *gradients = run(inputs)
    tensors = [q, k, v, out, lse, *([dout, None, *gradients] if name == "backward" else [])]
    workspace = torch.empty(2**28, dtype=torch.uint8)
    options = {}
    go, ran = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and ran.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # From here on, this thread loses the GIL only by releasing it.
    try:
        thread.start()
        go.set()
        for _ in range(200):
            if not ran.is_set():
                getattr(_core, name)(*tensors, options, lambda q, count: workspace)
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.gpu
def test_thread_with_no_cuda_context():
    q, k, v, *_ = inputs = random_inputs(SHAPE, "cuda")
    expected = run(inputs, **OPTIONS)
    out = torch.zeros_like(expected.out)
    workspace = q.new_empty(2**26, dtype=torch.uint8)  # So that the thread never calls PyTorch.
    options = OPTIONS
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_core.forward, q, k, v, out, None, options, lambda *_: workspace).result()
    assert_identical([out], expected)


@pytest.mark.gpu
def test_side_stream_behind_a_slow_producer():
    inputs = random_inputs(SHAPE, "cuda")
    expected = run(inputs, **OPTIONS)
    q = torch.full_like(inputs.q, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(300_000_000)
        assert_identical(run(inputs._replace(q=q.copy_(inputs.q)), **OPTIONS), expected)


@pytest.mark.gpu
def test_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(random_inputs(SHAPE, "cuda:1"), **OPTIONS)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_beside_a_kernel_that_holds_half_the_multiprocessors():
    inputs = random_inputs(SHAPE, "cuda")
    expected = run(inputs, **OPTIONS)
    # One tile of queries for each of those multiprocessors, and a million keys to keep it there.
    heads = torch.cuda.get_device_properties().multi_processor_count // 2
    q, kv = inputs.q.new_zeros(1, 128, heads, 128), inputs.q.new_zeros(1, 2**20, 1, 128)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            ioattn.attention(q, kv, kv)
    repeats = [run(inputs, **OPTIONS) for _ in range(10)]
    torch.cuda.synchronize()
    for results in repeats:
        assert_identical(results, expected)


def capture(inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(inputs, **OPTIONS)
    return graph, results


def assert_graph_replays(shape):
    inputs = random_inputs(shape, "cuda")
    graph, results = capture(inputs)
    for seed in range(1, 4):
        fresh = random_inputs(shape, "cuda", seed=seed)
        for tensor, values in zip(inputs[:4], fresh[:4], strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_identical(results, run(fresh, **OPTIONS), f"replay {seed}")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 61])
def test_graph_of_both_passes(dim):
    shape = SHAPE._replace(dim=dim)
    check(random_inputs(shape, "cuda"), **OPTIONS)
    assert_graph_replays(shape)


@pytest.mark.gpu
def test_graph_whose_kernels_compile_during_capture(tmp_path, monkeypatch):
    monkeypatch.setenv("IOATTN_CACHE_DIR", str(tmp_path))
    run_python("-c", "from test_concurrency import *; assert_graph_replays(SHAPE)")


@pytest.mark.gpu
def test_two_graphs_replayed_together():
    cases = [random_inputs(SHAPE, "cuda", seed=seed) for seed in range(2)]
    expected = [run(inputs, **OPTIONS) for inputs in cases]
    graphs, results = zip(*map(capture, cases), strict=True)
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for actual, answer in zip(results, expected, strict=True):
        assert_identical(actual, answer)


def assert_runs_in_a_green_context():
    """Each call's q is written behind a slow kernel, on a stream of the context."""
    cases = [random_inputs(SHAPE._replace(dim=dim), "cuda") for dim in (128, 256)]
    cases.append(random_inputs(SHAPE._replace(queries=1), "cuda"))
    expected = [run(inputs, **OPTIONS) for inputs in cases]

    def assert_in_order():
        for inputs, answer in zip(cases * 3, expected * 3, strict=True):
            q = torch.zeros_like(inputs.q)
            torch.cuda._sleep(20_000_000)
            assert_identical(run(inputs._replace(q=q.copy_(inputs.q)), **OPTIONS), answer)

    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(context.Stream()):
        assert_in_order()
    context.set_context()
    # Autograd's own thread stays in the primary context, for PyTorch's operators too.
    with torch.autograd.set_multithreading_enabled(False):
        assert_in_order()
        # This one's kernels are first loaded inside the context.
        check(random_inputs(SHAPE._replace(dim=64), "cuda"), **OPTIONS)
    context.pop_context()
    check(random_inputs(SHAPE._replace(dim=64), "cuda"), **OPTIONS)


@pytest.mark.gpu
@pytest.mark.skipif(
    not getattr(torch.cuda.green_contexts, "SUPPORTED", True), reason="needs green contexts"
)
def test_green_context():
    run_python("-c", "from test_concurrency import *; assert_runs_in_a_green_context()")
