"""What a function may not do, and how that is reported."""

import math

import pytest
import torch

import ioattn
from harness import Shape, padding, random_inputs
from ioattn._ops.options import parse

TABLE = torch.arange(12.0).view(3, 4)
SMALL = Shape(batch=1, queries=70, keys=70, dim=8)


def attend(**options):
    return ioattn.attention(*random_inputs(SMALL, "cpu", torch.float32)[:3], **options)


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda s, b, h, i, j: s if i >= j else -s, "needs the truth of a traced value"),
        (lambda s, b, h, i, j: max(s, 0), "needs the truth of a traced value"),
        (lambda s, b, h, i, j: s + [1, 2][h], "as a Python integer"),
        (lambda s, b, h, i, j: math.exp(s), "as a Python number"),
        (lambda s, b, h, i, j: torch.lgamma(s), "calls lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), "uses .cumsum"),
        (lambda s, b, h, i, j: s.add_(1), "uses .add_"),
        (lambda s, b, h, i, j: TABLE[h].max(0), "calls max with an axis"),
        (lambda s, b, h, i, j: TABLE[h].unsqueeze(1), "adds an axis to a vector"),
        (lambda s, b, h, i, j: s & 1, "applies bit and to a floating-point value"),
        (lambda s, b, h, i, j: TABLE[s, 0], "a value that is not an integer"),
        (lambda s, b, h, i, j: TABLE[h, h, h], r"too many indices for a tensor of shape \(3, 4\)"),
        (lambda s, b, h, i, j: s + TABLE, r"computes on a tensor of shape \(3, 4\)"),
        (lambda s, b, h, i, j: s + TABLE.double()[h, 0], "captures a float64 tensor"),
        (lambda s, b, h, i, j: s + i.double(), "casts to float64"),
        (lambda s, b, h, i, j: s.type(torch.LongTensor), "casts to .*LongTensor"),
        (lambda s, b, h, i, j: s.type("torch.LongTensor"), "casts to .*LongTensor"),
        (lambda s, b, h, i, j: (TABLE[..., None][h] * 2).sum(), r"tensor of shape \(3, 4, 1\)"),
        (lambda s, b, h, i, j: (TABLE[h] * 2)[j], "indexes a computed vector"),
        (lambda s, b, h, i, j: s + "one", "a value of type str"),
        (lambda s, b, h, i, j: s + 2**64, "more than 64 bits"),
        (lambda s, b, h, i, j: sum(s * s for _ in range(10**9)), "more than the 512 operations"),
        (lambda s, b, h, i, j: sum(torch.ones(3)[h] for _ in range(9)), "more than the 8 tensors"),
    ],
)
def test_an_error_names_the_operation_and_the_line(function, complaint):
    with pytest.raises(TypeError, match=f"score_mod .*{complaint}") as error:
        attend(score_mod=function)
    assert f"{__file__}:{function.__code__.co_firstlineno}: `(lambda" in str(error.value)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"score_mod": 3}, "score_mod is of type int"),
        ({"score_mod": lambda *_: None}, "score_mod returns None"),
        ({"score_mod": lambda s, b, h, i, j: TABLE[h]}, "score_mod returns 4 values"),
        ({"score_mod": lambda s, b, h, i, j: i >= j}, "returns a boolean.* use mask_mod"),
        ({"mask_mod": lambda b, h, i, j: i / 2}, "mask_mod returns a floating-point value"),
    ],
)
def test_a_bad_result(options, complaint):
    with pytest.raises(TypeError, match=complaint):
        attend(**options)


def test_too_many_numbers():
    with pytest.raises(ValueError, match="score_mod has 201 numbers; at most 128"):
        attend(score_mod=lambda s, b, h, i, j: sum(range(200), s) + 1)


def test_a_tensor_without_elements():
    with pytest.raises(ValueError, match=r"mask_mod captures a tensor of shape \(0\) that has no"):
        attend(mask_mod=lambda b, h, i, j: torch.zeros(0, dtype=torch.bool)[j])


def test_a_symbol_from_an_earlier_call():
    kept = []
    attend(mask_mod=lambda b, h, i, j: kept.append(i) or i >= j)
    with pytest.raises(TypeError, match="kept from an earlier call"):
        attend(mask_mod=lambda b, h, i, j: j <= kept[0])


@pytest.mark.parametrize("name", ["score_mod", "mask_mod"])
def test_an_index_out_of_range_raises_only_where_the_score_is_visible(name):
    table = torch.ones(10)
    function = {
        "score_mod": lambda s, b, h, i, j: s * table[(i - j).abs()],
        "mask_mod": lambda b, h, i, j: table[(i - j).abs()] > 0,
    }[name]
    assert torch.allclose(
        attend(window=(9, 9), **{name: function}), attend(window=(9, 9)), atol=1e-6
    )
    complaint = (
        rf"{name} reads a captured tensor of shape \(10\) out of range on axis 0, at index 10"
    )
    with pytest.raises(ValueError, match=complaint):
        attend(window=(10, 0), **{name: function})


def test_a_hidden_tile_hides_no_index_that_is_out_of_range():
    with pytest.raises(ValueError, match=r"at index 6[4-9]"):
        attend(mask_mod=lambda b, h, i, j: torch.zeros(64, dtype=torch.bool)[j])


def test_an_integer_divided_by_zero():
    with pytest.raises(ValueError, match="mask_mod divides an integer by zero, for b = 0, h = 0"):
        attend(mask_mod=lambda b, h, i, j: (i - j) % h == 0)


def test_the_anchor_must_be_named_where_it_matters():
    q, k, v, *_ = random_inputs(SMALL._replace(queries=3), "cpu")
    lengths = padding([50], "cpu")
    ioattn.attention(q, k, v, mask_mod=lambda b, h, i, j: j % 2 == 0, **lengths)
    with pytest.raises(ValueError, match="anchor is missing"):
        ioattn.attention(q, k, v, mask_mod=lambda b, h, i, j: j <= i, **lengths)


def test_a_cache_gives_no_gradient():
    q, k, v, *_ = random_inputs(SMALL, "cpu")
    gain = torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="a tensor that score_mod captures requires a gradient"):
        ioattn.attention_with_cache(q, k, v, 70, score_mod=lambda s, b, h, i, j: s * gain)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("compiled", [False, True])
def test_a_derivative_of_the_users_is_never_ignored(compiled):
    def step(q):
        return ioattn.attention(q, q, q, score_mod=lambda s, b, h, i, j: StraightThrough.apply(s))

    q = torch.ones(1, 4, 1, 8, requires_grad=True)
    with pytest.raises(TypeError, match=r"score_mod computes in an autograd\.Function"):
        (torch.compile(step, backend="eager") if compiled else step)(q)
    with torch.no_grad():
        assert torch.equal(step(q), q)


@torch.library.custom_op("ioattn_tests::exp", mutates_args=())
def not_the_exponential(x: torch.Tensor) -> torch.Tensor:
    return -x


@pytest.mark.parametrize("operator", [not_the_exponential, torch.ops.ioattn_tests.exp])
def test_a_custom_operator_is_not_taken_for_its_namesake(operator):
    with pytest.raises(TypeError, match="score_mod calls ioattn_tests::exp, a custom operator"):
        attend(score_mod=lambda s, b, h, i, j: operator(s))


def test_names_and_numbers_stay_out_of_the_trace():
    def code_of(function):
        return parse(TABLE, {"score_mod": function})["score_mod"]

    def peculiar_name(s, b, h, i, j):
        return s * 1234.5 + TABLE[h, 987 % (j + 1) % 4]

    other = torch.ones(9, 9)
    assert code_of(peculiar_name) == code_of(
        lambda s, b, h, i, j: s * math.inf + other[h, -1 % (j + 7) % 9]
    )


@pytest.mark.gpu
def test_a_gpu_refuses_deterministic_gradients_of_captured_tensors():
    q, k, v, *_ = random_inputs(Shape(), "cuda")
    gain = torch.ones((), device="cuda", requires_grad=True)
    with pytest.raises(ValueError, match="deterministic"):
        ioattn.attention(
            q, k, v, score_mod=lambda s, b, h, i, j: s * gain, deterministic=True
        ).sum().backward()
