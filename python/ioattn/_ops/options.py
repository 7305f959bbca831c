"""The options that every form of attention shares, from keywords to what the binding takes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, cast

import torch
from torch import Tensor

from ioattn._native._core import MAX_TENSORS
from ioattn._ops.advice import unknown_option
from ioattn._ops.arguments import flag, integer, number, numbers, plain_tensor, wrong_type
from ioattn._ops.block_mask import BlockMask
from ioattn._torch import exporting, is_any_autocast_enabled
from ioattn._trace import trace

_Function = TypeVar("_Function", bound=Callable[..., object])

Anchor = Literal["end", "length", "start"] | int
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Keywords(TypedDict, total=False):
    """The options as users give them."""

    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    anchor: Anchor | None
    kv_lengths: Tensor | None
    mask: Tensor | None
    block_mask: BlockMask | None
    bias: Tensor | None
    alibi_slopes: Tensor | None
    softcap: float | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    sinks: Tensor | None
    dropout_p: float
    dropout_seed: Tensor | None
    deterministic: bool | None
    allow_tf32: bool


class Options(TypedDict, total=False):
    """The options as the binding and the operators take them.

    One that is off is left out, so a call pays only for those that it uses.
    """

    scale: float
    causal: bool
    anchor: int  # The first query's position. It excludes anchor_name.
    anchor_name: str
    left: int
    right: int
    softcap: float
    dropout_p: float
    deterministic: bool
    allow_tf32: bool
    query_block: int
    key_block: int
    sparse_shape: Sequence[int]

    bias: Tensor
    sinks: Tensor
    alibi_slopes: Tensor
    mask: Tensor
    dropout_seed: Tensor
    kv_lengths: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    blocks: Tensor
    prepared: Tensor
    full_blocks: Tensor
    full_prepared: Tensor

    # A function's code. Its numbers and its tensors have entries of their own; see CAPTURED.
    score_mod: str
    mask_mod: str
    return_max: bool

    # Only the pass in 8 bits sets these four.
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    allow_fp8: bool

    batch_invariant: bool
    heads_first: bool  # q, k and v are (batch, heads, length, dim).
    out_heads_first: bool  # So is the output, though its memory keeps the heads inside.


#: The names of the tensors that each function captures, in order.
CAPTURED = {name: [f"{name}_{i}" for i in range(MAX_TENSORS)] for name in ("score_mod", "mask_mod")}
TENSOR_OPTIONS = frozenset(
    [name for name, kind in Options.__annotations__.items() if kind is Tensor]
    + CAPTURED["score_mod"]
    + CAPTURED["mask_mod"]
)
#: The keywords whose default is not None.
_DEFAULTS = {"causal": False, "dropout_p": 0.0, "allow_tf32": False}


def parse(
    like: Tensor,
    keywords: Mapping[str, Any],
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Options:
    """Checks the types and, if dropout needs one, draws a seed on the device of `like`."""
    options: Any = {}
    for name, value in keywords.items():
        if name in _CHECKS:
            if value is not None or name in _DEFAULTS:
                options[name] = _CHECKS[name](name, value)
        elif name not in _EXPANSIONS:
            raise unknown_option(name, Keywords.__optional_keys__)
        elif value is not None:
            options.update(_EXPANSIONS[name](value, like))
    if cu_seqlens_q is not None:
        options["cu_seqlens_q"] = plain_tensor("cu_seqlens_q", cu_seqlens_q)
    if cu_seqlens_k is not None:
        options["cu_seqlens_k"] = plain_tensor("cu_seqlens_k", cu_seqlens_k)
    if "deterministic" not in options and torch.are_deterministic_algorithms_enabled():
        options["deterministic"] = True
    if "dropout_p" in options and options["dropout_p"] > 0 and "dropout_seed" not in options:
        options["dropout_seed"] = torch.randint(0, 2**63 - 1, (2,), device=like.device)
    if is_any_autocast_enabled():
        for name in ("bias", "sinks", "alibi_slopes"):
            if name in options:
                options[name] = numbers(name, options[name], like)
    return options  # type: ignore[no-any-return]


def rank_of(options: Options) -> int:
    """The number of axes of q, k and v."""
    return 3 if "cu_seqlens_q" in options else 4


def without(options: Options, *names: str) -> Options:
    return cast(Options, {name: value for name, value in options.items() if name not in names})


def split(options: Options) -> tuple[Options, dict[str, Tensor]]:
    """The options that are not tensors, and those that are, which autograd has to save."""
    scalars: Any = {}
    tensors: Any = {}
    for name, value in options.items():
        (tensors if name in TENSOR_OPTIONS else scalars)[name] = value
    return scalars, tensors


def joined(scalars: Options, names: Sequence[str], tensors: Sequence[Tensor]) -> Options:
    """Undoes `split`. Checkpointing and offloading bring saved tensors back as other objects."""
    if not names:
        return scalars
    return cast(Options, {**scalars, **dict(zip(names, tensors, strict=True))})


def reseeded(seed: Tensor, part: int) -> Tensor:
    """Dropout's bits follow indices that restart in each part of the work, so each gets a seed.

    The factor keeps the parts of one call apart from those of a call with a nearby seed.
    """
    return seed ^ (part * 0x9E3779B97F4A7C15 % 2**63)


def spell_out_options(function: _Function) -> _Function:
    """Makes help() and inspect.signature() list the keywords that `**options` stands for."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=kind
        )
        for name, kind in Keywords.__annotations__.items()
    ]
    parameters = sorted(shared + own, key=lambda p: p.kind)
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def _softcap(name: str, softcap: object) -> float:
    cap = number(name, softcap)
    if cap == 0:  # That is flash_attn's way to switch it off.
        raise ValueError("softcap is 0; it must be positive, or None for no cap")
    return cap


# PyTorch's attn_mask is either of the next two, so each points to the other.
def _mask(name: str, mask: Tensor) -> Tensor:
    if isinstance(mask, BlockMask):
        wrong_type(name, mask, "a torch.Tensor. Pass a BlockMask as block_mask")
    mask = plain_tensor(name, mask)
    if mask.dtype is not torch.bool:
        raise ValueError(
            f"mask has dtype {mask.dtype}; it must be bool, True where a key is visible. Pass ones"
            " and zeros as mask.bool(), and numbers to be added to the scores as bias"
        )
    return mask


def _bias(name: str, bias: Tensor) -> Tensor:
    bias = plain_tensor(name, bias)
    if bias.dtype is torch.bool:
        raise ValueError(
            "bias has dtype torch.bool; it must be float32 or q's. Pass a boolean tensor as mask"
        )
    return bias


def _window(window: object, _: Tensor) -> dict[str, Any]:
    allowed = "a pair (left, right), each a 64-bit integer or None for no bound"
    if not isinstance(window, (tuple, list)):
        wrong_type("window", window, allowed)
    if len(window) != 2:
        raise ValueError(f"window is {window}; it must be {allowed}")
    return {
        side: integer(f"window's {side} bound", bound, "a 64-bit integer or None")
        for side, bound in zip(("left", "right"), window, strict=True)
        if bound is not None
    }


def _anchor(anchor: object, _: Tensor) -> dict[str, Any]:
    allowed = '"end", "length", "start" or a 64-bit integer'
    if not isinstance(anchor, str):
        return {"anchor": integer("anchor", anchor, allowed)}
    if anchor == "start":
        return {"anchor": 0}
    if anchor not in ("end", "length"):
        raise ValueError(f"anchor is {anchor!r}; it must be {allowed}")
    return {"anchor_name": anchor}


def _block_mask(block_mask: object, like: Tensor) -> dict[str, Any]:
    if not isinstance(block_mask, BlockMask):
        wrong_type(
            "block_mask",
            block_mask,
            "an ioattn.BlockMask (create_block_mask's are for flex_attention)",
        )
    blocks, prepared = block_mask._tensors_on(like.device)
    query_block, key_block = block_mask.block_size
    parts = {"blocks": blocks, "query_block": query_block, "key_block": key_block}
    if block_mask._sparse_shape is not None:
        parts["sparse_shape"] = block_mask._sparse_shape
    # The prepared bytes belong to one version of the library, and a saved program does not.
    if prepared is not None and not exporting():
        parts["prepared"] = prepared
    return parts


def _function(name: str, function: Any, like: Tensor) -> dict[str, Any]:
    options = trace(name, function, like)
    for key in CAPTURED[name]:
        if key not in options:
            break
        options[key] = plain_tensor(f"a tensor that {name} captures", options[key])
    return options


#: Each of these keywords is an option of the same name. check(name, value) returns its value.
_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "scale": number,
    "causal": flag,
    "softcap": _softcap,
    "dropout_p": number,
    "deterministic": flag,
    "allow_tf32": flag,
    "bias": _bias,
    "sinks": plain_tensor,
    "alibi_slopes": plain_tensor,
    "mask": _mask,
    "dropout_seed": plain_tensor,
    "kv_lengths": plain_tensor,
}
#: Each of these stands for the options that expand(value, q) returns.
_EXPANSIONS: dict[str, Callable[[object, Tensor], dict[str, Any]]] = {
    "window": _window,
    "anchor": _anchor,
    "block_mask": _block_mask,
    "score_mod": lambda function, like: _function("score_mod", function, like),
    "mask_mod": lambda function, like: _function("mask_mod", function, like),
}
