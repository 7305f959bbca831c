// Counts the splits of a tile that have left their partials, so that the block which ends last can
// combine them. That saves the combine kernel's launch.
//
// The counter lies in the padding of the first partial, which nothing has cleared. Its count is
// valid only beneath a random tag, which no memory holds between calls, as the last block removes
// it. Every block makes the counter valid before it adds to it, and no block waits for another.
#pragma once

#include "cuda/decode/partials.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::decode {

class SplitCounter {
 public:
  IOATTN_DEVICE SplitCounter(const Results& p, const Place& place)
      : word_(reinterpret_cast<u64*>(partial_of_split(p, place, 0, 0, 0).totals + 2)),
        tag_(p.counter_tag),
        num_splits_(place.num_splits) {}

  IOATTN_DEVICE void start() const {
    if (threadIdx.x != 0) return;
    // If the swap fails, another block has made it.
    const u64 found = ptx::load_fresh(word_);
    if (found - tag_ > kMaxSplits) ptx::compare_and_swap(word_, found, tag_);
  }

  /// The whole block calls this once it has stored its partials. If the result is true, it sees
  /// those of all splits.
  [[nodiscard]] IOATTN_DEVICE bool arrives_last() const {
    ptx::sync_block();
    const bool last = threadIdx.x == 0 && ptx::count_in_order(word_) + 1 == tag_ + num_splits_;
    if (last) *word_ = 0;
    return ptx::any_in_block(last);
  }

 private:
  u64* word_;
  u64 tag_;
  int num_splits_;
};

}  // namespace ioattn::cuda::decode
