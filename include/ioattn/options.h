// The options of both passes. Fields are only ever appended: set them by name.
#pragma once

#include <cstdint>
#include <optional>

#include "ioattn/block_mask.h"
#include "ioattn/function.h"
#include "ioattn/tensor.h"

namespace ioattn {

/// Places the queries among the keys, for `causal`, `window` and `alibi_slopes`.
class Anchor {
 public:
  /// It acts as end(). But kv_lengths could mean either end() or length(), so a call whose queries
  /// and keys differ in number must name its anchor where those two would disagree.
  constexpr Anchor() = default;

  /// The last query meets the last key.
  static constexpr Anchor end() { return {Kind::end, 0}; }
  /// The last query meets each batch entry's last key within kv_lengths.
  static constexpr Anchor length() { return {Kind::length, 0}; }
  /// The first query meets the first key.
  static constexpr Anchor start() { return at(0); }
  /// The first query meets key `position`, which may lie outside the keys.
  static constexpr Anchor at(std::int64_t position) { return {Kind::position, position}; }

  /// The first query's position, or nothing if the anchor places the last query.
  [[nodiscard]] constexpr std::optional<std::int64_t> position() const {
    return kind_ == Kind::position ? std::optional(position_) : std::nullopt;
  }

  constexpr bool operator==(const Anchor&) const = default;

 private:
  enum class Kind : std::uint8_t { unnamed, end, length, position };

  constexpr Anchor(Kind kind, std::int64_t position) : kind_(kind), position_(position) {}

  Kind kind_ = Kind::unnamed;
  std::int64_t position_ = 0;
};

/// A query sees from `left` keys before its position to `right` after it. Neither may be negative;
/// a side that is left empty is unbounded.
struct Window {
  std::optional<std::int64_t> left = std::nullopt;
  std::optional<std::int64_t> right = std::nullopt;
};

/// A score is softcap(scale q.k) - slope |i - j| + bias, for a query at position i and a key at j.
/// A key is visible if every kind of mask allows it. A key that no query sees, and a query that
/// sees no key, have no effect in either pass, whatever they hold.
///
/// Tensors among the options lie on q's device. Lengths and offsets are int32 or int64. On the CPU
/// a bad one throws. A GPU would have to synchronise, so it checks them only if the environment
/// has IOATTN_CHECK=1. Otherwise a sequence whose length is bad, or that a mask or the bias does
/// not cover, gets NaN in both passes. So do all tokens but those of the sequences that end before
/// the first bad offset.
struct Options {
  /// Multiplies q.k. It is finite, and at most half of float32's largest value in magnitude. The
  /// default is dim^-0.5.
  std::optional<double> scale = std::nullopt;
  /// A query sees no key after its own position.
  bool causal = false;
  Anchor anchor = {};
  /// Makes gradients bitwise repeatable. The forward pass always is.
  bool deterministic = false;
  /// The chance that a weight is dropped, from 0 to 1. The others are multiplied by 1 / (1 - p).
  double dropout_p = 0;
  /// Two int64 values, needed if dropout_p is not 0. The kernels read them when they run, so a CUDA
  /// graph or a Plan sees new values.
  ConstTensor dropout_seed = {};
  /// (batch): each entry's later keys are padding.
  ConstTensor kv_lengths = {};
  /// (sequences + 1), both or neither: sequence s holds the packed tokens from offset s up to
  /// offset s + 1. Its own lengths set its anchor. Tokens in no sequence get zeros.
  ConstTensor cu_seqlens_q = {};
  ConstTensor cu_seqlens_k = {};
  /// With packed sequences it is indexed by sequence, and by position within it.
  BlockMask block_mask = {};
  Window window = {};
  /// Boolean, true where a key is visible, with up to four axes that broadcast to (batch, heads,
  /// queries, keys). With packed sequences it is indexed as the block mask is, and its last two
  /// axes are each 1, or cover the longest sequence.
  ConstTensor mask = {};
  /// Shaped like the mask. -inf hides a key. This and the next two are float32, or of q's dtype.
  ConstTensor bias = {};
  /// (heads) or (batch, heads); either axis may be 1.
  ConstTensor alibi_slopes = {};
  /// (heads): logits that join each row's denominator and LSE, and bring no value.
  ConstTensor sinks = {};
  /// Turns a scaled product x into softcap * tanh(x / softcap). From 1e-30 to 1e30.
  std::optional<double> softcap = std::nullopt;
  /// Lets products of float32 inputs round their operands to TF32, on GPUs from sm_80 on. It
  /// changes nothing on other devices, or for other dtypes.
  bool allow_tf32 = false;
  /// For forward_with_cache alone: a sequence's results are bitwise the same whatever else is in
  /// the batch, wherever its keys lie, and whether or not the queries are packed. Dropout's bits
  /// still follow the sequence's number.
  bool batch_invariant = false;
  /// From score_function(). It changes each score, but for one that the bias has made -inf.
  Function score_mod = {};
  /// From mask_function(). Tiles that it hides wholly are skipped.
  Function mask_mod = {};
  /// Blocks in which mask_mod counts as true and is not evaluated. Their sizes are multiples of 64.
  /// With it, a call leaves the search for hidden tiles to `block_mask`. See classify_blocks().
  BlockMask full_blocks = {};
  /// Lets a Hopper GPU quantise 16-bit inputs to 8 bits in a forward pass that gains by it. The
  /// result is then no longer exact, and has no derivative.
  bool allow_fp8 = false;
};

}  // namespace ioattn
