"""A GPU's kernels for e4m3 inputs and allow_fp8, against float64 on the same inputs."""

import math
import os
from functools import partial

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

import float8_capture
import ioattn
import reference
from accuracy import meaning_of
from cache_harness import bits, cache_call, copy_to, decode, stored_as
from cases import EVERYTHING, case
from harness import Inputs, Shape, attend, packing, padding, poisoned_memory, random_inputs
from serving_harness import ALL_AT_ONCE, FEW, MIXED, PREFIX, SHARING, options_for, packed_call
from test_float8 import E4M3, assert_same, widened

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked", "without_gradients")]

SHAPE = Shape(3, 450, 530, 4, 2, 128, 128)
LONG = Shape(2, 4300, 8400, 2, 1, 128, 128)  # allow_fp8 quantises these.
CENTRED, ONE_SIGN = 0.04, 0.01  # These bound the error for values of mean 0, and of one sign.
EXACT = 0.005  # A call in 16 bits has less error.


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def hopper():
    if ioattn._native._core.system_info().gpus[0].backend != "hopper":
        pytest.skip("only Hopper quantises")


def error_of(found, exact):
    return float((found.double() - exact).norm() / exact.double().norm())


def assert_near(found, exact, lse_error=0.01, most=CENTRED):
    """No row may be far off either, where a few wrong ones would pass in the mean."""
    __tracebackhide__ = True
    (out, lse), (exact_out, exact_lse) = found, exact
    assert error_of(out, exact_out) < most
    rows = (out.double() - exact_out).norm(dim=-1)
    assert (rows <= 4 * most * exact_out.norm(dim=-1)).all()
    assert_close(lse.double(), exact_lse.double(), atol=lse_error, rtol=1e-3)


def assert_quantised(found, exact):
    """Checks a result of allow_fp8, which must not have left the call exact."""
    __tracebackhide__ = True
    assert_near(found, exact, 0.1, 0.05)
    assert error_of(found[0], exact[0]) > EXACT


def exactly(tensors, **options):
    inputs = Inputs(*(x.double() for x in tensors), None)
    return reference.attention(*inputs[:3], meaning_of(inputs, **options))


def check_e4m3(inputs, **options):
    __tracebackhide__ = True
    tensors = [x.to(E4M3) for x in inputs[:3]]
    count = len(options["cu_seqlens_q"]) - 1 if "cu_seqlens_q" in options else len(tensors[0])
    shape = (count, tensors[1].shape[2])[int("cu_seqlens_q" in options) :]
    scales = {f"{x}_scale": torch.rand(shape, device="cuda") + 0.5 for x in "qkv"}
    with poisoned_memory():
        found = attend(*tensors, **scales, **options)
        alone = (
            None
            if "cu_seqlens_q" in options
            else ioattn.attention(*tensors, **scales, **{"anchor": "end"} | options)
        )
    assert alone is None or error_of(alone, found[0].double()) < 0.01  # It has no exact sum.
    assert_near(found, exactly(widened(tensors, scales, torch.float64), **options))


@pytest.mark.parametrize(
    ("dim", "v_dim"), [(128, 128), (256, 256), (64, 64), (192, 128), (37, 200), (320, 320)]
)
def test_head_dims(dim, v_dim, causal):
    check_e4m3(random_inputs(SHAPE._replace(dim=dim, v_dim=v_dim), "cuda"), causal=causal)


@pytest.mark.parametrize(
    "shape",
    [
        Shape(8, 2500, 2500, 8, 8, 128),
        Shape(300, 20, 30, 4, 2, 128),
        Shape(2, 1, 3000, 8, 2, 128),
        Shape(1, 70, 20_000, 8, 2, 128),
        Shape(2, 700, 90, 2, 2, 128),
    ],
    ids=str,
)
def test_shapes(shape, causal):
    check_e4m3(random_inputs(shape, "cuda"), causal=causal)


@pytest.mark.parametrize(
    ("features", "dim"),
    [
        *((x, 128) for x in ("padded", "packed", "window-sinks", "mask", "sparse", *EVERYTHING)),
        (EVERYTHING[0], 256),
    ],
)
def test_every_option(features, dim):
    inputs, options = case(features, SHAPE._replace(dim=dim, v_dim=dim), "cuda")
    check_e4m3(inputs, **options)


def test_functions_a_negative_scale_and_the_largest_scores():
    inputs = random_inputs(SHAPE, "cuda")
    check_e4m3(inputs, scale=-0.1, causal=True)
    check_e4m3(
        inputs,
        score_mod=lambda s, b, h, i, j: s.sin() + h,
        mask_mod=lambda b, h, i, j: (i // 50 + j // 70) % 3 > 0,
    )
    tensors = [x.to(E4M3) for x in inputs[:3]]
    expected = ioattn.attention(*(x.bfloat16() for x in tensors), return_max=True)[1]
    assert_close(ioattn.attention(*tensors, return_max=True)[1], expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("family", ["mma_sm75", "mma_sm80"])
def test_other_gpus_widen(family, monkeypatch):
    monkeypatch.setenv("IOATTN_FAMILY", family)
    inputs, options = case(EVERYTHING[1], SHAPE, "cuda")
    check_e4m3(inputs, **options)
    check_e4m3(random_inputs(SHAPE, "cuda"), causal=True)


def test_no_keys():
    q, k = (torch.zeros(1, n, 2, 64, device="cuda").to(E4M3) for n in (70, 0))
    out, lse = ioattn.attention(q, k, k, sinks=torch.ones(2, device="cuda"), return_lse=True)
    assert not out.any()
    assert (lse == 1).all()


@pytest.mark.parametrize("allow_fp8", [False, True])
def test_keys_that_no_query_sees_may_hold_nan(allow_fp8):
    q, k, v = (
        x if allow_fp8 else x.to(E4M3) for x in random_inputs(LONG, "cuda", torch.bfloat16)[:3]
    )
    shown = torch.arange(LONG.keys, device="cuda") % 50 != 7
    expected = exactly((q, k, v), mask=shown)
    for x in k, v:
        bits(x)[:, ~shown] = 127 if x.dtype is E4M3 else -1
    assert_near(attend(q, k, v, mask=shown, allow_fp8=allow_fp8), expected, 0.05)
    assert attend(q, k, v, allow_fp8=allow_fp8)[0].isnan().all()


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("keys", [300, 4096, 2**17, 2**20])
@pytest.mark.parametrize("scores", ["normal", "flat", "sink"])
def test_accuracy_at_every_length(keys, dim, scores):
    """The sink has half of the weight. So many queries keep the keys from being split."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, 1, dim, device="cuda") for n in (132 * 128, keys, keys))
    if scores == "sink":
        q[..., 0], k[..., 0] = 4, 0
        k[:, 0] = 0
        k[:, 0, :, 0] = (math.log(keys) + 0.5) * dim**0.5 / 4
    q, k = q.to(E4M3), k.to(E4M3)
    q_scale = 0.01 if scores == "flat" else 1.0
    weights = (q[0, :256, 0].double() @ k[0, :, 0].double().T * q_scale * dim**-0.5).softmax(-1)
    for values, most in (v.to(E4M3), CENTRED), ((v.abs() + 0.2).to(E4M3), ONE_SIGN):
        exact = weights @ values[0, :, 0].double()
        dense = ioattn.attention(q, k, values, q_scale=q_scale)
        cached = ioattn.attention_with_cache(
            q[:, :256], k, values, keys, q_scale=q_scale, batch_invariant=True
        )
        errors = [error_of(out[0, :256, 0], exact) for out in (dense, cached)]
        print(f"{keys} keys of {dim}, {scores}: {max(errors):.2%} of {most:.0%}")
        assert max(errors) < most


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("rise", [-9, -1, 1, 2.5, 12, 30])
def test_scores_that_rise_or_fall_from_tile_to_tile(rise, dim):
    """In odd rows they do the opposite. A row's bits must not depend on its neighbours."""
    q, k, v = random_inputs(Shape(2, 1100, 1300, 4, 2, dim, dim), "cuda")[:3]
    q, k = q.round(), k.round()  # The tensor cores then sum even these large products exactly.
    q[..., 0] = 8 * rise
    k[..., 0] = (torch.arange(1300, device="cuda") // 128 - 5)[:, None]
    before = attend(*(x.to(E4M3) for x in (q, k, v)), scale=1 / 8)[0]
    q[:, 1::2, :, 0] *= -1
    tensors = [x.to(E4M3) for x in (q, k, v)]
    found = attend(*tensors, scale=1 / 8)
    assert_near(found, exactly(tensors, scale=1 / 8), 0.05)
    assert torch.equal(found[0][:, ::2], before[:, ::2])


@pytest.mark.parametrize("scale", [1e-30, 30.0, 1e12])
def test_any_size_of_scores(scale):
    """Whole numbers have exact products, so the same keys win."""
    q, k, v = random_inputs(SHAPE, "cuda")[:3]
    tensors = [x.to(E4M3) for x in (q.round(), k.round(), v)]
    assert_near(
        attend(*tensors, scale=scale, causal=True), exactly(tensors, scale=scale, causal=True)
    )


def check_cache(call, **options):
    """The same call with 16-bit tokens, which other tests check, must leave the same caches."""
    __tracebackhide__ = True
    narrow = copy_to("cuda", call) | {"q": stored_as(E4M3, call["q"]), "q_scale": 0.5}
    call["q"] = narrow["q"].bfloat16() / 2
    for x in "kv":
        narrow[f"new_{x}"] = stored_as(E4M3, call[f"new_{x}"] * 32)
        narrow[f"{x}_scale"] = call[f"{x}_scale"] = 1 / 32
        call[f"new_{x}"] = narrow[f"new_{x}"].bfloat16() / 32
    out, lse = decode(call, **options)
    assert_near(decode(narrow, **options), (out.double(), lse))
    for name in "k_cache", "v_cache":
        assert torch.equal(bits(narrow[name]), bits(call[name]))


@pytest.mark.parametrize("page_size", [5, 16, 256, None])
@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (256, 256), (80, 48)])
def test_a_mixed_batch_through_any_pages(page_size, dim, v_dim):
    call = packed_call(MIXED, float8=True, page_size=page_size, dim=dim, v_dim=v_dim)
    check_cache(call, causal=True)


@pytest.mark.parametrize("features", [ALL_AT_ONCE, "functions", "mask-bias"])
def test_options_with_a_cache(features):
    check_cache(packed_call(MIXED, float8=True), **options_for(features, MIXED))


def test_tokens_drafts_and_a_shared_prefix():
    check_cache(cache_call([3000, 0, -1], "cuda", float8=True, page_size=16))
    check_cache(packed_call(FEW, float8=True), causal=True)
    check_cache(packed_call(SHARING, float8=True, prefix=PREFIX), causal=True)


@pytest.mark.parametrize(("dim", "v_dim"), [(128, 64), (576, 512)])
def test_a_latent_cache(dim, v_dim):
    q, k, _ = (x.to(E4M3) for x in random_inputs(Shape(3, 2, 900, 64, 1, dim, 8), "cuda")[:3])
    found = ioattn.attention_with_cache(q, k, k[..., :v_dim], 900, causal=True, return_lse=True)
    assert_near(found, exactly((q, k, k[..., :v_dim]), causal=True))


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("features", "dim", "v_dim", "dtype"),
    [
        ("", 128, 128, torch.bfloat16),
        ("padded-window-sinks", 128, 128, torch.bfloat16),
        ("packed", 120, 248, torch.float16),
        ("dropout-window-alibi-softcap-sinks", 128, 128, torch.bfloat16),
    ],
    ids=str,
)
def test_allow_fp8(features, dim, v_dim, dtype, causal):
    """The keys have a large mean, and the rows all sizes."""
    shape = LONG._replace(dim=dim, v_dim=v_dim)
    shape = Shape(2, 2100, 20_000, 4, 2, dim, v_dim) if features == "packed" else shape
    inputs, options = case(features, shape, "cuda", dtype)
    q, k, v = inputs[:3]
    k[..., ::16] += 8
    q[:, ::3] /= 50
    v[:, 512:] *= 100
    options |= {"causal": causal} | ({"window": (6200, 500)} if "window" in features else {})
    with poisoned_memory():
        found = attend(q, k, v, allow_fp8=True, **options)
    assert_quantised(found, exactly((q, k, v), **options))


@pytest.mark.parametrize(
    ("shape", "window"),
    [(SHAPE, None), (LONG, (500, 0)), *((LONG._replace(dim=n, v_dim=n), None) for n in (96, 192))],
    ids=["short", "window", "dim 96", "dim 192"],
)
def test_allow_fp8_leaves_a_call_exact_that_would_not_gain(shape, window):
    tensors = random_inputs(shape, "cuda", torch.bfloat16)[:3]
    model = partial(ioattn.attention, *tensors, window=window, anchor="end")
    assert_same(model(allow_fp8=True), model())


@pytest.mark.usefixtures("hopper")
def test_allow_fp8_with_score_mod_a_negative_scale_and_the_largest_scores():
    q, k, v = random_inputs(LONG, "cuda", torch.bfloat16)[:3]
    k[..., ::16] += 8
    for options in {"scale": -0.1}, {"score_mod": lambda s, b, h, i, j: s + (j % 3) * h / 2}:
        assert_quantised(attend(q, k, v, allow_fp8=True, **options), exactly((q, k, v), **options))
    largest = partial(ioattn.attention, q, k, v, scale=-0.1, return_max=True)
    assert_close(largest(allow_fp8=True)[1], largest()[1], atol=0.15, rtol=0)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("hider", ["padding", "mask", "mask_mod", "offsets"])
def test_allow_fp8_ignores_what_unseen_keys_hold(hider):
    """The tiles of keys take several waves."""
    q, k, v = random_inputs(Shape(1, 1100, 40_000, 88, 8, 128), "cuda", torch.bfloat16)[:3]
    shown = torch.arange(40_000, device="cuda") % 3 > 0
    if hider == "offsets":
        shown = torch.arange(40_000, device="cuda") < 37_000
    options = {
        "padding": {"mask": shown},
        "mask": {"mask": shown.repeat(1100, 1)},
        "mask_mod": {"mask_mod": lambda b, h, i, j: j % 3 > 0},
        "offsets": packing([1100], [37_000], "cuda"),
    }[hider]
    exact, before = (attend(q, k, v, allow_fp8=x, **options) for x in (False, True))
    if hider in ("padding", "offsets"):
        assert_quantised(before, exact)
    else:
        assert_same(before, exact)
    k[:, ~shown] = v[:, ~shown] = 1e4
    assert_same(attend(q, k, v, allow_fp8=True, **options), before)


def quantised(q, k, v, **options):
    """allow_fp8 would leave so small a call exact. Zeros and copies change no rounding."""
    (_, keys, _, dim), copies = k.shape, 44
    wider, longer = (0, LONG.dim - dim), (0, 0, 0, LONG.keys - keys)
    padded = pad(q, wider), pad(k, wider + longer), pad(v, wider + longer)
    options |= padding([keys] * copies, "cuda") | {"anchor": "length", "scale": dim**-0.5}
    out = ioattn.attention(*(x.repeat(copies, 1, 1, 1) for x in padded), allow_fp8=True, **options)
    return out[:1, ..., :dim]


@pytest.mark.usefixtures("hopper")
def test_allow_fp8_halves_the_error_of_casting_on_real_tensors():
    """A model's error is the mean of its layers'. `pytest -s` shows them."""
    path = os.environ.get("IOATTN_FLOAT8_CAPTURE")
    for model, layers in (torch.load(path) if path else float8_capture.capture()).items():
        errors, causal = [], model == "SmolLM2"
        for layer in layers:
            q, k, v = tensors = [x.cuda() for x in layer]
            by_head = [x.float().unflatten(2, (k.shape[2], -1)) for x in tensors]
            scales = [x.abs().amax((1, 3, 4), keepdim=True) / 448 for x in by_head]
            cast = [(x / s).flatten(2, 3).to(E4M3) for x, s in zip(by_head, scales, strict=True)]
            named = {f"{x}_scale": s.flatten() for x, s in zip("qkv", scales, strict=True)}
            exact = exactly(tensors, causal=causal)[0]
            ours = quantised(q, k, v, causal=causal)
            plain = ioattn.attention(*cast, causal=causal, **named)
            errors.append([error_of(out, exact) for out in (ours, plain)])
        (ours, plain), worst = torch.tensor(errors).mean(0), torch.tensor(errors).amax(0)
        print(
            f"{model}: {ours:.2%} against {plain:.2%}; at worst {worst[0]:.2%} and {worst[1]:.2%}"
        )
        assert EXACT < ours <= plain / 2
