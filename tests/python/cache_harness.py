"""Makes calls with a KV cache, and holds them to the reference and the accuracy rule.

A call is a dict of attention_with_cache's arguments. As in `reference`, the code that says what a
call means shares nothing with the library.
"""

import math
from itertools import accumulate, cycle, pairwise
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

import ioattn
import reference
from accuracy import _summary, assert_no_faults, fault, rule_fault, yardstick
from harness import accumulator_of, nan_workspace
from ioattn._native import _core

FLOAT8 = torch.float8_e4m3fn
GARBAGE = [-1, 2**31 - 1, -(2**31), 1_000_003]


def bits(tensor):
    """PyTorch has few kernels for float8, and NaN never equals itself."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()])


def copy_to(device, value):
    """Of a tensor, a Rotary or a call."""
    if isinstance(value, dict):
        return {name: copy_to(device, x) for name, x in value.items()}
    if isinstance(value, ioattn.Rotary):
        return ioattn.Rotary(*(copy_to(device, x) for x in value))
    if isinstance(value, torch.Tensor):
        return bits(value).to(device, copy=True).view(value.dtype)
    return value


def stored_as(dtype, values):
    """PyTorch's own rounding. To float8 it does not saturate."""
    return (values.clamp(-448, 448) if dtype == FLOAT8 else values).to(dtype)


def rotary_tables(positions, pairs, dtype=torch.float32, interleaved=False):
    frequencies = 10_000 ** -(torch.arange(pairs, dtype=torch.float64) / pairs)
    angles = torch.arange(positions)[:, None] * frequencies
    return ioattn.Rotary(angles.cos().to(dtype), angles.sin().to(dtype), interleaved)


def rotated(x, positions, rotary):
    """(tokens, heads, dim) in float64: each pair is a complex number, times cos + i sin."""
    x = x.to(torch.float64, copy=True)
    if rotary is None:
        return x
    pair = torch.arange(rotary.cos.shape[1])
    real, imag = (2 * pair, 2 * pair + 1) if rotary.interleaved else (pair, pair + len(pair))
    turn = torch.complex(rotary.cos[positions].double(), rotary.sin[positions].double())
    turned = torch.complex(x[..., real], x[..., imag]) * turn[:, None]
    x[..., real], x[..., imag] = turned.real, turned.imag
    return x


def slots(call, n, begin, end):
    """Indexes a cache at those positions of sequence n."""
    row = int(call["cache_rows"][n]) if "cache_rows" in call else n
    positions = torch.arange(begin, max(begin, end))
    if "page_table" not in call:
        return torch.full_like(positions, row), positions
    size = call["k_cache"].shape[1]
    return call["page_table"][row, positions // size].long(), positions % size


def tokens_of(call, n):
    """Indexes q, new_k, new_v or the output at sequence n."""
    return slice(*call["cu_seqlens_q"][n : n + 2].tolist()) if "cu_seqlens_q" in call else n


def _page_table(ends, rows, row_count, capacity, page_size, prefix, generator):
    """Pages in random order, garbage in the other entries, and the number of pages."""
    shared = [math.ceil(min(end, prefix) / page_size) for end in ends]
    counts = [math.ceil(end / page_size) - n for end, n in zip(ends, shared, strict=True)]
    pages = torch.randperm(max(shared) + sum(counts) + 2, generator=generator)
    entries = math.ceil(capacity / page_size)
    unused = cycle([*GARBAGE, int(pages[-1])])
    table = torch.tensor([next(unused) for _ in range(row_count * entries)]).view(-1, entries)
    own = pairwise(accumulate(counts, initial=max(shared)))
    for row, common, (first, last) in zip(rows, shared, own, strict=True):
        table[row, : common + last - first] = torch.cat([pages[:common], pages[first:last]])
    return table, len(pages)


def cache_call(
    lengths,
    device,
    dtype=torch.bfloat16,
    *,
    queries=1,
    new=None,
    heads=8,
    kv_heads=2,
    dim=128,
    v_dim=None,
    page_size=None,
    room=3,
    starts=None,
    shuffled=False,
    pairs=0,
    interleaved=False,
    tables=torch.float32,
    float8=False,
    own_scales=False,
    prefix=0,
    integers=torch.int32,
    seeds=None,
):
    """Normal values, the same on every device, and NaN in every slot that is not in use.

    A list of `queries` packs them, and two tokens in no sequence follow. `new` tokens are appended:
    by default, or if packed and not 0, one for each query. The longest row has `room` to spare. A
    sequence's values depend on its seed and its number of keys and queries alone.

    With `own_scales`, each sequence of an 8-bit cache has its own. The pages that hold the first
    `prefix` positions are shared, or without pages one whole row is. There the values are those of
    the last sequence that has the position, and at most one sequence may append to it.
    """
    count, packed, v_dim = len(lengths), isinstance(queries, list), v_dim or dim
    asked = queries if packed else [queries] * count
    added = [0] * count if new == 0 else asked if packed or new is None else [new] * count
    ends = [0 if length < 0 else length + n for length, n in zip(lengths, added, strict=True)]
    capacity, seeds = max(max(ends) + room, 1), seeds or range(count)
    generator = torch.Generator().manual_seed(sum(seeds))

    def normal(*size):
        return torch.randn(size, generator=generator, dtype=accumulator_of(dtype))

    call = {"cache_lengths": torch.tensor(lengths, dtype=integers)}
    rows, row_count = range(count), count + 2 * shuffled
    if shuffled:
        rows = torch.randperm(row_count, generator=generator)[:count].tolist()
        call["cache_rows"] = torch.tensor(rows, dtype=integers)
    if prefix:
        call["shared_prefix"] = prefix
    if prefix and not page_size:
        call["cache_rows"] = torch.tensor([rows[0]] * count, dtype=integers)
    if starts:
        call["cache_starts"] = torch.tensor(starts, dtype=integers)
    if packed:
        call["cu_seqlens_q"] = torch.tensor([*accumulate(asked, initial=0)], dtype=integers)
    if pairs:
        call["rotary"] = rotary_tables(capacity + max(asked), pairs, tables, interleaved)
    extents = row_count, capacity
    if page_size:
        table, pages = _page_table(ends, rows, row_count, capacity, page_size, prefix, generator)
        call["page_table"], extents = table.to(integers), (pages, page_size)
    if float8:
        call["k_scale"] = 0.02 + 0.013 * torch.arange(kv_heads)
        call["v_scale"] = 0.04 / torch.arange(1, kv_heads + 1)
    if float8 and own_scales:
        factors = 0.6 + torch.tensor(seeds)[:, None] * 3 % 7 / 5
        call["k_scale"], call["v_scale"] = call["k_scale"] * factors, call["v_scale"] / factors

    def unset(*size, dtype=dtype):
        return torch.full(size, math.nan, dtype=dtype)

    call["q"] = unset(*((sum(asked) + 2,) if packed else (count, queries)), heads, dim)
    for x, width in [("k", dim), ("v", v_dim)]:
        call[f"{x}_cache"] = unset(*extents, kv_heads, width, dtype=FLOAT8 if float8 else dtype)
        if new != 0:
            tokens = (sum(asked) + 2,) if packed else (count, added[0])
            call[f"new_{x}"] = unset(*tokens, kv_heads, width)
    for n, seed in enumerate(seeds):
        generator.manual_seed(seed)
        call["q"][tokens_of(call, n)] = normal(asked[n], heads, dim)
        used = slots(call, n, starts[n] if starts else 0, lengths[n])
        for x, width in [("k", dim), ("v", v_dim)]:
            cache, values = call[f"{x}_cache"], normal(len(used[0]), kv_heads, width)
            bits(cache)[used] = bits(stored_as(cache.dtype, values / _scale_of(call, x, n)))
            if new != 0:
                call[f"new_{x}"][tokens_of(call, n)] = normal(added[n], kv_heads, width)
    return copy_to(device, call)


def _scale_of(call, x, n):
    scale = torch.as_tensor(call.get(f"{x}_scale", 1), dtype=torch.float32)
    return (scale[n % len(scale)] if scale.dim() == 2 else scale).reshape(-1, 1)


def draft_trees(count, queries, device, seed=0):
    """A draft mask in which each query sees itself and its ancestors in a random tree."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.eye(queries, dtype=torch.bool).repeat(count, 1, 1)
    for i in range(1, queries):
        mask[:, i] |= mask[torch.arange(count), torch.randint(i, (count,), generator=generator)]
    return mask.to(device)


class Decoded(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor

    def of_sequence(self, call, n):
        """(queries, heads, v_dim) and (heads, queries)."""
        tokens = tokens_of(call, n)
        lse = self.lse[:, tokens] if "cu_seqlens_q" in call else self.lse[n]
        return Decoded(self.out[tokens], lse)


def decode(call, **options):
    """With NaN in the outputs and the workspace, lest a recycled buffer hold the answer."""
    forward = _core.forward_with_cache

    def poisoned(*arguments):
        for tensor in arguments[4:6]:
            tensor.fill_(math.nan)
        forward(*arguments[:7], nan_workspace, *arguments[8:])

    with mock.patch.object(_core, "forward_with_cache", poisoned):
        return Decoded(*ioattn.attention_with_cache(**call, **options, return_lse=True))


def _lengths_of(call):
    lengths = call["cache_lengths"]
    if isinstance(lengths, int):
        packed = "cu_seqlens_q" in call
        return [lengths] * (len(call["cu_seqlens_q"]) - 1 if packed else len(call["q"]))
    return lengths.tolist()


def _append_faults(before, x, cache):
    """Each new token is rounded to its slot, and no other bit changes."""
    expected, dtype = before[f"{x}_cache"].clone(), before["q"].dtype
    rotary = before.get("rotary") if x == "k" else None
    for n, length in enumerate(_lengths_of(before) if "new_k" in before else []):
        tokens = before[f"new_{x}"][tokens_of(before, n)]
        if length < 0 or len(tokens) == 0:
            continue
        exact = rotated(tokens, length + torch.arange(len(tokens)), rotary)
        exact /= _scale_of(before, x, n)
        # A rotation or a division may tip a rounding, and so may a rounding on the way to 8 bits.
        slack = torch.zeros_like(exact)
        if rotary or cache.dtype == FLOAT8:
            working = torch.float32 if cache.dtype == FLOAT8 else accumulator_of(dtype)
            slack += 4 * torch.finfo(working).eps * exact.abs().amax(dim=-1, keepdim=True)
        if rotary and cache.dtype == FLOAT8:
            slack += torch.finfo(dtype).eps / 2 * exact.abs()
        low, high = (stored_as(cache.dtype, exact + s).double() for s in (-slack, slack))
        written = slots(before, n, length, length + len(tokens))
        actual = bits(cache)[written].view(cache.dtype).double()
        nearest = actual.nan_to_num().clamp(low, high)
        yield fault(f"new_{x} of sequence {n} in the cache", actual[None], nearest[None])
        bits(expected)[written] = bits(cache)[written]
    yield fault(f"{x}_cache, outside the append", bits(cache), bits(expected))


def _dense(call, n, length, options):
    """Sequence n's q, k and v in float64, as a batch of one. `call` has the caches as they end."""
    q = call["q"][tokens_of(call, n)]
    dense = [rotated(q, length + torch.arange(len(q)), call.get("rotary"))]
    added = len(call["new_k"][tokens_of(call, n)]) if "new_k" in call else 0
    start = int(call["cache_starts"][n]) if "cache_starts" in call else 0
    keys = slots(call, n, start, length + added)
    for x in "kv":
        cache = call[f"{x}_cache"]
        dense.append(bits(cache)[keys].view(cache.dtype).double() * _scale_of(call, x, n))
    return [tensor[None] for tensor in dense]


def _with_earlier_keys(draft_mask, n, queries, keys):
    """Sequence n's draft mask, as a mask over all its keys."""
    marks = draft_mask[(None,) * (3 - draft_mask.dim())]
    marks = marks[n % len(marks), :queries, :queries].expand(queries, queries)
    return torch.cat([marks.new_ones(queries, keys), marks], dim=1)[:, queries:]


def _meaning(n, q, k, options):
    """The reference's options for sequence n alone."""
    own, entry = dict(options), slice(n, n + 1)
    for name in ("batch_invariant", "out"):
        own.pop(name, None)
    for name in own.keys() & {"mask", "bias"}:
        own[name] = reference.part_of(own[name], entry, q.shape[1], k.shape[1])
    if "draft_mask" in own:
        drafts = _with_earlier_keys(own.pop("draft_mask"), n, q.shape[1], k.shape[1])
        own["mask"] = drafts & own["mask"] if "mask" in own else drafts
    if "alibi_slopes" in own:
        slopes = own["alibi_slopes"][..., None, None]
        own["alibi_slopes"] = reference.part_of(slopes, entry, 1, 1)[..., 0, 0]
    if "block_mask" in own:
        layout, size = own["block_mask"].layout, own["block_mask"].block_size
        layout = reference.part_of(layout, entry, None, None)
        own["block_mask"] = SimpleNamespace(layout=layout, block_size=size)
    if "dropout_seed" in own:
        shape, seed = (n + 1, q.shape[2], q.shape[1], k.shape[1]), own.pop("dropout_seed")
        own["kept"] = ioattn.dropout_mask(shape, own["dropout_p"], dropout_seed=seed)[entry]
    if score_mod := own.get("score_mod"):
        own["score_mod"] = lambda score, b, *others: score_mod(score, b + n, *others)
    if mask_mod := own.get("mask_mod"):
        own["mask_mod"] = lambda b, *others: mask_mod(b + n, *others)
    return reference.Options(**own)


def largest_scores(call, n, **options):
    """Of sequence n's rows, in float64. The call must have run."""
    ended = copy_to("cpu", call)
    q, k, _ = (x.to(call["q"].device) for x in _dense(ended, n, _lengths_of(ended)[n], options))
    return reference.scores(q, k, _meaning(n, q, k, options))[0].amax(dim=-1)


def _measure(dense, dtype, meaning):
    """The truth, and plain attention's errors, as in `accuracy`."""
    exact = reference.attention(*dense, meaning)
    dtype, units = yardstick(dtype)
    rounded = [tensor.to(dtype) for tensor in dense]
    out, _ = reference.attention(*rounded, meaning)
    # A rotated query is rounded. A scaled 8-bit key is not, and its rounding could cancel that.
    _, lse = reference.attention(*(x.float() for x in (rounded[0], *dense[1:])), meaning)
    errors = (units * (a - b)[0] for a, b in zip((out, lse), exact, strict=True))
    return Decoded(*(tensor[0] for tensor in exact)), Decoded(*errors)


def _result_faults(results, call, options, apart):
    dtype, device = call["q"].dtype, results.out.device
    expected = Decoded(
        torch.zeros_like(results.out, dtype=torch.float64),
        torch.full_like(results.lse, -math.inf, dtype=torch.float64),
    )
    errors = Decoded(*map(torch.zeros_like, expected))

    def judged(actual, exact, errors, label=""):
        for name, a, b, error in zip(Decoded._fields, actual, exact, errors, strict=True):
            axes = (None,) * ((4 if name == "out" else 3) - a.dim())
            yield rule_fault(name, a[axes], b[axes], dtype, error, int(name == "lse"), label)

    for n, length in enumerate(_lengths_of(call)):
        actual, place = results.of_sequence(call, n), expected.of_sequence(call, n)
        if length < 0 or len(actual.out) == 0:
            yield from (fault(f"idle sequence {n}", *x) for x in zip(actual, place, strict=True))
            continue
        q, k, v = (tensor.to(device) for tensor in _dense(call, n, length, options))
        exact, own = _measure((q, k, v), dtype, _meaning(n, q, k, options))
        if apart:
            yield from judged(actual, exact, own, f" of sequence {n}")
        places = *place, *errors.of_sequence(call, n)
        for part, values in zip(places, (*exact, *own), strict=True):
            part.copy_(values)
    yield from judged(results, expected, errors)


def assert_decoded(results, before, call, *, apart=False, **options):
    """`before` is a copy of `call` on the CPU, from before it ran.

    With `apart` each sequence has an allowance of its own, since a long one's output is small.
    """
    __tracebackhide__ = True
    dtype = call["q"].dtype
    assert (results.out.dtype, results.lse.dtype) == (dtype, accumulator_of(dtype))
    caches = {name: copy_to("cpu", call[name]) for name in ("k_cache", "v_cache")}
    faults = [text for x in "kv" for text in _append_faults(before, x, caches[f"{x}_cache"])]
    faults += _result_faults(results, before | caches, options, apart)
    if any(faults):
        described = before | options
        if rotary := described.pop("rotary", None):
            described |= rotary._asdict()
        described |= {name: call[name] for name in caches}
        assert_no_faults(faults, "\n".join(f"  {n}={_summary(x)}" for n, x in described.items()))


def check_cache(call, *, apart=False, **options):
    """Runs the call, checks what it wrote and what it left alone, and returns the results."""
    __tracebackhide__ = True
    before = copy_to("cpu", call)
    results = decode(call, **options)
    assert results.out is options.get("out", results.out)
    assert_decoded(results, before, call, apart=apart, **options)
    for name in call.keys() & {"q", "new_k", "new_v", "cache_lengths", "page_table"}:
        if isinstance(call[name], torch.Tensor):
            assert torch.equal(bits(call[name]).cpu(), bits(before[name])), f"{name} was changed"
    return results


def separate_and_latent(call):
    """The call twice, with the keys' first channels as values: in a copy, and in a view."""
    v_dim = call["v_cache"].shape[-1]
    latent = {name: x for name, x in call.items() if name not in ("new_v", "v_scale")}
    latent["k_cache"] = call["k_cache"].clone()
    latent["v_cache"] = latent["k_cache"][..., :v_dim]
    separate = call | {"v_cache": latent["v_cache"].clone()}
    if "new_k" in call:
        separate["new_v"] = call["new_k"][..., :v_dim].clone()
    if "k_scale" in call:
        separate["v_scale"] = call["k_scale"]
    return separate, latent


def check_latent(call, *, apart=False, **options):
    """As `check_cache`, on a latent cache that has the call's keys."""
    __tracebackhide__ = True
    separate, latent = separate_and_latent(call)
    before = copy_to("cpu", separate)
    results = decode(latent, **options)
    assert_decoded(results, before, separate | latent, apart=apart, **options)
    return results
