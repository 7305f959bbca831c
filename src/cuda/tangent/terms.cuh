// Turns one tile of products into the weights of a kernel's sums, by the formulas of
// rules/tangents.h.
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/common/mask.cuh"
#include "cuda/common/scores.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/tangent/operands.cuh"
#include "rules/tangents.h"

namespace ioattn::cuda::tangent {

/// The tiles in `values` hold these in turn, where p is the weight and a digit marks a tangent:
///
///   Kernel          After weigh()             After differentiate()
///   out             p, (q.k)1                 p, p s1
///   out_tangent     p, (q.k)1, 2 and 12       p ((s - lse)1 (s - lse)2 + s12), p1, p2
///   dv              p, (q.k)1                 p1
///   dq, dk, dbias   p, (q.k)1, dO.v, dO.v1    dS1, dS
template <KernelTraits kTraits, Method kMethod, Tile kTile>
class Terms {
 public:
  static constexpr bool kKeyRows = kTile.keeps_keys();
  using OwnOperands = Operands<kTraits, kMethod, kTile>;
  using Scores = Accumulator<kTile.columns>;

  Scores values[kTile.products()];

  /// `block` places the block's tile, and `masks` holds flags of type Masks for it.
  IOATTN_DEVICE Terms(const Weighting& p, const Inputs& inputs, const WarpTile<kKeyRows>& block,
                      int masks)
      : p_(p), inputs_(inputs), block_(block), tile_(block), masks_(masks) {
    (kKeyRows ? tile_.key : tile_.query) += ptx::warp() * kWarpRows;
    const int end = block.query + (kKeyRows ? kTile.columns : kTile.rows());
    if (end > block.sequence.visibility.queries) masks_ |= kPositions;
  }

  /// Starts the products. Those of the tangents may run on under weigh()'s exponentials.
  IOATTN_DEVICE void multiply(OwnOperands& operands, int stage) {
    const auto keys = [&](int sums, QueryOperand q, KeyOperand k, bool add = false) {
      operands.template multiply<kTraits.dim>(values[sums], q, k, block_, stage, add);
    };
    keys(0, kQ, kK);
    keys(1, kQ1, kK);
    keys(1, kQ, kK1, true);
    if constexpr (kTile.of == Of::out_tangent) {
      keys(2, kQ2, kK);
      keys(2, kQ, kK2, true);
      keys(3, kQ1, kK2);
      keys(3, kQ2, kK1, true);
    } else if constexpr (kTile.has_dp()) {
      operands.template multiply<kTraits.v_dim>(values[2], kDout, kV, block_, stage);
      operands.template multiply<kTraits.v_dim>(values[3], kDout, kV1, block_, stage);
    }
  }

  /// numbers(r, c) gives the QueryNumbers of the thread's value at (r, c).
  template <class Numbers, class Bias = GlobalBias>
  IOATTN_DEVICE void weigh(const rules::SideMasks& masks, Numbers numbers, const Bias& bias = {}) {
    constexpr int kLaterProducts = kTile.of == Of::out_tangent ? 6 : kTile.products();
    Scores& scores = values[0];
    const auto hook = score_hook<kTraits>(p_, tile_);
    OwnOperands::template finish<kLaterProducts>(scores);
    hook.apply_options(scores, bias, [&](ScoreStage, const auto&) { squashed_ = scores; });
    if constexpr (kHasSlope) hook.score_mod().differentiate_twice(scores, slopes_, curvatures_);
    if constexpr (kOn.score_mod != 0) hook.score_mod().modify(scores);
    scores.for_each([&](float& x, int r, int c) {
      x = exact_exponent(x, p_.scores.scale, numbers(r, c).lse, numbers(r, c).lse_rest);
    });
    // Only these options can leave a query without weights in a tile that needs no mask.
    if (kOn.bias != 0 || kOn.score_mod != 0 || ptx::any_lane(masks_ != 0)) {
      scores.for_each([&](float& x, int r, int c) {
        if (numbers(r, c).has_weights == 0) x = -ptx::infinity();
      });
    }
    if (ptx::any_lane(masks_ != 0))
      hook.mask(scores, find_visible<kOn, kTile.columns>(masks, tile_, masks_));
    scores.for_each([](float& x, int, int) { x = ptx::exp2(x); });
    IOATTN_UNROLL for (Scores& each : values)
      OwnOperands::template finish<0>(each);
  }

  /// The output's kernels add each row's terms of the LSE's derivative to `totals`.
  template <class Numbers>
  IOATTN_DEVICE void differentiate(Numbers numbers, const rules::DropoutKey& seed,
                                   float (&totals)[2]) {
    KeepMask<kTile.columns, kKeyRows> kept;
    if constexpr (kOn.dropout != 0) kept.draw(p_.dropout, seed, tile_);
    const auto drop = [&](int first, int end) {
      IOATTN_UNROLL for (int i = first; i < end && kOn.dropout != 0; ++i)
        kept.drop(values[i]);
    };
    if constexpr (kTile.has_dp()) drop(2, 4);
    float sums[2] = {0, 0};
    IOATTN_UNROLL for (int column = 0; column < kTile.columns; column += 16) {
      Accumulator<16> of_second = bias_tangents(1, column);
      bias_tangents(0, column).for_each([&](float of_first, int r, int c) {
        const int own = column / 4 + c;
        sums[r] += differentiate_one(r, own, numbers(r, own), of_first, of_second.at(r, c));
      });
    }
    totals[0] += sums[0];
    totals[1] += sums[1];
    if constexpr (!kTile.has_dp()) drop(0, kTile.products());
  }

 private:
  static constexpr Features kOn = kTraits.features;
  static constexpr Element kElement = kTraits.element;
  static constexpr bool kHasSlope = (kOn.score_mod & Features::kHasSlope) != 0;

  [[nodiscard]] IOATTN_DEVICE Accumulator<16> bias_tangents(int direction, int column) const {
    const rules::Broadcast& tangent = inputs_.bias_tangents[direction];
    if (kOn.bias != 0 && (direction == 0 || kTile.of == Of::out_tangent) && tangent.on()) {
      const TileMap<kKeyRows> map(p_.sequences.positions, tile_);
      return read_bias<bias_element(kElement, kOn)>(tangent, map, column, map.lane());
    }
    Accumulator<16> zeros;
    zeros.fill(-0.0F);  // Unlike adding 0, adding this is free.
    return zeros;
  }

  IOATTN_DEVICE rules::ScoreStages<float> stages_at(int r, int c) {
    rules::ScoreStages<float> stages = {{1, 0}, {1, 0}};
    if constexpr (kOn.softcap != 0)
      stages.softcap = rules::slopes_of<Math<kElement>>(p_.scores.softcap, squashed_.at(r, c));
    if constexpr (kHasSlope) stages.score_mod = {slopes_.at(r, c), curvatures_.at(r, c)};
    return stages;
  }

  /// Returns the score's term of the LSE's derivative.
  IOATTN_DEVICE float differentiate_one(int r, int c, const QueryNumbers& query, float bias_1,
                                        float bias_2) {
    const auto at = [&](int i) -> float& { return values[i].at(r, c); };
    const float weight = at(0);
    // A hidden score's tangents may be NaN.
    const auto set = [&](int i, float x) { return at(i) = weight == 0 ? 0 : x; };
    const rules::ScoreStages<float> stages = stages_at(r, c);
    const auto first = stages.tangent(at(1) * inputs_.scale, bias_1);
    const float centred = first.score - query.lse_tangents[0];
    if constexpr (kTile.of == Of::out) {
      return set(1, weight * first.score);
    } else if constexpr (kTile.of == Of::out_tangent) {
      const auto second = stages.tangent(at(2) * inputs_.scale, bias_2);
      const float other = second.score - query.lse_tangents[1];
      const float curved = stages.second_tangent(first, second, at(3) * inputs_.scale);
      set(1, weight * centred);
      set(2, weight * other);
      return set(0, weight * (centred * other + curved));
    } else if constexpr (kTile.of == Of::dv) {
      set(0, weight * centred);
    } else {
      auto gradient = rules::score_gradient(weight, weight * (at(2) - query.delta), centred,
                                            at(3) - query.delta_tangent);
      if constexpr (kHasSlope) gradient = pull_back(gradient, stages.score_mod, first.biased);
      if constexpr (kOn.softcap != 0 && kTile.of != Of::dbias)
        gradient = pull_back(gradient, stages.softcap, first.product);
      set(0, gradient.tangent);
      set(1, gradient.value);
    }
    return 0;
  }

  const Weighting& p_;
  const Inputs& inputs_;
  WarpTile<kKeyRows> block_, tile_;
  int masks_;
  Scores squashed_, slopes_, curvatures_;  ///< Only a softcap and score_mod use these.
};

}  // namespace ioattn::cuda::tangent
