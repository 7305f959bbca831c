// A bias on its way through shared memory. Each warp group has one tile, which is refilled while
// the group goes on with the scores that it has added the tile to.
#pragma once

#include "cuda/common/scores.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::sm90 {

/// Its rows are queries in either pass.
template <Element kElement, int kQueries, int kKeys>
class BiasTile {
 public:
  /// What the bias holds past the sequence's last query arrives as zeros.
  IOATTN_DEVICE void load(const MappedTensor& bias, const WarpTile<false>& at, ptx::Barrier& done) {
    const int queries = min(at.sequence.visibility.queries, bias.length);
    const Origin origin = origin_of(bias, at.sequence.number, at.head, 0, queries);
    tile_.load(origin.down(at.query), done, ptx::Eviction::normal(), 0, {at.key * kHalves});
  }

  /// Returns the 16 x 16 values from `row` and `column` on, which with `kKeyRows` count in the
  /// transposed tile.
  template <bool kKeyRows>
  [[nodiscard]] IOATTN_DEVICE Accumulator<16> block(u32 row, u32 column, u32 lane) const {
    Accumulator<16> terms = {};
    if constexpr (kElement == Element::fp32) {
      terms.for_each([&](float& x, int r, int c) {
        const u32 down = row + lane / 4 + 8 * r;
        const u32 across = column + lane % 4 * 2 + column_offset(c / 2 * 2);
        x = kKeyRows ? at<float>(across + c % 2, down)
                     : at<ptx::Float2>(down, across).values[c % 2];
      });
    } else {
      const u32 down = row + lane / 8 % 2 * 8;
      const u32 across = column + lane / 16 * 8;
      u32 pairs[4];
      ptx::ldmatrix<kKeyRows>(tile_.address() + (kKeyRows ? tile_.offset(across + lane % 8, down)
                                                          : tile_.offset(down + lane % 8, across)),
                              pairs);
      IOATTN_UNROLL for (int i = 0; i < 8; ++i)
        terms.values[i] = ptx::unpack<kElement>(pairs[i / 2], i % 2);
    }
    return terms;
  }

 private:
  // Tensor maps and tiles count 16-bit columns.
  static constexpr int kHalves = kElement == Element::fp32 ? 2 : 1;

  template <class T>
  [[nodiscard]] IOATTN_DEVICE T at(u32 query, u32 key) const {
    return *reinterpret_cast<const T*>(tile_.bytes + tile_.offset(query, 2 * key) + key % 4 * 4);
  }

  SharedTile<kQueries, kKeys * kHalves> tile_;
};

/// Gives the score hook a consumer warp's part of its group's tile.
template <bool kKeyRows, class BiasTiles>
struct PipelinedBias {
  const BiasTiles& tiles;
  PipelineState<1>& state;
  u32 warp;

  IOATTN_DEVICE void acquire() const { state.consumer_wait(); }

  [[nodiscard]] IOATTN_DEVICE Accumulator<16> block(int column, int lane) const {
    return tiles.at[warp / kGroupWarps].template block<kKeyRows>(warp % kGroupWarps * kWarpRows,
                                                                 column, lane);
  }

  IOATTN_DEVICE void release() const {
    ptx::fence_shared_for_async();  // The refill starts at once, and must not overtake a read.
    state.consumer_release_thread();
  }
};

/// A kernel that has no tiles for the bias reads it from global memory.
template <bool kKeyRows, class Tile, int kCount>
IOATTN_DEVICE auto bias_source(const Tiles<Tile, kCount>& tiles, PipelineState<1>& state,
                               u32 warp) {
  if constexpr (kCount == 0) {
    return GlobalBias{};
  } else {
    return PipelinedBias<kKeyRows, Tiles<Tile, kCount>>{tiles, state, warp};
  }
}

}  // namespace ioattn::cuda::sm90
