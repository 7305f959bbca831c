"""A small random model of any of transformers' types, shrunk from the type's default config."""

import copy
import re

import torch

from transformers_harness import transformers

WIDTH, LAYERS, VOCABULARY, MOST_PARAMETERS = 256, 2, 400, 120_000_000
#: Ordinary tokens lie here, and special ones that had higher ids are moved above them.
TOKENS = range(110, 200)

_HEADS = r"(?!.*(key|value|kv|linear|mamba|index|group)).*(heads|n_head)"
_DEPTH = r"(?!.*(shared|dense|mtp|nextn|conv|feat_extract)).*(_layers|n_layer|depth|num_blocks)"
_WIDTHS = (
    r"(?!.*(head|qk_|conv_dim|position|state_size|rotary))"
    r".*(hidden_size|_dim|d_model|n_embd|_embed|_rank|width|embedding_size|output_size)|dim"
)
#: The most that a field may be, by its name.
_LIMITS = {
    r".*vocab(_size\w*)?": VOCABULARY,
    r".*(intermediate_size\w*|d_ff|n_inner|ffn_size|ff_size|ffn_dim)": WIDTH,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num|linear_num\w*_heads": 4,
    r"num_experts_per_tok\w*|moe_k|moe_topk|top_k_experts|n_shared_experts|index_kpool": 2,
    r"n_group|topk_group|first_k_dense_replace|attn_layer_offset": 1,
    r"num_kv_shared_layers": 0,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 6,
    r"mamba_chunk_size|mamba_d_state|ssm_state_size": 16,
    r"mamba_n_heads": 8,
    r"mm_tokens_per_image": 4,
    r"max_position_embeddings": 4096,
}
#: For fields that some default configs leave at None, although their models need them.
_UNSET = {
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": TOKENS.stop, "<|extra_200|>": TOKENS.stop + 1},
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH,
    "attn_layer_indices": [1],
    "image_token_index": VOCABULARY - 1,
    "audio_token_id": VOCABULARY - 2,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
#: What else a type's default config lacks, or has too much of.
_GLM = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 24, 24]}
}
_TOWERS = {"vision_config": {}, "audio_config": {}}
_ONE_TILE = {"image_grid_pinpoints": [[224, 224]]}
_DECODER = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_CHANGES = {
    # Its default backbone needs timm.
    "conditional_detr": {
        "backbone_config": {"model_type": "resnet", "depths": [1], "hidden_sizes": [32]}
    },
    **dict.fromkeys(["glm4v_text", "glm_image_text"], _GLM),
    **{kind: {"text_config": _GLM} for kind in ("glm4v", "glm46v", "glmga", "glm_image")},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    **dict.fromkeys(["gemma4", "gemma4_unified"], _TOWERS),
    **dict.fromkeys(["llava_next", "llava_next_video", "llava_onevision"], _ONE_TILE),
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "encoder-decoder": {"encoder": {"model_type": "bert"}, "decoder": _DECODER},
    "speech-encoder-decoder": {"encoder": {"model_type": "wav2vec2"}, "decoder": _DECODER},
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": _DECODER},
    "diffusion_gemma": {"text_config": {}, "vision_config": {}},
    "dory": {"num_hidden_layers": 2, "n_input_layers": 1, "n_output_layers": 0},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "xmod": {"default_language": "en_XX"},
    "granitemoehybrid": _HYBRID,
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "nemotron_h": {"chunk_size": 16},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}
#: Widths that are multiples of another.
_WIDER = {
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH},
}


def model_classes():
    """By model type, the name of the barest class that transformers lists."""
    auto, names = transformers.models.auto.modeling_auto, {}
    tables = [table for name, table in vars(auto).items() if re.match(r"MODEL.*_NAMES$", name)]
    for table in [auto.MODEL_MAPPING_NAMES, *tables]:
        for kind, name in table.items():
            names.setdefault(kind, name if isinstance(name, str) else name[0])
    return dict(sorted(names.items()))


def tiny_config(kind, narrow=True):
    """Some models' widths depend on each other in ways that narrowing breaks."""
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(_CHANGES.get(kind, {})))
    _shrink(config, narrow, special_ids={})
    return config


def tiny_model(kind, config, implementation):
    """The same weights for every implementation."""
    build = getattr(transformers, model_classes()[kind])._from_config
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    torch.manual_seed(0)
    model = build(copy.deepcopy(config), **options).float().eval()
    for parameter in model.parameters():  # A gate that starts closed would hide its attention.
        if parameter.numel() and parameter.abs().max() < 1e-3:
            torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim < 2 else 0.05)
    return model


def is_small(kind, config):
    with torch.device("meta"):
        model = getattr(transformers, model_classes()[kind])(copy.deepcopy(config))
    return sum(tensor.numel() for tensor in model.parameters()) <= MOST_PARAMETERS


def _shrink(config, narrow, special_ids):
    fields = dict(vars(config))
    numbers = {name: value for name, value in fields.items() if type(value) is int}
    limits = _LIMITS | ({_WIDTHS: WIDTH} if narrow else {})
    changes = _fewer_layers(fields, numbers) | (_fewer_heads(numbers) if narrow else {})
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, narrow, special_ids)
        elif value is None and name in _UNSET:
            changes[name] = _UNSET[name]
        elif re.fullmatch(r".*token_(id|index)|pad_index", name):
            ids = value if isinstance(value, list) else [value]
            if type(ids[0]) is int and max(ids) >= TOKENS.start:
                changes[name] = special_ids.setdefault(max(ids), TOKENS.stop + len(special_ids))
        elif name in numbers and name not in changes:
            fitting = [limit for names, limit in limits.items() if re.fullmatch(names, name)]
            changes[name] = min([value, *fitting[:1]])
    if "image_size" in numbers:
        patches = "patch_size" in numbers and "depths" not in fields
        changes["image_size"] = min(
            fields["image_size"], 16 * fields["patch_size"] if patches else 256
        )
    if type(fields.get("initializer_range")) is float:
        changes["initializer_range"] = 0.05  # Scores are then far from uniform.
    fields |= changes | (_WIDER.get(config.model_type, {}) if narrow else {})
    if (heads := fields.get("num_attention_heads")) and type(heads) is int:
        if fields.get("num_key_value_heads", 0) is None:
            fields["num_key_value_heads"] = heads
        if fields.get("head_dim", 0) is None:
            fields["head_dim"] = fields["hidden_size"] // heads
    vars(config).update(fields, _experts_implementation_internal="eager")


def _fewer_layers(fields, numbers):
    """Keeps a layer of each kind, and cuts the lists that have an entry for each layer to match."""
    if isinstance(fields.get("depths"), list | tuple):
        return {"depths": [min(depth, LAYERS) for depth in fields["depths"]]}
    changes = {}
    for name, depth in numbers.items():
        # A backbone's stages are named after its layers.
        if not re.fullmatch(_DEPTH, name) or depth <= LAYERS or "stage_names" in fields:
            continue
        lists = {k: v for k, v in fields.items() if isinstance(v, list | tuple) and len(v) == depth}
        kinds = [value for key, value in lists.items() if re.search("_types?$", key)]
        kept = sorted({0, depth - 1, *(each.index(kind) for each in kinds for kind in each)})
        changes |= {key: [value[index] for index in kept] for key, value in lists.items()}
        changes[name] = len(kept)
    for name, value in fields.items():
        names_layers = re.search("(indexes|_layers|layer_indices|layers_indices)$", name)
        if changes and names_layers and name not in changes and isinstance(value, list | tuple):
            changes[name] = [1] if value else []
    return changes


def _fewer_heads(numbers):
    """Heads keep their dim where they can, since rotary embeddings' settings depend on it."""
    dim = numbers.get("head_dim") or numbers.get("d_kv")
    width = next((numbers[n] for n in ("embed_dim", "hidden_size", "d_model") if n in numbers), 512)
    changes = {}
    for name, heads in numbers.items():
        if re.fullmatch(_HEADS, name) and width > WIDTH and heads:
            old_dim = dim or width // heads
            changes[name] = max(WIDTH // old_dim, 2) if old_dim and WIDTH % old_dim == 0 else 4
    for name, heads in numbers.items():
        if re.fullmatch(r"(?!linear).*(key_value|kv)_heads", name) and changes:
            query_heads = next(iter(changes))
            changes[name] = changes[query_heads] // (1 if heads == numbers[query_heads] else 2)
    return changes
