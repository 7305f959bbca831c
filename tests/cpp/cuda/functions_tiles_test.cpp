// Compiles users' functions into the kernels of every family.
#include "cuda/decode/kernel.h"
#include "cuda/launch/device_function.h"
#include "cuda/launch/utility.h"
#include "cuda/prefill/kernel.h"
#include "cuda/sm80/tiles.h"
#include "cuda/sm90/tiles.h"
#include "functions.h"

namespace ioattn::cuda {
namespace {

Problem problem_with(const Options& functions, int dim, const std::vector<Option>& options = {},
                     DType dtype = DType::bfloat16) {
  Problem problem = problem_of(dtype, 1 << 14, dim, dim, options);
  problem.heads = problem.kv_heads = 32;
  problem.kv_dtype = dtype;
  set_functions(problem, functions, true);
  return problem;
}

Options costly_functions() {
  return {.score_mod = costly_score_function(), .mask_mod = costly_mask_function()};
}

template <class Kernel>
KernelSource for_captured(Kernel kernel) {
  kernel.sum = SumOfScores::captured;
  return source_of(kernel);
}

/// The usual functions cost no more registers than the built-in options do.
TEST(TileTable, HopperCompilesFunctionsCleanly) {
  std::vector<BudgetedSource> kernels;
  for (const int dim : {64, 128}) {
    for (const Options& functions :
         {Options{.score_mod = softcap_function()}, Options{.score_mod = relative_table_function()},
          Options{.mask_mod = neighbourhood_function()}}) {
      const Problem problem = problem_with(functions, dim);
      kernels.push_back({source_of(sm90::forward_kernel(problem, 132)), kSm90ForwardOptions});
      kernels.push_back({source_of(sm90::backward_kernel(problem)), kSm90BackwardOptions});
    }
  }
  const Problem table = problem_with({.score_mod = relative_table_function()}, 128);
  kernels.push_back({for_captured(sm90::bias_gradient_kernel(table)), kSm90Plain});
  const Problem masked = problem_with({.mask_mod = neighbourhood_function()}, 128);
  kernels.push_back({source_of(prefill::kernel_of(masked)), kPrefillMaskMod});
  expect_clean(kernels);
}

TEST(TileTable, EveryFamilyCompilesCostlyFunctions) {
  const Problem problem = problem_with(costly_functions(), 128, {dropout, softcap});
  const Problem single = problem_with(costly_functions(), 64, {}, DType::float32);
  const Target turing = known_targets().front();
  expect_clean(
      {source_of(sm90::forward_kernel(problem, 132)), source_of(sm90::backward_kernel(problem)),
       for_captured(sm90::bias_gradient_kernel(problem)),
       source_of(sm80::forward_kernel(single, turing)),
       source_of(sm80::backward_kernel(single, turing)),
       for_captured(sm80::bias_gradient_kernel(single, turing)),
       source_of(decode::kernel_of(problem, turing, true, false))},
      kCostlyFunctions);
}

TEST(TileTable, KernelsAroundFunctionsCompileCleanly) {
  const Problem problem = problem_with(costly_functions(), 64);
  const int score = DeviceFunction::of(*problem.score_mod).number;
  const int mask = DeviceFunction::of(*problem.mask_mod).number;
  const Architecture oldest = Architecture::of(75);
  const KernelSet<UtilityKernel> kernels = {{Utility::round_sums, oldest},
                                            {Utility::tabulate, oldest, 0, score},
                                            {Utility::tabulate_backward, oldest, 0, score},
                                            {Utility::bound_columns, oldest, 0, mask},
                                            {Utility::bound_columns, oldest, 1, mask},
                                            {Utility::bound_keys, oldest, 0, mask},
                                            {Utility::classify, oldest, 0, mask},
                                            {Utility::classify, oldest, 1, mask},
                                            {Utility::classify_blocks, oldest, 0, mask}};
  expect_clean(sources_of(kernels), kUtilities);
}

TEST(DeviceFunction, HoldsNoNumberOrExtentOfTheUsers) {
  const auto source_with = [](double gain, std::int64_t period, std::int64_t extent) {
    const ConstTensor table = captured(DType::float32, {extent});
    const auto body = [&](const Value& s, const Value&, const Value&, const Value& i,
                          const Value& j) { return s * gain + at(table, {(i + j) % period}); };
    const Problem problem = problem_with({.score_mod = score_function(body)}, 64);
    return source_of(sm90::forward_kernel(problem, 132)).text;
  };
  EXPECT_EQ(source_with(1.25, 977, 1000), source_with(-3.5, 12345, 20000));
}

}  // namespace
}  // namespace ioattn::cuda
