// Heads wider than kBlockColumns. The two blocks of a cluster take the same work tile, and each has
// its own columns of every tensor. Only S and dP sum over columns, so the blocks trade their parts
// of these, and both go on with the same totals. All else is as in a block with narrower heads.
//
// Each consumer warp trades with the peer's warp of the same number, through a buffer that the
// receiver owns. A group's two barriers take:
//
//   full    its own 4 warps, each expecting its bytes, and those bytes from the peer
//   empty   the peer's 4 warps, once their buffers are free
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::sm90 {

/// Returns the first of a head's columns that the block has.
template <auto kTile>
IOATTN_DEVICE int first_column_of_block() {
  return kTile.divides_columns != 0 ? ptx::rank_in_cluster() * kBlockColumns : 0;
}

/// Returns what the block loads of rows that have so many `columns`. It leaves out the panels past
/// their end, over which TMA would take three times as long.
template <auto kTile>
IOATTN_DEVICE ColumnRange range_of_block(int columns) {
  if constexpr (kTile.divides_columns == 0) return {};
  const int first = first_column_of_block<kTile>();
  return {first, ceil_div(max(columns - first, 0), int{kPanelColumns})};
}

struct PeerSumBarriers : Pipeline<1> {
  IOATTN_DEVICE void init() { Pipeline::init(kGroupWarps, kGroupWarps); }
};

/// A warp calls open() and add() in turn.
template <int kColumns>
class PeerSum {
 public:
  using Buffer = ptx::Float4[kColumns / 8][32];

  IOATTN_DEVICE PeerSum(void* buffer, PeerSumBarriers& barriers)
      : buffer_(*static_cast<Buffer*>(buffer)), state_(barriers) {}

  /// Lets the peer fill the buffer. All reads of it must have ended, for the signal would overtake
  /// one that has only been issued.
  IOATTN_DEVICE void open(u32 zero = 0) const {
    ptx::sync_warp();
    if (!ptx::elect()) return;
    state_.full().arrive_expecting(sizeof(Buffer));
    ptx::arrive_at_peer((&state_.empty())[zero]);
  }

  /// This is open() right after add(), whose results it makes the signal depend on.
  IOATTN_DEVICE void reopen(const Accumulator<kColumns>& sums) const {
    float each = sums.values[0];
    IOATTN_UNROLL for (int i = 1; i < kColumns / 8; ++i)
      each += sums.values[4 * i];
    open(ptx::to_bits(each) & state_.changing_zero());
  }

  IOATTN_DEVICE void add(Accumulator<kColumns>& part) {
    const int lane = ptx::lane();
    const u32 to = ptx::at_peer(ptx::shared_address(&buffer_[0][lane]));
    const u32 done = ptx::at_peer(state_.full().address());
    state_.empty().wait(state_.phase());
    IOATTN_UNROLL for (int i = 0; i < kColumns / 8; ++i)
      ptx::send_to_peer(to + i * sizeof buffer_[0], part.four(i), done);
    state_.consumer_wait();
    state_.advance();
    IOATTN_UNROLL for (int i = 0; i < kColumns / 8; ++i) {
      const ptx::Float4 other = buffer_[i][lane];
      IOATTN_UNROLL for (int j = 0; j < 4; ++j)
        part.values[4 * i + j] += other.values[j];
    }
  }

 private:
  Buffer& buffer_;
  PipelineState<1> state_;
};

}  // namespace ioattn::cuda::sm90
