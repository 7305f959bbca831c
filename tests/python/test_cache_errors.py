"""What is peculiar to Python and PyTorch in a call with a cache. C++ tests cover the shapes."""

import inspect
import math

import pytest
import torch
from torch.autograd import forward_ad

import ioattn
from accuracy import assert_identical
from cache_harness import cache_call, check_cache, copy_to, decode
from ioattn._api import cache as _cache
from test_errors import BAD_TENSORS

TENSORS = [
    *("q", "k_cache", "v_cache", "cache_lengths", "new_k", "new_v"),
    *("page_table", "cache_rows", "cache_starts", "k_scale", "v_scale"),
]
TABLE = torch.zeros(20, 4)


def full_call(device="cpu", **changes):
    shape = {"page_size": 4, "starts": [0, 1], "shuffled": True, "pairs": 4, "float8": True}
    return cache_call([5, 9], device, dim=8, **shape | changes)


def test_signature_lists_every_option():
    parameters = inspect.signature(ioattn.attention_with_cache).parameters
    own = {"q", "k_cache", "v_cache", "cache_lengths", "return_lse", "return_max"}
    assert parameters.keys() - own == _cache._CacheKeywords.__optional_keys__


def test_output_alone_and_rotary_as_a_tuple():
    call = full_call(interleaved=True)
    expected = check_cache(call)
    assert_identical(
        [ioattn.attention_with_cache(**call | {"rotary": (*call["rotary"],)})], expected
    )


@pytest.mark.parametrize("name", [*TENSORS, "cu_seqlens_q"])
def test_bad_tensor(name):
    for kind in ["array", "meta", "sparse", "freed"]:
        call = full_call(queries=[1, 1], float8=name.endswith("scale"))
        change, error, cause = BAD_TENSORS[kind]
        with pytest.raises(error, match=rf"^{name} .*{cause}"):
            ioattn.attention_with_cache(**call | {name: change(call[name])})


BAD_VALUES = [
    ("k_cache", None, TypeError, "Tensor"),
    ("k_cache", torch.zeros(7, 4, 2, 8, dtype=torch.float8_e5m2), ValueError, "e5m2.*e4m3fn"),
    ("k_cache", torch.zeros(7, 4, 2, 8, dtype=torch.float8_e4m3fnuz), ValueError, "fnuz.*e4m3fn"),
    ("v_cache", torch.zeros(7, 4, 2, 8, dtype=torch.uint8), ValueError, "uint8.*e4m3fn"),
    ("cache_lengths", None, TypeError, "Tensor or a 64-bit integer"),
    ("cache_lengths", [5, 9], TypeError, "Tensor or a 64-bit integer"),
    ("cache_lengths", 5.0, TypeError, "float"),
    ("cache_lengths", True, TypeError, "bool"),
    ("cache_lengths", 2**63, ValueError, "64-bit"),
    ("cache_lengths", 2**40, ValueError, "1099511627776"),
    ("cache_lengths", torch.tensor([5, 9], dtype=torch.int16), ValueError, "int32 or int64"),
    ("new_v", None, ValueError, "missing"),
    ("k_scale", 0, ValueError, "positive and finite"),
    ("k_scale", -1.0, ValueError, "positive and finite"),
    ("k_scale", math.nan, ValueError, "positive and finite"),
    ("v_scale", math.inf, ValueError, "positive and finite"),
    ("v_scale", 1e39, ValueError, "float32"),
    ("v_scale", 1e-50, ValueError, "float32"),
    ("v_scale", True, TypeError, "Tensor or a number"),
    ("v_scale", torch.ones(2).double(), ValueError, "float32"),
    ("rotary", TABLE, TypeError, r"Rotary.*\(cos, sin\)"),
    ("rotary", (TABLE,), ValueError, "length 1"),
    ("rotary", (TABLE, None), TypeError, "sin .*Tensor"),
    ("rotary", (TABLE, TABLE, 1), TypeError, "interleaved .*bool"),
    ("k_scale", torch.ones(3, 2), ValueError, "batch size must be 1 or 2"),
    ("draft_mask", [[True]], TypeError, "Tensor"),
    ("draft_mask", torch.ones(1, 1), ValueError, "bool"),
    ("shared_prefix", 2.0, TypeError, "Tensor or a 64-bit integer"),
    ("shared_prefix", torch.tensor([0]), ValueError, "no axes"),
    ("shared_prefix", torch.tensor(0.0), ValueError, "int32 or int64"),
    ("batch_invariant", 1, TypeError, "bool"),
    ("return_lse", "yes", TypeError, "bool"),
    ("kv_lengths", torch.tensor([5, 9]), ValueError, "cache_lengths"),
    ("cu_seqlens_k", torch.tensor([0, 5, 9]), TypeError, "not an option"),
    ("block_table", TABLE, TypeError, "not an option.* as page_table"),
]


@pytest.mark.parametrize(
    ("name", "value", "error", "advice"), BAD_VALUES, ids=[row[0] for row in BAD_VALUES]
)
def test_error_says_what_is_allowed(name, value, error, advice):
    with pytest.raises(error, match=rf"^{name}\b.*{advice}"):
        ioattn.attention_with_cache(**full_call() | {name: value})


def test_scale_needs_an_8_bit_cache():
    with pytest.raises(ValueError, match=r"^k_scale .*float8"):
        decode(full_call(float8=False), k_scale=1.0)


def test_batch_invariant_needs_a_cache():
    q = full_call()["q"]
    with pytest.raises(TypeError, match=r"^batch_invariant "):
        ioattn.attention(q, q, q, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*TENSORS[1:], "rotary"])
def test_tensor_on_another_device(name):
    call = full_call("cuda")
    with pytest.raises(ValueError, match=rf"^{name}\b.*cpu.*cuda"):
        ioattn.attention_with_cache(**call | {name: copy_to("cpu", call[name])})


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_cache_is_never_copied(name):
    call = full_call(float8=False)
    with pytest.raises(ValueError, match=rf"^{name} .*never copied"):
        decode(call | {name: torch._neg_view(call[name])})


def test_lazily_negated_input():
    call = full_call()
    expected = decode(copy_to("cpu", call))
    assert_identical(decode(call | {"new_v": torch._neg_view(-call["new_v"])}), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("q", "k_cache", "v_cache", "new_k", "new_v", "rotary.cos", "rotary.sin"),
        *("k_scale", "v_scale", "bias", "sinks", "alibi_slopes"),
    ],
)
def test_input_that_requires_a_gradient(name):
    call = full_call(float8=name.endswith("scale"))
    call |= {"bias": torch.zeros(10), "sinks": torch.zeros(8), "alibi_slopes": torch.ones(8)}
    _, _, field = name.partition(".")
    (getattr(call["rotary"], field) if field else call[name]).requires_grad_()
    with pytest.raises(ValueError, match=rf"^{name} requires a gradient.*no_grad"):
        ioattn.attention_with_cache(**call)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not ioattn.attention_with_cache(**call).requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_and_tracing_are_refused():
    call = full_call()
    q = call.pop("q")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ioattn.attention_with_cache(forward_ad.make_dual(q, q), **call)
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none.
        with pytest.raises(NotImplementedError, match="trace"):
            torch.jit.trace(lambda q: ioattn.attention_with_cache(q, **call), q)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_append_is_an_in_place_change_to_autograd(name):
    call = full_call(float8=False, pairs=0)
    weight = torch.ones((), requires_grad=True)
    loss = (weight * call[name]).sum()
    decode({key: x for key, x in call.items() if not key.startswith("new")})
    loss.backward(retain_graph=True)
    decode(call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_cache_made_in_inference_mode():
    with torch.inference_mode():
        check_cache(full_call())
