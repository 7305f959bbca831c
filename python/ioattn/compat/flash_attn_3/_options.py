"""From FlashAttention-3's options to ioattn's."""

from typing import NoReturn

from torch import Tensor

from ioattn._ops.arguments import integer
from ioattn._ops.float8 import SCALES
from ioattn._ops.options import Keywords, MaskMod
from ioattn.compat.flash_attn import _conventions
from ioattn.compat.flash_attn._conventions import Window, scalar
from ioattn.compat.flash_attn._errors import reworded

#: Those that are given, by ioattn's names.
Descales = dict[str, Tensor]
DESCALE_WORDS = {name: name.replace("scale", "descale") for name in SCALES}


@reworded()
def keywords(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    attention_chunk: int,
    softcap: float,
    deterministic: bool = False,
) -> Keywords:
    options = _conventions.keywords(
        0.0, softmax_scale, causal, window_size, softcap, None, deterministic
    )
    if (chunk := integer("attention_chunk", scalar(attention_chunk))) < 0:
        raise ValueError(f"attention_chunk is {chunk}; it must be positive, or 0 for no chunks")
    if chunk:
        options["mask_mod"] = _same_chunk(chunk)
    return options


def _same_chunk(size: int) -> MaskMod:
    return lambda b, h, i, j: i // size == j // size


def refuse(name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"{name} is not supported by ioattn's FlashAttention-3: {reason}")


def has_8_bits(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype.itemsize == 1


def descales(q: Tensor | None, k: Tensor | None, v: Tensor | None) -> Descales:
    return {name: x for name, x in zip(SCALES, (q, k, v), strict=True) if x is not None}
