#include "cuda/sm80/launch.h"

namespace ioattn::cuda::sm80 {
namespace {

/// A forward or a backward kernel has a block for each slice of each tile.
template <class Kernel>
Launch shape_of(const Kernel& kernel, const Schedule& schedule) {
  const KernelTraits& traits = kernel.build.traits;
  const unsigned tiles = schedule.tiling.order.size();
  return {.blocks = tiles * kernel.tile.slices(traits),
          .threads = static_cast<unsigned>(kernel.tile.threads()),
          .shared_bytes = static_cast<unsigned>(kernel.tile.shared_bytes(traits.element))};
}

}  // namespace

Matrix matrix(const Array& tensor) {
  return {.rows = tensor.as_rows(), .row_bytes = tensor.columns * tensor.element_bytes};
}

BackwardParams backward_params(const CommonBackward& common, const Arrays& x) {
  return {common,         matrix(x.q),  matrix(x.k), matrix(x.v),
          matrix(x.dout), matrix(x.dk), matrix(x.dv)};
}

void add_launch(const ForwardKernel& kernel, const Problem& /*problem*/, const Arrays& arrays,
                const CommonForward& common, LaunchList& launches) {
  launches.add(kernel, shape_of(kernel, common.schedule), [=](const Relocator& to) {
    const Arrays x = to(arrays);
    return ForwardParams{to(common), matrix(x.q), matrix(x.k), matrix(x.v), matrix(x.out)};
  });
}

void add_launch(const BackwardKernel& kernel, const Problem& /*problem*/, const Arrays& arrays,
                const CommonBackward& common, LaunchList& launches) {
  launches.add(kernel, shape_of(kernel, common.schedule),
               [=](const Relocator& to) { return backward_params(to(common), to(arrays)); });
}

void add_launch(const BiasGradientKernel& kernel, const Problem& /*problem*/, const Arrays& arrays,
                const CommonBiasGradient& common, LaunchList& launches) {
  const int shared_bytes = BiasGradientTile::shared_bytes(kernel.build.traits.element);
  const Launch shape = {.blocks = common.work_tiles.blocks(),
                        .threads = BiasGradientTile::kThreads,
                        .shared_bytes = static_cast<unsigned>(shared_bytes)};
  launches.add(kernel, shape, [=](const Relocator& to) {
    const Arrays x = to(arrays);
    return BiasGradientParams{to(common), matrix(x.q), matrix(x.k), matrix(x.v), matrix(x.dout)};
  });
}

}  // namespace ioattn::cuda::sm80
