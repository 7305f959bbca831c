// The backward pass's preprocess kernel. A block computes the row statistics of one tile of
// queries, and zeroes whatever the main kernel adds to without storing first.
#pragma once

#include "cuda/common/row_statistics.cuh"

namespace ioattn::cuda {

/// Holds dO . O for one of the tile's rows, if the thread has one.
struct RowDot {
  bool given;
  int row;
  float dot;
};

/// Blocks take tiles last to first, so that the main kernel finds its first tiles of dO still in
/// the L2 cache.
IOATTN_DEVICE int prepared_tile() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

/// The whole block calls this, and its warps divide the queries. It returns whether `row` is
/// marked.
template <Element kElement, int kQueries>
IOATTN_DEVICE bool mark_blind_queries(const PrepareParams& p, const rules::Tiling::Place& place,
                                      int row) {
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
    p.query_tiles.blind[i64{prepared_tile()} * kWords + threadIdx.x] = word;
  }
  return (of_warps[row % kQueries / kWarpQueries] >> row % 32 & 1) != 0;
}

/// find_dot(place) gives the thread's RowDot. Only with `kMarks` can it mark blind queries, which
/// takes registers that would slow the other calls.
template <Element kElement, int kQueries, int kWidth, bool kMarks, class FindDot>
IOATTN_DEVICE void prepare_with(const PrepareParams& p, FindDot find_dot) {
  const QueryTiles& tiles = p.query_tiles;
  const int thread = static_cast<int>(threadIdx.x);
  const i64 index = prepared_tile();
  ptx::pdl_launch_dependents();
  if (index == 0 && thread == 0) *p.counter = 0;
  const rules::Tiling::Place place = tiles.tiling.at(p.sequences, static_cast<int>(index));
  if (place.rank < 0) return;

  constexpr int kSums = kQueries * kWidth / 4;
  IOATTN_UNROLL for (int i = 0; i < kSums; i += kSideThreads) {
    if (!tiles.reduces_in_kernel)
      reinterpret_cast<ptx::Float4*>(tiles.dq)[index * kSums + i + thread] = {};
  }
  if (tiles.dq_semaphores != nullptr && thread < tiles.semaphores_per_tile)
    *tiles.semaphore_of(index, thread) = 0;
  const RowDot dot = find_dot(place);
  const bool marked =
      kMarks && tiles.blind != nullptr && mark_blind_queries<kElement, kQueries>(p, place, dot.row);
  RowStatistic<kElement>(p, place.sequence, place.head, place.rank * kQueries + dot.row, dot.given)
      .store(dot.dot, marked, tiles.statistics_of<kElement, kQueries>(prepared_tile()),
             tiles.lse_rests + index * kQueries);
}

/// Returns dO . O of a row of 16-bit values to each of the eight adjacent threads that share it.
template <Element kElement, int kWidth>
IOATTN_DEVICE float row_dot(const char* dout, const char* out, int columns) {
  float dot = 0;
  IOATTN_UNROLL for (int first = 0; first < 2 * kWidth; first += 8 * Vec16B::kBytes) {
    const int byte = first + ptx::lane() % 8 * Vec16B::kBytes;
    const Vec16B a = Vec16B::load(dout + byte, 2 * columns - byte);
    const Vec16B b = Vec16B::load(out + byte, 2 * columns - byte);
    IOATTN_UNROLL for (int i = 0; i < Vec16B::kBytes / 2; ++i)
      dot += a.at<kElement>(i) * b.at<kElement>(i);
  }
  IOATTN_UNROLL for (int lanes = 1; lanes < 8; lanes *= 2)
    dot += ptx::shuffle_xor(dot, lanes);
  return dot;
}

template <Element kElement, int kQueries, int kWidth, bool kMarks = false>
IOATTN_DEVICE void prepare(const PrepareParams& p) {
  prepare_with<kElement, kQueries, kWidth, kMarks>(p, [&](const rules::Tiling::Place& place) {
    // All loads go before any store, so that they are in flight together.
    constexpr int kRowsAtOnce = kSideThreads / 8;
    constexpr int kRounds = kQueries / kRowsAtOnce;
    const int row_group = static_cast<int>(threadIdx.x / 8);
    const int member = static_cast<int>(threadIdx.x % 8);
    RowDot own = {.given = member < kRounds, .row = member * kRowsAtOnce + row_group, .dot = 0};
    IOATTN_UNROLL for (int round = 0; round < kRounds; ++round) {
      const int query = min(place.rank * kQueries + round * kRowsAtOnce + row_group,
                            place.sequence.visibility.queries - 1);
      const float dot =
          row_dot<kElement, kWidth>(p.dout.at(place.sequence, query, place.head),
                                    p.out.at(place.sequence, query, place.head), p.v_dim);
      if (round == member) own.dot = dot;
    }
    return own;
  });
}

}  // namespace ioattn::cuda
