// The mma.sync kernels' compile-time configurations and run-time parameters. It compiles on both
// sides.
#pragma once

#include "cuda/common/passes.h"

namespace ioattn::cuda::sm80 {

/// Selects how MMAs are computed. methods.cuh has a struct for each.
enum class Method : int { halves, tf32, split, scalars };

inline constexpr int kPanelBytes = 128;
inline constexpr int kWorkTileBytes = 128;

/// Returns a tile's size in shared memory.
IOATTN_RULE int tile_bytes(Element element, int rows, int columns) {
  return rows * round_up(columns * bytes_of(element), kPanelBytes);
}

/// Sizes a SharedTile, whose elements have so many `bytes`.
struct TileShape {
  int bytes;
  int rows;
  int columns;
  int threads;

  /// Short rows take half a panel, if each thread then still has a vector to load.
  [[nodiscard]] IOATTN_RULE int panel_bytes() const {
    const bool halves = columns * bytes <= kPanelBytes / 2 && 4 * rows >= threads;
    return halves ? kPanelBytes / 2 : kPanelBytes;
  }
  [[nodiscard]] IOATTN_RULE int size() const {
    return rows * round_up(columns * bytes, panel_bytes());
  }
};

/// In either pass, a dim beyond a tile's `width` is cut into slices. An MMA that sums over it takes
/// one slice after another; a result that has it takes a work tile for each slice.
struct ForwardTile {
  int width;
  int warps;
  /// A warp has this many bands of 16 queries. Two halve the reads of K and V from shared memory.
  int bands;
  int keys;
  int bias = 0;  ///< A bias that goes through shared memory has elements of so many bytes.

  [[nodiscard]] IOATTN_RULE int queries() const { return warps * bands * kWarpRows; }
  [[nodiscard]] IOATTN_RULE int threads() const { return 32 * warps; }
  [[nodiscard]] IOATTN_RULE int slices(const KernelTraits& traits) const {
    return ceil_div(traits.v_dim, width);
  }
  [[nodiscard]] IOATTN_RULE int shared_bytes(Element element) const {
    const auto of_rows = [&](int rows) {
      return TileShape{bytes_of(element), rows, width, threads()}.size();
    };
    return of_rows(queries()) + 2 * of_rows(keys) +
           TileShape{bias, queries(), keys, threads()}.size() + kWorkTileBytes;
  }
};

struct BackwardTile {
  int width;  ///< This is a power of two.
  int warps;
  int bands;  ///< A warp has this many bands of 16 keys.
  int keys;
  int queries;
  int stages;    ///< Q and dO each have this many.
  int bias = 0;  ///< It is as in ForwardTile.

  [[nodiscard]] IOATTN_RULE int threads() const { return 32 * warps; }
  [[nodiscard]] IOATTN_RULE int slices(const KernelTraits& traits) const {
    return ceil_div(max(traits.dim, traits.v_dim), width);
  }

  /// Counts the warps that have the same keys. They divide the columns of S^T, and those of dK and
  /// dV.
  [[nodiscard]] IOATTN_RULE int sharers() const { return warps * bands * kWarpRows / keys; }

  /// The warps divide dQ into parts that are as square as can be.
  [[nodiscard]] IOATTN_RULE int dq_bands() const {
    return queries >= 32 && queries * width >= warps * 32 * 32 ? 2 : 1;
  }
  [[nodiscard]] IOATTN_RULE int dq_columns() const {
    return queries * width / (warps * dq_bands() * kWarpRows);
  }

  [[nodiscard]] IOATTN_RULE int size_of(Element element, int rows, int columns) const {
    return TileShape{bytes_of(element), rows, columns, threads()}.size();
  }

  [[nodiscard]] IOATTN_RULE int shared_bytes(Element element) const {
    return 2 * size_of(element, keys, width) + 2 * stages * size_of(element, queries, width) +
           size_of(element, keys, 2 * queries) + TileShape{bias, queries, keys, threads()}.size() +
           stages * statistics_bytes(element, queries) + kWorkTileBytes;
  }

  /// The kernel for short sequences also holds O, and the rests of the LSEs.
  [[nodiscard]] IOATTN_RULE int short_shared_bytes(Element element) const {
    return shared_bytes(element) + size_of(element, queries, width) +
           round_up(4 * queries, kPanelBytes);
  }
};

/// Configures a kernel for short sequences. A loop that it lacks costs no registers.
struct ShortPass {
  int packed;
  int keeps_bias;   ///< The sequences share the bias, which stays in registers.
  int has_lengths;  ///< Such sequences may differ in their keys.
  // Only the backward kernel has the rest.
  int grouped;  ///< A KV head has several query heads.
  int sums_bias;

  /// Tells whether a block takes several sequences.
  [[nodiscard]] IOATTN_RULE bool has_runs() const { return packed != 0 || keeps_bias != 0; }
};

/// The kernel for the bias's gradient works on square tiles.
struct BiasGradientTile {
  static constexpr int kWarps = 4;
  static constexpr int kSize = kWarps * kWarpRows;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kWidth = 64;
  static constexpr int kBiasTileBytes = kSize * (kSize + 8) * 4;

  static IOATTN_RULE int shared_bytes(Element element) {
    return tile_bytes(element, 2 * kSize, kWidth) + kBiasTileBytes;
  }
};

/// Its rows are aligned to 16 bytes, and padded to as many: an input's with zeros.
struct Matrix {
  Rows rows;
  int row_bytes;
};

struct ForwardParams : CommonForward {
  Matrix q, k, v, out;
};

struct BackwardParams : CommonBackward {
  Matrix q, k, v, dout, dk, dv;
};

/// The backward kernel for short sequences needs these, as it does the work of the other kernels.
struct ShortInputs {
  SequenceRuns runs;
  RowInputs rows;
  rules::Broadcast bias_sums;  ///< It has a batch entry for each run.
};

struct ShortBackwardParams : BackwardParams, ShortInputs {
  Matrix out, dq;
};

struct BiasGradientParams : CommonBiasGradient {
  Matrix q, k, v, dout;
};

}  // namespace ioattn::cuda::sm80
