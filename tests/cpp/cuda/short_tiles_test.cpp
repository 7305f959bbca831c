// Checks which calls take the kernels for short sequences, and compiles those.
#include "compile.h"
#include "cuda/sm80/short_kernels.h"

namespace ioattn::cuda::sm80 {
namespace {

Problem packed_problem(int tokens, int count) {
  static const int kOffset = 0;
  Problem problem = problem_of(DType::bfloat16, tokens, 64, 64, {});
  problem.heads = problem.kv_heads = 64;
  problem.sequences.count = count;
  problem.sequences.query_offsets = problem.sequences.key_offsets = {&kOffset};
  return problem;
}

TEST(TileTable, ShortSequencesTakeTheSmallestTileThatHoldsThem) {
  const Target target = known_targets().back();
  const auto sizes = [&](const Problem& problem) {
    std::vector<int> forward;
    std::vector<int> backward;
    for (const auto& kernel : short_forward_kernels(problem, target))
      forward.push_back(kernel.tile.keys);
    for (const auto& kernel : short_backward_kernels(problem, target, false))
      backward.push_back(kernel.tile.keys);
    EXPECT_EQ(forward, backward);
    return forward;
  };
  const auto of_length = [&](int length, int dim = 64) {
    return sizes(problem_of(DType::bfloat16, length, dim, dim, {}));
  };
  EXPECT_EQ(of_length(1), std::vector{16});
  EXPECT_EQ(of_length(17), std::vector{32});
  EXPECT_EQ(of_length(64, 128), std::vector{64});
  EXPECT_TRUE(of_length(65).empty());
  EXPECT_TRUE(of_length(16, 136).empty());
  EXPECT_EQ(sizes(packed_problem(4096, 100)), (std::vector{64, 32, 16}));
  EXPECT_TRUE(sizes(packed_problem(4096, 5)).empty());
  EXPECT_TRUE(sizes(packed_problem(1 << 20, 100)).empty());
}

TEST(TileTable, AFewLargeGroupsAreSplitInsteadOfShort) {
  const auto is_short = [](int batch, int group) {
    Problem problem = problem_of(DType::bfloat16, 64, 64, 64, {});
    problem.batch = problem.sequences.count = batch;
    problem.heads = group;
    problem.kv_heads = 1;
    return !short_backward_kernels(problem, known_targets().back(), false).empty();
  };
  EXPECT_TRUE(is_short(2, 4));
  EXPECT_FALSE(is_short(2, 64));
  EXPECT_TRUE(is_short(256, 64));
}

TEST(TileTable, ShortKernelsCompileCleanly) {
  std::vector<BudgetedSource> sources;
  const auto add = [&](const Problem& problem, const Target& target, const SpillBudgets& budgets) {
    for (const auto& kernel : short_forward_kernels(problem, target))
      sources.push_back(budgeted(kernel, budgets));
    for (const auto& kernel : short_backward_kernels(problem, target, problem.changes.bias.on()))
      sources.push_back(budgeted(kernel, budgets));
  };
  const Target newest = known_targets().back();
  add(problem_of(DType::bfloat16, 16, 64, 64, {}), newest, kSm80Plain);
  add(problem_of(DType::float16, 49, 32, 32, {everything}), known_targets().front(),
      kSm80EveryOption);
  if (compiles_everything()) {
    for (const Target& target : known_targets()) {
      add(packed_problem(4096, 100), target, kSm80Plain);
      for (const DType dtype : {DType::bfloat16, DType::float32}) {
        for (const int dim : {32, 128}) {
          add(problem_of(dtype, 32, dim, dim, {}), target, kSm80Plain);
          add(problem_of(dtype, 64, dim, dim, {everything}), target, kSm80EveryOption);
        }
      }
    }
  }
  expect_clean(sources);
}

}  // namespace
}  // namespace ioattn::cuda::sm80
