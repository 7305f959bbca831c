// Compiles the prefill kernel. Its source asserts that each tile fits into shared memory.
#include "compile.h"
#include "cuda/prefill/kernel.h"

namespace ioattn::cuda::prefill {
namespace {

/// CI's sample has each number of warp groups, a wide 8-bit tile, a cluster and a latent cache.
TEST(TileTable, PrefillKernelsCompileCleanly) {
  KernelSet<Kernel> kernels;
  const auto add = [&](int dim, int v_dim, DType stored, const std::vector<Option>& options = {}) {
    const DType dtype = stored == DType::float16 ? stored : DType::bfloat16;
    Problem problem = problem_of(dtype, 4096, dim, v_dim, options);
    problem.kv_dtype = stored;
    problem.latent = v_dim < dim;
    kernels.insert(kernel_of(problem));
  };
  add(128, 128, DType::bfloat16);
  add(64, 64, DType::float16);
  add(256, 256, DType::float8_e4m3);
  add(512, 512, DType::bfloat16);
  add(576, 512, DType::bfloat16);
  if (compiles_everything()) {
    for (const auto& [dim, v_dim] : {std::pair{16, 16},
                                     {64, 64},
                                     {80, 80},
                                     {128, 128},
                                     {64, 256},
                                     {192, 128},
                                     {192, 192},
                                     {256, 256},
                                     {288, 256},
                                     {64, 512},
                                     {512, 512},
                                     {576, 512}}) {
      for (const DType stored : {DType::bfloat16, DType::float8_e4m3}) {
        add(dim, v_dim, stored);
        add(dim, v_dim, stored, {softcap, alibi});
      }
    }
  }
  std::vector<BudgetedSource> sources;
  sources.reserve(kernels.size());
  for (const Kernel& kernel : kernels) {
    const bool four = kernel.tile.threads() == 4 * sm90::kGroupThreads;
    sources.push_back({source_of(kernel), four ? kPrefillFourGroups : kPrefillThreeGroups});
  }
  expect_clean(sources);
}

}  // namespace
}  // namespace ioattn::cuda::prefill
