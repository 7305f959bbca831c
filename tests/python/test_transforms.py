"""vmap, torch.func.grad, autocast and selective checkpointing."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ioattn
from accuracy import assert_identical
from cache_harness import cache_call
from cases import EVERYTHING, case
from harness import Shape, attend, differentiate, random_inputs
from ioattn._native import _core

SHAPE = Shape(queries=21, keys=45, heads=4, kv_heads=2)
SLICES = 3
FOLDED = "padded-window-mask-bias-alibi"


def variations(tensor):
    """SLICES different tensors that are as valid as this one."""
    return torch.stack([tensor.roll(i, -1) for i in range(SLICES)])


def in_a_loop(function, tensors):
    slices = [function({n: x[i] for n, x in tensors.items()}) for i in range(SLICES)]
    return [torch.stack(results) for results in zip(*slices, strict=True)]


def mapped_call(features, names, device):
    """A function of the tensors called `names`, and those with one more axis."""
    inputs, options = case(features, SHAPE, device)
    arguments = dict(zip("qkv", inputs, strict=False)) | options | {"deterministic": True}
    for name in arguments.keys() & {"bias", "sinks"}:
        arguments[name] = arguments[name].detach()
    tensors = {name: variations(arguments[name]) for name in names.split()}
    return lambda own: attend(**arguments | own), tensors


@pytest.mark.parametrize(
    ("features", "names", "calls"),
    [
        ("", "q k v", 1),
        ("", "q", 1),
        (FOLDED, "k", 1),
        (FOLDED, "mask", 1),
        (FOLDED, "q bias alibi_slopes kv_lengths", 1),
        (EVERYTHING[0], "q v sinks", SLICES),
        (EVERYTHING[1], "k dropout_seed", SLICES),
    ],
    ids=lambda x: str(x)[:12],
)
def test_vmap_equals_a_loop(device, features, names, calls):
    function, tensors = mapped_call(features, names, device)
    expected = in_a_loop(function, tensors)
    with mock.patch.object(_core, "forward", wraps=_core.forward) as forward:
        assert_identical(torch.vmap(function)(tensors), expected)
    assert forward.call_count == calls
    last = {name: tensor.movedim(0, -1) for name, tensor in tensors.items()}
    assert_identical(torch.vmap(function, in_dims=-1)(last), expected)


def loss_of(function, tensors):
    out, lse = function(tensors)
    return out.float().sum() + lse.clamp(min=-100).sum()


@pytest.mark.parametrize(
    ("features", "names"), [("", "q k v"), (FOLDED, "q bias"), (EVERYTHING[0], "k sinks")], ids=len
)
def test_gradients_of_each_slice(device, features, names):
    function, tensors = mapped_call(features, names, device)

    def by_autograd(function, tensors):
        leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
        return torch.autograd.grad(loss_of(function, leaves), list(leaves.values()))

    expected = in_a_loop(partial(by_autograd, function), tensors)
    per_sample = torch.vmap(torch.func.grad(partial(loss_of, function)))(tensors)
    assert_identical(list(per_sample.values()), expected)
    assert_identical(by_autograd(torch.vmap(function), tensors), expected)


def test_nested_and_compiled_vmap():
    function, tensors = mapped_call("", "q k", "cpu")
    expected = in_a_loop(function, tensors)
    model = torch.compile(torch.vmap(function), fullgraph=True, backend="aot_eager")
    assert_identical(model(tensors), expected)
    twice = torch.vmap(torch.vmap(function))({n: torch.stack([x, x]) for n, x in tensors.items()})
    assert_identical([result[1] for result in twice], expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(device, randomness):
    q, k, v, *_ = random_inputs(SHAPE, device)
    function = partial(ioattn.attention, k=k, v=v, dropout_p=0.5)
    first, second = torch.vmap(function, randomness=randomness)(torch.stack([q, q]))
    assert torch.equal(first, second) == (randomness == "same")


def test_vmap_of_merge_and_its_gradient(device):
    q, k, v, *_ = random_inputs(SHAPE, device)
    out, lse = ioattn.attention(q, k, v, return_lse=True)
    tensors = {"out": variations(out), "lse": variations(lse)}

    def function(own):
        return ioattn.merge([out, own["out"]], [lse, own["lse"]])

    assert_identical(torch.vmap(function)(tensors), in_a_loop(function, tensors))
    gradient = torch.func.grad(partial(loss_of, function))
    expected = in_a_loop(lambda own: gradient(own).values(), tensors)
    assert expected[1].any()
    assert_identical(list(torch.vmap(gradient)(tensors).values()), expected)


def test_vmap_over_the_queries_of_a_cache(device):
    call = cache_call([40, 7], device, new=0)
    tensors = {"q": variations(call["q"])}

    def function(own):
        return ioattn.attention_with_cache(**call | own, return_lse=True)

    assert_identical(torch.vmap(function)(tensors), in_a_loop(function, tensors))


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_lowers_the_inputs_and_not_their_gradients(device, compiles):
    inputs = random_inputs(SHAPE, device, torch.bfloat16)
    bias = torch.randn(SHAPE.keys, device=device).half()
    mixed = inputs._replace(q=inputs.q.float(), v=inputs.v.float())

    def lowered(q, k, v):
        with torch.autocast(device, torch.bfloat16):
            return attend(q, k, v, bias=bias, deterministic=True)

    model = torch.compile(lowered, fullgraph=True, backend="aot_eager") if compiles else lowered
    results = differentiate(model, mixed)
    dtypes = [x.dtype for x in (results.out, results.dq, results.dk)]
    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16]
    expected = differentiate(partial(attend, bias=bias.float(), deterministic=True), inputs)
    assert_identical([x.float() for x in results[:5]], [x.float() for x in expected[:5]])


def test_autocast_leaves_float64_and_other_devices_alone():
    q = torch.randn(1, 5, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert ioattn.attention(q, q, q).dtype == torch.bfloat16
        assert ioattn.attention(*[q.double()] * 3).dtype == torch.float64
    with mock.patch("torch._C._is_any_autocast_enabled", return_value=True):
        assert ioattn.attention(q, q, q).dtype == torch.float32


@pytest.mark.parametrize("float8", [False, True])
def test_under_autocast_tokens_follow_their_cache(device, float8):
    call = cache_call([40, 7], device, torch.bfloat16, float8=float8)
    wide = {name: call[name].float() for name in ("q", "new_k", "new_v")}
    with torch.autocast(device, torch.bfloat16 if float8 else torch.float16):
        out = ioattn.attention_with_cache(**call | wide)
    assert_identical([out], [ioattn.attention_with_cache(**call)])


@pytest.mark.parametrize(("saved", "calls"), [([torch.ops.ioattn.attention.default], 1), ([], 2)])
def test_selective_checkpointing_can_keep_attention(device, saved, calls):
    inputs = random_inputs(SHAPE, device)
    function = partial(attend, deterministic=True)
    contexts = partial(create_selective_checkpoint_contexts, saved)
    model = partial(checkpoint, function, use_reentrant=False, context_fn=contexts)
    with mock.patch.object(_core, "forward", wraps=_core.forward) as forward:
        results = differentiate(model, inputs)
    assert forward.call_count == calls
    assert_identical(results, differentiate(function, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(device, reentrant):
    inputs = random_inputs(SHAPE, device)
    function = partial(ioattn.attention, dropout_p=0.5, deterministic=True)
    gradients = []
    for model in (function, partial(checkpoint, function, use_reentrant=reentrant)):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs[:3]]
        torch.manual_seed(0)
        model(*leaves).backward(inputs.dout)
        gradients.append([leaf.grad for leaf in leaves])
    assert_identical(*gradients)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::UserWarning")
def test_an_exported_program_loses_no_tangent_silently():
    q, k, v, *_ = random_inputs(SHAPE, "cpu", torch.float32)

    class Model(torch.nn.Module):
        def forward(self, q):
            return ioattn.attention(q, k, v)

    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(torch.export.export(Model(), (q,)).module(), (q,), (q,))


@pytest.mark.parametrize("learns", [False, True])
def test_tensors_that_outlive_a_transform(learns):
    kept = []

    def keep(x):
        kept.extend([x * 2, torch.ones(4, 4, dtype=torch.bool).tril()])
        return x.sum()

    q = torch.randn(1, 4, 2, 8)
    torch.func.grad(keep)(q)
    k, mask = kept
    expected = ioattn.attention(q, q * 2, q, causal=True)
    torch.testing.assert_close(
        ioattn.attention(q.requires_grad_(learns), k, q, mask=mask), expected
    )


def test_compiled_torch_func_grad():
    function, tensors = mapped_call("", "q k", "cpu")
    gradients = torch.vmap(torch.func.grad(partial(loss_of, function)))
    found = torch.compile(gradients, backend="aot_eager")(tensors)
    assert_identical(list(found.values()), list(gradients(tensors).values()))


def test_a_trace_before_dispatch_records_the_call():
    q, k, v, *_ = random_inputs(SHAPE, "cpu")
    traced = make_fx(lambda q: ioattn.attention(q, k, v), pre_dispatch=True)(q)
    assert_identical([traced(-q)], [ioattn.attention(-q, k, v)])


def test_vmap_refuses_what_a_loop_would():
    q, k, v, *_ = random_inputs(SHAPE, "cpu")
    with pytest.raises(ValueError, match=r"^kv_lengths"):
        torch.vmap(partial(ioattn.attention, k=k, v=v, kv_lengths=torch.tensor([3])))(q[None])
    with pytest.raises(ValueError, match="axis is empty"):
        torch.vmap(partial(ioattn.attention, k=k, v=v, dropout_p=0.5), randomness="same")(
            q[None][:0]
        )
