"""What kind of padding a batch has, which only its values tell."""

from typing import NamedTuple

import torch
from torch import Tensor

from ioattn._torch import is_recording, traced


class PaddingKind(NamedTuple):
    all_real: bool  #: No row has any padding.
    real_first: bool  #: No row has a real token after its padding.
    restarts: bool  #: The row is split into samples, by the rule of `_packing.restarts`.


def can_read(tensor: Tensor) -> bool:
    """A graph would keep one batch's answer for all. Meta has no values, and a subclass may not."""
    return not (is_recording() or traced() or type(tensor) is not Tensor or tensor.is_meta)


def read_padding(padding: Tensor, position_ids: Tensor | None) -> PaddingKind:
    """`padding` is True for real tokens, along its last axis. This synchronises once."""
    tests = [padding.all(), (padding[..., 1:] > padding[..., :-1]).any()]
    if position_ids is not None:
        tests.append((position_ids[:, 1:] == position_ids.min()).any().to(padding.device))
    all_real, resumes, *returns = torch.stack(tests).tolist()
    return PaddingKind(all_real, not resumes, all_real and any(returns))
