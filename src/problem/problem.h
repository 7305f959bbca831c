// A call after validation: plain data, and all that a back end knows of it.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "ioattn/tensor.h"
#include "program/function.h"
#include "rules/blocks.h"
#include "rules/cache.h"
#include "rules/dropout.h"
#include "rules/scores.h"
#include "rules/sequences.h"

namespace ioattn {

/// A tensor's address and strides, in elements. Strides may be zero (in inputs) or negative. Row
/// statistics such as the LSE have one column. Back ends never write through an input's view.
struct View {
  void* data = nullptr;  ///< Null for an optional tensor that was not given.
  i64 batch_stride = 0;
  i64 row_stride = 0;
  i64 head_stride = 0;
  i64 column_stride = 0;

  template <class T>
  [[nodiscard]] T* row(i64 batch, i64 row, i64 head) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

/// `batch`, `queries`, `keys` and `heads` may be zero; `kv_heads` only if `heads` is. They are the
/// tensors' extents: packed tokens count as a batch of one. With a cache, `keys` is the capacity
/// of a row.
struct Problem {
  Device device;
  DType dtype = DType::float32;     ///< That of the output.
  DType kv_dtype = DType::float32;  ///< `dtype`, unless the keys and values have 8 bits.
  bool q_has_8_bits = false;        ///< So have the keys and values then, and any new tokens.
  bool latent = false;              ///< The values may be read as the keys' first channels.
  int batch = 0;
  int queries = 0;
  int keys = 0;
  int heads = 0;
  int kv_heads = 0;
  int dim = 0;
  int v_dim = 0;
  double scale = 1;
  rules::Sequences sequences;  ///< With a cache, it has the queries alone. See Cache::sequence.
  rules::Cache cache;
  rules::Broadcast q_scale, k_scale, v_scale;  ///< Their heads are KV heads.
  rules::BlockMask block_mask;
  rules::BlockMask full_blocks;
  rules::Broadcast mask;
  rules::ScoreChanges changes;
  std::shared_ptr<const program::BoundFunction> score_mod, mask_mod;
  /// What the CPU's plan keeps for those two in the workspace. See cpu/functions.h.
  void* function_state = nullptr;
  rules::Broadcast sinks;
  rules::Dropout dropout;
  double dropout_gain = 1;
  int directions = 0;  ///< The call differentiates along so many.
  bool deterministic = false;
  bool has_lse = false;
  bool has_lse_rest = false;
  bool has_max_scores = false;
  bool allow_tf32 = false;
  bool allow_fp8 = false;
  bool batch_invariant = false;

  /// Whether the tensors' extents only bound the sequences' lengths, which masks must then cover.
  [[nodiscard]] bool has_own_lengths() const { return cache.on || sequences.packed(); }

  [[nodiscard]] DType q_dtype() const { return q_has_8_bits ? DType::float8_e4m3 : dtype; }

  /// The number of query heads that share a KV head.
  [[nodiscard]] int group() const { return kv_heads == 0 ? 1 : heads / kv_heads; }
};

/// That of a tensor of numbers, as opposed to the mask.
inline DType dtype_of(const rules::Broadcast& numbers, const Problem& problem) {
  return numbers.is_float32 ? DType::float32 : problem.dtype;
}

struct ForwardCall {
  Problem problem;
  View q, k, v, out, lse, lse_rest, max_scores;
};

/// k and v are the caches, whose first two axes a rules::Slot indexes.
struct CacheCall : ForwardCall {
  View new_k, new_v;
};

/// The tangents of a call's inputs. A second derivative also has those of its results.
struct Direction {
  View q, k, v;
  rules::Broadcast bias, sinks;
  View out, lse;
};

/// With two directions, it writes the second derivative along both.
struct TangentCall {
  Problem problem;
  View q, k, v, out, lse, lse_rest;
  std::array<Direction, 2> along;
  View out_tangent, lse_tangent;
};

/// The gradient of one of the tensors that score_mod captures. It is contiguous.
struct CapturedGradient {
  int tensor;
  void* data;
  DType dtype;
  i64 elements;
};

struct BackwardCall {
  Problem problem;
  View q, k, v, out, lse, dout, dlse, dq, dk, dv, lse_rest;
  rules::Broadcast dbias, dsinks;
  /// Packed, dbias has a row for each query token and a column for each key token, and a sequence
  /// writes only its own block.
  bool dbias_by_token = false;
  bool dbias_is_weights = false;  ///< It is then not taken back through score_mod.
  std::vector<CapturedGradient> dcaptured;
  Direction along;  ///< If the problem has a direction, the pass writes the gradients' tangents.
};

/// A backward pass that computes only dbias, whether or not there is a bias, and takes delta to be
/// zero. With dout . v = 1, that gives the weights. `out` must hold zeros.
struct WeightsCall : BackwardCall {};

/// Of the problem, only the device, the dtype and the output's extents are set.
struct MergeCall {
  struct Part {
    View out, lse, dout, dlse;
  };

  Problem problem;
  std::vector<Part> parts;
  bool backward = false;
  View out, lse;  ///< Backward, their gradients, of which that of the LSE is optional.
};

/// `mask` has a row for each query and a column for each key, of one byte. If dropout is off, all
/// is kept.
struct DropoutMaskCall {
  rules::Dropout dropout;
  View mask;
  int batch = 0;
  int queries = 0;
  int heads = 0;
  int keys = 0;
};

/// Fills in what the device's kernels read of a block mask's summary.
struct SummaryCall {
  rules::BlockMask mask;
};

/// Of the problem, only the device, the extents and mask_mod are set. The views' rows and columns
/// count blocks.
struct ClassifyCall {
  Problem problem;
  View any, all;
  int query_block = 0;
  int key_block = 0;
};

/// Sets each element of one batch entry to the low bytes of `bits`.
struct FillCall {
  View tensor;
  int rows = 0;
  int heads = 0;
  int columns = 0;
  int element_bytes = 0;
  u64 bits = 0;
};

}  // namespace ioattn
