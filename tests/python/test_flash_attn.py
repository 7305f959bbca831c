"""flash_attn's seven functions and its private entry points."""

import inspect
import math
from itertools import pairwise

import pytest
import torch

import reference
from accuracy import assert_accurate, assert_identical, meaning_of
from cache_harness import Decoded, assert_decoded, cache_call, copy_to
from harness import (
    Results,
    Shape,
    packing,
    poisoned_memory,
    random_inputs,
    sharpest,
    slopes,
)
from ioattn._native import _core
from ioattn.compat import flash_attn
from ioattn.compat.flash_attn import flash_attn_interface as interface

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,"
    " alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
RAW = "dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes"
SAVED = "dout, q, k, v, out, softmax_lse, dq, dk, dv"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_kvpacked_func": f"q, kv, {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv, {TAIL}",
    "flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {TAIL}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {TAIL}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None,"
        " cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None,"
        " causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True,"
        " alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    "_flash_attn_forward": f"q, k, v, {RAW}, return_softmax",
    "_flash_attn_varlen_forward": (
        f"q, k, v, {OFFSETS}, dropout_p, softmax_scale, causal, window_size_left=-1,"
        " window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,"
        " block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False, num_splits=0"
    ),
    "_flash_attn_backward": f"{SAVED}, {RAW}, deterministic, rng_state=None",
    "_flash_attn_varlen_backward": (
        f"{SAVED}, {OFFSETS}, {RAW}, deterministic, rng_state=None, zero_tensors=False"
    ),
    "_get_block_size_n": "device, head_dim, is_dropout, is_causal",
}

# For the entry points: dropout_p, softmax_scale, causal, the window, softcap and alibi_slopes.
CAUSAL = (0.0, None, True, -1, -1, 0.0, None)

LAYOUTS = ["", "kvpacked_", "qkvpacked_"]


@pytest.fixture(params=[False, True], ids=["dense", "varlen"])
def varlen(request):
    return request.param


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    """As ring-attention packages read them. Unlike inspect.signature, this sees any wrapper."""
    spec = inspect.getfullargspec(getattr(interface, name))
    defaults = dict(zip(reversed(spec.args), reversed(spec.defaults or ()), strict=False))
    listed = (f"{x}={defaults[x]}" if x in defaults else x for x in spec.args)
    assert ", ".join(listed) == SIGNATURES[name]
    assert (spec.varargs, spec.varkw, spec.kwonlyargs) == (None, None, [])
    assert name.startswith("_") or getattr(flash_attn, name) is getattr(interface, name)


def problem(device, varlen, layout="", dtype=None):
    """Inputs, and ioattn's offsets. Unless q is packed too, causal leaves some rows empty."""
    square = layout == "qkvpacked_"
    queries, keys = ([70, 0, 9, 51], [70, 0, 9, 51] if square else [135, 4, 0, 20])
    shape = Shape(1 if varlen else 2, sum(queries), sum(keys) if varlen or square else 70)
    shape = shape._replace(heads=2, kv_heads=2 if square else 1)
    inputs = random_inputs(shape, device, dtype or sharpest(device))
    return inputs, packing(queries, keys, device) if varlen else {}


def offsets_and_longest(offsets):
    return [*offsets.values(), *(int(x.diff().max()) for x in offsets.values())]


def in_ioattns_terms(lse):
    assert not lse.isneginf().any()
    return lse.masked_fill(lse == math.inf, -math.inf)


def run_public(inputs, offsets, layout="", *, through=lambda function: function, **options):
    """Both passes' results, shaped as the harness has them, and S_dmask."""
    q, k, v, dout = (x[0] if offsets else x for x in inputs[:4])
    sizes = offsets_and_longest(offsets)
    if layout == "qkvpacked_":
        leaves, sizes = [torch.stack([q, k, v], -3)], sizes[::2]
    else:
        leaves = [q, torch.stack([k, v], -3)] if layout else [q, k, v]
    leaves = [x.detach().requires_grad_() for x in leaves]
    function = getattr(flash_attn, f"flash_attn_{'varlen_' * bool(offsets)}{layout}func")
    out, lse, s_dmask = through(function)(*leaves, *sizes, return_attn_probs=True, **options)
    assert not lse.requires_grad
    assert not s_dmask.requires_grad
    gradients = torch.autograd.grad(out, leaves, dout)
    if layout:
        gradients = *gradients[:-1], *gradients[-1].unbind(-3)
    results = out.detach(), in_ioattns_terms(lse), *gradients
    return Results(*(x[None] if offsets else x for x in results)), s_dmask


@pytest.mark.parametrize("layout", LAYOUTS)
def test_causal(device, varlen, layout):
    inputs, offsets = problem(device, varlen, layout)
    with poisoned_memory():
        results, s_dmask = run_public(inputs, offsets, layout, causal=True)
    assert_accurate(results, inputs, causal=True, **offsets)
    assert (s_dmask.shape, s_dmask.dtype) == ((0,), inputs.q.dtype)
    assert layout == "qkvpacked_" or results.lse.isinf().any()


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_every_option_in_loose_types(device, layout):
    inputs, _ = problem(device, False)
    alibi = slopes((2, 2), device)
    results, _ = run_public(
        inputs,
        {},
        layout,
        dropout_p=0,
        softmax_scale=torch.tensor(0.25),
        causal=0,
        window_size=torch.tensor([20, 7]),
        softcap=5,
        alibi_slopes=alibi.clone().requires_grad_(),
        deterministic=1,
    )
    assert_accurate(results, inputs, scale=0.25, window=(20, 7), softcap=5.0, alibi_slopes=alibi)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"window_size": [-1, 3], "softcap": -1.0}, {"window": (None, 3)}),
        ({"window_size": (torch.tensor(3), -7)}, {"window": (3, None)}),
        ({"window_size": (5, 9), "causal": True}, {"window": (5, 0)}),
    ],
)
def test_windows_in_float32(theirs, ours):
    inputs, offsets = problem("cpu", True, dtype=torch.float32)
    results, _ = run_public(inputs, offsets, "kvpacked_", **theirs)
    assert_accurate(results, inputs, **ours, **offsets)


def test_max_seqlen_is_not_read(device):
    """Reading a GPU's tensor would wait for it. A meta tensor cannot be read at all."""
    inputs, offsets = problem(device, True)
    unreadable = torch.empty((), dtype=torch.int32, device="meta")
    out = flash_attn.flash_attn_varlen_func(
        *(x[0] for x in inputs[:3]), *offsets.values(), unreadable, unreadable, causal=True
    )
    assert_accurate(Results(out[None], *[None] * 4), inputs, causal=True, **offsets)


def test_packed_gradient_is_written_in_place(monkeypatch):
    written, backward = [], _core.backward
    monkeypatch.setattr(_core, "backward", lambda *x: (written.extend(x[7:10]), backward(*x)))
    qkv = torch.randn(2, 5, 3, 2, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(flash_attn.flash_attn_qkvpacked_func(qkv).sum(), qkv)
    assert [x.data_ptr() for x in written] == [x.data_ptr() for x in gradient.unbind(2)]


def test_packed_under_autocast():
    qkv = torch.randn(2, 5, 3, 2, 8, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_attn.flash_attn_qkvpacked_func(qkv)
    assert torch.equal(out, flash_attn.flash_attn_func(*qkv.bfloat16().unbind(2)))


def assert_magnitudes(s_dmask, q, k, options):
    """Of one sequence, decoded as flash_attn's tests do: times exp(running maximum - LSE)."""
    scores = reference.scores(q.double(), k.double(), options)[0]
    block = interface._get_block_size_n(q.device, q.shape[-1], True, options.causal)
    for first in range(0, k.shape[1], block):
        keys = slice(first, min(first + block, k.shape[1]))
        seen = scores[..., keys].isfinite()
        exact = (scores[..., keys] - scores[..., first:].amax(-1, keepdim=True)).exp()
        actual = s_dmask[:, : q.shape[1], keys].abs().double()
        rounding = max(torch.finfo(q.dtype).eps, 1e-12)
        torch.testing.assert_close(actual[seen], exact[seen], rtol=rounding, atol=0)


def test_s_dmask(device, varlen):
    inputs, offsets = problem(device, varlen, dtype=torch.bfloat16)
    alibi = slopes((4 if varlen else 2, 2), device)
    options = {"causal": True, "alibi_slopes": alibi}
    torch.manual_seed(0)
    results, s_dmask = run_public(inputs, offsets, "kvpacked_", dropout_p=0.25, **options)
    assert s_dmask.shape == ((4, 2, 128, 256) if varlen else (2, 2, 256, 128))
    assert s_dmask.dtype == inputs.q.dtype

    torch.manual_seed(0)
    seed = torch.randint(2**63 - 1, (2,), device=device)
    dropout = {"dropout_p": 0.25, "dropout_seed": seed}
    assert_accurate(results, inputs, **options, **dropout, **offsets)
    kept = meaning_of(inputs, **dropout, **offsets).kept
    if varlen:
        spans = zip(*(pairwise(x.tolist()) for x in offsets.values()), strict=True)
        pairs = [(inputs.q[:, slice(*a)], inputs.k[:, slice(*b)]) for a, b in spans]
    else:
        pairs = zip(inputs.q.split(1), inputs.k.split(1), strict=True)
    for n, (q, k) in enumerate(pairs):
        own = n, slice(None), slice(q.shape[1]), slice(k.shape[1])
        assert torch.equal(s_dmask[own] >= 0, kept[own])
        assert_magnitudes(s_dmask[n], q, k, reference.Options(causal=True, alibi_slopes=alibi[n]))


def test_s_dmask_keeps_the_sign_of_a_vanishing_weight():
    q = 100 * torch.randn(1, 64, 1, 16, dtype=torch.float16)
    _, _, s_dmask = flash_attn.flash_attn_func(q, q, q, 1.0, return_attn_probs=True)
    assert (s_dmask[..., :64, :64] < 0).all()


def test_ring_of_entry_points(device):
    """Two blocks of keys, as a ring has. The first 60 queries see no key at all."""
    inputs, _ = problem(device, False)
    q, k, v, dout, _ = inputs
    # A block's queries are those up to its last key, causally, and the later ones, fully.
    steps = [(slice(0, 90), slice(0, 30), True), (slice(90, 130), slice(0, 30), False)]
    steps.append((slice(0, 130), slice(30, 70), True))
    wide = torch.promote_types(q.dtype, torch.float32)
    total = torch.zeros_like(q, dtype=wide)
    mass = q.new_zeros(2, 2, 130, dtype=wide)
    for i, j, causal in steps:
        options = (0.0, None, causal, -1, -1, 0.0, None)
        out, lse, _, _ = interface._flash_attn_forward(q[:, i], k[:, j], v[:, j], *options, False)
        share = in_ioattns_terms(lse).exp()
        total[:, i] += out * share.mT[..., None]
        mass[..., i] += share
    out = (total / mass.mT[..., None]).nan_to_num(0).to(q.dtype)
    lse = mass.log().masked_fill(mass == 0, math.inf)

    sums = [torch.zeros_like(x, dtype=wide) for x in (q, k, v)]
    for i, j, causal in steps:
        options = (0.0, None, causal, -1, -1, 0.0, None)
        spans = i, j, j
        buffers = [
            torch.full_like(x, math.nan)[:, s] for x, s in zip((q, k, v), spans, strict=True)
        ]
        saved = dout[:, i], q[:, i], k[:, j], v[:, j], out[:, i], lse[..., i]
        scratch = interface._flash_attn_backward(*saved, *buffers, *options, False)
        assert scratch.dtype == torch.float32
        for whole, span, part in zip(sums, spans, buffers, strict=True):
            whole[:, span] += part
    results = Results(out, in_ioattns_terms(lse), *(x.to(q.dtype) for x in sums))
    assert_accurate(results, inputs, causal=True)


def test_varlen_entry_points_share_rng_state(device):
    inputs, offsets = problem(device, True)
    q, k, v, dout = (x[0].requires_grad_() for x in inputs[:4])
    alibi = slopes(2, device)
    options = (*offsets_and_longest(offsets), 0.25, None, True, -1, -1, 0.0, alibi)
    out, lse, s_dmask, rng_state = interface._flash_attn_varlen_forward(q, k, v, *options)
    assert (s_dmask.shape, rng_state.shape, rng_state.dtype) == ((0,), (2,), torch.int64)
    assert not out.requires_grad
    dk, dv = (torch.full_like(x, math.nan) for x in (k, v))
    saved = dout, q, k, v, out, lse
    interface._flash_attn_varlen_backward(*saved, None, dk, dv, *options, False, rng_state, True)
    results = Results(out[None], in_ioattns_terms(lse)[None], None, dk[None], dv[None])
    dropout = {"dropout_p": 0.25, "dropout_seed": rng_state}
    assert_accurate(results, inputs, causal=True, alibi_slopes=alibi, **dropout, **offsets)


def test_backward_without_rng_state_draws_as_forward_does():
    q, k, v, dout, _ = random_inputs(Shape(1, 9, 9, dim=8), "cpu")
    options = (0.5, *CAUSAL[1:], False)
    torch.manual_seed(0)
    out, lse, _, rng_state = interface._flash_attn_forward(q, k, v, *options)
    given, drawn = torch.empty(2, 3, *q.shape, dtype=q.dtype)
    interface._flash_attn_backward(dout, q, k, v, out, lse, *given, *options, rng_state)
    torch.manual_seed(0)
    interface._flash_attn_backward(dout, q, k, v, out, lse, *drawn, *options)
    assert torch.equal(given, drawn)


@pytest.mark.parametrize(("zero_tensors", "expected"), [(False, math.inf), (True, -math.inf)])
def test_tokens_in_no_sequence(zero_tensors, expected):
    q, offsets = torch.randn(6, 1, 8), torch.tensor([1, 4])
    out, lse, _, _ = interface._flash_attn_varlen_forward(
        q, q, q, offsets, offsets, 3, 3, *CAUSAL, zero_tensors=zero_tensors
    )
    assert not out[[0, 4, 5]].any()
    assert lse[0, [0, 4, 5]].tolist() == [expected] * 3
    assert lse[0, 1:4].isfinite().all()


@pytest.mark.parametrize(
    ("leftpad", "used"),
    [([5, 4, 0, 1], None), (None, [100, 2, 0, 0]), ([5, 1, 0, 1], [100, 2, 0, 19])],
)
def test_leftpad_and_seqused(device, leftpad, used):
    inputs, offsets = problem(device, True)
    firsts, lengths = offsets["cu_seqlens_k"].tolist(), offsets["cu_seqlens_k"].diff().tolist()
    spans = list(zip(leftpad or [0] * 4, used or lengths, strict=True))
    kept = [
        j for first, (a, b) in zip(firsts, spans, strict=False) for j in range(first + a, first + b)
    ]
    k, v = (torch.full_like(x[0], math.nan) for x in inputs[1:3])
    k[kept], v[kept] = inputs.k[0, kept], inputs.v[0, kept]
    given = {"leftpad_k": leftpad, "seqused_k": used}
    # Dropout must count keys from the padding's end, as S_dmask does. A GPU is spared the compile.
    dropout_p = 0.25 * (device == "cpu")
    out, lse, _, rng_state = interface._flash_attn_varlen_forward(
        inputs.q[0],
        k,
        v,
        *offsets_and_longest(offsets),
        dropout_p,
        *CAUSAL[1:],
        **{
            name: x and torch.tensor(x, dtype=torch.int32, device=device)
            for name, x in given.items()
        },
    )
    compact = packing(offsets["cu_seqlens_q"].diff().tolist(), [b - a for a, b in spans], device)
    assert_accurate(
        Results(out[None], in_ioattns_terms(lse)[None], None, None, None),
        inputs._replace(k=k[None, kept], v=v[None, kept]),
        causal=True,
        dropout_p=dropout_p,
        dropout_seed=rng_state,
        **compact,
    )


def test_paged_varlen(device):
    queries, keys = [3, 20, 0, 2], [40, 9, 5, 0]
    shape = {"queries": queries, "new": 0, "dim": 64, "page_size": 7}
    call = cache_call(keys, device, sharpest(device), **shape)
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        call["q"].clone().requires_grad_(),
        call["k_cache"],
        call["v_cache"],
        *offsets_and_longest(packing(queries, keys, device)),
        causal=True,
        return_attn_probs=True,
        block_table=call["page_table"],
    )
    results = Decoded(out.detach(), in_ioattns_terms(lse))
    assert_decoded(results, copy_to("cpu", call), call, causal=True)
    with pytest.raises(RuntimeError, match="no backward pass with a block_table"):
        out.sum().backward()


def run_kvcache(call, function=flash_attn.flash_attn_with_kvcache, **options):
    """In grad mode, with a q that requires a gradient."""
    cos, sin, interleaved = call.get("rotary", (None, None, True))
    out, lse = function(
        call["q"].clone().requires_grad_(),
        *map(call.get, ["k_cache", "v_cache", "new_k", "new_v"]),
        cos,
        sin,
        *map(call.get, ["cache_lengths", "cache_rows", "cache_starts", "page_table"]),
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **options,
    )
    assert not out.requires_grad
    return Decoded(out, in_ioattns_terms(lse))


@pytest.mark.parametrize(
    "shape",
    [
        {"shuffled": True, "starts": [3, 0, 9], "pairs": 16, "interleaved": True},
        {"page_size": 7, "new": 0},
    ],
    ids=["rows", "pages"],
)
def test_kvcache(device, shape):
    call = cache_call([40, 0, 9], device, sharpest(device), queries=3, dim=64, **shape)
    before = copy_to("cpu", call)
    assert_decoded(run_kvcache(call, causal=True, num_splits=2), before, call, causal=True)


def test_kvcache_options_and_integer_length():
    call = cache_call([20, 20], "cpu", queries=3, dim=16, pairs=4) | {"cache_lengths": 20}
    before, shared = copy_to("cpu", call), {"softcap": 3.0, "alibi_slopes": slopes(8, "cpu")}
    results = run_kvcache(call, softmax_scale=0.5, window_size=(6, -1), **shared)
    assert_decoded(results, before, call, scale=0.5, window=(6, None), **shared)


@pytest.mark.parametrize("page_size", [None, 5])
def test_kvcache_without_lengths_is_full(page_size):
    call = cache_call([20, 20], "cpu", new=0, dim=16, room=0, page_size=page_size)
    results = run_kvcache(call | {"cache_lengths": None})
    assert_decoded(results, call, call)
    assert torch.equal(
        results.out,
        flash_attn.flash_attn_with_kvcache(
            call["q"], call["k_cache"], call["v_cache"], block_table=call.get("page_table")
        ),
    )


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(("layout", "packed"), [("", False), ("qkvpacked_", True)])
def test_compiles_whole(layout, packed):
    inputs, offsets = problem("cpu", packed, layout)
    options = {"dropout_p": 0.25 * packed, "causal": True, "window_size": (9, -1)}
    torch.manual_seed(0)
    expected, s_dmask = run_public(inputs, offsets, layout, **options)
    torch.manual_seed(0)
    actual, traced = run_public(inputs, offsets, layout, through=compiled, **options)
    assert_identical(actual, expected)
    assert torch.equal(traced, s_dmask)


def test_kvcache_compiles_whole():
    call = cache_call([20, 3], "cpu", dim=16, pairs=4, page_size=4)
    before = copy_to("cpu", call)
    assert_decoded(run_kvcache(call, compiled(flash_attn.flash_attn_with_kvcache)), before, call)


Q, CU = torch.zeros(1, 4, 2, 8), torch.tensor([0, 4])
DENSE, PACKED = (Q, Q, Q), (Q[0], Q[0], Q[0], CU, CU, 4, 4)
PAGED = (Q[0], Q, Q, CU, CU, 4, 4)
TABLE = {"block_table": torch.zeros(1, 1, dtype=torch.int32)}
DROPPED = {"dropout_p": 0.5, "return_attn_probs": True}


@pytest.mark.parametrize(
    ("name", "arguments", "options", "kind", "message"),
    [
        ("func", (Q, Q.half(), Q), {}, ValueError, "^k has dtype"),
        ("func", (Q, Q, None), {}, TypeError, "^v is of type"),
        ("func", DENSE, {"softmax_scale": math.nan}, ValueError, "^softmax_scale"),
        ("func", DENSE, {"softcap": math.nan}, ValueError, "^softcap"),
        ("func", DENSE, {"dropout_p": -0.5}, ValueError, "^dropout_p"),
        ("func", DENSE, {"window_size": None}, TypeError, "^window_size"),
        ("func", DENSE, {"window_size": (1, 2, 3)}, ValueError, "^window_size"),
        ("func", DENSE, {"window_size": (1.5, 2)}, TypeError, "^window_size's left"),
        ("qkvpacked_func", (Q,), {}, ValueError, "^qkv has shape"),
        ("kvpacked_func", (Q, torch.stack(DENSE, 2)), {}, ValueError, "^kv has shape"),
        ("varlen_func", (*PACKED[:4], None, 4, 4), {}, TypeError, "^cu_seqlens_k"),
        ("varlen_func", (*PACKED[:5], 0, 4), DROPPED, ValueError, "^max_seqlen_q"),
        ("varlen_func", PAGED, TABLE | DROPPED, ValueError, "^block_table"),
        ("varlen_func", (*PAGED[:4], CU[:1], 4, 4), TABLE, ValueError, "^cu_seqlens_k"),
        ("with_kvcache", (*DENSE, Q, Q), {}, ValueError, "^cache_seqlens is missing"),
        ("with_kvcache", DENSE, {"rotary_sin": Q}, ValueError, "^rotary_cos and rotary_sin"),
        ("with_kvcache", (Q, None, Q), {}, TypeError, "^k_cache"),
        (
            "with_kvcache",
            (Q, Q.clone(), Q.clone(), Q, Q),
            {"cache_seqlens": 1, **TABLE},
            ValueError,
            "^cache_seqlens .* block_table",
        ),
    ],
)
def test_errors_are_runtime_errors_too(name, arguments, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        getattr(flash_attn, f"flash_attn_{name}")(*arguments, **options)
    assert isinstance(caught.value, RuntimeError)
