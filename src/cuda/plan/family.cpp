#include "cuda/plan/family.h"

#include "cuda/decode/work_tiles.h"
#include "cuda/launch/options.h"
#include "cuda/launch/staging.h"
#include "cuda/launch/unseen_keys.h"
#include "cuda/sm80/tiles.h"
#include "cuda/sm90/division.h"
#include "cuda/sm90/tiles.h"

namespace ioattn::cuda {
namespace {

/// The sm80 kernels serve all else.
bool suits_sm90(const Problem& problem, const Target& target) {
  return target.has_hopper_family && size_of(problem.dtype) == 2 &&
         max(problem.dim, problem.v_dim) <= 256;
}

SideKernel side_kernel(SideKernel::Side side, const Geometry& geometry, const Problem& problem,
                       const Target& target) {
  return {.side = side,
          .architecture = target.architecture,
          .element = element_of(problem.dtype),
          .queries = geometry.queries,
          .width = geometry.dq_width};
}

}  // namespace

bool suits_decoding(const Problem& problem) {
  // With fewer keys, the launches before and after cost more than they gain.
  const i64 sequences = problem.sequences.packed() ? max(problem.sequences.count, 1) : 1;
  const bool many_keys = problem.keys >= 256 * sequences;
  // Packed queries may all be one sequence's.
  const bool few_queries = problem.queries <= max<i64>(16, 4 * sequences);
  // The other families skip hidden blocks sooner, and do so for each head.
  const bool sparse =
      problem.block_mask.on() || (problem.mask.head_stride != 0 && problem.group() > 1);
  return few_queries && many_keys && !sparse;
}

CacheKernel choose_with_cache(const Problem& problem, const decode::Caches& caches,
                              const Target& target) {
  const bool aligned = in_whole_vecs(caches.k) && in_whole_vecs(caches.v);
  const i64 rows = i64{decode::has_single_tokens(problem) ? 1 : problem.queries} * problem.group();
  // With batch_invariant, no size may enter the choice.
  const bool many_rows = problem.batch_invariant || rows > kWarpRows;
  if (many_rows && aligned && suits_sm90(problem, target) && prefill::serves(features_of(problem)))
    return {prefill::kernel_of(problem)};
  return {decode::kernel_of(problem, target, aligned, many_rows)};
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

Division divide(const BackwardKernel& kernel, const Problem& problem, const Gpu& gpu) {
  const Geometry geometry = kernel.geometry();
  const int blocks = max(gpu.multiprocessors * geometry.resident / geometry.cluster_size, 1);
  if (std::holds_alternative<sm80::BackwardKernel>(kernel.config)) return {.blocks = blocks};
  return sm90::divide_backward(problem, blocks);
}

}  // namespace ioattn::cuda
