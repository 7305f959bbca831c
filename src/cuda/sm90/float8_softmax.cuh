// The online softmax for weights that are rounded to e4m3, whose range is too narrow for one
// row_max to serve all tiles. Each tile's weights are relative to its own largest score, which gets
// 2^8, and a factor in fp32 brings its sums to the row's row_max. An attention sink thus costs
// other tiles nothing.
//
// The output is divided by the sum of the rounded weights. Nearly equal weights all round one way,
// and would otherwise leave it up to 3% off. The exact sum costs an addition for each score, and is
// taken only for what needs it.
#pragma once

#include "cuda/common/softmax.cuh"

namespace ioattn::cuda::sm90 {

/// With `kLazy`, row_max lags while the factors stay small. Without `kExactSum`, the rounded sum
/// serves for all.
template <Element kElement, bool kLazy, bool kExactSum>
class Float8Softmax : public OnlineSoftmax<kElement> {
  using Base = OnlineSoftmax<kElement>;

 public:
  /// Says how one tile's scores become weights, and how those join the rows' sums.
  struct Step {
    float scales[2];
    float offsets[2];
    float factors[2];
  };

  /// A row's x of ScoreParams are its scores times its positive unit. This rescales `out` if need
  /// be.
  template <int kKeys, int kColumns>
  IOATTN_DEVICE Step begin(Accumulator<kKeys>& scores, const float (&units)[2], float scale_log2,
                           Accumulator<kColumns>& out) {
    Step step = {{units[0] * scale_log2, units[1] * scale_log2}};
    float rises[2];
    if (!was_usual_ || !try_usual(scores, units, scale_log2, step, rises))
      take_any(scores, units, scale_log2, step, rises, out);
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      step.factors[r] = ptx::exp2(ptx::fma(rises[r], scale_log2, -kTop));
      step.offsets[r] -= kTop;
    }
    return step;
  }

  template <int kKeys>
  IOATTN_DEVICE void exponentiate(Accumulator<kKeys>& scores, const Step& step) {
    float sums[2] = {};
    scores.for_each([&](float& x, int r, int c) {
      x = ptx::exp2(ptx::fma(x, step.scales[r], -step.offsets[r]));
      sums[r] = c == 0 ? x : sums[r] + x;
    });
    IOATTN_UNROLL for (int r = 0; r < 2 && kExactSum; ++r)
      this->row_sum_[r] = ptx::fma(sums[r], step.factors[r], this->row_sum_[r]);
  }

  /// Takes the sums of whole rows of the tile's rounded weights.
  IOATTN_DEVICE void add_rounded(const float (&sums)[2], const Step& step) {
    IOATTN_UNROLL for (int r = 0; r < 2; ++r)
      rounded_sum_[r] = ptx::fma(sums[r], step.factors[r], rounded_sum_[r]);
  }

  /// Makes the output what total() must divide.
  template <int kColumns>
  IOATTN_DEVICE void make_up_for_rounding(Accumulator<kColumns>& out) {
    if constexpr (kExactSum) {
      const auto ratio = [&](int r) {
        const float exact = this->total(r, 1).sum;
        return exact == 0 ? 0 : exact * ptx::reciprocal(rounded_sum_[r]);
      };
      out.scale_rows({ratio(0), ratio(1)});
    } else {
      IOATTN_UNROLL for (int r = 0; r < 2; ++r)
        this->row_sum_[r] = rounded_sum_[r] / 4;  // Four threads share a row.
    }
  }

  /// Adds a term that all of a row's x lacked.
  IOATTN_DEVICE void shift(int r, float term) {
    if (this->row_max_[r] != -ptx::infinity()) this->row_max_[r] += term;
  }

 private:
  static constexpr float kTop = 8;
  static constexpr float kLeastScale = 1e-37F;  // Zero would make NaN of a hidden score.

  [[nodiscard]] static IOATTN_DEVICE bool is_too_high(float rise, float scale_log2) {
    return kLazy ? rise * scale_log2 > 16 : rise > 0;
  }

  // These two set the step's offsets, and how far the tile rises above each row's row_max.

  /// Succeeds if all the warp's rows have a positive score, none is huge, and row_max can stay.
  /// Such maxima can be found among integers, which takes half the instructions.
  template <int kKeys>
  IOATTN_DEVICE bool try_usual(Accumulator<kKeys>& scores, const float (&units)[2],
                               float scale_log2, Step& step, float (&rises)[2]) const {
    float maxima[2] = {0, 0};
    scores.for_each([&](float& x, int r, int) { maxima[r] = ptx::max_of_bits(maxima[r], x); });
    bool usual = true;
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      const float largest = across_row(maxima[r], ptx::max_of_bits);
      step.offsets[r] = ptx::rounded_product(largest, step.scales[r]);
      rises[r] = ptx::rounded_product(largest, units[r]) - this->row_max_[r];
      usual &= (step.offsets[r] > 0) & (step.offsets[r] <= kLargestOffset) &
               !is_too_high(rises[r], scale_log2);
    }
    return !ptx::any_lane(!usual);
  }

  /// It gives a usual row the same bits.
  template <int kKeys, int kColumns>
  IOATTN_DEVICE void take_any(Accumulator<kKeys>& scores, const float (&units)[2], float scale_log2,
                              Step& step, float (&rises)[2], Accumulator<kColumns>& out) {
    float bases[2];
    float corrections[2];
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      const float largest = Base::tile_max(scores, r, scores.at(r, 1));
      const bool hidden = largest == -ptx::infinity();
      if (hidden || step.scales[r] == 0) step.scales[r] = kLeastScale;
      bases[r] = hidden ? 0 : largest;
      step.offsets[r] = ptx::rounded_product(bases[r], step.scales[r]);
      const float peak = ptx::rounded_product(largest, units[r]);
      rises[r] = hidden ? largest : peak - this->row_max_[r];
      corrections[r] = 1;
      if (!is_too_high(rises[r], scale_log2)) continue;
      corrections[r] = ptx::exp2(-rises[r] * scale_log2);
      this->row_max_[r] = peak;
      this->row_sum_[r] *= corrections[r];
      rounded_sum_[r] *= corrections[r];
      rises[r] = 0;
    }
    was_usual_ = !ptx::any_lane(bases[0] <= 0 || bases[1] <= 0);
    if (ptx::any_lane(corrections[0] != 1 || corrections[1] != 1)) out.scale_rows(corrections);
    if (!any_is_huge(step.offsets)) return;
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      const bool huge = ptx::abs(step.offsets[r]) > kLargestOffset;
      bases[r] = huge ? bases[r] : 0;
      step.offsets[r] = huge ? 0 : step.offsets[r];
    }
    scores.for_each([&](float& x, int r, int) { x -= bases[r]; });
  }

  float rounded_sum_[2] = {0, 0};
  bool was_usual_ = false;  ///< The last tile suggests that try_usual() will succeed.
};

}  // namespace ioattn::cuda::sm90
