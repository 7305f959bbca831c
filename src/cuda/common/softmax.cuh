// The online softmax, for rows whose scores arrive a tile at a time.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/numbers.cuh"
#include "rules/total.h"

namespace ioattn::cuda {

/// Folding a row's maximum or LSE into one multiply-add saves instructions on every score, but the
/// offset's rounding error enters the exponent. Up to here it is about 2^-14; at 1e9 it is 2^5.
inline constexpr float kLargestOffset = 1024;

/// The weights of fp32 inputs have no room for that error at any size.
template <Element kElement>
inline constexpr bool kAlwaysHuge = kElement == Element::fp32;

/// Tells whether any of the warp's rows has an offset beyond kLargestOffset.
IOATTN_DEVICE bool any_is_huge(const float (&offset)[2]) {
  return ptx::any_lane(ptx::max(ptx::abs(offset[0]), ptx::abs(offset[1])) > kLargestOffset);
}

/// Returns the base-2 logarithm of a weight, for an LSE of any size. The product is rounded as the
/// forward pass rounded its maximum, so that the two cancel exactly.
IOATTN_DEVICE float exact_exponent(float x, float scale, float lse, float lse_rest) {
  constexpr auto kToBase2 = static_cast<float>(kLog2E);
  const float difference = ptx::rounded_product(x, scale) - lse;
  return ptx::min_keeping_nan(ptx::fma(difference, kToBase2, -lse_rest * kToBase2), 0);
}

/// A weight is 2^(scale_log2 * (score - row_max)), for a positive scale. row_max is the row's
/// largest score as of its last update. It may lag, but only while no weight passes 2^8.
template <Element kElement>
class OnlineSoftmax {
 public:
  /// Takes in the next tile's maxima. With `kLazy` a row keeps its row_max while that suffices, so
  /// that its bits do not depend on whether other rows made try_keep_max() fail.
  template <bool kLazy = false, int kColumns>
  IOATTN_DEVICE void update_max(Accumulator<kColumns>& scores, float scale_log2) {
    float base[2];
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      float row_max = tile_max(scores, r, row_max_[r]);
      if (kLazy && suffices(row_max_[r] * scale_log2, row_max, scale_log2)) row_max = row_max_[r];
      base[r] = row_max == -ptx::infinity() ? 0 : row_max;
      offset_[r] = base[r] * scale_log2;
      correction_[r] = ptx::exp2((row_max_[r] - base[r]) * scale_log2);
      row_sum_[r] *= correction_[r];
      row_max_[r] = row_max;
    }
    if (kAlwaysHuge<kElement> || any_is_huge(offset_)) {
      // The warp's other rows keep their bits.
      IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
        const bool huge = kAlwaysHuge<kElement> || ptx::abs(offset_[r]) > kLargestOffset;
        base[r] = huge ? base[r] : 0;
        offset_[r] = huge ? 0 : offset_[r];
      }
      scores.for_each([&](float& x, int r, int) { x -= base[r]; });
    }
  }

  /// Succeeds if all the warp's rows can keep their row_max, which spares the shuffles and
  /// rescale(). If it fails, update_max() must follow.
  template <int kColumns>
  [[nodiscard]] IOATTN_DEVICE bool try_keep_max(Accumulator<kColumns>& scores, float scale_log2) {
    float bounds[2] = {0, 0};
    scores.for_each([&](float& x, int r, int) { bounds[r] = ptx::max_of_bits(bounds[r], x); });
    bool fits = true;
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      offset_[r] = row_max_[r] * scale_log2;
      fits &= suffices(offset_[r], bounds[r], scale_log2);
    }
    return !ptx::any_lane(!fits);
  }

  /// Turns that tile's scores into weights, and adds them to the rows' sums.
  template <int kColumns>
  IOATTN_DEVICE void exponentiate(Accumulator<kColumns>& scores, float scale_log2) {
    // A tile's own sum keeps the chain of roundings short, which only fp32 would notice.
    constexpr bool kByTile = kElement == Element::fp32;
    float sums[2] = {0, 0};
    scores.for_each([&](float& x, int r, int) {
      x = ptx::exp2(ptx::fma(x, scale_log2, -offset_[r]));
      (kByTile ? sums[r] : row_sum_[r]) += x;
    });
    if constexpr (kByTile) {
      row_sum_[0] += sums[0];
      row_sum_[1] += sums[1];
    }
  }

  /// Tells whether any of the warp's rows needs rescale(). After many keys, few do.
  [[nodiscard]] IOATTN_DEVICE bool needs_rescale() const {
    return ptx::any_lane(correction_[0] != 1 || correction_[1] != 1);
  }

  /// Brings a sum over earlier weights in line with the latest ones.
  template <int kColumns>
  IOATTN_DEVICE void rescale(Accumulator<kColumns>& out) const {
    out.scale_rows(correction_);
  }

  /// Returns the factor by which rescale() multiplies the thread's row `r`.
  [[nodiscard]] IOATTN_DEVICE float correction(int r) const { return correction_[r]; }

  /// Hands over each row's row_max and sum, and starts the sums afresh.
  IOATTN_DEVICE ptx::Float4 take_sums() {
    const ptx::Float4 taken = {row_max_[0], row_max_[1], row_sum_[0], row_sum_[1]};
    row_sum_[0] = row_sum_[1] = 0;
    return taken;
  }

  /// Adds what take_sums() gave for a row. Returns the factor that brought it to the present
  /// row_max.
  IOATTN_DEVICE float add_sum(const ptx::Float4& taken, int r, float scale_log2) {
    const float base = row_max_[r] == -ptx::infinity() ? 0 : row_max_[r];
    const float factor = ptx::exp2((taken.values[r] - base) * scale_log2);
    row_sum_[r] = ptx::fma(taken.values[2 + r], factor, row_sum_[r]);
    return factor;
  }

  [[nodiscard]] IOATTN_DEVICE rules::Total<float> total(int r, float scale) const {
    return {.row_max = ptx::rounded_product(row_max_[r], scale),
            .sum = across_row(row_sum_[r], [](float a, float b) { return a + b; })};
  }

 protected:
  /// Weights may then reach 2^8, for which fp16 has room.
  static IOATTN_DEVICE bool suffices(float offset, float score, float scale_log2) {
    const bool near = ptx::fma(score, scale_log2, -offset) <= 8;
    const bool small = ptx::abs(offset) <= kLargestOffset;
    return near && small;
  }

  /// Returns the largest of a row's scores and `least`.
  template <int kColumns>
  static IOATTN_DEVICE float tile_max(Accumulator<kColumns>& scores, int r, float least) {
    // There are two chains, since each maximum waits for the one before.
    float maxima[2] = {least, scores.at(r, 0)};
    IOATTN_UNROLL for (int c = 1; c < scores.kThreadColumns; ++c)
      maxima[c % 2] = ptx::max(maxima[c % 2], scores.at(r, c));
    return across_row(ptx::max(maxima[0], maxima[1]),
                      [](float a, float b) { return ptx::max(a, b); });
  }

  float row_max_[2] = {-ptx::infinity(), -ptx::infinity()};
  float row_sum_[2] = {0, 0};  // The sums cover only this thread's columns.
  float correction_[2] = {0, 0};
  float offset_[2] = {0, 0};
};

/// Closes the softmax of a thread's two rows: the sink joins, and the LSE follows.
template <KernelTraits kTraits>
struct SoftmaxEpilogue {
  static constexpr Features kOn = kTraits.features;

  rules::Total<float> totals[2];
  float factors[2];  ///< They turn the sums into the output.
  float maxima[2];   ///< They leave out the sink.

  IOATTN_DEVICE SoftmaxEpilogue(const CommonForward& p,
                                const OnlineSoftmax<kTraits.element>& softmax,
                                const rules::Sequence& sequence, int head) {
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      totals[r] = softmax.total(r, p.scores.scale);
      maxima[r] = totals[r].row_max;
      float gain = kOn.dropout != 0 ? p.dropout_gain : 1;
      if (kOn.sinks != 0 && !sequence.outside) {
        gain *= totals[r].join(number_of_head<kTraits.element>(p.sinks, 0, head));
      }
      const float sum = totals[r].sum;
      factors[r] = sum == 0                           ? 0
                   : kTraits.element == Element::fp32 ? gain / sum
                                                      : ptx::reciprocal(sum) * gain;
    }
  }

  IOATTN_DEVICE void make_nan() {
    IOATTN_UNROLL for (int r = 0; r < 2; ++r)
      totals[r].sum = factors[r] = maxima[r] = ptx::nan();
  }

  /// Calls store(row of the warp, LSE, its rest, maximum), in one thread for each row.
  template <class Store>
  IOATTN_DEVICE void for_each_lse(Store store) const {
    const int lane = ptx::fresh_lane();
    const int r = lane % 4;
    const rules::Total<float> total = {r == 0 ? totals[0].row_max : totals[1].row_max,
                                       r == 0 ? totals[0].sum : totals[1].sum};
    const float lse = total.lse();
    if (r < 2) store(thread_row(r, lane), lse, total.rest(lse), r == 0 ? maxima[0] : maxima[1]);
  }
};

}  // namespace ioattn::cuda
