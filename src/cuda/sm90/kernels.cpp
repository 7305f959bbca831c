#include "cuda/sm90/kernels.h"

namespace ioattn::cuda::sm90 {

KernelSource instance(const std::string& folder, const KernelTraits& traits,
                      const std::string& function, const char* params,
                      const std::string& more_arguments, int threads) {
  KernelSource source = source_of(Stub{.header = folder + "/" + function + ".cuh",
                                       .scope = "ioattn::cuda::" + folder,
                                       .function = function,
                                       .template_arguments = to_source(traits) + more_arguments,
                                       .params = params,
                                       .threads = threads,
                                       .resident = 1,
                                       .architecture = Architecture::of(kHopper),
                                       .definitions = definitions_of(traits)});
  // The suffix enables the instructions that only this architecture has.
  source.architecture += "a";
  return source;
}

KernelSource source_of(const ForwardKernel& kernel) {
  const ForwardTile& t = kernel.tile;
  const std::string tile = to_source("ForwardTile", t);
  return instance("sm90", kernel.traits, "forward", "ForwardParams", ", " + tile, t.threads());
}

KernelSource source_of(const BackwardKernel& kernel) {
  const BackwardTile& t = kernel.tile;
  const std::string tile = to_source("BackwardTile", t);
  return instance("sm90", kernel.traits, "backward", "BackwardParams", ", " + tile,
                  BackwardTile::threads());
}

KernelSource source_of(const BiasGradientKernel& kernel) {
  return instance("sm90", kernel.traits, "bias_gradient", "BiasGradientParams",
                  ", " + to_source(kernel.sum), BiasGradientTile::kThreads);
}

}  // namespace ioattn::cuda::sm90
