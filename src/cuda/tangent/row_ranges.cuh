// Keeps a sum's weights within the range of fp16. They are normalised, and so shrink as the keys
// grow, and a small direction shrinks them further. Other dtypes have the range of fp32.
#pragma once

#include "cuda/common/fragment.cuh"

namespace ioattn::cuda::tangent {

/// Each of a thread's two rows of sums is too large by a power of two, which only ever falls.
template <Element kElement>
class RowRanges {
 public:
  float factors[2] = {kFirst, kFirst};

  /// Scales the first `kCount` weights, after making room for them in the sums.
  template <int kCount, int kColumns, int kWidth>
  IOATTN_DEVICE void fit(Accumulator<kColumns>* weights, Accumulator<kWidth>& sums) {
    if constexpr (!kOn) return;
    float largest[2] = {0, 0};
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
      weights[i].for_each(
          [&](float x, int r, int) { largest[r] = ptx::max(largest[r], ptx::abs(x)); });
    float falls[2];
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      const float top = across_row(largest[r], [](float a, float b) { return ptx::max(a, b); });
      const float factor = min(factors[r], kLargestPower * inverse_power(max(top, 1 / kFirst)));
      falls[r] = factor * inverse_power(factors[r]);
      factors[r] = factor;
    }
    if (ptx::any_lane(falls[0] != 1 || falls[1] != 1)) sums.scale_rows(falls);
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
      weights[i].scale_rows(factors);
  }

  template <int kWidth>
  IOATTN_DEVICE void undo(Accumulator<kWidth>& sums) const {
    if constexpr (kOn) sums.scale_rows({inverse_power(factors[0]), inverse_power(factors[1])});
  }

 private:
  static constexpr bool kOn = kElement == Element::fp16;
  static constexpr float kFirst = kOn ? 0x1p80F : 1;
  static constexpr float kLargestPower = 0x1p14F;

  /// Returns one over the largest power of two within `x`, which is positive.
  static IOATTN_DEVICE float inverse_power(float x) {
    constexpr u32 kExponent = 0x7f800000;
    return ptx::from_bits(0x7f000000 - min(ptx::to_bits(x) & kExponent, 0x7e800000U));
  }
};

}  // namespace ioattn::cuda::tangent
