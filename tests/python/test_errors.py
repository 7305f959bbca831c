"""A bad argument raises an error that starts with its name."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode

import ioattn
from harness import Shape, random_inputs

SHAPE = Shape(batch=2, queries=5, keys=7, heads=4, kv_heads=2, dim=8)


def call(device="cpu", **changes):
    q, k, v, *_ = random_inputs(SHAPE, device)
    arguments = {"q": q, "k": k, "v": v}
    for name, change in changes.items():
        arguments[name] = change(arguments[name]) if callable(change) else change
    return ioattn.attention(**arguments)


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_TENSORS = {
    "none": (lambda x: None, TypeError, "NoneType"),
    "array": (lambda x: x.float().numpy(), TypeError, "ndarray"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), TypeError, "FakeTensor"),
    "scalar": (lambda x: x.sum(), ValueError, "4 axes"),
    "three-axes": (lambda x: x[0], ValueError, "4 axes"),
    "five-axes": (lambda x: x[None], ValueError, "4 axes"),
    "nine-axes": (lambda x: x[(None,) * 5], ValueError, "9"),
    "no-columns": (lambda x: x[..., :0], ValueError, r"shape \(.*, 0\)"),
    "too-wide": (lambda x: x.new_zeros(*x.shape[:3], 577), ValueError, "577"),
    "integer": (lambda x: x.int(), ValueError, "int32"),
    "complex": (lambda x: x.cfloat(), ValueError, "complex64"),
    "float8": (lambda x: x.to(torch.float8_e5m2), ValueError, "float8"),
    "meta": (lambda x: x.to("meta"), ValueError, "meta"),
    "sparse": (lambda x: x.to_sparse(), ValueError, "sparse"),
    "nested": (lambda x: torch.nested.as_nested_tensor(list(x)), ValueError, "nested"),
    "freed": (without_storage, ValueError, "no memory"),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("kind", BAD_TENSORS)
def test_bad_tensor(name, kind):
    change, error, cause = BAD_TENSORS[kind]
    with pytest.raises(error, match=rf"^{name} .*{cause}"):
        call(**{name: change})


MISMATCHES = {
    "k-batch": ("k", lambda k: k[:1], "shape"),
    "k-heads": ("k", lambda k: k[:, :, [0, 1, 0]], "3 heads"),
    "k-no-heads": ("k", lambda k: k[:, :, :0], "0 heads"),
    "k-dim": ("k", lambda k: k[..., :4], "shape"),
    "k-dtype": ("k", lambda k: k.half(), "float16.*bfloat16"),
    "v-batch": ("v", lambda v: v[:1], "shape"),
    "v-length": ("v", lambda v: v[:, :6], "shape"),
    "v-heads": ("v", lambda v: v[:, :, :1], "shape"),
    "v-dtype": ("v", lambda v: v.float(), "float32.*bfloat16"),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_tensors_that_disagree(device, kind):
    name, change, cause = MISMATCHES[kind]
    with pytest.raises(ValueError, match=rf"^{name} .*{cause}"):
        call(device, **{name: change})


def test_heads_before_the_length_are_told_the_order():
    q, k, v = (x.transpose(1, 2) for x in random_inputs(SHAPE, "cpu")[:3])
    with pytest.raises(ValueError, match=r"^k has 7 heads.*order \(batch, length, heads, dim\)"):
        ioattn.attention(q, k, v)
    with pytest.raises(ValueError, match=r"^k has 3 heads; that must divide q's 4$"):
        call(k=lambda k: k[:, :, [0, 1, 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "v"])
def test_tensors_on_different_devices(name):
    with pytest.raises(ValueError, match=rf"^{name} .*cpu.*cuda"):
        call("cuda", **{name: torch.Tensor.cpu})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("scale", math.nan, ValueError),
        ("scale", -math.inf, ValueError),
        ("scale", 1e300, ValueError),
        ("scale", 10**400, ValueError),
        ("scale", "1", TypeError),
        ("scale", True, TypeError),
        ("scale", torch.tensor(1.0), TypeError),
        ("causal", "False", TypeError),
        ("causal", None, TypeError),
        ("anchor", "middle", ValueError),
        ("anchor", 2**63, ValueError),
        ("anchor", 1.0, TypeError),
        ("anchor", True, TypeError),
        ("deterministic", 1, TypeError),
        ("allow_tf32", "no", TypeError),
        ("return_lse", 1, TypeError),
        ("cu_seqlens_q", torch.tensor([0, 5]), TypeError),
        ("is_causal", True, TypeError),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_bad_option(name, value, error):
    with pytest.raises(error, match=rf"^{name} "):
        call(**{name: value})


BAD_VALUES = [
    ("window", 4, TypeError, r"pair \(left, right\)"),
    ("window", (4,), ValueError, r"pair \(left, right\)"),
    ("window", (-1, -1), ValueError, "left bound of -1.*None"),
    ("window", (4, -1), ValueError, "right bound of -1.*None"),
    ("window", (math.inf, 0), TypeError, "left bound .*float.*None"),
    ("window", (4, True), TypeError, "right bound .*bool"),
    ("window", (2**63, 0), ValueError, "left bound .*64-bit"),
    ("softcap", 0.0, ValueError, "None for no cap"),
    ("softcap", -1, ValueError, "positive"),
    ("softcap", math.nan, ValueError, "positive"),
    ("softcap", math.inf, ValueError, r"1e\+30"),
    ("softcap", torch.tensor(30.0), TypeError, "number"),
    ("mask", torch.zeros(5, 7), ValueError, "float32.* as bias"),
    ("mask", torch.ones(5, 7, dtype=torch.int64), ValueError, r"mask\.bool\(\)"),
    ("mask", torch.ones(2, 7, dtype=torch.bool), ValueError, "query count must be 1 or 5"),
    ("mask", torch.ones(2, 7, dtype=torch.bool), ValueError, r"last of \(batch, heads, queries"),
    ("mask", torch.ones(5, 8, dtype=torch.bool), ValueError, "key count must be 1 or 7"),
    ("mask", torch.ones(1, 2, 4, 5, 7, dtype=torch.bool), ValueError, "4 axes"),
    ("mask", ioattn.BlockMask(torch.ones(1, 1, dtype=torch.bool)), TypeError, "as block_mask"),
    ("bias", torch.ones(5, 7, dtype=torch.bool), ValueError, "bool.* as mask"),
    ("bias", torch.zeros(5, 7).half(), ValueError, "float16.*float32 or q's, bfloat16"),
    ("bias", torch.zeros(5, 7).double(), ValueError, "float64.*float32 or q's"),
    ("bias", torch.zeros(5, 7, dtype=torch.int16), ValueError, "int16.*float32 or q's"),
    ("bias", torch.zeros(2, 5, 7), ValueError, "head count must be 1 or 4"),
    ("bias", torch.zeros(3, 1, 5, 7), ValueError, "batch size must be 1 or 2"),
    ("bias", torch.zeros(5, 7).to_sparse(), ValueError, "dense"),
    ("bias", 1.0, TypeError, "Tensor"),
    ("alibi_slopes", [0.5] * 4, TypeError, "Tensor"),
    ("alibi_slopes", torch.ones(2), ValueError, "head count must be 1 or 4"),
    ("alibi_slopes", torch.ones(4, 1, 1), ValueError, r"\(batch, heads\)"),
    ("alibi_slopes", torch.ones(4).double(), ValueError, "float32 or q's"),
    ("alibi_slopes", torch.ones(4, requires_grad=True), ValueError, r"gradient.*detach\(\)"),
    ("sinks", 0.0, TypeError, "Tensor"),
    ("sinks", torch.zeros(2), ValueError, r"must be \(4\)"),
    ("sinks", torch.zeros(2, 4), ValueError, "1 axis"),
    ("sinks", torch.zeros(4, dtype=torch.int32), ValueError, "float32 or q's"),
    ("is_causal", True, TypeError, 'causal=True with anchor="start"'),
    ("attn_mask", None, TypeError, "as mask, .* as bias"),
    ("window_size", (4, -1), TypeError, "use window, with None"),
    ("casual", True, TypeError, r"did you mean causal\?"),
    ("dropout", 0.1, TypeError, r"did you mean dropout_p\?"),
    ("training", True, TypeError, "not an option of this function$"),
]


@pytest.mark.parametrize(
    ("name", "value", "error", "advice"), BAD_VALUES, ids=[row[0] for row in BAD_VALUES]
)
def test_error_says_what_is_allowed(name, value, error, advice):
    with pytest.raises(error, match=rf"^{name}\b.*{advice}"):
        call(**{name: value})
