"""Rotary embedding, as in flash_attn.layers.rotary."""

import torch
from torch import Tensor

from ioattn._arguments import accumulator_of, integer
from ioattn.compat.flash_attn._conventions import Length, tensor_of_rank
from ioattn.compat.flash_attn._errors import reworded

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Length | None = None,
) -> Tensor:
    """Turns each pair of channels (a, b) into (a cos - b sin, a sin + b cos), rounding once.

    Args:
        x: (batch, length, heads, dim), or with cu_seqlens (tokens, heads, dim).
        cos, sin: (positions, pairs). They get no gradient. Channels from 2 * pairs on are left
            alone, and so are tokens that a tensor's offsets put beyond the tables.
        interleaved: Pair c is channels 2c and 2c + 1, in place of c and c + pairs.
        inplace: Also writes the result to x. Differentiate through the result, not through x.
        seqlen_offsets: The position of each sequence's first token: one integer, or (batch,).
        cu_seqlens: (sequences + 1,) offsets. Tokens in no sequence are left alone.
        max_seqlen: The longest length. An integer is checked against the tables.
    """
    cos, sin = _angles(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen)
    pairs = cos.shape[-1]
    turning = x[..., : 2 * pairs].to(cos.dtype)
    if interleaved:
        a, b = turning[..., ::2], turning[..., 1::2]
    else:
        a, b = turning[..., :pairs], turning[..., pairs:]
    halves = [(a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)]
    result = torch.stack(halves, dim=-1 if interleaved else -2).flatten(-2)
    if 2 * pairs < x.shape[-1]:
        result = torch.cat([result, x[..., 2 * pairs :]], dim=-1)
    if not inplace:
        return result
    if not result.requires_grad or torch.compiler.is_compiling():
        return x.copy_(result)
    # flash_attn writes unseen by autograd, and so allows a leaf or one of unbind's views.
    x.data.copy_(result.detach())
    return result


apply_rotary_emb_func = apply_rotary_emb


@reworded()
def _angles(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    first: int | Tensor,
    cu_seqlens: Tensor | None,
    longest: Length | None,
) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines, which broadcast over x's heads."""
    if cu_seqlens is None:
        count, longest = tensor_of_rank("x", x, "batch", "length", "heads", "dim").shape[:2]
    else:
        tensor_of_rank("x", x, "tokens", "heads", "dim")
        count = tensor_of_rank("cu_seqlens", cu_seqlens, "sequences + 1").shape[0] - 1
    rows, pairs = tensor_of_rank("cos", cos, "positions", "pairs").shape
    if tensor_of_rank("sin", sin, "positions", "pairs").shape != cos.shape:
        raise ValueError(f"sin has shape {tuple(sin.shape)}; it must be cos's, {tuple(cos.shape)}")
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos has {pairs} pairs of channels, but x has {x.shape[-1]} channels")
    if isinstance(first, Tensor):
        if tensor_of_rank("seqlen_offsets", first, "batch").shape[0] != count:
            raise ValueError(f"seqlen_offsets has {first.shape[0]} values; it must have {count}")
    elif integer("seqlen_offsets", first, "an integer or a tensor") < 0:
        raise ValueError(f"seqlen_offsets is {first}; it must not be negative")
    known = longest if isinstance(longest, int) else 0
    needed = known if isinstance(first, Tensor) else known + first
    if needed > rows:
        raise ValueError(f"cos has {rows} positions, but x and seqlen_offsets need {needed}")

    cos, sin = cos.detach()[:, None], sin.detach()[:, None]
    if cu_seqlens is None and not isinstance(first, Tensor):
        cos, sin = cos[first:needed], sin[first:needed]
    else:
        positions = _positions(x, first, cu_seqlens)
        taken = positions.clamp(0, rows - 1)
        within = (positions == taken)[..., None, None]
        cos, sin = cos[taken].where(within, 1), sin[taken].where(within, 0)
    return cos.to(accumulator_of(x)), sin.to(accumulator_of(x))


def _positions(x: Tensor, first: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """That of a packed token in no sequence is -1."""
    token = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return token + torch.as_tensor(first)[:, None]
    # Sequences count from 1 here. The first and the last entries are for the tokens in none.
    sequence = torch.searchsorted(cu_seqlens.contiguous(), token, right=True)
    shifts = torch.nn.functional.pad(first - cu_seqlens[:-1], (1, 1))
    inside = (sequence > 0) & (sequence < cu_seqlens.shape[0])
    return (token + shifts[sequence]).where(inside, -1)
