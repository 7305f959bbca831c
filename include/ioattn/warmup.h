// Compiles a model's GPU kernels ahead of its first call, and forbids compiles after that.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "ioattn/function.h"
#include "ioattn/tensor.h"

namespace ioattn {

/// What decides which kernels a model needs. An option that is listed here may be on or off in any
/// call, so each about doubles the kernels. All else is free: the batch, heads and lengths,
/// packing, paging, rotary embedding, the anchor, `causal`, the LSE and the options' values.
struct Model {
  Device device = {};
  DType dtype = DType::bfloat16;
  int dim = 0;
  std::optional<int> v_dim = std::nullopt;          ///< By default, dim.
  std::optional<DType> cache_dtype = std::nullopt;  ///< Caches of `dtype` are always served.
  bool window = false;                              ///< One with a left bound.
  bool mask = false;
  bool block_mask = false;
  std::optional<DType> bias = std::nullopt;  ///< Its dtype, if there is one.
  bool alibi = false;
  bool softcap = false;
  bool sinks = false;
  bool dropout = false;
  bool allow_tf32 = false;
  bool training = false;  ///< It calls backward() and merge_backward().
  bool deterministic = false;
  /// Keys or values, in a cache or under few queries, may have columns that are not adjacent, or
  /// rows that do not start on 16 bytes or that run backwards. Any other tensor's layout is free,
  /// and so are contiguous keys and values of any dim.
  bool unaligned = false;
  /// It gives lse_rest to 16-bit calls that have no bias.
  bool lse_rest = false;
  bool max_scores = false;
  /// Their numbers, and the extents of their tensors, are free. With `block_mask`, mask_mod may
  /// also have full_blocks and go to classify_blocks().
  Function score_mod = {};
  Function mask_mod = {};
  /// It is empty, or says of each tensor of score_mod whether training gives it a gradient.
  std::vector<bool> learned = {};
  bool fp8_inputs = false;  ///< q, k and v may be float8_e4m3, with an output of `dtype`.
  bool allow_fp8 = false;
};

struct WarmupCounts {
  std::size_t kernels = 0;  ///< All that the model can reach. The rest were loaded already.
  std::size_t compiled = 0;
  std::size_t from_disk = 0;
};

/// Loads every kernel that the model's calls of both passes, forward_with_cache(), merge() and
/// prepare() can reach. Those that the disk cache lacks are compiled on several threads, even if
/// compiles are forbidden. On the CPU there are none.
WarmupCounts warmup(const Model& model);

/// While they are forbidden, a call whose kernel is neither loaded nor in the disk cache throws
/// std::runtime_error. It holds for all threads. Until it is called, IOATTN_NO_COMPILE=1 forbids.
void forbid_compiles(bool forbid = true);

}  // namespace ioattn
