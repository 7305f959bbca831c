// The part of a backward step that goes score by score, between its MMAs.
#pragma once

#include "cuda/common/gradient.cuh"
#include "cuda/sm90/backward_shared.cuh"

namespace ioattn::cuda::sm90 {

/// Holds a warp's scores for `kQueries` of a tile's queries. `stage` is always that of Q's
/// pipeline.
template <KernelTraits kTraits, BackwardTile kTile, int kQueries>
class StepScores {
 public:
  Accumulator<kQueries> scores;  ///< It holds S^T, and then P^T.
  Accumulator<kQueries> dp;      ///< It holds dP^T, and then dS^T.

  IOATTN_DEVICE StepScores(const BackwardParams& p, BackwardShared<kTraits, kTile>& shared,
                           int warp, int first_query)
      : p_(p),
        shared_(shared),
        first_query_(first_query),
        bias_(shared.bias_pipelines[warp / kGroupWarps]),
        peer_sum_(peer_sum_of(shared, warp)) {
    if constexpr (kTile.divides_columns != 0) peer_sum_.at[0].open();
    if constexpr (kOn.dropout != 0) seed_ = uniform_key(p.dropout);
  }

  /// Dropout's bits and mask_mod's need no scores, so they are fetched while MMAs run.
  static constexpr bool kFetchesBits =
      kTraits.features.dropout != 0 || kTraits.features.mask_mod != 0;

  IOATTN_DEVICE void fetch_bits(const WarpTile<true>& tile, int masks) {
    if constexpr (kOn.dropout != 0) kept_.draw(p_.dropout, seed_, tile);
    if constexpr (kOn.mask_mod != 0) {
      if (ptx::any_lane(masks != 0)) visible_ = find_visible<kOn, kQueries>(p_.by_key, tile, masks);
    }
  }

  /// This must come before dP starts. Any later, its reads wait for those of the MMAs, or hold them
  /// up.
  IOATTN_DEVICE void look_ahead(u32 stage) {
    masks_ = shared_.stage_metadata[stage].masks;
    huge_ = shared_.statistics[stage].huge;
    if constexpr (kEarlyLses) gradient_of(stage).read_lses(lses_);
  }

  /// S and dP must be the last MMAs in flight. tile() gives their place, which is seldom needed.
  template <class Place>
  IOATTN_DEVICE void differentiate(u32 stage, Place tile, int warp) {
    const auto hook = score_hook<kTraits>(p_, tile());
    const auto gradient = gradient_of(stage);

    complete<1>(scores);
    gradient.apply(hook, bias_source<true>(shared_.bias, bias_, warp), scores, dp, kept_,
                   [&] { complete<0>(dp); });
    if constexpr (kLateLses) {
      // After the last branch, the subtraction runs in the gaps between the exponentials. A tile
      // that needs more has it done before, and then subtracts zeros.
      const bool plain = !ptx::any_lane((masks_ | huge_) != 0);
      if (!plain) find_exponents(stage, hook, tile);
      gradient.subtract_offsets(scores, plain ? p_.scores.scale_log2 : 1,
                                plain ? shared_.statistics[stage].lse : shared_.zeros);
    } else {
      find_exponents(stage, hook, tile);
    }
    gradient.exponentiate(scores);
    if constexpr (!kOn.nonlinear()) complete<0>(dp);
    gradient.finish(scores, dp, kept_);
  }

  /// These two are differentiate() in halves, for scores that no option changes or drops. Before
  /// each, its MMA must be the last in flight.
  template <class Place>
  IOATTN_DEVICE void weigh(u32 stage, Place tile) {
    static_assert(!kOn.nonlinear() && !kOn.adds_to_scores() && kOn.dropout == 0);
    look_ahead(stage);
    wgmma_wait<0>(scores);
    find_exponents(stage, score_hook<kTraits>(p_, tile()), tile);
    gradient_of(stage).exponentiate(scores);
  }

  IOATTN_DEVICE void differentiate(u32 stage, const Packed<kQueries>& weights) {
    wgmma_wait<0>(dp);
    scores = Accumulator<kQueries>::template unpack<kTraits.element>(weights);
    gradient_of(stage).finish(scores, dp, kept_);
  }

 private:
  static constexpr Features kOn = kTraits.features;
  static constexpr bool kEarlyLses = lse_timing(kOn, kTile) == LseTiming::early;
  static constexpr bool kLateLses = lse_timing(kOn, kTile) == LseTiming::late;

  using PeerSumOrNone = Tiles<PeerSum<kQueries>, kTile.divides_columns>;

  static IOATTN_DEVICE PeerSumOrNone peer_sum_of(BackwardShared<kTraits, kTile>& shared, int warp) {
    if constexpr (kTile.divides_columns != 0) {
      return {{{shared.peer_parts.at[warp], shared.peer_barriers.at[warp / kGroupWarps]}}};
    } else {
      return {};
    }
  }

  /// Waits for a product's MMA, and for any part that the peer has of it.
  template <int kPending>
  IOATTN_DEVICE void complete(Accumulator<kQueries>& product) {
    wgmma_wait<kPending>(product);
    if constexpr (kTile.divides_columns != 0) {
      peer_sum_.at[0].add(product);
      peer_sum_.at[0].reopen(product);
    }
  }

  template <class Hook, class Place>
  IOATTN_DEVICE void find_exponents(u32 stage, const Hook& hook, Place tile) {
    const QueryMetadata& meta = shared_.stage_metadata[stage];
    const bool masked = ptx::any_lane(masks_ != 0);
    const bool huge = ptx::any_lane(huge_ != 0);
    const auto rests = [&] {
      return p_.query_tiles.lse_rests + i64{meta.dq.index} * kTile.queries;
    };
    gradient_of(stage).subtract_lse(scores, p_, huge, rests, kEarlyLses ? lses_ : nullptr);
    if (!masked) return;
    if constexpr (kOn.mask_mod != 0) {
      hook.mask(scores, visible_);
    } else {
      hook.mask(scores, find_visible<kOn, kQueries>(p_.by_key, tile(), meta.masks));
    }
  }

  [[nodiscard]] IOATTN_DEVICE auto gradient_of(u32 stage) const {
    return ScoreGradient<kTraits, kQueries, kTile.queries>{shared_.statistics[stage], first_query_};
  }

  const BackwardParams& p_;
  BackwardShared<kTraits, kTile>& shared_;
  int first_query_;
  PipelineState<1> bias_;
  PeerSumOrNone peer_sum_;

  float lses_[kQueries / 4];
  int masks_;
  int huge_;
  rules::DropoutKey seed_;
  KeepMask<kQueries, true> kept_;
  Visible visible_;
};

}  // namespace ioattn::cuda::sm90
