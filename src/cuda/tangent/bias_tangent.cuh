// The tangent of the bias's gradient, which is summed as common/bias_gradient.cuh sums the
// gradient.
#pragma once

#include "cuda/common/bias_gradient.cuh"
#include "cuda/tangent/terms.cuh"

namespace ioattn::cuda::tangent {

template <KernelTraits kTraits, Method kMethod, Tile kTile>
class BiasTerms {
 public:
  static constexpr int kSize = kTile.columns;
  static_assert(kTile.rows() == kSize && kTile.sliced != 0);

  struct Shared {
    Operands<kTraits, kMethod, kTile>::Shared operands;
    SharedBiasTile<kSize> bias_tiles[kTile.warps];
  };
  static_assert(sizeof(Shared) == kTile.shared_bytes(kTraits.element));

  IOATTN_DEVICE BiasTerms(const BiasParams& p, Shared& shared)
      : p_(p), operands_(p.inputs, p.group, shared.operands) {
    if constexpr (kTraits.features.dropout != 0) seed_ = uniform_key(p.dropout);
  }

  IOATTN_DEVICE void add_to(Accumulator<kSize>& sums, const WarpTile<false>& tile, int masks,
                            const SharedBiasTile<kSize>& bias) {
    QueryNumbers own[2] = {};
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      const int query = tile.query + ptx::warp() * kWarpRows + thread_row(r);
      const char* from = p_.inputs.numbers.at(tile.sequence, query, tile.head);
      if (query < tile.sequence.visibility.queries)
        own[r] = *reinterpret_cast<const QueryNumbers*>(from);
    }
    const auto numbers = [&](int r, int) -> const QueryNumbers& { return own[r]; };
    Terms<kTraits, kMethod, kTile> terms(p_, p_.inputs, tile, masks);
    terms.multiply(operands_, 0);
    terms.weigh(p_.masks, numbers, bias);
    float unused[2] = {};
    terms.differentiate(numbers, seed_, unused);
    sums.add(terms.values[0]);
  }

 private:
  const BiasParams& p_;
  Operands<kTraits, kMethod, kTile> operands_;
  rules::DropoutKey seed_;
};

template <KernelTraits kTraits, Method kMethod, Tile kTile>
IOATTN_DEVICE void bias_tangent(const BiasParams& p) {
  using OwnTerms = BiasTerms<kTraits, kMethod, kTile>;
  auto& shared = ptx::shared_memory<typename OwnTerms::Shared>();
  const int warp = ptx::warp();
  BiasGradientWarp<kTraits, kTile.columns, false, OwnTerms>(p, {p, shared}, shared.bias_tiles[warp],
                                                            warp)
      .run();
}

}  // namespace ioattn::cuda::tangent
