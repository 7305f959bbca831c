// The dQ accumulator. Every tile of keys adds its contribution to fp32 sums in global memory. A
// tile's sums lie as registers hold them, in units of 16 rows and 8 columns, one band of 16 rows
// after another.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda {

struct alignas(16) DqUnit {
  static constexpr int kColumns = 8;
  static constexpr bool kAddsVectors = ptx::kCodePath >= 90;

  float values[4 * 32];

  /// Returns the index of a lane's value `i`. In both layouts, one instruction adds to adjacent
  /// addresses.
  static IOATTN_RULE int place(int lane, int i) {
    return kAddsVectors ? 4 * lane + i : 32 * i + lane;
  }
};

/// Counts the units of a band from `column` on.
IOATTN_DEVICE int dq_units(const QueryTiles& tiles, int column = 0) {
  return (tiles.dq_columns - column) / DqUnit::kColumns;
}

/// Returns the units from `row` and `column` on, in query tile `index`.
template <int kQueries>
IOATTN_DEVICE DqUnit* dq_accum(const QueryTiles& tiles, int index, u32 row = 0, u32 column = 0) {
  const i64 band = i64{index} * (kQueries / kWarpRows) + row / kWarpRows;
  return reinterpret_cast<DqUnit*>(tiles.dq) + (band * dq_units(tiles) + column / DqUnit::kColumns);
}

/// The band has only so many more `units`.
template <int kColumns>
IOATTN_DEVICE void add_atomically(const Accumulator<kColumns>& dq, DqUnit* sums, int units) {
  IOATTN_UNROLL for (int unit = 0; unit < kColumns / DqUnit::kColumns; ++unit) {
    if (unit >= units) break;
    const ptx::Float4 x = dq.four(unit);
    float* own = &sums[unit].values[DqUnit::place(ptx::lane(), 0)];
    if constexpr (DqUnit::kAddsVectors) {
      ptx::atomic_add(reinterpret_cast<ptx::Float4*>(own), x);
    } else {
      IOATTN_UNROLL for (int i = 0; i < 4; ++i)
        ptx::atomic_add(own + DqUnit::place(0, i), x.values[i]);
    }
  }
}

/// A block of the preprocess or postprocess kernel calls visit(place, index) for each of its tiles.
/// It has several only if they are packed, when few of the numbers may be in use.
template <class Visit>
IOATTN_DEVICE void for_each_query_tile(const QueryTiles& tiles, const rules::Sequences& sequences,
                                       u32 first, Visit visit) {
  // To find a place takes as many instructions as all the rest, so only one thread does it.
  using Place = rules::Tiling::Place;
  __shared__ alignas(Place) char bytes[sizeof(Place)];
  auto& shared = reinterpret_cast<Place&>(bytes);
  IOATTN_NO_UNROLL for (u32 index = first; index < tiles.tiling.order.size(); index += gridDim.x) {
    if (index != first) ptx::sync_block();
    if (threadIdx.x == 0) shared = tiles.tiling.at(sequences, static_cast<int>(index));
    ptx::sync_block();
    const Place place = shared;
    if (place.rank < 0) return;
    visit(place, static_cast<int>(index));
  }
}

/// The sm80 kernels' dQ semaphore orders the additions to one warp's part of a tile, under
/// `deterministic`. It holds 1 plus the number of the last key tile that has added, or 0. A warp
/// adds only once it reads its predecessor's value, so the sum has one order.
struct DqSemaphore {
  int* flag;

  IOATTN_DEVICE void wait_for(int value) const {
    while (ptx::any_lane(ptx::load_acquire(flag) != value)) {
    }
  }

  IOATTN_DEVICE void advance(int amount) const {
    ptx::sync_warp();
    if (ptx::lane() == 0) ptx::add_release(flag, amount);
  }
};

}  // namespace ioattn::cuda
