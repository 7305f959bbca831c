// Turns a warp's S^T and dP^T into P^T and dS^T = P^T (dP^T - delta). The stages are separate, so
// that a kernel can put its MMAs between them.
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/common/scores.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/ptx/memory.cuh"

namespace ioattn::cuda {

/// A warp holds `kQueries` of the tile's `kTileQueries`, from `first_query` on.
template <KernelTraits kTraits, int kQueries, int kTileQueries>
struct ScoreGradient {
  using Tile = Accumulator<kQueries>;
  static constexpr Features kOn = kTraits.features;
  static constexpr bool kFine = kTraits.element == Element::fp32;

  /// A bias of -inf may make NaN even of a bounded slope.
  static constexpr bool kGuardsSlope =
      (kOn.score_mod & (kOn.bias != 0 ? Features::kHasSlope : Features::kUnboundedSlope)) != 0;

  const Statistics<kTraits.element, kTileQueries>& statistics;
  int first_query;

  /// Applies the score hook to S. Its derivatives multiply dP - delta at once, as there are no
  /// registers to keep them in, so await_dp() is called before the first.
  template <class Hook, class Bias, class AwaitDp>
  IOATTN_DEVICE void apply(const Hook& hook, const Bias& bias, Tile& scores, Tile& dp,
                           const KeepMask<kQueries, true>& kept, AwaitDp await_dp) const {
    bool first = true;
    hook.apply(scores, bias, [&](ScoreStage, const auto& derivative) {
      if (first) await_dp();
      if (first && kOn.dropout != 0) kept.drop(dp);
      dp.for_each([&](float& x, int r, int c) {
        const float slope = derivative(r, c);
        x = (first ? less_delta(x, c) : x) * slope;
      });
      first = false;
    });
  }

  /// A kernel with registers to spare reads the LSEs early, through this.
  IOATTN_DEVICE void read_lses(float (&lses)[Tile::kThreadColumns]) const {
    IOATTN_UNROLL for (int c = 0; c < Tile::kThreadColumns; ++c)
      lses[c] = of_query(statistics.lse, c);
  }

  /// Leaves the weights' base-2 logarithms. rests() gives the rests of a `huge` tile. `lses` is
  /// null, or what read_lses() gave.
  template <class Rests>
  IOATTN_DEVICE void subtract_lse(Tile& scores, const CommonBackward& p, bool huge, Rests rests,
                                  const float* lses = nullptr) const {
    const auto exactly = [&](const float* of_tile) {
      scores.for_each([&](float& x, int, int c) {
        const float rest = kOn.lse_rest != 0 ? of_query(of_tile, c) : 0;
        x = exact_exponent(x, p.scores.scale, of_query(statistics.lse, c), rest);
      });
    };
    if constexpr (kFine) {
      exactly(statistics.lse_rest);
    } else if (huge) {
      exactly(rests());
    } else {
      subtract_offsets(scores, p.scores.scale_log2, statistics.lse, lses);
    }
  }

  /// Multiplies each score by `scale_log2` and subtracts its query's offset, which `own` may
  /// already hold.
  IOATTN_DEVICE void subtract_offsets(Tile& scores, float scale_log2, const float* offsets,
                                      const float* own = nullptr) const {
    scores.for_each([&](float& x, int, int c) {
      x = ptx::fma(x, scale_log2, own != nullptr ? -own[c] : -of_query(offsets, c));
    });
  }

  static IOATTN_DEVICE void exponentiate(Tile& exponents) {
    exponents.for_each([](float& x, int, int) { x = ptx::exp2(x); });
  }

  /// Turns dP into dS, and drops weights.
  IOATTN_DEVICE void finish(Tile& weights, Tile& dp, const KeepMask<kQueries, true>& kept) const {
    constexpr bool kDropout = kOn.dropout != 0;
    if constexpr (kDropout && !kOn.nonlinear() && !kFine) {
      // This form needs one selection for each score, where the general one needs two.
      kept.for_each([&](int r, int c, bool keep) {
        float& weight = weights.at(r, c);
        const float subtracted = weight * of_query(statistics.delta, c);
        if (!keep) weight = 0;
        dp.at(r, c) = ptx::fma(weight, dp.at(r, c), -subtracted);
      });
    } else {
      if constexpr (kDropout && !kOn.nonlinear()) kept.drop(dp);
      dp.for_each([&](float& x, int r, int c) {
        const float weight = weights.at(r, c);
        x = weight * (kOn.nonlinear() ? x : less_delta(x, c));
        // A user's function need not have a finite slope at a hidden score.
        if (kGuardsSlope && weight == 0) x = 0;
      });
      if constexpr (kDropout) kept.drop(weights);
    }
  }

  [[nodiscard]] IOATTN_DEVICE float less_delta(float dp, int c) const {
    dp -= of_query(statistics.delta, c);
    if constexpr (kFine) dp -= of_query(statistics.delta_rest, c);
    return dp;
  }

  /// Returns a tile's value for the thread's column `c`, read together with its neighbour's.
  [[nodiscard]] IOATTN_DEVICE float of_query(const float* values, int c) const {
    const float* pair = values + first_query + thread_column() + column_offset(c / 2 * 2);
    const auto both = *reinterpret_cast<const ptx::Float2*>(pair);
    return both.values[c % 2];
  }
};

}  // namespace ioattn::cuda
