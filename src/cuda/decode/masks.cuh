// What hides keys from a work tile's rows. Threads read the masks and the bias where they lie.
#pragma once

#include "cuda/common/functions/function.cuh"
#include "cuda/common/shown.cuh"
#include "cuda/decode/place.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::decode {

template <Element kElement, Features kOn>
class WorkTileMasks {
 public:
  IOATTN_DEVICE WorkTileMasks(const AttendParams& p, const Place& place) : p_(p), place_(place) {}

  [[nodiscard]] IOATTN_DEVICE bool mask_mod_shows(Row row, int key) const {
    if constexpr (kOn.mask_mod == 0) return true;
    return (p_.full_blocks.row_size > 0 && blocks_show(p_.full_blocks, index_of(row, key))) ||
           function_shows<Function>(point_at(p_.mask_arguments, p_.sequences.positions,
                                             place_.sequence, row.head, row.query, key));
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
    const int rows = varies ? place_.rows.size() + (by_head ? 0 : group - 1) : 1;
    bool shown = false;
    IOATTN_NO_UNROLL for (int index = 0; index < rows && !shown; index += by_head ? 1 : group) {
      const Row row = place_.row(index);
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

  /// Prefetches the first row's bias, which show_any() reads first.
  IOATTN_DEVICE void prefetch_bias(int key) const {
    if constexpr (kOn.bias != 0) {
      const rules::Broadcast& bias = p_.scores.bias;
      const ScoreIndex at = index_of(place_.row(0), key);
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

  [[nodiscard]] IOATTN_DEVICE ScoreIndex index_of(Row row, int key) const {
    return {place_.sequence.number, row.head, row.query, key};
  }

  const AttendParams& p_;
  const Place& place_;
};

}  // namespace ioattn::cuda::decode
