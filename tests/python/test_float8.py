"""Attention on e4m3 q, k and v. Scales that are powers of two must give the 16-bit call's bits."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import ioattn
import reference
from cases import EVERYTHING, case
from harness import Shape, attend, random_inputs
from ioattn._ops import passes
from ioattn.compat import flash_attn_3 as fa3

E4M3 = torch.float8_e4m3fn
SHAPE = Shape(2, 70, 133, 4, 2, 24, 40)
assert_same = partial(assert_close, rtol=0, atol=0)


def stored(shape=SHAPE):
    return [x.to(E4M3) for x in random_inputs(shape, "cpu")[:3]]


def powers_of_two(*shape):
    generator = torch.Generator().manual_seed(0)
    return {f"{x}_scale": 2.0 ** torch.randint(-2, 2, shape, generator=generator) for x in "qkv"}


def widened(tensors, scales, dtype=torch.bfloat16):
    """Each scale has an entry for each KV head, and perhaps a row for each batch entry."""

    def widen(x, scale):
        scale = scale.repeat_interleave(x.shape[-2] // scale.shape[-1], -1)
        return (x.double() * (scale[:, None] if scale.dim() == 2 else scale)[..., None]).to(dtype)

    return [widen(x, scale) for x, scale in zip(tensors, scales.values(), strict=True)]


@pytest.mark.parametrize("features", ["plain", "softcap", "bias", *EVERYTHING])
@pytest.mark.parametrize("queries", [2, 70])
@torch.no_grad()
def test_every_option(features, queries, causal):
    inputs, options = case(features, SHAPE._replace(queries=queries), "cpu", torch.bfloat16)
    tensors = [x.to(E4M3) for x in inputs[:3]]
    scales = powers_of_two(2) if "packed" in features else powers_of_two(SHAPE.batch, 2)
    options["causal"] = causal
    assert_same(attend(*tensors, **scales, **options), attend(*widened(tensors, scales), **options))


def test_functions_and_the_largest_scores():
    tensors, scales = stored(), powers_of_two(2, 2)
    options = {
        "score_mod": lambda s, b, h, i, j: s.sin() + h,
        "mask_mod": lambda b, h, i, j: (i + j) % 3 > 0,
        "return_max": True,
    }
    expected = ioattn.attention(*widened(tensors, scales), **options)
    assert_same(ioattn.attention(*tensors, **scales, **options), expected)


@pytest.mark.parametrize("mean", [0, 1])
def test_any_scales_at_a_long_length(mean):
    q, k, v = stored(Shape(1, 4, 2**17, 1, 1, 16))
    v, scales = (v.float() + mean).to(E4M3), {"q_scale": 0.7, "k_scale": 1.9, "v_scale": 0.03}
    exact = [x.double() * scale for x, scale in zip((q, k, v), scales.values(), strict=True)]
    expected, _ = reference.attention(*exact, reference.Options())
    error = ioattn.attention(q, k, v, **scales) - expected
    assert error.norm() < 0.005 * expected.norm()


class Model(torch.nn.Module):
    def forward(self, q, k, v, scale):
        out = torch.empty(*q.shape[:3], v.shape[3], dtype=torch.float16)
        ioattn.attention(q, k, v, q_scale=0.5, k_scale=scale, causal=True, out=out)
        return out, *ioattn.attention_with_cache(q, k, v, 100, q_scale=scale, return_lse=True)


@pytest.mark.parametrize("way", ["eager", "compiled", "exported", "counted"])
def test_each_way_of_calling_and_a_float16_output(way):
    arguments, scale = stored(), torch.tensor([2.0, 0.25])
    model = Model()
    if way == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif way == "exported":
        model = torch.export.export(model, (*arguments, scale)).module()
    if way == "counted":
        with FlopCounterMode(display=False) as counter:
            dense, *cached = model(*arguments, scale)
        assert counter.get_total_flops() == 2 * 2 * 4 * 70 * (133 + 100) * (24 + 40)
    else:
        dense, *cached = model(*arguments, scale)
    one = torch.ones(1)
    halves = widened(arguments, {"q": one / 2, "k": scale, "v": one}, torch.float16)
    assert_same(dense, ioattn.attention(*halves, causal=True))
    wide = widened(arguments, {"q": scale, "k": one, "v": one})
    assert_close(cached, ioattn.attention_with_cache(*wide, 100, return_lse=True))


def test_vmap():
    q, k, v = stored()
    scales = torch.tensor([[0.5], [3.0]])
    found = torch.vmap(lambda scale: ioattn.attention(q, k, v, q_scale=scale))(scales)
    assert_same(found, torch.stack([ioattn.attention(q, k, v, q_scale=x) for x in (0.5, 3.0)]))


@pytest.mark.parametrize("queries", [1, 40])
def test_new_tokens_enter_a_paged_cache_as_they_are(queries):
    q, k, v = stored(SHAPE._replace(queries=queries, keys=128))
    scales, table = powers_of_two(2, 2), torch.arange(16).view(2, 8).flip(1)
    whole = [x.view(2, 8, 16, 2, -1).view(torch.uint8).flip(1) for x in (k, v)]
    pages = [x.clone() for x in whole]
    for each in pages:
        each[:, 0, -1] = 127  # The last token is NaN so far.
    new = {"new_k": k[:, -queries:], "new_v": v[:, -queries:], "page_table": table, "causal": True}
    caches = [x.flatten(0, 1).view(E4M3) for x in pages]
    out = ioattn.attention_with_cache(q, *caches, 128 - queries, **new, **scales)
    assert_same(pages, whole)
    expected = ioattn.attention(*widened((q, k, v), scales, torch.float64), causal=True)
    assert (out - expected).norm() < 0.005 * expected.norm()


def test_flash_attention_3_takes_descales(device):
    tensors = [x.to(device) for x in stored(Shape(2, 20, 20, 2, 2, 16))]
    scales = {name: x.to(device) for name, x in powers_of_two(2, 2).items()}
    descales = {name.replace("scale", "descale"): x for name, x in scales.items()}
    offsets, used = (torch.tensor(x, device=device).int() for x in ([0, 20, 40], [7, 13]))

    def calls(q, k, v, **more):
        packed = *(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, 20, 20
        return [
            *fa3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True, **more),
            fa3.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), **more),
            fa3.flash_attn_varlen_func(*packed, **more),
            fa3.flash_attn_varlen_func(*packed, seqused_k=used, **more),
            fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=used, **more),
            *fa3._flash_attn_forward(q, k, v, seqused_k=used, **more)[:2],
        ]

    found, expected = calls(*tensors, **descales), calls(*widened(tensors, scales))
    if device == "cpu":
        assert_same(found, expected)
    for narrow, wide in zip(found, expected, strict=True):
        assert (narrow - wide).norm() < 0.04 * wide.norm()
    with pytest.raises(RuntimeError, match=r"^k_descale is given, but q has dtype"):
        fa3.flash_attn_func(*widened(tensors, scales), k_descale=scales["k_scale"])
    with pytest.raises(NotImplementedError, match=r"^qv with FP8"):
        fa3.flash_attn_func(*tensors, qv=tensors[0])


Q, K, V = stored(Shape(2, 3, 3, 2, 2, 8))
ANGLES = torch.ones(8, 4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"k": K.bfloat16()}, "^k has dtype bfloat16.*float8"),
        ({"v": V.float()}, "^v has dtype float32.*float8"),
        ({"q": Q.bfloat16()}, "^k has dtype float8"),
        ({"q": Q.bfloat16(), "v_scale": 1.0}, "^v_scale is given, but q has dtype"),
        ({"q": Q.float().to(torch.float8_e5m2)}, "e5m2"),
        ({"q": Q.clone().requires_grad_()}, "^q requires a gradient"),
        ({"bias": torch.zeros(3, requires_grad=True)}, "^bias requires a gradient"),
        ({"k_scale": torch.ones(2, requires_grad=True)}, "^k_scale requires a gradient"),
        ({"q_scale": 0.0}, "^q_scale is 0.0"),
        ({"q_scale": torch.tensor([1.0, -1.0])}, "^q_scale has -1"),
        ({"v_scale": torch.ones(3)}, "^v_scale has shape"),
        ({"v_scale": torch.ones(2).double()}, "^v_scale has dtype"),
        ({"out": Q.float()}, "^out has dtype .*float32; .* float16 or bfloat16"),
        ({"out": Q.clone()}, "^out has dtype"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises(ValueError, match=message):
        ioattn.attention(**{"q": Q, "k": K, "v": V} | given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"k_cache": K.bfloat16(), "v_cache": V.bfloat16()}, "^k_cache has dtype bfloat16"),
        ({"new_k": K.bfloat16(), "new_v": V}, "^new_k has dtype bfloat16"),
        ({"new_k": K, "new_v": V, "rotary": (ANGLES, ANGLES)}, "^rotary is given"),
        ({"q": Q.bfloat16(), "q_scale": 2.0}, "^q_scale is given"),
    ],
)
def test_bad_arguments_with_a_cache(given, message):
    arguments = {"q": Q, "k_cache": K.clone(), "v_cache": V.clone(), "cache_lengths": 0}
    with pytest.raises(ValueError, match=message):
        ioattn.attention_with_cache(**arguments | given)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_raises():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ioattn.attention(Q, K, V, bias=forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_sdpa_has_no_scales_and_so_refuses():
    with pytest.raises(ValueError, match="float8"):
        ioattn.scaled_dot_product_attention(Q, K, V)


@pytest.mark.parametrize("compiled", [False, True])
def test_allow_fp8_reaches_the_library_and_leaves_the_cpu_exact(compiled, monkeypatch):
    q, k, v = (x.half() for x in stored())
    model = partial(ioattn.attention, allow_fp8=True, return_lse=True)
    model = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    expected = ioattn.attention(q, k, v, return_lse=True)
    monkeypatch.setattr(passes, "run_forward", spy := Mock(wraps=passes.run_forward))
    assert_same(model(q, k, v), expected)
    assert spy.call_args.args[3]["allow_fp8"]


def test_allow_fp8_has_no_gradient_and_is_a_flag():
    q = Q.bfloat16()
    with pytest.raises(ValueError, match=r"^k requires a gradient.*without allow_fp8"):
        ioattn.attention(q, q.clone().requires_grad_(), q, allow_fp8=True)
    with pytest.raises(TypeError, match=r"^allow_fp8"):
        ioattn.attention(q, q, q, allow_fp8=None)
    with pytest.raises(TypeError, match=r"^allow_fp8"):
        ioattn.attention_with_cache(q, q, q, 3, allow_fp8=1)
