"""FlashAttention-3's private entry points: the two passes on their own, as ring attention needs."""

from torch import Tensor

from ioattn.compat.flash_attn._conventions import Length
from ioattn.compat.flash_attn._entry_points import backward
from ioattn.compat.flash_attn._in_place import if_direct
from ioattn.compat.flash_attn_3._attend import attend_within
from ioattn.compat.flash_attn_3._combine import written_to
from ioattn.compat.flash_attn_3._kvcache import attend_to_pages, with_scratch
from ioattn.compat.flash_attn_3._latent import with_qv
from ioattn.compat.flash_attn_3._options import descales, has_8_bits, keywords, refuse
from ioattn.compat.flash_attn_3._sequences import Lengths, sequences_of


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    max_seqlen_k: Length | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the LSE and two empty tensors. The output is written to `out_`, if that is given.

    With an argument that only `flash_attn_with_kvcache` has, or with FP8 keys, it is that function,
    and seqused_k is its cache_seqlens. Otherwise it is `flash_attn_varlen_func`.
    """
    if seqlens_rotary is not None:
        refuse("seqlens_rotary", "a token's rotary position is its position in the cache")
    window = window_size_left, window_size_right
    options = keywords(softmax_scale, causal, window, attention_chunk, softcap)
    direct = if_direct(out_, q, v, k, k_new, v_new, qv)
    of_a_cache = k_new, v_new, rotary_cos, rotary_sin, kv_batch_idx, leftpad_k, page_table
    if has_8_bits(k) == has_8_bits(q) and all(
        value is None for value in (*of_a_cache, cu_seqlens_k_new)
    ):
        scales = descales(q_descale, k_descale, v_descale)
        lengths = Lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
        out, lse = attend_within(*with_qv(q, k, v, qv), lengths, scales, options, True, direct)
    else:
        for name, value in ("cu_seqlens_k", cu_seqlens_k), ("seqused_q", seqused_q):
            if value is not None:
                refuse(name, "it does not combine with pages, left padding, rows, FP8 or an append")
        out, lse = attend_to_pages(
            q,
            k,
            v,
            seqused_k,
            (rotary_cos, rotary_sin, rotary_interleaved),
            options,
            True,
            cu_seqlens_k_new,
            qv,
            new_k=k_new,
            new_v=v_new,
            page_table=page_table,
            cu_seqlens_q=cu_seqlens_q,
            cache_rows=kv_batch_idx,
            cache_starts=leftpad_k,
            q_scale=q_descale,
            k_scale=k_descale,
            v_scale=v_descale,
            out=direct,
        )
    return with_scratch(written_to("out_", out_, out), lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    max_seqlen_k: Length | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills those of dq, dk and dv that are given, and returns an empty stand-in for scratch space.

    `out` and `softmax_lse` may be those of attention over more keys than k holds. sequed_q and
    sequed_k are FlashAttention-3's spelling of seqused_q and seqused_k.
    """
    window = window_size_left, window_size_right
    options = keywords(softmax_scale, is_causal, window, 0, softcap, deterministic)
    lengths, sequences = Lengths(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k), None
    if lengths.are_given():
        if cu_seqlens_q is None or cu_seqlens_k is None:
            refuse(
                "sequed_q, sequed_k or one side's offsets on a padded batch",
                "_flash_attn_backward then needs both cu_seqlens_q and cu_seqlens_k",
            )
        sequences = sequences_of(q, k, lengths)
    return backward(dout, q, k, v, out, softmax_lse, dq, dk, dv, sequences, options, None)
