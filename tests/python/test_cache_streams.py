"""A cache in CUDA graphs and on streams. The host never learns a length."""

import pytest
import torch

import ioattn
from accuracy import assert_identical
from cache_harness import Decoded, assert_decoded, cache_call, check_cache, copy_to, decode
from ioattn._native import _core
from test_cache import each_width

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]

DEVICE = "cuda"
SERVER = {"page_size": 16, "pairs": 64}


def step(call):
    return Decoded(*ioattn.attention_with_cache(**call, causal=True, return_lse=True))


def capture(work, call):
    work(copy_to(DEVICE, call))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work(call)
    return graph, results


def assert_replays(graph, results, call):
    """With new tokens, and NaN where the results go."""
    for name in ("q", "new_k", "new_v"):
        call[name].normal_()
    for tensor in results:
        tensor.fill_(torch.nan)
    before = copy_to("cpu", call)
    graph.replay()
    assert_decoded(results, before, call, causal=True)


@each_width
def test_one_graph_serves_growing_lengths(float8):
    torch.manual_seed(0)
    call = cache_call([9000, 700, 9000], DEVICE, float8=float8, **SERVER)
    call["cache_lengths"].zero_()
    graph, results = capture(step, call)
    compiled = _core.system_info().kernels_compiled
    for length in [0, 1, 2, 15, 16, 17, 127, 128, 255, 256, 1000, 4095, 4096, 9000]:
        idle = length in (16, 256)
        call["cache_lengths"].copy_(
            torch.tensor([length, -1 if idle else length % 700, length // 2])
        )
        assert_replays(graph, results, call)
        step(copy_to(DEVICE, call))
    assert _core.system_info().kernels_compiled == compiled


def test_graph_reads_offsets_rows_and_pages_anew():
    torch.manual_seed(0)
    call = cache_call([900] * 3, DEVICE, queries=[30] * 3, **SERVER)
    call["cache_rows"] = torch.arange(3, device=DEVICE)
    graph, results = capture(step, call)
    for offsets, lengths in [
        ([0, 1, 2, 92], [800, 33, 0]),
        ([0, 70, 70, 71], [100, 5, 900]),
        ([0, 1, 2, 3], [511, -1, 512]),
    ]:
        call["cu_seqlens_q"].copy_(torch.tensor(offsets))
        call["cache_lengths"].copy_(torch.tensor(lengths))
        call["cache_rows"].copy_(call["cache_rows"].roll(1))
        call["page_table"][:, :50] = call["page_table"][:, :50].flip(1)
        assert_replays(graph, results, call)


def test_graph_holds_python_numbers():
    torch.manual_seed(0)
    call = cache_call([300, 300], DEVICE, float8=True, **SERVER)
    call |= {"cache_lengths": 300, "k_scale": 0.02, "v_scale": 0.03}
    graph, results = capture(step, call)
    for _ in range(2):
        assert_replays(graph, results, call)


def test_two_graphs_on_two_streams():
    """Each advances its own lengths, and sums its outputs so that every replay counts."""
    steps = 60

    def advance(call):
        sums = call.pop("sums")
        sums += step(call).out
        call["cache_lengths"] += 1
        call["sums"] = sums

    calls = [cache_call([n + steps, 90], DEVICE, seeds=[n, 1], **SERVER) for n in (3000, 5000)]
    for call in calls:
        call["cache_lengths"] -= steps
        call["sums"] = torch.zeros_like(call["q"], dtype=torch.float32)
    eager = [copy_to(DEVICE, call) for call in calls]
    for call in eager * steps:
        advance(call)
    graphs = [capture(advance, call)[0] for call in calls]
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for stream in streams:  # So that both queues fill before either starts.
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
    for _ in range(steps):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for call, answer in zip(calls, eager, strict=True):
        assert answer["sums"].isfinite().all()
        for name in ("sums", "k_cache", "v_cache"):
            assert_identical([call[name]], [answer[name]], name)


@each_width
def test_no_race_in_repeats(float8):
    call = cache_call([20_000, 3, 4000, 900], DEVICE, float8=float8, **SERVER)
    expected = check_cache(call, causal=True)
    for results in [decode(call, causal=True) for _ in range(200)]:
        assert_identical(results, expected)


@pytest.mark.parametrize("queries", [1, [1, 3, 2]], ids=["batch", "packed"])
@pytest.mark.parametrize("new", [0, None], ids=["reading", "appending"])
def test_calls_that_follow_one_another(queries, new):
    """Each starts under the one before, takes its output, and has other jobs in its workspace."""
    calls = [
        cache_call(lengths, DEVICE, queries=queries, new=new, page_size=16)
        for lengths in ([20_000, 3, 900], [3, 9000, 20_000])
    ]

    def chain(between):
        outs = [calls[0]["q"]]
        for i in range(100):
            outs.append(ioattn.attention_with_cache(**calls[i % 2] | {"q": outs[-1]}, causal=True))
            between()
        return [torch.stack(outs[1:])]

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(100_000_000)
    assert_identical(chain(lambda: None), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = chain(lambda: None)
    graph.replay()
    assert_identical(outs, expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("queries", [1, [1, 40, 2]], ids=["batch", "packed"])
def test_nothing_waits_for_the_gpu(queries):
    """On a side stream, whose slow first kernel is followed by those that write every tensor."""
    shape = {"queries": queries, "starts": [0, 5, 20], "shuffled": True, "float8": True}
    source = cache_call([3000, 50, 700], DEVICE, **shape, **SERVER)
    before, late, spare = (copy_to(device, source) for device in ("cpu", DEVICE, DEVICE))
    numbers = {"cache_lengths": 30, "k_scale": 0.02, "v_scale": 0.03}

    def tensors(call):
        plain = [x for x in call.values() if isinstance(x, torch.Tensor)]
        return [x.view(torch.uint8) for x in (*plain, *call["rotary"][:2])]

    def work():
        step(spare | numbers)
        for tensor, values in zip(tensors(late), tensors(source), strict=True):
            tensor.copy_(values)
        return step(late)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        work()  # Loading a kernel, or growing PyTorch's pool of memory, may wait.
        for tensor in tensors(late):
            tensor.zero_()
        torch.cuda._sleep(1_000_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not stream.query()
        assert_decoded(results, before, late, causal=True)
