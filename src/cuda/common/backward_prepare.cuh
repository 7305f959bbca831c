// The backward pass's preprocess kernel. A block computes the row statistics of one tile of
// queries, and zeroes whatever the main kernel adds to without storing first.
#pragma once

#include "cuda/common/dq_accum.cuh"
#include "cuda/common/row_statistics.cuh"

namespace ioattn::cuda {

/// The whole block calls this, and its warps divide the queries. It returns whether `row` is
/// marked.
template <Element kElement, int kQueries>
IOATTN_DEVICE bool mark_blind_queries(const PrepareParams& p, const rules::Tiling::Place& place,
                                      int index, int row) {
  constexpr int kWarps = kSideThreads / 32;
  constexpr int kWarpQueries = kQueries / kWarps;
  constexpr int kWords = kQueries / 32;
  __shared__ u32 of_warps[kWarps];
  const int own = ptx::warp() * kWarpQueries;
  const u32 found = find_blind_queries<kElement>(p, place.sequence, place.head,
                                                 place.rank * kQueries + own / 32 * 32,
                                                 low_bits(kWarpQueries) << own % 32);
  if (ptx::lane() == 0) of_warps[own / kWarpQueries] = found;
  ptx::sync_block();
  if (threadIdx.x < kWords) {
    u32 word = 0;
    for (int i = 0; i < kWarps / kWords; ++i) word |= of_warps[threadIdx.x * kWarps / kWords + i];
    p.query_tiles.blind[i64{index} * kWords + threadIdx.x] = word;
  }
  return (of_warps[row % kQueries / kWarpQueries] >> row % 32 & 1) != 0;
}

/// find_dots(place, dots) leaves each row's dO . O in shared memory. Only with `kMarks` can it mark
/// blind queries, which takes registers that would slow the other calls.
template <Element kElement, int kQueries, bool kMarks, class FindDots>
IOATTN_DEVICE void prepare_with(const PrepareParams& p, FindDots find_dots) {
  __shared__ float dots[kQueries];
  const QueryTiles& tiles = p.query_tiles;
  const int thread = static_cast<int>(threadIdx.x);
  ptx::pdl_launch_dependents();
  if (blockIdx.x == 0 && thread == 0) *p.counter = 0;
  // Blocks take tiles last to first, so that the main kernel finds its first tiles of dO still in
  // the L2 cache.
  const u32 first = gridDim.x - 1 - blockIdx.x;
  for_each_query_tile(tiles, p.sequences, first, [&](const auto& place, int index) {
    auto* sums = reinterpret_cast<ptx::Float4*>(dq_accum<kQueries>(tiles, index));
    const int fours = tiles.reduces_in_kernel ? 0 : kQueries * tiles.dq_columns / 4;
    IOATTN_NO_UNROLL for (int i = thread; i < fours; i += kSideThreads)
      sums[i] = {};
    if (tiles.dq_semaphores != nullptr && thread < tiles.semaphores_per_tile)
      *tiles.semaphore_of(index, thread) = 0;
    const int row = thread % kQueries;
    const StatisticsWriter<kElement> writer(p, place.sequence, place.head,
                                            place.rank * kQueries + row, thread < kQueries);
    find_dots(place, dots);
    const bool marked = kMarks && tiles.blind != nullptr &&
                        mark_blind_queries<kElement, kQueries>(p, place, index, row);
    ptx::sync_block();
    writer.store(dots[row], marked, tiles.statistics_of<kElement, kQueries>(index),
                 tiles.lse_rests + i64{index} * kQueries);
  });
}

template <Element kElement>
IOATTN_DEVICE float dot_of(const Vec16B& a, const Vec16B& b) {
  float dot = 0;
  IOATTN_UNROLL for (int i = 0; i < Vec16B::kBytes / 2; ++i)
    dot += a.at<kElement>(i) * b.at<kElement>(i);
  return dot;
}

/// Eight adjacent threads share a row of 16-bit values, and the block takes a round of such rows at
/// a time.
template <Element kElement, int kQueries, int kWidth>
IOATTN_DEVICE void find_dots(const PrepareParams& p, const rules::Tiling::Place& place,
                             float* dots) {
  constexpr int kRowsAtOnce = kSideThreads / 8;
  constexpr int kStep = 8 * Vec16B::kBytes;
  const u32 thread = ptx::fresh_thread();
  const auto row = static_cast<int>(thread / 8);
  const auto first = static_cast<int>(thread % 8 * Vec16B::kBytes);
  const int whole = p.v_dim / 8 * Vec16B::kBytes;
  const int query = place.rank * kQueries + row;
  const int rows = place.sequence.visibility.queries - query;
  const char* const douts = p.dout.at(place.sequence, query, place.head) + first;
  const char* const outs = p.out.at(place.sequence, query, place.head) + first;
  const auto dout = [&](int down) { return douts + down * p.dout.row_stride; };
  const auto out = [&](int down) { return outs + down * p.out.row_stride; };

  // All loads come before any use, so that they are in flight together.
  Vec16B vecs[kQueries / kRowsAtOnce][2 * kWidth / kStep][2] = {};
  IOATTN_UNROLL for (int down = 0; down < kQueries; down += kRowsAtOnce) {
    IOATTN_UNROLL for (int byte = 0; byte < 2 * kWidth; byte += kStep) {
      Vec16B(&pair)[2] = vecs[down / kRowsAtOnce][byte / kStep];
      if (down >= rows || first + byte >= whole) continue;
      ptx::load_read_only(dout(down) + byte, pair[0].words);
      ptx::load_read_only(out(down) + byte, pair[1].words);
    }
  }
  IOATTN_UNROLL for (int down = 0; down < kQueries; down += kRowsAtOnce) {
    float sum = 0;
    IOATTN_UNROLL for (const auto& pair : vecs[down / kRowsAtOnce])
      sum += dot_of<kElement>(pair[0], pair[1]);
    sum = among_lanes<8>(sum, [](float a, float b) { return a + b; });
    if (first > 0) continue;
    IOATTN_NO_UNROLL for (int column = whole / 2; column < p.v_dim && down < rows; ++column)
      sum += load_number<kElement>(dout(down), column) * load_number<kElement>(out(down), column);
    dots[row + down] = sum;
  }
}

template <Element kElement, int kQueries, int kWidth, bool kMarks = false>
IOATTN_DEVICE void prepare(const PrepareParams& p) {
  prepare_with<kElement, kQueries, kMarks>(p, [&](const auto& place, float* dots) {
    find_dots<kElement, kQueries, kWidth>(p, place, dots);
  });
}

}  // namespace ioattn::cuda
