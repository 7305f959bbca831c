"""The body of the differentiable functions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ioattn._ops.options import Keywords
from ioattn.compat.flash_attn import _attend
from ioattn.compat.flash_attn._conventions import with_empty_rows_at
from ioattn.compat.flash_attn._sequences import Sequences
from ioattn.compat.flash_attn_3._sequences import Lengths, packed, sequences_of


def attend(
    inputs: Sequence[Tensor],
    sequences: Sequences | None,
    options: Keywords,
    with_lse: bool,
    out: Tensor | None = None,
) -> Any:
    """`inputs` is (qkv,) or (q, k, v)."""
    result = _attend.attend(inputs, sequences, options, with_lse, out)
    return (result[0], with_empty_rows_at(-math.inf, result[1])) if with_lse else result


def attend_within(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    options: Keywords,
    with_lse: bool,
    out: Tensor | None = None,
) -> Any:
    """It writes to `out`, unless it has to pack the queries."""
    if not lengths.are_given():
        return attend((q, k, v), None, options, with_lse, out)
    of_q, of_k = lengths[:2]
    inputs = packed("q", q, of_q), packed("k", k, of_k), packed("v", v, of_k)
    if of_q is not None:
        return attend(inputs, sequences_of(q, k, lengths), options, with_lse, out)
    result = attend(inputs, sequences_of(q, k, lengths), options, with_lse)
    out = torch.unflatten(result[0] if with_lse else result, 0, q.shape[:2])
    return (out, torch.unflatten(result[1], 1, q.shape[:2]).transpose(0, 1)) if with_lse else out
