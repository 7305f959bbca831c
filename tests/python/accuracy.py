"""The accuracy rule, and comparisons whose messages say what is wrong, by how much and where.

docs/architecture.md states the rule, under "Accuracy".
"""

from dataclasses import replace

import torch

import ioattn
import reference
import rounding
from harness import (
    Inputs,
    Results,
    accumulator_of,
    differentiate,
    learned_among,
    poisoned_memory,
    run,
)

FACTORS = {
    "out": 2,
    "lse": 2,
    "dq": 3,
    "dk": 3,
    "dv": 3,
    "dbias": 3,
    "dsinks": 3,
    "dlse": 3,
    "dout": 3,
}

# In epsilons of the largest value. Half precision sums in float32, so its only loss is rounding.
FLOORS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 4, torch.float64: 4}

# In float32 and float64 a few roundings decide the largest error, so its bound is this many times
# looser, and the root-mean-square error is held to the factor and the floor below.
LOOSENESS = 4
RMS_FACTOR = 2
RMS_FLOOR = 2
# Few rows are no average. For n rows of one size, that bound grows by the factor 1 + FEW_ROWS / n.
FEW_ROWS = 16
# A score's rounding changes its weight by about as many epsilons as the score is large, and in few
# rows plain attention may be spared that. Beyond this size, a key has all the weight or none.
LARGEST_COUNTED_SCORE = 512
# A kernel may drop weights below e^-69, which shows only if a sink has nearly all the weight. So no
# result counts as smaller than it would be with weights of this size.
LEAST_WEIGHT = 2**-64

# Half precision is no yardstick for a float32 LSE, which is the sharpest witness of a key wrongly
# hidden or seen. It is held to plain float32 instead, with room for a GPU's truncating sums.
HALF_LSE_FLOOR = 128

# No row's allowance is less than this share of its tensor's, so a kernel may drop weights that are
# next to zero.
LEAST_ROW_SHARE = 2**-10


def largest(tensor):
    """The largest finite magnitude."""
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def root_mean_square(tensor):
    """What is not finite counts as zero."""
    finite, top = tensor.double().nan_to_num(0, 0, 0), largest(tensor)
    return top * (finite / top).square().mean().sqrt().item() if top else 0.0


def _axes(name, rank):
    if name == "dbias":
        return ["batch", "head", "query", "key"][4 - rank :]
    if name == "dsinks":
        return ["head"]
    known = ["batch", "head", "query"] if "lse" in name else ["batch", "row", "head", "column"]
    return [f"axis {n}" for n in range(rank - len(known))] + known[-rank:]


def _summary(value):
    """An option, in a line."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    values = f" {value.tolist()}" if value.numel() <= 16 else ""
    learned = ", learned" if value.requires_grad else ""
    layout = f"strides {value.stride()}, offset {value.storage_offset()}"
    return f"<{value.dtype} {tuple(value.shape)}, {layout}{learned}>{values}"


def _describe(name, actual, expected, wrong):
    actual, expected, wrong = torch.atleast_1d(actual, expected, wrong)
    error = (actual.double() - expected.double()).abs().nan_to_num(torch.inf)
    flat = torch.where(wrong, error, -1).flatten().argmax().cpu()
    worst = tuple(int(i) for i in torch.unravel_index(flat, actual.shape))
    lines = [
        f"{name} {tuple(actual.shape)} {actual.dtype}: {int(wrong.sum())} of {wrong.numel()} wrong,"
        f" {int(actual.isnan().sum())} NaN, {int(actual.isinf().sum())} infinite",
        f"  worst at {worst}: {actual[worst].item():.7g}, expected {expected[worst].item():.7g}",
    ]
    for axis, label in enumerate(_axes(name, wrong.dim())):
        hit = wrong.movedim(axis, 0)[..., None].flatten(1).any(dim=1).nonzero().flatten().tolist()
        listed = str(hit) if len(hit) <= 12 else f"{hit[:9]} ... {hit[-3:]}"
        lines.append(f"  wrong in {len(hit)} of {wrong.shape[axis]} along {label}: {listed}")
    return "\n".join(lines)


def fault(name, actual, expected, allowed=0.0):
    """What is wrong with `actual`, or None. Infinities and NaN must match exactly."""
    if actual.shape != expected.shape:
        return f"{name} has shape {tuple(actual.shape)}, expected {tuple(expected.shape)}"
    right = (actual == expected) | (actual.isnan() & expected.isnan())
    if allowed > 0:
        right |= (actual.double() - expected.double()).abs() <= allowed
    if right.all():
        return None
    return (
        f"{_describe(name, actual, expected, ~right)}\n"
        f"  largest finite error {largest(actual.double() - expected.double()):.3g},"
        f" allowed {allowed:.3g}, largest expected value {largest(expected):.3g}"
    )


def row_ratios(actual, expected, bound, allowed):
    """Each error over its row's allowance, which is the largest `bound` in the row.

    It is 0 where there is no bound, and where only `fault` can judge.
    """
    by_row = bound.amax(dim=-1, keepdim=True).clamp(min=LEAST_ROW_SHARE * allowed)
    return ((actual.double() - expected).abs() / by_row).nan_to_num(0, 0)


def row_fault(name, actual, expected, bound, allowed):
    """Like `fault`, for the bound on each row. `allowed` is the whole tensor's allowance."""
    ratios = row_ratios(actual, expected, bound, allowed)
    if (worst := largest(ratios)) <= 1:
        return None
    return (
        f"{_describe(name, actual, expected, ratios > 1)}\n"
        f"  within the tensor's bound, but up to {worst:.3g} times a row's bound"
    )


def assert_no_faults(faults, context=""):
    __tracebackhide__ = True
    if found := [text for text in faults if text]:
        raise AssertionError("\n".join([context, *found]))


def assert_identical(actual, expected, context=""):
    __tracebackhide__ = True
    names = getattr(expected, "_fields", None) or getattr(actual, "_fields", Results._fields)
    assert_no_faults(map(fault, names, actual, expected), context)


def allowance(name, dtype, plain_error, magnitude):
    """The largest error that the rule allows in a result of inputs of `dtype`."""
    floor, info = FLOORS[dtype], torch.finfo(dtype)
    if name == "lse" and dtype.itemsize == 2:
        floor, info = HALF_LSE_FLOOR, torch.finfo(torch.float32)
    usual = FACTORS[name] * plain_error + floor * info.eps * max(magnitude, info.smallest_normal)
    return usual if dtype.itemsize == 2 else LOOSENESS * usual


def _share_of_one_row(name, sizes):
    """The most that a row has of a result's sum of squares."""
    if (top := largest(sizes)) == 0:
        return 0
    squares = (sizes.nan_to_num(0, 0, 0) / top).square()
    rows = squares if "lse" in name or name == "dsinks" else squares.sum(dim=-1)
    return (rows.max() / rows.sum()).item()


def rule_fault(name, actual, expected, dtype, plain_errors, terms=0, label="", score=0):
    """How a result of inputs of `dtype` breaks the rule, or None.

    `plain_errors` are those of plain attention. If the result is a difference or a sum that may
    cancel, `terms` has the size of each element's terms, in whose last place the floor then lies.
    `score` is the largest magnitude among the rows' top scores.
    """
    sizes = expected.abs().clamp(min=terms)
    # A float32 option of float64 inputs has a gradient that is rounded once more.
    coarse = torch.finfo(actual.dtype).eps / 2 if actual.dtype.itemsize < dtype.itemsize else 0
    most = allowance(name, dtype, largest(plain_errors), largest(sizes))
    of_scores = min(score, LARGEST_COUNTED_SCORE) * torch.finfo(dtype).eps
    most += coarse * largest(expected) + of_scores * largest(sizes)
    if (found := fault(name + label, actual, expected, most)) or dtype.itemsize == 2:
        return found
    error, plain = root_mean_square(actual - expected), root_mean_square(plain_errors)
    info = torch.finfo(dtype)
    floor = (RMS_FLOOR * info.eps + coarse) * max(root_mean_square(sizes), info.smallest_normal)
    fewness = FEW_ROWS * _share_of_one_row(name, sizes)
    allowed = (RMS_FACTOR * plain + floor) * (1 + fewness)
    allowed += min(fewness, 1) * of_scores * root_mean_square(sizes)
    if error <= allowed:
        return None
    return (
        f"{name + label} {tuple(actual.shape)} {actual.dtype}: the root-mean-square error is"
        f" {error:.3g}, allowed {allowed:.3g}, plain attention's {plain:.3g}"
    )


def _plain(inputs, dtype, options, centred=False):
    dlse = None if inputs.dlse is None else inputs.dlse.to(accumulator_of(dtype))
    cast = Inputs(*(tensor.to(dtype) for tensor in inputs[:4]), dlse)
    learned = learned_among(vars(options))
    if dtype.itemsize > 2:  # Beside half precision, one in float32 stays so.
        learned = {name: tensor.to(dtype) for name, tensor in learned.items()}

    def attention(q, k, v, **leaves):
        return reference.attention(q, k, v, replace(options, **leaves), centred)

    return differentiate(attention, cast, **learned)


def yardstick(dtype):
    """The dtype in which plain attention's error is measured, and a factor for that error."""
    if dtype != torch.float64:
        return dtype, 1.0
    # Nothing wider can measure it: scale float32's error, and count the reference's own too.
    return torch.float32, 2 * torch.finfo(dtype).eps / torch.finfo(torch.float32).eps


def _plain_errors(inputs, exact, options, centred):
    dtype, units = yardstick(inputs.q.dtype)
    plain = _plain(inputs, dtype, options, centred)
    _, lse = reference.attention(*(tensor.float() for tensor in inputs[:3]), options)
    return [units * (a - b) for a, b in zip(plain._replace(lse=lse), exact, strict=True)]


def _terms(inputs, exact, options, centred):
    """The size of each result's terms, for `rule_fault`.

    dq and dk are differences, exactly 0 when a query has one key. The term that they subtract is
    what a dlse of sum(dout * out) would add.
    """
    products = inputs.dout.double() * exact.out
    delta = products.norm(dim=-1).copysign(products.sum(dim=-1)).transpose(1, 2)
    only_delta = inputs._replace(dout=torch.zeros_like(products), dlse=delta)
    subtracted = _plain(only_delta, torch.float64, options, centred)
    by_row = delta.abs() if inputs.dlse is None else delta.hypot(inputs.dlse.double())
    sums = [_size_of_sums(name, inputs, by_row, options) for name in learned_among(vars(options))]
    weight = LEAST_WEIGHT if options.sinks is not None and inputs.q.dtype.itemsize > 2 else 0
    v, dout = largest(inputs.v), largest(inputs.dout)
    dq, dk, *sums = (
        x.abs().nan_to_num(0, 0, 0).clamp(min=weight * v * dout)
        for x in (subtracted.dq, subtracted.dk, *sums)
    )
    return weight * v, 1, dq, dk, weight * dout, *sums


def _size_of_sums(name, inputs, by_row, options):
    """dbias and dsinks are sums over rows, which may cancel. Each row's term has a rounding of its
    own, so what counts is the root of the sum of their squares.
    """
    q, k = inputs.q.double(), inputs.k.double()
    if name == "sinks":
        _, lse = reference.softmax(q, k, options)
        shares = (options.sinks[:, None] - lse).exp().nan_to_num(0, 0)
        return (shares * by_row).norm(dim=(0, 2))
    bias = options.bias.detach().double()[(None,) * (4 - options.bias.dim())]
    batch = len(q) if options.cu_seqlens_q is None else len(options.cu_seqlens_q) - 1
    rows = q.shape[1] if bias.shape[2] == 1 else -1
    apart = bias.expand(batch, q.shape[2], rows, -1).requires_grad_()
    _, lse = reference.softmax(q, k, replace(options, bias=apart), centred=k.shape[1] > 0)
    (terms,) = torch.autograd.grad(lse, apart, by_row)
    return terms.square().sum_to_size(bias.shape).sqrt().view(options.bias.shape)


def meaning_of(inputs, dropout_seed=None, **options):
    """The reference's options. Dropout's mask comes from the library, and has tests of its own."""
    if options.get("dropout_p"):
        batch, queries, heads, _ = inputs.q.shape
        keys = inputs.k.shape[1]
        if "cu_seqlens_q" in options:
            lengths = [options[name].diff().tolist() for name in ("cu_seqlens_q", "cu_seqlens_k")]
            batch, (queries, keys) = len(lengths[0]), (max(x, default=0) for x in lengths)
        shape = (batch, heads, queries, keys)
        options["kept"] = ioattn.dropout_mask(
            shape, options["dropout_p"], dropout_seed=dropout_seed
        )
    if not (inputs.q.is_cuda and inputs.q.dtype == torch.float32):
        options["allow_tf32"] = False
    return reference.Options(**options)


def assert_accurate(results, inputs, *, centred=False, **options):
    """Applies the rule to each of `results` that is not None. See `reference` for `centred`."""
    __tracebackhide__ = True
    meaning, dtype = meaning_of(inputs, **options), inputs.q.dtype
    exact = _plain(inputs, torch.float64, meaning, centred)
    errors = _plain_errors(inputs, exact, meaning, centred)
    terms = _terms(inputs, exact, meaning, centred)
    dtypes = {f"d{name}": tensor.dtype for name, tensor in learned_among(options).items()}
    dtypes["lse"] = accumulator_of(dtype)
    # In wider dtypes the tensor's bound is already a tiny fraction of its small rows.
    has_rows = dtype.itemsize == 2 and inputs.q.numel() > 0 and inputs.v.numel() > 0
    # A score function can magnify a score's error by any amount, which those bounds do not model.
    bounds = rounding.bounds(inputs, exact, meaning) if has_rows and not meaning.score_mod else {}
    score = 0 if centred or dtype.itemsize == 2 else largest(exact.lse)
    faults = []
    for name, actual, expected, error, term in zip(
        exact._fields, results, exact, errors, terms, strict=True
    ):
        if actual is not None:
            assert actual.dtype == dtypes.get(name, dtype), name
            found = rule_fault(name, actual, expected, dtype, error, term, score=score)
            if found is None and name in bounds:
                size = largest(expected.abs().clamp(min=term))
                allowed = allowance(name, dtype, largest(error), size)
                found = row_fault(name, actual, expected, bounds[name], allowed)
            faults.append(found)
    if any(faults):
        shapes = f"q {tuple(inputs.q.shape)}, v {tuple(inputs.v.shape)}"
        listed = "".join(f"\n  {name}={_summary(value)}" for name, value in options.items())
        assert_no_faults(faults, f"{shapes}, {dtype}, dlse={inputs.dlse is not None}{listed}")


def check(inputs, *, centred=False, **options):
    """Runs both passes into poisoned memory, applies the rule and returns the results."""
    __tracebackhide__ = True
    with poisoned_memory():
        results = run(inputs, **options)
    assert_accurate(results, inputs, centred=centred, **options)
    return results
