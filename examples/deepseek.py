"""Decodes a small random DeepSeek-V3 from its latent cache, beside transformers' eager attention.

The model expands each token's 512 latent channels into a key and a value for every head. Here those
two projections move to the queries and to the output. All heads then share one cached row of 576
channels, whose first 512 are also the values.

Needs `pip install transformers`, and downloads nothing.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

import ioattn

#: Turing has too little shared memory for 576 channels in float32.
DEVICE = (
    "cuda" if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] > 7 else "cpu"
)
BATCH, PROMPT, NEW_TOKENS = 2, 20, 12
#: The attention has DeepSeek-V3's dims, which are the config's defaults. All else is small.
CONFIG = DeepseekV3Config(
    vocab_size=500,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=8,
    q_lora_rank=64,
    initializer_range=0.3,
    eos_token_id=None,
)


class LatentAttention(nn.Module):
    """Takes the place of one layer's attention, and keeps that layer's cache."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        width = CONFIG.kv_lora_rank + CONFIG.qk_rope_head_dim
        self.cache = torch.empty(BATCH, PROMPT + NEW_TOKENS, 1, width, device=DEVICE)
        self.length = 0
        by_head = original.kv_b_proj.weight.unflatten(0, (CONFIG.num_attention_heads, -1))
        self.to_keys, self.to_values = by_head.split(
            [CONFIG.qk_nope_head_dim, CONFIG.v_head_dim], dim=1
        )

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: object
    ) -> tuple[Tensor, None]:
        layer, rope = self.original, CONFIG.qk_rope_head_dim
        q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden_states)))
        q = q.unflatten(-1, (CONFIG.num_attention_heads, -1))
        k = layer.kv_a_proj_with_mqa(hidden_states)[:, :, None]
        q_turned, k_turned = apply_rotary_pos_emb_interleave(
            q[..., -rope:], k[..., -rope:], *position_embeddings, unsqueeze_dim=2
        )
        q_latent = torch.einsum("bthd,hdc->bthc", q[..., :-rope], self.to_keys)
        out = ioattn.attention_with_cache(
            torch.cat([q_latent, q_turned], dim=-1),
            self.cache,
            self.cache[..., :-rope],
            self.length,
            new_k=torch.cat([layer.kv_a_layernorm(k[..., :-rope]), k_turned], dim=-1),
            causal=True,
            scale=layer.scaling,
        )
        self.length += out.shape[1]
        return layer.o_proj(torch.einsum("bthc,hdc->bthd", out, self.to_values).flatten(2)), None


def generate(model: Any, prompts: Tensor) -> Tensor:
    """Returns the new tokens, which are chosen greedily."""
    for layer in model.model.layers:
        layer.self_attn = LatentAttention(layer.self_attn)
    tokens, positions, made = prompts, torch.arange(PROMPT, device=DEVICE)[None], []
    for _ in range(NEW_TOKENS):
        logits = model(tokens, position_ids=positions, use_cache=False).logits
        tokens, positions = logits[:, -1:].argmax(dim=-1), positions[:, -1:] + 1
        made.append(tokens)
    return torch.cat(made, dim=1)


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = DeepseekV3ForCausalLM(CONFIG).eval().to(DEVICE)
    model.set_attn_implementation("eager")
    prompts = torch.randint(CONFIG.vocab_size, (BATCH, PROMPT)).to(DEVICE)
    expected = model.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=NEW_TOKENS, do_sample=False
    )[:, PROMPT:]
    found = generate(model, prompts)
    print(f"ioattn: {found.tolist()}\neager:  {expected.tolist()}")
    if not torch.equal(found, expected):
        sys.exit("The tokens differ.")
    print("The tokens are the same.")


if __name__ == "__main__":
    main()
