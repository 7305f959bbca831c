"""The forward pass in 8 bits, directly or as an operator. It has no derivative."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ioattn._ops import passes
from ioattn._ops.arguments import number, plain_tensor
from ioattn._ops.autograd import refuse_gradients
from ioattn._ops.destination import copied_to, destination
from ioattn._ops.eager import results
from ioattn._ops.operators import Results, define, expect_alike, or_empty, slice_by_slice
from ioattn._ops.options import Options, rank_of
from ioattn._ops.schema import OPTIONS_SCHEMA, flatten, unflatten, with_extensions
from ioattn._ops.shards import Shards, axes_of
from ioattn._torch import dispatched, is_dtensor

E4M3 = torch.float8_e4m3fn
SCALES = "q_scale", "k_scale", "v_scale"

Scale = Tensor | float | None

_FLOAT32 = torch.finfo(torch.float32)


def scale_of(name: str, scale: Scale, q: Tensor) -> Tensor | None:
    """A number becomes a tensor by a fill. A copy from the host would synchronise."""
    if scale is None or isinstance(scale, Tensor):
        return None if scale is None else plain_tensor(name, scale)
    value = number(name, scale, "a torch.Tensor or a number")
    if not _FLOAT32.smallest_normal <= value <= _FLOAT32.max:
        raise ValueError(f"{name} is {scale}; it must be positive and finite in float32")
    return q.new_full((1,), value, dtype=torch.float32)


def output_dtype(out: Tensor | None) -> torch.dtype:
    if out is not None and out.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"out has dtype {out.dtype}; with 8-bit q it must be float16 or bfloat16")
    return torch.bfloat16 if out is None else out.dtype


def with_dtype(q: Tensor, dtype: torch.dtype) -> Tensor:
    """A view of one element with q's shape and the output's dtype, for `new_outputs` to follow."""
    return q.new_empty((), dtype=dtype).expand(q.shape)


def attend(
    inputs: Sequence[Tensor],
    scales: Sequence[Scale],
    options: Options,
    with_lse: bool,
    out: Tensor | None,
) -> Any:
    """The output alone, or a tuple with the LSE and the largest scores if those are asked for."""
    q = inputs[0]
    given = {name: scale_of(name, x, q) for name, x in zip(SCALES, scales, strict=True)}
    present = {name: x for name, x in given.items() if x is not None}
    if present and q.dtype is not E4M3:
        raise ValueError(
            f"{next(iter(present))} is given, but q has dtype {q.dtype}; only tensors of"
            " float8_e4m3fn have scales"
        )
    named = dict(zip("qkv", inputs, strict=True)) | present
    refuse_gradients("attention in float8", named, options, "train in 16 bits, without allow_fp8")
    out = None if out is None else destination("attention", out)
    if not is_dtensor(q):
        return _forward(inputs, present, options, with_lse, out)
    of_q, _, of_out, _ = axes_of(options)
    shards = Shards(q, of_q)
    local = shards.inputs(inputs, options)
    present = {name: shards.local(name, x, "bg", True) for name, x in present.items()}
    found = _forward(
        local, present, shards.options(options), with_lse, shards.destination(out, of_out)
    )
    return shards.results(found, options, out)


def _forward(
    inputs: Sequence[Tensor],
    scales: Mapping[str, Tensor],
    options: Any,
    with_lse: bool,
    out: Tensor | None,
) -> Any:
    q, k, v = inputs
    dtype = output_dtype(out) if q.dtype is E4M3 else q.dtype
    if dispatched() or q.is_meta:
        others = (
            *map(scales.get, SCALES),
            dtype,
            with_lse,
            options.get("allow_fp8", False),
            *flatten(options, True),
        )
        result, lse, largest = _operator(q, k, v, *others)
        largest = largest if "return_max" in options else None
        return results(copied_to(out, result), lse if with_lse else None, largest)
    if out is None:
        out = passes.new_outputs(with_dtype(q, dtype), v, options, False)[0]
    out, lse, _, largest = passes.forward_into(out, q, k, v, {**options, **scales}, with_lse)  # type: ignore[typeddict-item]
    return results(out, lse, largest)


def _kernel(runs: bool, q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Results:
    scales, (dtype, with_lse, allow_fp8, *flat) = arguments[: len(SCALES)], arguments[len(SCALES) :]
    options: Any = {**unflatten(flat), "allow_fp8": allow_fp8}
    options |= {name: x for name, x in zip(SCALES, scales, strict=True) if x is not None}
    expect_alike(rank_of(options), q, rank_of(options), k=k, v=v)
    like = with_dtype(q, dtype)
    out, lse, _, largest = passes.new_outputs(like, v, options, with_lse)
    if runs:
        _, lse, _, largest = passes.run_forward(q, k, v, options, with_lse, out=out)
    return or_empty(like, (out, lse, largest))


_operator = define(
    "attention_float8",
    "(Tensor q, Tensor k, Tensor v, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale,"
    f" ScalarType out_dtype, bool with_lse, bool allow_fp8, {with_extensions(OPTIONS_SCHEMA)})",
    3,
    partial(_kernel, True),
    partial(_kernel, False),
)
_operator.register_vmap(partial(slice_by_slice, _operator))
