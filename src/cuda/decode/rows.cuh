// The score hook and dropout for a warp whose rows belong to several heads.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/common/scores.cuh"
#include "cuda/decode/masks.cuh"

namespace ioattn::cuda::decode {

/// The score hook's Map for packed GQA, where each of a thread's rows has its own query and head.
class PackedMap {
 public:
  static constexpr bool kOneHead = false;
  static constexpr bool kTransposed = false;

  Row rows[2];
  rules::Span seen[2];  ///< Each row sees these keys, if only positions count.

  /// The warp's rows start at the work tile's row `first`.
  IOATTN_DEVICE PackedMap(const AttendParams& p, const Place& place, int first, int lane)
      : positions_(p.sequences.positions), sequence_(place.sequence), lane_(lane) {
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      rows[r] = place.row(first + thread_row(r, lane));
      seen[r] = sequence_.visibility.keys_of(rows[r].query);
    }
  }

  /// The accumulator's columns stand for the keys from `first_key` on.
  IOATTN_DEVICE void move_to(int first_key) {
    own_key_ = first_key + thread_column(lane_);
    IOATTN_UNROLL for (int r = 0; r < 2; ++r)
      distances_[r] =
          rules::Alibi<float>::at(0, positions_, sequence_, rows[r].query, own_key_).corner;
  }

  [[nodiscard]] IOATTN_DEVICE const rules::Positions& positions() const { return positions_; }
  [[nodiscard]] IOATTN_DEVICE const rules::Sequence& sequence() const { return sequence_; }
  [[nodiscard]] IOATTN_DEVICE int head(int r) const { return rows[r].head; }
  static IOATTN_DEVICE int lane() { return ptx::lane(); }

  /// Returns a bit for each of the thread's columns that is among `keys`, as Visible has them.
  [[nodiscard]] IOATTN_DEVICE u32 columns_of(rules::Span keys) const {
    return columns_within(keys, own_key_ - thread_column(lane_), lane_);
  }

  [[nodiscard]] IOATTN_DEVICE int key(int n) const { return own_key_ + n; }

  [[nodiscard]] IOATTN_DEVICE ScoreIndex at(int r, int n, int /*lane*/) const {
    return {sequence_.number, rows[r].head, rows[r].query, key(n)};
  }

  [[nodiscard]] IOATTN_DEVICE bool has(int r, int n, int /*lane*/) const {
    return seen[r].contains(key(n));
  }

  [[nodiscard]] IOATTN_DEVICE float distance(int r, int n, int /*lane*/) const {
    return distances_[r] - static_cast<float>(n);
  }

 private:
  const rules::Positions& positions_;
  const rules::Sequence& sequence_;
  int lane_;
  int own_key_ = 0;          ///< This is the thread's first key.
  float distances_[2] = {};  ///< Each row has this i - j at that key.
};

/// A kernel that is short of registers makes one for each tile of scores, with a fresh `lane`.
/// With `kScales`, it applies an 8-bit cache's scale.
template <KernelTraits kTraits, bool kScales>
class WarpRows {
 public:
  IOATTN_DEVICE WarpRows(const AttendParams& p, const Place& place, int first, int lane)
      : p_(p),
        place_(place),
        masks_(p, place),
        seed_(kOn.dropout != 0 ? rules::DropoutKey::of(p.dropout.seed) : rules::DropoutKey{}),
        hook_(p.scores, p, place, first, lane) {
    if constexpr (kScales) factors_[0] = factors_[1] = place.k_scale;
  }

  /// Gives each of the thread's rows one more factor beside an 8-bit cache's scale.
  IOATTN_DEVICE void scale_products(const float (&factors)[2]) {
    static_assert(kScales);
    factors_[0] *= factors[0];
    factors_[1] *= factors[1];
  }

  /// Turns the products with the keys from `first_key` on into ScoreParams' x.
  template <int kKeys>
  IOATTN_DEVICE void score(Accumulator<kKeys>& scores, int first_key) {
    hook_.map.move_to(first_key);
    if constexpr (kScales) scores.scale_rows(factors_);
    hook_.apply(scores);
  }

  /// Tests the positions, the draft mask and mask_mod, which need no scores.
  template <int kKeys>
  [[nodiscard]] IOATTN_DEVICE Visible find_visible(int first_key) {
    PackedMap& map = hook_.map;
    map.move_to(first_key);
    Visible visible = {{map.columns_of(map.seen[0]), map.columns_of(map.seen[1])}};
    if (ptx::any_lane(first_key + kKeys > place_.first_draft)) {
      const u32 drafts = map.columns_of({place_.first_draft, first_key + kKeys});
      IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
        IOATTN_NO_UNROLL for (u32 left = visible.rows[r] & drafts; left != 0;) {
          const int c = highest_bit(left);
          left ^= 1U << c;
          if (!masks_.draft_mask_shows(map.rows[r].query, map.key(column_offset(c))))
            visible.rows[r] ^= 1U << c;
        }
      }
      ptx::sync_warp();
    }
    if constexpr (kOn.mask_mod != 0)
      visible &= masks_.template in_mask_mod<kKeys>(map.rows, map.key(0));
    return visible;
  }

  /// Makes the hidden scores -inf. It also applies the prescale, which only masked tiles need.
  template <int kKeys>
  IOATTN_DEVICE void mask(Accumulator<kKeys>& scores, int first_key, Visible visible) {
    if constexpr (kOn.mask != 0 || kOn.block_mask != 0) {
      PackedMap& map = hook_.map;
      map.move_to(first_key);
      Visible shown = {};
      scores.for_each([&](float&, int r, int c) {
        const int n = column_offset(c);
        shown.rows[r] |= map.has(r, n, 0) && masks_.show(map.rows[r], map.key(n)) ? 1U << c : 0;
      });
      visible &= shown;
    }
    if (p_.prescale != 1) scores.scale_rows({p_.prescale, p_.prescale});
    hook_.mask(scores, visible);
  }

  template <int kKeys>
  IOATTN_DEVICE void drop(Accumulator<kKeys>& weights, int first_key) {
    if constexpr (kOn.dropout != 0) {
      hook_.map.move_to(first_key);
      const int sequence = hook_.map.sequence().number;
      u32 patches[2] = {};
      weights.for_each([&](float& x, int r, int c) {
        const auto [query, head] = hook_.map.rows[r];
        const int key = hook_.map.key(column_offset(c));
        // A thread's four keys among 16 lie in one patch.
        if (c % 4 == 0)
          patches[r] = rules::kept_in_patch(p_.dropout, seed_, sequence, head, query, key);
        if ((patches[r] >> rules::patch_bit(query, key) & 1) == 0) x = 0;
      });
    }
  }

 private:
  static constexpr Features kOn = kTraits.features;

  const AttendParams& p_;
  const Place& place_;
  WorkTileMasks<kTraits.element, kOn> masks_;
  float factors_[2] = {1, 1};
  rules::DropoutKey seed_;
  ScoreHook<kTraits, PackedMap> hook_;
};

}  // namespace ioattn::cuda::decode
