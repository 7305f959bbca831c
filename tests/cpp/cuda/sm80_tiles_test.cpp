// Checks and compiles what the mma family's tile table can choose, for each known architecture.
#include "compile.h"
#include "cuda/sm80/tiles.h"

namespace ioattn::cuda::sm80 {
namespace {

void tf32(Problem& p) { p.allow_tf32 = true; }
void deterministic(Problem& p) { p.deterministic = true; }

/// Calls visit(problem, target) for each dtype and architecture.
template <class Visit>
void for_each_case(const std::vector<std::pair<int, int>>& dims,
                   const std::vector<std::vector<Option>>& choices, Visit visit) {
  for (const auto& [dim, v_dim] : dims) {
    for (const auto& options : choices) {
      for (const DType dtype : {DType::bfloat16, DType::float32, DType::float16}) {
        for (const Target& target : known_targets())
          visit(problem_of(dtype, 4096, dim, v_dim, options), target);
      }
    }
  }
}

/// The method, and whether it is Turing's.
std::string path_of(const Build& build) {
  return to_source("path", std::array{build.architecture.code_path >= 80 ? 1 : 0,
                                      static_cast<int>(build.method)});
}

/// Keeps a kernel if it is the first with its architecture, its path, or its tile shape.
class Sample {
 public:
  template <class Kernel>
  void offer(const Kernel& kernel, const std::string& shape) {
    const KernelSource source = source_of(kernel);
    bool is_new = compiles_everything() && seen_.insert(source.text + source.architecture).second;
    for (const std::string& trait : {source.architecture, path_of(kernel.build), shape})
      is_new |= seen_.insert(source.name + trait).second;
    if (is_new) sources.push_back(budgeted(kernel, kSm80Plain));
  }

  std::vector<BudgetedSource> sources;

 private:
  std::set<std::string> seen_;
};

TEST(TileTable, MmaTilesFitEveryArchitecture) {
  std::vector<std::pair<int, int>> dims;
  for (int dim = 16; dim <= kMaxHeadDim; dim += 16) {
    for (const int v_dim : {16, 128, 300, dim}) dims.emplace_back(dim, v_dim);
  }
  for_each_case(dims, {{}, {tf32}, {everything}}, [](const Problem& p, const Target& target) {
    const Element element = element_of(p.dtype);
    const ForwardKernel forward = forward_kernel(p, target);
    const BackwardKernel backward = backward_kernel(p, target);
    EXPECT_LE(forward.tile.shared_bytes(element), target.shared_bytes);
    EXPECT_LE(backward.tile.shared_bytes(element), target.shared_bytes);
    EXPECT_LE(BiasGradientTile::shared_bytes(element), target.shared_bytes);
    EXPECT_GE(forward.tile.slices(forward.build.traits) * forward.tile.width, p.v_dim);
    EXPECT_GE(backward.geometry().width, max(p.dim, p.v_dim));
    EXPECT_EQ(backward.tile.dq_columns() % 16, 0);
  });
}

TEST(TileTable, MmaKernelsCompileCleanly) {
  std::vector<std::pair<int, int>> dims = {{64, 64}, {128, 128}, {256, 256}, {512, 512}};
  if (compiles_everything()) dims.insert(dims.end(), {{16, 16}, {96, 96}, {192, 128}, {24, 320}});
  Sample sample;
  for_each_case(dims, {{}, {tf32}}, [&](const Problem& p, const Target& target) {
    const ForwardKernel forward = forward_kernel(p, target);
    const BackwardKernel backward = backward_kernel(p, target);
    const ForwardTile& f = forward.tile;
    const BackwardTile& b = backward.tile;
    const int sliced = p.dim > b.width ? 1 : 0;
    sample.offer(forward, to_source("tile", std::array{f.warps, f.bands, f.keys}));
    sample.offer(backward,
                 to_source("tile", std::array{b.warps, b.bands, b.keys, b.queries, sliced}));
  });
  expect_clean(sample.sources);
}

TEST(TileTable, MmaKernelsCompileWithEveryOption) {
  std::set<std::string> seen;
  std::vector<BudgetedSource> sources;
  const auto add = [&](const Problem& p, const Target& target) {
    const ForwardKernel forward = forward_kernel(p, target);
    const std::string path = path_of(forward.build);
    if (p.allow_tf32 && forward.build.method != Method::tf32) return;
    if (!seen.insert(path).second && !compiles_everything()) return;
    sources.insert(sources.end(), {budgeted(forward, kSm80EveryOption),
                                   budgeted(backward_kernel(p, target), kSm80EveryOption),
                                   budgeted(bias_gradient_kernel(p, target), kSm80EveryOption)});
  };
  for_each_case({{128, 128}, {64, 64}, {256, 256}, {512, 512}},
                {{everything, deterministic}, {everything, tf32}}, add);
  expect_clean(sources);
}

}  // namespace
}  // namespace ioattn::cuda::sm80
