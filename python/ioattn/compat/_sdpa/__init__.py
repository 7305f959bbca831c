"""ioattn.scaled_dot_product_attention: PyTorch's function, reduced to ioattn's own calls."""

import sys
from typing import Any, Literal

from torch import Tensor
from torch.autograd import forward_ad

from ioattn._ops.arguments import flag, wrong_type
from ioattn._ops.options import Keywords
from ioattn._torch import in_forward_mode
from ioattn.compat._sdpa.dense import attend_dense
from ioattn.compat._sdpa.nested import attend_nested


class ArgumentError(RuntimeError, ValueError):
    """For a bad argument PyTorch mostly raises the first of these, and ioattn the second."""


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, computed by ioattn.

    Unlike PyTorch's, it always refuses a negative dropout_p, a scale that is not finite, a key and
    a value of different lengths, and a causal_lower_right whose unequal lengths are not the
    tensors'. It accepts enable_gqa with no head axis, and a mask with axes that only the value has.

    A tensor is copied if its strides do not let several batch axes fold into a batch and heads. The
    key and the value are expanded where that spares expanding the mask, and their heads are
    repeated if the two numbers differ and neither is 1. Jagged tensors with holes are packed first,
    which synchronises a GPU. With several batch axes, torch.export needs Dim.DYNAMIC or Dim.AUTO
    for a length.

    Args:
        query: (..., heads, queries, dim). The axes before the last two may be absent, and broadcast
            as in matmul. All three tensors may instead be nested.
        key: (..., heads, keys, dim), where dim is at most 576.
        value: (..., heads, keys, v_dim). A v_dim above 512 takes a call for each 512 columns.
        attn_mask: Bool, True where a key is visible; or numbers to add to the scores, float32 or of
            the query's dtype; or a CausalBias. It broadcasts to (..., heads, queries, keys), and is
            never expanded. Autocast casts one that holds numbers.
        dropout_p: The chance that a weight is dropped.
        is_causal: Query i sees no key after key i. With a mask, both apply.
        scale: dim ** -0.5 by default.
        enable_gqa: The key and the value may each have any number of heads that divides the
            query's.

    Returns:
        (..., heads, queries, v_dim). With four axes, its `transpose(1, 2)` is contiguous. A query
        that sees no key gets zeros.

    Raises:
        TypeError: For an argument of the wrong type.
        RuntimeError: For any other bad argument. The exception is also a ValueError. In a compiled
            or exported program it may be only a ValueError.
    """
    try:
        for name, tensor in ("query", query), ("key", key), ("value", value):
            if not isinstance(tensor, Tensor):
                wrong_type(name, tensor, "a torch.Tensor")
        options: Keywords = {}
        if scale is not None:
            options["scale"] = _number(scale)
        if type(dropout_p) is not float or dropout_p != 0:
            options["dropout_p"] = _number(dropout_p)
        if flag("is_causal", is_causal):
            options["causal"], options["anchor"] = True, "start"
        if attn_mask is not None and type(attn_mask) is not Tensor:
            if is_causal_bias(attn_mask):
                options["causal"] = True
                options["anchor"] = anchor_of(attn_mask, is_causal, query, key)
                attn_mask = None
            elif not isinstance(attn_mask, Tensor):
                wrong_type("attn_mask", attn_mask, "a torch.Tensor or None")
        any_nested = query.is_nested or key.is_nested or value.is_nested
        route = attend_nested if any_nested else attend_dense
        return route(query, key, value, attn_mask, flag("enable_gqa", enable_gqa), options)
    except ValueError as error:
        raise ArgumentError(str(error)) from None


def _number(value: Any) -> Any:
    """PyTorch also takes a bool, or a constant tensor with no axes, for a float."""
    constant = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    if constant and in_forward_mode():
        constant = forward_ad.unpack_dual(value).tangent is None  # type: ignore[no-untyped-call]
    return float(value) if constant or isinstance(value, bool) else value


def is_causal_bias(mask: object) -> bool:
    # Importing that module takes a second, and whoever holds a CausalBias has done so.
    if "torch.nn.attention.bias" not in sys.modules:
        return False
    from torch.nn.attention.bias import CausalBias

    return isinstance(mask, CausalBias)


def anchor_of(bias: Any, is_causal: bool, q: Tensor, k: Tensor) -> Literal["start", "end"]:
    from torch.nn.attention.bias import CausalVariant

    if is_causal:
        raise ValueError("attn_mask is a CausalBias; is_causal must then be False")
    lengths = bias.seq_len_q, bias.seq_len_kv
    if lengths[0] == lengths[1] or bias.variant == CausalVariant.UPPER_LEFT:
        return "start"  # PyTorch then ignores the lengths too.
    if lengths != (q.size(-2), k.size(-2)):
        raise ValueError(
            f"attn_mask is a CausalBias for the lengths {lengths}; they must be the query's and the"
            f" key's, {(q.size(-2), k.size(-2))}"
        )
    return "end"
