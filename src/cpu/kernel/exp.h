// The exponential of a softmax, and the hyperbolic tangent of a softcap.
#pragma once

#include "cpu/kernel/vector.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
inline T inverse_factorial(int n) {
  static constexpr double kFactorials[] = {1,       1,        2,         6,          24,
                                           120,     720,      5040,      40320,      362880,
                                           3628800, 39916800, 479001600, 6227020800, 87178291200};
  return static_cast<T>(1 / kFactorials[n]);
}

/// The terms kFirst to kLast of the exponential series, divided by x^kFirst.
template <class T, int kFirst, int kLast>
inline Vec<T> exp_series(Vec<T> x) {
  if constexpr (kFirst == kLast) {
    return splat(inverse_factorial<T>(kLast));
  } else {
    return mul_add(exp_series<T, kFirst + 1, kLast>(x), x, splat(inverse_factorial<T>(kFirst)));
  }
}

/// Smaller weights become zero well before they would underflow, since some CPUs take a hundred
/// times as long over the subnormal products that they lead to.
template <class T>
inline constexpr T kExpCutoff = sizeof(T) == 4 ? -69 : -600;

template <class T>
inline constexpr int kLastExpTerm = sizeof(T) == 4 ? 7 : 13;

/// e^x as two_to_n * e^rest, where rest is at most ln(2) / 2 in magnitude.
template <class T>
struct Reduced {
  Vec<T> two_to_n, rest;

  explicit Reduced(Vec<T> x) {
    // ln 2 in two parts, the first so short that its multiples are exact.
    constexpr T kLn2High = 0x1.62e4p-1;
    constexpr T kLn2Low = 1.4286068203094173e-6;
    // Adding this rounds to an integer, and leaves that integer's biased exponent in the low bits.
    constexpr int kFractionBits = std::numeric_limits<T>::digits - 1;
    constexpr T kRounder =
        (Bits<T>{3} << (kFractionBits - 1)) + std::numeric_limits<T>::max_exponent - 1;

    const Vec<T> rounded = mul_add(x, splat<T>(kLog2E), splat(kRounder));
    const Vec<T> n = rounded - kRounder;
    rest = mul_add(n, splat(-kLn2Low), mul_add(n, splat(-kLn2High), x));
    two_to_n = bits_as<Vec<T>>(bits_as<Vec<Bits<T>>>(rounded) << kFractionBits);
  }
};

#ifdef IOATTN_BF16_DOT

/// As below, in half the instructions. Rounding the exponent costs up to |x| units in the last
/// place, which a weight that becomes bf16 can spare.
template <class T, int kCount>
IOATTN_INLINE inline void exponentiate(Vec<T> (&x)[kCount]) {
  // 2^f for f from 0 to 1, within 1e-7: a minimax fit, highest power first.
  constexpr T kPowers[] = {0.0018671396F, 0.0090170102F, 0.055799928F, 0.24016444F, 0.69315130F, 1};
  IOATTN_UNROLL for (Vec<T>& one : x) {
    const Vec<T> exponent = one * static_cast<T>(kLog2E);
    const Vec<T> fraction = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Vec<T> power = splat(kPowers[0]);
    IOATTN_UNROLL for (int i = 1; i < 6; ++i)
      power = mul_add(power, fraction, splat(kPowers[i]));
    const __mmask16 kept = _mm512_cmp_ps_mask(one, splat(kExpCutoff<T>), _CMP_NLT_UQ);
    one = _mm512_maskz_scalef_ps(kept, power, exponent);
  }
}

#else

/// Replaces each x <= 0 by e^x, to about one unit in the last place. That is exactly 1 at 0, and
/// keeps a NaN. The vectors take turns, since each one's operations must wait for one another.
template <class T, int kCount>
IOATTN_INLINE inline void exponentiate(Vec<T> (&x)[kCount]) {
  Vec<T> rest[kCount], two_to_n[kCount], series[kCount];
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
    const Reduced<T> reduced(x[i]);
    rest[i] = reduced.rest;
    two_to_n[i] = reduced.two_to_n;
    series[i] = splat(inverse_factorial<T>(kLastExpTerm<T>));
  }
  IOATTN_UNROLL for (int term = kLastExpTerm<T> - 1; term >= 0; --term) {
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
      series[i] = mul_add(series[i], rest[i], splat(inverse_factorial<T>(term)));
    }
  }
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
    x[i] = x[i] < kExpCutoff<T> ? Vec<T>{} : series[i] * two_to_n[i];
  }
}

#endif

template <class T>
inline Vec<T> exp_nonpositive(Vec<T> x) {
  Vec<T> one[] = {x};
  exponentiate<T>(one);
  return one[0];
}

/// What is taken from a score before its exponential.
template <class T>
inline Vec<T> shift_of(Vec<T> max) {
  return max == -kInfinity<T> ? Vec<T>{} : max;
}

/// Calls use(key, e^exponent(key)) for each key below `keys`, in order.
template <class T, class Exponent, class Use>
IOATTN_INLINE inline void for_each_exp(int keys, Exponent exponent, Use use) {
  constexpr int kTogether = 4;
  int key = 0;
  for (; key + kTogether <= keys; key += kTogether) {
    Vec<T> x[kTogether];
    IOATTN_UNROLL for (int i = 0; i < kTogether; ++i)
      x[i] = exponent(key + i);
    exponentiate<T>(x);
    IOATTN_UNROLL for (int i = 0; i < kTogether; ++i)
      use(key + i, x[i]);
  }
  for (; key < keys; ++key) use(key, exp_nonpositive<T>(exponent(key)));
}

/// Built on e^-2|x| - 1, which keeps the relative accuracy near 0 that a large cap needs.
template <class T>
inline Vec<T> hyperbolic_tangent(Vec<T> x) {
  const Vec<T> exponent = magnitude<T>(x) * -2;
  const Reduced<T> reduced(larger(exponent, splat(kExpCutoff<T>)));
  const Vec<T> rest = reduced.rest;
  const Vec<T> series = mul_add(rest * exp_series<T, 2, kLastExpTerm<T> + 1>(rest), rest, rest);
  const Vec<T> less_one = mul_add(series, reduced.two_to_n, reduced.two_to_n - 1);
  const Vec<T> negative = less_one / (less_one + 2);
  return x > 0 ? -negative : negative;
}

}  // namespace ioattn::cpu::IOATTN_ISA
