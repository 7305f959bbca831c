"""ioattn.patch() on PyTorch's modules, and on other libraries' models."""

import copy
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import ioattn
from harness import needs_torchscript, run_python
from patch_harness import check_model, patched

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:enable_nested_tensor")
each_mode = pytest.mark.parametrize("training", [True, False], ids=["training", "fast-path"])
BATCH, LENGTH, WIDTH, HEADS = 3, 10, 32, 4


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def x(device):
    return torch.randn(BATCH, LENGTH, WIDTH, device=device)


def masks(kind, device):
    """attn_mask and key_padding_mask, in which True hides a key."""
    padding = torch.arange(LENGTH) >= torch.tensor([[10], [4], [7]])
    future = torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    by_head = (torch.rand(BATCH * HEADS, LENGTH, LENGTH) < 0.5) & future
    pair = {
        "none": (None, None),
        "padding": (None, padding),
        "causal": (future, None),
        "both": (by_head, padding),
    }[kind]
    return [None if mask is None else mask.to(device) for mask in pair]


each_mask = pytest.mark.parametrize("kind", ["none", "padding", "causal", "both"])


def randomised(model, device):
    """Biases start at 0 and norms at 1, which would hide one that is left out."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter)
    return model.to(device)


def encoder(device, **options):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 48, 0.0, batch_first=True, **options)
    return randomised(nn.TransformerEncoder(layer, 2), device)


def self_attention(model, x):
    return model(x, x, x, need_weights=False)


@each_mode
@each_mask
def test_multihead_attention(device, x, training, kind):
    model = randomised(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True), device)
    mask, padding = masks(kind, device)

    def call(model, x):
        return model(x, x, x, padding, need_weights=False, attn_mask=mask)

    patch = check_model(model.train(training), x, call=call)
    assert (patch.served, patch.unserved) == (1, 0)


@each_mode
def test_a_call_for_the_weights_stays_with_pytorch(device, x, training):
    model = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, device=device).train(training)
    with torch.no_grad():
        expected = model(x, x, x)
        with patched() as patch:
            assert all(map(torch.equal, model(x, x, x), expected))
            with torch.device(device):  # This mode makes PyTorch's function call itself again.
                model(x, x, x)
    assert (patch.served, patch.reasons) == (0, {"need_weights is True": 2})


@each_mode
@each_mask
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=str)
def test_encoder(device, x, training, kind, options):
    """With padding alone the fast path nests its input, and returns zeros for the padding."""
    given = masks(kind, device)

    def call(model, x):
        return model(x, *(mask if mask is None else mask.to(x.device) for mask in given))

    # On a GPU, PyTorch's fast path approximates GELU by tanh, even in float64.
    model = encoder(device, **options).train(training)
    patch = check_model(model, x, call=call, exact_on="cpu" if options else None)
    assert (patch.served, patch.unserved) == (2, 0)


def test_the_fast_path_adds_a_float_mask_as_training_does(device, x):
    model, bias = encoder(device), torch.randn(LENGTH, LENGTH, device=device)

    def call(model, x, bias):
        return copy.deepcopy(model).train()(x, bias)

    check_model(model.eval(), x, bias, call=call, patched_call=nn.Module.__call__)


def test_the_fast_path_under_autocast_returns_pytorchs_dtype(device, x):
    layer = encoder(device).layers[0].eval()
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        expected = layer(x).dtype
        with patched() as patch:
            assert layer(x).dtype == expected
    assert patch.served == 1


def test_nested_input(device, x):
    model = randomised(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True), device).eval()

    def call(model, x):
        return self_attention(model, torch.nested.nested_tensor([x[0, :3], x[1], x[2, :1]]))

    assert check_model(model, x, call=call).served == 1


def test_an_encoder_that_ioattn_cannot_serve(device):
    layer = nn.TransformerEncoderLayer(1040, 2, 8, batch_first=True, device=device).eval()
    x = torch.randn(1, 3, 1040, device=device)
    with torch.no_grad():
        expected = layer(x)
        with patched() as patch:
            assert torch.equal(layer(x), expected)
    assert patch.reasons == {"the head dim is above 512": 1}


@each_mode
def test_transformer(device, x, training):
    model = randomised(nn.Transformer(WIDTH, HEADS, 1, 1, 48, 0.0), device).train(training)
    future = torch.ones(2, 2, dtype=torch.bool, device=device).triu(1)
    patch = check_model(model, x, call=lambda model, x: model(x, x[:2], tgt_mask=future))
    assert (patch.served, patch.unserved) == (3, 0)


@each_mode
def test_compiled_before_during_and_after(device, x, training):
    torch.compiler.reset()
    layer = encoder(device).layers[0].train(training)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(training):
        before = compiled(x)
        patch = check_model(layer, x, patched_call=lambda _, x: compiled(x))
        assert torch.equal(compiled(x), before)
    assert (patch.served, patch.unserved) == (1, 0)


@needs_torchscript
def test_torchscript_compiles_pytorchs_own_functions(device, x):
    layer = encoder(device).layers[0].eval()
    with ioattn.patch(), pytest.warns((DeprecationWarning, FutureWarning), match="torch.jit"):
        scripted = torch.jit.script(layer)
    assert torch.equal(scripted(x), layer(x))


def test_timm_and_diffusers(device, monkeypatch):
    if "IOATTN_TEST_LIBRARIES" not in os.environ:
        pytest.skip("needs the libraries that `make test-python` installs")
    for group in "with-timm", "with-xformers":
        folder = Path(os.environ["IOATTN_TEST_LIBRARIES"]).resolve() / group
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run_python("patch_with_models.py", device)
