"""The mask function: from transformers' predicate over (query, key) pairs to a Pattern.

transformers composes its predicates from a few closures. They are recognised by their code, and
any other is evaluated for every pair, so a new kind of mask costs memory but is never lost.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ioattn._torch import captured
from ioattn.transformers._mask import LazyMask
from ioattn.transformers._models import defaults_to_sdpa
from ioattn.transformers._packing import can_count, offsets_of
from ioattn.transformers._padding import can_read
from ioattn.transformers._pattern import Pattern

_Predicate = Callable[..., Any]


def _code_made_by(factory: str, *arguments: object) -> object:
    """None if this release of transformers has no such function."""
    make = getattr(masking_utils, factory, None)
    return None if make is None else make(*arguments).__code__


_ALL_OF = _code_made_by("and_masks")
_WINDOW = _code_made_by("sliding_window_overlay", 1)
_TWO_SIDED_WINDOW = _code_made_by("sliding_window_bidirectional_overlay", 1)
_SAME_SEQUENCE = _code_made_by("packed_sequence_mask_function", None)
_BY_POSITION_IDS = _code_made_by("remap_positions_for_packed_sequence", None, None)

# These models extend their mask, but only if it is an instance of Tensor.
_NEED_A_TENSOR = ("deepseek_v4",)


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: _Predicate = masking_utils.causal_mask_function,
    attention_mask: Tensor | LazyMask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: object,
) -> LazyMask | Tensor | None:
    # With a static cache generate() makes the mask, and the model then asks for it again.
    if isinstance(attention_mask, LazyMask):
        return attention_mask
    sees_all = mask_function is masking_utils.bidirectional_mask_function and attention_mask is None
    if sees_all and allow_is_bidirectional_skip:
        return None

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, None, None, kv_offset : kv_offset + kv_length].bool()

    # use_vmap marks a model's own predicates, whose "sequences" need not be runs of tokens.
    pattern = None if use_vmap else _recognise(mask_function)
    if pattern is None:
        mask = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        pattern = Pattern(mask=mask)
    else:
        # The difference is also a copy: a static cache advances its q_offset in place.
        pattern = Pattern(pattern.window, q_offset - kv_offset, padding, pattern.offsets)

    # A model that reads its mask is sure to understand the kind that it gets by default.
    dtype = torch.bool if defaults_to_sdpa(type(config)) else dtype
    shape = batch_size, 1, q_length, kv_length
    pattern = pattern.resolved(batch_size, q_length, kv_length)
    lazy = LazyMask(pattern, padding, shape, dtype, torch.device(device))
    if getattr(config, "model_type", None) in _NEED_A_TENSOR:
        return lazy.tensor()

    # The padding is read only where sdpa's mask function reads it, so ioattn adds no wait for the
    # GPU. A decoding step is left out, since its kernel takes a mask with no further launch.
    if padding is None or not can_read(padding) or q_length == 1 or not _is_plain(pattern, padding):
        return lazy
    uncached = q_length == kv_length or (isinstance(q_offset, int) and q_offset == 0)
    within_window = local_size is None or kv_length < local_size
    if allow_is_bidirectional_skip or (allow_is_causal_skip and uncached and within_window):
        if batch_size == 1 and q_length == kv_length:
            lazy.unread = True  # The first layer may have to read this row's position_ids too.
        else:
            lazy.reduce_padding()
    return lazy


def _is_plain(pattern: Pattern, padding: Tensor) -> bool:
    """Whether the pattern is a window and this padding, in a call that could take kv_lengths."""
    return pattern.mask is padding and pattern.offsets is None and pattern.options is not None


def _recognise(predicate: _Predicate) -> Pattern | None:
    """The window and the offsets, if they are all that `predicate` asks for."""
    lefts, rights, sequences = [], [], None
    for factor in _factors(predicate):
        code = getattr(factor, "__code__", False)
        if factor is masking_utils.causal_mask_function:
            rights.append(0)
        elif code is _WINDOW:
            lefts.append(captured(factor, "sliding_window") - 1)
        elif code is _TWO_SIDED_WINDOW:
            lefts.append(captured(factor, "sliding_window"))
            rights.append(lefts[-1])
        elif code is _SAME_SEQUENCE and sequences is None:
            sequences = captured(factor, "packed_sequence_mask")
        elif factor is not masking_utils.bidirectional_mask_function:
            return None
    window = min(lefts) if lefts else None, min(rights) if rights else None
    if sequences is None:
        return Pattern(window)
    if not can_count(sequences):
        return None
    offsets = offsets_of(sequences.diff(prepend=sequences[:, :1] - 1) != 0)
    return Pattern(window, offsets=(offsets, offsets))


def _factors(predicate: _Predicate) -> list[_Predicate]:
    """Predicates that together say what this one does."""
    code = getattr(predicate, "__code__", False)
    if code is _ALL_OF:
        return [part for each in captured(predicate, "mask_functions") for part in _factors(each)]
    # Within a packed sequence, position_ids are as far apart as the indices are.
    if code is _BY_POSITION_IDS:
        return _factors(captured(predicate, "mask_function"))
    return [predicate]
