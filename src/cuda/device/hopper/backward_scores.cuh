// The part of a backward step that goes score by score, between its products.
#pragma once

#include "cuda/device/gradient.cuh"
#include "cuda/device/hopper/backward_shared.cuh"

namespace ioattn::cuda::hopper {

/// A warp's, for `kQueries` of a tile's queries. `stage` is that of the tile of Q.
template <Operands kOps, BackwardTile kTile, int kQueries>
class StepScores {
 public:
  Accumulator<kQueries> scores;  ///< S^T, and then P^T.
  Accumulator<kQueries> dp;      ///< dP^T, and then dS^T.

  IOATTN_DEVICE StepScores(const BackwardParams& p, BackwardShared<kOps, kTile>& shared, int group,
                           int first_query)
      : p_(p), shared_(shared), first_query_(first_query), bias_(shared.bias_rings[group]) {
    if constexpr (kOn.dropout != 0) seed_ = uniform_key(p.dropout);
  }

  IOATTN_DEVICE void draw_dropout(const WarpTile<true>& tile) {
    kept_.draw(p_.dropout, seed_, tile);
  }

  /// Before dP starts. Read any later, these wait for the products' reads, or hold them up.
  IOATTN_DEVICE void look_ahead(u32 stage) {
    masks_ = shared_.notes[stage].masks;
    huge_ = shared_.statistics[stage].huge;
    if constexpr (kEarlyLses) gradient_of(stage).read_lses(lses_);
  }

  /// While S and dP are the last products under way. tile() gives their place, which is seldom
  /// needed. Calls after_dp() once the second has ended.
  template <class Place, class AfterDp>
  IOATTN_DEVICE void differentiate(u32 stage, Place tile, int warp, AfterDp after_dp) {
    const QueryNote& note = shared_.notes[stage];
    const ScoreChanges<kOps.element, kOn, true> changes(p_.scores, p_.sequences.positions, tile());
    const bool masked = ptx::any_lane(masks_ != 0);
    const bool huge = ptx::any_lane(huge_ != 0);
    const auto gradient = gradient_of(stage);
    const auto finish_dp = [&] {
      finish_products<0>(dp);
      after_dp();
    };

    finish_products<1>(scores);
    if constexpr (kOn.softcap != 0) {
      changes.squash(scores);
      finish_dp();
      gradient.pass_cap(scores, dp, kept_);
    }
    add_to_scores<kTile.holds_bias != 0, true>(scores, changes, shared_.bias, bias_, warp);
    const auto index = [&] { return note.dq.index; };
    gradient.subtract_lse(scores, p_, huge, index, kEarlyLses ? lses_ : nullptr);
    if (masked) find_visible<kOn, kQueries>(p_.by_key, tile(), note.masks).hide_others(scores);
    gradient.exponentiate(scores);
    if constexpr (kOn.softcap == 0) finish_dp();
    gradient.finish(scores, dp, kept_);
  }

 private:
  static constexpr Features kOn = kOps.features;
  // Wider tiles, and most options, leave no registers for them.
  static constexpr bool kEarlyLses =
      kQueries <= 64 && kOn.dropout == 0 && !kOn.adds_to_scores() && kOn.softcap == 0;

  [[nodiscard]] IOATTN_DEVICE auto gradient_of(u32 stage) const {
    return ScoreGradient<kOps, kQueries, kTile.queries>{shared_.statistics[stage], first_query_};
  }

  const BackwardParams& p_;
  BackwardShared<kOps, kTile>& shared_;
  int first_query_;
  Cursor<1> bias_;

  float lses_[kQueries / 4];
  int masks_;
  int huge_;
  rules::DropoutKey seed_;
  Kept<kQueries, true> kept_;
};

}  // namespace ioattn::cuda::hopper
