"""What a transformers config says of its model's attention. It does not import transformers."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ioattn._arguments import integer, wrong_type


class ModelConfig:
    """Reads an object or a dict. None says nothing. A multimodal one's text model counts."""

    def __init__(self, config: object) -> None:
        if isinstance(config, str | os.PathLike):
            wrong_type("config", config, "a transformers config or a dict, such as json.load gives")
        self._outer = config
        self._text = _field(config, "text_config") or config

    @property
    def dtype(self) -> torch.dtype | None:
        names = "dtype", "torch_dtype"
        given = _field(self._outer, *names) or _field(self._text, *names)
        dtype = getattr(torch, given.removeprefix("torch."), 0) if isinstance(given, str) else given
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise ValueError(f"the config has dtype {given!r}, which is not PyTorch's; pass dtype")
        return dtype

    @property
    def dim(self) -> int | None:
        # Under latent attention, head_dim is the rotary part alone.
        if plain := self._size("qk_nope_head_dim"):
            return plain + (self._size("qk_rope_head_dim") or 0)
        if dim := self._size("head_dim", "d_kv"):
            return dim
        width = self._size("hidden_size", "n_embd", "n_embed", "d_model")
        heads = self._size("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
        return width // heads if width and heads else None

    @property
    def v_dim(self) -> int | None:
        return self._size("v_head_dim")

    @property
    def window(self) -> bool:
        switched_off = _field(self._text, "use_sliding_window") is False
        return bool(_field(self._text, "sliding_window")) and not switched_off

    @property
    def alibi(self) -> bool:
        stated = _field(self._text, "alibi") or _field(_field(self._text, "attn_config"), "alibi")
        return bool(stated) or _field(self._text, "model_type") == "bloom"

    @property
    def softcap(self) -> bool:
        return bool(_field(self._text, "attn_logit_softcapping"))

    @property
    def sinks(self) -> bool:
        return bool(_field(self._text, "model_type") == "gpt_oss")

    @property
    def dropout(self) -> bool:
        names = "attention_dropout", "attn_pdrop", "attention_probs_dropout_prob"
        return bool(_field(self._text, *names))

    def _size(self, *names: str) -> int | None:
        value = _field(self._text, *names)
        return None if value is None else integer(f"the config's {names[0]}", value, "an integer")


def _field(config: object, *names: str) -> Any:
    """The first of these that the config sets."""
    for name in names:
        value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        if value is not None:
            return value
    return None
