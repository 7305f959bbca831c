"""Head dims from 257 to 512. The C++ tests have the same pairs, so a GPU compiles each once."""

import pytest
import torch

import ioattn
from accuracy import check
from cases import EVERYTHING, case
from harness import Shape, random_inputs, run


def shape_for(device, dim, v_dim):
    shape = Shape(2, 211, 333, 4, 2) if device == "cuda" else Shape(1, 70, 135, 2, 1)
    return shape._replace(dim=dim, v_dim=v_dim)


def test_the_widest(device, dtype, causal):
    check(random_inputs(shape_for(device, 512, 512), device, dtype, dlse=True), causal=causal)


@pytest.mark.parametrize(
    ("dim", "v_dim", "precision"),
    [
        (512, 64, torch.float16),
        (300, 300, torch.bfloat16),
        (24, 320, torch.float32),
        pytest.param(40, 456, torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_unequal_and_ragged(device, dim, v_dim, precision):
    inputs = random_inputs(shape_for(device, dim, v_dim), device, precision)
    for causal in (False, True):
        check(inputs, causal=causal)


def test_all_options(device):
    inputs, options = case(EVERYTHING[1], shape_for(device, 512, 512), device)
    check(inputs, deterministic=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [2, 70])
def test_huge_scores_cancel_whichever_kernel_made_their_lse(queries):
    """Each row picks out one key, whose weight is 1 only if both passes round its score alike."""
    inputs = random_inputs(Shape(1, queries, 2000, 2, 1, 512, 512), "cuda", torch.bfloat16)
    dv = run(inputs, scale=1e6).dv.float().sum((0, 1, 2))
    torch.testing.assert_close(dv, inputs.dout.float().sum((0, 1, 2)), atol=0.3, rtol=0)


@pytest.mark.gpu
def test_a_block_that_waits_for_its_peer_never_overtakes_it():
    """At this dim one block of a cluster has a quarter of the other's loads."""
    inputs = random_inputs(Shape(4, 3000, 3000, 8, 8, 320), "cuda")
    expected = run(inputs, deterministic=True)
    for _ in range(40):
        assert all(map(torch.equal, run(inputs, deterministic=True)[:5], expected[:5]))


def test_gemma_4_trains_with_heads_of_512(device):
    from transformers_harness import calls_of_ioattn, check_step, padded, transformers

    ioattn.transformers.register()
    torch.manual_seed(0)
    sizes = {"vocab_size": 99, "vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8}
    config = transformers.Gemma4TextConfig(
        **sizes, hidden_size=32, intermediate_size=32, num_hidden_layers=6, sliding_window=8
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device)
    for layer in model.model.layers:  # Scores of size 20 would blur even eager's gradients.
        layer.self_attn.q_norm.weight.data *= layer.self_attn.head_dim**-0.5
    with calls_of_ioattn() as calls:
        check_step(model, padded(torch.randint(3, 99, (2, 21), device=device), "right"))
    assert {call["dims"] for call in calls} == {(256, 256), (512, 512)}
