"""The accuracy rule over dtypes, head dims, heads, anchors and lengths."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
from accuracy import check, largest
from cases import case
from harness import DTYPES, Shape, differentiate, random_inputs, run
from seeds import seed_examples

# A GPU compiles kernels for each pair, rounded up to multiples of 16: other tests keep to these.
HEAD_DIMS = [
    (64, 64),
    (128, 128),
    (256, 256),
    (1, 1),
    (7, 13),
    (32, 32),
    (40, 40),
    (80, 80),
    (96, 96),
    (160, 160),
    (192, 128),
    (64, 256),
    (128, 32),
    (255, 249),
]
# To save compiles, float32 leaves these to the CPU.
CPU_ONLY_IN_FLOAT32 = [(32, 32), (40, 40), (96, 96), (160, 160), (64, 256), (128, 32)]

LENGTHS = [
    (1, 1),
    (1, 777),
    (3, 2),
    (63, 65),
    (64, 64),
    (127, 129),
    (128, 128),
    (129, 127),
    (193, 385),
    (256, 512),
    (513, 1),
    (640, 97),
    (1025, 1023),
]


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_DIMS)
def test_head_dims(device, dtype, causal, dim, v_dim):
    if device == "cuda" and dtype == torch.float32 and (dim, v_dim) in CPU_ONLY_IN_FLOAT32:
        pytest.skip("not worth a compile")
    shape = Shape(queries=211, keys=333, dim=dim, v_dim=v_dim)
    check(random_inputs(shape, device, dtype), causal=causal)


@pytest.mark.parametrize("last", range(16, 257, 16))
def test_every_head_dim(device, last):
    for dim in range(last - 15, last + 1):
        check(random_inputs(Shape(batch=1, queries=70, keys=135, dim=dim), device), causal=True)


@pytest.mark.parametrize(("queries", "keys"), LENGTHS)
def test_lengths(device, dtype, causal, queries, keys):
    shape = Shape(batch=1, queries=queries, keys=keys)
    check(random_inputs(shape, device, dtype), causal=causal)


@pytest.mark.parametrize("dim", [128, 256])
def test_lengths_with_the_tiles_of_wide_heads(device, causal, dim):
    for queries, keys in LENGTHS:
        shape = Shape(batch=1, queries=queries, keys=keys, dim=dim)
        check(random_inputs(shape, device), causal=causal)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 1), (6, 2), (8, 4), (5, 5)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_grouped_heads(device, causal, heads, kv_heads, deterministic):
    inputs = random_inputs(Shape(heads=heads, kv_heads=kv_heads, dim=128), device)
    check(inputs, causal=causal, deterministic=deterministic)


@pytest.mark.parametrize(("dim", "v_dim"), [(40, 40), (64, 64), (192, 128), (256, 256)])
def test_deterministic_head_dims(device, dim, v_dim):
    shape = Shape(queries=400, keys=530, heads=4, kv_heads=2, dim=dim, v_dim=v_dim)
    check(random_inputs(shape, device), causal=True, deterministic=True)


@pytest.mark.parametrize("anchor", ["end", "start", 1, -1, 128, -130, 299, -300, 2**40, -(2**40)])
def test_anchors(device, anchor):
    for queries, keys in [(150, 300), (300, 150)]:
        check(random_inputs(Shape(queries=queries, keys=keys), device), causal=True, anchor=anchor)


def test_anchor_alone_hides_nothing(device):
    check(random_inputs(Shape(), device), anchor=-50)


@pytest.mark.parametrize(
    ("features", "shape", "options", "seed"),
    [
        # Far from the keys, ALiBi makes a score's last place coarse.
        ("alibi-sinks", Shape(1, 100, 2, dim=1), {"anchor": 149}, 226),
        ("alibi-sinks", Shape(1, 2, 184, 6, 2, 21, 56), {"anchor": -219}, 79),
        ("alibi-bias", Shape(1, 2, 4, dim=3, v_dim=2), {"anchor": -106}, 163),
        # The sink has so much of the weight that the farthest keys' is dropped.
        ("alibi-sinks", Shape(1, 2, 104, 1, 1, 1, 15), {"anchor": -247}, 112),
        # dout . v and dout . out nearly cancel, but their roundings do not.
        ("sinks", Shape(3, 299, 1, 2, 1, 70, 59), {"scale": -0.1}, 154),
        ("sinks", Shape(3, 8000, 1, 6, 1, 70, 59), {"scale": -0.1}, 2),
        ("", Shape(1, 200, 3, dim=1, v_dim=42), {}, 288),
        # A few large weights make most of each gradient.
        ("", Shape(1, 130, 185, 2, 1, 1), {}, 242),
        ("", Shape(1, 130, 185, 2, 1, 1), {}, 125),
        ("", Shape(1, 3, 160, dim=6), {}, 26),
    ],
    ids=str,
)
def test_float32_calls_where_plain_attention_is_lucky(features, shape, options, seed):
    """These are why the largest error has a looser bound than in 16 bits."""
    inputs, drawn = case(features, shape, "cpu", torch.float32, seed=seed)
    check(inputs._replace(dlse=None), **drawn, **options)


@pytest.mark.parametrize("scale", [1, 1e3, 1e6, 1e9, 1e20])
@pytest.mark.parametrize("length", [3, 50])
def test_float32_lone_key_has_all_the_weight_at_any_score(scale, length):
    inputs = random_inputs(Shape(queries=length, keys=length), "cpu", torch.float32)
    results = run(inputs, window=(0, 0), scale=scale)
    torch.testing.assert_close(results.dv, inputs.dout, rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    ("shape", "seed"),
    [(Shape(1, 9, 8, 2, 1, 128), 1510), (Shape(1, 1, 3, 2, 1, 128), 2832)],
    ids=str,
)
def test_float32_large_scores_in_few_rows(shape, seed):
    inputs = random_inputs(shape, "cpu", torch.float32, seed=seed)
    check(inputs._replace(q=30 * inputs.q))


def picking_the_previous_key(shape, device, dtype, seed=0):
    inputs = random_inputs(shape, device, dtype, seed=seed)
    return inputs._replace(q=2.5 * inputs.k.roll(1, dims=1))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("dim", "seed"), [(64, 0), (128, 4), (128, 23), (256, 0)])
def test_queries_that_each_pick_one_key(device, half, causal, dim, seed):
    for shape in Shape(1, 256, 256, 1, dim=dim), Shape(1, 400, 400, 2, dim=dim):
        check(picking_the_previous_key(shape, device, half, seed), causal=causal)


def test_what_such_gradients_lose_is_the_rounding_of_the_output(device):
    """Backward takes delta = dout . out from the rounded output. A dlse shifts delta alike."""
    inputs = picking_the_previous_key(Shape(1, 512, 512), device, torch.bfloat16)
    found, wide = run(inputs), inputs.map(torch.Tensor.double)
    plain = partial(reference.attention, options=reference.Options())
    exact = differentiate(plain, wide)
    shift = (wide.dout * (exact.out - found.out)).sum(dim=-1).transpose(1, 2)
    explained = differentiate(plain, wide._replace(dlse=shift))
    for name in ("dq", "dk"):
        ours, true, shifted = (getattr(results, name) for results in (found, exact, explained))
        place = torch.finfo(torch.bfloat16).eps * largest(true)
        assert largest(ours - shifted) < 2 * place < largest(ours - true) / 5


def test_lse_gradient(device, dtype, causal):
    check(random_inputs(Shape(heads=4, kv_heads=2), device, dtype, dlse=True), causal=causal)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        Shape(batch=37, queries=150, keys=150, heads=16),
        Shape(batch=7, queries=520, keys=400, heads=16, kv_heads=4, dim=128),
        Shape(batch=9, queries=260, keys=390, heads=12, kv_heads=6, dim=256),
        Shape(batch=1, queries=20_000, keys=300, heads=4, kv_heads=1),
        Shape(batch=1, queries=300, keys=20_000, heads=3, dim=128),
        Shape(batch=1, queries=3333, keys=3333, heads=2, dim=128),
    ],
    ids=str,
)
def test_many_tiles(shape, causal, deterministic):
    """Each multiprocessor takes tile after tile, or one tile's loop goes round many times."""
    check(random_inputs(shape, "cuda"), causal=causal, deterministic=deterministic)


@st.composite
def shapes(draw, dims):
    lengths = st.integers(0, 300) | st.sampled_from([63, 64, 65, 127, 128, 129, 255, 256, 257])
    kv_heads = draw(st.integers(1, 3))
    heads = kv_heads * draw(st.integers(1, 3))
    batch = draw(st.integers(1, 3))
    return Shape(batch, draw(lengths), draw(lengths), heads, kv_heads, *draw(dims))


OPTIONS = st.fixed_dictionaries(
    {
        "scale": st.none() | st.integers(-32, 32).map(lambda n: n / 100),
        "causal": st.booleans(),
        "anchor": st.sampled_from(["end", "start"]) | st.integers(-320, 320),
        "deterministic": st.booleans(),
    }
)


def test_random_calls(device):
    if device == "cpu":
        dims = st.tuples(st.integers(1, 256), st.integers(1, 256))
    else:
        dims = st.sampled_from([(64, 64), (50, 61), (128, 128), (120, 113)])

    @seed_examples()
    @settings(max_examples=100, derandomize=True, database=None, deadline=None)
    @given(shapes(dims), st.sampled_from(DTYPES[device]), OPTIONS, st.booleans(), st.integers(0, 9))
    def holds(shape, dtype, options, dlse, seed):
        check(random_inputs(shape, device, dtype, dlse=dlse, seed=seed), **options)

    holds()


@pytest.mark.gpu
def test_gpu_refuses_float64():
    with pytest.raises(ValueError, match=r"^q has dtype float64; .* bfloat16 or float32"):
        check(random_inputs(Shape(), "cuda", torch.float64))
