"""The parts of the back end for vLLM that need no vLLM. tests/vllm has the rest."""

import sys

import pytest
import torch

from ioattn.vllm._pages import Pages, common_prefix

PAGES, PAGE, KV_HEADS, DIM, V_DIM = 6, 4, 2, 16, 8


def cache_of(device, dtype):
    """Two layers' pages alternate, as in one of vLLM's layouts."""
    both = torch.zeros(PAGES, 2, KV_HEADS, PAGE, DIM + V_DIM, dtype=dtype, device=device)
    scales = torch.tensor([0.5, 0.25], device=device), torch.tensor(2.0, device=device)
    return both, Pages.of(both[:, 1], DIM, *scales)


def tokens_of(count, device):
    """Small whole numbers are exact in every dtype and under every scale here."""
    joined = torch.randint(1, 9, (count, KV_HEADS, DIM + V_DIM), device=device).half()
    return joined.split([DIM, V_DIM], -1)


def assert_holds_only(both, pages, key, value, slots):
    for cache, scale, new in (pages.k, pages.k_scale, key), (pages.v, pages.v_scale, value):
        found = cache.float().flatten(0, 1) * (1 if scale is None else scale.view(-1, 1))
        expected = torch.zeros_like(found)
        expected[slots[slots >= 0]] = new[: len(slots)][slots >= 0].float()
        assert torch.equal(found, expected)
    assert not both[:, 0].any()


@pytest.mark.parametrize("stored", [torch.float16, torch.uint8], ids=str)
def test_tokens_go_to_their_slots_and_padding_nowhere(device, stored):
    both, pages = cache_of(device, stored)
    key, value = tokens_of(7, device)
    slots = torch.tensor([23, 4, -1, 5, 0], device=device)
    pages.store(key, value, slots)
    assert_holds_only(both, pages, key, value, slots)


@pytest.mark.gpu
def test_a_graph_stores_later_tokens():
    both, pages = cache_of("cuda", torch.float16)
    key, value = tokens_of(4, "cuda")
    slots = torch.full((4,), -1, device="cuda")
    pages.store(key, value, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pages.store(key, value, slots)
    slots.copy_(torch.tensor([9, 22, -1, -1]))
    graph.replay()
    assert_holds_only(both, pages, key, value, slots)


@pytest.mark.parametrize(
    ("lengths", "prefix"),
    [([16, 13, 0], 8), ([16, 7, 0], 4), ([16, 13, 9], 0), ([16, 0, 0], 0), ([0, 0, 0], 0)],
)
def test_the_prefix_is_the_whole_pages_that_all_requests_share(device, lengths, prefix):
    table = torch.tensor([[3, 1, 2, 7], [3, 1, 4, 7], [5, 1, 2, 7]], device=device)
    assert common_prefix(table, torch.tensor(lengths, device=device), PAGE) == prefix


def test_importing_ioattn_leaves_vllm_alone():
    assert "ioattn.vllm" in sys.modules
    assert "vllm" not in sys.modules
