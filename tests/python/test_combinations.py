"""The options with each other, and with the rest of PyTorch."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import ioattn
import reference
from accuracy import assert_accurate, assert_identical, check, meaning_of
from cases import CHANGES, EVERYTHING, FEATURES, STRUCTURES, case
from harness import (
    Shape,
    attend,
    differentiate,
    each_tile,
    learned_among,
    poisoned_memory,
    random_inputs,
    run,
    sharpest,
)
from test_concurrency import assert_repeats

SHAPE = Shape(batch=2, queries=140, keys=200, heads=4, kv_heads=2)
COMPUTED = "window-alibi-softcap-sinks"
BOTH = [*STRUCTURES, *EVERYTHING]
TENSORS = ["dropout_seed", "kv_lengths", "cu_seqlens_k", "mask", "bias", "alibi_slopes", "sinks"]


def determinisms(device):
    return [False, True] if device == "cuda" else [False]  # The CPU has one way.


@each_tile
@pytest.mark.parametrize("features", FEATURES)
def test_every_combination(device, features, dim, v_dim):
    shape = Shape(3, 450, 530, 4, 2) if device == "cuda" else Shape(2, 140, 150, 2, 1)
    shape = shape._replace(dim=dim, v_dim=v_dim)
    for deterministic in determinisms(device):
        inputs, options = case(features, shape, device)
        check(inputs, deterministic=deterministic, **options)
        inputs, options = case(features, shape, device, block_size=128, seed=1)
        check(inputs, deterministic=deterministic, causal=True, **options)


@each_tile
@pytest.mark.parametrize("features", EVERYTHING)
def test_all_options_at_once(device, features, dim, v_dim):
    shape = Shape(3, 450, 528, 4, 2) if device == "cuda" else Shape(2, 140, 150, 2, 1)
    inputs, options = case(features, shape._replace(dim=dim, v_dim=v_dim), device, sharpest(device))
    check(inputs, **options)
    check(inputs, causal=True, deterministic=True, **options)


def test_options_that_need_no_memory_for_each_score(device, causal):
    """At these dims a GPU gives them tiles that masks and a bias cannot have."""
    shape = SHAPE._replace(keys=330, dim=192, v_dim=128)
    inputs, options = case(f"packed-{COMPUTED}", shape, device, sharpest(device))
    check(inputs, causal=causal, **options)


@pytest.mark.parametrize("features", BOTH)
def test_anchors_and_dtypes(device, dtype, features):
    inputs, options = case(features, SHAPE, device, dtype)
    for anchor in ["start", -40]:
        check(inputs, causal=True, anchor=anchor, **options)


@pytest.mark.parametrize("features", BOTH)
def test_head_dims_that_need_a_copy(device, features):
    inputs, options = case(features, SHAPE._replace(dim=50, v_dim=61), device)
    check(inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("features", ["padded", "packed", "sparse", *STRUCTURES, EVERYTHING[0]])
def test_many_tiles(features, dim):
    """Each multiprocessor takes job after job, some of them empty."""
    shape = Shape(batch=3, queries=520, keys=700, heads=32, kv_heads=16, dim=dim)
    inputs, options = case(features, shape, "cuda", block_size=128)
    check(inputs, causal=True, anchor=-140, **options)
    check(inputs, deterministic=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "features", ["padded-dropout", "packed", "packed-dropout", f"padded-{COMPUTED}"]
)
def test_long_sequences_of_narrow_heads(features, causal):
    """They get taller tiles."""
    inputs, options = case(features, Shape(2, 3300, 2500, heads=2, kv_heads=1), "cuda")
    check(inputs, causal=causal, **options)


@pytest.mark.parametrize(
    "shape", [Shape(batch=0), Shape(queries=0), Shape(keys=0), Shape(heads=0)], ids=str
)
@pytest.mark.parametrize("features", BOTH)
def test_empty_tensors(device, features, shape):
    inputs, options = case(features, shape, device)
    with poisoned_memory():
        results = run(inputs, **options)
    dq, dk, dv, out, lse = inputs.map(torch.zeros_like)
    if "sinks" in features:  # An empty row's LSE is its sink, which test_sinks.py covers.
        assert results.dsinks.isfinite().all()
        assert_identical([results.dbias], [torch.zeros_like(options["bias"])], "dbias")
    expected = results.lse if "sinks" in features else lse - math.inf
    assert_identical(results, (out, expected, dq, dk, dv))


@pytest.mark.parametrize("features", ["dropout", *CHANGES.split("-"), *BOTH])
def test_gradcheck(features):
    shape = Shape(batch=2, queries=18, keys=20, heads=2, kv_heads=1, dim=2, v_dim=1)
    inputs, options = case(features, shape, "cpu", torch.float64, block_size=16)

    learned = learned_among(options)

    def attention(q, k, v, *values):
        given = options | dict(zip(learned, values, strict=True))
        out, lse = attend(q, k, v, causal=True, **given)
        return out, lse.exp()

    leaves = [x.requires_grad_() for x in (*inputs[:3], *learned.values())]
    assert torch.autograd.gradcheck(attention, leaves)


def assert_weights_accurate(inputs, options):
    """They are the output for values that form an identity matrix."""
    options |= {"causal": True, "anchor": "end", "scale": 0.1}
    q, k, *_ = inputs
    if "cu_seqlens_q" in options:
        weights = ioattn.attention_weights(q[0], k[0], **options)[None]
    else:
        weights = ioattn.attention_weights(q.detach().requires_grad_(), k, **options)
    assert not weights.requires_grad
    exact, _ = reference.softmax(q.double(), k.double(), meaning_of(inputs, **options))
    assert torch.equal(weights == 0, exact == 0)
    eye = torch.eye(k.shape[1], dtype=k.dtype, device=k.device)[:, None].expand(len(k), -1, 1, -1)
    out = weights.transpose(1, 2)
    options |= {name: tensor.detach() for name, tensor in learned_among(options).items()}
    assert_accurate((out, *[None] * 4), inputs._replace(v=eye, dout=0 * out), **options)


@pytest.mark.parametrize("features", ["", *STRUCTURES], ids=["plain", *STRUCTURES])
def test_attention_weights(device, dtype, features):
    assert_weights_accurate(*case(features, Shape(2, 90, 270, 2, 1, dim=128), device, dtype))


@pytest.mark.parametrize("features", EVERYTHING)
def test_attention_weights_with_all_options(device, features):
    shape = Shape(2, 90, 256, 2, 1, dim=128)
    assert_weights_accurate(*case(features, shape, device, sharpest(device)))


def test_attention_weights_of_nothing_and_of_bad_arguments(device):
    q, k, *_ = random_inputs(Shape(keys=0), device)
    assert ioattn.attention_weights(q, k).shape == (2, 2, 200, 0)
    with pytest.raises(ValueError, match=r"^k .*4 axes"):
        ioattn.attention_weights(q, q[0])
    with pytest.raises(ValueError, match=r"^cu_seqlens_q and cu_seqlens_k"):
        ioattn.attention_weights(q[0], q[0], cu_seqlens_k=torch.tensor([0, 200], device=device))


@pytest.mark.parametrize("name", [*TENSORS, "cu_seqlens_q"])
def test_change_in_place_before_backward_raises(device, name):
    inputs, options = case(EVERYTHING[name.startswith("cu")], SHAPE, device)
    out, _ = attend(inputs.q.requires_grad_(), inputs.k, inputs.v, **options)
    options[name].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(inputs.dout)


@pytest.mark.parametrize("features", BOTH)
def test_backward_reads_only_what_autograd_saved(device, features):
    """As when activations are offloaded: the saved tensors come back at other addresses."""
    inputs, options = case(features, SHAPE, device)
    expected = run(inputs, deterministic=True, **options)
    for _ in range(4):  # The allocator's addresses vary in their alignment.
        inputs, options = case(features, SHAPE, device)
        qkv = [x.requires_grad_() for x in inputs[:3]]
        with saved_tensors_hooks(lambda x: x.to("cpu", copy=True), lambda x: x.to(device)):
            results = attend(*qkv, deterministic=True, **options)
        for value in options.values():
            if isinstance(value, torch.Tensor):
                value.detach().zero_()
        leaves = [*qkv, *learned_among(options).values()]
        assert_identical((*results, *torch.autograd.grad(results, leaves, inputs[3:])), expected)


@pytest.mark.parametrize("features", EVERYTHING)
def test_activation_checkpointing(device, features):
    """The recomputed pass draws the same dropout seed."""
    inputs, options = case(features, SHAPE, device)
    options |= {"dropout_seed": None, "deterministic": True}
    torch.manual_seed(0)
    expected = run(inputs, **options)
    torch.manual_seed(0)
    recomputed = partial(checkpoint, attend, use_reentrant=False, **options)
    assert_identical(differentiate(recomputed, inputs, **learned_among(options)), expected)


@pytest.mark.parametrize("features", ["padded-dropout", *BOTH])
def test_no_race_in_repeats(device, features):
    length = 1500 if "bias" in features else 4096
    shape = Shape(2, length, length, heads=8, kv_heads=2) if device == "cuda" else SHAPE
    inputs, options = case(features, shape, device, block_size=128)
    for causal, deterministic in product([False, True], determinisms(device)):
        exact = deterministic or device == "cpu"
        assert_repeats(inputs, 30, causal=causal, deterministic=exact, **options)


@pytest.mark.parametrize("features", BOTH)
def test_two_threads_share_the_options(device, features):
    """On a GPU each has a stream of its own."""
    inputs, options = case(features, SHAPE, device)
    expected = check(inputs, deterministic=True, **options)

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for results in [run(inputs, deterministic=True, **options) for _ in range(10)]:
                assert_identical(results, expected)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*TENSORS, "block_mask"])
def test_option_on_another_device(name):
    inputs, options = case(EVERYTHING[name.startswith("cu")], SHAPE, "cuda")
    with pytest.raises(ValueError, match=rf"^{name} .*cpu.*cuda"):
        run(inputs, **options | {name: options[name].to("cpu")})


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("features", BOTH)
def test_nothing_waits_for_the_gpu(monkeypatch, features):
    """On a side stream, whose slow first kernel is followed by those that write the options."""
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    inputs, options = case(features, SHAPE, "cuda")
    sources = {name: x for name, x in options.items() if isinstance(x, torch.Tensor)}
    sources["layout"] = options["block_mask"].layout
    late = {name: torch.zeros_like(x) for name, x in sources.items()}

    def step():
        fresh = options | {name: x.detach().copy_(sources[name]) for name, x in late.items()}
        fresh["block_mask"] = ioattn.BlockMask(fresh.pop("layout"), 48)
        run(inputs, **fresh | {"dropout_seed": None})
        return run(inputs, **fresh)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()  # Loading a kernel, or growing PyTorch's pool of memory, may wait.
        for tensor in late.values():
            tensor.zero_()
        torch.cuda._sleep(1_000_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not stream.query()
        assert_accurate(results, inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("features", ["padded-dropout", "packed-dropout", *BOTH])
def test_graph_replays_with_new_options_and_a_new_dropout_mask(monkeypatch, features):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    inputs, options = case(features, SHAPE, "cuda")
    options |= {"dropout_seed": None, "causal": True, "deterministic": True}
    if "packed" in features:  # Room for the longest sequences.
        inputs = random_inputs(SHAPE._replace(batch=1, queries=280, keys=400), "cuda")
    run(inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(inputs, **options)
    for seed in range(1, 4):
        _, fresh = case(features, SHAPE, "cuda", seed=seed)
        for name in fresh.keys() & {*TENSORS, "cu_seqlens_q"} - {"dropout_seed"}:
            options[name].detach().copy_(fresh[name].detach())
        torch.manual_seed(seed)
        expected = [run(inputs, **options) for _ in range(2)]
        assert not torch.equal(expected[0].out, expected[1].out)
        torch.manual_seed(seed)
        for answer in expected:
            graph.replay()
            assert_identical(results, answer, f"seed {seed}")
