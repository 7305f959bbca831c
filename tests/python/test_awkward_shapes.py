"""Shapes that tiles fit badly, for which a GPU splits, chunks or stages the work."""

import math

import pytest
import torch

from accuracy import assert_accurate, assert_identical, check
from cases import case
from harness import (
    Shape,
    coin_flips,
    logits,
    packing,
    poisoned_memory,
    random_inputs,
    run,
    with_tokens,
)

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@pytest.fixture(params=["", "mma"])
def family(request, monkeypatch):
    monkeypatch.setenv("IOATTN_FAMILY", request.param)


each_family = pytest.mark.usefixtures("family")


@each_family
@pytest.mark.parametrize(("dim", "v_dim"), [(40, 40), (72, 72), (88, 24), (8, 128)])
def test_dims_that_end_within_a_panel(dim, v_dim, causal):
    for shape in (Shape(2, 300, 400, 3), Shape(40, 200, 260, 4)):
        inputs = random_inputs(shape._replace(dim=dim, v_dim=v_dim), DEVICE)
        check(inputs, causal=causal)


@pytest.mark.parametrize("features", ["", "padded-window-sinks", "dropout", "dropout-bias"])
@pytest.mark.parametrize("dim", [40, 72, 128])
def test_lengths_just_past_a_tile(dim, features, causal):
    for shape in (Shape(20, 141, 141, 8), Shape(9, 290, 77, 12, 4), Shape(1, 300, 141)):
        inputs, options = case(features, shape._replace(dim=dim), DEVICE)
        check(inputs, causal=causal, **options)


@pytest.mark.parametrize("features", ["", "packed-window-sinks", "padded-sparse-mask"])
@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (136, 64)])
def test_keys_of_three_panels(dim, v_dim, features, causal):
    for shape in (Shape(2, 500, 700, 4, 2), Shape(20, 200, 260, 4)):
        inputs, options = case(features, shape._replace(dim=dim, v_dim=v_dim), DEVICE)
        check(inputs, causal=causal, **options)
    first = check(inputs, causal=causal, deterministic=True, **options)
    assert_identical(run(inputs, causal=causal, deterministic=True, **options), first)


@each_family
@pytest.mark.parametrize("features", ["", "packed", "padded-dropout-bias", "sparse"])
@pytest.mark.parametrize("shape", [Shape(1, 5000, 77, 2), Shape(2, 1500, 1400, 7, 1)], ids=str)
def test_splits_of_the_queries(shape, features, causal):
    inputs, options = case(features, shape, DEVICE)
    options |= {"causal": causal, "anchor": "start"}
    check(inputs, **options)
    first = check(inputs, deterministic=True, **options)
    assert_identical(run(inputs, deterministic=True, **options), first)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.bfloat16, 320)], ids=str)
def test_splits_of_float32_and_of_slices(dtype, dim):
    check(random_inputs(Shape(1, 3000, 90, 4, 2, dim), DEVICE, dtype))


@each_family
@pytest.mark.parametrize("features", ["", "packed-window", "padded-alibi-softcap-sinks", "bias"])
def test_some_queries_on_many_keys(features, causal):
    for shape in (Shape(1, 17, 20_000, 2), Shape(2, 200, 9000, 6, 2)):
        inputs, options = case(features, shape, DEVICE)
        check(inputs, causal=causal, **options)
    strided = {name: getattr(inputs, name).mT.contiguous().mT for name in "kv"}
    check(inputs._replace(**strided), causal=causal, **options)


@each_family
@pytest.mark.parametrize("features", ["", "padded-dropout-bias", "packed", "packed-sparse"])
@pytest.mark.parametrize("shape", [Shape(90, 5, 70, 96, 32), Shape(90, 9, 9, 48, dim=256)], ids=str)
def test_chunks_of_sequences(shape, features):
    """Whole tiles of dQ for all sequences would take over 64 MiB."""
    inputs, options = case(features, shape, DEVICE)
    check(inputs, **options)
    check(inputs, causal=True, deterministic=True, **options)


@each_family
@pytest.mark.parametrize("kv_heads", [64, 1])
def test_chunks_of_long_sequences_among_short_ones(kv_heads):
    """One KV head can be cut only between sequences. The reference takes a few of those at once."""
    lengths, repeats = [65, 3, 70, 129, 66], 60
    tokens = sum(lengths)
    few = random_inputs(Shape(1, tokens, tokens, 64, kv_heads), DEVICE)
    many = few.map(lambda tensor: tensor.repeat(1, repeats, 1, 1))
    with poisoned_memory():
        results = run(many, causal=True, **packing(lengths * repeats, lengths * repeats, DEVICE))
    out, lse, *gradients = results
    for first in (0, (repeats - 1) * tokens):
        own = slice(first, first + tokens)
        part = with_tokens(results, own, own)
        assert_accurate(part, few, causal=True, **packing(lengths, lengths, DEVICE))
    for result in (out, lse.mT, *gradients):
        copies = result.unflatten(1, (repeats, tokens)).float()
        assert (copies - copies[:, :1]).abs().max() <= 2**-6 * copies.abs().max()


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_a_bias_gives_the_same_bits_in_any_layout(dim, dtype):
    inputs = random_inputs(Shape(2, 197, 257, 3, dim=dim), DEVICE)
    for size in [(3, 197, 257), (2, 3, 197, 257), (2, 1, 1, 257)]:
        bias = logits(size, DEVICE, dtype)
        expected = check(inputs, bias=bias, deterministic=True)
        padded = torch.full((*size[:-1], 272), math.nan, dtype=dtype, device=DEVICE)
        for view in (padded[..., :257], padded[..., 3:260], bias.mT.contiguous().mT):
            view = view.detach().copy_(bias.detach()).requires_grad_()
            assert_identical(run(inputs, bias=view, deterministic=True), expected)


@pytest.mark.parametrize(("queries", "keys"), [(49, 49), (197, 130), (3, 300), (300, 3)])
def test_masks_at_every_alignment(queries, keys):
    inputs = random_inputs(Shape(3, queries, keys), DEVICE)
    mask = coin_flips((3, 1, queries, keys), DEVICE)
    expected = check(inputs, mask=mask, deterministic=True)
    for lead in (1, 9, 15):
        room = torch.ones(lead + mask.numel(), dtype=torch.bool, device=DEVICE)[lead:]
        for view in (room.view_as(mask), room.view(mask.mT.shape).mT):
            assert_identical(run(inputs, mask=view.copy_(mask), deterministic=True), expected)
