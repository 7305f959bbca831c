"""vLLM's whole engine on ioattn, against transformers' eager attention on one prompt at a time."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import transformers
from vllm import LLM, SamplingParams

from ioattn.vllm import _layer

ON_GPU = torch.cuda.is_available()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 6
SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # Scores are then far from uniform.
}
MIXED = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 32,
    "sliding_window": 10,
    "layer_types": ["sliding_attention", "full_attention"],
}
#: Gemma 3 has windows, and so two kinds of cache. BLOOM has ALiBi.
RANDOM_MODELS = {"gemma3_text": MIXED, "bloom": {}}


@contextmanager
def engine(model, **settings):
    """Steps of at most 32 tokens cut long prompts into chunks, beside other requests' tokens."""
    defaults = {
        "dtype": "float32",
        "max_model_len": 128,
        "max_num_batched_tokens": 32,
        "max_num_seqs": 4,
        "block_size": 16,
        "kv_cache_memory_bytes": 2**26,
        "gpu_memory_utilization": 0.2,
        "enforce_eager": not ON_GPU,
        "compilation_config": {"custom_ops": ["none"]},
    }
    llm = LLM(str(model), attention_backend="IOATTN", **defaults | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


@pytest.fixture
def calls():
    """Gets the number of queries of each sequence, and the shared prefix, of each layer's call."""
    seen, attend = [], _layer.attention_with_cache

    def spy(*arguments, cu_seqlens_q, shared_prefix, **options):
        if not ON_GPU:  # A graph's capture could not read them.
            seen.append((cu_seqlens_q.diff().tolist(), int(shared_prefix or 0)))
        return attend(*arguments, cu_seqlens_q=cu_seqlens_q, shared_prefix=shared_prefix, **options)

    with mock.patch.object(_layer, "attention_with_cache", spy):
        yield seen


def check_generation(llm, name, prompts):
    """Compares greedy tokens and their log-probabilities with eager's, which has no cache here."""
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy)
    eager = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    for prompt, result in zip(prompts, results, strict=True):
        tokens, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        with torch.no_grad():
            logits = eager(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        best = logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert tokens == best.indices.tolist()
        found = [step[token].logprob for step, token in zip(steps, tokens, strict=True)]
        assert found == pytest.approx(best.values.tolist(), abs=1e-3)


def test_smollm2_gives_eagers_tokens_in_mixed_steps_and_on_a_shared_prefix(calls):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    preamble = (
        "Answer each question about the capitals of the world in as few words as you can. " * 3
    )
    questions = [f"The capital of {country} is" for country in ("France", "New Zealand", "Peru")]
    with engine(SMOLLM2, additional_config={"ioattn_shared_prefix": True}) as llm:
        check_generation(llm, SMOLLM2, tokenizer([questions[0], preamble, "Hi"]).input_ids)
        check_generation(llm, SMOLLM2, tokenizer([preamble + end for end in questions]).input_ids)
    if not ON_GPU:
        assert any(min(queries) == 1 < max(queries) for queries, _ in calls)
        assert {prefix for _, prefix in calls} == {0, 48}


@pytest.mark.parametrize("kind", RANDOM_MODELS)
def test_a_random_model_gives_eagers_tokens(kind, tmp_path, calls):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | RANDOM_MODELS[kind])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    prompts = [torch.randint(3, 128, (length,)).tolist() for length in (3, 70, 1, 22, 41)]
    with engine(tmp_path, skip_tokenizer_init=True) as llm:
        check_generation(llm, tmp_path, prompts)
    assert calls or ON_GPU
