"""Whatever is recomputed for the backward pass, it has the forward pass's dropout mask."""

from functools import partial

import pytest
import torch
from torch._functorch import config
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ioattn
from ioattn.compat.flash_attn import flash_attn_func, flash_attn_qkvpacked_func

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::FutureWarning")

LENGTH = 32
P = 0.3


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """A graph from the disk would not show how this version of the library is traced."""
    torch.compiler.reset()
    with config.patch(enable_autograd_cache=False):
        yield


def plain(q, k, v):
    return ioattn.attention(q, k, v, dropout_p=P)


def varlen(q, k, v):
    offsets = torch.arange(2, device=q.device) * LENGTH
    return ioattn.attention_varlen(q[0], k[0], v[0], offsets, offsets, dropout_p=P)[None]


def sdpa(q, k, v):
    turned = (x.transpose(1, 2) for x in (q, k, v))
    return ioattn.scaled_dot_product_attention(*turned, dropout_p=P).transpose(1, 2)


def flash_attn(q, k, v):
    return flash_attn_func(q, k, v, P, return_attn_probs=True)[0]


def flash_attn_packed(q, k, v):
    return flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), P)


def own_seed(q, k, v):
    seeds = torch.randint(2**40, (3, 2), device=q.device) + 1
    return ioattn.attention(q, k, v, dropout_p=P, dropout_seed=seeds[1])


def mapped(q, k, v):
    return torch.vmap(plain, randomness="different")(q[None], k[None], v[None])[0]


def checkpointed(q, k, v):
    return checkpoint(plain, q, k, v, use_reentrant=False)


def keeping_attention(q, k, v):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.ioattn.attention.default])
    return checkpoint(plain, q, k, v, use_reentrant=False, context_fn=contexts)


def compiled(function, backend=None, device="cpu"):
    """Both back ends divide the graph in the same way, but only Inductor draws in its own."""
    backend = backend or ("inductor" if device == "cuda" else "aot_eager_decomp_partition")
    return torch.compile(function, fullgraph=True, backend=backend)


def leaves(device):
    """With the identity for v, the output holds the weights. With it for dout, so does dv."""
    q, k = torch.randn(2, 1, LENGTH, 1, LENGTH, device=device)
    v = torch.eye(LENGTH, device=device)[None, :, None]
    return [x.clone().requires_grad_() for x in (q, k, v)]


def kept_in_both_passes(out, v):
    (dv,) = torch.autograd.grad(out, v, v.detach())
    forward, backward = out[0, :, 0] != 0, dv[0, :, 0].T != 0
    assert torch.equal(forward, backward)
    assert 0.6 < forward.float().mean() < 0.8
    return forward


def assert_one_mask(model, device):
    """A new one for each call, which torch.manual_seed repeats."""
    q, k, v = leaves(device)
    masks = []
    for seed in (0, None, 0):
        if seed is not None:
            torch.manual_seed(seed)
        masks.append(kept_in_both_passes(model(q, k, v), v))
    assert not torch.equal(masks[0], masks[1])
    assert torch.equal(masks[0], masks[2])


def between_layers(attend):
    """The products give a budget something to choose from."""

    def model(q, k, v):
        for _ in range(3):
            q, k = (q @ k[0, :, 0]).tanh(), (k @ q[0, :, 0]).tanh()
        return attend(q, k, v)

    return model


@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize(
    "attend",
    [
        *(plain, varlen, sdpa, flash_attn, flash_attn_packed),
        *(own_seed, mapped, checkpointed, keeping_attention),
    ],
)
def test_one_mask_under_a_memory_budget(device, attend, budget):
    with config.patch(activation_memory_budget=budget):
        assert_one_mask(compiled(between_layers(attend), device=device), device)


@pytest.mark.parametrize("attend", [checkpointed, keeping_attention])
def test_one_mask_under_checkpointing(device, attend):
    assert_one_mask(attend, device)
    assert_one_mask(compiled(attend, device=device), device)


@pytest.mark.parametrize("budget", [0.0, 0.3, 1.0])
def test_inductor_gives_two_like_calls_two_masks(device, budget):
    def model(q, k, v, twin):
        return plain(q, k, v), plain(q, k, v), checkpointed(q, k, twin)

    q, k, v = leaves(device)
    twin = v.detach().requires_grad_()
    with config.patch(activation_memory_budget=budget):
        outs = compiled(model, "inductor")(q, k, v, twin)
        eye = v.detach()
        dv, dtwin = torch.autograd.grad(outs, (v, twin), (eye, 0 * eye, eye))
    first, second, third = (out[0, :, 0] != 0 for out in outs)
    assert not torch.equal(first, second)
    assert torch.equal(first, dv[0, :, 0].T != 0)
    assert torch.equal(third, dtwin[0, :, 0].T != 0)


def region(function):
    """The decorator writes to its argument, which other tests share."""
    return nested_compile_region(lambda *arguments: function(*arguments))


def seeded(q, k, v, seed):
    return ioattn.attention(q, k, v, dropout_p=P, dropout_seed=seed)


def draw(q):
    return torch.randint(2**62, (2,), device=q.device)


plain_region, seeded_region = region(plain), region(seeded)
drawing_region = region(lambda q: (q.sin(), draw(q)))


def seed_from_floats(q, k, v):
    return seeded(q, k, v, (torch.rand(2, device=q.device) * 1e9).long())


def seed_from_a_region(q, k, v):
    q, seed = drawing_region(q)
    return seeded_region(q, k, v, seed)


REGIONS = {
    "layers": region(between_layers(plain)),
    "own seed": region(own_seed),
    "float seed": region(seed_from_floats),
    "seed from outside": lambda q, k, v: seeded_region(q, k, v, draw(q)),
    "seed from a region": seed_from_a_region,
    "checkpoint inside": region(checkpointed),
    "checkpoint outside": lambda *qkv: checkpoint(plain_region, *qkv, use_reentrant=False),
    "region inside": region(between_layers(plain_region)),
}


@pytest.mark.parametrize(
    ("case", "budget"),
    [
        *((case, 0.0) for case in REGIONS),
        *(("layers", 0.3), ("checkpoint outside", 1.0), ("region inside", 1.0)),
    ],
)
def test_one_mask_in_a_nested_region(device, case, budget):
    # In PyTorch 2.11, Inductor overwrites the inputs of a checkpointed region, with SDPA in it too.
    backend = "aot_eager_decomp_partition" if case == "checkpoint outside" else None
    with config.patch(activation_memory_budget=budget):
        assert_one_mask(compiled(between_layers(REGIONS[case]), backend, device), device)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_each_call_of_a_region_has_its_own_mask(device, backend):
    def model(q, k, v, twin):
        return plain_region(q, k, v), plain_region(q, k, v), plain_region(q, k, twin)

    q, k, v = leaves(device)
    twin, eye = v.detach().clone().requires_grad_(), v.detach()
    with config.patch(activation_memory_budget=0.0):
        outs = compiled(model, backend)(q, k, v, twin)
        dv, dtwin = torch.autograd.grad(outs, (v, twin), (eye, 0 * eye, eye))
    first, second, third = (out[0, :, 0] != 0 for out in outs)
    assert len(torch.stack([first, second, third]).unique(dim=0)) == 3
    assert torch.equal(first, dv[0, :, 0].T != 0)
    assert torch.equal(third, dtwin[0, :, 0].T != 0)


def test_a_branch_must_be_given_its_seed(device):
    """The backward pass of torch.cond runs the branch again, whatever the budget."""

    def drawing(q, k, v):
        return torch.cond(q.sum() > 0, plain, plain, (q, k, v))

    def given(q, k, v):
        return torch.cond(q.sum() > 0, seeded, seeded, (q, k, v, draw(q)))

    with pytest.raises(Exception, match=r"drawn inside cond.* pass it in as dropout_seed"):
        compiled(drawing, device=device)(*leaves(device))
    with pytest.raises(NotImplementedError, match="pass it in as dropout_seed"):
        drawing(*leaves(device)).sum().backward()
    assert_one_mask(given, device)
    with torch.no_grad():
        compiled(drawing, device=device)(*leaves(device))
    with config.patch(activation_memory_budget=0.0):
        assert_one_mask(compiled(given, device=device), device)


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "region_activation_memory_budget"),
    reason="this PyTorch has only a global budget",
)
@pytest.mark.parametrize("attend", [plain, plain_region], ids=["plain", "region"])
def test_one_mask_under_a_local_budget(device, attend):
    def model(q, k, v):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return attend(q, k, v)

    assert_one_mask(compiled(model, device=device), device)


@pytest.mark.parametrize("attend", [plain, plain_region], ids=["plain", "region"])
def test_frozen_attention_is_recomputed_with_its_mask(device, attend):
    """Only a later layer's gradient needs the output."""
    q, k, v = (x.detach() for x in leaves(device))
    weight = torch.eye(LENGTH, device=device, requires_grad=True)
    with config.patch(activation_memory_budget=0.0):
        out = compiled(lambda *qkv: attend(*qkv)[0, :, 0] @ weight, device=device)(q, k, v)
        (dweight,) = torch.autograd.grad(out, weight, weight.detach())
    assert torch.equal(dweight.T != 0, out != 0)


def test_an_exported_program_keeps_its_mask(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return plain(q, k, v)

    program = torch.export.export(Model(), tuple(leaves(device))).module()
    with config.patch(activation_memory_budget=0.0):
        assert_one_mask(compiled(program, device=device), device)


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_each_replay_of_a_cuda_graph_has_one_new_mask(budget):
    q, k, v = leaves("cuda")
    model = torch.compile(between_layers(plain), fullgraph=True, mode="reduce-overhead")
    masks = []
    with config.patch(activation_memory_budget=budget):
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            masks.append(kept_in_both_passes(model(q, k, v), v))
    assert len(torch.stack(masks).unique(dim=0)) == len(masks)
