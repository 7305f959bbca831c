"""One attention layer of a model in vLLM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from ioattn._api.attention import attention_varlen
from ioattn._api.cache import attention_with_cache
from ioattn._ops.options import Keywords
from ioattn.vllm._metadata import IoattnMetadata
from ioattn.vllm._pages import Pages

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")
WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class IoattnImpl(AttentionImpl):  # type: ignore[misc]
    """vLLM reads the attributes, and so fixes their names."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        if others:
            raise NotImplementedError(f"ioattn does not support a layer's {', '.join(others)}")
        if kv_cache_dtype not in CACHE_DTYPES:
            raise NotImplementedError(f"ioattn does not support kv_cache_dtype={kv_cache_dtype!r}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.logits_soft_cap, self.sinks = logits_soft_cap, sinks
        # vLLM's window counts the query's own key.
        self.window_left = None if sliding_window is None else sliding_window - 1
        # vLLM builds a model with its device as the default.
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in WITHOUT_CACHE:
            self._pages(layer, kv_cache).store(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: IoattnMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """The tensors are (tokens, heads, dim). The step's keys are in the cache already."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("ioattn does not support output_scale or output_block_scale")
        if (step := attn_metadata) is None:  # vLLM is measuring the model's memory.
            return output.zero_()
        tokens, offsets = step.num_actual_tokens, step.query_start_loc
        q, out = query[:tokens], output[:tokens]
        if self.attn_type in WITHOUT_CACHE:
            k, v = key[:tokens], value[:tokens]
            attention_varlen(q, k, v, offsets, offsets, out=out, **self._options(causal=False))
            return output
        pages = self._pages(layer, kv_cache)
        attention_with_cache(
            q,
            pages.k,
            pages.v,
            step.seq_lens,
            page_table=step.block_table,
            cu_seqlens_q=offsets,
            k_scale=pages.k_scale,
            v_scale=pages.v_scale,
            # A window hides the prefix from most queries.
            shared_prefix=step.shared_prefix if self.window_left is None else None,
            out=out,
            **self._options(step.causal),
        )
        return output

    def _pages(self, layer: Any, kv_cache: Tensor) -> Pages:
        return Pages.of(kv_cache, self.head_size, layer._k_scale, layer._v_scale)

    def _options(self, causal: bool) -> Keywords:
        """Without a causal mask, vLLM's window reaches as far to the right as to the left."""
        options: Keywords = {"scale": self.scale, "causal": causal}
        if self.window_left is not None:
            options["window"] = self.window_left, 0 if causal else self.window_left
        if self.logits_soft_cap:
            options["softcap"] = self.logits_soft_cap
        if self.alibi_slopes is not None:
            options["alibi_slopes"] = self.alibi_slopes
        if self.sinks is not None:
            options["sinks"] = self.sinks
        return options
