"""qv, whose product with the values joins the scores. That is attention with keys of (v, k)."""

import torch
from torch import Tensor

from ioattn._ops.arguments import plain_tensor
from ioattn._torch import share_storage
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn_3._options import has_8_bits, refuse


@reworded()
def with_qv(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    if qv is None:
        return q, k, v
    if has_8_bits(q):
        refuse("qv with FP8 inputs", "their keys and values have descales of their own")
    return _joined_queries(qv, q, v), _joined("v", v, "k", k), v


@reworded()
def cache_with_qv(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, qv: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The queries, the cache of keys and the new keys of the same call on a latent cache."""
    k_cache, v_cache = plain_tensor("k_cache", k_cache), plain_tensor("v_cache", v_cache)
    if has_8_bits(k_cache):
        refuse("qv with an FP8 cache", "its keys and values have descales of their own")
    if not _follows(k_cache, v_cache):
        refuse(
            "qv with separate caches",
            "v_cache and k_cache must be the first and the last channels of one tensor",
        )
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    shape = *v_cache.shape[:-1], v_cache.shape[-1] + k_cache.shape[-1]
    new = None if k is None or v is None else _joined("v", v, "k", k)
    return _joined_queries(qv, q, v_cache), v_cache.as_strided(shape, v_cache.stride()), new


def _follows(last: Tensor, first: Tensor) -> bool:
    """The stride of a single head, say, means nothing."""
    return (
        first.dim() == 4
        and share_storage(first, last)
        and (first.dtype, first.shape[:-1]) == (last.dtype, last.shape[:-1])
        and all(first.stride(i) == last.stride(i) for i in range(4) if first.shape[i] > 1 or i == 3)
        and last.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
    )


def _joined_queries(qv: Tensor, q: Tensor, v: Tensor) -> Tensor:
    joined = _joined("qv", qv, "q", q)
    if qv.shape[-1:] != plain_tensor("v", v).shape[-1:]:
        raise ValueError(f"qv has shape {tuple(qv.shape)}; it must have the dim of the values")
    return joined


def _joined(name: str, first: Tensor, other: str, last: Tensor) -> Tensor:
    first, last = plain_tensor(name, first), plain_tensor(other, last)
    described = [(tuple(x.shape[:-1]), x.dtype, x.device) for x in (first, last)]
    if first.dim() == 0 or described[0] != described[1]:
        raise ValueError(
            f"{name} has the leading axes, dtype and device {described[0]}; they must be those of"
            f" {other}, {described[1]}"
        )
    return torch.cat([first, last], dim=-1)
