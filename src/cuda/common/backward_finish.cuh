// The backward pass's postprocess kernel. A block scales one tile of the dQ accumulator and rounds
// it into dQ, unless the in-kernel reduction has done that.
#pragma once

#include "cuda/common/dq_accum.cuh"
#include "cuda/common/vec16b.cuh"

namespace ioattn::cuda {

template <Element kElement, int kQueries, int kWidth>
IOATTN_DEVICE void finish_tile(const FinishParams& p, const rules::Tiling::Place& place,
                               int index) {
  // The in-kernel reduction has written every tile but those that see no key, whose accumulator
  // nothing has zeroed.
  const bool reduces_in_kernel = p.query_tiles.reduces_in_kernel;
  if (reduces_in_kernel && *p.query_tiles.semaphore_of(index, 0) != 0) return;
  const float scale = place.sequence.faulty() ? ptx::nan() : p.scale;

  // The sums of four adjacent lanes are 8 columns of two rows. A thread takes them all, and eight
  // threads take adjacent units, so that they write adjacent bytes.
  constexpr int kBandUnits = kWidth / DqUnit::kColumns;
  constexpr int kQuads = 8 * kBandUnits * kQueries / kWarpRows;
  constexpr int kBytes = bytes_of(kElement);
  IOATTN_UNROLL for (int first = 0; first < kQuads; first += kSideThreads) {
    const u32 i = first + threadIdx.x;
    if (kQuads % kSideThreads != 0 && i >= kQuads) break;
    const u32 unit = i / 64 * 8 + i % 8;
    const int quad = static_cast<int>(i / 8 % 8);
    const int column = static_cast<int>(unit % kBandUnits) * DqUnit::kColumns;
    if (column >= p.dim) continue;
    const int top = static_cast<int>(unit / kBandUnits) * kWarpRows;
    const DqUnit& own = *dq_accum<kQueries>(p.query_tiles, index, top, column);
    float rows[2][DqUnit::kColumns];
    IOATTN_UNROLL for (int four = 0; four < 4; ++four) {
      constexpr bool kByLane = DqUnit::kAddsVectors;
      const float* from =
          &own.values[kByLane ? DqUnit::place(4 * quad + four, 0) : DqUnit::place(4 * quad, four)];
      const ptx::Float4 sums =
          reduces_in_kernel ? ptx::Float4{} : *reinterpret_cast<const ptx::Float4*>(from);
      IOATTN_UNROLL for (int j = 0; j < 4; ++j) {
        const int lane = kByLane ? four : j;
        const int value = kByLane ? j : four;
        rows[value / 2][2 * lane + value % 2] = sums.values[j] * scale;
      }
    }
    const int row = place.rank * kQueries + top + quad;
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      if (row + 8 * r >= place.sequence.visibility.queries) break;
      char* to = p.dq.at(place.sequence, row + 8 * r, place.head);
      IOATTN_UNROLL for (int c = 0; c < DqUnit::kColumns; c += Vec16B::kBytes / kBytes) {
        if (column + c < p.dim) Vec16B::of<kElement>(&rows[r][c]).store(to + (column + c) * kBytes);
      }
    }
  }
}

template <Element kElement, int kQueries, int kWidth>
IOATTN_DEVICE void finish(const FinishParams& p) {
  for_each_query_tile(p.query_tiles, p.sequences, blockIdx.x, [&](const auto& place, int index) {
    finish_tile<kElement, kQueries, kWidth>(p, place, index);
  });
}

}  // namespace ioattn::cuda
