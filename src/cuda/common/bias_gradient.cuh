// The bias's gradient is dS = P (dP - delta), summed over the axes on which the bias broadcasts.
//
// A work tile is one square tile of it, kept in registers while S and dP are recomputed for every
// tile of scores that adds to it. That costs two more products than adding from the main backward
// kernel would, but needs no atomic additions and no fp32 copy of the bias, and is repeatable.
#pragma once

#include "cuda/common/bias_steps.cuh"
#include "cuda/common/functions/captured_gradient.cuh"
#include "cuda/common/recompute.cuh"
#include "cuda/common/shared_bias_tile.cuh"

namespace ioattn::cuda {

/// Adds a warp's part of one tile of dS to its sums.
template <KernelTraits kTraits, int kSize, class Mma>
class BiasGradientTerms {
 public:
  IOATTN_DEVICE BiasGradientTerms(const CommonBiasGradient& p, Mma mma, int warp)
      : p_(p), recomputation_(p, mma, warp) {}

  IOATTN_DEVICE void add_to(Accumulator<kSize>& sums, const WarpTile<false>& tile, int masks,
                            const SharedBiasTile<kSize>& bias) {
    // The compiler folds these away while they are all 1.
    Accumulator<kSize> derivatives;
    derivatives.fill(1);
    const auto chain = [&](ScoreStage stage, const auto& derivative) {
      if (stage == ScoreStage::after_bias && p_.deltas.data != nullptr)
        derivatives.for_each([&](float& x, int r, int c) { x *= derivative(r, c); });
    };
    recomputation_.step(
        tile, masks, [&](const auto& hook, auto& scores) { hook.apply(scores, bias, chain); },
        [&](const auto&, auto& exponents, auto& differences) {
          sums.for_each([&](float& sum, int r, int c) {
            const float exponent = exponents.at(r, c);
            const float difference = differences.at(r, c) * derivatives.at(r, c);
            if (exponent != -ptx::infinity()) sum = ptx::fma(ptx::exp2(exponent), difference, sum);
          });
        });
  }

 private:
  const CommonBiasGradient& p_;
  Recomputation<kTraits, kSize, Mma> recomputation_;
};

/// With `kByToken` the result has a row and a column for each packed token. Only attention_weights
/// needs that, and its registers would make training's kernel spill.
template <KernelTraits kTraits, int kSize, bool kByToken, class Terms>
class BiasGradientWarp {
 public:
  IOATTN_DEVICE BiasGradientWarp(const CommonBiasGradient& p, const Terms& terms,
                                 SharedBiasTile<kSize>& bias_tile, int warp)
      : p_(p), terms_(terms), bias_tile_(bias_tile), warp_(warp) {}

  IOATTN_DEVICE void run() {
    for_each_bias_work_tile<kSize, kByToken ? SumOfScores::by_token : SumOfScores::bias>(
        p_, [&](const Index& work) {
          const Index corner = {.batch = work.batch,
                                .row = work.row * kSize + warp_ * kWarpRows,
                                .head = work.head,
                                .column = work.column * kSize};
          const bool faulty = has_fault(work);
          if (kOn.bias != 0 && work.batch < p_.sequences.count)
            bias_tile_.template load<bias_element(kElement, kOn)>(p_.scores.bias, corner);
          sums_.fill(faulty ? ptx::nan() : 0);
          for_each_bias_step<kOn, kSize>(p_, work, [&](const WarpTile<false>& tile, int masks) {
            terms_.add_to(sums_, tile, masks, bias_tile_);
          });
          store(target_of(work), corner);
        });
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr Features kOn = kTraits.features;

  [[nodiscard]] IOATTN_DEVICE rules::Broadcast target_of(const Index& work) const {
    if constexpr (!kByToken) return p_.work_tiles.sums;
    const rules::Sequence sequence = sequence_by_token(p_, work.batch);
    return p_.work_tiles.sums.part(sequence.query_span(), sequence.key_span(), bytes_of(kElement));
  }

  [[nodiscard]] IOATTN_DEVICE bool has_fault(const Index& work) const {
    if constexpr (kByToken) return sequence_by_token(p_, work.batch).faulty();
    const rules::Span numbers = sequences_of(p_, work);
    bool found = p_.served != nullptr && numbers.end > max(*p_.served, numbers.begin);
    IOATTN_NO_UNROLL for (int i = numbers.begin + ptx::lane(); i < numbers.end; i += 32)
      found |= p_.sequences[i].faulty();
    return ptx::any_lane(found);
  }

  IOATTN_DEVICE void store(const rules::Broadcast& target, Index corner) {
    if constexpr (kOn.dropout != 0) sums_.scale_rows({p_.dropout_gain, p_.dropout_gain});
    bias_tile_.set(sums_);
    if (p_.work_tiles.sums_rows) {
      bias_tile_.sum_rows();
      corner.row = warp_;
    }
    if (p_.work_tiles.sums_columns) bias_tile_.sum_columns();
    const int rows = p_.work_tiles.sums_rows ? 1 : kWarpRows;
    if (target.is_float32) {
      bias_tile_.template store<Element::fp32>(target, corner, rows);
    } else {
      bias_tile_.template store<kElement>(target, corner, rows);
    }
  }

  const CommonBiasGradient& p_;
  Terms terms_;
  SharedBiasTile<kSize>& bias_tile_;
  int warp_;
  Accumulator<kSize> sums_;
};

/// Runs one of a block's warps.
template <KernelTraits kTraits, int kSize, SumOfScores kSum, class Mma>
IOATTN_DEVICE void sum_scores(const CommonBiasGradient& p, Mma mma,
                              SharedBiasTile<kSize>& bias_tile, int warp) {
  if constexpr (kSum == SumOfScores::captured) {
    CapturedGradientWarp<kTraits, kSize, Mma>(p, mma, warp).run();
  } else {
    using Terms = BiasGradientTerms<kTraits, kSize, Mma>;
    BiasGradientWarp<kTraits, kSize, kSum == SumOfScores::by_token, Terms>(p, {p, mma, warp},
                                                                           bias_tile, warp)
        .run();
  }
}

}  // namespace ioattn::cuda
