"""Tangents and second derivatives through each way in which PyTorch takes them."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ioattn
import reference
from cases import EVERYTHING, case
from derivatives_harness import tensors_of
from harness import Shape, attend, random_inputs
from ioattn.compat import flash_attn

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")

TINY = Shape(2, 3, 4, 2, 1, 2, 3)
X = random_inputs(Shape(2, 3, 3, 2, 2, 2), "cpu", torch.float64).q


def ours(x, **options):
    return ioattn.attention(x, x.sin(), x.cos(), causal=True, **options).square().sum()


def plain(x, **options):
    out, _ = reference.attention(x, x.sin(), x.cos(), reference.Options(causal=True, **options))
    return out.square().sum()


@pytest.mark.parametrize("features", ["plain", "mask-bias-softcap-dropout", *EVERYTHING])
def test_gradcheck_and_gradgradcheck(features):
    inputs, options = case(features, TINY, "cpu", torch.float64, block_size=16, seed=1)
    tensors = tensors_of(inputs, options)

    def function(*values):
        out, lse = attend(**options | dict(zip(tensors, values, strict=True)))
        return out, lse.clamp(min=-100)

    leaves = [x.requires_grad_() for x in tensors.values()]
    assert gradcheck(function, leaves, check_forward_ad=True)
    assert gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def gradient(function, x, create_graph=True):
    return torch.autograd.grad(function(x), x, create_graph=create_graph)[0]


def leaf(x):
    return x.clone().requires_grad_()


def penalty(function, x):
    return gradient(lambda x: gradient(function, x).square().sum(), leaf(x), False)


def constant(function, *arguments):
    with torch.no_grad():
        return function(*arguments)


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


WAYS = {
    "forward_ad": dual,
    "penalty": penalty,
    "forward over reverse": lambda f, x: dual(partial(gradient, f, create_graph=False), leaf(x)),
    "reverse over forward": lambda f, x: gradient(lambda x: jvp(f, (x,), (x * x,))[1], leaf(x)),
    "functional.hvp": lambda f, x: functional.hvp(f, x, x.cos())[1],
    "functional.jvp": lambda f, x: functional.jvp(f, x, x.cos())[1],
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(f)(x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(f))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(f))(x),
    "jacfwd of jacfwd": lambda f, x: jacfwd(jacfwd(f))(x),
    "vmap of a penalty": lambda f, x: vmap(grad(lambda x: grad(f)(x).norm()))(torch.stack([x, -x])),
    "jvp of vmap": lambda f, x: jvp(vmap(f), (x[:, None],), (x[:, None].cos(),))[1],
    "checkpointed": lambda f, x: penalty(partial(checkpoint, f, use_reentrant=False), x),
    "exported": lambda f, x: penalty(torch.export.export(Layer(f), (x,)).module(), x),
    "jvp along a function of x": lambda f, x: jacfwd(lambda x: jvp(f, (x,), (x * x,))[1])(x),
    "two jvps under no_grad": lambda f, x: constant(jacfwd(jacfwd(f)), x),
    "linearize": lambda f, x: torch.func.linearize(f, x)[1](x.cos()),
    "compiled jvp": lambda f, x: torch.compile(jvp, backend="aot_eager")(f, (x,), (x.cos(),))[1],
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_agrees_with_plain_attention(way):
    assert_close(WAYS[way](ours, X), WAYS[way](plain, X))


@pytest.mark.parametrize("transform", [lambda f, x: jvp(f, (x,), (x,))[1], lambda f, x: grad(f)(x)])
def test_no_grad_holds_under_a_transform(transform):
    """No further operator follows the call under no_grad, which would end the graph itself."""

    def of(attention):
        def function(x):
            return (constant(attention, x, x, x) * x.square()).sum()

        return gradient(lambda x: transform(function, x).square().sum(), leaf(X))

    expected = of(lambda *qkv: reference.attention(*qkv, reference.Options())[0])
    assert_close(of(ioattn.attention), expected)


def test_no_grad_holds_for_merge():
    def function(x):
        out, lse = ioattn.attention(x, x, x, return_lse=True)
        return (constant(ioattn.merge, [out, out], [lse, lse])[0] * x).sum()

    assert not gradient(lambda x: (grad(function)(x) + 0 * x).sum(), leaf(X)).any()


def test_sdpa_refuses_a_scale_with_a_tangent():
    with pytest.raises(TypeError, match="scale"):
        dual(lambda scale: ioattn.scaled_dot_product_attention(X, X, X, scale=scale), X.sum())


def test_a_derivative_by_a_parameter_alone():
    def of(attention):
        return lambda x: attention(X, bias=x[:3], sinks=x[3:], softcap=2.0)

    point = X.flatten()[:5]
    assert_close(hessian(of(ours))(point), hessian(of(plain))(point))


def test_three_transforms_that_amount_to_a_second_derivative():
    def of(attention):
        def gradients(x, factor):
            return grad(lambda x: attention(x) * factor.exp())(x)

        one = torch.tensor(1.0, dtype=X.dtype)
        return jacfwd(lambda factor: jvp(gradients, (X, factor), (X.cos(), one))[1])(one)

    assert_close(of(ours), of(plain))


@pytest.mark.parametrize(
    "third",
    [
        lambda f, x: gradient(lambda x: gradient(lambda x: gradient(f, x).sum(), x).sum(), leaf(x)),
        lambda f, x: jacfwd(hessian(f))(x),
        lambda f, x: jacrev(hessian(f))(x),
        lambda f, x: jacfwd(jacfwd(jacfwd(f)))(x),
        lambda f, x: jacrev(jacfwd(jacfwd(f)))(x),
    ],
)
def test_a_third_derivative_raises(third):
    with pytest.raises(NotImplementedError, match="third derivatives"):
        third(ours, X[:1, :2, :1])


@pytest.mark.parametrize("way", ["forward_ad", "penalty", "hessian"])
def test_a_captured_tensor_has_only_a_gradient(way):
    def function(table):
        return ours(X, score_mod=lambda s, b, h, i, j: s * table[h])

    with pytest.raises(NotImplementedError, match="score_mod captures"):
        WAYS[way](function, X.flatten()[:2])


def test_a_learned_captured_tensor_leaves_the_other_derivatives_alone():
    table = leaf(X.flatten()[:2])

    def of(attention):
        return partial(attention, score_mod=lambda s, b, h, i, j: s * table[h])

    assert_close(penalty(of(ours), X), penalty(of(plain), X))


def test_a_tangent_of_the_slopes_raises():
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        dual(lambda slopes: ours(X, alibi_slopes=slopes), X.flatten()[:2])


def test_the_largest_scores_have_no_tangent():
    with forward_ad.dual_level():
        out, top = ioattn.attention(forward_ad.make_dual(X, X), X, X, return_max=True)
        assert forward_ad.unpack_dual(out).tangent is not None
        assert forward_ad.unpack_dual(top).tangent is None


@pytest.mark.parametrize("way", ["forward_ad", "penalty", "hessian", "jacfwd of jacfwd"])
def test_the_other_interfaces(way):
    def sdpa(x):
        q, k, v = (each.transpose(1, 2) for each in (x, x.sin(), x.cos()))
        return ioattn.scaled_dot_product_attention(q, k, v, is_causal=True).square().sum()

    def qkv(x):
        packed = torch.stack([x, x.sin(), x.cos()], 2)
        return flash_attn.flash_attn_qkvpacked_func(packed, causal=True).square().sum()

    def kv(x):
        packed = torch.stack([x.sin(), x.cos()], 2)
        return flash_attn.flash_attn_kvpacked_func(x, packed, causal=True).square().sum()

    expected = WAYS[way](plain, X)
    for function in sdpa, qkv, kv:
        assert_close(WAYS[way](function, X), expected)


@pytest.mark.parametrize("way", ["forward_ad", "penalty"])
def test_a_patched_layer(way, device):
    torch.manual_seed(0)
    x = X if device == "cpu" else X.float().cuda()
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).to(x)

    def function(x):
        return layer(x.flatten(2)).sin().sum()

    with sdpa_kernel(SDPBackend.MATH):
        expected = WAYS[way](function, x)
    with ioattn.patch() as counts:
        assert_close(WAYS[way](function, x), expected)
    assert counts.served > 0


@pytest.mark.parametrize(("way", "products"), [(dual, 2 + 5), (penalty, 2 + 5 + 5 + 10 + 5)])
def test_a_dispatch_mode_sees_each_pass(way, products):
    with FlopCounterMode(display=False) as counter:
        found = way(ours, X)
    assert_close(found, way(plain, X))
    assert counter.get_total_flops() == 2 * X.numel() * X.shape[1] * products


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_on_a_gpu(way):
    found = WAYS[way](ours, X.float().cuda())
    assert_close(found.cpu().double(), WAYS[way](plain, X), rtol=1e-4, atol=1e-4)
