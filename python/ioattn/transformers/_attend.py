"""The attention functions that transformers' models call."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ioattn._api.cache import attention_with_cache
from ioattn._ops.arguments import plain_inputs
from ioattn._ops.eager import attend as run_attention
from ioattn._ops.options import Keywords, Options, parse
from ioattn._torch import pytorch_sdpa
from ioattn.transformers._mask import LazyMask
from ioattn.transformers._models import ACROSS_CHANNELS, NOT_TEXT, is_eager_only
from ioattn.transformers._packing import (
    can_count,
    offsets_of,
    restarts,
    same_sequence,
    same_sequence_function,
)
from ioattn.transformers._pattern import Pattern

# Models pass all their own keywords on, so unknown ones are ignored. These would change the result.
_UNSUPPORTED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "it scales the weights, which are never stored",
    "block_indices": "it selects blocks of keys for each query",
    "sinks": "it holds a sink for each query",
}
_UNSUPPORTED_NAMES = frozenset(_UNSUPPORTED)
# These pass their cache's sliding_window, which eager attention and sdpa do not apply.
_WITHOUT_WINDOW = ("DiffusionGemmaDecoderTextAttention",)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    paged: Callable[[Tensor, Tensor, Tensor, Keywords], Tensor] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, dim), and returns (batch, length, heads, dim) and no weights.

    In continuous batching, `paged` knows the layer's keys and which of them each query sees.
    """
    if not _UNSUPPORTED_NAMES.isdisjoint(others):
        _refuse_unsupported(others)
    # A keyword that is off is left out, which spares it the parsing.
    keywords: Keywords = {"scale": scaling}
    if softcap:
        keywords["softcap"] = softcap
    if s_aux is not None:
        keywords["sinks"] = _logits(s_aux, query)
    if dropout and module.training:
        keywords["dropout_p"] = dropout
    if deterministic:
        keywords["deterministic"] = True
    if paged is not None:
        _refuse_paged(attention_mask=attention_mask, position_bias=position_bias, indices=indices)
        if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            raise ValueError(f"{type(module).__name__} is not causal, as continuous batching needs")
        return paged(query, key, value, keywords), None

    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    # Only a single row with nothing before it can be a flattened batch.
    if position_ids is not None and (
        batch != 1 or queries <= 1 or queries != keys or position_ids.shape != (1, queries)
    ):
        position_ids = None
    marks_samples = not (position_ids is None and cu_seq_lens_q is None and cu_seq_lens_k is None)
    # For a missing name, getattr() on a module takes a microsecond.
    if marks_samples and NOT_TEXT in module.__dict__:
        position_ids = cu_seq_lens_q = cu_seq_lens_k = None

    # As in eager attention, a mask says all there is to say about visibility.
    bias = None
    if attention_mask is None:
        if type(module).__name__ in ACROSS_CHANNELS:
            return pytorch_sdpa(query, key, value, scale=scaling).transpose(1, 2), None
        pattern = Pattern(_window(module, is_causal, sliding_window), keys - queries)
    else:
        pattern, bias = _read(attention_mask, batch, queries, keys, position_ids)
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        pattern = pattern.with_offsets(cu_seq_lens_q, cu_seq_lens_k)
    elif cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    # A mask that the caller has made says all there is to say.
    elif not (position_ids is None or pattern.offsets or isinstance(attention_mask, Tensor)):
        # A compiled checkpoint may not write to the mask, and Inductor fails if two of them share a
        # count that depends on values.
        if module.training and torch.compiler.is_compiling():
            keywords["mask_mod"] = same_sequence_function(_restarts(attention_mask, position_ids))
        else:
            pattern = _split_at_restarts(pattern, attention_mask, position_ids)
    if indices is not None:
        pattern = pattern.with_mask(_selected(indices, keys))
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias
    if bias is not None:
        keywords["bias"] = _logits(bias, query)

    if pattern.offsets is not None:
        return _run_packed(query, key, value, pattern, keywords), None
    options = pattern.options
    if options is None:
        if pattern.needs_device_anchor() and _suits_a_cache(query, key, value, pattern):
            return _run_on_cache(query, key, value, pattern, keywords), None
        options = pattern.to_options(batch, queries, keys)
    return _run(query, key, value, options, keywords), None


def attend_in_windows(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`attend` for a tower's layer, whose offsets cut every row of the batch into windows."""
    _refuse_unsupported(others)
    if attention_mask is not None:
        raise NotImplementedError("attention_mask is not supported together with a tower's windows")
    batch, heads, queries, _ = query.shape
    # Other implementations read the offsets on the host, so they may be on any device.
    of_queries = cu_seq_lens_q.to(query.device)
    of_keys = of_queries if cu_seq_lens_k is cu_seq_lens_q else cu_seq_lens_k.to(query.device)
    pattern = Pattern(_window(module, is_causal, None), offsets=(of_queries, of_keys))
    keywords: Keywords = {
        "scale": scaling,
        "dropout_p": dropout if module.training else 0.0,
        "deterministic": deterministic or None,
    }
    # The rows have the same windows, so they count as further heads.
    q, k, v = (tensor.flatten(0, 1).transpose(0, 1) for tensor in (query, key, value))
    out = _run(q, k, v, pattern.to_options(1, queries, key.shape[2]), keywords)
    return torch.unflatten(out, 1, (batch, heads)).transpose(0, 1), None


def _refuse_unsupported(keywords: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if name in keywords and keywords[name] is not None and keywords[name] is not False:
            raise NotImplementedError(
                f'{name} is not supported by attn_implementation="ioattn": {_UNSUPPORTED[name]}'
            )


def _refuse_paged(**keywords: object) -> None:
    for name, value in keywords.items():
        if value is not None:
            raise NotImplementedError(
                f'{name} is not supported by attn_implementation="ioattn" in continuous batching'
            )


def _window(
    module: torch.nn.Module, causal: bool | None, size: int | tuple[int, int] | None
) -> tuple[int | None, int | None]:
    """For a layer with no mask. A size counts the query's own key; a pair is flash_attn's."""
    if causal is None:
        causal = getattr(module, "is_causal", False)
        # Eager attention never reads the attribute, so models made for it alone get it wrong.
        causal = causal and not is_eager_only(type(getattr(module, "config", None)))
    if size is None or type(module).__name__ in _WITHOUT_WINDOW:
        return None, 0 if causal else None
    bounds = size if isinstance(size, tuple) else (size - 1,) * 2
    left, right = (None if bound < 0 else bound for bound in bounds)
    return left, 0 if causal else right


def _read(
    mask: LazyMask | Tensor, batch: int, queries: int, keys: int, position_ids: Tensor | None
) -> tuple[Pattern, Tensor | None]:
    """A pattern and a bias."""
    if isinstance(mask, LazyMask):
        # Once the model has seen the tensor it may have edited it.
        own_batch, _, own_queries, own_keys = mask.shape
        if mask.built is None and own_keys == keys:
            pattern = mask.current_pattern(position_ids)
            if own_batch == batch and own_queries == queries:
                return pattern, None
            # The mask has to broadcast, which its options need not do.
            unbounded = pattern.window == (None, None) and pattern.offsets is None
            if own_queries == queries or (unbounded and pattern.only_pads()):
                return Pattern(pattern.window, pattern.anchor, pattern.mask, pattern.offsets), None
        mask = mask.tensor()
    return (Pattern(), mask) if mask.is_floating_point() else (Pattern(mask=mask), None)


def _restarts(mask: LazyMask | None, position_ids: Tensor) -> Tensor:
    return restarts(position_ids, None if mask is None else mask.padding)


def _split_at_restarts(pattern: Pattern, mask: LazyMask | None, position_ids: Tensor) -> Pattern:
    """transformers' masks overlook packing if there is a cache or a mask of ones."""
    # The mask carries the result to later layers.
    shared = mask if mask is not None and mask.built is None else None
    if shared is not None and (known := shared.recall(position_ids)) is not None:
        return known
    compiling, length = torch.compiler.is_compiling(), position_ids.shape[1]
    starts = _restarts(mask, position_ids)
    if can_count(starts):
        offsets = offsets_of(starts)
        if compiling or len(offsets) > 2:
            pattern = pattern.with_offsets(offsets, offsets).resolved(1, length, length)
    else:
        pattern = pattern.with_mask(same_sequence(starts))
    if shared is not None:
        shared.remember(position_ids, pattern)
    return pattern


def _selected(indices: Tensor, keys: int) -> Tensor:
    """From each query's keys, (batch, queries, count), to a mask. A negative index is unused."""
    mask = indices.new_zeros((*indices.shape[:2], keys + 1), dtype=torch.bool)
    return mask.scatter(2, indices.long().where(indices >= 0, keys), True)[:, None, :, :keys]


def _logits(tensor: Tensor, q: Tensor) -> Tensor:
    return tensor if tensor.dtype == q.dtype else tensor.float()


def _run(q: Tensor, k: Tensor, v: Tensor, visibility: Options, keywords: Keywords) -> Tensor:
    inputs = plain_inputs(q, k, v)
    options = parse(inputs[0], keywords)
    options.update(visibility)
    out: Tensor = run_attention(inputs, options)
    return out


def _run_packed(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, keywords: Keywords) -> Tensor:
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    # Masks and biases are indexed by row and token, where packed attention counts by sequence.
    if "bias" in keywords or not pattern.only_pads():
        if queries != keys:
            raise NotImplementedError(
                "cu_seq_lens_q with a bias or a 4-D mask needs as many queries as keys"
            )
        mask = pattern.dense(batch, queries, keys, q.device)
        return _run(q, k, v, {"heads_first": True, "mask": mask}, keywords)
    options = pattern.options or pattern.to_options(batch, queries, keys)
    q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
    out = _run(q, k, v, options, keywords)
    return out.view(batch, queries, *out.shape[1:])


def _suits_a_cache(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> bool:
    """attention_with_cache has no gradient, and casts no cache."""
    causal = pattern.window[1] == 0
    return causal and q.dtype == k.dtype == v.dtype and not torch.is_grad_enabled()


def _run_on_cache(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, keywords: Keywords) -> Tensor:
    """Only attention_with_cache reads the queries' position on the device."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    lengths = cast(Tensor, pattern.anchor + q.shape[1]).expand(q.shape[0])
    keywords["causal"], keywords["mask"] = True, pattern.mask
    if pattern.window[0] is not None:
        keywords["window"] = pattern.window
    return attention_with_cache(q, k, v, lengths, **keywords)
