// Cache::slot() in two halves. A load from the page table queues behind the copies that were
// started before it, so a kernel starts it well before it needs the slot.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/ptx/memory.cuh"

namespace ioattn::cuda::decode {

class PageTable {
 public:
  /// The entry stays in halves, since to widen a 32-bit one would wait for it.
  struct Lookup {
    u32 low;
    u32 high;
    int index;
  };

  IOATTN_DEVICE PageTable(const AttendParams& p, const rules::CachedSequence& sequence)
      : p_(p), sequence_(sequence), entries_(p.cache.table_row(sequence.row)) {}

  /// The sequence must have the key.
  [[nodiscard]] IOATTN_DEVICE Lookup look_up(int key) const {
    const int position = sequence_.first_key + key;
    if (!p_.cache.paged()) return {static_cast<u32>(sequence_.row), 0, position};
    const auto* words = static_cast<const u32*>(entries_.address(position / p_.page_size));
    return {words[0], entries_.wide ? words[1] : 0, position % p_.page_size};
  }

  [[nodiscard]] IOATTN_DEVICE rules::Slot slot_of(const Lookup& found) const {
    const auto entry = static_cast<i64>(u64{found.high} << 32 | found.low);
    return {p_.cache.paged() ? p_.cache.page_named(entry) : static_cast<int>(found.low),
            found.index};
  }

  /// The whole block brings the entries of these keys into the L1 cache.
  IOATTN_DEVICE void prefetch(rules::Span keys) const {
    constexpr int kEntriesAtOnce = 4;
    if (keys.empty()) return;
    const int last = (sequence_.first_key + keys.end - 1) / p_.page_size;
    const int first = (sequence_.first_key + keys.begin) / p_.page_size;
    for (u32 i = first + threadIdx.x * kEntriesAtOnce; i <= last; i += blockDim.x * kEntriesAtOnce)
      ptx::prefetch(entries_.address(i));
  }

 private:
  const AttendParams& p_;
  const rules::CachedSequence& sequence_;
  rules::Integers entries_;
};

}  // namespace ioattn::cuda::decode
