"""The body of the differentiable functions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ioattn._api.attention import attention, attention_varlen
from ioattn._ops.gradients import unpacked
from ioattn._ops.options import Keywords
from ioattn.compat.flash_attn import _attend
from ioattn.compat.flash_attn._conventions import with_empty_rows_at
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn._sequences import Sequences
from ioattn.compat.flash_attn_3._options import DESCALE_WORDS, Descales, has_8_bits
from ioattn.compat.flash_attn_3._sequences import Lengths, packed, sequences_of


def attend(
    inputs: Sequence[Tensor],
    sequences: Sequences | None,
    scales: Descales,
    options: Keywords,
    with_lse: bool,
    out: Tensor | None = None,
) -> Any:
    """`inputs` is (qkv,) or (q, k, v)."""
    if scales or has_8_bits(inputs[0]):
        return _attend_in_8_bits(inputs, sequences, scales, options, with_lse, out)
    result = _attend.attend(inputs, sequences, options, with_lse, out)
    return (result[0], with_empty_rows_at(-math.inf, result[1])) if with_lse else result


def attend_within(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    scales: Descales,
    options: Keywords,
    with_lse: bool,
    out: Tensor | None = None,
) -> Any:
    """It writes to `out`, unless it has to pack the queries."""
    if not lengths.are_given():
        return attend((q, k, v), None, scales, options, with_lse, out)
    of_q, of_k = lengths[:2]
    if lengths.seqused_q is not None or lengths.seqused_k is not None:
        scales = {name: _for_each_part(x) for name, x in scales.items()}
    inputs = packed("q", q, of_q), packed("k", k, of_k), packed("v", v, of_k)
    if of_q is not None:
        return attend(inputs, sequences_of(q, k, lengths), scales, options, with_lse, out)
    result = attend(inputs, sequences_of(q, k, lengths), scales, options, with_lse)
    out = torch.unflatten(result[0] if with_lse else result, 0, q.shape[:2])
    return (out, torch.unflatten(result[1], 1, q.shape[:2]).transpose(0, 1)) if with_lse else out


def _for_each_part(scale: Tensor) -> Tensor:
    """`sequences_of` makes three sequences of each."""
    varies = isinstance(scale, Tensor) and scale.dim() == 2 and len(scale) > 1
    return scale.repeat_interleave(3, 0) if varies else scale


@reworded(**DESCALE_WORDS)
def _attend_in_8_bits(
    inputs: Sequence[Tensor],
    sequences: Sequences | None,
    scales: Descales,
    options: Keywords,
    with_lse: bool,
    out: Tensor | None,
) -> Any:
    q, k, v = inputs if len(inputs) == 3 else unpacked(_attend.packed_inputs(inputs, sequences))
    keywords: Any = {**options, **scales, "return_lse": bool(with_lse), "out": out}
    if sequences is None:
        return attention(q, k, v, **keywords)
    return attention_varlen(q, k, v, sequences.cu_seqlens_q, sequences.cu_seqlens_k, **keywords)
