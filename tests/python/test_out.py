"""`out`: the result goes to the caller's tensor, in every function that takes one."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import ioattn
from accuracy import assert_identical
from cache_harness import cache_call
from harness import Shape, packing, random_inputs
from ioattn._native import _core
from ioattn._ops.overlap import overlap
from test_layouts import LAYOUTS
from test_operators import compiled

SHAPE = Shape(queries=21, keys=21, heads=2)
each_function = pytest.mark.parametrize("name", ["dense", "packed", "cache", "merge"])


def problem(name, device):
    """call(x, **keywords), which returns the output and the LSE, and an x shaped as the output."""
    q, k, v, *_ = random_inputs(SHAPE, device)
    options = {"causal": True, "return_lse": True}
    if name == "dense":
        return lambda x, **out: ioattn.attention(x, k, v, **options, **out), q
    if name == "packed":
        options |= packing([5, 14], [9, 12], device)
        return lambda x, **out: ioattn.attention_varlen(x, k[0], v[0], **options, **out), q[0]
    if name == "cache":
        options |= cache_call([30, -1, 7], device, queries=2, page_size=16)
        q = options.pop("q")
        return lambda x, **out: ioattn.attention_with_cache(x, **options, **out), q
    lses = [x[..., 0].float().mT for x in (k, v)]
    return lambda x, **out: ioattn.merge([x, k], lses, **out), q


@each_function
def test_any_layout_is_written_and_returned(device, name):
    call, x = problem(name, device)
    expected = call(x)
    for layout, place in LAYOUTS.items():
        out = place(x)
        results = call(x, out=out)
        assert results[0] is out
        assert_identical(results, expected, layout)


@each_function
def test_the_library_writes_to_it_directly(name):
    call, x = problem(name, "cpu")
    function = {"cache": "forward_with_cache", "merge": "merge"}.get(name, "forward")
    out = LAYOUTS["every-other-column"](x)
    with mock.patch.object(_core, function, wraps=getattr(_core, function)) as spy:
        call(x, out=out)
    assert any(argument is out for argument in spy.call_args.args)


@each_function
@pytest.mark.parametrize("mode", [nullcontext, lambda: FlopCounterMode(display=False)])
def test_a_wrong_tensor_is_neither_broadcast_nor_converted(name, mode):
    call, x = problem(name, "cpu")
    for out, error, words in [
        (x.float(), ValueError, "dtype"),
        (x[None].clone(), ValueError, "shape"),
        (x[..., :1].clone(), ValueError, "shape"),
        (torch._neg_view(x.clone()), ValueError, "negated"),
        ([x], TypeError, "Tensor"),
    ]:
        with mode(), pytest.raises(error, match=f"^out .*{words}"):
            call(x, out=out)


@each_function
def test_overlap_is_refused(name):
    call, x = problem(name, "cpu")
    buffer = torch.cat([x, x], dim=-1)
    first, shifted, second = (buffer.narrow(-1, n, x.shape[-1]) for n in (0, 1, x.shape[-1]))
    for out in (first, shifted):
        with pytest.raises(ValueError, match=r"^out shares its memory with (q|outs\[0\])"):
            call(first, out=out)
    with pytest.raises(ValueError, match=r"^out .*must not overlap"):
        call(x, out=x[:1].clone().expand_as(x))
    assert_identical(call(first, out=second), call(x))


def test_overlap_with_an_option_or_the_cache():
    call = cache_call([30], "cpu", heads=2)
    with pytest.raises(ValueError, match=r"^out shares its memory with v_cache"):
        ioattn.attention_with_cache(**call, out=call["v_cache"][:, 5:6])
    out = torch.zeros_like(q := call["q"])
    with pytest.raises(ValueError, match=r"^out shares its memory with sinks"):
        ioattn.attention(q, q, q, sinks=out[0, 0, :, 3], out=out)


def test_overlap_is_exact():
    draw, buffer = random.Random(0), torch.zeros(4096, dtype=torch.uint8)

    def view():
        rank = draw.randint(0, 3)
        shape, strides = ([draw.randint(0, most) for _ in range(rank)] for most in (4, 24))
        typed = buffer.view(draw.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(shape, strides, draw.randint(0, 24))

    def bytes_of(x):
        strides = [*(stride * x.itemsize for stride in x.stride()), 1]
        start = x.storage_offset() * x.itemsize
        places = torch.arange(4096).as_strided([*x.shape, x.itemsize], strides, start)
        return set(places.flatten().tolist())

    for a, b in [(view(), view()) for _ in range(2000)]:
        assert overlap(a, b) == bool(bytes_of(a) & bytes_of(b))


@each_function
def test_gradients_are_refused(name):
    call, x = problem(name, "cpu")
    learned = x.clone().requires_grad_()
    for given, out in [(learned, x.clone()), (x, learned.clone())]:
        with pytest.raises(ValueError, match=r"requires a gradient.*no_grad"):
            call(given, out=out)
        with torch.no_grad():
            assert_identical(call(given, out=out), call(x))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        call(forward_ad.make_dual(x, x), out=x.clone())


@each_function
def test_autograd_sees_the_write(name):
    call, x = problem(name, "cpu")
    out = torch.zeros_like(x)
    loss = (torch.ones((), requires_grad=True) * out).sum()
    call(x, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        call(x, out=torch.empty_like(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::FutureWarning")
@each_function
def test_compiled(device, name):
    torch.compiler.reset()
    call, x = problem(name, device)

    def step(x, buffer):
        out, lse = call(x, out=buffer[..., 1])
        return 2 * out, lse

    buffer = x.new_zeros(*x.shape, 2)
    (twice, lse), expected = compiled(step, device)(x, buffer), call(x)
    assert_identical([buffer[..., 1], lse], expected)
    assert torch.equal(twice, 2 * expected[0])
    assert not buffer[..., 0].any()


@pytest.mark.gpu
@each_function
def test_in_a_cuda_graph(name):
    call, x = problem(name, "cuda")
    out, graph = LAYOUTS["padded-by-8"](x), torch.cuda.CUDAGraph()
    call(x, out=out)
    with torch.cuda.graph(graph):
        results = call(x, out=out)
    x.normal_()
    graph.replay()
    assert_identical([out, results[1]], call(x))
