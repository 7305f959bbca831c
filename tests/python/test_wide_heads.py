"""Head dims from 257 to 512. The C++ tests have the same pairs, so a GPU compiles each once."""

import pytest
import torch

import ioattn
from accuracy import check
from cases import EVERYTHING, case
from harness import Shape, random_inputs


def shape_for(device, dim, v_dim):
    shape = Shape(2, 211, 333, 4, 2) if device == "cuda" else Shape(1, 70, 135, 2, 1)
    return shape._replace(dim=dim, v_dim=v_dim)


def test_the_widest(device, dtype, causal):
    check(random_inputs(shape_for(device, 512, 512), device, dtype, dlse=True), causal=causal)


@pytest.mark.parametrize(
    ("dim", "v_dim", "precision"),
    [(512, 64, torch.float16), (300, 300, torch.bfloat16), (24, 320, torch.float32)],
    ids=str,
)
def test_unequal_and_ragged(device, dim, v_dim, precision):
    inputs = random_inputs(shape_for(device, dim, v_dim), device, precision)
    for causal in (False, True):
        check(inputs, causal=causal)


def test_all_options(device):
    inputs, options = case(EVERYTHING[1], shape_for(device, 512, 512), device)
    check(inputs, deterministic=True, **options)


def test_gemma_4_trains_with_heads_of_512(device):
    from transformers_harness import calls_of_ioattn, check_step, padded, transformers

    ioattn.transformers.register()
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
    config = transformers.Gemma4TextConfig(
        **sizes, hidden_size=32, intermediate_size=32, num_hidden_layers=6, sliding_window=8
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    with calls_of_ioattn() as calls:
        check_step(model, padded(torch.randint(3, 99, (2, 21), device=device), "right"))
    assert {call["dims"] for call in calls} == {(256, 256), (512, 512)}
