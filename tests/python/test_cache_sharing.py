"""Draft masks, shared prefixes and each sequence's own scales. test_serving has larger calls."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ioattn
from accuracy import assert_identical
from cache_harness import assert_decoded, cache_call, check_cache, copy_to, decode, draft_trees

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::FutureWarning")


@pytest.mark.parametrize("queries", [5, [5, 1, 20]], ids=["batch", "packed"])
def test_a_triangle_of_drafts_is_causal(device, queries):
    call = cache_call([62, 0, 9], device, queries=queries, page_size=16)
    size = 5 if queries == 5 else 23
    triangle = torch.ones(size, size, dtype=torch.bool, device=device).tril()
    before = copy_to("cpu", call)
    assert_decoded(decode(call, draft_mask=triangle), before, call, causal=True)


@pytest.mark.parametrize("queries", [4, 70])
def test_a_draft_that_no_query_sees_may_hold_nan(device, queries):
    call = cache_call([62, 0], device, queries=queries, page_size=16)
    mask = draft_trees(2, queries, device)
    mask[..., 2] = False
    before, spoiled = copy_to("cpu", call), copy_to(device, call)
    spoiled["new_k"][:, 2] = spoiled["new_v"][:, 2] = math.nan
    decode(call, draft_mask=mask)
    assert_decoded(decode(spoiled, draft_mask=mask), before, call, draft_mask=mask)


def test_a_false_prefix_raises(device, monkeypatch):
    monkeypatch.setenv("IOATTN_CHECK", "1")
    call = cache_call([10, 50, -1, 40], device, page_size=16, prefix=20, starts=[0, 45, 0, 0])
    check_cache(call | {"shared_prefix": 32})
    for prefix, words in [(33, "sequences 1 and 3 have position 32"), (-1, "negative")]:
        for given in (prefix, torch.tensor(prefix, device=device)):
            with pytest.raises(ValueError, match=f"^shared_prefix is {prefix}.*{words}"):
                decode(call | {"shared_prefix": given})


def served_step(call, mask, prefix):
    given = call | {"shared_prefix": prefix, "draft_mask": mask}
    return ioattn.attention_with_cache(**given, return_lse=True, return_max="new_k" in call)


@pytest.mark.parametrize("new", [0, None], ids=["reading", "appending"])
def test_a_new_prefix_is_no_new_program(new):
    torch.compiler.reset()
    shape = {"page_size": 4, "float8": True, "own_scales": True, "dim": 8}
    call = cache_call([40, 33], "cpu", queries=3, new=new, prefix=30, **shape)
    mask, counter = draft_trees(2, 3, "cpu"), CompileCounterWithBackend("aot_eager")
    step = torch.compile(served_step, fullgraph=True, backend=counter)
    for prefix in (30, 7, 12, 29):
        assert_identical(step(call, mask, prefix), served_step(call, mask, prefix))
    assert (
        counter.frame_count == 2
    )  # The compiler takes an integer for a constant until it changes.
    for prefix in (33, torch.tensor(33)):
        with pytest.raises(ValueError, match=r"^shared_prefix is 33"):
            step(call, mask, prefix)
