// The warp-specialised kernel for the bias's gradient. Every role walks the same work tiles and
// steps, so they need no queue.
//
//   Warp      Role        Work
//   0         producer    one thread loads panels of Q and K, and then of dO and V
//   4 to 11   consumers   two groups of 64 queries compute S and dP, and sum dS
//
// The one pipeline's stage is full after 2 arrivals, one for each tile, and their bytes. It is
// empty after 8, one for each consumer warp.
#pragma once

#include "cuda/common/bias_gradient.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::sm90 {

struct BiasGradientShared : BiasGradientTile {
  static constexpr int kStages = 4;

  /// A stage holds one panel of Q and K, or of dO and V. Panel by panel, all head dims fit.
  SharedTile<kSize, kPanelColumns> of_queries[kStages];
  SharedTile<kSize, kPanelColumns> of_keys[kStages];
  SharedBiasTile<kSize> bias_tiles[kWarps];
  Pipeline<kStages> pipeline;

  IOATTN_DEVICE void init() { pipeline.init(2, kWarps); }
};

template <KernelTraits kTraits, SumOfScores kSum>
IOATTN_DEVICE void produce_for_bias_gradient(const BiasGradientParams& p,
                                             BiasGradientShared& shared) {
  PipelineState state(shared.pipeline);
  const auto load = [&](const MappedTensor& of_queries, const MappedTensor& of_keys, int dim,
                        const WarpTile<false>& tile) {
    const Origin queries = queries_in(of_queries, tile.sequence, tile.head).down(tile.query);
    const Origin keys = keys_in(of_keys, tile.sequence, tile.head / p.group).down(tile.key);
    IOATTN_NO_UNROLL for (int first = 0; first < dim; first += kPanelColumns) {
      const u32 stage = state.producer_acquire();
      shared.of_queries[stage].load(queries, state.full(), ptx::Eviction::normal(), 0, {first});
      shared.of_keys[stage].load(keys, state.full(), ptx::Eviction::normal(), 0, {first});
      state.advance();
    }
  };
  for_each_bias_work_tile<BiasGradientTile::kSize, kSum>(p, [&](const Index& work) {
    for_each_bias_step<kTraits.features, BiasGradientTile::kSize>(
        p, work, [&](const WarpTile<false>& tile, int) {
          load(p.q, p.k, kTraits.dim, tile);
          load(p.dout, p.v, kTraits.v_dim, tile);
        });
  });
}

template <KernelTraits kTraits>
class BiasGradientMma : BiasGradientTile {
 public:
  IOATTN_DEVICE BiasGradientMma(BiasGradientShared& shared, int warp)
      : shared_(shared), warp_(warp), started_(shared.pipeline), finished_(shared.pipeline) {}

  IOATTN_DEVICE void start(const WarpTile<false>&, Accumulator<kSize>& scores,
                           Accumulator<kSize>& dp) {
    if constexpr (kTraits.dim > kBlockColumns) {
      start_panels<kBlockColumns, true>(scores);
      start_panels<kTraits.dim - kBlockColumns, false>(dp);
      fence_operand(scores);
      finish(dp);
      scores.add(dp);
    } else {
      start_panels<kTraits.dim, true>(scores);
    }
    start_panels<kTraits.v_dim, (kTraits.dim > kBlockColumns)>(dp);
    fence_operand(scores);  // S was complete when dP's first panel released S's last.
  }

  IOATTN_DEVICE void finish(Accumulator<kSize>& dp) {
    wgmma_wait<0>(dp);
    finished_.consumer_release();
  }

 private:
  /// Each panel releases the one before, unless it is the `kFirst` in flight.
  template <int kDim, bool kFirst>
  IOATTN_DEVICE void start_panels(Accumulator<kSize>& result) {
    IOATTN_UNROLL for (int first = 0; first < kDim; first += kPanelColumns) {
      const u32 stage = started_.consumer_wait();
      started_.advance();
      start_mma<kTraits.element, kPanelColumns>(
          result, shared_.of_queries[stage].rows(warp_ / kGroupWarps * kGroupRows),
          shared_.of_keys[stage].rows(), first > 0);
      if (kFirst && first == 0) continue;
      wgmma_wait<1>();
      finished_.consumer_release();
    }
  }

  BiasGradientShared& shared_;
  int warp_;
  PipelineState<BiasGradientShared::kStages> started_;
  PipelineState<BiasGradientShared::kStages> finished_;
};

template <KernelTraits kTraits, SumOfScores kSum>
IOATTN_DEVICE void bias_gradient(const BiasGradientParams& p) {
  auto& shared = ptx::shared_memory<BiasGradientShared>();
  run_warp_specialized<Roles{BiasGradientTile::kGroups}>(
      shared,
      [&](int warp) {
        if (warp == 0) produce_for_bias_gradient<kTraits, kSum>(p, shared);
      },
      [&](int warp) {
        sum_scores<kTraits, BiasGradientTile::kSize, kSum>(
            p, BiasGradientMma<kTraits>(shared, warp), shared.bias_tiles[warp], warp);
      });
}

}  // namespace ioattn::cuda::sm90
