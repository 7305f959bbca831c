// A hidden key's weight is zero, but the tensor cores make NaN of zero times NaN or infinity. So
// before a pass, each key that no query sees and that holds an extreme number is marked, and the
// pass loads zeros in its place.
//
// A lane takes a key, and its tests go from the cheapest to the dearest. Most keys stop at the
// first, and ordinary inputs never reach the last, which alone looks at all queries.
#pragma once

#include "cuda/common/extremes.cuh"
#include "cuda/common/shown.cuh"

namespace ioattn::cuda {

/// This stands for mask_mod in a call that has none.
struct NoMaskMod {
  static constexpr bool kByQuery = false;

  static IOATTN_DEVICE bool differs_by_head() { return false; }
  static IOATTN_DEVICE bool shows(const ScoreIndex& /*at*/, i64 /*first_position*/) { return true; }
};

/// A warp tests the 32 keys of one word of marks.
template <class Function>
class WarpKeys {
 public:
  /// With `trims`, the pass loads no key after the last that the mask shows.
  IOATTN_DEVICE WarpKeys(const UnseenKeyParams& p, const Function& function, int batch, int word,
                         bool trims)
      : p_(p), function_(function), batch_(batch), first_row_(32 * word), trims_(trims) {
    const rules::Sequences all = p.sequences.first(p.served);
    const int row = first_row_ + ptx::lane();
    const rules::Sequence sequence =
        all[all.packed() ? all.holder_of(row, all.key_offsets) : batch];
    const rules::Visibility& visibility = sequence.visibility;
    number_ = sequence.number;
    first_position_ = first_position(all.positions, sequence);
    key_ = row - sequence.first_key;
    seeing_ = visibility.queries_of(key_);
    diagonal_ = clamp(key_ + visibility.queries - visibility.keys, seeing_.begin, seeing_.end - 1);
    // No tile of keys is longer than a strip.
    loaded_ = visibility.keys_of(0).begin - rules::kStrip <= key_ && key_ < visibility.keys;
  }

  [[nodiscard]] IOATTN_DEVICE bool differs_by_head() const {
    return (p_.mask.head_stride | p_.bias.head_stride | p_.blocks.head_stride) != 0 ||
           function_.differs_by_head();
  }

  /// Returns a bit for each key that may be loaded, and that neither the last query sees nor the
  /// one on the diagonal.
  [[nodiscard]] IOATTN_DEVICE u32 suspects(int kv_head) const {
    const int head = kv_head * p_.group;
    const u32 found = ptx::ballot(
        loaded_ && (seeing_.empty() || !(shown(head, diagonal_) || shown(head, seeing_.end - 1))));
    return found != 0 ? found & unskipped() : 0;
  }

  [[nodiscard]] IOATTN_DEVICE u32 marks(int kv_head, u32 suspects) const {
    if (suspects == 0) return 0;
    const u32 extreme = extremes(p_.k, kv_head, suspects) | extremes(p_.v, kv_head, suspects);
    return ptx::ballot((extreme >> ptx::lane() & 1) != 0 && !is_seen(kv_head));
  }

 private:
  [[nodiscard]] IOATTN_DEVICE bool shown(int head, int query) const {
    const ScoreIndex at = {number_, head, query, key_};
    return (!p_.mask.on() || mask_shows(p_.mask, at)) &&
           (!p_.bias.on() || bias_shows(p_.bias, p_.element, at)) &&
           (p_.blocks.row_size == 0 || blocks_show(p_.blocks, at)) &&
           function_.shows(at, first_position_);
  }

  /// The passes skip the tiles that a mask of key padding hides wholly, and reading those here
  /// would undo that gain.
  [[nodiscard]] IOATTN_DEVICE u32 unskipped() const {
    const rules::Broadcast& mask = p_.mask;
    const rules::Sequences& all = p_.sequences;
    if (!mask.on() || mask.row_stride != 0 || mask.head_stride != 0 || all.packed()) return ~0U;
    const int strip = first_row_ / rules::kStrip * rules::kStrip;
    const int end = min(strip + rules::kStrip, all.keys);
    const int last = last_shown({strip, end});
    if (last < 0) return 0;
    if (!trims_ || last > first_row_ + 31 || last_shown({end, all.keys}) >= 0) return ~0U;
    return low_bits(max(last + 1 - first_row_, 0));
  }

  /// Returns the last of `keys` that a mask of key padding shows, or -1.
  [[nodiscard]] IOATTN_DEVICE int last_shown(rules::Span keys) const {
    int last = -1;
    _Pragma("unroll 4") for (int key = keys.begin + ptx::lane(); key < keys.end; key += 32) {
      if (mask_shows(p_.mask, {batch_, 0, 0, key})) last = key;
    }
    IOATTN_UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
      last = max(last, static_cast<int>(ptx::shuffle_xor(static_cast<u32>(last), lanes)));
    return last;
  }

  [[nodiscard]] IOATTN_DEVICE u32 extremes(const InputRows& tensor, int kv_head, u32 wanted) const {
    const Rows& rows = tensor.rows;
    if (tensor.bytes == 0) return 0;
    constexpr int kLoads = ptx::kCodePath >= 80 ? 4 : 2;  // On Turing, four would spill.
    return (p_.eight_bits ? MagnitudeTest::float8_nan() : MagnitudeTest::extreme(p_.element))
        .finds<kLoads>(rows.data + rows.offset(batch_, first_row_, kv_head), rows.row_stride,
                       tensor.bytes, wanted);
  }

  [[nodiscard]] IOATTN_DEVICE bool is_seen(int kv_head) const {
    const bool by_query = (p_.mask.row_stride | p_.bias.row_stride) != 0 ||
                          p_.blocks.row_size > 0 || Function::kByQuery;
    const int end = by_query ? seeing_.end : min(seeing_.begin + 1, seeing_.end);
    IOATTN_NO_UNROLL for (int head = 0; head < (differs_by_head() ? p_.group : 1); ++head) {
      IOATTN_NO_UNROLL for (int query = seeing_.begin; query < end; ++query) {
        if (shown(kv_head * p_.group + head, query)) return true;
      }
    }
    return false;
  }

  const UnseenKeyParams& p_;
  const Function& function_;
  int batch_;
  int first_row_;  ///< It counts from the start of the tensors.
  bool trims_;
  int number_;  ///< This is the number of the lane's sequence.
  i64 first_position_;
  int key_;
  rules::Span seeing_;  ///< These queries see the key, if only positions count.
  int diagonal_;
  bool loaded_;
};

/// It starts from the grid's last block, as the first ones pack the mask.
template <class Function = NoMaskMod>
IOATTN_DEVICE void mark_unseen_keys(const UnseenKeyParams& p, bool trims, Function function = {}) {
  constexpr int kWarps = kUtilityThreads / 32;
  const i64 first = i64{gridDim.x - 1 - blockIdx.x} * kWarps + ptx::warp();
  for (i64 number = first; number < p.warps.count(); number += i64{gridDim.x} * kWarps) {
    const Index word = p.warps.at(number);
    const WarpKeys keys(p, function, word.batch, word.row, trims);
    u32 suspects = 0;
    IOATTN_NO_UNROLL for (int head = word.head; head < p.marks.heads; head += p.warps.head) {
      if (head == word.head || keys.differs_by_head()) suspects = keys.suspects(head);
      const u32 marks = keys.marks(head, suspects);
      if (ptx::lane() == 0) p.marks.of_head(word.batch, head)[word.row] = marks;
    }
  }
}

}  // namespace ioattn::cuda
