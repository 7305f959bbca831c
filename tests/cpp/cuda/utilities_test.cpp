// Compiles the kernels that the families share.
#include "compile.h"
#include "cuda/sm80/tiles.h"
#include "cuda/sm90/tiles.h"

namespace ioattn::cuda {
namespace {

constexpr std::array kElements = {Element::fp16, Element::bf16, Element::fp32};

/// The oldest code path has the fewest instructions to compile to.
std::vector<Architecture> architectures() {
  if (!compiles_everything()) return {Architecture::of(75)};
  std::vector<Architecture> all;
  for (const Target& target : known_targets()) all.push_back(target.architecture);
  return all;
}

/// In each shape that either family's table asks for.
TEST(TileTable, SideKernelsCompileCleanly) {
  using Side = SideKernel::Side;
  std::set<std::pair<int, int>> shapes;
  KernelSet<SideKernel> kernels;
  KernelSet<sm80::PrepareKernel> for_float32;
  const auto add = [&](const Geometry& tile, Architecture architecture, Element element) {
    if (!shapes.emplace(tile.queries, tile.width).second && !compiles_everything()) return;
    for (const Side side : {Side::prepare, Side::prepare_and_mark, Side::finish}) {
      if (side == Side::finish || element != Element::fp32)
        kernels.insert({side, architecture, element, tile.queries, tile.width});
    }
  };
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::float32}) {
    if (dtype == DType::float32) shapes.clear();
    for (const int dim : {64, 128, 256, 320, 512}) {
      const Problem problem = problem_of(dtype, 4096, dim, dim, {});
      const Element element = element_of(dtype);
      if (element != Element::fp32 && dim <= 256)
        add(sm90::backward_kernel(problem).geometry(), Architecture::of(kHopper), element);
      for (const Target& target : known_targets()) {
        const sm80::BackwardKernel kernel = sm80::backward_kernel(problem, target);
        add(kernel.geometry(), target.architecture, element);
        if (element == Element::fp32 &&
            (compiles_everything() || (dim == 64 && target.architecture.number < 86)))
          for_float32.insert(kernel.prepare());
      }
    }
  }
  expect_clean(sources_of(kernels), kUtilities);
  expect_clean(sources_of(for_float32), kPrepareFloat32);
}

TEST(TileTable, UtilitiesCompileCleanly) {
  KernelSet<UtilityKernel> kernels;
  for (const Architecture architecture : architectures()) {
    for (const int bytes : {1, 2, 4}) kernels.insert({Utility::copy, architecture, bytes});
    for (const Utility utility :
         {Utility::dropout_mask, Utility::summarize, Utility::weigh_strips, Utility::order_strips,
          Utility::survey_offsets, Utility::pack_tiles, Utility::pack_mask, Utility::upload}) {
      kernels.insert({utility, architecture});
    }
    for (const Utility utility : {Utility::reduce, Utility::merge, Utility::merge_backward}) {
      for (const Element element : kElements)
        kernels.insert({utility, architecture, static_cast<int>(element)});
    }
    for (const Utility utility :
         {Utility::prepare_decoding, Utility::combine_splits, Utility::combine_rows}) {
      for (const Element element : kElements) {
        if (compiles_everything() || element == Element::bf16)
          kernels.insert({utility, architecture, static_cast<int>(element)});
      }
    }
  }
  for (const Element element : {Element::fp16, Element::bf16})
    kernels.insert({Utility::sum_splits, Architecture::of(kHopper), static_cast<int>(element)});
  expect_clean(sources_of(kernels), kUtilities);
}

}  // namespace
}  // namespace ioattn::cuda
