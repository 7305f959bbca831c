// Chooses the kernel family that serves a call. No other code tells the families apart.
#pragma once

#include <variant>

#include "cuda/prefill/kernel.h"
#include "cuda/sm80/launch.h"
#include "cuda/sm80/short_kernels.h"
#include "cuda/sm90/eight_bits.h"
#include "cuda/sm90/launch.h"

namespace ioattn::cuda {

/// Tells whether the decoding kernels serve a forward pass that has no cache. They serve all that
/// do.
bool suits_decoding(const Problem& problem, const Target& target);

/// Those kernels split the keys, and put a KV head's query heads into one tile. This tells whether
/// that repays their slower steps and their launches in a call with more queries.
bool gains_by_split_kv(const Problem& problem, const LaunchList& launches);

/// Tells whether a dense kernel multiplies the problem's dims in 8 bits. Otherwise the kernels for
/// a cache serve 8-bit inputs, by widening them.
bool has_8_bit_mma(const Problem& problem, const Target& target);

/// Tells whether the caller allows 16-bit inputs to be quantised, and that saves time.
bool gains_by_quantising(const Problem& problem, const Target& target);

/// Holds the kernel that attends to a cache.
struct CacheKernel {
  std::variant<prefill::Kernel, decode::Kernel> config;

  [[nodiscard]] decode::Shape shape() const {
    return std::visit([](const auto& kernel) { return kernel.shape(); }, config);
  }

  [[nodiscard]] bool takes_8_bit_queries() const {
    const auto* kernel = std::get_if<prefill::Kernel>(&config);
    return kernel != nullptr && kernel->tile.forward.eight_bits != 0;
  }

  void add_to(LaunchList& launches, const decode::AttendParams& attend,
              const decode::Caches& caches) const {
    std::visit([&](const auto& kernel) { add_launch(kernel, attend, caches, launches); }, config);
  }
};

CacheKernel choose_with_cache(Problem problem, const decode::Caches& caches, const Target& target);

/// Holds the main kernel of a pass, of either dense family.
template <class Sm90, class Sm80>
struct MainKernel {
  std::variant<Sm90, Sm80> config;

  [[nodiscard]] Geometry geometry() const {
    return std::visit([](const auto& kernel) { return kernel.geometry(); }, config);
  }

  template <class Common>
  void add_to(LaunchList& launches, const Problem& problem, const Arrays& arrays,
              const Common& common) const {
    std::visit([&](const auto& kernel) { add_launch(kernel, problem, arrays, common, launches); },
               config);
  }
};

using ForwardKernel = MainKernel<sm90::ForwardKernel, sm80::ForwardKernel>;
using BackwardKernel = MainKernel<sm90::BackwardKernel, sm80::BackwardKernel>;
using BiasGradientKernel = MainKernel<sm90::BiasGradientKernel, sm80::BiasGradientKernel>;

ForwardKernel choose_forward(const Problem& problem, const LaunchList& launches);
BackwardKernel choose_backward(const Problem& problem, const LaunchList& launches);
BiasGradientKernel choose_bias_gradient(const Problem& problem, SumOfScores sum,
                                        const LaunchList& launches);

/// Returns the preprocess kernel, which runs before `kernel`.
std::variant<SideKernel, sm80::PrepareKernel> choose_prepare(const BackwardKernel& kernel,
                                                             const Problem& problem,
                                                             const Target& target);

/// Returns the postprocess kernel, which runs after `kernel`.
SideKernel choose_finish(const BackwardKernel& kernel, const Problem& problem,
                         const Target& target);

}  // namespace ioattn::cuda
