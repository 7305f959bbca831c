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
  int eight_bits;             ///< The cache has them. It is widened, unless the MMAs take them.
  /// The cache is latent. Its first v_dim channels then count as V, and its other `dim` as K; see
  /// latent.cuh.
  int latent = 0;
  /// Two blocks divide a latent tile's rows, and share its loads.
  int multicasts = 0;

  [[nodiscard]] IOATTN_RULE int blocks() const { return multicasts != 0 ? 2 : forward.blocks(); }
  [[nodiscard]] IOATTN_RULE int rows() const {
    return forward.queries() * (multicasts != 0 ? 2 : 1);
  }

  [[nodiscard]] IOATTN_RULE bool widens() const {
    return eight_bits != 0 && forward.eight_bits == 0;
  }

  /// Beside three groups of consumers, one warp loads both K and V, and the next transposes V.
  [[nodiscard]] IOATTN_RULE bool has_one_loader() const {
    return eight_bits != 0 && forward.groups == 3;
  }

  /// One group loads. With 8 bits another widens or transposes, if there is room for it.
  [[nodiscard]] IOATTN_RULE int producer_groups() const {
    return eight_bits != 0 && !has_one_loader() ? 2 : 1;
  }
  [[nodiscard]] IOATTN_RULE int consumer_groups() const { return latent != 0 ? 2 : forward.groups; }
  [[nodiscard]] IOATTN_RULE int threads() const {
    return (producer_groups() + consumer_groups()) * sm90::kGroupThreads;
  }

  /// Tells whether two groups or two blocks divide the output's columns.
  [[nodiscard]] IOATTN_RULE bool is_wide() const { return latent != 0 || forward.blocks() > 1; }
};

struct Params : decode::AttendParams {
  /// A map's box has `box_rows` keys, which always lie in one page.
  sm90::TensorMap k_map, v_map;
  int box_rows;    ///< It is 0 if the pages are too small for TMA.
  int step_boxes;  ///< It is the number of boxes in a tile of keys.
  int run_steps;   ///< This many steps have no more boxes than a warp has lanes.
};

}  // namespace ioattn::cuda::prefill
