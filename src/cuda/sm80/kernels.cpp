#include "cuda/sm80/kernels.h"

namespace ioattn::cuda::sm80 {
namespace {

std::string method_source(Method method) { return to_source("sm80::Method", method); }

KernelSource instance(const Build& build, const std::string& function, const char* params,
                      const std::string& more_arguments, int threads) {
  return source_of(Stub{.header = "sm80/" + function + ".cuh",
                        .scope = "ioattn::cuda::sm80",
                        .function = function,
                        .template_arguments = template_arguments_of(build) + more_arguments,
                        .params = params,
                        .threads = threads,
                        .resident = 1,
                        .architecture = build.architecture,
                        .definitions = definitions_of(build.traits)});
}

}  // namespace

std::string template_arguments_of(const Build& build) {
  return to_source(build.traits) + ", " + method_source(build.method);
}

KernelSource source_of(const ForwardKernel& kernel) {
  const ForwardTile& t = kernel.tile;
  const std::string tile = to_source("ForwardTile", t);
  return instance(kernel.build, "forward", "ForwardParams", ", " + tile, t.threads());
}

KernelSource source_of(const PrepareKernel& kernel) {
  return source_of(Stub{.header = "sm80/prepare.cuh",
                        .scope = "ioattn::cuda::sm80",
                        .function = "prepare",
                        .template_arguments = method_source(kernel.method) + ", " +
                                              std::to_string(kernel.queries) + ", " +
                                              std::to_string(kernel.width),
                        .params = "PrepareParams",
                        .threads = kSideThreads,
                        .architecture = kernel.architecture});
}

KernelSource source_of(const BackwardKernel& kernel) {
  const BackwardTile& t = kernel.tile;
  const std::string tile = to_source("BackwardTile", t);
  return instance(kernel.build, "backward", "BackwardParams",
                  ", " + tile + (kernel.ordered != 0 ? ", true" : ", false"), t.threads());
}

KernelSource source_of(const BiasGradientKernel& kernel) {
  return instance(kernel.build, "bias_gradient", "BiasGradientParams", ", " + to_source(kernel.sum),
                  BiasGradientTile::kThreads);
}

}  // namespace ioattn::cuda::sm80
