// How a warp adds its share of dQ to the sums.
#pragma once

#include "cuda/device/dq_sums.cuh"
#include "cuda/device/hopper/backward_load.cuh"

namespace ioattn::cuda::hopper {

template <BackwardTile kTile, bool kOrdered>
class DqAdder {
 public:
  IOATTN_DEVICE DqAdder(const QueryTiles& tiles, int warp) : tiles_(tiles), warp_(warp) {}

  template <class Box>
  IOATTN_DEVICE void add(const Accumulator<kTile.dq_columns()>& dq, const QueryNote& note,
                         Box& outbox) {
    if constexpr (kOrdered) take_turn(note);
    const int group = warp_ / kGroupWarps;
    DqUnit* sums = dq_sums<kTile.queries, kTile.width>(
        tiles_, note.index, kTile.dq_row(group) + warp_ % kGroupWarps * kWarpRows,
        kTile.dq_column(group));
    if constexpr (kDirect) {
      add_atomically(dq, sums);
    } else {
      outbox.add(dq, reinterpret_cast<ptx::Float4*>(sums));
    }
  }

  /// Lets the next key tile add. It is put off until the next step, when the last addition has
  /// long been written.
  IOATTN_DEVICE void end_turn() {
    if (!kOrdered || held_ < 0) return;
    if constexpr (!kDirect) {
      ptx::wait_stores_written();
      ptx::fence_global_for_async();
    }
    DqTurn::of(tiles_, held_, warp_).advance(1);
    held_ = -1;
  }

 private:
  // The widest tiles leave too little shared memory to send dQ through the outbox.
  static constexpr bool kDirect = !kTile.splits_keys();

  IOATTN_DEVICE void take_turn(const QueryNote& note) {
    end_turn();
    DqTurn::of(tiles_, note.index, warp_).wait_for(note.turn);
    if constexpr (!kDirect) ptx::fence_global_for_async();
    held_ = note.index;
  }

  const QueryTiles& tiles_;
  int warp_;
  int held_ = -1;
};

}  // namespace ioattn::cuda::hopper
