"""Sequences that fit one small tile, which a GPU serves with kernels of their own."""

import math
import random

import pytest
import torch

from accuracy import assert_identical, check
from cases import EVERYTHING, case
from harness import Shape, coin_flips, logits, packing, padding, random_inputs, run
from variants import check_variant, variant_for_any_lengths

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
#: Each tile has its longest lengths, and some that leave it partly empty on either side.
LENGTHS = {
    16: [(16, 16), (1, 1), (4, 4), (15, 3), (2, 13)],
    32: [(32, 32), (17, 17), (1, 29), (31, 5)],
    64: [(64, 64), (49, 49), (33, 64), (60, 7), (3, 40)],
}
each_tile = pytest.mark.parametrize("tile", LENGTHS)


def shapes(tile, **others):
    return [Shape(5, *lengths, 3)._replace(**others) for lengths in LENGTHS[tile]]


@each_tile
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"),
    [
        (torch.bfloat16, 32, 32),
        (torch.float16, 64, 64),
        (torch.bfloat16, 72, 128),
        (torch.bfloat16, 40, 12),
        (torch.float32, 64, 48),
    ],
    ids=str,
)
def test_lengths_and_dims(tile, dtype, dim, v_dim):
    for shape in shapes(tile, dim=dim, v_dim=v_dim):
        for causal in (False, True):
            check(random_inputs(shape, DEVICE, dtype, dlse=True), causal=causal)


@each_tile
@pytest.mark.parametrize("kv_heads", [6, 2])
def test_all_options(tile, kv_heads):
    for shape in shapes(tile, heads=6, kv_heads=kv_heads):
        inputs, options = case(EVERYTHING[0], shape, DEVICE, block_size=16)
        check(inputs, causal=True, **options)


@each_tile
@pytest.mark.parametrize("family", ["mma_sm75", "mma_sm86"])
def test_other_gpus(tile, family, monkeypatch):
    monkeypatch.setenv("IOATTN_FAMILY", family)
    for shape in shapes(tile):
        bias = logits((3, shape.queries, shape.keys), DEVICE, torch.float16)
        check(random_inputs(shape, DEVICE, torch.float16), bias=bias)


@each_tile
@pytest.mark.parametrize("batch", [1, 7, 3001])
def test_a_learned_bias_under_a_mask(tile, batch):
    """In the largest batch, a block sums the gradient over several sequences."""
    queries, keys = LENGTHS[tile][1 if tile > 16 else 3]
    inputs = random_inputs(Shape(batch, queries, keys, 3, dim=32), DEVICE)
    mask = coin_flips((batch, 1, queries, keys), DEVICE)
    for planes in [(1, 3), (batch, 3), (1, 1)]:
        options = {"bias": logits((*planes, queries, keys), DEVICE), "mask": mask}
        assert_identical(check(inputs, **options), run(inputs, **options))


@pytest.mark.parametrize("batch", [7, 3001])
def test_a_learned_bias_with_dropout_and_padding(batch):
    """Without a softcap, the kernel sums the gradient itself."""
    inputs, options = case("padded-dropout-bias-alibi", Shape(batch, 30, 27, 3, dim=32), DEVICE)
    check(inputs, **options)


def test_a_few_large_groups():
    """Only the forward pass takes a short kernel, and dropout must agree between the two."""
    inputs, options = case("dropout", Shape(2, 49, 60, 24, 1), DEVICE)
    check(inputs, causal=True, **options)


@each_tile
def test_functions(tile):
    shape = shapes(tile)[1 if tile > 16 else 0]
    check_variant(random_inputs(shape, DEVICE), variant_for_any_lengths, logits((3, 50), DEVICE))


@each_tile
@pytest.mark.parametrize("kv_heads", [4, 1])
def test_what_nothing_sees_may_hold_nan(tile, kv_heads):
    inputs = random_inputs(Shape(3, tile - 1, tile - 1, 4, kv_heads), DEVICE)
    lengths = [tile - 1, 0, 9]
    shown = torch.arange(tile - 1, device=DEVICE) >= 5
    options = {"mask": shown, "causal": True, "anchor": "start", **padding(lengths, DEVICE)}
    expected = check(inputs, **options)
    for tensor in inputs[:4]:
        tensor[:, :5] = tensor[1] = math.nan
    inputs.k[2, 9:] = inputs.v[2, 9:] = math.nan
    assert_identical(run(inputs, **options), expected)


def packed_lengths(count, seed=0):
    """Most are short, with every edge of a tile among them. A few are empty or long.

    The short kernels take packed sequences only if those have some 2048 heads in all.
    """
    draw = random.Random(seed)
    lengths = [0, 1, 16, 17, 32, 33, 64, 65, 300, *(draw.randint(0, 40) for _ in range(count - 9))]
    draw.shuffle(lengths)
    return lengths


def packed_inputs(queries, keys, dtype=torch.bfloat16, **others):
    """Some tokens in no sequence come first and last."""
    shape = Shape(1, sum(queries) + 5, sum(keys) + 4)._replace(**others)
    return random_inputs(shape, DEVICE, dtype, dlse=True), packing(queries, keys, DEVICE, first=2)


@pytest.mark.parametrize(
    ("dtype", "dim", "kv_heads"),
    [(torch.bfloat16, 32, 4), (torch.float16, 128, 1), (torch.float32, 20, 2)],
    ids=str,
)
@pytest.mark.parametrize("count", [32, 95])
def test_packed_sequences(count, dtype, dim, kv_heads):
    queries, others = ([*packed_lengths(count, seed), *[1, 0] * 256] for seed in (0, 1))
    for keys in (queries, others):
        inputs, options = packed_inputs(queries, keys, dtype, heads=4, kv_heads=kv_heads, dim=dim)
        check(inputs, causal=True, **options)


def test_packed_sequences_with_all_options():
    inputs, options = case(EVERYTHING[1], Shape(96, 20, 70, 40, 20, 16), DEVICE, block_size=16)
    check(inputs, causal=True, deterministic=True, **options)


def test_very_many_packed_sequences():
    """They need many surveys, and a block takes over 32. Each equals its entry in a batch."""
    count, length = 500_000, 3
    inputs = random_inputs(Shape(count, length, length, 1, dim=16), DEVICE)
    expected = run(inputs, causal=True)
    tokens = inputs.map(lambda x: x.flatten(0, 1)[None])
    results = run(tokens, causal=True, **packing([length] * count, [length] * count, DEVICE))
    for name in ("out", "dq", "dk", "dv"):
        assert torch.equal(getattr(results, name).flatten(), getattr(expected, name).flatten())


@pytest.mark.parametrize("bad", [0, 31, 32, 70, 95])
def test_sequences_before_a_bad_offset_are_served(bad, monkeypatch):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    lengths = packed_lengths(95)
    inputs, options = packed_inputs(lengths, lengths, heads=32)
    expected = run(inputs, deterministic=True, **options)
    served = slice(2, 2 + sum(lengths[: max(bad - 1, 0)]))
    options["cu_seqlens_q"][bad] = -1
    results = run(inputs, deterministic=True, **options)
    for name in ("out", "dq", "dk", "dv"):
        found = getattr(results, name)
        assert torch.equal(found[:, served], getattr(expected, name)[:, served]), name
        assert found[:, served.stop :].isnan().all(), name


def test_huge_scores():
    inputs = random_inputs(Shape(3, 20, 30), DEVICE)
    check(inputs, bias=logits((2, 20, 30), DEVICE, torch.float32, mean=-1e6))
