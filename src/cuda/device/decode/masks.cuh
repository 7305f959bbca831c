// The dense mask and the block mask, which threads read where they lie.
#pragma once

#include "cuda/device/decode/place.cuh"

namespace ioattn::cuda::decode {

/// Only a sequence that has not been checked can reach further than a tensor.
IOATTN_DEVICE bool covers(const rules::Broadcast& tensor, int query, int key) {
  return query < tensor.rows_within(rules::kMaxLength) &&
         key < tensor.columns_within(rules::kMaxLength);
}

template <Features kOn>
class JobMasks {
 public:
  IOATTN_DEVICE JobMasks(const AttendParams& p, const Place& place) : p_(p), place_(place) {}

  [[nodiscard]] IOATTN_DEVICE bool show(Row row, int key) const {
    const int sequence = place_.sequence.number;
    bool shown = true;
    if constexpr (kOn.mask != 0) {
      const auto* bytes = static_cast<const unsigned char*>(p_.mask.data);
      shown = covers(p_.mask, row.query, key) &&
              bytes[p_.mask.offset(sequence, row.head, row.query, key)] != 0;
    }
    if constexpr (kOn.block_mask != 0) {
      const rules::Layout& blocks = p_.blocks;
      shown = shown && blocks.has_block(sequence, row.head, row.query / blocks.row_size,
                                        key / blocks.column_size);
    }
    return shown;
  }

  /// Whether any of the job's rows is shown any of `kCount` keys, which lie `step` apart.
  template <int kCount = 1>
  [[nodiscard]] IOATTN_DEVICE bool show_any(int key, int step = 0) const {
    if constexpr (!kOn.skips_cells()) return true;
    const bool by_head = p_.mask.head_stride != 0 || p_.blocks.head_stride != 0;
    const bool by_query = p_.mask.row_stride != 0 || kOn.block_mask != 0;
    const int group = place_.group.value;
    const int rows = by_head || by_query ? place_.rows.size() + (by_head ? 0 : group - 1) : 1;
    bool shown = false;
    IOATTN_NO_UNROLL for (int index = 0; index < rows && !shown; index += by_head ? 1 : group) {
      IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
        shown |= show(place_.row(index), key + i * step);
    }
    return shown;
  }

  /// For the whole block: drops long runs of hidden keys, such as padding, from both ends.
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
  const AttendParams& p_;
  const Place& place_;
};

}  // namespace ioattn::cuda::decode
