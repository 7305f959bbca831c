"""From FlashAttention-3's options to ioattn's."""

from typing import NoReturn

from torch import Tensor

from ioattn._ops.arguments import integer
from ioattn._ops.options import Keywords, MaskMod
from ioattn.compat.flash_attn import _conventions
from ioattn.compat.flash_attn._conventions import Window, scalar
from ioattn.compat.flash_attn._errors import reworded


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


def refuse_unserved(
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    **inputs: Tensor,
) -> None:
    reason = "only a KV cache may have 8 bits and descales, and its queries have 16 bits or more"
    for name, scale in ("q_descale", q_descale), ("k_descale", k_descale), ("v_descale", v_descale):
        if scale is not None:
            refuse(name, reason)
    for name, tensor in inputs.items():
        if has_8_bits(tensor):
            refuse(f"{name} of {tensor.dtype}", reason)
