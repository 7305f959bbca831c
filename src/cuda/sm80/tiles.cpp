#include "cuda/sm80/tiles.h"

#include <array>
#include <bit>
#include <stdexcept>

#include "cuda/launch/options.h"
#include "cuda/launch/staging.h"

namespace ioattn::cuda::sm80 {
namespace {

constexpr int kWidest = 256;
constexpr int kNarrowest = 64;

// The fastest tiles come first, where registers and shared memory allow. The width is filled in
// later.
constexpr auto kForwardTiles = std::to_array<ForwardTile>({{.warps = 4, .bands = 2, .keys = 128},
                                                           {.warps = 4, .bands = 2, .keys = 64},
                                                           {.warps = 4, .bands = 2, .keys = 32},
                                                           {.warps = 4, .bands = 1, .keys = 64},
                                                           {.warps = 8, .bands = 1, .keys = 64},
                                                           {.warps = 4, .bands = 1, .keys = 32},
                                                           {.warps = 8, .bands = 1, .keys = 32},
                                                           {.warps = 4, .bands = 1, .keys = 16}});

constexpr auto kBackwardTiles =
    std::to_array<BackwardTile>({{.warps = 4, .bands = 2, .keys = 128, .queries = 32},
                                 {.warps = 8, .bands = 2, .keys = 128, .queries = 64},
                                 {.warps = 8, .bands = 2, .keys = 128, .queries = 32},
                                 {.warps = 8, .bands = 2, .keys = 64, .queries = 64},
                                 {.warps = 8, .bands = 1, .keys = 64, .queries = 64},
                                 {.warps = 8, .bands = 1, .keys = 64, .queries = 32},
                                 {.warps = 8, .bands = 1, .keys = 32, .queries = 64},
                                 {.warps = 4, .bands = 1, .keys = 32, .queries = 32}});

/// Keeps the first tile offered that fills a multiprocessor with warps, or else the first that
/// fits.
template <class Tile>
class Choice {
 public:
  Choice(const Build& build, const Target& target) : build_(build), target_(target) {}

  void offer(const Tile& tile, int registers) {
    const int blocks = target_.blocks_with(tile.shared_bytes(build_.traits.element));
    const bool fills = blocks * tile.warps >= kResidentWarps;
    const bool bands_fit = tile.bands == 1 || build_.method != Method::scalars;
    if (filled_ || blocks == 0 || registers > register_budget(build_) || !bands_fit) return;
    if (fills || !found()) tile_ = tile;
    filled_ = fills;
  }

  [[nodiscard]] bool found() const { return tile_.warps > 0; }
  [[nodiscard]] const Tile& tile() const { return tile_; }

 private:
  const Build& build_;
  const Target& target_;
  Tile tile_ = {};
  bool filled_ = false;
};

/// Calls offer_all(width, choice) from `width` down through the powers of two, until a tile fits.
template <class Tile, class OfferAll>
Tile widest_tile(int width, Build& build, const Target& target, OfferAll offer_all) {
  for (width = min(width, kWidest);; width = static_cast<int>(std::bit_ceil<u32>(width) / 2)) {
    Choice<Tile> choice(build, target);
    offer_all(width, choice);
    if (choice.found()) {
      // Slices are whole, so that dims which need as many share a kernel.
      for (int* dim : {&build.traits.dim, &build.traits.v_dim}) {
        if (*dim > width) *dim = round_up(*dim, width);
      }
      return choice.tile();
    }
    if (width <= kNarrowest) throw std::runtime_error("the GPU has too little shared memory");
  }
}

int bias_bytes(const Problem& problem) {
  return has_tiled_bias(problem) ? features_of(problem).bias : 0;
}

}  // namespace

int register_budget(const Build& build) {
  const Features& on = build.traits.features;
  const bool plain = on.dropout == 0 && !on.skips_cells() && !on.adds_to_scores();
  return (build.method == Method::halves ? 176 : 144) + (plain ? 16 : 0);
}

Build build_for(const Problem& problem, const Target& target, const KernelTraits& traits) {
  Method method = Method::halves;
  // A split operand loses its last bit. Only a score of several terms averages that out.
  if (problem.dtype == DType::float32)
    method = problem.allow_tf32 ? Method::tf32 : problem.dim > 4 ? Method::split : Method::scalars;
  if (target.architecture.code_path < 80 && problem.dtype != DType::float16)
    method = Method::scalars;
  return {target.architecture, traits, method};
}

ForwardKernel forward_kernel(const Problem& problem, const Target& target) {
  Build build = build_for(problem, target, traits_of(problem, 16));
  const KernelTraits& traits = build.traits;
  const auto offer_all = [&](int width, Choice<ForwardTile>& choice) {
    for (ForwardTile tile : kForwardTiles) {
      tile.width = width;
      tile.bias = bias_bytes(problem);
      choice.offer(tile, tile.bands * (min(traits.v_dim, width) + tile.keys) / 2);
    }
  };
  const auto tile =
      widest_tile<ForwardTile>(max(traits.dim, traits.v_dim), build, target, offer_all);
  return {build, tile};
}

BackwardKernel backward_kernel(const Problem& problem, const Target& target) {
  Build build = build_for(problem, target, backward_traits_of(problem, 16));
  const KernelTraits& traits = build.traits;
  const auto offer_all = [&](int width, Choice<BackwardTile>& choice) {
    for (BackwardTile tile : kBackwardTiles) {
      tile.width = width;
      tile.bias = bias_bytes(problem);
      for (tile.stages = tile.slices(traits) > 1 ? 1 : 2; tile.stages > 0; --tile.stages)
        choice.offer(tile, tile.bands * (width + tile.queries) / tile.sharers());
    }
  };
  const auto width = std::bit_ceil<u32>(max(max(traits.dim, traits.v_dim), kNarrowest));
  const auto tile = widest_tile<BackwardTile>(static_cast<int>(width), build, target, offer_all);
  return {build, tile, problem.deterministic ? 1 : 0};
}

BiasGradientKernel bias_gradient_kernel(const Problem& problem, const Target& target) {
  return {build_for(problem, target, bias_gradient_traits_of(problem, BiasGradientTile::kWidth))};
}

}  // namespace ioattn::cuda::sm80
