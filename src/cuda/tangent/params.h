// The configuration and parameters of the kernels that differentiate along a direction. It compiles
// on both sides.
#pragma once

#include "cuda/sm80/params.h"

namespace ioattn::cuda::tangent {

using sm80::Matrix;
using sm80::Method;

/// A kernel gives the tangent of one of these. That of `out_tangent` is a second derivative.
enum class Of : int { out, out_tangent, dq, dk, dv, dbias };

// These number the tensors that have a row for each query, and those that have one for each key. A
// digit stands for the tangent along that direction. A kernel reads the first few of each list.
enum QueryOperand : int { kQ, kQ1, kQ2, kDout = kQ2, kQueryOperands };
enum KeyOperand : int { kK, kK1, kV, kV1, kK2, kV2, kKeyOperands };

/// Holds what all of a query's scores share. Zeros stand for a query that has no weights.
struct alignas(16) QueryNumbers {
  float lse;
  float lse_rest;
  float lse_tangents[2];
  /// These are dO.O - dLSE and dO.O', over the dropout gain, which multiplies results at the end.
  float delta;
  float delta_tangent;
  int has_weights;
};

/// A block keeps the rows of one side, queries or keys, while those of the other stream past as the
/// columns of the scores.
struct Tile {
  Of of;
  int warps;
  int columns;
  int width;
  /// Each side has room for just one slice of one operand, and each slice of the result takes a
  /// block. Otherwise all operands stay whole, and the streamed ones have two stages.
  int sliced;
  int wgmma;
  int sums_as_cluster;  ///< See kBlockColumns.

  [[nodiscard]] IOATTN_RULE int rows() const { return warps * kWarpRows; }
  [[nodiscard]] IOATTN_RULE int threads() const { return 32 * warps; }
  [[nodiscard]] IOATTN_RULE bool keeps_keys() const { return of == Of::dk || of == Of::dv; }
  [[nodiscard]] IOATTN_RULE bool has_dp() const {
    return of == Of::dq || of == Of::dk || of == Of::dbias;
  }
  /// Counts the tiles of products that a warp holds at once.
  [[nodiscard]] IOATTN_RULE int products() const { return of == Of::out || of == Of::dv ? 2 : 4; }

  /// Counts the operands that are read of the keys, or else of the queries.
  [[nodiscard]] IOATTN_RULE int operands(bool of_keys) const {
    if (!of_keys) return of == Of::out ? kQ2 : kQueryOperands;
    return of == Of::out_tangent ? kKeyOperands : of == Of::dv ? kV : kK2;
  }
  [[nodiscard]] IOATTN_RULE int kept_tiles() const { return sliced ? 1 : operands(keeps_keys()); }
  [[nodiscard]] IOATTN_RULE int streamed_tiles() const {
    return sliced ? 1 : 2 * operands(!keeps_keys());
  }

  [[nodiscard]] IOATTN_RULE int result_dim(const KernelTraits& traits) const {
    return has_dp() ? traits.dim : traits.v_dim;
  }
  [[nodiscard]] IOATTN_RULE int slices(const KernelTraits& traits) const {
    return ceil_div(result_dim(traits), width);
  }

  [[nodiscard]] IOATTN_RULE int operand_bytes(Element element) const {
    return sm80::tile_bytes(element, kept_tiles() * rows() + streamed_tiles() * columns, width);
  }
  [[nodiscard]] IOATTN_RULE int shared_bytes(Element element) const {
    constexpr int kNumbers = sizeof(QueryNumbers);
    if (of == Of::dbias) return operand_bytes(element) + rows() * (columns + 8) * 4;
    return operand_bytes(element) + 2 * (keeps_keys() ? columns : 2) * kNumbers + 128;
  }
};

struct Inputs {
  Matrix of_queries[kQueryOperands];
  Matrix of_keys[kKeyOperands];
  rules::Broadcast bias_tangents[2];
  Rows numbers;  ///< The kernel for dQ writes these QueryNumbers, and the later ones read them.
  float scale;
};

/// The kernels that keep queries make their QueryNumbers from these.
struct QueryInputs {
  Matrix out, out_tangent;
  Rows lse, lse_rest, lse_tangents[2], dlse;
  rules::Broadcast sinks, sink_tangents[2];
};

struct Params : Weighting {
  Inputs inputs;
  QueryInputs per_query;
  rules::Tiling tiling;
  rules::SideMasks masks;
  Matrix result;
  /// If given, it gets a number for each query: the LSE's derivative, or beside dQ, the query's
  /// term of its sink's.
  Rows statistic;
};

struct BiasParams : CommonBiasGradient {
  Inputs inputs;
};

}  // namespace ioattn::cuda::tangent
