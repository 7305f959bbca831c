"""ioattn.flex_attention and ioattn.create_block_mask, against PyTorch's."""

import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

import ioattn
from harness import Shape, coin_flips, differentiate, heads_first, logits, random_inputs, sharpest
from random_functions import random_functions
from variants import (
    alibi,
    assert_variant_accurate,
    causal_documents,
    check_variant,
    documents,
    neighbourhood,
    softcap,
    t5,
)

SHAPE = Shape(queries=200, keys=270, heads=4, kv_heads=2, dim=16)
EVERYTHING = theirs.AuxRequest(lse=True, max_scores=True)


@pytest.fixture(autouse=True)
def without_dynamo(monkeypatch):
    """PyTorch's eager function otherwise compiles score_mod, and cannot compile a random one."""
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def assert_agrees(q, k, v, score_mod=None, mask_mod=None, block_mask=None, **keywords):
    """With PyTorch's eager function in float64."""
    sizes = len(q), q.shape[1], q.shape[2], k.shape[2]
    if mask_mod is not None and block_mask is None:
        block_mask = ioattn.create_block_mask(mask_mod, *sizes, device=q.device)
    # PyTorch gives no maxima on the CPU.
    keywords.update(enable_gqa=True, return_aux=EVERYTHING._replace(max_scores=q.is_cuda))
    out, aux = ioattn.flex_attention(q, k, v, score_mod, block_mask, **keywords)
    their_mask = mask_mod and theirs.create_block_mask(mask_mod, *sizes, device=q.device)
    wide = (x.double() for x in (q, k, v))
    exact, exact_aux = theirs.flex_attention(*wide, score_mod, their_mask, **keywords)
    # PyTorch computes on positions in float32.
    tolerance = 1e-6 if q.dtype == torch.float64 else 3e-2
    for ours, expected in zip((out, *aux), (exact, *exact_aux), strict=True):
        torch.testing.assert_close(
            ours, expected, rtol=tolerance, atol=tolerance, check_dtype=False
        )


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_signature_is_pytorchs(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    expected = described(theirs)  # Later releases have more parameters.
    assert described(ioattn)[: len(expected)] == expected


@pytest.mark.parametrize("score_mod", [None, alibi, softcap])
def test_written_functions(device, score_mod):
    document = documents([90, 1, 179], device)
    mask_mod = theirs.or_masks(causal_documents(document), lambda b, h, i, j: j < 3 * b)
    assert_agrees(*heads_first(SHAPE, device), score_mod, mask_mod, scale=0.4)


def test_small_vectors(device):
    of_queries, of_keys = (
        logits(
            (n, 8), device, torch.promote_types(sharpest(device), torch.float32), seed=n
        ).detach()
        for n in (200, 270)
    )
    chosen = torch.tensor([[0, 2], [1, 1], [4, 0], [3, 2]], device=device)
    assert_agrees(
        *heads_first(SHAPE, device),
        lambda s, b, h, i, j: s + torch.dot(of_queries[i], of_keys[j]) / 4 + of_keys[j].amax(-1),
        lambda b, h, i, j: (chosen[i // 64] == j // 64).any() & (chosen[h][0] >= 0),
    )


def random_tables(device, dtype):
    labels = torch.randint(-9, 60, (23,), generator=torch.Generator().manual_seed(0)).to(device)
    return labels, [logits(shape, device, dtype, seed=len(shape)) for shape in ((), (11,), (5, 7))]


@pytest.mark.parametrize("seed", range(40))
def test_random_functions(seed):
    labels, tables = random_tables("cpu", torch.float64)
    functions = random_functions(seed, labels, [x.detach() for x in tables])
    assert_agrees(*heads_first(SHAPE._replace(queries=100, keys=140, heads=2), "cpu"), **functions)


@pytest.mark.parametrize("seed", range(100, 130))
def test_gradients_of_random_functions(device, seed):
    if device == "cuda" and seed % 5:
        pytest.skip("each function costs a GPU two compiles")
    labels, tables = random_tables(device, torch.promote_types(sharpest(device), torch.float32))

    def variant(*learned):
        functions = random_functions(seed, labels, learned)

        def uses_all(s, b, h, i, j):
            first = learned[0] * learned[1][j % 11] * learned[2][h, j % 7]
            return functions["score_mod"](s, b, h, i, j) + first

        return {**functions, "score_mod": uses_all}

    check_variant(random_inputs(SHAPE, device, sharpest(device)), variant, *tables)


@pytest.mark.parametrize("block_size", [128, 64, (128, 256), 32, 7, (48, 100)], ids=str)
@pytest.mark.parametrize("seed", [None, 1, 2, 5])
def test_blocks_are_pytorchs(device, block_size, seed):
    labels, _ = random_tables(device, torch.float32)
    mask_mod = (
        neighbourhood(18, 20, 9) if seed is None else random_functions(seed, labels, ())["mask_mod"]
    )
    arguments = mask_mod, 2, 4, 200, 270, device, block_size
    ours, expected = ioattn.create_block_mask(*arguments), theirs.create_block_mask(*arguments)
    assert_agrees(*heads_first(SHAPE, device), None, mask_mod, ours)
    assert ours.shape == expected.shape
    for field, their_field in zip(ours.as_tuple(), expected.as_tuple(), strict=True):
        assert torch.equal(field, their_field) if torch.is_tensor(field) else field == their_field
    assert_agrees(*heads_first(SHAPE, device), None, mask_mod, expected)


def test_without_full_blocks_a_new_function_runs_in_all(device):
    def every_other(b, h, i, j):
        return (j <= i) & (j % 2 == 0)

    mask = ioattn.create_block_mask(
        lambda b, h, i, j: j <= i, None, None, 200, 270, device, 64, separate_full_blocks=False
    )
    mask.mask_mod = every_other
    assert_agrees(*heads_first(SHAPE, device), None, every_other, mask)
    assert not mask.full_kv_num_blocks.any()


@pytest.mark.parametrize("size", [64, 32])
def test_lists_decide_where_the_function_runs(device, size):
    """The function hides every other key, but only in the partial blocks."""
    rows, columns = 256 // size, 256 // size
    full = coin_flips((1, 1, rows, columns), device, density=0.3)
    partial = coin_flips((1, 1, rows, columns), device, density=0.5, seed=1) & ~full

    def lists(layout):
        order = layout.int().argsort(dim=-1, descending=True).int()
        return layout.sum(dim=-1).int(), order

    mask = theirs.BlockMask.from_kv_blocks(
        *lists(partial), *lists(full), size, lambda b, h, i, j: j % 2 == 0
    )

    def meaning(b, h, i, j):
        return full[0, 0, i // size, j // size] | (
            partial[0, 0, i // size, j // size] & (j % 2 == 0)
        )

    assert_agrees(*heads_first(SHAPE._replace(queries=256, keys=256), device), None, meaning, mask)


def test_decoding_with_a_slice_of_the_mask(device):
    q, k, v = heads_first(SHAPE._replace(queries=1), device)
    position = torch.tensor(150, device=device)
    mask = ioattn.create_block_mask(lambda b, h, i, j: j <= i, None, None, 270, 270, device)[
        :, :, 1
    ]
    mask.mask_mod, mask.seq_lengths = lambda b, h, i, j: j <= i + position, (1, 270)
    assert_agrees(q, k, v, None, mask.mask_mod, mask)


def test_one_key_for_the_whole_batch(device):
    q, k, v = heads_first(SHAPE, device)
    out = ioattn.flex_attention(q, k[:1], v[:1], softcap, enable_gqa=True)
    repeated = (x[:1].repeat(2, 1, 1, 1) for x in (k, v))
    assert torch.equal(out, ioattn.flex_attention(q, *repeated, softcap, enable_gqa=True))


def test_bad_arguments():
    q, k, v = heads_first(SHAPE, "cpu")
    mask = ioattn.create_block_mask(lambda b, h, i, j: j <= i, None, None, 200, 200, "cpu")
    with pytest.raises(ValueError, match="unless enable_gqa"):
        ioattn.flex_attention(q, k, v)
    with pytest.raises(ValueError, match=r"made for the lengths \(200, 200\)"):
        ioattn.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
    with pytest.raises(ValueError, match="use return_aux alone"):
        ioattn.flex_attention(q, q, q, return_lse=True, return_aux=EVERYTHING)


def test_the_largest_scores(device):
    q, k, v = heads_first(SHAPE._replace(kv_heads=4), device)
    _, aux = ioattn.flex_attention(q, k, v, softcap, return_aux=EVERYTHING._replace(lse=False))
    expected = softcap(q.double() @ k.double().mT / 4, *[None] * 4).amax(dim=-1)
    assert aux.lse is None
    torch.testing.assert_close(aux.max_scores, expected, rtol=2e-3, atol=2e-3, check_dtype=False)


def test_gradients_are_those_of_attention(device):
    inputs, table = random_inputs(SHAPE, device), logits((32, 4), device, torch.float32)
    mask_mod = causal_documents(documents([90, 1, 179], device))
    mask = ioattn.create_block_mask(mask_mod, None, None, 200, 270, device)

    def flex(q, k, v, table):
        rows = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = ioattn.flex_attention(
            *rows, **t5(table), block_mask=mask, enable_gqa=True, return_lse=True
        )
        return out.transpose(1, 2), lse

    results = differentiate(flex, inputs, table=table)
    assert_variant_accurate(results, inputs, t5, table, mask_mod=mask_mod, anchor="start")


@pytest.mark.parametrize("printed", [False, True])
def test_a_mask_that_was_made_for_one_head_still_serves_each(printed):
    widths = torch.tensor([300, 10, 150, 1])

    def mask_mod(b, h, i, j):
        return (i - j).abs() < widths[h]

    mask = ioattn.create_block_mask(mask_mod, None, None, 200, 270, "cpu")
    if printed:
        str(mask)
    assert_agrees(*heads_first(SHAPE, "cpu"), None, mask_mod, mask)


PLACES = torch.arange(600.0).view(300, 2).sin()


def unpacking(s, b, h, i, j):
    x, y = PLACES[i]
    u, v = PLACES[i] * PLACES[j]
    return s + x * u - y * v + (PLACES[j] * 2)[..., 1]


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s * (j / 64).to(int) + (i - j).to(bool),
        lambda s, b, h, i, j: s * (j % 2).masked_fill(i > j, 2.5),
        lambda s, b, h, i, j: s + torch.div(j * 0.5, 0.1, rounding_mode="trunc") % 2,
        lambda s, b, h, i, j: s + (PLACES[i] * PLACES[j]).sum(-1, keepdim=False),
        unpacking,
    ],
    ids=["python types", "masked_fill", "trunc", "keepdim", "unpacking"],
)
def test_rarer_forms_have_pytorchs_meaning(score_mod):
    assert_agrees(*heads_first(SHAPE, "cpu"), score_mod)
