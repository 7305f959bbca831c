"""ioattn.attention_varlen. The harness holds packed tokens as a batch of one."""

import math

import pytest
import torch

import ioattn
from accuracy import assert_accurate, assert_identical, check
from harness import (
    Results,
    Shape,
    dropout,
    each_tile,
    packing,
    poisoned_memory,
    random_inputs,
    random_mask,
    run,
    with_tokens,
)

QUERIES = [70, 1, 0, 129, 200, 3]
KEYS = [70, 140, 9, 64, 257, 0]


def packed_inputs(queries, keys, device, dtype=torch.bfloat16, *, spare=0, **shape):
    shape = Shape(1, sum(queries) + spare, sum(keys) + spare, **shape)
    return random_inputs(shape, device, dtype, dlse=True)


def assert_untouched(results):
    """As for tokens that attend to nothing."""
    out, lse, dq, dk, dv = map(torch.zeros_like, results)
    assert_identical(results, Results(out, lse - math.inf, dq, dk, dv))


def test_accuracy(device, dtype, causal):
    inputs = packed_inputs(QUERIES, KEYS, device, dtype)
    check(inputs, causal=causal, **packing(QUERIES, KEYS, device))


def test_shapes_of_the_results(device):
    inputs = packed_inputs(QUERIES, KEYS, device, heads=4, kv_heads=2, dim=192, v_dim=128)
    q, k, v = (x[0] for x in inputs[:3])
    options = packing(QUERIES, KEYS, device)
    offsets = options.values()
    out, lse = ioattn.attention_varlen(q, k, v, *offsets, return_lse=True)
    assert (out.shape, lse.shape) == ((len(q), 4, 128), (4, len(q)))
    assert out.is_contiguous()
    alone = ioattn.attention_varlen(q, k, v, *offsets)
    assert_accurate(Results(alone[None], None, None, None, None), inputs, **options)
    # Without an LSE, the CPU gives sequences of few queries to another kernel.
    lengths = torch.tensor(QUERIES)
    same_kernel = (lengths > 8).repeat_interleave(lengths) | (device == "cuda")
    assert torch.equal(alone[same_kernel], out[same_kernel])


@pytest.mark.parametrize("anchor", ["start", 30, -65, 2**40])
def test_each_sequence_has_its_own_anchor(device, anchor):
    inputs = packed_inputs(QUERIES, KEYS, device)
    check(inputs, causal=True, anchor=anchor, **packing(QUERIES, KEYS, device))


def test_sequences_count_as_batch_entries_in_masks_and_dropout(device):
    inputs = random_inputs(Shape(batch=3, queries=150, keys=170), device)
    mask = random_mask(150, 170, 32, device, planes=(3, 2))
    options = {"block_mask": mask, **dropout(0.4, device)}
    packed = inputs.map(lambda x: x.flatten(0, 1)[None])
    out, _, *gradients = run(packed, **options, **packing([150] * 3, [170] * 3, device))
    out, dq, dk, dv = (x[0].unflatten(0, (3, -1)) for x in (out, *gradients))
    assert_accurate((out, None, dq, dk, dv), inputs, **options)


@each_tile
def test_nan_in_the_neighbouring_sequences(device, causal, dim, v_dim):
    queries, keys = [33, 70, 5, 128, 64, 131, 9], [40, 61, 3, 128, 7, 193, 70]
    inputs = packed_inputs(queries, keys, device, kv_heads=1, dim=dim, v_dim=v_dim)
    options = {"causal": causal, "deterministic": True, **packing(queries, keys, device)}
    expected = check(inputs, **options)
    odd = torch.arange(7) % 2 == 1
    rows, columns = (odd.repeat_interleave(torch.tensor(x)).to(device) for x in (queries, keys))
    inputs.q[:, ~rows] = inputs.dout[:, ~rows] = inputs.dlse[..., ~rows] = math.nan
    inputs.k[:, ~columns] = inputs.v[:, ~columns] = math.nan
    results = run(inputs, **options)
    assert_identical(with_tokens(results, rows, columns), with_tokens(expected, rows, columns))


def test_empty_sequences(device, causal):
    queries, keys = [0, 1208, 840, 0], [2538, 1742, 840, 3072]
    if device == "cpu":
        queries, keys = ([n // 4 for n in lengths] for lengths in (queries, keys))
    inputs = packed_inputs(queries, keys, device, heads=1)
    results = check(inputs, causal=causal, **packing(queries, keys, device))
    for unseen in [slice(keys[0]), slice(sum(keys[:3]), None)]:
        assert_untouched(with_tokens(results, slice(0), unseen))


@pytest.mark.parametrize(("first", "last"), [(0, 2), (5, 0), (150, 300)])
def test_tokens_in_no_sequence(device, first, last):
    lengths = [400, 44, 500]
    inputs = packed_inputs(lengths, lengths, device, spare=first + last, heads=1)
    options = {"deterministic": True, **packing(lengths, lengths, device, first=first)}
    expected = check(inputs, **options)
    for outside in [slice(first), slice(first + 944, None)]:
        assert_untouched(with_tokens(expected, outside, outside))
        for tensor in (*inputs[:4], inputs.dlse.mT):
            tensor[:, outside] = math.nan
    assert_identical(run(inputs, **options), expected)


@pytest.mark.parametrize(
    ("queries", "keys", "spare"),
    [([], [], 0), ([], [], 40), ([0, 0], [0, 0], 0), ([0, 0], [30, 5], 0), ([30, 5], [0, 0], 0)],
    ids=str,
)
def test_nothing_to_attend_to(device, queries, keys, spare):
    inputs = packed_inputs(queries, keys, device, spare=spare)
    with poisoned_memory():
        assert_untouched(run(inputs, **packing(queries, keys, device)))


def test_very_negative_scores(device, causal):
    inputs = packed_inputs(QUERIES, KEYS, device)._replace(dlse=None)
    inputs.q[..., 0], inputs.k[..., 0] = 500, -500
    check(inputs, causal=causal, centred=True, **packing(QUERIES, KEYS, device))


def test_strided_offsets_of_either_width(device):
    inputs = packed_inputs(QUERIES, KEYS, device)
    narrow = torch.stack([*packing(QUERIES, KEYS, device).values()], dim=1)
    for q_table, k_table in [(narrow, narrow.long()), (narrow.long(), narrow)]:
        check(inputs, cu_seqlens_q=q_table[:, 0], cu_seqlens_k=k_table[:, 1])


@pytest.mark.parametrize("layout", ["fused", "heads-first", "misaligned"])
def test_layouts(device, layout):
    move = {
        "fused": lambda x: torch.stack([x, x * math.nan], dim=2)[:, :, 0],
        "heads-first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    }[layout]
    inputs = packed_inputs(QUERIES, KEYS, device)
    options = {"deterministic": True, **packing(QUERIES, KEYS, device)}
    assert_identical(run(inputs.map(move), **options), run(inputs, **options))


@pytest.mark.usefixtures("much_memory")
def test_80_000_sequences(device):
    count, dim = 80_000, 64 if device == "cuda" else 8
    inputs = random_inputs(Shape(count, 16, 16, heads=1, dim=dim), device)
    packed = inputs.map(lambda x: x.flatten(0, 1)[None])
    with poisoned_memory():
        results = run(packed, causal=True, **packing([16] * count, [16] * count, device))
    assert all(x.isfinite().all() for x in results)
    sample = torch.arange(count - 1, -1, -37, device=device)
    out, dq, dk, dv = (x.view(inputs.q.shape)[sample] for x in (results.out, *results[2:]))
    lse = results.lse.view(count, 1, 16)[sample]
    assert_accurate((out, lse, dq, dk, dv), inputs.map(lambda x: x[sample]), causal=True)


def test_many_sequences_most_of_them_empty(device):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(-100, 20, (2, 2100), generator=generator).clamp(min=0)
    lengths[1] = torch.where(lengths[1] % 2 == 0, lengths[0], lengths[1])
    queries, keys = (lengths if device == "cuda" else lengths // 3).tolist()
    check(packed_inputs(queries, keys, device, heads=1), **packing(queries, keys, device))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
def test_many_tokens_with_a_wide_stride():
    lengths = [1000] * 411
    inputs = packed_inputs(lengths, lengths, "cuda", heads=1)
    options = {"deterministic": True, **packing(lengths, lengths, "cuda")}
    wide = inputs.dout.new_empty(1, 411_000, 9728 // 64, 64)[:, :, -1:].copy_(inputs.dout)
    assert_identical(run(inputs._replace(dout=wide), **options), run(inputs, **options))


BAD_OFFSETS = {
    "falling": [0, 200, 100, 300],
    "negative": [-1, 100, 200, 300],
    "past-the-end": [0, 100, 200, 301],
    "past-32-bits": [0, 100, 2**32 + 200, 2**32 + 300],
    "extreme": [-(2**63), 2**63 - 1, -(2**63), 2**63 - 1],
}


def with_bad_offsets(name, kind, device):
    bad = {name: torch.tensor(BAD_OFFSETS[kind], device=device)}
    options = packing([100] * 3, [100] * 3, device) | bad
    with poisoned_memory():
        return run(packed_inputs([300], [300], device), **options)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("kind", BAD_OFFSETS)
def test_bad_offsets_raise(device, monkeypatch, name, kind):
    if device == "cuda":
        monkeypatch.setenv("IOATTN_CHECK", "1")
    with pytest.raises(ValueError, match=rf"^{name} has .* at index"):
        with_bad_offsets(name, kind, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("kind", BAD_OFFSETS)
def test_unchecked_bad_offsets_give_nan_from_there_on(monkeypatch, name, kind):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    results = with_bad_offsets(name, kind, "cuda")
    served = {"falling": 1, "past-the-end": 2, "past-32-bits": 1}.get(kind, 0)
    ends = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], 100 * served)
    ends[name] = BAD_OFFSETS[kind][served] if served else 0
    assert all(x.isfinite().all() for x in with_tokens(results, *map(slice, ends.values())))
    rest = with_tokens(results, *(slice(end, None) for end in ends.values()))
    assert all(x.isnan().all() for x in rest)


def test_block_mask_must_cover_every_sequence(device, monkeypatch):
    monkeypatch.setenv("IOATTN_CHECK", "1")
    inputs, options = packed_inputs(QUERIES, KEYS, device), packing(QUERIES, KEYS, device)
    check(inputs, block_mask=random_mask(1000, 1000, 64, device), **options)
    with pytest.raises(ValueError, match=r"^block_mask covers .* sequence 4"):
        run(inputs, block_mask=random_mask(200, 256, 64, device), **options)


@pytest.mark.parametrize(
    ("name", "value", "error", "cause"),
    [
        ("q", torch.zeros(1, 5, 2, 8), ValueError, "3 axes"),
        ("v", torch.zeros(5, 16), ValueError, "3 axes"),
        ("cu_seqlens_q", None, TypeError, "NoneType"),
        ("cu_seqlens_k", [0, 5], TypeError, "list"),
        ("cu_seqlens_q", torch.tensor([0.0, 5.0]), ValueError, "int32 or int64"),
        ("cu_seqlens_q", torch.tensor([[0, 5]]), ValueError, "1 axis"),
        ("cu_seqlens_q", torch.zeros(0, dtype=torch.int32), ValueError, "from 1"),
        ("cu_seqlens_k", torch.tensor([0, 2, 5]), ValueError, r"must be \(2\)"),
        ("kv_lengths", torch.tensor([5]), ValueError, "packed"),
        ("max_seqlen_q", 5, TypeError, "not an option"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_argument(name, value, error, cause):
    arguments = dict.fromkeys("qkv", torch.zeros(5, 2, 8)) | packing([5], [5], "cpu")
    with pytest.raises(error, match=rf"^{name} .*{cause}"):
        ioattn.attention_varlen(**arguments | {name: value})


@pytest.mark.gpu
def test_unchecked_bad_offsets_spare_the_weights_before_them(monkeypatch):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    q, k, *_ = packed_inputs([100], [100], "cuda")
    offsets = torch.tensor([0, 60, 30, 100], device="cuda")
    weights = ioattn.attention_weights(q[0], k[0], cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert torch.equal(weights[:, :60, :60], ioattn.attention_weights(q[:, :60], k[:, :60])[0])
    assert weights[:, 60:, 60:].isnan().all()
