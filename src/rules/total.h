// A softmax's denominator. A sink, or a part in a merge, is one more logit that joins it.
#pragma once

#include "rules/portable.h"

namespace ioattn::rules {

/// The denominator is sum * e^row_max.
template <class T>
struct Total {
  T row_max = -kInfinite<T>;
  T sum = 0;

  /// Adds e^logit. Returns the factor that brings weights relative to the old row_max to the new
  /// one.
  IOATTN_RULE T join(T logit) {
    if (logit == -kInfinite<T>) return 1;
    const T old_max = row_max;
    row_max = max(row_max, logit);
    const T correction = exponential(old_max - row_max);
    sum = sum * correction + exponential(logit - row_max);
    return correction;
  }

  /// Returns the softmax's weight for a logit that has joined.
  [[nodiscard]] IOATTN_RULE T share(T logit) const {
    return logit == -kInfinite<T> ? 0 : exponential(logit - row_max) / sum;
  }

  [[nodiscard]] IOATTN_RULE T lse() const { return row_max + logarithm(sum); }

  /// Returns what rounding took from the LSE. Beside a row_max of -1e38, that is all of log(sum).
  [[nodiscard]] IOATTN_RULE T rest(T rounded_lse) const {
    return sum == 0 ? 0 : (row_max - rounded_lse) + logarithm(sum);
  }
};

/// Returns a sink's share of the softmax in a row whose LSE is not -inf.
template <class T>
IOATTN_RULE T sink_weight(T sink, T lse, T lse_rest) {
  return exponential(min<T>((sink - lse) - lse_rest, 0));
}

/// Returns one row's part of a sink's gradient, where `delta` is dO.O - dLSE.
template <class T>
IOATTN_RULE T sink_gradient(T sink, T lse, T lse_rest, T delta) {
  if (lse == -kInfinite<T>) return 0;
  return -delta * sink_weight(sink, lse, lse_rest);
}

}  // namespace ioattn::rules
