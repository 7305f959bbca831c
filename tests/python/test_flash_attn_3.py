"""FlashAttention-3's functions and its private entry points."""

import inspect
import math
import sys
from itertools import accumulate
from unittest import mock

import pytest
import torch

import reference
from accuracy import assert_accurate, assert_identical
from cache_harness import Decoded, assert_decoded, cache_call, copy_to
from flash_attn_harness import assert_rounded
from harness import Inputs, Results, Shape, packing, poisoned_memory, random_inputs, sharpest
from ioattn.bench import peers
from ioattn.compat import flash_attn_3 as fa3

DESCALES = "q_descale=None, k_descale=None, v_descale=None"
LOCAL = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
TAIL = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {LOCAL}, num_splits=1, pack_gqa=None,"
    " deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TAIL}",
    "flash_attn_qkvpacked_func": (
        f"qkv, softmax_scale=None, causal=False, {DESCALES}, {LOCAL}, deterministic=False,"
        " num_heads_q=None, sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_varlen_func": (
        "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None,"
        f" seqused_k=None, {TAIL}"
    ),
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None,"
        " cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None,"
        " cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None,"
        f" {DESCALES}, softmax_scale=None, causal=False, {LOCAL}, rotary_interleaved=True,"
        " scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0,"
        " return_softmax_lse=False"
    ),
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
}


def same_chunk(b, h, i, j):
    """For chunks of 16. A query before the first key is in no key's chunk."""
    return (i - i % 16 <= j) & (j < i - i % 16 + 16)


#: FlashAttention-3's options, and the reference's.
OPTIONS = {
    "causal": ({"causal": True}, {"causal": True}),
    "window": (
        {"softmax_scale": 0.2, "window_size": (9, 3), "softcap": 2.0, "deterministic": True},
        {"scale": 0.2, "window": (9, 3), "softcap": 2.0},
    ),
    "chunks": ({"attention_chunk": 16, "num_splits": 3, "sm_margin": 8}, {"mask_mod": same_chunk}),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    spec = inspect.getfullargspec(getattr(fa3, name))
    defaults = dict(zip(reversed(spec.args), reversed(spec.defaults), strict=False))
    listed = (f"{x}={defaults[x]}" if x in defaults else x for x in spec.args)
    assert ", ".join(listed) == SIGNATURES[name]


def both_passes(function, inputs, *arguments, **options):
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    out, lse = function(*leaves, *arguments, return_attn_probs=True, **options)
    assert not lse.requires_grad
    return Results(out.detach(), lse, *torch.autograd.grad(out, leaves, inputs.dout))


@pytest.mark.parametrize("case", OPTIONS)
def test_dense(device, case):
    """There are more queries than keys, so the first rows are empty."""
    inputs = random_inputs(Shape(2, 70, 45, 4, 2, 64, 32), device, sharpest(device))
    theirs, ours = OPTIONS[case]
    with poisoned_memory():
        results = both_passes(fa3.flash_attn_func, inputs, **theirs)
    assert_accurate(results, inputs, **ours)
    assert results.lse[..., 0].isneginf().all()
    assert torch.equal(fa3.flash_attn_func(*inputs[:3], **theirs), results.out)


@pytest.mark.parametrize("kv_heads", [4, 1], ids=["stacked", "heads"])
def test_qkvpacked(device, kv_heads):
    def function(*qkv, **options):
        if kv_heads == 4:
            return fa3.flash_attn_qkvpacked_func(torch.stack(qkv, 2), **options)
        return fa3.flash_attn_qkvpacked_func(torch.cat(qkv, 2), num_heads_q=4, **options)

    inputs = random_inputs(Shape(2, 40, 40, 4, kv_heads), device, sharpest(device))
    results = both_passes(function, inputs, causal=True, attention_chunk=16)
    assert_accurate(results, inputs, causal=True, mask_mod=same_chunk)


QUERIES, KEYS = [40, 0, 9, 21], [50, 4, 0, 20]


def packed_problem(device, queries=QUERIES, keys=KEYS):
    shape = Shape(1, sum(queries), sum(keys), 2, 1)
    return random_inputs(shape, device, sharpest(device)), packing(queries, keys, device)


def unbatched(inputs):
    return Inputs(*(x[0] for x in inputs[:4]))


@pytest.mark.parametrize("case", OPTIONS)
def test_varlen(device, case):
    inputs, offsets = packed_problem(device)
    theirs, ours = OPTIONS[case]
    function = fa3.flash_attn_varlen_func
    results = both_passes(function, unbatched(inputs), *offsets.values(), 40, 50, **theirs)
    assert_accurate(Results(*(x[None] for x in results)), inputs, **ours, **offsets)


def places(lengths, used):
    starts = accumulate(lengths, initial=0)
    return [start + n for start, count in zip(starts, used, strict=False) for n in range(count)]


def spread(tensor, where, count, fill, axis=0):
    shape = [*tensor.shape[:axis], count, *tensor.shape[axis + 1 :]]
    return tensor.new_full(shape, fill).index_copy_(axis, tensor.new_tensor(where).long(), tensor)


@pytest.mark.parametrize("sides", ["q", "k", "qk"])
@pytest.mark.parametrize("layout", ["packed", "padded", "entry points"])
def test_seqused(device, layout, sides):
    """The tokens that are not in use hold NaN, and get zeros."""
    room_q, room_k = [40] * 4, [50] * 4
    queries, keys = QUERIES if "q" in sides else room_q, KEYS if "k" in sides else room_k
    inputs, offsets = packed_problem(device, queries, keys)
    at_q, at_k = places(room_q, queries), places(room_k, keys)
    layouts = (at_q, 160), (at_k, 200), (at_k, 200), (at_q, 160)
    wide = Inputs(*(spread(x[0], *at, math.nan) for x, at in zip(inputs, layouts, strict=False)))
    used = [
        torch.tensor(counts, dtype=torch.int32, device=device) if side in sides else None
        for side, counts in [("q", queries), ("k", keys)]
    ]
    cuts, function = packing(room_q, room_k, device), fa3.flash_attn_varlen_func
    if layout == "packed":
        results = both_passes(function, wide, *cuts.values(), 40, 50, *used, causal=True)
    elif layout == "padded":
        batch = Inputs(*(x.unflatten(0, (4, -1)) for x in wide[:4]))
        results = both_passes(function, batch, None, None, None, None, *used, causal=True)
        results = results._replace(lse=results.lse.mT)
        results = Results(*(x.flatten(0, 1) for x in results))
        results = results._replace(lse=results.lse.mT)
    else:
        counts = dict(zip(["seqused_q", "seqused_k"], used, strict=True))
        out, lse, *_ = fa3._flash_attn_forward(*wide[:3], **cuts, **counts, causal=True)
        gradients = [torch.full_like(x, math.nan) for x in wide[:3]]
        saved = wide.dout, *wide[:3], out, lse
        fa3._flash_attn_backward(*saved, *cuts.values(), *used, 40, 50, *gradients, None, True)
        results = Results(out, lse, *gradients)

    out, lse, dq, dk, dv = results
    in_use = Results(out[at_q], lse[:, at_q], dq[at_q], dk[at_k], dv[at_k])
    assert_accurate(Results(*(x[None] for x in in_use)), inputs, causal=True, **offsets)
    assert torch.equal(lse, spread(in_use.lse, at_q, 160, -math.inf, axis=1))
    for whole, (at, count) in zip((dq, dk, dv, out), layouts, strict=True):
        assert torch.equal(whole, spread(whole[at], at, count, 0))


def test_packed_queries_on_a_padded_batch_of_keys(device):
    inputs, offsets = packed_problem(device, keys=[20] * 4)
    k, v = (x.view(4, 20, *x.shape[2:]) for x in inputs[1:3])
    arguments = inputs.q[0], k, v, offsets["cu_seqlens_q"], None, 40, None
    out, lse = fa3.flash_attn_varlen_func(*arguments, causal=True, return_attn_probs=True)
    assert_accurate(Results(out[None], lse[None], None, None, None), inputs, causal=True, **offsets)


def test_entry_points_over_two_parts_of_the_keys(device):
    """As in ring attention, each part's backward pass gets the merged output and LSE."""
    inputs = random_inputs(Shape(2, 30, 50, 4, 2), device, torch.float16)
    q, k, v, dout, _ = inputs
    room = torch.empty_like(q)
    out, lse, *scratch = fa3._flash_attn_forward(q, k, v, out_=room, softcap=3.0)
    assert out is room
    assert [x.numel() for x in scratch] == [0, 0]
    dq, dk, dv = (torch.full_like(x, math.nan) for x in (q, k, v))
    for part in slice(20), slice(20, None):
        into = {"dq": dq, "dk": dk[:, part], "dv": dv[:, part]}
        fa3._flash_attn_backward(dout, q, k[:, part], v[:, part], out, lse, **into, softcap=3.0)
    assert_accurate(Results(out, lse, None, dk, dv), inputs, softcap=3.0)


def run_kvcache(call, function=fa3.flash_attn_with_kvcache, **options):
    cos, sin, interleaved = call.get("rotary", (None, None, True))
    offsets = call.get("cu_seqlens_q")
    out, lse, _, _ = function(
        *map(call.get, ["q", "k_cache", "v_cache", "new_k", "new_v"]),
        None,
        cos,
        sin,
        *map(call.get, ["cache_lengths", "cache_rows", "cache_starts", "page_table"]),
        offsets,
        offsets if "new_k" in call else None,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **options,
    )
    return Decoded(out, lse)


CACHES = {
    "rows": {"queries": 3, "shuffled": True, "starts": [3, 0, 9], "pairs": 16},
    "packed": {"queries": [1, 20, 0], "page_size": 7, "pairs": 8, "interleaved": True},
    "read": {"queries": [2, 5, 1], "page_size": 1, "new": 0},
}


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("cache", CACHES)
def test_kvcache(device, cache, case):
    call = cache_call([40, 0, 9], device, sharpest(device), dim=64, **CACHES[cache])
    before, (theirs, ours) = copy_to("cpu", call), OPTIONS[case]
    theirs = {name: value for name, value in theirs.items() if name != "deterministic"}
    schedule = fa3.get_scheduler_metadata(3, 20, 64, 8, 2, 64, call["cache_lengths"])
    assert_decoded(run_kvcache(call, scheduler_metadata=schedule, **theirs), before, call, **ours)


def test_descales_of_an_8_bit_cache(device):
    call = cache_call([40, 0, 9], device, page_size=16, float8=True, own_scales=True)
    before, descales = copy_to("cpu", call), {f"{x}_descale": call[f"{x}_scale"] for x in "kv"}
    assert_decoded(run_kvcache(call, **descales), before, call)
    with pytest.raises(RuntimeError, match=r"^v_descale is missing"):
        run_kvcache(call, k_descale=call["k_scale"])
    call = cache_call([40, 9], device, new=0, float8=True, own_scales=True)
    out, lse, _, _ = fa3._flash_attn_forward(
        *map(call.get, ["q", "k_cache", "v_cache"]),
        seqused_k=call["cache_lengths"],
        **{f"{x}_descale": call[f"{x}_scale"] for x in "kv"},
    )
    assert_decoded(Decoded(out, lse), copy_to("cpu", call), call)


@pytest.mark.parametrize(
    "cache", [{}, {"kv_batch_idx": torch.tensor([1, 0])}], ids=["dense", "rows"]
)
def test_out_is_written_directly_unless_it_is_an_input(cache):
    q, k, v, *_ = random_inputs(Shape(queries=5, keys=9), "cpu")
    expected, out = fa3._flash_attn_forward(q, k, v, **cache)[0], torch.empty_like(q)
    with mock.patch.object(torch.Tensor, "copy_", side_effect=AssertionError):
        assert fa3._flash_attn_forward(q, k, v, out_=out, **cache)[0] is out
    assert fa3._flash_attn_forward(q, k, v, out_=q, **cache)[0] is q
    assert_identical([out, q], [expected, expected])


def test_forward_entry_point_with_a_cache():
    call = cache_call([40, 0, 9], "cpu", dim=32, page_size=4, **CACHES["rows"])
    before = copy_to("cpu", call)
    out, lse, _, _ = fa3._flash_attn_forward(
        *map(call.get, ["q", "k_cache", "v_cache", "new_k", "new_v"]),
        seqused_k=call["cache_lengths"],
        page_table=call["page_table"],
        kv_batch_idx=call["cache_rows"],
        leftpad_k=call["cache_starts"],
        rotary_cos=call["rotary"].cos,
        rotary_sin=call["rotary"].sin,
        rotary_interleaved=False,
        window_size_left=9,
    )
    assert_decoded(Decoded(out, lse), before, call, window=(9, None))


@pytest.mark.parametrize("out_dtype", [None, torch.bfloat16])
def test_combine(device, out_dtype):
    generator = torch.Generator().manual_seed(0)
    outs = torch.randn(3, 2, 5, 4, 24, generator=generator).to(device)
    lses = torch.randn(3, 2, 4, 5, generator=generator).to(device)
    lses[1, 0] = -math.inf
    room = None if out_dtype is None else torch.empty_like(outs[0], dtype=out_dtype)
    out, lse = fa3.flash_attn_combine(outs, lses.mT, room, out_dtype)
    expected_out, expected_lse = reference.merge(outs.double(), lses.double())
    assert out.dtype == torch.float32 if room is None else out is room
    assert_rounded([out], [expected_out], out.dtype)
    assert_rounded([lse], [expected_lse.mT], torch.float32)


def test_compiles_whole():
    inputs, offsets = packed_problem("cpu")
    arguments = unbatched(inputs), *offsets.values(), 40, 50, None, torch.tensor([30, 4, 0, 7])
    compiled = torch.compile(fa3.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    assert_identical(
        both_passes(compiled, *arguments, attention_chunk=16),
        both_passes(fa3.flash_attn_varlen_func, *arguments, attention_chunk=16),
    )


Q, CU, ONE = torch.zeros(1, 4, 2, 8), torch.tensor([0, 4]), torch.ones(1, 2)
DENSE, PACKED = (Q, Q, Q), (Q[0], Q[0], Q[0], CU, CU, 4, 4)
CALLS = {
    "flash_attn_func": DENSE,
    "flash_attn_qkvpacked_func": (torch.stack(DENSE, 2),),
    "flash_attn_varlen_func": PACKED,
    "flash_attn_with_kvcache": DENSE,
    "_flash_attn_forward": DENSE,
}
UNSERVED = "rotary_seqlens", "seqlens_rotary"


@pytest.mark.parametrize("name", CALLS)
def test_what_is_not_served_names_itself(name):
    function, (first, *others) = getattr(fa3, name), CALLS[name]
    for argument in inspect.signature(function).parameters.keys() & UNSERVED:
        with pytest.raises(NotImplementedError, match=f"^{argument} is not supported"):
            function(first, *others, **{argument: ONE})
    with pytest.raises(RuntimeError, match=r"^q_descale is given, but q has dtype"):
        function(first, *others, q_descale=ONE)


APPEND = {"cache_seqlens": 0, "cu_seqlens_q": CU}
LSES = torch.zeros(1, 1, 4, 2)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("func", (Q, Q.half(), Q), {}, "^k has dtype"),
        ("func", DENSE, {"attention_chunk": -1}, "^attention_chunk is -1"),
        ("func", DENSE, {"attention_chunk": 1.5}, "^attention_chunk"),
        ("qkvpacked_func", (Q,), {}, "^num_heads_q is missing"),
        ("qkvpacked_func", (Q,), {"num_heads_q": 1}, "^qkv has shape"),
        ("varlen_func", PACKED, {"seqused_k": CU[1:] + 1}, "^seqused_k is 5 for sequence 0"),
        ("varlen_func", PACKED, {"seqused_q": CU}, "^seqused_q has 2"),
        ("varlen_func", (*PACKED[:4], None, 4, 4), {}, "^k has shape"),
        ("with_kvcache", (*DENSE, Q, Q), {}, "^cache_seqlens is missing"),
        ("with_kvcache", DENSE, {"page_table": CU}, "^page_table has shape"),
        ("with_kvcache", DENSE, {"cu_seqlens_k_new": CU}, "^cu_seqlens_k_new is given"),
        ("with_kvcache", (Q[0], Q, Q, Q, Q), APPEND, "cu_seqlens_k_new other than cu_seqlens_q"),
        ("combine", (Q[None], LSES.mT), {}, "^lse_partial has shape"),
        ("combine", (Q[None], LSES, Q.half()), {}, "^out has the shape, dtype"),
        ("combine", (Q[None], LSES, None, torch.int32), {}, "^out_dtype"),
    ],
)
def test_errors_name_the_argument(name, arguments, options, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(fa3, f"flash_attn_{name}")(*arguments, **options)


def test_entry_points_refuse_what_they_cannot_combine():
    with pytest.raises(NotImplementedError, match=r"^cu_seqlens_k is not supported"):
        fa3._flash_attn_forward(*PACKED[:3], cu_seqlens_q=CU, cu_seqlens_k=CU, leftpad_k=CU[:1])
    with pytest.raises(NotImplementedError, match="sequed_k"):
        fa3._flash_attn_backward(Q, *DENSE, Q, LSES[0].mT, sequed_k=CU[1:])


def test_benchmarks_do_not_take_the_shim_for_flash_attention_3(monkeypatch):
    monkeypatch.setitem(sys.modules, peers.FA3_MODULE, fa3)
    with pytest.raises(ImportError, match="ioattn's shim"):
        peers.fa3(*DENSE)
