"""flash_attn_combine."""

import torch
from torch import Tensor

from ioattn._api.merge import merge
from ioattn._ops.arguments import plain_tensor, wrong_type
from ioattn.compat.flash_attn._conventions import tensor_of_rank
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn._in_place import if_direct


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins attention over separate sets of keys. The results have no gradient.

    Args:
        out_partial: (splits, batch, queries, heads, dim).
        lse_partial: (splits, batch, queries, heads) in float32. A split with -inf adds nothing.
        out: Where to write the output. It has the output's dtype.
        out_dtype: The output's dtype; by default, that of out_partial.

    Returns:
        The output and the LSE, shaped like one split's.
    """
    return _combine(out_partial, lse_partial, out, out_dtype)


@reworded(outs="out_partial", lses="lse_partial")
def _combine(
    outs: Tensor, lses: Tensor, out: Tensor | None, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    outs = tensor_of_rank("outs", outs, "splits", "batch", "queries", "heads", "dim").detach()
    if plain_tensor("lses", lses).shape != outs.shape[:4]:
        raise ValueError(f"lses has shape {tuple(lses.shape)}; it must be {tuple(outs.shape[:4])}")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        wrong_type("out_dtype", dtype, "a floating-point torch.dtype")
    parts, lses = outs.unbind(), lses.detach()
    direct = if_direct(out, parts[0], outs, lses) if parts and dtype in (None, outs.dtype) else None
    merged, lse = merge(parts, lses.mT.unbind(), out=direct)
    return written_to("out", out, merged.to(dtype or outs.dtype)), lse.mT


@reworded()
def written_to(name: str, out: Tensor | None, result: Tensor) -> Tensor:
    if out is None or out is result:
        return result
    found, wanted = ((tuple(x.shape), x.dtype, x.device) for x in (plain_tensor(name, out), result))
    if found != wanted:
        raise ValueError(f"{name} has the shape, dtype and device {found}; they must be {wanted}")
    return out.copy_(result)
