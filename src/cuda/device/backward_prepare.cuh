// Before the backward pass, a block for each tile of queries: the row statistics, and zeros in
// whatever the main kernel adds to.
#pragma once

#include "cuda/device/numbers.cuh"
#include "cuda/device/piece.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/softmax.cuh"

namespace ioattn::cuda {

/// dO . O of one row, in each of the eight adjacent threads that share the row.
template <Element kElement, int kWidth>
IOATTN_DEVICE float row_dot(const char* dout, const char* out, int columns) {
  constexpr int kBytes = bytes_of(kElement);
  float dot = 0;
  IOATTN_UNROLL for (int first = 0; first < kWidth * kBytes; first += 8 * Piece::kBytes) {
    const int byte = first + ptx::lane() % 8 * Piece::kBytes;
    const Piece a = Piece::load(dout + byte, columns * kBytes - byte);
    const Piece b = Piece::load(out + byte, columns * kBytes - byte);
    IOATTN_UNROLL for (int i = 0; i < Piece::kBytes / kBytes; ++i)
      dot = ptx::fma(a.at<kElement>(i), b.at<kElement>(i), dot);
  }
  IOATTN_UNROLL for (int lanes = 1; lanes < 8; lanes *= 2)
    dot += ptx::shuffle_xor(dot, lanes);
  return dot;
}

/// For the whole block. A thread that `writes` has the `dot` of one row.
template <Element kElement, int kQueries>
IOATTN_DEVICE void store_statistics(const PrepareParams& p, const rules::Tiling::Place& place,
                                    int row, bool writes, float dot) {
  const bool real = writes && row < place.sequence.visibility.queries;
  const auto at = [&](const Rows& rows) -> float& {
    return statistic(rows, place.sequence, row, place.head);
  };
  const auto optional = [&](const Rows& rows) { return rows.data != nullptr ? at(rows) : 0; };
  const float lse = real ? at(p.lse) : -ptx::infinity();
  const bool empty = lse == -ptx::infinity();
  const float offset = lse * static_cast<float>(kLog2E);
  const bool huge =
      kAlwaysHuge<kElement> || ptx::any_in_block(!empty && ptx::abs(offset) > kLargestOffset);
  if (!writes) return;

  const float delta = empty ? 0 : dot - optional(p.dlse);
  const float rest = empty ? 0 : optional(p.lse_rest);
  auto& statistics = p.query_tiles.statistics_of<kQueries>(static_cast<int>(blockIdx.x));
  statistics.lse[row % kQueries] = empty ? ptx::infinity() : huge ? lse : offset;
  statistics.delta[row % kQueries] = delta * p.delta_scale;
  if (threadIdx.x == 0) statistics.huge = huge;
  if (huge) p.query_tiles.lse_rests[i64{blockIdx.x} * kQueries + row % kQueries] = rest;
  if (real && p.deltas.data != nullptr) at(p.deltas) = delta * p.delta_scale;
  if (real && p.sink_terms.data != nullptr) {
    const float sink = number_of_head<kElement>(p.sinks, 0, place.head);
    at(p.sink_terms) = rules::sink_gradient(sink, lse, rest, delta);
  }
}

template <Element kElement, int kQueries, int kWidth>
IOATTN_DEVICE void prepare(const PrepareParams& p) {
  constexpr int kThreads = side_threads(kQueries);
  const QueryTiles& tiles = p.query_tiles;
  const int thread = static_cast<int>(threadIdx.x);
  const i64 index = blockIdx.x;
  if (index == 0 && thread == 0) *p.counter = 0;
  const rules::Tiling::Place place = tiles.tiling.at(p.sequences, static_cast<int>(index));
  if (place.rank < 0) return;
  const int queries = place.sequence.visibility.queries;
  const auto address = [&](const Rows& rows, int row) {
    return rows.at(place.sequence, row, place.head);
  };

  constexpr int kSums = kQueries * kWidth / 4;
  IOATTN_UNROLL for (int i = 0; i < kSums; i += kThreads) {
    reinterpret_cast<ptx::Float4*>(tiles.dq)[index * kSums + i + thread] = {};
  }
  if (tiles.turns != nullptr && thread < tiles.turns_each)
    tiles.turns[index * tiles.turns_each + thread] = 0;

  // All loads go before any store, so that they are in flight together.
  constexpr int kRowsAtOnce = kThreads / 8;
  constexpr int kRounds = kQueries / kRowsAtOnce;
  const auto row_of = [&](int round) {
    return place.rank * kQueries + round * kRowsAtOnce + thread / 8;
  };
  float dot = 0;
  IOATTN_UNROLL for (int round = 0; round < kRounds; ++round) {
    const int row = lesser(row_of(round), queries - 1);
    const float x = row_dot<kElement, kWidth>(address(p.dout, row), address(p.out, row), p.v_dim);
    if (round == thread % 8) dot = x;
  }

  store_statistics<kElement, kQueries>(p, place, row_of(thread % 8), thread % 8 < kRounds, dot);
}

}  // namespace ioattn::cuda
