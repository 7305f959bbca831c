"""ioattn.patch() on F.scaled_dot_product_attention: what it serves, counts and restores."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import ioattn
from accuracy import assert_accurate
from harness import Results, Shape, coin_flips, random_inputs
from patch_harness import patched

SHAPE = Shape(batch=2, queries=20, keys=30, heads=4, kv_heads=2, dim=16)
#: A patch searches modules' own names, and so leaves this one alone.
PYTORCHS = partial(F.scaled_dot_product_attention)


def tensors(device="cpu", dim=8, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(2, 2, length, dim, device=device, dtype=dtype) for length in (5, 7, 7)]


def sdpa(*arguments, **keywords):
    return F.scaled_dot_product_attention(*arguments, **keywords)


def differentiated(function, inputs, **keywords):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
    out = function(*(x.transpose(1, 2) for x in leaves), enable_gqa=True, **keywords)
    out = out.transpose(1, 2)
    return Results(out.detach(), None, *torch.autograd.grad(out, leaves, inputs.dout))


def test_masks_in_each_dtype(device, dtype):
    inputs, mask = random_inputs(SHAPE, device, dtype), coin_flips((20, 30), device)
    bias = torch.randn(4, 1, 30, device=device, dtype=dtype)
    cases = [
        ({"is_causal": True, "scale": 0.3}, {"causal": True, "anchor": "start", "scale": 0.3}),
        ({"attn_mask": mask}, {"mask": mask}),
        ({"attn_mask": bias}, {"bias": bias}),
        ({"attn_mask": causal_lower_right(20, 30)}, {"causal": True}),
    ]
    with patched() as patch:
        results = [differentiated(sdpa, inputs, **keywords) for keywords, _ in cases]
    assert (patch.served, patch.unserved) == (4, 0)
    for found, (_, meaning) in zip(results, cases, strict=True):
        assert_accurate(found, inputs, **meaning)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads-first", "tokens-first"])
def test_the_output_takes_the_views_that_pytorchs_takes(device, order):
    x = torch.randn(2, 4, 6, 16, device=device, dtype=torch.float16).permute(order)
    with patched():
        assert sdpa(x, x, x).stride() == PYTORCHS(x, x, x).stride()
        assert sdpa(x[0], x[0], x[0]).is_contiguous()


def test_jagged_tensors_and_vmap_are_served(device):
    q, k, v = tensors(device)
    jagged = torch.nested.nested_tensor([q[0, 0], k[0, 0]], layout=torch.jagged)

    def both(function):
        return function(jagged, jagged, jagged).values(), torch.vmap(function)(q, k, v)

    with patched() as patch:
        results = both(sdpa)
    assert (patch.served, patch.unserved) == (2, 0)
    assert all(map(torch.equal, results, both(ioattn.scaled_dot_product_attention)))


class Subclass(torch.Tensor):
    pass


def second_derivative(function, q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        out = function(q.requires_grad_(), k, v)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    return torch.autograd.grad(dq.square().sum(), q)[0]


@pytest.mark.parametrize(
    ("reason", "dim", "call"),
    [
        ("the head dim is above 512", 520, lambda f, *qkv: f(*qkv)),
        ("the head dim is above 512", 520, lambda f, *qkv: f(*qkv, causal_lower_right(5, 7))),
        ("the head dim is above 512", 520, lambda f, *qkv: f(*qkv, causal_upper_left(5, 7))),
        ("an argument is of type Subclass", 8, lambda f, q, k, v: f(q, k, v.as_subclass(Subclass))),
        ("sdpa_kernel allows only the math back end", 8, second_derivative),
    ],
)
def test_what_stays_with_pytorch(device, reason, dim, call):
    expected = call(sdpa, *tensors(device, dim))
    with patched() as patch:
        assert torch.equal(call(sdpa, *tensors(device, dim)), expected)
    assert (patch.served, patch.unserved, patch.reasons) == (0, 1, {reason: 1})


def test_another_device_stays_with_pytorch():
    with patched() as patch:
        assert sdpa(*tensors("meta")).is_meta
    assert repr(patch) == "Patch(served=0, unserved=1, reasons={'the device is meta': 1})"


@pytest.mark.gpu
def test_float64_on_a_gpu_stays_with_pytorch():
    inputs = tensors("cuda", dtype=torch.float64)
    with patched() as patch:
        assert torch.equal(sdpa(*inputs), PYTORCHS(*inputs))
    assert patch.reasons == {"the dtype is torch.float64 on cuda": 1}


def test_a_bad_argument_raises_and_the_patch_is_undone():
    q, k, v = tensors()
    with pytest.raises(RuntimeError, match="dim"), ioattn.patch():
        sdpa(q, k[..., :4], v)
    assert F.scaled_dot_product_attention is PYTORCHS.func


def test_modules_that_import_the_function_by_name(monkeypatch):
    def imported(name):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        exec("from torch.nn.functional import scaled_dot_product_attention as attend", vars(module))
        return module

    early = imported("early")
    with patched() as patch:
        late = imported("late")
        early.attend(*tensors())
        late.attend(*tensors())
    assert patch.served == 2
    assert early.attend is late.attend is PYTORCHS.func


def test_references_from_the_other_side_of_a_patch_stay_right():
    inputs, bias = tensors(), causal_lower_right(5, 7)
    expected = PYTORCHS(*inputs, bias)
    with patched() as patch:
        kept = F.scaled_dot_product_attention
        torch.testing.assert_close(PYTORCHS(*inputs, bias), expected)
    assert torch.equal(kept(*inputs, bias), expected)
    assert (patch.served, patch.unserved) == (1, 0)


def test_patches_nest_and_end_in_any_order():
    inputs = tensors()
    first = ioattn.patch()
    with first:
        sdpa(*inputs)
        with ioattn.patch() as second:
            sdpa(*inputs)
            first.undo()
            first.undo()
            sdpa(*inputs)
            sdpa(*inputs)
        assert F.scaled_dot_product_attention is PYTORCHS.func
        sdpa(*inputs)
    assert (first.served, second.served) == (2, 3)


def test_threads_share_a_patch_and_may_make_their_own():
    inputs = tensors()

    def work(_):
        with ioattn.patch() as own:
            for _ in range(100):
                sdpa(*inputs)
        sdpa(*inputs)
        return own.served

    with ThreadPoolExecutor(4) as pool, ioattn.patch() as patch:
        assert min(pool.map(work, range(4))) >= 100
    assert patch.served == 404
    assert F.scaled_dot_product_attention is PYTORCHS.func


def test_another_librarys_replacement_is_not_bypassed(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", PYTORCHS)
    with pytest.raises(RuntimeError, match="scaled_dot_product_attention has been replaced by"):
        ioattn.patch()
    assert F.scaled_dot_product_attention is PYTORCHS


def test_a_compiled_program_follows_the_patch_and_counts_each_run(device):
    torch.compiler.reset()
    inputs, wide = random_inputs(SHAPE, device, torch.float32), tensors(device, 520)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def program(*qkv, **keywords):
        return sdpa(*qkv, **keywords) + 0 * sdpa(*wide).sum()

    before = differentiated(program, inputs)
    with patched() as patch:
        results = differentiated(program, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        with patched() as again, ioattn.patch():
            differentiated(program, inputs)
            differentiated(program, inputs)
        assert torch.equal(differentiated(program, inputs).out, before.out)
    assert (patch.served, patch.unserved, again.served, again.unserved) == (1, 1, 2, 2)
    assert_accurate(results, inputs)


def test_a_compiled_checkpoint(device):
    inputs = random_inputs(SHAPE, device, torch.float32)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def program(*qkv, **keywords):
        return checkpoint(sdpa, *qkv, use_reentrant=False, **keywords)

    with ioattn.patch() as patch:
        results = differentiated(program, inputs)
    assert (patch.served, patch.unserved) == (1, 0)
    assert_accurate(results, inputs)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_does_not_need_ioattn(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return sdpa(q, k, v)

    with patched() as patch:
        program = torch.export.export(Model(), tuple(tensors()), strict=strict)
    assert patch.reasons == {"the program is being exported": 1}
    assert "ioattn" not in program.graph_module.code
    assert torch.equal(program.module()(*tensors()), PYTORCHS(*tensors()))
