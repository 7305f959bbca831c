"""Builds the models suite's models from configs, with random weights and a random batch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ioattn.bench.huggingface import IGNORED
from ioattn.bench.measure import Tensors

LORA_RANK = 16
LORA_TARGETS = ("q_proj", "v_proj")  # peft adapts these in a Llama by default.
PATCH = 16


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    vocabulary: int  #: An image classifier has this many classes.

    def as_config(self) -> dict[str, int]:
        return {
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "hidden_size": self.width,
            "intermediate_size": 4 * self.width,
        }


class Recipe(NamedTuple):
    step: str  #: It is "training" or "generate".
    name: str
    #: It returns the model and its keyword arguments, on PyTorch's default device.
    build: Callable[[ModuleType, "Recipe", torch.dtype], tuple[Any, Tensors]]
    size: Size
    batch: int
    length: int  #: It counts tokens, an image's patches, or the positions of Whisper's encoder.

    @property
    def label(self) -> str:
        return f"{self.name}, {self.batch} x {self.length}"

    def tokens(self) -> Tensor:
        return torch.randint(1, self.size.vocabulary, (self.batch, self.length))

    def padding_mask(self) -> Tensor:
        """The sequences keep from all of the length to half of it, and are padded on the right."""
        kept = torch.linspace(self.length, self.length // 2, self.batch).long()
        return (torch.arange(self.length) < kept[:, None]).long()


class LoRA(nn.Module):
    """Adds a product of low rank, in float32, to a frozen linear layer."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, LORA_RANK, bias=False)
        self.up = nn.Linear(LORA_RANK, base.out_features, bias=False)
        nn.init.normal_(self.up.weight, std=0.02)  # With the usual zeros, `down` has no gradient.

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.base(x), self.up(self.down(x)))


def llama(transformers: ModuleType, size: Size, dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(
        **size.as_config(),
        num_key_value_heads=size.heads // 4,
        vocab_size=size.vocabulary,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=None,  # No sequence may end early.
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)


def _prompted(transformers: ModuleType, recipe: Recipe, dtype: torch.dtype) -> tuple[Any, Tensors]:
    mask = recipe.padding_mask().flip(1)
    inputs = {"input_ids": recipe.tokens() * mask, "attention_mask": mask}
    return llama(transformers, recipe.size, dtype), inputs


def _lora(transformers: ModuleType, recipe: Recipe, dtype: torch.dtype) -> tuple[Any, Tensors]:
    model, tokens = llama(transformers, recipe.size, dtype), recipe.tokens()
    model.config.use_cache = False
    for layer in model.model.layers:
        for name in LORA_TARGETS:
            setattr(layer.self_attn, name, LoRA(getattr(layer.self_attn, name)))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def _vit(transformers: ModuleType, recipe: Recipe, dtype: torch.dtype) -> tuple[Any, Tensors]:
    size, side = recipe.size, PATCH * round(recipe.length**0.5)
    config = transformers.ViTConfig(
        **size.as_config(), image_size=side, patch_size=PATCH, num_labels=size.vocabulary
    )
    return transformers.ViTForImageClassification(config), {
        "pixel_values": torch.randn(recipe.batch, 3, side, side),
        "labels": torch.randint(size.vocabulary, (recipe.batch,)),
    }


def _bert(transformers: ModuleType, recipe: Recipe, dtype: torch.dtype) -> tuple[Any, Tensors]:
    size, mask = recipe.size, recipe.padding_mask()
    config = transformers.BertConfig(**size.as_config(), vocab_size=size.vocabulary, num_labels=9)
    return transformers.BertForTokenClassification(config), {
        "input_ids": recipe.tokens() * mask,
        "attention_mask": mask,
        "labels": torch.randint_like(mask, config.num_labels).where(mask == 1, IGNORED),
    }


def _whisper(transformers: ModuleType, recipe: Recipe, dtype: torch.dtype) -> tuple[Any, Tensors]:
    size = recipe.size
    stack = {"layers": size.layers, "attention_heads": size.heads, "ffn_dim": 4 * size.width}
    config = transformers.WhisperConfig(
        **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in stack.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        d_model=size.width,
        vocab_size=size.vocabulary,
        max_source_positions=recipe.length,
        use_cache=False,
    )
    return transformers.WhisperForConditionalGeneration(config), {
        "input_features": torch.randn(recipe.batch, config.num_mel_bins, 2 * recipe.length),
        # Thirty seconds of speech are 1500 positions, and about a hundred tokens.
        "labels": torch.randint(1, size.vocabulary, (recipe.batch, recipe.length // 15)),
    }


LLAMA = Size(16, 32, 2048, 128256)  # Llama 3.2 1B has these sizes.
TINY = Size(2, 4, 64, 128)
RECIPES = {
    "cuda": (
        Recipe("generate", "Llama 1B", _prompted, LLAMA, 8, 256),
        Recipe("training", "Llama 1B with LoRA", _lora, LLAMA, 2, 250),
        Recipe("training", "ViT-B/16", _vit, Size(12, 12, 768, 1000), 32, 196),
        Recipe("training", "BERT-base", _bert, Size(12, 12, 768, 30522), 32, 128),
        Recipe("training", "Whisper-small", _whisper, Size(12, 12, 768, 51865), 2, 1500),
    ),
    "cpu": (
        Recipe("generate", "tiny Llama", _prompted, TINY, 3, 20),
        Recipe("training", "tiny Llama with LoRA", _lora, TINY, 2, 25),
        Recipe("training", "tiny ViT", _vit, TINY, 4, 16),
        Recipe("training", "tiny BERT", _bert, TINY, 4, 32),
        Recipe("training", "tiny Whisper", _whisper, TINY, 2, 90),
    ),
}
