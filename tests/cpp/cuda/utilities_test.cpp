// Compiles the kernels that the families share.
#include "compile.h"
#include "cuda/utility.h"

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

TEST(TileTable, SideKernelsCompileCleanly) {
  using Side = SideKernel::Side;
  std::set<SideKernel> kernels;
  for (const Side side : {Side::prepare, Side::finish}) {
    for (const auto& [queries, width] : {std::pair{128, 64}, {64, 128}, {64, 256}})
      kernels.insert({side, Architecture::of(kHopper), Element::bf16, queries, width});
    for (const Architecture architecture : architectures()) {
      for (const Element element : kElements) {
        if (side == Side::finish || element != Element::fp32)
          kernels.insert({side, architecture, element, 32, 512});
      }
    }
  }
  expect_clean(sources_of(kernels));
}

TEST(TileTable, UtilitiesCompileCleanly) {
  std::set<UtilityKernel> kernels;
  for (const Architecture architecture : architectures()) {
    for (const int bytes : {1, 2, 4}) kernels.insert({Utility::copy, architecture, bytes});
    for (const Utility utility : {Utility::dropout_mask, Utility::summarize, Utility::order_strips,
                                  Utility::pack_tiles, Utility::pack_mask, Utility::upload}) {
      kernels.insert({utility, architecture});
    }
    for (const Utility utility : {Utility::reduce, Utility::merge, Utility::merge_backward}) {
      for (const Element element : kElements)
        kernels.insert({utility, architecture, static_cast<int>(element)});
    }
  }
  expect_clean(sources_of(kernels));
}

}  // namespace
}  // namespace ioattn::cuda
