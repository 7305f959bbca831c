// Compiles what the Hopper family's tile table can choose.
#include "compile.h"
#include "cuda/sm90/tiles.h"

namespace ioattn::cuda {
namespace {

/// At lengths on either side of the table's thresholds.
void add(std::vector<Problem>& problems, DType dtype, int dim, int v_dim,
         const std::vector<Option>& options = {}) {
  for (const int length : {64, 1 << 20})
    problems.emplace_back(problem_of(dtype, length, dim, v_dim, options)).heads = 32;
}

/// Each tile shape, at its narrowest and its widest.
std::vector<Problem> plain_problems() {
  std::vector<Problem> all;
  for (int dim = 16; dim <= 256; dim += 16) {
    if (dim % 64 <= 16 || compiles_everything()) add(all, DType::bfloat16, dim, dim);
  }
  for (const int dim : {64, 128, 256}) add(all, DType::float16, dim, dim);
  for (const int dim : {72, 128})
    all.emplace_back(problem_of(DType::bfloat16, 150, dim, dim, {})).heads = dim == 72 ? 1024 : 1;
  add(all, DType::bfloat16, 192, 128);
  add(all, DType::bfloat16, 16, 256);
  add(all, DType::bfloat16, 512, 512);
  if (compiles_everything()) add(all, DType::float16, 320, 64);
  return all;
}

/// Each tile shape at its widest, where registers are scarcest.
std::vector<Problem> problems_with(const std::vector<std::vector<Option>>& choices,
                                   const std::vector<int>& dims = {64, 128, 192, 256}) {
  std::vector<Problem> all;
  for (const int dim : dims) {
    for (const auto& options : choices) add(all, DType::bfloat16, dim, dim, options);
  }
  return all;
}

std::vector<Problem> problems_with_features() {
  std::vector<std::vector<Option>> at_every_width = {{dropout, block_mask}, {bias}};
  if (compiles_everything()) at_every_width.insert(at_every_width.end(), {{dropout}, {block_mask}});
  std::vector<Problem> all = problems_with(at_every_width);
  const std::vector<Problem> narrow = problems_with(
      {{padding_mask}, {window, sinks}, {float32_bias}, {unaligned_bias}, {alibi}, {softcap}},
      {64, 128});
  all.insert(all.end(), narrow.begin(), narrow.end());
  return all;
}

std::vector<Problem> problems_with_everything() {
  return problems_with({{everything}}, {64, 128, 192, 256, 512});
}

std::vector<KernelSource> forward_sources(const std::vector<Problem>& problems) {
  KernelSet<sm90::ForwardKernel> kernels;
  for (const Problem& problem : problems) kernels.insert(sm90::forward_kernel(problem, 132));
  return sources_of(kernels);
}

std::vector<KernelSource> backward_sources(const std::vector<Problem>& problems) {
  KernelSet<sm90::BackwardKernel> kernels;
  for (const Problem& problem : problems) kernels.insert(sm90::backward_kernel(problem));
  return sources_of(kernels);
}

TEST(TileTable, HopperForwardCompilesCleanly) {
  expect_clean(forward_sources(plain_problems()), kSm90Plain);
  expect_clean(forward_sources(problems_with_features()), kSm90ForwardOptions);
  expect_clean(forward_sources(problems_with_everything()), kSm90ForwardEveryOption);
}

TEST(TileTable, HopperBackwardCompilesCleanly) {
  expect_clean(backward_sources(plain_problems()), kSm90Plain);
  expect_clean(backward_sources(problems_with_features()), kSm90BackwardOptions);
  expect_clean(backward_sources(problems_with_everything()), kSm90BackwardEveryOption);
}

TEST(TileTable, HopperBiasGradientCompilesCleanly) {
  const auto sources = [](const std::vector<Problem>& problems) {
    KernelSet<sm90::BiasGradientKernel> kernels;
    for (const Problem& problem : problems) kernels.insert(sm90::bias_gradient_kernel(problem));
    return sources_of(kernels);
  };
  expect_clean(sources(problems_with({{bias}})), kSm90BiasGradient);
  expect_clean(sources(problems_with_everything()), kSm90BiasGradientEveryOption);
}

TEST(TileTable, HopperPackedWeightsCompileCleanly) {
  sm90::BiasGradientKernel kernel =
      sm90::bias_gradient_kernel(problem_of(DType::bfloat16, 64, 128, 128, {everything}));
  kernel.sum = SumOfScores::by_token;
  expect_clean({source_of(kernel)}, kSm90BiasGradientEveryOption);
}

}  // namespace
}  // namespace ioattn::cuda
