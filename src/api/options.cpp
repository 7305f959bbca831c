#include "api/options.h"

#include <cmath>
#include <limits>
#include <sstream>
#include <stdexcept>

#include "api/argument.h"
#include "api/block_mask.h"
#include "api/broadcast.h"
#include "api/lengths.h"

namespace ioattn {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

double scale_of(const Options& options, int dim) {
  const double scale = options.scale.value_or(1 / std::sqrt(dim));
  // Kernels multiply it by log2(e) in fp32.
  constexpr float kLargest = std::numeric_limits<float>::max() / 2;
  if (!(std::abs(scale) <= kLargest)) {
    reject("scale is ", scale, "; it must be finite, and of magnitude at most ", kLargest);
  }
  return scale;
}

double softcap_of(const Options& options) {
  // Within these, a scaled product over the cap keeps its precision in fp32.
  constexpr double kLeast = 1e-30;
  constexpr double kMost = 1e30;
  if (!options.softcap) return 0;
  const double cap = *options.softcap;
  if (std::isnan(cap) || cap < kLeast || cap > kMost) {
    reject("softcap is ", cap, "; it must be positive, from ", kLeast, " to ", kMost);
  }
  return cap;
}

rules::Positions positions_of(const Options& options) {
  const auto bound = [](const char* side, std::optional<i64> keys) {
    if (keys.value_or(0) < 0) {
      reject("window has a ", side, " bound of ", keys.value_or(0),
             "; it must be at least 0, or be left empty (None in Python) for no bound");
    }
    return keys.value_or(-1);
  };
  const i64 left = bound("left", options.window.left);
  const i64 right = bound("right", options.window.right);
  const std::optional<i64> position = options.anchor.position();
  return rules::Positions::of(!position, position.value_or(0), left, options.causal ? 0 : right);
}

void pack_queries(const Options& options, Device device, rules::Sequences& sequences) {
  const int offsets = Argument("cu_seqlens_q", options.cu_seqlens_q, axes::kVector)
                          .extent(Axis::row, "number of offsets", 1);
  sequences.count = offsets - 1;
  sequences.query_offsets = integers("cu_seqlens_q", options.cu_seqlens_q, device, offsets, "");
}

void pack(const Options& options, Device device, rules::Sequences& sequences) {
  if (!options.cu_seqlens_q.given()) reject("cu_seqlens_q is missing; cu_seqlens_k needs it");
  if (!options.cu_seqlens_k.given()) reject("cu_seqlens_k is missing; cu_seqlens_q needs it");
  if (options.kv_lengths.given()) {
    reject("kv_lengths does not apply to packed sequences, whose lengths cu_seqlens_k gives");
  }
  pack_queries(options, device, sequences);
  sequences.key_offsets = integers("cu_seqlens_k", options.cu_seqlens_k, device,
                                   sequences.count + 1, "as cu_seqlens_q is");
}

bool reads_query_position(const program::BoundFunction* function) {
  constexpr int kByPosition = program::kByQuery | program::kByDistance;
  return function != nullptr && (function->analysis->parsed.program.varies() & kByPosition) != 0;
}

void expect_anchor(const Options& options, const Problem& problem,
                   const rules::Sequences& sequences) {
  const bool matters = !sequences.widest().uniform() || options.alibi_slopes.given() ||
                       reads_query_position(problem.score_mod.get()) ||
                       reads_query_position(problem.mask_mod.get());
  if (options.anchor != Anchor() || sequences.queries == sequences.keys || !matters) return;
  reject("anchor is missing; with kv_lengths, ", sequences.queries, " queries and ", sequences.keys,
         " keys, it changes the result. Pass anchor=\"length\" (Anchor::length() in C++) if the"
         " last query meets the last key within kv_lengths, or anchor=\"end\" (Anchor::end()) if it"
         " meets the last key of k, which was the default");
}

rules::Sequences sequences_of(const Options& options, const Problem& problem) {
  rules::Sequences sequences = {.count = problem.batch,
                                .queries = problem.queries,
                                .keys = problem.keys,
                                .positions = positions_of(options)};
  if (problem.cache.on) {
    if (options.kv_lengths.given() || options.cu_seqlens_k.given()) {
      reject(options.kv_lengths.given() ? "kv_lengths" : "cu_seqlens_k",
             " does not apply to a cache, whose lengths cache_lengths gives");
    }
    if (options.cu_seqlens_q.given()) pack_queries(options, problem.device, sequences);
  } else if (options.cu_seqlens_q.given() || options.cu_seqlens_k.given()) {
    pack(options, problem.device, sequences);
  } else if (options.kv_lengths.given()) {
    sequences.key_counts = integers("kv_lengths", options.kv_lengths, problem.device, problem.batch,
                                    "a length for each batch entry");
    sequences.positions.at_length = options.anchor == Anchor::length();
    expect_anchor(options, problem, sequences);
  }
  return sequences;
}

rules::BlockMask full_blocks_of(const Options& options, const Problem& problem) {
  const BlockLayout& layout = options.full_blocks.layout;
  if (!layout.blocks.given()) return {};
  if (!options.mask_mod.given()) reject("full_blocks is given without mask_mod");
  if (layout.query_block % rules::kCell != 0 || layout.key_block % rules::kCell != 0) {
    reject("full_blocks has blocks of ", layout.query_block, " by ", layout.key_block,
           "; both must be multiples of ", rules::kCell);
  }
  return block_mask_of("full_blocks", options.full_blocks, problem);
}

/// Where sequences have lengths of their own, the host cannot tell whether a mask covers them.
void limit_to_coverage(Problem& problem) {
  for (const Coverage& coverage : coverages_of(problem)) {
    rules::Sequences& sequences = problem.sequences;
    sequences.covered_queries = min(sequences.covered_queries, coverage.queries);
    sequences.covered_keys = min(sequences.covered_keys, coverage.keys);
  }
}

}  // namespace

rules::Integers integers(const char* name, const ConstTensor& tensor, Device device, i64 count,
                         const char* reason) {
  const Argument argument(name, tensor, axes::kVector);
  argument.expect_device(device);
  argument.expect_dtype({DType::int32, DType::int64});
  if (argument.size(Axis::row) != count) {
    argument.reject_shape("it must be (" + std::to_string(count) + "), " + reason);
  }
  return {.data = tensor.data,
          .stride = argument.view().row_stride,
          .wide = tensor.dtype == DType::int64};
}

rules::Dropout dropout_of(const Options& options, Device device) {
  const double p = options.dropout_p;
  if (std::isnan(p) || p < 0 || p > 1) reject("dropout_p is ", p, "; it must be from 0 to 1");
  if (p == 0) return {};
  const ConstTensor& seed = options.dropout_seed;
  if (!seed.given()) reject("dropout_seed is missing; a dropout_p of ", p, " needs it");
  Argument("dropout_seed", seed, axes::kVector).expect_dtype({DType::int64});
  return rules::Dropout::of(p, integers("dropout_seed", seed, device, 2, "two values"));
}

void apply_options(const Options& options, Problem& problem) {
  problem.scale = scale_of(options, problem.dim);
  problem.sequences = sequences_of(options, problem);
  problem.block_mask = block_mask_of("block_mask", options.block_mask, problem);
  problem.full_blocks = full_blocks_of(options, problem);
  problem.changes.softcap = softcap_of(options);
  apply_broadcasts(options, problem);
  if (problem.has_own_lengths()) limit_to_coverage(problem);
  problem.dropout = dropout_of(options, problem.device);
  problem.dropout_gain = rules::dropout_gain(options.dropout_p);
  problem.deterministic = options.deterministic;
  problem.allow_tf32 = options.allow_tf32;
  problem.allow_fp8 = options.allow_fp8;
  if (options.batch_invariant && !problem.cache.on) {
    reject("batch_invariant applies only to attention with a cache");
  }
  problem.batch_invariant = options.batch_invariant;
}

}  // namespace ioattn
