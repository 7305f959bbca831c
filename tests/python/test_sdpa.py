"""ioattn.scaled_dot_product_attention against PyTorch's math back end."""

import inspect
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorchs

import ioattn
from accuracy import assert_no_faults, rule_fault
from harness import coin_flips, logits, sharpest
from ioattn import scaled_dot_product_attention as sdpa
from ioattn.compat._sdpa import dense
from seeds import seed_examples


def normal(device, *shapes, dtype=None):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [tensor.to(device, dtype or sharpest(device)) for tensor in values]


def usual(device, queries=20, keys=30, dtype=None):
    return normal(device, (2, 4, queries, 64), (2, 4, keys, 64), (2, 4, keys, 64), dtype=dtype)


def unfused(q, k, v, mask=None, **options):
    """The math back end, kept from widening half precision, as the accuracy rule's yardstick is."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            return pytorchs(q, k, v, mask, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def both_passes(function, tensors, dout):
    """The output, and the gradients of q, k, v and a float mask."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], dout)


def subtracted_terms(meaning, tensors, dout, out, scale):
    """The sizes of what dq, dk and dbias subtract. See accuracy._terms."""
    q, k, _, *mask = tensors
    q, k = q.detach().requires_grad_(), k.detach().requires_grad_()
    weights = meaning(q, k, torch.eye(k.shape[-2]).to(k).expand(*k.shape[:-1], -1), *mask).detach()
    products = dout * out
    terms = weights * products.norm(dim=-1).copysign(products.sum(dim=-1))[..., None]
    grouped = min(q.dim(), k.dim()) > 2 and 1 < k.shape[-3] < q.shape[-3]
    keys = k.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3) if grouped else k
    scores = q @ keys.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    dq, dk = torch.autograd.grad(scores.expand_as(terms), (q, k), terms)
    dbias = [terms.square().sum_to_size(x.shape).sqrt() for x in mask]
    finite = (x.abs().nan_to_num(0, 0, 0) for x in (dq, dk, *dbias))
    return 0, next(finite), next(finite), 0, *finite


def check(*tensors, function=sdpa, meaning=unfused, **options):
    """Applies the accuracy rule to both passes on q, k, v and perhaps a mask."""
    __tracebackhide__ = True
    function, meaning = partial(function, **options), partial(meaning, **options)
    dtype = tensors[0].dtype

    def cast(to):
        return [x.to(to) if x.is_floating_point() else x for x in tensors]

    (dout,) = normal(tensors[0].device, meaning(*tensors).shape, dtype=dtype)
    dout = dout.flip(-1)  # Or it could equal q.
    results = both_passes(function, tensors, dout)
    exact = both_passes(meaning, cast(torch.float64), dout.double())
    plain_dtype, units = dtype, 1
    if dtype == torch.float64:  # As in accuracy._plain_errors.
        plain_dtype, units = torch.float32, 2 * torch.finfo(dtype).eps / torch.finfo().eps
    plain = both_passes(meaning, cast(plain_dtype), dout.to(plain_dtype))
    terms = subtracted_terms(
        meaning, cast(torch.float64), dout.double(), exact[0], options.get("scale")
    )
    names = "out", "dq", "dk", "dv", "dbias"
    faults = []
    for name, actual, expected, rough, term in zip(
        names, results, exact, plain, terms, strict=False
    ):
        assert actual.shape == expected.shape, name
        faults.append(rule_fault(name, actual, expected, dtype, units * (rough - expected), term))
    assert results[0].dtype == dtype
    assert_no_faults(faults, f"{[tuple(x.shape) for x in tensors]}, {options}")
    return results[0]


@contextmanager
def calls_of_attention():
    with mock.patch.object(dense, "attend", wraps=dense.attend) as spy:
        yield spy.call_args_list


def bytes_of(tensor):
    return tensor.untyped_storage().nbytes()


def test_signature_is_pytorchs():
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ours = inspect.signature(sdpa).parameters.values()
    assert [(p.name, p.kind is p.KEYWORD_ONLY, p.default) for p in ours] == [
        (a.name, a.kwarg_only, a.default_value if a.has_default_value() else inspect._empty)
        for a in theirs
    ]


@pytest.mark.parametrize(("queries", "keys"), [(20, 150), (150, 20)])
def test_four_axes(device, causal, queries, keys):
    q, k, v = usual(device, queries, keys)
    assert check(q, k, v, is_causal=causal).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("masked", [False, True])
def test_one_autograd_node_and_no_views(device, dropout_p, masked):
    leaves = [x.requires_grad_() for x in usual(device, 20, 30)]
    mask = torch.ones(30, dtype=torch.bool, device=device) if masked else None
    out = sdpa(*leaves, mask, dropout_p)
    node = out.grad_fn
    assert [edge.variable for edge, _ in node.next_functions if edge is not None] == leaves
    assert sum(x is not None for x in node.saved_tensors) <= 6 + masked + (dropout_p > 0)


@pytest.mark.parametrize("leading", [(), (3,)])
def test_fewer_axes_give_a_contiguous_output(device, leading):
    assert check(*normal(device, *[(*leading, 20, 64)] * 3)).is_contiguous()


@st.composite
def calls(draw, dims):
    """The shapes of q, k, v and perhaps a mask, and the options."""

    def some_of(extents, least=0):
        kept = extents[draw(st.integers(0, len(extents) - least)) :]
        return tuple(draw(st.sampled_from([extent, extent, 1])) for extent in kept)

    leading = [draw(st.sampled_from([2, 3, 1])) for _ in range(draw(st.sampled_from([3, 2, 4, 1])))]
    queries, keys = draw(st.integers(1, 9)), draw(st.integers(1, 9))
    dim, v_dim = draw(st.sampled_from(dims)), draw(st.sampled_from(dims))
    gqa = draw(st.booleans())
    if gqa:
        heads = [6, *(draw(st.sampled_from([2, 3, 6, 1])) for _ in "kv")]
        q, k, v = ((*some_of(leading[1:]), count) for count in heads)
        scores = (*torch.broadcast_shapes(q[:-1], k[:-1]), 6, queries, keys)
    else:
        q, k, v = (some_of(leading) for _ in "qkv")
        scores = (*torch.broadcast_shapes(q, k), queries, keys)
    kind = draw(st.sampled_from(["bool", "float", "causal", "none"]))
    options = {"enable_gqa": gqa, "is_causal": kind == "causal"}
    options["scale"] = draw(st.sampled_from([None, 0.25, -0.25]))
    shapes = (*q, queries, dim), (*k, keys, dim), (*v, keys, v_dim)
    return shapes, kind, some_of(scores), options


def test_random_shapes_and_broadcasts(device):
    @seed_examples(7)
    @settings(max_examples=100, deadline=None, database=None)
    @given(calls([64] if device == "cuda" else [8, 5, 16]))
    def holds(call):
        shapes, kind, mask_shape, options = call
        masks = {
            "bool": [coin_flips(mask_shape, device)],
            "float": [logits(mask_shape, device, sharpest(device))],
        }
        check(*normal(device, *shapes), *masks.get(kind, []), **options)

    holds()


@pytest.mark.parametrize(
    "mask_axes", [(2, 1, 4), (1, 3, 4), (2, 1, 1), (1, 3, 1), (1, 1, 4), (2, 3, 1)], ids=str
)
@pytest.mark.parametrize("kv_axes", [(2, 3, 2), (1, 3, 2), (2, 1, 2)], ids=str)
def test_mask_is_never_expanded(mask_axes, kv_axes):
    q, k, v = normal("cpu", (2, 3, 4, 5, 8), (*kv_axes, 7, 8), (*kv_axes, 7, 8))
    bias = logits((*mask_axes, 5, 7), "cpu", q.dtype)
    mask = coin_flips(bias.shape, "cpu")
    with calls_of_attention() as calls:
        check(q, k, v, bias, enable_gqa=True)
        check(q, k, v, mask.expand(2, 3, 4, 5, 7), enable_gqa=True)
    assert calls[0].args[1]["bias"].numel() == bias.numel()
    assert calls[1].args[1]["mask"].numel() == mask.numel()


@pytest.mark.parametrize("kv_axes", [(4,), (1, 1, 1), (2, 3, 1), (2, 1, 4), (1, 3, 4)], ids=str)
def test_keys_are_not_expanded(kv_axes):
    q, k, v = normal("cpu", (2, 3, 4, 5, 8), (*kv_axes, 7, 8), (*kv_axes, 7, 8))
    with calls_of_attention() as calls:
        check(q, k, v)
    assert [bytes_of(x) for x in calls[0].args[0]] == [bytes_of(x) for x in (q, k, v)]


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_fully_masked_rows_give_zeros(device, kind):
    q, k, v = usual(device)
    mask = coin_flips((20, 30), device)
    mask[3] = False
    if kind == "float":
        mask = logits((20, 30), device, q.dtype).masked_fill(~mask, -torch.inf)
    assert not check(q, k, v, mask)[:, :, 3].any()


def test_float32_mask_beside_half_precision():
    check(*usual("cpu", dtype=torch.bfloat16), logits((4, 1, 30), "cpu", torch.float32))


def test_causal_and_a_mask_both_apply(device):
    def meaning(q, k, v, mask, is_causal):
        return unfused(q, k, v, mask.tril())

    check(*usual(device), coin_flips((20, 30), device), meaning=meaning, is_causal=True)


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
@pytest.mark.parametrize(("queries", "keys"), [(20, 30), (20, 20), (30, 20)])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_bias(device, make, queries, keys):
    bias = make(queries, keys)
    check(
        *usual(device, queries, keys),
        function=partial(sdpa, attn_mask=bias),
        meaning=partial(unfused, mask=bias._materialize(device)),
    )


def dropped(q, k, v, *, dropout_p):
    """The meaning of a call that follows torch.manual_seed(0)."""
    torch.manual_seed(0)
    kept = ioattn.dropout_mask((*q.shape[:-1], k.shape[-2]), dropout_p, device=q.device)
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(dim=-1) * kept / (1 - dropout_p) @ v


def seeded(*tensors, **options):
    torch.manual_seed(0)
    return sdpa(*tensors, **options)


def test_dropout(device):
    check(*usual(device), function=seeded, meaning=dropped, dropout_p=0.3)
    assert not sdpa(*usual(device), None, 1).any()


def test_slices_of_wide_values_share_their_dropout():
    tensors = normal("cpu", (1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 1030))
    assert check(*tensors).transpose(1, 2).is_contiguous()
    check(*tensors, function=seeded, meaning=dropped, dropout_p=0.3)


@pytest.mark.skipif(torch.__version__.startswith("2.12."), reason="PyTorch 2.12 gives zeros")
def test_head_dim_zero():
    q, k, v = usual("cpu")
    check(q[..., :0], k[..., :0], v, logits((20, 30), "cpu", q.dtype))
    check(q[..., :0], k[..., :0], v, is_causal=True)


@pytest.mark.parametrize("leading", [(), (3,)])
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "v_dim"])
def test_empty_tensors(device, leading, empty):
    n = {"batch": 2, "heads": 4, "queries": 5, "keys": 7, "v_dim": 64, empty: 0}
    if device == "cuda" and empty == "v_dim":
        pytest.skip("would compile kernels of its own")
    axes = (*leading, n["batch"], n["heads"])
    shapes = (*axes, n["queries"], 64), (*axes, n["keys"], 64), (*axes, n["keys"], n["v_dim"])
    *tensors, dout = normal(device, *shapes, (*axes, n["queries"], n["v_dim"]))
    for result, like in zip(both_passes(sdpa, tensors, dout), (dout, *tensors), strict=True):
        assert torch.equal(result, torch.zeros_like(like))
    assert torch.equal(sdpa(*tensors), torch.zeros_like(dout))


def test_numbers_of_the_types_that_pytorch_takes():
    q, k, v = usual("cpu")
    expected = sdpa(q, k, v, scale=1.0)
    for scale, dropout_p in [(1, 0), (True, False), (torch.tensor(1.0), torch.tensor(0.0))]:
        assert torch.equal(sdpa(q, k, v, None, dropout_p, scale=scale), expected)


def test_autocast(device):
    q, k, v = usual(device, dtype=torch.float32)
    bias = logits((20, 30), device, torch.float32).detach()
    bias[3] = torch.finfo().min  # It rounds to -inf, in PyTorch too.
    halves = [x.bfloat16() for x in (q, k.half(), v, bias)]
    with torch.autocast(device, torch.bfloat16), calls_of_attention() as calls:
        masked = sdpa(q, k.half(), v, bias.expand(2, 4, 20, 30))
        assert sdpa(q, k, v).dtype == torch.bfloat16
    assert torch.equal(masked, sdpa(*halves))
    assert bytes_of(calls[0].args[1]["bias"]) == bytes_of(halves[3])


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu"):
        assert sdpa(*usual("cpu"), logits((20, 30), "cpu", torch.float64)).dtype == torch.float64


def nested(layout, holes, entries):
    """Of (heads, length, dim) tensors."""
    if layout is torch.strided:
        return torch.nested.as_nested_tensor(list(entries))
    lengths = torch.tensor([x.shape[1] for x in entries], device=entries[0].device)
    padded = [torch.nn.functional.pad(x, (0, 0, 0, holes), value=torch.nan) for x in entries]
    offsets = torch.nn.functional.pad((lengths + holes).cumsum(0), (1, 0))
    values = torch.cat(padded, dim=1).transpose(0, 1).contiguous()
    jagged = torch.nested.nested_tensor_from_jagged(values, offsets, lengths if holes else None)
    return jagged.transpose(1, 2)


@pytest.mark.parametrize(
    ("layout", "holes"), [(torch.jagged, 0), (torch.jagged, 2), (torch.strided, 0)], ids=str
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors(device, layout, holes):
    def split(q, k, v):
        return q.split([3, 17], dim=1), k.split([21, 9], dim=1), v.split([21, 9], dim=1)

    def function(*tensors, **options):
        q, k, v = (nested(layout, holes, entries) for entries in split(*tensors))
        out = sdpa(q, k, v, **options)
        if layout is torch.strided:
            return torch.cat(out.unbind(), dim=1)
        assert out.shape == q.shape
        return torch.cat([out.values()[:, :3], out.values()[:, 3 + holes : 20 + holes]], dim=1)

    def meaning(*tensors, **options):
        return torch.cat([unfused(*x, **options) for x in zip(*split(*tensors), strict=True)], 1)

    tensors = normal(device, (4, 20, 64), (2, 30, 64), (1, 30, 64))
    check(*tensors, function=function, meaning=meaning, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("inner", [(), (4, 5)], ids=["no heads", "ragged batch"])
def test_other_jagged_shapes(inner):
    entries = normal("cpu", (2, *inner, 8), (3, *inner, 8))
    x = torch.nested.as_nested_tensor(entries, layout=torch.jagged)
    out = sdpa(x, x, x)
    assert out.shape == x.shape
    for actual, entry in zip(out.unbind(), entries, strict=True):
        assert torch.equal(actual, sdpa(entry, entry, entry))


def test_bad_nested_tensors():
    x, y = (nested(torch.jagged, 0, normal("cpu", (2, n, 8), (2, 5 - n, 8))) for n in (2, 3))
    (dense,) = normal("cpu", (2, 2, 3, 8))
    for arguments, message in [
        ((x, dense, dense), "all be dense, or all nested"),
        ((x, x, x, dense), "with nested tensors it must be None"),
        ((x, x, y), "key and value differ in their lengths"),
        ((x, x, x.transpose(1, 2)), "ragged on one axis"),
        ([x.transpose(2, 3)] * 3, "a jagged tensor must be"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            sdpa(*arguments)


Q, KV = torch.zeros(2, 4, 5, 8), torch.zeros(2, 4, 7, 8)
FAULTS = {
    "query has rank 1": {"query": Q[0, 0, 0]},
    "unless enable_gqa is True": {"key": KV[:, :2], "value": KV[:, :2]},
    "must divide q's 4": {"key": KV[:, :3], "value": KV[:, :3], "enable_gqa": True},
    "must divide query's 4": {"value": KV[:, :3], "enable_gqa": True},
    "extents 3, 2 and 2 on axis -4": {"query": torch.zeros(3, 4, 5, 8)},
    "k has .*dim": {"key": KV[..., :4]},
    "v has ": {"value": KV[:, :, :3]},
    "k has dtype": {"key": KV.double()},
    "576": {"query": torch.zeros(2, 4, 5, 577), "key": torch.zeros(2, 4, 7, 577)},
    "bias has dtype": {"attn_mask": torch.zeros(5, 7, dtype=torch.int32)},
    "bias has shape": {"attn_mask": torch.zeros(5, 6)},
    "attn_mask has shape": {"query": Q[None], "attn_mask": torch.zeros(1).expand(3, 1, 1, 5, 7)},
    "dropout_p": {"dropout_p": 1.5},
    "is_causal must then be False": {"attn_mask": causal_upper_left(5, 7), "is_causal": True},
    "CausalBias for the lengths": {"attn_mask": causal_lower_right(3, 7)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_arguments(message):
    with pytest.raises(RuntimeError, match=message) as raised:
        sdpa(**{"query": Q, "key": KV, "value": KV, **FAULTS[message]})
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("value", None),
        ("attn_mask", True),
        ("dropout_p", None),
        ("is_causal", 1),
        ("scale", torch.tensor(1.0, requires_grad=True)),
        ("enable_gqa", 1),
    ],
)
def test_wrong_types(name, value):
    for function in (pytorchs, sdpa):
        with pytest.raises(TypeError, match=name):
            function(**{"query": Q, "key": KV, "value": KV, name: value})


@pytest.mark.gpu
def test_float64_on_a_gpu_raises():
    with pytest.raises(RuntimeError, match="float64"):
        sdpa(*usual("cuda", dtype=torch.float64))


class Layers(torch.nn.Module):
    """Takes both the short way and the one that folds axes."""

    def forward(self, q, k, v, bias):
        out = sdpa(q, k, v, is_causal=True, enable_gqa=True)
        out = torch.stack([out, q], dim=1)
        return sdpa(out, k[:, None], v[:, None, :1], bias[:, None], enable_gqa=True)


def layer_inputs(device, batch, queries, keys):
    kv = (batch, 2, keys, 64)
    return normal(device, (batch, 4, queries, 64), kv, kv, (batch, 4, queries, keys))


def test_compiles_once_for_all_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(Layers(), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, extents in [("default", (3, 20, 30)), ("fail_on_recompile", (5, 33, 17))]:
        tensors = layer_inputs(device, *extents)
        dout = torch.ones_like(Layers()(*tensors))
        with torch.compiler.set_stance(stance):
            results = both_passes(compiled, tensors, dout)
        expected = both_passes(Layers(), tensors, dout)
        # A GPU sums the gradients of q and of the bias in no fixed order.
        for n in range(5) if device == "cpu" else [0]:
            assert torch.equal(results[n], expected[n])


def test_compiles_with_jagged_tensors():
    x = nested(torch.jagged, 0, normal("cpu", (2, 3, 8), (2, 4, 8)))
    compiled = torch.compile(lambda x: sdpa(x, x, x), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x).values(), sdpa(x, x, x).values())


def test_exports():
    free = torch.export.Dim.DYNAMIC
    shapes = *[{0: free, 2: free}] * 3, {0: free, 2: free, 3: free}
    example = tuple(layer_inputs("cpu", 3, 20, 30))
    program = torch.export.export(Layers(), example, dynamic_shapes=shapes)
    tensors = layer_inputs("cpu", 5, 33, 17)
    assert torch.equal(program.module()(*tensors), Layers()(*tensors))


def test_vmap(device):
    q, k, v = usual(device)
    mapped = torch.vmap(sdpa, in_dims=(0, None, 0, 0))
    check(q, k[0], v, logits((2, 1, 20, 30), device, q.dtype), function=mapped)
