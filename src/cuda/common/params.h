// What the host passes to kernels of every family. It compiles on both sides.
#pragma once

#include "cuda/ptx/element.h"
#include "rules/dropout.h"
#include "rules/scores.h"
#include "rules/tiling.h"
#include "rules/visits.h"

namespace ioattn::cuda {

/// Returns the terms in one run of a long sum; see long_sums.cuh. Their error stays within the
/// rounding of a 16-bit result. In fp32, shorter runs also keep the softmax's own sum as accurate
/// as the result.
IOATTN_RULE int run_terms(Element element) {
  if (element == Element::fp32) return 1 << 12;
  return element == Element::bf16 ? 1 << 17 : 1 << 14;
}

/// A warp holds this many rows of a tile, or of each of its bands.
inline constexpr int kWarpRows = 16;

/// A Hopper block holds at most so many columns of a head, and a cluster of two divides a wider
/// one. A score is then the sum of the two blocks' products. Every kernel that may meet those in a
/// forward or backward pass sums in the same way, so that a huge score cancels its LSE exactly.
inline constexpr int kBlockColumns = 256;

/// Describes a tensor whose columns are adjacent. Strides are in bytes.
struct Rows {
  char* data = nullptr;
  i64 batch_stride = 0;
  i64 row_stride = 0;
  i64 head_stride = 0;

  [[nodiscard]] IOATTN_RULE i64 offset(i64 batch, i64 row, i64 head) const {
    return batch * batch_stride + row * row_stride + head * head_stride;
  }

  /// The tensor must have a row for each query.
  [[nodiscard]] IOATTN_RULE char* at(const rules::Sequence& sequence, int query, int head) const {
    return data + offset(sequence.batch, sequence.first_query + query, head);
  }
};

/// Holds a bit for each of a tensor's rows from `first` up to `end`, set if the row is to be read
/// as zeros. Such a row is out of sight and holds an extreme number; see rules::kExtreme.
struct RowMarks {
  const u32* words = nullptr;  ///< It is null if no row is marked.
  int first = 0;
  int end = 0;

  [[nodiscard]] IOATTN_RULE bool any() const { return words != nullptr; }

  [[nodiscard]] IOATTN_RULE RowMarks from_row(int row) const { return {words, first + row, end}; }

  [[nodiscard]] IOATTN_RULE bool has(int row) const {
    const u32 bit = first + row;
    return first + row < end && (words[bit / 32] >> bit % 32 & 1) != 0;
  }

  /// Returns these marks, or none if the words of the first `rows` are zero.
  [[nodiscard]] IOATTN_RULE RowMarks of_tile(int rows) const {
    if (!any()) return {};
    u32 marks = 0;
    const u32 stop = min(first + rows, end);
    IOATTN_NO_UNROLL for (u32 word = static_cast<u32>(first) / 32; 32 * word < stop; ++word)
      marks |= words[word];
    return {marks != 0 ? words : nullptr, first, end};
  }
};

/// Holds the marks of the keys that no query sees. Each KV head of each batch entry has its own
/// words.
struct UnseenKeys {
  u32* words = nullptr;  ///< It is null if no kernel can load such a key.
  int heads = 0;
  int head_words = 0;

  [[nodiscard]] IOATTN_RULE u32* of_head(int batch, int kv_head) const {
    return words + (i64{batch} * heads + kv_head) * head_words;
  }
};

/// A kernel is specialised for these options. Each is 0 if it is off.
struct Features {
  int dropout;
  int block_mask;
  int mask;
  int window;  ///< The window has a left bound.
  int bias;    ///< The value is the size of an element, in bytes.
  int alibi;
  int softcap;
  int sinks;
  int lse_rest;  ///< The call may have an lse_rest tensor.
  /// The kernel can take long sums in runs and, backward, clear blind queries. That code costs a
  /// call up to 3% even where it never runs.
  int guards;
  int score_mod;  ///< The value holds flags of type ScoreModFlags.
  int mask_mod;
  int max_scores;

  enum ScoreModFlags : int {
    kModifies = 1,
    kHasSlope = 2,
    kReadsTables = 4,
    kCostly = 8,
    kUnboundedSlope = 16
  };

  [[nodiscard]] IOATTN_RULE bool skips_cells() const {
    return block_mask != 0 || mask != 0 || mask_mod != 0;
  }
  /// Tells whether a tile that is loaded can hold a key that no query sees.
  [[nodiscard]] IOATTN_RULE bool loads_unseen_keys() const {
    return skips_cells() || window != 0 || bias != 0;
  }
  [[nodiscard]] IOATTN_RULE bool adds_to_scores() const {
    return bias != 0 || alibi != 0 || score_mod == kModifies ||
           (score_mod & (kReadsTables | kCostly)) != 0;
  }
  [[nodiscard]] IOATTN_RULE bool changes_scores() const {
    return bias != 0 || alibi != 0 || softcap != 0 || score_mod != 0;
  }
  /// Tells whether the score hook has a derivative, which needs dP before the exponentials.
  [[nodiscard]] IOATTN_RULE bool nonlinear() const {
    return softcap != 0 || (score_mod & kHasSlope) != 0;
  }
};

/// A function's values that change along just one of these are computed ahead of a pass.
enum Axis : int { kQueryAxis, kKeyAxis, kDistanceAxis, kAxisCount };

/// A table with an entry for each query, each key, or each key less each query. Strides are in
/// entries, and 0 where the entries are shared.
struct Line {
  /// A tile may reach this far past either end of a head's entries.
  static constexpr int kPadding = 256;

  void* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 size = 0;

  /// Packed sequences' entries follow one another, and these are the ones before a sequence's.
  static IOATTN_RULE i64 start(Axis axis, const rules::Sequence& s) {
    return (axis == kKeyAxis ? 0 : s.first_query) + i64{axis == kQueryAxis ? 0 : s.first_key};
  }

  /// Returns the index for the sequence's first query and first key.
  [[nodiscard]] IOATTN_RULE i64 origin(Axis axis, const rules::Sequence& s, int head) const {
    return kPadding + s.batch * batch_stride + head * head_stride + start(axis, s) +
           (axis == kDistanceAxis ? s.visibility.queries : 0);
  }

  /// Returns how far from there a score's entry lies.
  static IOATTN_RULE int step(Axis axis, int query, int key) {
    return (axis == kQueryAxis ? query : key) - (axis == kDistanceAxis ? query : 0);
  }
};

struct ScoreModParams {
  const u64* arguments = nullptr;
  Line lines[kAxisCount];  ///< The decoding kernel has none.
};

/// A kernel's x starts as q.k, which a softcap squashes. If anything is added to it, x becomes
/// `factor` * x plus that. The score is then `scale` * x; that product costs nothing, as the
/// exponential needs one anyway. ALiBi alone divides its slopes by the scale, which saves `factor`.
/// score_mod has that scale among its arguments, and leaves an x whose `scale` is 1.
struct ScoreParams {
  rules::Softcap<float> softcap;
  rules::Broadcast slopes;
  rules::Broadcast bias;
  float factor;
  float scale;
  float inverse_scale;
  float scale_log2;  ///< This is scale * log2(e).
  ScoreModParams function;
};

inline constexpr int kUtilityThreads = 256;
inline constexpr int kPrepareDecodingThreads = 512;
inline constexpr int kCombineThreads = 128;

struct Index {
  int batch, row, head, column;

  [[nodiscard]] IOATTN_RULE i64 count() const { return i64{batch} * row * head * column; }

  /// Takes this as a size, and returns the index of its element number `i`.
  [[nodiscard]] IOATTN_RULE Index at(i64 i) const {
    const i64 token = i / column / head;
    return {.batch = static_cast<int>(token / row),
            .row = static_cast<int>(token % row),
            .head = static_cast<int>(i / column % head),
            .column = static_cast<int>(i % column)};
  }
};

/// Describes a tensor of any strides.
struct Elements {
  Rows rows;
  i64 column_stride;
  Index size;

  [[nodiscard]] IOATTN_RULE i64 count() const { return size.count(); }

  [[nodiscard]] IOATTN_RULE void* at(const Index& i) const {
    return rows.data + rows.offset(i.batch, i.row, i.head) + i.column * column_stride;
  }
};

struct CopyParams {
  Elements from;  ///< Columns that it lacks get the low bytes of `fill`.
  Elements to;
  u64 fill;
  bool in_vecs;  ///< The rows of `to` are whole and aligned Vec16B.
};

/// Each axis of `to` has the extent of that of `from`, which is fp32, or is 1 and gets the sum.
struct ReduceParams {
  Elements from;
  Elements to;
  int threads_per_sum;  ///< This is a power of two, up to a block.
};

/// Carries a table to the GPU in a launch, which unlike a copy a graph captures by value.
struct UploadParams {
  static constexpr int kCapacity = 448;

  u64* to;
  int count;
  u64 words[kCapacity];
};

struct MergePart {
  Elements out, lse, dout, dlse;
};

struct MergeParams {
  const MergePart* parts;
  int count;
  Elements out, lse;  ///< The backward pass has their gradients here.
};

struct DropoutMaskParams {
  rules::Dropout dropout;
  Elements mask;
};

struct OrderParams {
  rules::MaskSide side;
  bool last_first;  ///< Later strips win ties, as suits queries under a causal mask.
};

/// The rows are aligned to 16 bytes, and only the first `bytes` of each are in use.
struct InputRows {
  Rows rows;
  int bytes = 0;
};

struct UnseenKeyParams {
  UnseenKeys marks;
  const int* served;  ///< If given, it holds what PackParams::served was set to.
  rules::Sequences sequences;
  rules::Broadcast mask, bias;
  rules::Layout blocks;
  InputRows k, v;  ///< The forward pass leaves out k, as it replaces hidden scores.
  Element element;
  bool eight_bits;  ///< v holds e4m3.
  int group;
  Index warps;  ///< A warp takes a word, which `row` counts, of each `head`th KV head.
};

struct PackMaskParams {
  rules::MaskBits dense;
  /// If given, it gets the end of each sequence's visible keys. The mask must then have one word
  /// for each sequence.
  int* key_counts;
  int* counter;  ///< The kernel zeroes it, unless it is null.
  UnseenKeyParams unseen;

  [[nodiscard]] IOATTN_RULE int warps_per_word() const {
    return dense.mask.columns <= rules::kCell ? 1 : kUtilityThreads / 32;
  }
};

/// A sequence with no more queries and keys than this is *short*, and fits one small tile.
inline constexpr int kLongestShort = 64;

/// Returns the rows of the square tile that holds a sequence.
IOATTN_RULE int rows_to_hold(const rules::Sequence& sequence) {
  return max(sequence.visibility.queries, sequence.key_rows);
}

/// Bounds the packed sequences that are not short, and end before these rows.
IOATTN_RULE int long_sequences_before(int query, int key) {
  return (query + key) / (kLongestShort + 1);
}

/// Sums up 32 packed sequences, so that the one block that lists tiles need not read them all.
struct alignas(8) Survey {
  int first_bad;  ///< This is the first offset that is out of order, if any is.
  int has_long;
};

struct PackParams {
  rules::Sequences sequences;
  rules::Tiling lists[2];  ///< The first lists tiles of queries, and the second tiles of keys.
  int* counter;
  int* served;      ///< If given, it gets the number of sequences that end before any bad offset.
  Survey* surveys;  ///< If they are given, the lists leave out the short sequences.
  /// The lists take only the sequences whose chunk_position() lies in here. If it does not begin at
  /// zero, an earlier launch has filled in `served` and `surveys`.
  rules::Span chunk = {0, rules::kMaxLength + 2};

  /// No two listed sequences have the same position, but for the tokens outside all.
  [[nodiscard]] IOATTN_RULE int chunk_position(int number, const rules::Sequence& sequence) const {
    if (surveys == nullptr) return number;
    return long_sequences_before(sequence.first_query, sequence.first_key);
  }

  [[nodiscard]] IOATTN_RULE int survey_count() const { return ceil_div(sequences.size(), 32); }
};

}  // namespace ioattn::cuda
