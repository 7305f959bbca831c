"""The back end under vLLM's own Attention layer and metadata, against unfused attention in fp64."""

import math
from itertools import accumulate

import pytest
import torch
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import ioattn.vllm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.float16
HEADS, KV_HEADS, DIM, PAGE, PAGES, WIDTH, SCALE = 4, 2, 32, 16, 40, 6, 0.3
TOKENS, REQUESTS = 160, 6  # Every step is padded to these sizes, as for a CUDA graph.
#: Each step lists its requests' queries. They continue the sequences of the step before.
STEPS = [40, 33, 50, 35], [1, 20, 1, 4], [1, 1, 1]


def backend():
    return AttentionBackendEnum["IOATTN"].get_class()


class Served:
    """Holds one layer with its cache, and the buffers that a model runner keeps between steps."""

    def __init__(self, layout=KVCacheLayout.LBNHC, cache_dtype="auto", shared=0, **options):
        torch.manual_seed(0)
        self.config = VllmConfig(additional_config={"ioattn_shared_prefix": shared > 0})
        cache_config = CacheConfig(block_size=PAGE, cache_dtype=cache_dtype)
        with set_current_vllm_config(self.config), set_default_torch_dtype(DTYPE), DEVICE:
            self.layer = Attention(
                *(HEADS, DIM, SCALE, KV_HEADS),
                cache_config=cache_config,
                attn_backend=backend(),
                prefix="layer",
                **options,
            )
        self.options, v_dim = options, self.layer.head_size_v
        stored = DTYPE if cache_dtype == "auto" else torch.uint8
        spec = AttentionSpec(block_size=PAGE, num_kv_heads=KV_HEADS, head_size=DIM, dtype=stored)
        self.builder = backend().get_builder_cls()(spec, ["layer"], self.config, DEVICE)
        with DEVICE:
            shape = 2, PAGES, KV_HEADS, PAGE, DIM + v_dim
            layers = torch.empty_permuted(shape, layout.stride_order, dtype=stored)
            self.layer.kv_cache = layers.fill_(math.nan if stored == DTYPE else 0x7F)[1]
            self.table = torch.randperm(PAGES)[: REQUESTS * WIDTH].view(REQUESTS, WIDTH).int()
            self.table[:, :shared] = self.table[0, :shared]
            self.offsets, self.lengths = (
                torch.zeros(REQUESTS + 1).int(),
                torch.zeros(REQUESTS).int(),
            )
            self.slots = torch.zeros(TOKENS).long()
            sizes = (HEADS, DIM), (KV_HEADS, DIM), (KV_HEADS, v_dim)
            self.inputs = [torch.zeros(TOKENS, *size, dtype=DTYPE) for size in sizes]
            self.k, self.v = (torch.zeros(PAGES * PAGE, *size).double() for size in sizes[1:])

    def slots_of(self, request):
        slots = self.table[request, :, None] * PAGE + torch.arange(PAGE, device=DEVICE)
        return slots.flatten()[: self.lengths[request]]

    def schedule(self, queries, causal=True):
        """Fills the buffers in place. The values are multiples of 1/4, which e4m3 holds exactly."""
        padded = torch.tensor(queries + [0] * (REQUESTS - len(queries)), device=DEVICE)
        self.offsets[1:] = padded.cumsum(0)
        self.lengths.add_(padded).mul_(padded > 0)
        self.slots.fill_(-1)
        self.slots[: sum(queries)] = torch.cat(
            [self.slots_of(n)[-q:] for n, q in enumerate(queries)]
        )
        for tensor in self.inputs:
            tensor.copy_(torch.randint_like(tensor, -8, 9) / 4)
        live = self.slots[: sum(queries)]
        self.k[live], self.v[live] = (tensor[: len(live)].double() for tensor in self.inputs[1:])
        step = CommonAttentionMetadata(
            query_start_loc=self.offsets,
            query_start_loc_cpu=self.offsets.cpu(),
            seq_lens=self.lengths,
            num_reqs=REQUESTS,
            num_actual_tokens=TOKENS,
            max_query_len=max(queries),
            max_seq_len=int(self.lengths.max()),
            block_table_tensor=self.table,
            slot_mapping=self.slots,
            causal=causal,
        )
        return self.builder.build(0, step)

    @torch.no_grad()
    def run(self, metadata):
        with set_forward_context(
            {"layer": metadata}, self.config, slot_mapping={"layer": self.slots}
        ):
            return self.layer(*(tensor.flatten(1) for tensor in self.inputs))

    def expected(self, request, q, causal):
        slots, group = self.slots_of(request), HEADS // KV_HEADS
        k, v = (cache[slots].repeat_interleave(group, 1) for cache in (self.k, self.v))
        scores = SCALE * torch.einsum("ihd,jhd->hij", q.double(), k)
        keys = torch.arange(len(k), device=DEVICE)
        behind = keys[-len(q) :, None] - keys
        if cap := self.options.get("logits_soft_cap"):
            scores = cap * torch.tanh(scores / cap)
        if slopes := self.options.get("alibi_slopes"):
            scores -= torch.tensor(slopes, device=DEVICE)[:, None, None] * behind
        hidden = behind.abs() >= self.options.get("per_layer_sliding_window", math.inf)
        weights = scores.masked_fill(hidden | (causal & (behind < 0)), -math.inf).exp()
        sinks = self.options.get("sinks", torch.tensor([-math.inf], device=DEVICE))
        weights /= weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None]
        return torch.einsum("hij,jhd->ihd", weights, v).flatten(1)

    def check(self, out, queries, causal=True):
        ends = list(accumulate(queries))
        for request, (count, end) in enumerate(zip(queries, ends, strict=True)):
            expected = self.expected(request, self.inputs[0][end - count : end], causal)
            torch.testing.assert_close(out[end - count : end].double(), expected, atol=4e-3, rtol=0)
        assert not out[ends[-1] :].any()

    def serve(self, steps=STEPS, causal=True):
        for queries in steps:
            self.check(self.run(self.schedule(queries, causal)), queries, causal)


@pytest.mark.parametrize("layout", KVCacheLayout, ids=lambda layout: layout.name)
def test_every_layout_of_the_cache(layout):
    Served(layout).serve()


OPTIONS = {
    "window": {"per_layer_sliding_window": 9},
    "softcap": {"logits_soft_cap": 2.0},
    "alibi": {"alibi_slopes": [0.5, 0.25, 0.1, 0.01]},
    "sinks": {"sinks": torch.tensor([0.0, 3.0, 6.0, 9.0], dtype=DTYPE, device=DEVICE)},
    "narrow values": {"head_size_v": 16},
}
OPTIONS["all"] = {name: value for each in OPTIONS.values() for name, value in each.items()}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    Served(**OPTIONS[name]).serve()


@pytest.mark.parametrize("k_scale", [0.25, [0.25, 2.0]], ids=["for a layer", "for each head"])
def test_an_fp8_cache_with_scales(k_scale):
    served = Served(cache_dtype="fp8")
    served.layer._k_scale = torch.tensor(k_scale, device=DEVICE)
    served.layer._v_scale.fill_(0.5)
    served.serve()


@pytest.mark.parametrize("attn_type", ["decoder", "encoder_only"])
@pytest.mark.parametrize("options", [{}, OPTIONS["window"]], ids=["full", "window"])
def test_without_a_causal_mask(attn_type, options):
    steps = STEPS if attn_type == "decoder" else STEPS[:1]
    Served(attn_type=attn_type, **options).serve(steps, causal=False)


def test_a_shared_prefix_is_found_and_changes_nothing():
    served = Served(shared=2)
    served.serve([[40]])
    served.lengths[1:3] = 2 * PAGE
    for queries in [1, 7, 12], [1, 1, 1]:
        metadata = served.schedule(queries)
        assert metadata.shared_prefix == 2 * PAGE
        served.check(served.run(metadata), queries)


@pytest.mark.parametrize("shared", [0, 2])
def test_the_first_steps_metadata_serves_later_steps_as_in_a_cuda_graph(shared):
    """Without a GPU, the layer runs again where a graph would be replayed."""
    served = Served(shared=shared)
    assert served.builder.get_cudagraph_support(None, None) == AttentionCGSupport.ALWAYS
    first = served.schedule([40])
    out = served.run(first)
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = served.run(first)
    served.lengths[1:4] = shared * PAGE
    for queries in STEPS[1:]:
        served.schedule(queries)
        if DEVICE.type == "cuda":
            graph.replay()
        else:
            out = served.run(first)
        served.check(out, queries)


def test_a_run_that_measures_memory_gives_zeros():
    served = Served()
    with set_forward_context(None, served.config, slot_mapping={}):
        assert not served.layer(*served.inputs).any()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({}, None),
        ({"kv_cache_dtype": "fp8", "has_sink": True, "has_sliding_window": True}, None),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "float16 KV cache"),
        ({"head_size": 1024}, "head_size"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_dcp": True}, "DCP"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder"),
        ({"device_capability": DeviceCapability(7, 0)}, "compute capability"),
    ],
    ids=str,
)
def test_vllm_refuses_by_name(change, named):
    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 16}
    usual |= {"device_capability": DeviceCapability(9, 0), "attn_type": "decoder"}
    flags = "use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"
    reasons = backend().validate_configuration(**usual | dict.fromkeys(flags, False) | change)
    assert [named in reason for reason in reasons] == [True] * bool(named)


def test_a_layer_refuses_by_name():
    with pytest.raises(NotImplementedError, match="dual_chunk_attention_config"):
        Served(dual_chunk_attention_config={})
    with pytest.raises(NotImplementedError, match="causal flag for each request"):
        Served().schedule([1], causal=torch.ones(REQUESTS, dtype=torch.bool))


def test_registering_again_is_harmless():
    ioattn.vllm.register()
    assert backend().get_name() == "IOATTN"
