#include "cuda/sm90/launch.h"

#include "cuda/sm90/maps.h"

namespace ioattn::cuda::sm90 {

void add_launch(const ForwardKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonForward& common, LaunchList& launches) {
  const ForwardTile tile = kernel.tile;
  const int v_dim = problem.v_dim;
  const auto params = [=, bias = bias_rows(problem, common.scores.bias)](const Relocator& to) {
    return ForwardParams{to(common),
                         map_trimmed(to(arrays.q), kGroupRows),
                         map_trimmed(to(arrays.k), tile.keys),
                         map_trimmed(to(arrays.v), tile.keys),
                         map_trimmed(to(arrays.out), kWarpRows),
                         tile.holds_bias != 0 ? map_tensor(to(bias), kGroupRows) : MappedTensor{},
                         v_dim};
  };
  add_persistent(kernel, common.schedule.tiling.order.size(), tile.threads(), tile.blocks(), params,
                 launches);
}

void add_launch(const BackwardKernel& kernel, const Problem& problem, const Arrays& arrays,
                const CommonBackward& common, LaunchList& launches) {
  const BackwardTile tile = kernel.tile;
  const int record_bytes = statistics_bytes(kernel.traits.element, tile.queries);
  const auto params = [=, bias = bias_rows(problem, common.scores.bias)](const Relocator& to) {
    const QueryTiles& tiles = common.query_tiles;
    return BackwardParams{
        to(common),
        map_trimmed(to(arrays.q), tile.queries),
        map_trimmed(to(arrays.k), tile.keys()),
        map_trimmed(to(arrays.v), tile.keys()),
        map_trimmed(to(arrays.dout), tile.queries),
        map_tensor(to(arrays.dq), kWarpRows),
        map_tensor(to(arrays.dk), kWarpRows),
        map_tensor(to(arrays.dv), kWarpRows),
        tile.holds_bias != 0 ? map_tensor(to(bias), tile.queries) : MappedTensor{},
        record_map(to(tiles.statistics), tiles.tiling.order.size(), record_bytes)};
  };
  add_persistent(kernel, common.schedule.tiling.order.size(), BackwardTile::threads(),
                 tile.blocks(), params, launches);
}

void add_launch(const BiasGradientKernel& kernel, const Problem& /*problem*/, const Arrays& arrays,
                const CommonBiasGradient& common, LaunchList& launches) {
  const auto params = [=](const Relocator& to) {
    const auto map = [&](const Array& x) { return map_tensor(to(x), BiasGradientTile::kSize); };
    return BiasGradientParams{to(common), map(arrays.q), map(arrays.k), map(arrays.v),
                              map(arrays.dout)};
  };
  add_persistent(kernel, common.work_tiles.count.count(), BiasGradientTile::kThreads, 1, params,
                 launches);
}

}  // namespace ioattn::cuda::sm90
