"""Reduces dense tensors of any rank, which broadcast, to one call on four axes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ioattn._api.attention import attention
from ioattn._native._core import MAX_HEAD_DIM
from ioattn._ops.arguments import autocast_dtype, plain_inputs
from ioattn._ops.eager import attend
from ioattn._ops.options import Keywords, parse
from ioattn._torch import exporting, jit_tracing


def attend_dense(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool, options: Keywords
) -> Tensor:
    if mask is not None:
        mask = _autocast_mask(mask)
    shapes = q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (gqa or q_shape[1] == k_shape[1])
    ):
        return _four_axes(q, k, v, mask, options, q_shape[3], v_shape[3])

    for name, shape in zip(("query", "key", "value"), shapes, strict=True):
        if len(shape) < 2:
            raise ValueError(f"{name} has rank {len(shape)}; it must be (..., length, dim)")
    rank = max(q.dim(), k.dim(), v.dim())
    padded = max(rank, 4, 0 if mask is None else mask.dim())
    q, k, v = match_heads(to_rank(q, padded), to_rank(k, padded), to_rank(v, padded), gqa)
    q = q.expand(*[_broadcast(q, k, v, axis) for axis in range(-padded, -3)], -1, -1, -1)
    if mask is not None:
        _check_mask(mask, (*q.shape[:-1], k.shape[-2]))
        mask = to_rank(_unexpanded(mask), padded)
    if rank == 3 and not gqa:  # As a batch, so that the output is contiguous.
        q, k, v = q.transpose(0, -3), k.transpose(0, -3), v.transpose(0, -3)
        mask = None if mask is None else mask.transpose(0, -3)
        out = _folded(q, k, v, mask, options).transpose(0, -3)
    else:
        out = _folded(q, k, v, mask, options)
    return out[(0,) * (padded - rank)]


def _autocast_mask(mask: Tensor) -> Tensor:
    """As PyTorch does. `attention` casts q, k and v, but would leave a bias alone."""
    dtype = autocast_dtype(mask)
    return mask if dtype is None else _unexpanded(mask).to(dtype).expand(mask.shape)


def _unexpanded(mask: Tensor) -> Tensor:
    """Undoes the caller's `expand`, lest a copy of the mask be that large."""
    # A recorded program may be run on other strides.
    if mask.requires_grad or exporting() or jit_tracing():
        return mask
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    for axis in range(-mask.dim(), 0):
        if mask.shape[axis] != 1 and mask.shape[axis] != scores[axis]:
            raise ValueError(
                f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to {scores}"
            )


def to_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.dim())]


def _broadcast(q: Tensor, k: Tensor, v: Tensor, axis: int) -> int:
    common = 1
    for extent in (q.shape[axis], k.shape[axis], v.shape[axis]):
        if common == 1:
            common = extent
        elif extent != 1 and extent != common:
            raise ValueError(
                f"query, key and value have the extents {q.shape[axis]}, {k.shape[axis]} and"
                f" {v.shape[axis]} on axis {axis}; those that are not 1 must be equal"
                + (", unless enable_gqa is True" if axis == -3 else "")
            )
    return common


def match_heads(q: Tensor, k: Tensor, v: Tensor, gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives k and v one number of heads, as few as it can, that divides q's."""
    k_heads, v_heads = k.shape[-3], v.shape[-3]
    heads = q.shape[-3] if gqa else _broadcast(q, k, v, -3)
    if not (_divides(k_heads, heads) and _divides(v_heads, heads)):
        raise ValueError(
            f"key and value have {k_heads} and {v_heads} heads; each must divide query's {heads}"
        )
    if _divides(v_heads, k_heads):
        kv_heads = k_heads
    else:
        kv_heads = v_heads if _divides(k_heads, v_heads) else heads
    return _with_heads(q, heads), _with_heads(k, kv_heads), _with_heads(v, kv_heads)


def _divides(part: int, whole: int) -> bool:
    return whole == 0 if part == 0 else whole % part == 0


def _with_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[-3] == heads:
        return tensor
    if tensor.shape[-3] == 1:
        return tensor.expand(*tensor.shape[:-3], heads, -1, -1)
    return tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)


def _folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Keywords) -> Tensor:
    """Folds the leading axes into a batch and heads. All have one rank, and q has every extent.

    A mask stays small only if it has all or none of the axes in each of those two groups. So where
    it has some batch axes and lacks others, those that it treats as it does the heads join the
    heads. Where k and v lack only some batch axes, these join too, and become grouped heads.
    """
    head = q.dim() - 3
    axes = [axis for axis in range(head) if q.shape[axis] != 1]
    masked = [axis for axis in [*axes, head] if mask is not None and mask.shape[axis] != 1]
    shared = [axis for axis in axes if k.shape[axis] == 1 and v.shape[axis] == 1]
    alike = [axis for axis in axes if (axis in masked) == (head in masked)]
    if 0 < len(alike) < len(axes):
        joining = alike
    else:
        joining = [axis for axis in alike if axis in shared and len(shared) < len(axes)]
    batch = [axis for axis in range(head) if axis not in joining]
    grouped = [axis for axis in joining if axis in shared]
    heads = [*[axis for axis in joining if axis not in shared], head, *grouped]
    order = [*batch, *heads, head + 1, head + 2]

    def fold(tensor: Tensor) -> Tensor:
        return tensor.permute(order).flatten(len(batch), -3).flatten(0, -4)

    kv_shape = [1 if axis in grouped else q.shape[axis] for axis in range(head)]
    k, v = k.expand(*kv_shape, -1, -1, -1), v.expand(*kv_shape, -1, -1, -1)
    mask = None if mask is None else fold(mask)
    out = _four_axes(fold(q), fold(k), fold(v), mask, options, q.shape[-1], v.shape[-1])
    out = out.view(*[q.shape[axis] for axis in order[:-1]], v.shape[-1])
    return out.permute([order.index(axis) for axis in range(len(order))])


def _four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Keywords, dim: int, v_dim: int
) -> Tensor:
    if mask is not None:
        options["mask" if mask.dtype is torch.bool else "bias"] = mask
    if dim == 0 or not 0 < v_dim <= MAX_HEAD_DIM:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return any_width(attention, q, k, v, options).transpose(1, 2)
    inputs = plain_inputs(q, k, v)
    parsed = parse(inputs[0], options)
    parsed["heads_first"] = parsed["out_heads_first"] = True
    out: Tensor = attend(inputs, parsed)
    return out


def any_width(
    function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, options: Keywords
) -> Tensor:
    """Serves the head dims that `function` does not, but for a q and k that are too wide."""
    if q.shape[-1] == 0 and k.shape[-1] == 0:  # Every product is 0.
        q, k = pad(q, (0, 1)), pad(k, (0, 1))
    if v.shape[-1] == 0:
        return function(q, k, pad(v, (0, 1)), **options)[..., :0]
    if v.shape[-1] <= MAX_HEAD_DIM:
        return function(q, k, v, **options)
    seed = parse(q, {"dropout_p": options.get("dropout_p", 0.0)}).get("dropout_seed")
    parts = torch.split(v, MAX_HEAD_DIM, dim=-1)
    return torch.cat([function(q, k, part, dropout_seed=seed, **options) for part in parts], dim=-1)
