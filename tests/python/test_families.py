"""IOATTN_FAMILY, so that one run on a Hopper card touches each path of the mma family."""

import pytest
import torch

from accuracy import check
from cache_harness import cache_call, check_cache, check_latent
from cases import EVERYTHING, case
from derivatives_harness import check_derivatives
from harness import DTYPES, Shape, logits, random_inputs, run
from ioattn._native import _core
from variants import check_variant, variant_for_any_lengths

#: The compute capability, and the kilobytes of shared memory, that each path needs of a card.
NEEDS = {
    "mma_sm75": ((7, 5), 64),
    "mma_sm80": ((8, 0), 163),
    "mma_sm86": ((8, 0), 99),
    "mma": ((7, 5), 0),
}
SHAPE = Shape(queries=211, keys=333, heads=4, kv_heads=2)


@pytest.fixture
def family(request, monkeypatch):
    capability, kilobytes = NEEDS[request.param]
    card = torch.cuda.get_device_properties(0)
    if (
        card.major,
        card.minor,
    ) < capability or card.shared_memory_per_block_optin < kilobytes << 10:
        pytest.skip(f"{card.name} cannot run {request.param}")
    monkeypatch.setenv("IOATTN_FAMILY", request.param)
    assert _core.system_info().gpus[0].backend == request.param


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
@pytest.mark.parametrize("precision", DTYPES["cuda"], ids=str)
@pytest.mark.parametrize("family", NEEDS, indirect=True)
def test_head_dims(family, precision, dim):
    inputs = random_inputs(SHAPE._replace(dim=dim), "cuda", precision, dlse=True)
    for causal in (False, True):
        check(inputs, causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "precision"),
    [
        ("mma_sm75", torch.float16),
        ("mma_sm80", torch.bfloat16),
        ("mma_sm86", torch.float32),
        ("mma", torch.bfloat16),
    ],
    indirect=["family"],
    ids=str,
)
def test_all_options(family, precision):
    inputs, options = case(EVERYTHING[1], SHAPE._replace(dim=128), "cuda", precision)
    check(inputs, causal=True, deterministic=True, **options)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("family", "precision", "dim", "features"),
    [
        ("mma_sm75", torch.float16, 64, EVERYTHING[0]),
        ("mma_sm75", torch.bfloat16, 32, "plain"),
        ("mma_sm80", torch.bfloat16, 128, "plain"),
        ("mma_sm86", torch.float32, 128, EVERYTHING[1]),
    ],
    indirect=["family"],
    ids=str,
)
def test_higher_derivatives(family, precision, dim, features):
    inputs, options = case(features, SHAPE._replace(dim=dim), "cuda", precision)
    check_derivatives(inputs, causal=True, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "float8"), [(128, False), (128, True), (512, True)])
@pytest.mark.parametrize("precision", DTYPES["cuda"], ids=str)
@pytest.mark.parametrize("family", ["mma_sm75", "mma_sm86"], indirect=True)
def test_decoding(family, precision, dim, float8):
    for queries in (1, [1, 40, 2]):
        shape = {"queries": queries, "dim": dim, "float8": float8, "page_size": 16}
        check_cache(cache_call([3000, 50, 700], "cuda", precision, **shape), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "precision", "float8"),
    [
        ("mma_sm75", torch.float16, False),
        ("mma_sm86", torch.float32, True),
        ("mma_sm80", torch.bfloat16, False),
        ("mma_sm86", torch.bfloat16, True),
    ],
    indirect=["family"],
    ids=str,
)
def test_a_latent_cache(family, precision, float8):
    for queries in (2, [1, 40, 2]):
        layout = {"queries": queries, "float8": float8, "page_size": 16, "kv_heads": 1}
        check_latent(
            cache_call([3000, 50, 700], "cuda", precision, dim=576, v_dim=512, **layout),
            causal=True,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mma_sm75"], indirect=True)
def test_turing_has_no_room_to_decode_576_channels_of_float32(family):
    check(random_inputs(Shape(1, 2, 300, 2, 1, 576, 64), "cuda", torch.float32))
    with pytest.raises(ValueError, match=r"^q has dim 576 in float32"):
        check_cache(cache_call([5], "cuda", torch.float32, dim=576, v_dim=64))


def test_only_a_gpu_reads_the_variable_and_at_every_call(device, monkeypatch):
    inputs = random_inputs(Shape(queries=20, keys=30), device)
    out = run(inputs).out
    with monkeypatch.context() as patch:
        patch.setenv("IOATTN_FAMILY", "mma_sm70")
        if device == "cuda":
            with pytest.raises(ValueError, match=r"^IOATTN_FAMILY is"):
                run(inputs)
        else:
            run(inputs)
    assert torch.equal(run(inputs).out, out)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "precision"),
    [("mma_sm75", torch.float16), ("mma_sm80", torch.bfloat16)],
    indirect=["family"],
    ids=str,
)
def test_functions(family, precision):
    inputs = random_inputs(SHAPE._replace(dim=128), "cuda", precision)
    check_variant(inputs, variant_for_any_lengths, logits((4, 50), "cuda", precision))
