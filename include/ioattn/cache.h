// Attention over a KV cache, for generation. attention.h's promises hold here too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ioattn/options.h"
#include "ioattn/plan.h"
#include "ioattn/resources.h"
#include "ioattn/tensor.h"

namespace ioattn {

/// Turns each pair of channels (x, y) into (x cos - y sin, x sin + y cos), in the queries and the
/// new keys. Channels beyond twice the tables' width are left alone.
///
/// A sequence's query t, and its new key t, take row cache_lengths + t of the tables.
struct Rotary {
  ConstTensor cos = {};  ///< (positions, pairs), float32 or of q's dtype
  ConstTensor sin = {};  ///< Like cos.
  /// Pair c is channels 2c and 2c + 1, in place of c and c + pairs.
  bool interleaved = false;
  /// Every query takes row cache_lengths, as in flash-attention without `causal` or a window.
  bool same_query_position = false;
};

/// A sequence's keys are the positions of its cache row from its start to the end of its new keys.
/// Masks, the bias and the anchor count from that start.
///
/// With Options::cu_seqlens_q, q, out, lse, new_k and new_v are packed and have no batch axis.
///
/// Lengths, rows, starts and pages are int32 or int64. On the CPU a bad one throws, as do a bad
/// scale, an append that does not fit, two appends to one slot and a prefix that is not shared. On
/// a GPU that takes IOATTN_CHECK=1. Without it, a sequence with a bad row or start, that does not
/// fit, or that a mask does not cover, writes nothing and gets NaN. A bad page takes no token and
/// gives NaN to the queries that read it. A prefix that is not shared gives unspecified results.
struct CacheTensors {
  ConstTensor q = {};  ///< (batch, queries, heads, dim)
  /// (rows, capacity, kv_heads, dim), or with a page table (pages, page size, kv_heads, dim). It is
  /// of q's dtype or float8_e4m3, has any strides, and is written only by an append.
  Tensor k_cache = {};
  /// Like k_cache, with v_dim. In a latent cache it is a view of k_cache's first channels. v_scale
  /// is then k_scale by default, and an append takes no new_v, v_scale or rotary.
  Tensor v_cache = {};
  /// (batch): the positions in use before the append. It is never advanced. A negative length marks
  /// an idle slot, which writes nothing and gets out 0 and lse -inf.
  ConstTensor cache_lengths = {};
  Tensor out = {};  ///< (batch, queries, heads, v_dim)
  Tensor lse = {};  ///< (batch, heads, queries) in accumulator_of(q.dtype); optional

  // The rest are optional.

  /// (batch, new tokens, kv_heads, dim), in q's dtype. Packed, they have q's tokens.
  ConstTensor new_k = {};
  ConstTensor new_v = {};
  /// (rows, pages in a row): position p lies in slot p % page size of page [row, p / page size].
  /// Only the entries of positions that a query sees, or that are appended, are read.
  ConstTensor page_table = {};
  /// (batch): each sequence's row of the cache, or of the page table. By default, its own number.
  ConstTensor cache_rows = {};
  /// (batch): each sequence's first position. Those before it are padding.
  ConstTensor cache_starts = {};
  Rotary rotary = {};  ///< Needs new_k.
  /// For an 8-bit cache: float32, (batch, kv_heads), (kv_heads) or one value, positive even for an
  /// idle slot. A stored number stands for itself times the scale of the sequence that reads it. An
  /// append divides by its sequence's scale and saturates, and so needs both scales. Without an
  /// append they are 1 by default.
  ConstTensor k_scale = {};
  ConstTensor v_scale = {};
  Tensor max_scores = {};  ///< As in ForwardTensors.
  /// Bool, broadcast to (batch, queries, queries). A query sees all keys before its sequence's last
  /// `queries`, and of those the ones marked, as far as the other masks allow. With packed queries,
  /// its last two axes are each 1 or cover the longest sequence, which uses their first entries.
  ConstTensor draft_mask = {};
  /// Promises that all sequences' first so many positions lie in the same slots, so that a GPU can
  /// read them once. It changes only speed and rounding. Positions count from the row's start,
  /// whatever cache_starts says. A sequence may be shorter than the prefix, or idle.
  std::int64_t shared_prefix = 0;
  /// The same as an int32 or int64 with no axes, in place of shared_prefix. Each run reads it anew.
  ConstTensor shared_prefix_tensor = {};
  /// For a q of float8_e4m3, as in ForwardTensors. The caches, new_k and new_v then have 8 bits
  /// too. New tokens are stored as they are, and take no rotary.
  ConstTensor q_scale = {};
};

Plan plan(const CacheTensors& tensors, const Options& options = {});
std::size_t workspace_size(const CacheTensors& tensors, const Options& options = {});

/// Appends the new keys and values, and then attends. Each sequence's own lengths set its anchor;
/// kv_lengths and cu_seqlens_k do not apply. The last axis of a mask or a bias is 1, or covers the
/// longest sequence. Nothing on the host depends on the lengths, so one CUDA graph serves them all.
void forward_with_cache(const CacheTensors& tensors, const Options& options, Workspace workspace,
                        Stream stream = nullptr);

}  // namespace ioattn
