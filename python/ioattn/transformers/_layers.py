"""Builds a model without its weights, and reads what its attention layers will ask for."""

import copy
import inspect
import re
import traceback
import warnings
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from ioattn.transformers._config import Layer, field
from ioattn.transformers._models import ACROSS_CHANNELS, attention_layers, layers_with_positions

_DIMS = "qk_head_dim", "head_dim", "attention_head_size", "head_size", "key_value_proj_dim"
_WINDOWS = "sliding_window", "local_attention"
_BIAS_WEIGHTS = "relative", "rpb", "compressor"
_DROPOUTS = "attention_dropout", "attn_dropout", "dropout", "dropout_prob"
#: These join each query and key to a position embedding of the same width.
_DOUBLED = ("ConditionalDetrDecoderCrossAttention",)


def build_on_meta(given: Any) -> Any:
    """None if transformers has no model of the config's type. No code of the config's is run."""
    model_type = field(given, "model_type")
    if (model_class := _model_class(model_type, field(given, "architectures"))) is None:
        return None
    try:
        config = copy.deepcopy(given)
        if not isinstance(config, transformers.PreTrainedConfig):
            fields = dict(config) if isinstance(config, Mapping) else vars(config)
            config = transformers.CONFIG_MAPPING[model_type].from_dict(fields)
        with torch.device("meta"):
            return model_class._from_config(config, attn_implementation="eager")
    except Exception as error:  # A bad field can end a constructor in any way.
        line = traceback.extract_tb(error.__traceback__)[-1].line or "raise"
        place = "" if line.startswith("raise") else f", in `{line}`"
        cause = " ".join(f"{type(error).__name__}: {error}{place}".split())
        raise ValueError(
            f"transformers cannot build the config's {model_type} ({cause})"
        ) from error


def _model_class(model_type: str, architectures: object) -> Any:
    """The class that saved the config, if it says so, since a head can have layers of its own."""
    for name in architectures if isinstance(architectures, list) else ():
        found = getattr(transformers, str(name), None)
        if field(field(found, "config_class"), "model_type") == model_type:
            return found
    tables = [
        table for name, table in vars(modeling_auto).items() if re.match("MODEL.*NAMES", name)
    ]
    for table in (modeling_auto.MODEL_MAPPING_NAMES, *tables):
        if listed := table.get(model_type):
            return getattr(transformers, listed if isinstance(listed, str) else listed[0])
    return None


def layers_in(model: Any) -> list[Layer]:
    """One for each pair of head dims, with every option that a layer of those dims has."""
    kinds: dict[tuple[int | None, int | None], Layer] = {}
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    under_float_mask = {each for part in parts if _fills_a_mask(part) for each in part.modules()}
    with_positions = layers_with_positions(model)
    for _, module, owner in attention_layers(model):
        if (name := type(module).__name__) in ACROSS_CHANNELS:
            continue
        layer = _describe(module, owner)
        bias = layer.bias or module in under_float_mask
        layer = layer._replace(bias=bias, packs=module in with_positions)
        if layer.dim is None:
            warnings.warn(f"{name} states no head dim, so it is not warmed", stacklevel=1)
            continue
        dims = layer.dim, layer.v_dim
        options = zip(layer[2:], kinds.get(dims, layer)[2:], strict=True)
        kinds[dims] = Layer(*dims, *(any(pair) for pair in options))
    return list(kinds.values())


def _describe(module: Any, owner: Any) -> Layer:
    # A config refuses to give a field that varies by layer as an attribute.
    config = vars(getattr(module, "config", owner.config))
    keywords = _keywords_passed(module)
    scale = field(module, "scaling", "scale")
    dim = field(module, *_DIMS) or (round(scale**-2) if isinstance(scale, float) else None)
    rates = (getattr(rate, "p", rate) for rate in (field(module, name) for name in _DROPOUTS))
    return Layer(
        dim=2 * dim if dim and type(module).__name__ in _DOUBLED else dim,
        v_dim=field(module, "v_head_dim") or dim,
        window=bool(field(module, *_WINDOWS) or field(config, *_WINDOWS)),
        mask=True,  # A tokenizer gives an attention_mask even where it has padded nothing.
        bias="position_bias" in keywords or _fills_a_mask(module) or _learns_a_bias(owner),
        softcap="softcap" in keywords and bool(field(config, "attn_logit_softcapping")),
        sinks="s_aux" in keywords,
        dropout=any(rates),
    )


def _learns_a_bias(model: Any) -> bool:
    return any(word in name for name, _ in model.named_parameters() for word in _BIAS_WEIGHTS)


def _fills_a_mask(module: Any) -> bool:
    """Whether its methods, or the functions that they call, use a float mask's very low number."""
    methods = vars(type(module)).values()
    functions = [inspect.unwrap(each) for each in methods if inspect.isfunction(each)]
    helpers = [each.__globals__.get(name) for each in functions for name in each.__code__.co_names]
    codes = [each.__code__ for each in (*functions, *helpers) if inspect.isfunction(each)]
    return any("finfo" in code.co_names or -10000.0 in code.co_consts for code in codes)


def _keywords_passed(module: Any) -> set[object]:
    """The names of the keywords in the calls that the module's forward makes."""
    constants = inspect.unwrap(type(module).forward).__code__.co_consts
    return {name for each in constants for name in (each if isinstance(each, tuple) else [each])}
