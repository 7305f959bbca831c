"""kv_lengths."""

import math
from functools import partial

import pytest
import torch

import ioattn
from accuracy import assert_accurate, assert_identical, check
from harness import Shape, each_tile, padding, random_inputs, run, slopes

AWKWARD = [0, 1, 15, 63, 64, 65, 127, 128, 129, 255, 256, 257, 299, 300]


def test_accuracy(device, dtype, causal):
    inputs = random_inputs(Shape(batch=3), device, dtype, dlse=True)
    check(inputs, causal=causal, **padding([300, 77, 190], device))


@each_tile
def test_awkward_lengths_and_nan_in_the_padding(device, causal, dim, v_dim):
    shape = Shape(len(AWKWARD), queries=140, heads=2, kv_heads=1, dim=dim, v_dim=v_dim)
    inputs = random_inputs(shape, device)
    options = {"causal": causal, "deterministic": True, **padding(AWKWARD, device)}
    expected = check(inputs, **options)
    for entry, length in enumerate(AWKWARD):
        inputs.k[entry, length:] = inputs.v[entry, length:] = math.nan
        assert not expected.dk[entry, length:].any()
        assert not expected.dv[entry, length:].any()
    assert_identical(run(inputs, **options), expected)


@pytest.mark.parametrize("anchor", ["end", "start", 40, -130])
def test_padding_does_not_move_the_anchor(device, anchor):
    q, k, v, *_ = inputs = random_inputs(Shape(batch=1), device)
    out, lse, dq, dk, dv = run(inputs, causal=True, anchor=anchor, **padding([150], device))
    position = {"end": k.shape[1] - q.shape[1], "start": 0}.get(anchor, anchor)
    cut = inputs._replace(k=k[:, :150], v=v[:, :150])
    assert_accurate((out, lse, dq, dk[:, :150], dv[:, :150]), cut, causal=True, anchor=position)


@pytest.mark.parametrize("queries", [1, 140])
def test_anchor_at_the_length(device, queries):
    inputs = random_inputs(Shape(batch=4, queries=queries), device)
    options = {"anchor": "length", **padding([300, 0, 10, 171], device)}
    check(inputs, causal=True, **options)
    assert check(inputs, window=(3, 0), **options).out[2, -1].all()
    check(inputs, alibi_slopes=slopes((2,), device), **options)


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("queries", "options", "matters"),
    [
        (1, {"window": (3, 0)}, True),
        (2, {"causal": True}, True),
        (1, {"alibi_slopes": torch.ones(2)}, True),
        (1, {"causal": True}, False),
        (2, {"window": (15, None)}, False),
        (2, {}, False),
        (16, {"causal": True}, False),
    ],
    ids=str,
)
def test_the_anchor_must_be_named_where_it_matters(how, queries, options, matters):
    qkv = random_inputs(Shape(1, queries, 16), "cpu")[:3]
    call = partial(ioattn.attention, *qkv, return_lse=True, **options, **padding([10], "cpu"))
    if how == "compiled":
        torch.compiler.reset()
        call = torch.compile(call, backend="aot_eager", fullgraph=True)
    if matters:
        with pytest.raises(ValueError, match=r'^anchor is missing.*"length".*"end"'):
            call()
    else:
        assert_identical(call(), call(anchor="end"))
    agree = torch.equal(call(anchor="end")[1], call(anchor="length")[1])
    assert agree == (not matters and queries < 16)


def test_entry_that_is_all_padding(device):
    results = check(random_inputs(Shape(), device, dlse=True), **padding([0, 300], device))
    assert (results.lse[0] == -math.inf).all()
    assert not any(x[0].any() for x in (results.out, results.dq, results.dk, results.dv))


def test_very_negative_scores(device, causal):
    """A padded key that was zeroed would score 0, and take all the weight."""
    inputs = random_inputs(Shape(queries=203, keys=203), device)
    inputs.q[..., 0], inputs.k[..., 0] = 500, -500
    check(inputs, causal=causal, centred=True, **padding([77, 192], device))


@pytest.mark.parametrize("integers", [torch.int32, torch.int64], ids=str)
def test_strided_and_expanded_lengths(device, integers):
    inputs = random_inputs(Shape(batch=3, queries=40), device)
    lengths = torch.tensor([-1, 10, -1, 200, -1, 131], dtype=integers, device=device)
    check(inputs, kv_lengths=lengths[1::2])
    check(inputs, kv_lengths=lengths[3].expand(3))


@pytest.mark.parametrize("length", [-1, 301, 2**32 + 5, -(2**63)])
def test_length_out_of_range_raises(device, monkeypatch, length):
    if device == "cuda":
        monkeypatch.setenv("IOATTN_CHECK", "1")
    inputs = random_inputs(Shape(), device)
    run(inputs, **padding([300, 0], device, torch.int64))
    with pytest.raises(ValueError, match=rf"^kv_lengths has {length} at index 1"):
        run(inputs, **padding([300, length], device, torch.int64))


@pytest.mark.gpu
def test_unchecked_bad_lengths_give_nan(monkeypatch):
    monkeypatch.delenv("IOATTN_CHECK", raising=False)
    inputs = random_inputs(Shape(batch=5), "cuda")
    results = run(inputs, **padding([77, -1, 301, 2**32 + 5, -(2**63)], "cuda", torch.int64))
    assert all(x[1:].isnan().all() for x in results)
    first = type(results)(*(x[:1] for x in results))
    assert_accurate(first, inputs.map(lambda x: x[:1]), **padding([77], "cuda"))


@pytest.mark.parametrize(
    ("lengths", "error", "cause"),
    [
        ([3, 4], TypeError, "list"),
        (torch.tensor(3), ValueError, "1 axis"),
        (torch.tensor([[3], [4]]), ValueError, "1 axis"),
        (torch.tensor([3]), ValueError, r"must be \(2\)"),
        (torch.tensor([3.0, 4.0]), ValueError, "int32 or int64"),
        (torch.tensor([True, True]), ValueError, "int32 or int64"),
        (torch.tensor([3, 4], dtype=torch.int16), ValueError, "int32 or int64"),
    ],
    ids=["list", "scalar", "matrix", "short", "float", "bool", "int16"],
)
def test_bad_lengths(lengths, error, cause):
    with pytest.raises(error, match=rf"^kv_lengths .*{cause}"):
        run(random_inputs(Shape(queries=5, keys=7), "cpu"), kv_lengths=lengths)
