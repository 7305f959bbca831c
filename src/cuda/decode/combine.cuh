// Combines the partials of split-KV. A warp combines one row, and adds the splits in a fixed order,
// so the result is repeatable. The decoding kernel may do that itself; see split_counter.cuh.
//
// In the combine kernel, the blocks of a tile's splits divide its rows. Each unfinished work tile
// has left one unnormalised partial for each row, in a place of its own, before pdl_wait() returns.
// Every row that its work tile has not written is written exactly once.
#pragma once

#include "cuda/decode/epilogue.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::decode {

template <Element kElement, int kAtOnce = kSplitsAtOnce>
IOATTN_DEVICE void combine_row(const Results& p, const Place& place, int row) {
  for_each_four(min(p.width, p.out.size.column - place.first_column), [&](int column) {
    Sums sums;
    sums.add<kAtOnce, partial_floats(kPartialWidth)>(partial_of_split(p, place, row, column, 0),
                                                     place.num_splits, p.scale_log2);
    if (p.cascade.pass == Cascade::Pass::prefix)
      return sums.store(partial_of_prefix(p, place, row, column));
    if (place.prefix_keys > 0)
      sums.add<1, 0>(partial_of_prefix(p, place, row, column), 1, p.scale_log2);
    end_row<kElement>(p, place, row, column, sums);
  });
}

/// A thread loads `kAtOnce` partials at a time.
template <Element kElement, int kAtOnce = kSplitsAtOnce>
IOATTN_DEVICE void combine_splits(const Results& p) {
  constexpr int kWarps = kCombineThreads / 32;
  ptx::pdl_launch_dependents();
  const rules::Divisor& parts = p.combine_parts;
  // A list was complete before the kernel ahead let this one start. One block must outlast that.
  const int first = static_cast<int>(blockIdx.x) / parts / p.blocks_per_work_tile;
  const bool idle = p.work_tiles != nullptr && load(p.unfinished + first).num_splits == 0;
  if (!idle || blockIdx.x == 0) ptx::pdl_wait();
  if (idle) return;
  const int count = p.unfinished_count * p.blocks_per_work_tile.value * parts.value;
  IOATTN_NO_UNROLL for (auto i = static_cast<int>(blockIdx.x); i < count;
                        i += static_cast<int>(gridDim.x)) {
    const int block = i / parts;
    const WorkTile work = load(p.unfinished + block / p.blocks_per_work_tile);
    if (work.num_splits == 0) return;
    if (!work.leaves_partials()) continue;
    const Place place(p, work, block % p.blocks_per_work_tile);
    const int warp = i % parts * kWarps + static_cast<int>(threadIdx.x / 32);
    IOATTN_NO_UNROLL for (int row = warp * work.num_splits + work.split; row < place.rows.size();
                          row += parts.value * kWarps * work.num_splits)
      combine_row<kElement, kAtOnce>(p, place, row);
  }
}

/// This form needs few registers, so that many rows are combined at a time.
template <Element kElement>
IOATTN_DEVICE void combine_rows(const Results& p) {
  combine_splits<kElement, 4>(p);
}

}  // namespace ioattn::cuda::decode
