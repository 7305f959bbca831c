// What hides keys from a work tile's rows. Threads read the masks and the bias where they lie.
#pragma once

#include "cuda/common/mask.cuh"
#include "cuda/common/shown.cuh"
#include "cuda/decode/shown_tiles.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::decode {

template <Element kElement, Features kOn>
class WorkTileMasks {
 public:
  IOATTN_DEVICE WorkTileMasks(const AttendParams& p, const Place& place) : p_(p), place_(place) {}

  /// Evaluates mask_mod for a thread's scores, whose first column is `key`.
  template <int kKeys>
  [[nodiscard]] IOATTN_DEVICE Visible in_mask_mod(const Row (&rows)[2], int key) const {
    const Point corners[2] = {point_of(rows[0], key), point_of(rows[1], key)};
    const typename Function::Query::Type queries[2] = {Function::Query::at(corners[0]),
                                                       Function::Query::at(corners[1])};
    Visible visible = one_by_one<kKeys, 2>([&](int r, int n) {
      Point at = corners[r];
      at.key = key + n;
      return Function::template value<i64>(at, queries[r], Function::Key::at(at),
                                           Function::Distance::at(at));
    });
    if (p_.full_blocks.row_size > 0) {
      visible |= one_by_one<kKeys>(
          [&](int r, int n) { return blocks_show(p_.full_blocks, index_of(rows[r], key + n)); });
    }
    return visible;
  }

  /// Tests the dense mask and the block mask.
  [[nodiscard]] IOATTN_DEVICE bool show(Row row, int key) const {
    return (kOn.mask == 0 || mask_shows(p_.mask, index_of(row, key))) &&
           (kOn.block_mask == 0 || blocks_show(p_.blocks, index_of(row, key)));
  }

  /// The row must see the key by its position.
  [[nodiscard]] IOATTN_DEVICE bool draft_mask_shows(int query, int key) const {
    return p_.cache.draft_mask_shows(place_.sequence, query, key);
  }

  /// Tells whether the draft mask leaves a key, which is in the work tile's sight, to any row.
  [[nodiscard]] IOATTN_DEVICE bool draft_mask_shows_any(int key) const {
    if (key < place_.first_draft) return true;
    const rules::Span queries = place_.queries();
    const rules::Span seeing = place_.sequence.visibility.queries_of(key);
    IOATTN_NO_UNROLL for (int query = max(queries.begin, seeing.begin);
                          query < min(queries.end, seeing.end); ++query) {
      if (draft_mask_shows(query, key)) return true;
    }
    return false;
  }

  /// Tells whether any of the work tile's rows sees any of `kCount` of its keys, which lie `step`
  /// apart.
  template <int kCount = 1>
  [[nodiscard]] IOATTN_DEVICE bool show_any(int key, int step = 0) const {
    if constexpr (!kOn.skips_cells() && kOn.bias == 0) return true;
    const rules::Broadcast& bias = p_.scores.bias;
    const bool by_head =
        (p_.mask.head_stride | bias.head_stride | p_.blocks.head_stride) != 0 ||
        (kOn.mask_mod != 0 && (Function::kByHead || p_.full_blocks.head_stride != 0));
    const bool varies = by_head || (p_.mask.row_stride | bias.row_stride) != 0 ||
                        kOn.block_mask != 0 || kOn.mask_mod != 0;
    const int group = place_.group.value;
    const int last = place_.rows.size() - 1;
    const int rows_apart = by_head ? 1 : group;
    bool shown = false;
    // The last row is the likeliest to see a key, and after it the first.
    IOATTN_NO_UNROLL for (int index = -rows_apart; index < (varies ? last : 0) && !shown;
                          index += rows_apart) {
      const Row row = place_.row(index < 0 ? last : index);
      const rules::Span seen = place_.sequence.visibility.keys_of(row.query);
      IOATTN_UNROLL_BY(kOn.mask_mod != 0 ? 1 : kCount) for (int i = 0; i < kCount; ++i) {
        const int own = key + i * step;
        const bool masks_show = show(row, own) && mask_mod_shows(row, own) &&
                                (kOn.bias == 0 || bias_shows(bias, kElement, index_of(row, own)));
        shown |= masks_show && (!varies || seen.contains(own));
      }
    }
    return shown;
  }

  /// This is show_any() for a tile of many rows. It asks mask_mod's bounds first, which spare most
  /// hidden keys the loop over the rows. The whole warp calls this.
  [[nodiscard]] IOATTN_DEVICE bool show_any_of_many(int key) const {
    return (kOn.mask_mod == 0 || bound_mask_mod<Function>(p_, place_, {key, key + 1}).high != 0) &&
           show_any(key);
  }

  /// Prefetches the last row's bias, which show_any() reads first.
  IOATTN_DEVICE void prefetch_bias(int key) const {
    if constexpr (kOn.bias != 0) {
      const rules::Broadcast& bias = p_.scores.bias;
      const ScoreIndex at = index_of(place_.row(place_.rows.size() - 1), key);
      const i64 index = bias.offset(at.sequence, at.head, at.query, at.key);
      ptx::prefetch(static_cast<const char*>(bias.data) + index * kOn.bias);
    }
  }

  /// The whole block calls this. It drops long runs of hidden keys, such as padding, from both
  /// ends.
  template <int kThreads>
  [[nodiscard]] IOATTN_DEVICE rules::Span trimmed(rules::Span keys) const {
    constexpr int kEach = 8;
    constexpr int kRun = kEach * kThreads;
    const auto hidden_from = [&](int first) {
      return kOn.skips_cells() && keys.size() >= kRun &&
             !ptx::any_in_block(show_any<kEach>(first + static_cast<int>(threadIdx.x), kThreads));
    };
    while (hidden_from(keys.end - kRun)) keys.end -= kRun;
    while (hidden_from(keys.begin)) keys.begin += kRun;
    return keys;
  }

 private:
  using Function = MaskMod<kOn.mask_mod != 0>;

  [[nodiscard]] IOATTN_DEVICE bool mask_mod_shows(Row row, int key) const {
    if constexpr (kOn.mask_mod == 0) return true;
    return (p_.full_blocks.row_size > 0 && blocks_show(p_.full_blocks, index_of(row, key))) ||
           function_shows<Function>(point_of(row, key));
  }

  [[nodiscard]] IOATTN_DEVICE Point point_of(Row row, int key) const {
    return point_at(p_.mask_arguments, p_.sequences.positions, place_.sequence, row.head, row.query,
                    key);
  }

  [[nodiscard]] IOATTN_DEVICE ScoreIndex index_of(Row row, int key) const {
    return {place_.sequence.number, row.head, row.query, key};
  }

  const AttendParams& p_;
  const Place& place_;
};

}  // namespace ioattn::cuda::decode
