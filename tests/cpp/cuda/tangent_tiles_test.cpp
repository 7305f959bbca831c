// Checks the tiles of the kernels that differentiate along a direction, and compiles those.
#include "compile.h"
#include "cuda/tangent/kernel.h"
#include "functions.h"

namespace ioattn::cuda::tangent {
namespace {

constexpr std::array kResults = {Of::out, Of::out_tangent, Of::dq, Of::dk, Of::dv, Of::dbias};

TEST(TileTable, TangentTilesFitEveryArchitecture) {
  for (const Target& target : known_targets()) {
    for (const DType dtype : {DType::bfloat16, DType::float32}) {
      for (int dim = 16; dim <= kMaxHeadDim; dim += 16) {
        for (const Of of : kResults) {
          const auto [build, tile] = kernel_of(problem_of(dtype, 4096, dim, 64, {}), of, target);
          EXPECT_LE(tile.shared_bytes(build.traits.element), target.shared_bytes);
          EXPECT_TRUE(tile.sliced != 0 || tile.width >= dim);
        }
      }
    }
  }
}

TEST(TileTable, TangentKernelsCompileCleanly) {
  const Target hopper = {Architecture::of(kHopper), 227 << 10, true};
  const auto source = [](Of of, DType dtype, int dim, const std::vector<Option>& options,
                         const Target& target) {
    return source_of(kernel_of(problem_of(dtype, 4096, dim, dim, options), of, target));
  };
  std::vector<BudgetedSource> sources = {
      {source(Of::out, DType::bfloat16, 128, {}, hopper), kSm90Plain},
      {source(Of::dk, DType::bfloat16, 128, {}, hopper), kSm90Plain},
      {source(Of::out_tangent, DType::float16, 64, {everything}, hopper), kTangents},
      {source(Of::dbias, DType::float16, 64, {everything}, known_targets().front()), kTangents}};
  Problem modified = problem_of(DType::bfloat16, 4096, 64, 64, {});
  set_functions(modified, {.score_mod = costly_score_function()}, false);
  sources.push_back({source_of(kernel_of(modified, Of::dq, hopper)), kCostlyFunctions});
  if (compiles_everything()) {
    for (const Target& target : known_targets()) {
      for (const Of of : kResults) {
        for (const int dim : {64, 128, 512}) {
          sources.push_back({source(of, DType::float16, dim, {everything}, target), kTangents});
          sources.push_back({source(of, DType::float32, dim, {bias}, target), kTangents});
        }
      }
    }
  }
  expect_clean(sources);
}

}  // namespace
}  // namespace ioattn::cuda::tangent
