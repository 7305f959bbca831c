"""ioattn.attention and ioattn.attention_varlen."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from torch import Tensor
from typing_extensions import Unpack

from ioattn._ops import float8
from ioattn._ops.arguments import flag, plain_inputs, plain_tensor
from ioattn._ops.block_mask import BlockMask
from ioattn._ops.eager import attend
from ioattn._ops.float8 import E4M3, Scale
from ioattn._ops.options import Keywords, Options, parse, spell_out_options


class _Keywords(Keywords, total=False):
    """For type checkers."""

    q_scale: Scale
    k_scale: Scale
    v_scale: Scale
    allow_fp8: bool
    out: Tensor | None


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **_: Unpack[_Keywords]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = ...,
    return_max: bool = ...,
    **_: Unpack[_Keywords],
) -> Any: ...
@spell_out_options
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    allow_fp8: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    out: Tensor | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Exact attention, softmax(scale * q k^T) v, in memory linear in the lengths.

    For a query at position i and a key at j, the score is softcap(scale * q.k) - slope * |i - j| +
    bias. A key is visible if every kind of mask allows it.

    Autograd saves the tensors among the options too, so do not change them before the backward
    pass. Under vmap the slices share one call where they can without large copies, and otherwise
    take a call each. torch.func.grad and jvp break torch.compile's graph here, and do not take an
    exported program. A program that was exported for inference can still be trained.

    Forward-mode differentiation and second derivatives work in linear memory, by q, k, v, the bias
    and the sinks. Those by a tensor that score_mod captures raise, as does a third.

    Args:
        q: (batch, queries, heads, dim), with any strides. Any extent but a head dim may be 0.
        k: (batch, keys, kv_heads, dim). Query head h reads head h // (heads // kv_heads).
        v: (batch, keys, kv_heads, v_dim).
        scale: dim ** -0.5 by default. Its magnitude is at most half of float32's largest value.
        causal: A query sees no key after its own position.
        window: (left, right). A query at position i sees the keys from i - left to i + right.
            Each bound is at least 0, or None for no bound.
        anchor: The queries' positions, for causal, window, alibi_slopes and the functions. With
            "end", the default, the last query meets the last key, and with "length" the last key
            within kv_lengths. With "start" the first query meets the first key, and with an integer
            that key. A call with kv_lengths, whose queries and keys differ in number, must name its
            anchor if "end" and "length" would disagree.
        kv_lengths: (batch,) int32 or int64. Each entry's later keys are padding.
        mask: Bool, True where a key is visible. It broadcasts to (batch, heads, queries, keys),
            and is never expanded.
        block_mask: A query sees only the keys in this BlockMask's visible blocks. The anchor does
            not move them.
        bias: Added to the scores; -inf hides a key. It broadcasts as the mask does, and gets a
            gradient of its own shape. This, alibi_slopes and sinks are float32 or of q's dtype.
            Its gradient is summed in float32 or better, with no temporary of the scores' size. A
            whole row of the dtype's lowest value gives the mean of v, except that float16's is too
            small to swamp the scores.
        alibi_slopes: (heads,) or (batch, heads), where either axis may be 1. They get no gradient.
            Distances are exact up to 2**24, and a query whose nearest key is further off has
            unreliable gradients.
        softcap: Turns a scaled product x into softcap * tanh(x / softcap). It is from 1e-30 to
            1e30. In 16 bits a GPU uses its approximate tanh.
        score_mod: score_mod(score, b, h, i, j) returns a new score, as in FlexAttention. It comes
            after the bias, and leaves a score of -inf alone. i follows the anchor. The tensors that
            it captures get gradients.
        mask_mod: mask_mod(b, h, i, j) is True where a key is visible. Hidden tiles are skipped.
        sinks: (heads,) logits that join each softmax's denominator and bring no value. They get a
            gradient.
        dropout_p: The chance that a weight is dropped. The rest are multiplied by 1 / (1 - p).
        dropout_seed: (2,) int64. By default it is drawn from PyTorch's generator for q's device.
        deterministic: Makes gradients bitwise repeatable, as the output always is. None follows
            torch.are_deterministic_algorithms_enabled().
        allow_tf32: Lets products of float32 inputs round their operands to TF32, in both passes,
            on GPUs from Ampere on. PyTorch's own TF32 switches have no effect. It changes nothing
            on the CPU, or for other dtypes.
        q_scale: q, k and v may all be float8_e4m3fn. A stored number then stands for
            itself times its tensor's scale: a positive number, or float32 (batch, kv_heads),
            (kv_heads,) or one value. It is 1 by default. The output is bfloat16, or float16 if
            `out` is, and its dtype stands for q's in the other options. There are no gradients.
        k_scale: The same for k.
        v_scale: The same for v.
        allow_fp8: Lets a Hopper GPU quantise 16-bit inputs to 8 bits, in a long call that gains by
            it; docs/serving.md says which. The result is then a few percent off, and a NaN in k
            acts as one in v. There are no gradients.
        return_lse: Also return the natural log of each softmax's denominator, before dropout.
        return_max: Also return each row's largest visible score, or -inf, shaped as the LSE and
            after it. It has no gradient, and a sink does not count.
        out: The output is written there, and it is returned. It has the output's shape and dtype
            and any strides, and must not overlap an input. Nothing may require a gradient. An eager
            call makes no copy, and a compiled one makes one.

    Returns:
        The output, (batch, queries, heads, v_dim). With return_lse, also the differentiable LSE,
        (batch, heads, queries), in float32 (float64 for float64 inputs). A query that sees no key
        has output 0, LSE -inf (or its sink) and no gradient. NaN in a query, or in a key, value or
        bias that it sees, gives NaN in its output. NaN in k leaves the outputs of the other queries
        alone, but NaN in v may not.

    Raises:
        TypeError, ValueError: For a bad argument, which the message names.
    """
    inputs = plain_inputs(q, k, v)
    blocks = options.get("block_mask")
    if isinstance(blocks, BlockMask) and blocks._hides_nothing(q, k):
        options["block_mask"] = None  # To read a mask costs a short call up to a fifth.
    parsed = parse(inputs[0], options)
    return _attend(
        inputs, (q_scale, k_scale, v_scale), allow_fp8, parsed, return_lse, return_max, out
    )


# fmt: off
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    *, return_lse: Literal[False] = False, **_: Unpack[_Keywords],
) -> Tensor: ...
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    *, return_lse: Literal[True], **_: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    *, return_lse: bool = ..., return_max: bool = ..., **_: Unpack[_Keywords],
) -> Any: ...
# fmt: on
@spell_out_options
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    allow_fp8: bool = False,
    return_lse: bool = False,
    return_max: bool = False,
    out: Tensor | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Attention within each of many sequences that are packed end to end.

    The options are those of `attention`, but for kv_lengths. A sequence counts as a batch entry:
    its own lengths set its anchor, and masks, bias and dropout count from its first token. The
    last two axes of a mask or a bias are each 1, or cover the longest sequence.

    Nothing in one sequence reaches another, not even NaN. A GPU checks the offsets only under
    IOATTN_CHECK=1. Otherwise a bad one gives NaN to all tokens but those of the sequences that end
    before it, and a sequence that a mask or the bias does not cover gets NaN.

    Args:
        q: (query tokens, heads, dim).
        k: (key tokens, kv_heads, dim).
        v: (key tokens, kv_heads, v_dim).
        cu_seqlens_q: (sequences + 1,) int32 or int64. Sequence s has the queries from offset s up
            to offset s + 1. Tokens in no sequence get output 0, zero gradients and, even with
            sinks, LSE -inf.
        cu_seqlens_k: The same for the keys.

    Returns:
        The output, (query tokens, heads, v_dim); with return_lse also the LSE, (heads, query
        tokens).
    """
    inputs = plain_inputs(q, k, v)
    offsets = plain_tensor("cu_seqlens_q", cu_seqlens_q), plain_tensor("cu_seqlens_k", cu_seqlens_k)
    parsed = parse(inputs[0], options, *offsets)
    return _attend(
        inputs, (q_scale, k_scale, v_scale), allow_fp8, parsed, return_lse, return_max, out
    )


def _attend(
    inputs: Sequence[Tensor],
    scales: tuple[Scale, Scale, Scale],
    allow_fp8: bool,
    options: Options,
    return_lse: bool,
    return_max: bool,
    out: Tensor | None,
) -> Any:
    if flag("return_max", return_max):
        options["return_max"] = True
    with_lse = flag("return_lse", return_lse)
    unscaled = scales[0] is None and scales[1] is None and scales[2] is None
    if allow_fp8 is not False:
        options["allow_fp8"] = flag("allow_fp8", allow_fp8)
    elif unscaled and inputs[0].dtype is not E4M3:
        return attend(inputs, options, with_lse, out)
    return float8.attend(inputs, scales, options, with_lse, out)
