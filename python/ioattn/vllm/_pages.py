"""vLLM's KV cache and block table, in ioattn's terms. Nothing here imports vLLM."""

from typing import NamedTuple

import torch
from torch import Tensor

from ioattn._api.cache import attention_with_cache

#: An entry is never dropped, since a CUDA graph may hold its address.
_orders: dict[tuple[int, torch.device], Tensor] = {}


class Pages(NamedTuple):
    """Views one layer's cache as (pages, page size, kv_heads, dim). Only 8 bits have scales."""

    k: Tensor
    v: Tensor
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    @staticmethod
    def of(cache: Tensor, dim: int, k_scale: Tensor, v_scale: Tensor) -> "Pages":
        """vLLM's cache is (pages, kv_heads, page size, dim + v_dim), in any order in memory. It
        holds e4m3 as bytes."""
        tokens = cache.transpose(1, 2)
        if cache.itemsize > 1:
            return Pages(tokens[..., :dim], tokens[..., dim:])
        tokens = tokens.view(torch.float8_e4m3fn)
        return Pages(tokens[..., :dim], tokens[..., dim:], k_scale, v_scale)

    def store(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        """Token t goes to slots[t], unless that is negative or missing, as it is for padding.

        Each token appends as a sequence of its own, whose page table lists all pages in order.
        Its slot is then its length, and a negative length marks it as idle.
        """
        tokens = len(slots)
        new_k, new_v = key[:tokens, None], value[:tokens, None]
        attention_with_cache(
            new_k[:, :0],
            self.k,
            self.v,
            slots,
            new_k=new_k,
            new_v=new_v,
            page_table=_pages_in_order(self.k).expand(tokens, -1),
            k_scale=self.k_scale,
            v_scale=self.v_scale,
        )


def common_prefix(table: Tensor, lengths: Tensor, page_size: int) -> Tensor:
    """Counts the leading positions that lie in the same pages in all sequences with any keys. The
    host reads no tensor. The first sequence must have keys if any has, as padding comes last."""
    starts = torch.arange(0, table.shape[1] * page_size, page_size, device=table.device)
    length = lengths[:, None]
    shares = (table == table[:1]) & (starts + page_size <= length)
    all_share = (shares | (length == 0)).all(0)
    # A sequence alone has nobody to share with.
    return all_share.cumprod(0).sum() * page_size * (lengths.count_nonzero() > 1)


def _pages_in_order(cache: Tensor) -> Tensor:
    """The tensor is kept, unless it is made during a CUDA graph's capture: it then has its values
    only once that graph has run."""
    key = len(cache), cache.device
    if (order := _orders.get(key)) is None:
        order = torch.arange(len(cache), dtype=torch.int32, device=cache.device)
        if not (cache.is_cuda and torch.cuda.is_current_stream_capturing()):
            _orders[key] = order
    return order
