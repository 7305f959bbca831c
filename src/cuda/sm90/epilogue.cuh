// The epilogue buffer. A consumer warp's results leave through a buffer of its own, so that no warp
// waits for another.
#pragma once

#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::sm90 {

template <int kPanels>
class EpilogueBuffer {
 public:
  static constexpr int kColumns = kPanels * kPanelColumns;

  /// Stores the warp's 16 rows at `origin`, from `column` on. A TrimmedTensor has `kAll` columns.
  template <int kAll = 0, int kWidth>
  IOATTN_DEVICE void store(const Packed<kWidth>& rows, Origin origin, int column = 0) {
    const int lane = ptx::fresh_lane();
    IOATTN_UNROLL for (int first = 0; first < kWidth; first += kColumns) {
      const int count = min(kWidth - first, int{kColumns});
      wait_until_empty();
      IOATTN_UNROLL for (int c = 0; c < count; c += 16)
        tile_.write_block(rows.blocks[(first + c) / 16], 0, c, lane);
      ptx::fence_shared_for_async();
      ptx::sync_warp();
      if (ptx::elect()) {
        IOATTN_UNROLL for (int c = 0; c < count; c += kPanelColumns) {
          ptx::tma_store(origin.map(column + first + c, kAll), origin.corner(column + first + c),
                         tile_.address(c / kPanelColumns), ptx::Eviction::first());
        }
        ptx::commit_stores();
      }
    }
  }

  /// Leaves as many of the warp's values as fit for another thread to fence and send, in the
  /// order of the registers: four values of each lane, then the next four.
  template <int kWidth>
  IOATTN_DEVICE void leave(const Accumulator<kWidth>& values, int subtile) {
    constexpr int kFours = sizeof(tile_) / sizeof(ptx::Float4) / 32;
    wait_until_empty();
    IOATTN_UNROLL for (int i = 0; i < kFours; ++i) {
      reinterpret_cast<ptx::Float4*>(tile_.bytes)[32 * i + ptx::lane()] =
          values.four(subtile * kFours + i);
    }
  }

  IOATTN_DEVICE char* bytes() { return tile_.bytes; }
  [[nodiscard]] IOATTN_DEVICE u32 address() const { return tile_.address(); }

  /// The warp must also call this before the block exits.
  IOATTN_DEVICE void wait_until_empty() const {
    ptx::wait_stores_read();
    ptx::sync_warp();
  }

 private:
  SharedTile<kWarpRows, kColumns> tile_;
};

}  // namespace ioattn::cuda::sm90
