"""What ioattn must know of a whole model, which its attention and mask functions are not told.

transformers has no callback for a model that takes an implementation, so `watch` wraps the methods
of PreTrainedModel that every such model runs.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from ioattn.transformers._towers import pack_windows

#: Set on the layers that attend over something else than the model's text, such as an image.
NOT_TEXT = "_ioattn_not_text"
#: These attend across channels, with an image's tokens as the head dim. That has no bound, so no
#: kernel serves them all. Their few scores are left to PyTorch.
ACROSS_CHANNELS = ("Florence2VisionChannelAttention",)


@functools.cache
def watch() -> None:
    _after("get_correct_attn_implementation", _refuse_in_tables)
    _after("post_init", _survey)
    _after("set_attn_implementation", _switch)


def _after(name: str, action: Callable[[Any], None]) -> None:
    method = getattr(PreTrainedModel, name)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        action(self)
        return result

    setattr(PreTrainedModel, name, wrapper)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def defaults_to_sdpa(config_class: type) -> bool:
    """Whether the models that this kind of config describes take "sdpa" rather than "eager"."""
    return any(model._supports_sdpa for model in _models_of(config_class))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_eager_only(config_class: type) -> bool:
    """Whether they are transformers' own, and have neither an sdpa nor a flash path."""
    return _is_eager_only(config_class)


@functools.cache
def _is_eager_only(config_class: type) -> bool:
    return config_class.__module__.startswith("transformers.models.") and not any(
        model._supports_sdpa or model._supports_flash_attn for model in _models_of(config_class)
    )


@functools.cache
def _models_of(config_class: type) -> list[Any]:
    """Those that take this kind of config or, for that of a mere part, the rest of its family."""
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is not None]
    own = [model for model in models if model.config_class is config_class]
    return own or [
        model for model in models if model.config_class.__module__ == config_class.__module__
    ]


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _refuse_in_tables(model: Any) -> None:
    """Older models look their attention class up by the implementation's name, in a dict."""
    if model.config._attn_implementation != "ioattn":
        return
    for base in type(model).__mro__:
        for table in list(getattr(sys.modules.get(base.__module__), "__dict__", {}).values()):
            if type(table) is dict and isinstance(table.get("eager"), type):
                table.setdefault("ioattn", functools.partial(_refuse, table["eager"].__name__))


def _refuse(layer: str, config: Any, *_: object, **__: object) -> NoReturn:
    raise ValueError(
        f'{config.model_type} cannot use attn_implementation="ioattn": its {layer} does not call'
        " transformers' AttentionInterface. Leave attn_implementation out or, if this is one part"
        ' of a model, name the other parts alone, as in {"text_config": "ioattn"}'
    )


def _prepare_layers(model: Any) -> None:
    _mark_layers(model)
    for _, layer, _ in attention_layers(model):
        pack_windows(layer)


def _switch(model: Any) -> None:
    _prepare_layers(model)
    _name_channel_attention(model)


def _survey(model: Any) -> None:
    _prepare_layers(model)
    if any(_asks_for_ioattn(part) for part in model.modules()) and not _is_part_of_another(model):
        _release_idle_parts(model)
        _name_channel_attention(model)


def _asks_for_ioattn(module: Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.config._attn_implementation == "ioattn"


def _is_part_of_another(model: Module) -> bool:
    """Whether another model's constructor is building this one."""
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


@functools.cache
def _calls_interface(kind: type) -> bool:
    methods = (each for base in kind.__mro__ for each in vars(base).values())
    functions = (inspect.unwrap(each) for each in methods if inspect.isfunction(each))
    return not issubclass(kind, PreTrainedModel) and any(
        {"ALL_ATTENTION_FUNCTIONS", "get_interface"}.intersection(function.__code__.co_names)
        for function in functions
        if inspect.isfunction(function)
    )


def attention_layers(
    module: Module, owner: Any = None, path: str = ""
) -> Iterator[tuple[str, Any, Any]]:
    """The modules that call the attention function: path, module, and the nearest model."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    kind: type = type(module)
    if _calls_interface(kind):
        yield f"{path}.{kind.__name__}".lower(), module, owner
    for name, child in module.named_children():
        yield from attention_layers(child, owner, f"{path}.{name}")


def layers_with_positions(model: Any) -> set[Module]:
    """Those that the model's position_ids may reach, and split into samples."""
    _mark_layers(model)
    return {
        layer
        for _, layer, owner in attention_layers(model)
        if NOT_TEXT not in vars(layer)
        and (_takes_text(model) or "position_ids" in inspect.signature(owner.forward).parameters)
    }


def _mark_layers(model: Any) -> None:
    """Models pass the text's offsets and positions on to every layer, those of their towers too."""
    layers = list(attention_layers(model))
    towers = {layer for _, layer, owner in layers if not _reads_text(layer, owner)}
    if len(towers) == len(layers) and not _takes_text(model):
        return  # The offsets can only describe what else the model takes.
    text_to_text = model.config.is_encoder_decoder and not towers
    for path, layer, _ in layers:
        crosses = any(word in path for word in ("cross", "encoder_attn", "encdec"))
        if layer in towers or (crosses and not text_to_text):
            setattr(layer, NOT_TEXT, True)


def _config_of(layer: Module, owner: Any) -> Any:
    """The layer's own config or, if it has none, that of the model that owns it."""
    return getattr(layer, "config", owner.config)


def _reads_text(layer: Module, owner: Any) -> bool:
    configs = owner.config, getattr(owner.config, "text_config", None)
    own_config = isinstance(_config_of(layer, owner), tuple(map(type, configs)))
    return own_config and _takes_text(owner)


def _takes_text(model: Any) -> bool:
    return "input_ids" in inspect.signature(model.forward).parameters


def _release_idle_parts(model: Any) -> None:
    """Names the parts that would never call ioattn, and gives them their default implementation."""
    idle = list(_idle_parts(model))
    in_use = {id(_config_of(layer, owner)) for _, layer, owner in attention_layers(model)}
    for part in (each for top in idle for each in top.modules()):
        if _asks_for_ioattn(part) and id(part.config) not in in_use:
            part.config._attn_implementation_internal = part.get_correct_attn_implementation(None)
    # A part with no attention at all, such as a vocoder, is nothing to warn of.
    names = [type(part).__name__ for part in idle if part is model or _has_attention(part)]
    if names:
        warnings.warn(
            f'attn_implementation="ioattn" has no effect on {" and ".join(dict.fromkeys(names))},'
            " where no layer calls transformers' AttentionInterface",
            stacklevel=1,
        )


def _name_channel_attention(model: Any) -> None:
    kinds = {
        type(layer).__name__
        for _, layer, owner in attention_layers(model)
        if _asks_for_ioattn(owner)
    }
    for name in sorted(kinds.intersection(ACROSS_CHANNELS)):
        warnings.warn(
            f'attn_implementation="ioattn" leaves {name} to PyTorch, since its head dim grows with'
            " the image",
            stacklevel=1,
        )


def _idle_parts(module: Module) -> Iterator[Any]:
    if _asks_for_ioattn(module) and not any(attention_layers(module)):
        yield module
    else:
        for child in module.children():
            yield from _idle_parts(child)


def _has_attention(part: Module) -> bool:
    return any("Attention" in type(module).__name__ for module in part.modules())
