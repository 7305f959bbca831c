// Compiles the Hopper kernels whose MMAs take 8 bits.
#include "compile.h"
#include "cuda/prefill/kernel.h"
#include "cuda/sm90/eight_bits.h"
#include "cuda/sm90/tiles.h"

namespace ioattn::cuda {
namespace {

Problem in_8_bits(int dim, const std::vector<Option>& options = {}) {
  Problem problem = problem_of(DType::bfloat16, 1 << 20, dim, dim, options);
  problem.heads = 32;
  problem.q_has_8_bits = true;
  problem.kv_dtype = DType::float8_e4m3;
  return problem;
}

void quantised(Problem& p) { p.allow_fp8 = true; }

KernelSource forward_source(const Problem& problem) {
  return source_of(sm90::forward_kernel(problem, 132));
}

TEST(TileTable, EightBitKernelsCompileCleanly) {
  expect_clean({forward_source(in_8_bits(256))}, kSm90Plain);
  expect_clean({forward_source(in_8_bits(128)), forward_source(in_8_bits(128, {quantised})),
                source_of(prefill::kernel_of(in_8_bits(128)))},
               kFloat8ThreeGroups);
  expect_clean({forward_source(in_8_bits(128, {everything}))}, kFloat8EveryOption);
}

TEST(TileTable, QuantisingCompilesCleanly) {
  using enum sm90::QuantiseKernel::Stage;
  const KernelSet<sm90::QuantiseKernel> kernels = {{average_keys, Element::bf16, 128},
                                                   {quantise, Element::bf16, 128},
                                                   {quantise, Element::fp16, 256}};
  expect_clean(sources_of(kernels), kUtilities);
}

}  // namespace
}  // namespace ioattn::cuda
