// The Hopper kernels' compile-time configurations and run-time parameters. It compiles on both
// sides.
#pragma once

#include "cuda/common/passes.h"

namespace ioattn::cuda::sm90 {

inline constexpr int kSharedBytes = 227 * 1024;
inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupRows = 64;
inline constexpr int kPanelColumns = 64;
inline constexpr int kFloat8Keys = 128;  ///< An 8-bit tile has so many; see float8_tile.cuh.

/// TMA moves so many of a block's columns, which are the dims rounded up to a multiple of 8.
struct Columns {
  int keys;
  int values;

  /// Tells whether an MMA sums over more, which must then be zeros.
  [[nodiscard]] IOATTN_RULE bool are_padded() const { return (keys | values) % 16 != 0; }
};

struct ForwardTile {
  /// Q and K have these numbers, and V has e4m3.
  enum EightBits : int { kFloat8 = 1, kInt8 };

  int groups;  ///< This many consumer warp groups take 64 queries each.
  int keys;
  int query_stages;
  int key_stages;      ///< K has this many.
  int ping_pong = 1;   ///< The groups alternate on the tensor cores.
  int holds_bias = 0;  ///< The bias comes through shared memory.
  Columns columns = {};
  int divides_columns = 0;  ///< A cluster of two blocks does; see peer_sum.cuh.
  int eight_bits = 0;       ///< Unless it is 0, the MMAs take EightBits.
  int exact_sum = 0;        ///< See float8_softmax.cuh.

  [[nodiscard]] IOATTN_RULE bool is_int8() const { return eight_bits == kInt8; }
  /// An 8-bit V spends a stage on its transposition.
  [[nodiscard]] IOATTN_RULE int value_stages() const {
    return max(key_stages, eight_bits != 0 ? 3 : 0);
  }
  /// Counts the 16-bit columns that so many of the inputs' numbers fill.
  [[nodiscard]] IOATTN_RULE int filled_by(int dim) const { return eight_bits != 0 ? dim / 2 : dim; }
  [[nodiscard]] IOATTN_RULE int blocks() const { return divides_columns != 0 ? 2 : 1; }
  [[nodiscard]] IOATTN_RULE int queries() const { return groups * kGroupRows; }
  [[nodiscard]] IOATTN_RULE int threads() const { return (groups + 1) * kGroupThreads; }
};

struct BackwardTile {
  static constexpr int kGroups = 2;
  static constexpr int kWarps = kGroups * kGroupWarps;

  int width;  ///< Q and K have this many columns in shared memory.
  int queries;
  int query_stages;
  int dout_stages;
  int key_stages;
  int holds_bias = 0;
  Columns columns = {};
  int divides_columns = 0;  ///< It is as in ForwardTile.

  [[nodiscard]] static IOATTN_RULE int threads() { return (kGroups + 1) * kGroupThreads; }

  /// Keys of three panels leave registers and shared memory for values of only two.
  [[nodiscard]] IOATTN_RULE bool has_third_panel() const { return width == 3 * kPanelColumns; }
  [[nodiscard]] IOATTN_RULE int v_width() const { return has_third_panel() ? 128 : width; }

  /// One block has no registers for a work tile's dK and dV, so a cluster of two divides either the
  /// keys or the columns.
  [[nodiscard]] IOATTN_RULE bool clustered() const { return width > 192; }
  [[nodiscard]] IOATTN_RULE bool divides_keys() const {
    return clustered() && divides_columns == 0;
  }
  [[nodiscard]] IOATTN_RULE int blocks() const { return clustered() ? 2 : 1; }
  [[nodiscard]] IOATTN_RULE int keys() const { return kGroups * kGroupRows / blocks(); }
  [[nodiscard]] IOATTN_RULE int work_tile_keys() const {
    return divides_keys() ? 2 * keys() : keys();
  }

  /// Each of a work tile's groups computes 64 rows of a tile of dQ, from this row and column on.
  [[nodiscard]] IOATTN_RULE int dq_row(int part) const {
    return width == kPanelColumns ? part * kGroupRows : 0;
  }
  [[nodiscard]] IOATTN_RULE int dq_column(int part) const {
    return width == kPanelColumns ? 0 : part * (divides_columns != 0 ? 2 : 1) * kPanelColumns;
  }

  /// A group's sums leave in as many subtiles as fill its epilogue buffers. Those hold a panel of
  /// dQ, or half of one where the keys are divided. A third panel falls to the second group.
  [[nodiscard]] IOATTN_RULE int subtiles(int group) const {
    return has_third_panel() ? 1 + group : blocks();
  }
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// A map's axes are the columns, `length` rows, and two that together add any multiple of 16 bytes
/// to the address, wrapping at 2^64. A sequence is addressed so that it ends where the axis of rows
/// does. The hardware then reads zeros past its end, and writes nothing there.
struct MappedTensor {
  static constexpr i64 kFineBytes = 16;
  static constexpr i64 kSteps = 1 << 30;
  static constexpr i64 kCoarseBytes = kFineBytes * kSteps;

  TensorMap map;  ///< Its box is a panel wide.
  Rows rows;
  int length;
  int columns;  ///< These have 16 bits.
};

/// TMA takes three times as long over a box that passes the end of its rows, so a short last panel
/// has a map of its own. A kernel's parameters have no room for this in every tensor.
struct TrimmedTensor : MappedTensor {
  TensorMap last_panel;
};

struct ForwardParams : CommonForward {
  TrimmedTensor q, k, v, out;
  MappedTensor bias;
  int v_dim;
};

struct QuantiseParams {
  rules::Sequences sequences;
  const int* served;  ///< For packed sequences, it holds what PackParams::served was set to.
  rules::Tiling query_tiles, key_tiles;
  InputRows q, k, v;     ///< Their rows are padded with zeros to whole Vec16B.
  InputRows q8, k8, v8;  ///< So will these be.
  float* means;          ///< Each KV head of each sequence has a row of the kernels' width.
  EightBitScales scales;
  rules::Broadcast mask;  ///< It is the same for all heads and queries.
  int group;
};

struct BackwardParams : CommonBackward {
  TrimmedTensor q, k, v, dout;
  MappedTensor dq, dk, dv, bias;
  /// It has a row for each tile. A plain bulk copy would do, but racecheck misreads one.
  TensorMap statistics;
};

/// The kernel for the bias's gradient works on square tiles.
struct BiasGradientTile {
  static constexpr int kGroups = 2;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kSize = kGroups * kGroupRows;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
};

struct BiasGradientParams : CommonBiasGradient {
  MappedTensor q, k, v, dout;
};

}  // namespace ioattn::cuda::sm90
