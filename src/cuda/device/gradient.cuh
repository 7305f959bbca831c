// From a warp's S^T and dP^T to its P^T and dS^T = P^T (dP^T - delta). The stages are apart, so
// that a kernel can put its products between them.
#pragma once

#include "cuda/device/dropout.cuh"
#include "cuda/device/ptx/memory.cuh"
#include "cuda/device/scores.cuh"
#include "cuda/device/softmax.cuh"

namespace ioattn::cuda {

template <Operands kOps, int kQueries>
struct ScoreGradient {
  using Tile = Accumulator<kQueries>;
  static constexpr Features kOn = kOps.features;

  // Of RowStatistics, from the warp's first query on.
  const float* lse;
  const float* delta;

  /// Under a softcap, once the scores are squashed. The cap's derivative goes into dP at once, as
  /// there are no registers to keep it in.
  IOATTN_DEVICE void pass_cap(Tile& squashed, Tile& dp, const Kept<kQueries, true>& kept) const {
    if constexpr (kOn.dropout != 0) kept.drop(dp);
    dp.for_each([&](float& x, int r, int c) {
      const float slope = rules::Softcap<float>::derivative<Math<kOps.element>>(squashed.at(r, c));
      x = (x - of_query(delta, c)) * slope;
    });
  }

  /// Leaves the weights' base-2 logarithms. rests() is called only if the LSE is `huge`.
  template <class Rests>
  IOATTN_DEVICE void subtract_lse(Tile& scores, const ScoreParams& p, bool huge,
                                  Rests rests) const {
    if (kAlwaysHuge<kOps.element> || huge) {
      const float* lse_rests = rests();
      scores.for_each([&](float& x, int, int c) {
        const float rest = kOn.lse_rest != 0 ? of_query(lse_rests, c) : 0;
        x = exact_exponent(x, p.scale, of_query(lse, c), rest);
      });
    } else {
      scores.for_each([&](float& x, int, int c) { x = ptx::fma(x, p.rate, -of_query(lse, c)); });
    }
  }

  static IOATTN_DEVICE void exponentiate(Tile& exponents) {
    exponents.for_each([](float& x, int, int) { x = ptx::exp2(x); });
  }

  /// Turns dP into dS, and drops weights.
  IOATTN_DEVICE void finish(Tile& weights, Tile& dp, const Kept<kQueries, true>& kept) const {
    if constexpr (kOn.softcap != 0) {
      dp.for_each([&](float& x, int r, int c) { x *= weights.at(r, c); });
      if constexpr (kOn.dropout != 0) kept.drop(weights);
    } else if constexpr (kOn.dropout != 0) {
      kept.for_each([&](int r, int c, bool keep) {
        float& weight = weights.at(r, c);
        const float subtracted = weight * of_query(delta, c);
        if (!keep) weight = 0;
        dp.at(r, c) = ptx::fma(weight, dp.at(r, c), -subtracted);
      });
    } else {
      dp.for_each([&](float& x, int r, int c) { x = weights.at(r, c) * (x - of_query(delta, c)); });
    }
  }

  /// The value for the thread's column `c`, read together with its neighbour's.
  static IOATTN_DEVICE float of_query(const float* values, int c) {
    const float* pair = values + thread_column() + column_offset(c / 2 * 2);
    const auto both = *reinterpret_cast<const ptx::Float2*>(pair);
    return both.values[c % 2];
  }
};

}  // namespace ioattn::cuda
