"""Real input: pretrained GPT-2 on real text."""

import os
import runpy
import sys

import pytest
import torch

from accuracy import check
from gpt2_capture import EXAMPLES, capture
from harness import Inputs, run_python

CAPTURE_FILE = os.environ.get("IOATTN_GPT2_CAPTURE")


@pytest.fixture(scope="module")
def layers():
    return torch.load(CAPTURE_FILE) if CAPTURE_FILE else capture()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_captured_layers(layers, device, half):
    assert len(layers) == 3
    for layer, tensors in layers.items():
        # Head by head, or the one with the largest errors would set the allowance for all.
        # The reference's 16-bit products are slow on a CPU, where the two dtypes share the heads.
        for head in range(12) if device == "cuda" else range(half == torch.float16, 12, 2):
            print(f"layer {layer}, head {head}")
            check(Inputs(*(x.to(device, half)[:, :, head, None] for x in tensors)), causal=True)


@pytest.mark.skipif(bool(CAPTURE_FILE), reason="IOATTN_GPT2_CAPTURE stands in for the model")
def test_example(device):
    printed = run_python(EXAMPLES / "gpt2.py", "--device", device, "--tokens", "80")
    assert "ioattn matches eager attention" in printed


@pytest.mark.skipif(bool(CAPTURE_FILE), reason="IOATTN_GPT2_CAPTURE stands in for the model")
def test_generation_example(capsys, monkeypatch):
    arguments = ["--device", "cpu", "--tokens", "10", "--page-size", "4"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
    runpy.run_path(str(EXAMPLES / "generate.py"), run_name="__main__")
    assert "all 30 tokens are those of eager greedy decoding" in capsys.readouterr().out


def test_generation_example_with_a_random_model(device):
    """It needs no download. Large weights make each token depend on those before it."""
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "generate.py"))
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 128, "vocab_size": 500, "initializer_range": 0.2}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.GPT2LMHeadModel(config).eval().to(device)
    prompts = [torch.randint(500, (size,)).tolist() for size in (1, 16, 150)]
    tokens = example["generate"](model, prompts, 40, 16)
    assert tokens == example["generate_eagerly"](model, prompts, 40)
    assert all(len(set(sequence)) > 20 for sequence in tokens)
