// The prefill kernel's compile-time configuration and run-time parameters. It compiles on both
// sides.
#pragma once

#include "cuda/decode/params.h"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::prefill {

/// Options that read memory for each score leave the tensor cores idle in any kernel. They are left
/// to the decoding kernel, which can skip the keys that they hide.
IOATTN_RULE bool serves(const Features& on) {
  return on.mask == 0 && on.block_mask == 0 && on.bias == 0 && on.dropout == 0;
}

struct Tile {
  sm90::ForwardTile forward;  ///< Its queries are the rows of packed GQA.
  int eight_bits;

  /// One group loads, and with 8 bits another widens.
  [[nodiscard]] IOATTN_RULE int producer_groups() const { return eight_bits != 0 ? 2 : 1; }
  [[nodiscard]] IOATTN_RULE int threads() const {
    return (producer_groups() + forward.groups) * sm90::kGroupThreads;
  }
};

struct Params : decode::AttendParams {
  /// A map's box has `box_rows` keys, which always lie in one page.
  sm90::TensorMap k_map, v_map;
  int box_rows;   ///< It is 0 if the pages are too small for TMA.
  int run_steps;  ///< This many steps have no more boxes than a warp has lanes.
};

}  // namespace ioattn::cuda::prefill
