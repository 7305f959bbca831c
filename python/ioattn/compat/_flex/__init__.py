"""ioattn.flex_attention and ioattn.create_block_mask: PyTorch's functions, computed by ioattn.

Importing PyTorch's module takes a second, so it waits for the first call that needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.types import Device

from ioattn._ops.arguments import flag, integer, integer_pair, plain_inputs
from ioattn._ops.classify import classify_blocks
from ioattn._ops.eager import attend
from ioattn._ops.options import MaskMod, ScoreMod, parse

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """torch.nn.attention.flex_attention.flex_attention, which here needs no torch.compile.

    Args:
        query: (batch, heads, queries, dim). The first query's index is 0.
        key: (batch or 1, kv_heads, keys, dim).
        value: (batch or 1, kv_heads, keys, v_dim).
        score_mod: score_mod(score, b, h, q_idx, kv_idx) returns a new score.
        block_mask: One from `create_block_mask`, or any BlockMask of PyTorch's. The lists of the
            latter are read anew at each call.
        scale: dim ** -0.5 by default.
        enable_gqa: The key and the value may have fewer heads than the query.
        return_lse: Also return the LSE, (batch, heads, queries), in natural-log units.
        kernel_options: They are hints to PyTorch's kernels, and have no effect here.
        return_aux: An AuxRequest. The result is then the output and an AuxOutput.

    Returns:
        (batch, heads, queries, v_dim), whose `transpose(1, 2)` is contiguous.
    """
    inputs = _checked(plain_inputs(query, key, value), flag("enable_gqa", enable_gqa))
    q, k, _ = inputs
    if flag("return_lse", return_lse) and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given; use return_aux alone")
    options = parse(q, {"scale": scale, "score_mod": score_mod, "anchor": "start"})
    if block_mask is not None:
        from ioattn.compat._flex.block_mask import options_of

        options.update(options_of(block_mask, q, k))
    options["heads_first"] = options["out_heads_first"] = True
    if return_aux is None:
        return attend(inputs, options, return_lse)

    from torch.nn.attention.flex_attention import AuxOutput

    if return_aux.max_scores:
        options["return_max"] = True
    out, lse, *largest = attend(inputs, options, True)
    return out, AuxOutput(lse if return_aux.lse else None, largest[0] if largest else None)


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """torch.nn.attention.flex_attention.create_block_mask, without evaluating every position.

    It does not synchronise a GPU, and its result serves PyTorch's flex_attention too.

    Args:
        mask_mod: mask_mod(b, h, q_idx, kv_idx) is True where a key is visible.
        B: The batch size, or None if the mask is the same for every batch entry.
        H: The same for the query's heads.
        device: By default the current accelerator, or else the CPU.
        BLOCK_SIZE: One size, or a (query, key) pair. Multiples of 64 are the fastest.
        separate_full_blocks: If False, no block is full, and `mask_mod` runs in all that show.
        _compile, compute_dq_write_order, dq_kv_order: They have no effect.
    """
    from ioattn.compat._flex.block_mask import ClassifiedBlockMask

    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    batch, heads = (1 if x is None else integer(name, x) for name, x in (("B", B), ("H", H)))
    lengths = integer("Q_LEN", Q_LEN), integer("KV_LEN", KV_LEN)
    block_size = integer_pair("BLOCK_SIZE", BLOCK_SIZE)
    if min(batch, heads, *lengths) < 0 or min(block_size) < 1:
        raise ValueError(
            f"the mask's shape is {(batch, heads, *lengths)} in blocks of {block_size}; no extent"
            " may be negative, and no block empty"
        )
    like = torch.empty(0, device=device)
    traced = parse(like, {"mask_mod": mask_mod})
    options = traced | {"query_block": block_size[0], "key_block": block_size[1]}
    some, every = classify_blocks(like, (batch, heads, *lengths), options)
    if not separate_full_blocks:
        every = torch.zeros_like(every)
    return ClassifiedBlockMask(some, every, lengths, block_size, mask_mod, traced)


def _checked(inputs: Sequence[Tensor], gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = inputs
    for name, tensor in ("query", q), ("key", k), ("value", v):
        if tensor.dim() != 4:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; it must be (batch, heads, length, dim)"
            )
    batch, heads = q.shape[:2]
    if not gqa and k.shape[1] != heads:
        raise ValueError(
            f"query has {heads} heads and key {k.shape[1]}; they must be equal, unless enable_gqa"
            " is True"
        )
    if batch != 1 and k.shape[0] == v.shape[0] == 1:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    return q, k, v
