"""What FlopCounterMode counts for the operators.

As for PyTorch's own attention, every product of a sequence's queries and keys counts, whatever the
masks hide.
"""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ioattn._ops.cache_pass import unpack
from ioattn._ops.float8 import SCALES
from ioattn._ops.options import Options
from ioattn._ops.passes import LEARNED
from ioattn._ops.schema import unflatten
from ioattn._ops.tangents import has_two_directions, options_among


def register_flop_formulas() -> None:
    operators = torch.ops.ioattn
    formulas: dict[str, Any] = {
        "attention": _forward,
        "attention_extended": _forward,
        "attention_float8": _float8,
        "attention_backward": partial(_backward, 2),
        "attention_extended_backward": partial(_backward, len(LEARNED)),
        "attention_tangent": _tangent,
        "attention_backward_tangent": _second_derivative,
    }
    for name in ("attention_with_cache", "append_and_attend"):
        formulas[name] = formulas[f"{name}_extended"] = _with_cache
    for name, formula in formulas.items():
        register_flop_formula(getattr(operators, name), get_raw=True)(formula)


def _forward(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: object) -> int:
    return 2 * _scores(q, k, unflatten(others[2:])) * (q.shape[-1] + v.shape[-1])


def _float8(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: object) -> int:
    return _forward(q, k, v, *others[len(SCALES) + 1 :], out_val=out_val)


def _backward(flags: int, q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: object) -> int:
    """The products are the scores again, dq and dk, and then the weights' gradient and dv."""
    return 2 * _scores(q, k, unflatten(others[5 + flags :])) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _tangent(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: object) -> int:
    """The scores take one product and their tangents two, as does the output's tangent."""
    if has_two_directions((q, k, v, *others)):
        return _second_derivative(q, k, v, *others, out_val=out_val)
    return 2 * _scores(q, k, options_among(others)) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _second_derivative(q: Tensor, k: Tensor, v: Tensor, *others: Any, out_val: object) -> int:
    return 2 * _scores(q, k, options_among(others)) * (7 * q.shape[-1] + 3 * v.shape[-1])


def _with_cache(q: Tensor, *others: Any, out_val: object) -> int:
    cache, options, _, _ = unpack(others)
    offsets, starts = options.get("cu_seqlens_q"), cache.cache_starts
    if _hold_values(offsets, starts, cache.cache_lengths):
        used = cache.cache_lengths.tolist()
        queries = [q.shape[1]] * len(used) if offsets is None else _lengths(offsets)
        firsts = [0] * len(used) if starts is None else starts.tolist()
        pairs = 0
        for count, first, length in zip(queries, firsts, used, strict=True):
            new = 0 if cache.new_k is None else cache.new_k.shape[1] if offsets is None else count
            pairs += 0 if length < 0 else count * max(length + new - first, 0)
    else:  # Every row may be full.
        pages = 1 if cache.page_table is None else cache.page_table.shape[1]
        pairs = _tokens(q) * pages * cache.k_cache.shape[1]
    return 2 * pairs * q.shape[-2] * (q.shape[-1] + cache.v_cache.shape[-1])


def _scores(q: Tensor, k: Tensor, options: Options) -> int:
    """Where the offsets are unknown, one sequence may hold all of the packed tokens."""
    queries, keys = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    if queries is None or keys is None or not _hold_values(queries, keys):
        return _tokens(q) * k.shape[-3] * q.shape[-2]
    lengths = zip(_lengths(queries), _lengths(keys), strict=True)
    return sum(rows * columns for rows, columns in lengths) * q.shape[-2]


def _tokens(q: Tensor) -> int:
    return q.shape[0] * q.shape[1] if q.dim() == 4 else q.shape[0]


def _lengths(offsets: Tensor) -> Iterable[int]:
    return (max(end - begin, 0) for begin, end in pairwise(offsets.tolist()))


def _hold_values(*tensors: Tensor | None) -> bool:
    """Meta tensors do not, nor do the subclasses that stand for tensors in a trace."""
    return all(x is None or (type(x) is Tensor and not x.is_meta) for x in tensors)
