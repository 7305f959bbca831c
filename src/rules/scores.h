// From the product q.k to a score, in natural-log units:
//
//   score = softcap(scale q.k) - slope |i - j| + bias
//
// `V` is a number on a GPU and a vector on the CPU; `Math` gives it fma, abs and tanh. Each
// rounding is spelt out, because the backward pass must rebuild the very same score.
#pragma once

#include "rules/broadcast.h"
#include "rules/sequences.h"

namespace ioattn::rules {

/// A hidden score's weight of zero cancels any product of numbers below this. Beyond it, a product
/// may overflow, so a hidden row that holds such a number must be read as zeros.
inline constexpr float kExtreme = 0x1p32F;

/// The capped score is cap * tanh(scale * product / cap).
template <class T>
struct Softcap {
  T cap = 0;
  T scale_over_cap = 0;

  static IOATTN_RULE Softcap of(double cap, double scale) {
    constexpr double kLargest = 1e38;  // The bound is finite, so that a product of 0 stays 0.
    if (cap == 0) return {};
    return {static_cast<T>(cap), static_cast<T>(clamp(scale / cap, -kLargest, kLargest))};
  }

  /// The capped score is `cap` times this.
  template <class Math, class V>
  [[nodiscard]] IOATTN_VECTOR_RULE V squash(V product) const {
    return Math::tanh(product * scale_over_cap);
  }

  /// Returns the factor that the cap puts on a score's gradient.
  template <class Math, class V>
  static IOATTN_VECTOR_RULE V derivative(V squashed) {
    return Math::fma(-squashed, squashed, V{} + 1);
  }
};

/// Applies ALiBi within one tile.
template <class T>
struct Alibi {
  T slope = 0;
  T corner = 0;  ///< This is i - j for the tile's first query and key.

  static IOATTN_RULE Alibi at(T slope, const Positions& positions, const Sequence& sequence,
                              int query, int key) {
    return {slope, static_cast<T>(first_position(positions, sequence) + query - key)};
  }

  /// `distance` is the score's i - j, which is `corner` plus the distance within the tile.
  template <class Math, class V>
  [[nodiscard]] IOATTN_VECTOR_RULE V add_to(V bias, V distance) const {
    return Math::fma(Math::abs(distance), -slope - V{}, bias);
  }
};

/// Returns factor * x + bias. A bias of -inf hides the key, and so also a NaN in it.
template <class Math, class V, class T>
IOATTN_VECTOR_RULE V biased(V x, T factor, V bias) {
  const V sum = Math::fma(x, factor - V{}, bias);  // Unlike adding 0, subtracting it is free.
  return bias == -kInfinite<T> ? bias : sum;
}

/// Holds a call's changes to its scores.
struct ScoreChanges {
  double softcap = 0;  ///< It is 0 if there is no cap.
  Broadcast slopes;    ///< There is one for each sequence and head.
  Broadcast bias;

  [[nodiscard]] IOATTN_RULE bool any() const { return softcap != 0 || slopes.on() || bias.on(); }
};

}  // namespace ioattn::rules
