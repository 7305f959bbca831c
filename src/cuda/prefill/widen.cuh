// The warps that widen an 8-bit cache's tiles in place. A row's numbers stay in that row, and one
// warp reads all of it before it writes any.
#pragma once

#include "cuda/decode/eight_bits.cuh"
#include "cuda/prefill/shared.cuh"

namespace ioattn::cuda::prefill {

/// Widens `kCount` rows from `first` on, four at a time, of which eight lanes take one. Half a warp
/// reads two rows that are four apart, whose first 64 bytes the swizzle puts in different banks.
template <Element kElement, int kCount, int kRows, int kColumns>
IOATTN_DEVICE void widen_rows(sm90::SharedTile<kRows, kColumns>& tile, int first) {
  constexpr int kPanels = sm90::SharedTile<kRows, kColumns>::kPanels;
  const u32 lane = ptx::lane();
  const u32 column = lane % 8 * 8;
  const auto at = [&](int turn, int panel, u32 within) {
    return tile.bytes + ((first + turn / 2 * 8) * sm90::kRowBytes + panel * tile.kPanelBytes) +
           tile.offset(lane / 8 % 2 * 4 + lane / 16 + turn % 2 * 2, within);
  };
  // Shared memory answers slowly beside wgmma, so the reads run some turns ahead.
  constexpr int kAhead = kPanels > 2 ? 1 : 3;
  u64 bytes[kCount / 4][kPanels];
  IOATTN_UNROLL for (int turn = -kAhead; turn < kCount / 4; ++turn) {
    IOATTN_UNROLL for (int panel = 0; panel < kPanels && turn + kAhead < kCount / 4; ++panel) {
      const char* vec = at(turn + kAhead, panel / 2 * 2, (panel % 2 * 64 + column) / 2);
      bytes[turn + kAhead][panel] = *reinterpret_cast<const u64*>(vec + column % 16);
    }
    if (turn < 0) continue;
    ptx::sync_warp();
    IOATTN_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      const u64 eight = bytes[turn][panel];
      decode::widened<kElement>(static_cast<u32>(eight), static_cast<u32>(eight >> 32))
          .store(at(turn, panel, column));
    }
  }
}

/// `warp` counts among those that widen this tensor.
template <KernelTraits kTraits, Tile kTile, int kRows, int kColumns, int kStages>
IOATTN_DEVICE void widen_tiles(Shared<kTraits, kTile>& shared,
                               sm90::SharedTile<kRows, kColumns>* tiles,
                               ptx::Barrier (&loaded)[kStages], sm90::Pipeline<kStages>& pipeline,
                               int warp) {
  constexpr int kOwnRows = kTile.forward.keys / Shared<kTraits, kTile>::kWideningWarps;
  sm90::convert_tiles(shared.queue, loaded, pipeline, [&](u32 stage) {
    widen_rows<kTraits.element, kOwnRows>(tiles[stage], warp * kOwnRows);
  });
}

}  // namespace ioattn::cuda::prefill
