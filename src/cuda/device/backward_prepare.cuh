// Before the backward pass, a block for each tile of queries: the row statistics, and zeros in
// whatever the main kernel adds to without storing first.
#pragma once

#include "cuda/device/numbers.cuh"
#include "cuda/device/piece.cuh"
#include "cuda/device/ptx/sync.cuh"
#include "cuda/device/softmax.cuh"

namespace ioattn::cuda {

/// dO . O of one of the tile's rows, if the thread has one.
struct RowDot {
  bool given;
  int row;
  float dot;
};

/// Last to first, so that the main kernel finds its first tiles of dO still in the L2 cache.
IOATTN_DEVICE int prepared_tile() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

/// For the whole block.
template <Element kElement, int kQueries>
IOATTN_DEVICE void store_statistics(const PrepareParams& p, const rules::Tiling::Place& place,
                                    const RowDot& own) {
  const int query = place.rank * kQueries + own.row;
  const bool real = own.given && query < place.sequence.visibility.queries;
  const auto at = [&](const Rows& rows) -> float& {
    return statistic(rows, place.sequence, query, place.head);
  };
  const auto optional = [&](const Rows& rows) { return rows.data != nullptr ? at(rows) : 0; };
  const float lse = real ? at(p.lse) : -ptx::infinity();
  const bool empty = lse == -ptx::infinity();
  const float offset = lse * static_cast<float>(kLog2E);
  const bool huge =
      kAlwaysHuge<kElement> || ptx::any_in_block(!empty && ptx::abs(offset) > kLargestOffset);
  if (!own.given) return;

  const float dot = empty ? 0 : own.dot;
  const float dlse = empty ? 0 : optional(p.dlse);
  const float rest = empty ? 0 : optional(p.lse_rest);
  auto& statistics = p.query_tiles.statistics_of<kElement, kQueries>(prepared_tile());
  ptx::Float2 delta = {(dot - dlse) * p.delta_scale, 0};
  if constexpr (kElement == Element::fp32) {
    delta = {dot * p.delta_scale, -dlse * p.delta_scale};
    statistics.delta_rest[own.row] = delta.values[1];
    statistics.lse_rest[own.row] = rest;
  } else if (huge) {
    p.query_tiles.lse_rests[i64{prepared_tile()} * kQueries + own.row] = rest;
  }
  statistics.lse[own.row] = empty ? ptx::infinity() : huge ? lse : offset;
  statistics.delta[own.row] = delta.values[0];
  if (threadIdx.x == 0) statistics.huge = huge;
  if (real && p.deltas.data != nullptr) *reinterpret_cast<ptx::Float2*>(&at(p.deltas)) = delta;
  if (real && p.sink_terms.data != nullptr) {
    const float sink = number_of_head<kElement>(p.sinks, 0, place.head);
    at(p.sink_terms) = rules::sink_gradient(sink, lse, rest, dot - dlse);
  }
}

/// find_dot(place) gives the thread's RowDot.
template <Element kElement, int kQueries, int kWidth, class FindDot>
IOATTN_DEVICE void prepare_with(const PrepareParams& p, FindDot find_dot) {
  const QueryTiles& tiles = p.query_tiles;
  const int thread = static_cast<int>(threadIdx.x);
  const i64 index = prepared_tile();
  ptx::admit_next_kernel();
  if (index == 0 && thread == 0) *p.counter = 0;
  const rules::Tiling::Place place = tiles.tiling.at(p.sequences, static_cast<int>(index));
  if (place.rank < 0) return;

  constexpr int kSums = kQueries * kWidth / 4;
  IOATTN_UNROLL for (int i = 0; i < kSums; i += kSideThreads) {
    if (!tiles.relayed) reinterpret_cast<ptx::Float4*>(tiles.dq)[index * kSums + i + thread] = {};
  }
  if (tiles.turns != nullptr && thread < tiles.turns_each) *tiles.turn_of(index, thread) = 0;
  store_statistics<kElement, kQueries>(p, place, find_dot(place));
}

/// For 16-bit values, in each of the eight adjacent threads that share the row.
template <Element kElement, int kWidth>
IOATTN_DEVICE float row_dot(const char* dout, const char* out, int columns) {
  float dot = 0;
  IOATTN_UNROLL for (int first = 0; first < 2 * kWidth; first += 8 * Piece::kBytes) {
    const int byte = first + ptx::lane() % 8 * Piece::kBytes;
    const Piece a = Piece::load(dout + byte, 2 * columns - byte);
    const Piece b = Piece::load(out + byte, 2 * columns - byte);
    IOATTN_UNROLL for (int i = 0; i < Piece::kBytes / 2; ++i)
      dot += a.at<kElement>(i) * b.at<kElement>(i);
  }
  IOATTN_UNROLL for (int lanes = 1; lanes < 8; lanes *= 2)
    dot += ptx::shuffle_xor(dot, lanes);
  return dot;
}

template <Element kElement, int kQueries, int kWidth>
IOATTN_DEVICE void prepare(const PrepareParams& p) {
  prepare_with<kElement, kQueries, kWidth>(p, [&](const rules::Tiling::Place& place) {
    // All loads go before any store, so that they are in flight together.
    constexpr int kRowsAtOnce = kSideThreads / 8;
    constexpr int kRounds = kQueries / kRowsAtOnce;
    const int team = static_cast<int>(threadIdx.x / 8);
    const int member = static_cast<int>(threadIdx.x % 8);
    RowDot own = {.given = member < kRounds, .row = member * kRowsAtOnce + team, .dot = 0};
    IOATTN_UNROLL for (int round = 0; round < kRounds; ++round) {
      const int query = lesser(place.rank * kQueries + round * kRowsAtOnce + team,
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
