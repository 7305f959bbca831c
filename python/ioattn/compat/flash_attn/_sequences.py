"""flash_attn's description of packed sequences, whose keys may be paged or only partly in use."""

from typing import NamedTuple

import torch
from torch import Tensor

from ioattn._api.cache import attention_with_cache
from ioattn._ops.arguments import plain_tensor
from ioattn._ops.options import Keywords
from ioattn.compat.flash_attn._conventions import Length, tensor_of_rank
from ioattn.compat.flash_attn._errors import reworded
from ioattn.compat.flash_attn._s_dmask import s_dmask


class Sequences(NamedTuple):
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: Length
    max_seqlen_k: Length
    block_table: Tensor | None = None
    leftpad_k: Tensor | None = None
    seqused_k: Tensor | None = None

    def need_cache(self) -> bool:
        """Whether the keys are more than offsets can describe."""
        return not (self.block_table is None and self.leftpad_k is None and self.seqused_k is None)


def offsets_of(sequences: Sequences | None) -> tuple[Tensor | None, Tensor | None]:
    """As `parse` takes them."""
    if sequences is None:
        return None, None
    return plain_tensor("cu_seqlens_q", sequences.cu_seqlens_q), plain_tensor(
        "cu_seqlens_k", sequences.cu_seqlens_k
    )


def _key_spans(sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Where each sequence's keys begin and end: among the tokens, or in its row of the table."""
    offsets_q = tensor_of_rank("cu_seqlens_q", sequences.cu_seqlens_q, "sequences + 1")
    count = offsets_q.shape[0] - 1
    offsets = expect_integers("cu_seqlens_k", sequences.cu_seqlens_k, count + 1, offsets_q)
    first = offsets[:-1] if sequences.block_table is None else torch.zeros_like(offsets[:-1])
    begin, used = first, offsets.diff()
    if sequences.leftpad_k is not None:
        begin = first + expect_integers("leftpad_k", sequences.leftpad_k, count, offsets_q)
    if sequences.seqused_k is not None:
        used = expect_integers("seqused_k", sequences.seqused_k, count, offsets_q)
    return begin, first + used


def expect_integers(name: str, tensor: Tensor, count: int, like: Tensor) -> Tensor:
    tensor = tensor_of_rank(name, tensor, "integers")
    integers = tensor.dtype in (torch.int32, torch.int64)
    if not integers or tensor.shape[0] != count or tensor.device != like.device:
        raise ValueError(
            f"{name} has {tensor.shape[0]} of {tensor.dtype} on {tensor.device}; to match"
            f" cu_seqlens_q it must have {count} of int32 or int64 on {like.device}"
        )
    return tensor


@reworded(
    k_cache="k",
    v_cache="v",
    page_table="block_table",
    cache_starts="leftpad_k",
    cache_lengths="the keys' end (from cu_seqlens_k or seqused_k)",
)
def attend_as_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    options: Keywords,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, with no gradient. Packed keys are a cache of one shared row."""
    begin, end = _key_spans(sequences)
    rows = None
    if sequences.block_table is None:
        k = tensor_of_rank("k", k, "tokens", "heads", "dim")[None]
        v = tensor_of_rank("v", v, "tokens", "heads", "dim")[None]
        rows = torch.zeros_like(end)
    with torch.no_grad():
        return attention_with_cache(
            q,
            k,
            v,
            end,
            page_table=sequences.block_table,
            cu_seqlens_q=sequences.cu_seqlens_q,
            cache_rows=rows,
            cache_starts=begin,
            return_lse=True,
            out=out,
            **options,
        )


def s_dmask_of(q: Tensor, k: Tensor, sequences: Sequences | None, options: Keywords) -> Tensor:
    if sequences is None:
        return s_dmask(q, k, options)
    if sequences.block_table is not None:
        raise ValueError("block_table is given, but there is no S_dmask of paged keys")
    offsets = sequences.cu_seqlens_q
    spans = torch.stack([offsets[:-1], offsets[1:], *_key_spans(sequences)], dim=1)
    return s_dmask(q, k, options, spans, (sequences.max_seqlen_q, sequences.max_seqlen_k))
