"""What a dense mask means. test_broadcast.py covers its shapes and layouts."""

import math

import pytest
import torch

from accuracy import assert_accurate, assert_identical, check
from harness import Shape, coin_flips, padding, poisoned_memory, random_inputs, run, sharpest


def test_accuracy(device, dtype, causal):
    inputs = random_inputs(Shape(heads=4, kv_heads=2), device, dtype, dlse=True)
    check(inputs, mask=coin_flips((2, 4, 200, 300), device), causal=causal)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_causal_documents(device, dim, deterministic):
    """Tiles that are empty, full and mixed, and that differ between the batch's entries."""
    shape = Shape(2, 1700, 1700, 8, 4) if device == "cuda" else Shape(2, 450, 450, 1)
    token = torch.arange(shape.keys, device=device)
    document = torch.stack([token // 400, (token + 37) // 290])[:, None]
    mask = (document[..., None] == document[..., None, :]).tril()
    inputs = random_inputs(shape._replace(dim=dim), device, sharpest(device))
    check(inputs, mask=mask, deterministic=deterministic)


@pytest.mark.parametrize(("length", "corner"), [(8, 4), (300, 130), (300, 0)])
def test_rows_that_it_leaves_empty(device, dtype, length, corner):
    inputs = random_inputs(Shape(queries=length, keys=length), device, dtype, dlse=True)
    mask = torch.zeros(length, length, dtype=torch.bool, device=device)
    mask[:corner, :corner] = True
    out, lse, *gradients = check(inputs, mask=mask)
    assert (lse[..., corner:] == -math.inf).all()
    assert not any(x[:, corner:].any() for x in (out, *gradients))


@pytest.mark.parametrize("others", [False, True])
def test_one_score_that_differs_from_its_tile(device, others):
    """No tile may pass for empty or full. Each head has the score in another place."""
    places = [(0, 0), (63, 63), (64, 127), (127, 64), (128, 256), (199, 299)]
    mask = torch.full((len(places), 200, 300), others, device=device)
    inputs = random_inputs(Shape(batch=1, heads=len(places)), device, sharpest(device))
    for head, (query, key) in enumerate(places):
        mask[head, query, key] = not others
        inputs.k[0, key, head] = inputs.q[0, query, head]  # It would take most of the weight.
    check(inputs, mask=mask)


def test_more_than_2048_keys_and_queries(device):
    """A row of the summary takes more than one word."""
    for queries, keys in [(70, 4300), (4300, 70)]:
        token = torch.arange(4300, device=device)
        line = (token // 330 % 3 == 0) & (token % 1000 != 17)
        mask = (line if keys > queries else line[:, None]).expand(queries, keys).contiguous()
        check(random_inputs(Shape(1, queries, keys, 1), device, sharpest(device)), mask=mask)


def test_padding_mask_means_kv_lengths(device, causal):
    inputs = random_inputs(Shape(batch=4, queries=270), device)
    lengths = padding([300, 0, 128, 77], device)
    mask = torch.arange(300, device=device) < lengths["kv_lengths"][:, None, None, None]
    with poisoned_memory():
        results = run(inputs, mask=mask, causal=causal)
    assert_accurate(results, inputs, causal=causal, **lengths)


@pytest.mark.parametrize("keys", [300, 2048, 2049])
def test_padding_mask_with_gaps(device, keys):
    """A GPU takes the keys after the last visible one for padding, and must still see the gaps."""
    spans = [(0, 64), (0, 65), (0, 97), (5, 20), (70, 192), (0, keys), (keys - 1, keys), (0, 0)]
    key = torch.arange(keys, device=device)
    mask = torch.stack([(begin <= key) & (key < end) for begin, end in spans])[:, None, None]
    mask[2, ..., 70] = mask[5, ..., keys - 2] = False
    inputs = random_inputs(Shape(len(spans), 40, keys, 1), device, sharpest(device))
    check(inputs, mask=mask)
    check(inputs, mask=mask[2], causal=True, anchor=60)


def test_any_byte_but_zero_is_true(device):
    """A view of bytes as bool can hold them."""
    inputs, mask = random_inputs(Shape(), device), coin_flips((200, 300), device)
    values = torch.tensor([1, 2, 128, 255], dtype=torch.uint8, device=device).repeat(75)
    expected = run(inputs, mask=mask, deterministic=True)
    odd = (mask * values).view(torch.bool)
    assert_identical(run(inputs, mask=odd, deterministic=True), expected)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_in_a_hidden_key_leaves_the_output_alone(device, dtype, poison):
    inputs, mask = random_inputs(Shape(), device, dtype), coin_flips((200, 300), device)
    mask[:, [0, 170, 299]] = False
    expected = run(inputs, mask=mask)
    inputs.k[:, [0, 170, 299]] = poison
    assert_identical(run(inputs, mask=mask)[:2], expected)


@pytest.mark.parametrize("rows", [1, 200])
def test_empty_tiles_are_never_read(device, rows):
    """Were they only masked, a zero weight times NaN would show."""
    inputs, mask = random_inputs(Shape(keys=900), device), coin_flips((2, 1, rows, 900), device)
    mask[0, ..., 250:770] = mask[1, ..., :260] = False
    expected = check(inputs, mask=mask, deterministic=True)
    for tensor in (inputs.k, inputs.v):
        tensor[0, 256:768] = tensor[1, :256] = math.nan
    assert_identical(run(inputs, mask=mask, deterministic=True), expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_few_queries_never_read_empty_tiles(device, rows):
    """As in a static cache, which is mostly unused. With 40 KV heads, the GPU's pieces are long."""
    shape = Shape(queries=3, keys=9000, heads=80 if device == "cuda" else 4, dim=16)
    inputs = random_inputs(shape._replace(kv_heads=shape.heads // 2), device)
    mask = coin_flips((2, 1, rows, 9000), device)
    mask[0, ..., 250:770] = mask[0, ..., 1000:] = mask[1, ..., :4100] = False
    expected = check(inputs, mask=mask, deterministic=True)
    for tensor in (inputs.k, inputs.v):
        tensor[0, 256:768] = tensor[0, 1024:] = tensor[1, :4096] = math.nan
    assert_identical(run(inputs, mask=mask, deterministic=True), expected)


def test_very_negative_scores(device):
    """A hidden key that scored 0 would take all the weight."""
    inputs = random_inputs(Shape(queries=203, keys=203), device)
    inputs.q[..., 0], inputs.k[..., 0] = 500, -500
    check(inputs, mask=coin_flips((203, 203), device), centred=True)


@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_scales(device, scale):
    check(random_inputs(Shape(batch=1), device), mask=coin_flips((200, 300), device), scale=scale)
