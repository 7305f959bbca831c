"""The two passes on tensors from PyTorch's allocator, directly or as operators."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ioattn._native import _core
from ioattn._ops.arguments import accumulator_of, allocate, allocate_unless_small, shape_of
from ioattn._ops.destination import copied_to, refuse_overlap
from ioattn._ops.operators import Results, define, expect_alike, or_empty
from ioattn._ops.options import CAPTURED, Options, rank_of
from ioattn._ops.schema import (
    OPTION_COUNT,
    OPTIONS_SCHEMA,
    flatten,
    is_extended,
    unflatten,
    with_extensions,
)
from ioattn._ops.shards import refuse_dtensors
from ioattn._ops.vmap import within_the_batch
from ioattn._torch import dispatched

#: The options that can get a gradient.
LEARNED = "bias", "sinks", *CAPTURED["score_mod"]
#: The output, the LSE, its rest, and the rows' largest scores.
Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def new_outputs(
    q: Tensor,
    v: Tensor,
    options: Options,
    with_lse: bool,
    with_rest: bool = False,
    out: Tensor | None = None,
) -> Outputs:
    """`v` may be a cache. An `out` that is given takes the place of a new one.

    PyTorch parses sizes a microsecond sooner one by one than as a tuple.
    """
    v_dim = v.shape[-1] if v.dim() else 0
    if "cu_seqlens_q" in options:
        tokens, heads, _ = shape_of(q, 3)
        out = q.new_empty(tokens, heads, v_dim) if out is None else out
        lse_shape = [heads, tokens]
    else:
        batch, queries, heads, _ = shape_of(q, 4)
        if "heads_first" in options:
            queries, heads = heads, queries
        if "out_heads_first" in options:
            strides = queries * heads * v_dim, v_dim, heads * v_dim, 1
            out = q.new_empty_strided((batch, heads, queries, v_dim), strides)
        elif out is None:
            out = q.new_empty(batch, queries, heads, v_dim)
        lse_shape = [batch, heads, queries]
    largest = q.new_empty(*lse_shape, dtype=accumulator_of(q)) if "return_max" in options else None
    if not with_lse:
        return out, None, None, largest
    lse = q.new_empty(*lse_shape, dtype=accumulator_of(q))
    return out, lse, torch.empty_like(lse) if with_rest else None, largest


def forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, with_lse: bool, with_rest: bool = False
) -> Outputs:
    if dispatched() or q.is_meta:
        return dispatch_forward(call_operator, q, k, v, options, with_lse, with_rest)
    return run_forward(q, k, v, options, with_lse, with_rest)


def forward_into(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, options: Options, with_lse: bool
) -> Outputs:
    if dispatched() or q.is_meta:
        result, lse, _, largest = forward(q, k, v, options, with_lse)
        return copied_to(out, result), lse, None, largest
    refuse_overlap(out, {"q": q, "k": k, "v": v, **options})
    outputs = run_forward(q, k, v, options, with_lse, out=out)
    increment_version(out)
    return outputs


def run_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    with_lse: bool,
    with_rest: bool = False,
    out: Tensor | None = None,
) -> Outputs:
    out, lse, rest, largest = outputs = new_outputs(q, v, options, with_lse, with_rest, out)
    try:
        prepared = with_prepared_blocks(options)
        _core.forward(q, k, v, out, lse, prepared, allocate_unless_small, rest, largest)
    except ValueError:
        refuse_dtensors({"k": k, "v": v, "out": out, **options})
        raise
    return outputs


def call_operator(*arguments: Any) -> Results:
    """The forward operator that takes these arguments."""
    extended = len(arguments) > 5 + OPTION_COUNT
    results: Results = forward_operators[int(extended)](*arguments)
    return results


def dispatch_forward(
    operator: Callable[..., Results],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    with_lse: bool,
    with_rest: bool,
) -> Outputs:
    """The operators know one order of axes, so any other is transposed here."""
    inputs = turned(options, "heads_first", q, k, v)
    out, lse, rest, *more = operator(*inputs, with_lse, with_rest, *flatten(options))
    (out,) = turned(options, "out_heads_first", out)
    return (
        out,
        lse if with_lse else None,
        rest if with_lse and with_rest else None,
        more[0] if "return_max" in options else None,
    )


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    options: Options,
    *,
    dlse: Tensor | None = None,
    rest: Tensor | None = None,
    wanted: Collection[str] = (),
    into: Sequence[Tensor] | None = None,
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    """dq, dk and dv, perhaps `into` the caller's tensors, and the `wanted` options' gradients."""
    if not (dispatched() or q.is_meta):
        gradients = into or _like(q, k, v), _learned(options, wanted) if wanted else {}
        _run_backward((q, k, v, out, lse, dout, dlse, rest), options, *gradients)
        return gradients
    inputs = turned(options, "heads_first", q, k, v)
    out, dout = turned(options, "out_heads_first", out, dout)
    extended = is_extended(options)
    flags = [name in wanted for name in LEARNED[: len(LEARNED) if extended else 2]]
    arguments = *inputs, out, lse, dout, dlse, rest, *flags, *flatten(options)
    dq, dk, dv, *others = backward_operators[int(extended)](*arguments)
    qkv = turned(options, "heads_first", dq, dk, dv)
    if into is not None:
        qkv = [to.copy_(gradient) for to, gradient in zip(into, qkv, strict=True)]
    return qkv, {name: x for name, x in zip(LEARNED, others, strict=False) if name in wanted}


def with_prepared_blocks(options: Options) -> Options:
    """An exported program holds a block mask's layout alone."""
    if "blocks" not in options or "prepared" in options or "sparse_shape" in options:
        return options
    block_size = options["query_block"], options["key_block"]
    options = {**options, "prepared": _core.prepare(options["blocks"], block_size, allocate)}
    if "full_blocks" in options:
        options["full_prepared"] = _core.prepare(options["full_blocks"], block_size, allocate)
    return options


def turned(options: Options, layout: str, *tensors: Tensor) -> list[Tensor]:
    """Exchanges the heads and the length, if the options have that `layout`."""
    return [tensor.transpose(1, 2) if layout in options else tensor for tensor in tensors]


def new_gradients(
    q: Tensor, k: Tensor, v: Tensor, options: Options, wanted: Collection[str]
) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
    return _like(q, k, v), _learned(options, wanted)


def _like(q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _learned(options: Any, wanted: Collection[str]) -> dict[str, Tensor]:
    """Room for the gradients. Those of captured tensors are contiguous."""
    return {
        name: torch.empty_like(x) if name in ("bias", "sinks") else x.new_empty(x.shape)
        for name in LEARNED
        if name in wanted and (x := options.get(name)) is not None
    }


def _run_backward(
    tensors: tuple[Any, ...], options: Options, qkv: Sequence[Tensor], learned: dict[str, Tensor]
) -> None:
    q, k, v, out, lse, dout, dlse, rest = tensors
    dq, dk, dv = qkv
    options = with_prepared_blocks(options)
    others: tuple[Any, ...] = ()
    if learned:
        captured = tuple(learned.get(name) for name in CAPTURED["score_mod"] if name in options)
        others = learned.get("bias"), learned.get("sinks"), captured
    _core.backward(q, k, v, out, lse, dout, dlse, dq, dk, dv, options, allocate, rest, *others)


def _forward_kernel(runs: bool, count: int, *arguments: Any) -> Results:
    """It has `count` results."""
    q, k, v, with_lse, with_rest, *flat = arguments
    options = unflatten(flat)
    if runs:
        return or_empty(q, run_forward(q, k, v, options, with_lse, with_rest)[:count])
    expect_alike(rank_of(options), q, rank_of(options), k=k, v=v)
    return or_empty(q, new_outputs(q, v, options, with_lse, with_rest)[:count])


def _backward_kernel(runs: bool, names: Sequence[str], *arguments: Any) -> Results:
    """After its eight tensors it has a flag for each of `names`, and as many further results."""
    tensors, flags, flat = arguments[:8], arguments[8 : 8 + len(names)], arguments[8 + len(names) :]
    options = unflatten(flat)
    q, k, v = tensors[:3]
    qkv, learned = new_gradients(q, k, v, options, list(compress(names, flags)))
    if runs:
        _run_backward(tensors, options, qkv, learned)
    return or_empty(qkv[0], (*qkv, *map(learned.get, names)))


def _define_passes(suffix: str, options: str, outputs: int, learned: Sequence[str]) -> Any:
    forward = define(
        f"attention{suffix}",
        f"(Tensor q, Tensor k, Tensor v, bool with_lse, bool with_rest, {options})",
        outputs,
        partial(_forward_kernel, True, outputs),
        partial(_forward_kernel, False, outputs),
    )
    flags = ", ".join(f"bool with_d{name}" for name in learned)
    backward = define(
        f"attention{suffix}_backward",
        "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse,"
        f" Tensor? rest, {flags}, {options})",
        3 + len(learned),
        partial(_backward_kernel, True, learned),
        partial(_backward_kernel, False, learned),
    )
    forward.register_vmap(partial(within_the_batch, forward, 3, 2, False))
    backward.register_vmap(partial(within_the_batch, backward, 8, len(learned), True))
    return forward, backward


#: Each is a pair: the plain operator, and the extended one.
forward_operators, backward_operators = zip(
    _define_passes("", OPTIONS_SCHEMA, 3, LEARNED[:2]),
    _define_passes("_extended", with_extensions(OPTIONS_SCHEMA), 4, LEARNED),
    strict=True,
)
