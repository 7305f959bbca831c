#include "cuda/plan/family.h"

#include <cmath>

#include "cuda/decode/work_tiles.h"
#include "cuda/launch/options.h"
#include "cuda/launch/staging.h"
#include "cuda/launch/unseen_keys.h"
#include "cuda/sm80/tiles.h"
#include "cuda/sm90/tiles.h"

namespace ioattn::cuda {
namespace {

/// The sm80 kernels serve all else.
bool suits_sm90(const Problem& problem, const Target& target, int widest = 2 * kBlockColumns) {
  return target.has_hopper_family && size_of(problem.dtype) == 2 && problem.dim <= widest;
}

/// The decoding kernel would need a block for each slice of a latent cache's values, so this holds
/// for any number of rows.
bool suits_latent_prefill(const Problem& problem, const Target& target) {
  return decode::shares_loads(problem) && suits_sm90(problem, target, kMaxKeyDim);
}

SideKernel side_kernel(SideKernel::Side side, const Geometry& geometry, const Problem& problem,
                       const Target& target) {
  return {.side = side,
          .architecture = target.architecture,
          .element = element_of(problem.dtype),
          .queries = geometry.queries,
          .width = geometry.width};
}

bool may_decode(const Problem& problem, const Target& target) {
  // With fewer keys, the launches before and after cost more than they gain.
  const bool many_keys = problem.keys >= i64{256} * problem.sequences.per_entry();
  // The other families skip hidden blocks sooner, and do so for each head.
  const bool sparse =
      problem.block_mask.on() || (problem.mask.head_stride != 0 && problem.group() > 1);
  return many_keys && !sparse && decode::fits(problem, target);
}

}  // namespace

bool suits_decoding(const Problem& problem, const Target& target) {
  // Packed queries may all be one sequence's.
  return may_decode(problem, target) &&
         problem.queries <= max<i64>(16, i64{4} * problem.sequences.per_entry());
}

// Times are in keys, and packed sequences are taken to be equally long.
bool gains_by_split_kv(const Problem& problem, const LaunchList& launches) {
  constexpr double kLaunches = 1536;
  if (suits_latent_prefill(problem, launches.target) && may_decode(problem, launches.target) &&
      prefill::serves(features_of(problem)))
    return true;
  const rules::Sequences& all = problem.sequences;
  const int count = all.per_entry();
  const int queries = ceil_div(problem.queries, count);
  const double keys =
      all.positions.visibility(queries, problem.keys / count).keys_of_any({0, queries}).size();
  if (!may_decode(problem, launches.target) || keys < kLaunches || queries > keys / 2 ||
      problem.mask_mod != nullptr)
    return false;

  const Geometry dense = choose_forward(problem, launches).geometry();
  const double blocks = dense.at_once(launches.gpu.multiprocessors);
  const auto waves = [&](int heads, double rows) {
    return std::ceil(rows / dense.queries) * heads * all.count / blocks;
  };
  const double split = waves(problem.kv_heads, static_cast<double>(queries) * problem.group());
  const double slowdown = prefill::serves(features_of(problem)) ? 1.2 : 8;
  return slowdown * split * keys + kLaunches < std::ceil(waves(problem.heads, queries)) * keys;
}

bool has_8_bit_mma(const Problem& problem, const Target& target) {
  return suits_sm90(problem, target) && !sm90::divides_columns(problem);
}

// The 8-bit kernel pads dims to 128 or 256, and with much padding loses by up to a quarter. It also
// reads a bias from global memory.
bool gains_by_quantising(const Problem& problem, const Target& target) {
  constexpr int kLeastQueries = 1024;
  constexpr int kLeastKeysSeen = 6144;  // So many repay the pass that quantises.
  if (!problem.allow_fp8 || problem.q_has_8_bits || !has_8_bit_mma(problem, target)) return false;
  // Keys that no query sees must enter no scale, and only a mask of padding readily tells those.
  if (problem.block_mask.on() || problem.mask_mod != nullptr ||
      (problem.mask.row_stride | problem.mask.head_stride) != 0) {
    return false;
  }
  const rules::Sequences& all = problem.sequences;
  const int queries = problem.queries / all.per_entry();
  const rules::Visibility mean = all.positions.visibility(queries, problem.keys / all.per_entry());
  const auto fills_tile = [](int dim) { return round_up(dim, 16) % 128 == 0; };
  return fills_tile(problem.dim) && fills_tile(problem.v_dim) && !problem.changes.bias.on() &&
         queries >= kLeastQueries &&
         mean.keys_of_any({queries / 2, queries / 2 + 1}).size() >= kLeastKeysSeen;
}

CacheKernel choose_with_cache(Problem problem, const decode::Caches& caches, const Target& target) {
  problem.q_has_8_bits &= has_8_bit_mma(problem, target);
  const bool aligned = in_whole_vecs(caches.k) && in_whole_vecs(caches.v);
  const i64 rows = i64{decode::has_single_tokens(problem) ? 1 : problem.queries} * problem.group();
  // With batch_invariant, no size may enter the choice.
  const bool many_rows = problem.batch_invariant || rows > kWarpRows;
  const bool prefills =
      suits_latent_prefill(problem, target) || (many_rows && suits_sm90(problem, target));
  if (prefills && aligned && prefill::serves(features_of(problem)))
    return {prefill::kernel_of(problem)};
  decode::Kernel kernel = decode::kernel_of(problem, target, aligned, many_rows);
  kernel.tile.sums_as_cluster = suits_sm90(problem, target) && problem.dim > kBlockColumns ? 1 : 0;
  return {kernel};
}

ForwardKernel choose_forward(const Problem& problem, const LaunchList& launches) {
  if (suits_sm90(problem, launches.target))
    return {sm90::forward_kernel(problem, launches.gpu.multiprocessors)};
  return {sm80::forward_kernel(problem, launches.target)};
}

BackwardKernel choose_backward(const Problem& problem, const LaunchList& launches) {
  if (suits_sm90(problem, launches.target)) return {sm90::backward_kernel(problem)};
  return {sm80::backward_kernel(problem, launches.target)};
}

BiasGradientKernel choose_bias_gradient(const Problem& problem, SumOfScores sum,
                                        const LaunchList& launches) {
  const auto for_call = [&](auto kernel) -> BiasGradientKernel {
    kernel.sum = sum;
    return {kernel};
  };
  if (suits_sm90(problem, launches.target)) return for_call(sm90::bias_gradient_kernel(problem));
  return for_call(sm80::bias_gradient_kernel(problem, launches.target));
}

std::variant<SideKernel, sm80::PrepareKernel> choose_prepare(const BackwardKernel& kernel,
                                                             const Problem& problem,
                                                             const Target& target) {
  using enum SideKernel::Side;
  if (problem.dtype == DType::float32)
    return std::get<sm80::BackwardKernel>(kernel.config).prepare();
  const auto side = may_load_blind_queries(problem) ? prepare_and_mark : prepare;
  return side_kernel(side, kernel.geometry(), problem, target);
}

SideKernel choose_finish(const BackwardKernel& kernel, const Problem& problem,
                         const Target& target) {
  return side_kernel(SideKernel::Side::finish, kernel.geometry(), problem, target);
}

}  // namespace ioattn::cuda
