"""Latent caches, whose values are the keys' first channels, and FlashAttention-3's qv."""

import runpy
from functools import partial

import pytest
import torch

import ioattn
from accuracy import assert_identical, check
from cache_harness import (
    bits,
    cache_call,
    check_cache,
    check_latent,
    decode,
    draft_trees,
    rotary_tables,
    separate_and_latent,
)
from gpt2_capture import EXAMPLES
from harness import Shape, random_inputs
from ioattn.compat import flash_attn_3 as fa3

LAYOUTS = {
    "contiguous": {},
    "paged": {"page_size": 16, "shuffled": True},
    "prompt": {"queries": 70, "page_size": 64, "starts": [3, 0, 0, 0]},
    "packed": {"queries": [1, 20, 0, 2], "page_size": 16},
    "float8": {"float8": True, "page_size": 16},
    "no append": {"new": 0},
}


def one_call(device, dtype, dim, v_dim, **layout):
    shape = {"heads": 6, "kv_heads": 1, "dim": dim, "v_dim": v_dim}
    return cache_call([150, 0, -1, 64], device, dtype, **shape, **layout)


def both_calls(*arguments, **layout):
    return separate_and_latent(one_call(*arguments, **layout))


def assert_like_separate(call, latent, **options):
    expected = check_cache(call, **options)
    assert_identical(decode(latent, **options), expected)
    assert torch.equal(bits(latent["k_cache"]), bits(call["k_cache"]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_of_the_keys_serves_as_a_copy_does(device, layout):
    calls = both_calls(device, torch.bfloat16, 192, 128, **LAYOUTS[layout])
    assert_like_separate(*calls, causal=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float32], ids=str)
def test_deepseeks_dims(device, layout, precision):
    check_latent(one_call(device, precision, 576, 512, **LAYOUTS[layout]), causal=True)


def test_drafts(device):
    calls = both_calls(device, torch.bfloat16, 192, 128, queries=5)
    assert_like_separate(*calls, draft_mask=draft_trees(4, 5, device))


@pytest.mark.parametrize("queries", [3, 70])
def test_keys_of_576_in_both_passes(device, queries):
    precision = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = random_inputs(Shape(1, queries, 300, 2, 1, 576, 512), device, precision)
    out = check(inputs).out
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    sdpa = partial(ioattn.scaled_dot_product_attention, enable_gqa=True)
    assert torch.equal(sdpa(q, k, v).transpose(1, 2), out)
    expected = sdpa(q, k, k[..., :512].clone())
    torch.testing.assert_close(sdpa(q, k, k[..., :512]), expected, atol=4e-3, rtol=1e-2)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("view_inside", [False, True])
def test_compiled_append(backend, view_inside):
    call, latent = both_calls("cpu", torch.float32, 24, 16)
    expected = decode(call).out

    def step(k_cache, v_cache=None, **others):
        values = k_cache[..., :16] if view_inside else v_cache
        return ioattn.attention_with_cache(k_cache=k_cache, v_cache=values, **others)

    assert torch.equal(torch.compile(step, backend=backend, fullgraph=True)(**latent), expected)
    assert torch.equal(bits(latent["k_cache"]), bits(call["k_cache"]))


@pytest.mark.parametrize("name", ["new_v", "v_scale", "rotary"])
def test_an_append_takes_nothing_for_the_values_alone(name):
    call, latent = both_calls("cpu", torch.float32, 24, 16, float8=True)
    given = (call | {"rotary": rotary_tables(200, 4)})[name]
    with pytest.raises(ValueError, match=f"^{name} is given, but v_cache is a view of k_cache"):
        decode(latent | {name: given})
    assert torch.equal(bits(latent["k_cache"]), bits(call["k_cache"]))


def test_other_channels_are_no_latent_cache():
    _, latent = both_calls("cpu", torch.float32, 24, 16)
    for values in latent["k_cache"][..., 8:], latent["k_cache"][..., ::2]:
        with pytest.raises(ValueError, match=r"^new_v is missing"):
            decode(latent | {"v_cache": values})


def operands_with_qv(keys=30):
    generator = torch.Generator().manual_seed(0)
    q, qv = torch.randn(2, 3, 4, 40, dtype=torch.float64, generator=generator).split([8, 32], -1)
    latent = torch.randn(2, keys, 1, 40, dtype=torch.float64, generator=generator)
    return q, latent[..., 32:], latent[..., :32], qv


def with_qv(q, k, v, qv):
    scores = torch.einsum("bihd,bjd->bhij", q, k[:, :, 0])
    scores = scores + torch.einsum("bihd,bjd->bhij", qv, v[:, :, 0])
    return torch.einsum("bhij,bjd->bihd", (scores / 40**0.5).softmax(-1), v[:, :, 0])


def test_qv_without_a_cache():
    leaves = q, k, v, qv = [x.clone().requires_grad_() for x in operands_with_qv()]
    found, expected = fa3.flash_attn_func(q, k, v, qv=qv), with_qv(*leaves)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(out.square().sum(), leaves) for out in (found, expected))
    torch.testing.assert_close(*gradients)

    q, k, v, qv = (x.flatten(0, 1) for x in leaves)
    offsets = torch.tensor([0, 3, 6]), torch.tensor([0, 30, 60])
    packed = fa3.flash_attn_varlen_func(q, k, v, *offsets, 3, 30, qv=qv)
    torch.testing.assert_close(packed, expected.flatten(0, 1))


def test_qv_appends_to_a_latent_cache():
    q, k, v, qv = operands_with_qv()
    expected, new, whole = with_qv(q, k, v, qv), (k[:, 27:].clone(), v[:, 27:].clone()), k.clone()
    k[:, 27:], v[:, 27:] = torch.nan, torch.nan
    found = fa3.flash_attn_with_kvcache(q, k, v, *new, qv=qv, cache_seqlens=27)
    torch.testing.assert_close(found, expected)
    assert torch.equal(k, whole)
    pages = {"page_table": torch.tensor([[0], [1]]), "seqused_k": torch.tensor([30, 30])}
    torch.testing.assert_close(fa3._flash_attn_forward(q, k, v, qv=qv, **pages)[0], expected)


def test_qv_takes_halves_that_got_their_head_axis_apart():
    q, k, v, qv = operands_with_qv()
    found = fa3.flash_attn_with_kvcache(q, k[:, :, 0].unsqueeze(2), v[:, :, 0].unsqueeze(2), qv=qv)
    torch.testing.assert_close(found, with_qv(q, k, v, qv))


def test_flash_attn_3_never_gives_the_values_the_keys_descale():
    q, cache = torch.ones(1, 1, 2, 16), torch.ones(1, 5, 1, 16).to(torch.float8_e4m3fn)
    found = fa3.flash_attn_with_kvcache(q, cache, cache[..., :8], k_descale=torch.full((1, 1), 0.5))
    assert torch.equal(found, torch.ones(1, 1, 2, 8))


def test_an_empty_batch_appends_nothing():
    q, cache = torch.empty(0, 1, 2, 16), torch.empty(0, 5, 1, 16)
    out = ioattn.attention_with_cache(q, cache, cache[..., :8], 0, new_k=q[:, :, :1])
    assert out.shape == (0, 1, 2, 8)


def test_bad_qv():
    q, k, v, qv = operands_with_qv()
    for wrong in qv[:, :2], qv.float(), qv[..., :8]:
        with pytest.raises(RuntimeError, match=r"^qv has "):
            fa3.flash_attn_func(q, k, v, qv=wrong)
    with pytest.raises(NotImplementedError, match=r"^qv with separate caches"):
        fa3.flash_attn_with_kvcache(q, k.clone(), v, qv=qv)
    with pytest.raises(RuntimeError, match="k and v must be given together"):
        fa3.flash_attn_with_kvcache(q, k, v, k[:, :3], qv=qv, cache_seqlens=0)


def test_deepseek_example(device, capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    runpy.run_path(str(EXAMPLES / "deepseek.py"), run_name="__main__")
    assert "The tokens are the same." in capsys.readouterr().out
