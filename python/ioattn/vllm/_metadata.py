"""What the layers need to know of one step of vLLM's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from ioattn.vllm._pages import common_prefix

#: This key of vLLM's `additional_config` turns on the search for a prefix that all requests share.
SHARED_PREFIX = "ioattn_shared_prefix"


@dataclass
class IoattnMetadata:
    """The tensors are views of buffers that outlive the step, so a CUDA graph sees later steps'
    values. The names are those of vLLM's own back ends, which some models read."""

    num_actual_tokens: int  #: In a CUDA graph, it counts the padding too.
    query_start_loc: Tensor
    seq_lens: Tensor  #: They count the step's own tokens, and are 0 for padding.
    block_table: Tensor
    causal: bool
    shared_prefix: Tensor | None


class IoattnMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        settings = vllm_config.additional_config
        wanted = isinstance(settings, dict) and settings.get(SHARED_PREFIX)
        self.shared_prefix = torch.zeros((), dtype=torch.int32, device=device) if wanted else None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        """The kernels read every length on the device, so a graph serves any mix of requests."""
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> IoattnMetadata:
        """vLLM always passes a `common_prefix_len` of 0, so the prefix comes from the table."""
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError("ioattn does not support a causal flag for each request")
        metadata = IoattnMetadata(
            step.num_actual_tokens,
            step.query_start_loc[: step.num_reqs + 1],
            step.seq_lens[: step.num_reqs],
            step.block_table_tensor[: step.num_reqs],
            step.causal,
            self.shared_prefix if step.causal else None,
        )
        self.update_draft_decode_metadata(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: IoattnMetadata) -> None:
        """Only the prefix is derived from the step's tensors. A CUDA graph can capture this."""
        if metadata.shared_prefix is not None:
            table, page_size = metadata.block_table, self.kv_cache_spec.block_size
            metadata.shared_prefix.copy_(common_prefix(table, metadata.seq_lens, page_size))
