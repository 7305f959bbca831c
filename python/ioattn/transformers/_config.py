"""The kinds of attention layer that a model's config describes."""

import importlib.util
import os
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ioattn._ops.arguments import integer, wrong_type


class Layer(NamedTuple):
    """What decides a layer's kernels, beside the dtype.

    Attributes:
        packs: Whether position_ids may split its one row into samples.
    """

    dim: int | None = None
    v_dim: int | None = None
    window: bool = False
    mask: bool = False
    bias: bool = False
    alibi: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False
    packs: bool = False


def dtype_of(config: object) -> torch.dtype | None:
    names = "dtype", "torch_dtype"
    given = field(config, *names) or field(field(config, "text_config"), *names)
    dtype = getattr(torch, given.removeprefix("torch."), 0) if isinstance(given, str) else given
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise ValueError(f"the config has dtype {given!r}, which is not PyTorch's; pass dtype")
    return dtype


def layers_of(config: object) -> list[Layer]:
    """A saved config leaves out its type's defaults, so only transformers knows the real layers."""
    if isinstance(config, str | os.PathLike):
        wrong_type("config", config, "a transformers config or a dict, such as json.load gives")
    model_type = field(config, "model_type")
    if not model_type:
        return [_stated_layer(config)]
    if not isinstance(model_type, str):
        wrong_type("the config's model_type", model_type, "a string")

    reason = "is not installed"
    if importlib.util.find_spec("transformers"):
        from ioattn.transformers._layers import build_on_meta, layers_in

        reason = "does not know it"
        if (model := build_on_meta(config)) is not None:
            # A model with attention code of its own can still be served by a program of the user's.
            return layers_in(model) or [_stated_layer(model.config)._replace(mask=True)]
    layer = _stated_layer(config)._replace(mask=True)
    if layer.dim is not None:
        warnings.warn(
            f"the layers of model type {model_type!r} are guessed from the config's fields, as"
            f" transformers {reason}",
            stacklevel=4,
        )
    return [layer]


def _stated_layer(config: object) -> Layer:
    """From the usual fields. Of a multimodal config, the text model's count."""
    config = field(config, "text_config") or config
    model_type = field(config, "model_type")
    alibi = field(config, "alibi") or field(field(config, "attn_config"), "alibi")
    dropout = field(config, "attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")
    return Layer(
        dim=_stated_dim(config),
        v_dim=_size(config, "v_head_dim"),
        window=bool(field(config, "sliding_window"))
        and field(config, "use_sliding_window") is not False,
        alibi=bool(alibi) or model_type == "bloom",
        softcap=bool(field(config, "attn_logit_softcapping")),
        sinks=model_type == "gpt_oss",
        dropout=bool(dropout),
    )


def _stated_dim(config: object) -> int | None:
    # Under latent attention, head_dim is the rotary part alone.
    if plain := _size(config, "qk_nope_head_dim"):
        return plain + (_size(config, "qk_rope_head_dim") or 0)
    if dim := _size(config, "head_dim", "d_kv"):
        return dim
    width = _size(config, "hidden_size", "n_embd", "n_embed", "d_model")
    heads = _size(config, "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
    return width // heads if width and heads else None


def _size(config: object, *names: str) -> int | None:
    value = field(config, *names)
    return None if value is None else integer(f"the config's {names[0]}", value, "an integer")


def field(source: object, *names: str) -> Any:
    """The first of these that an object or a dict sets."""
    for name in names:
        value = source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
        if value is not None:
            return value
    return None
