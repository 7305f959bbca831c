// One warp's load of a tile whose rows lie anywhere, by cp.async.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::prefill {

/// A negative one stands for a row of zeros. Unlike a null pointer, it is told by one word.
struct RowAddress {
  i64 bits;

  static IOATTN_DEVICE RowAddress of(const char* row, bool exists) {
    return {exists ? reinterpret_cast<i64>(row) : -1024};
  }
};

/// Starts to fill every `kPanelStep`th panel from the addresses in shared memory, with zeros past
/// `row_bytes`. That must lie in the last panel, unless `kEndsAnywhere`. Eight lanes take two rows.
template <int kPanelStep, int kUnroll, bool kEndsAnywhere, int kRows, int kColumns>
IOATTN_DEVICE void start_gathering(sm90::SharedTile<kRows, kColumns>& tile,
                                   const RowAddress* addresses, int row_bytes) {
  struct alignas(16) Pair {
    RowAddress rows[2];
  };
  const u32 lane = ptx::fresh_lane();
  const u32 byte = lane % 8 * 16;
  const u32 to[2] = {tile.address() + tile.offset(lane / 8 * 2, byte / 2),
                     tile.address() + tile.offset(lane / 8 * 2 + 1, byte / 2)};
  // A copy that follows a read of shared memory takes three instructions more, so reads go
  // together.
  constexpr int kTogether = 2;
  IOATTN_UNROLL_BY(kUnroll) for (int first = 0; first < kRows; first += 8 * kTogether) {
    Pair pairs[kTogether];
    IOATTN_UNROLL for (int i = 0; i < kTogether; ++i)
      pairs[i] = reinterpret_cast<const Pair*>(addresses + first + 8 * i)[lane / 8];
    IOATTN_UNROLL for (int i = 0; i < 2 * kTogether; ++i) {
      const i64 row = pairs[i / 2].rows[i % 2].bits;
      const int sign = static_cast<int>(row >> 32);
      IOATTN_UNROLL for (int panel = 0; panel < tile.kPanels; panel += kPanelStep) {
        const int across = panel / kPanelStep * sm90::kRowBytes;
        const bool within = (!kEndsAnywhere && panel + kPanelStep < tile.kPanels) ||
                            static_cast<int>(across + byte) < row_bytes;
        ptx::start_copy(
            to[i % 2] + (first + i / 2 * 8) * sm90::kRowBytes + panel * tile.kPanelBytes,
            reinterpret_cast<const char*>(row) + byte + across, sign >= 0 && within);
      }
    }
  }
}

/// Waits for the warp's copies. One thread may then arrive for all, and wgmma sees the data.
IOATTN_DEVICE void finish_gathering() {
  ptx::finish_copies();
  ptx::fence_shared_for_async();
  ptx::sync_warp();
}

}  // namespace ioattn::cuda::prefill
