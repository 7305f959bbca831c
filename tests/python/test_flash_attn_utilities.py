"""flash_attn's bert_padding and rotary embedding."""

import pytest
import torch

from accuracy import assert_no_faults, fault, largest
from cache_harness import rotary_tables, rotated
from ioattn.compat.flash_attn import bert_padding
from ioattn.compat.flash_attn.layers.rotary import apply_rotary_emb


def test_unpad_and_pad(device):
    x = torch.randn(3, 4, 2, 5, device=device, requires_grad=True)
    used = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 0]], device=device)
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]], device=device)
    tokens, indices, offsets, longest, counts = bert_padding.unpad_input(x, used, unused)
    kept = (used + unused).bool()
    assert torch.equal(tokens, x[kept])
    assert (indices.tolist(), indices.dtype) == ([1, 2, 3, 8, 10], torch.int64)
    assert (offsets.tolist(), offsets.dtype) == ([0, 3, 3, 5], torch.int32)
    assert (longest, type(longest)) == (3, int)
    assert (counts.tolist(), counts.dtype) == ([2, 0, 2], torch.int32)
    assert bert_padding.unpad_input(x, used.bool())[2].tolist() == [0, 2, 2, 4]

    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * kept[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)


def test_unpad_concatenated_sequences(device):
    x = torch.randn(2, 5, 3, device=device)
    lengths = torch.tensor([[1, 2, 0, 0, 0], [5, 0, 0, 0, 0]], device=device)
    tokens, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    assert torch.equal(tokens, torch.cat([x[0, :3], x[1]]))
    assert indices.tolist() == [0, 1, 2, 5, 6, 7, 8, 9]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 3, 8], torch.int32, 5)


def test_residual_adds_both_gradients():
    x = torch.zeros(3, 1, requires_grad=True)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2]))
    (2 * rows.sum() + residual.sum()).backward()
    assert x.grad.tolist() == [[1], [1], [3]]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("firsts", [3, [4, 0, 9]], ids=["integer", "tensor"])
def test_rotary(device, firsts, packed, inplace, interleaved):
    generator = torch.Generator().manual_seed(0)
    x, dout = torch.randn(2, 15, 2, 12, generator=generator).bfloat16()
    rotary = rotary_tables(12, 6 if interleaved else 4, torch.bfloat16, interleaved)
    lengths = [7, 0, 6] if packed else [5, 5, 5]
    starts = [firsts] * 3 if isinstance(firsts, int) else firsts
    positions = [p for s, n in zip(starts, lengths, strict=True) for p in range(s, s + n)]
    # A token beyond the tables, or in no sequence, is not turned.
    positions = torch.tensor([12, *positions, 12] if packed else positions)
    turned = (positions < 12)[:, None, None]

    def exact(values, sign):
        tables = rotary._replace(sin=sign * rotary.sin)
        return rotated(values, positions.clamp(max=11), tables).where(turned, values)

    shape = x.shape if packed else (3, 5, 2, 12)
    leaf = x.view(shape).to(device, copy=True).requires_grad_()
    out = apply_rotary_emb(
        leaf,
        rotary.cos.to(device),
        rotary.sin.to(device),
        interleaved,
        inplace,
        firsts if isinstance(firsts, int) else torch.tensor(firsts, device=device),
        torch.tensor([1, 8, 8, 14], dtype=torch.int32, device=device) if packed else None,
        7 if packed else None,
    )
    out.backward(dout.view(shape).to(device))
    assert out.dtype == x.dtype
    assert torch.equal(leaf, out if inplace else x.view(shape).to(device))
    half_unit = torch.finfo(x.dtype).eps / 2
    assert_no_faults(
        fault(name, actual.cpu().reshape(x.shape), expected, half_unit * largest(expected))
        for name, actual, expected in [
            ("out", out, exact(x, 1)),
            ("dx", leaf.grad, exact(dout, -1)),
        ]
    )


def test_rotary_in_place_without_a_gradient_returns_its_input():
    x, (cos, sin, _) = torch.randn(1, 3, 2, 8), rotary_tables(3, 4)
    expected = apply_rotary_emb(x, cos, sin)
    assert apply_rotary_emb(x, cos, sin, inplace=True) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": torch.zeros(3, 2, 8)}, "^x has shape"),
        ({"x": torch.zeros(1, 3, 2, 6)}, "^cos has 4 pairs"),
        ({"sin": torch.zeros(3, 2)}, "^sin has shape"),
        ({"seqlen_offsets": 1}, "^cos has 3 positions"),
        ({"seqlen_offsets": -1}, "^seqlen_offsets is -1"),
        ({"seqlen_offsets": torch.tensor([0, 0])}, "^seqlen_offsets has 2"),
    ],
)
def test_rotary_errors(options, message):
    valid = {"x": torch.zeros(1, 3, 2, 8), "cos": torch.zeros(3, 4), "sin": torch.zeros(3, 4)}
    with pytest.raises(RuntimeError, match=message):
        apply_rotary_emb(**valid | options)
