// The formulas of tangents and second derivatives. A score is made in three stages:
//
//   product = scale q.k      biased = softcap(product) + bias      score = score_mod(biased)
//
// ALiBi counts as a constant bias. With weights p, and a prime for a tangent:
//
//   lse' = sum(p s')         p' = p (s' - lse')         out' = drop(p s') v + drop(p) v' - lse' out
//
// The second derivative along two directions has the same form, where a and b are s' - lse' along
// each of them:
//
//   lse" = sum(p (a b + s"))
//   out" = drop(p (a b + s")) v + drop(p b) v'a + drop(p a) v'b - lse" out
//
// `V` is a number or a vector of them.
#pragma once

#include "rules/scores.h"

namespace ioattn::rules {

/// A stage's first and second derivatives at one score.
template <class V>
struct Slopes {
  V first, second;
};

template <class Math, class T, class V>
IOATTN_VECTOR_RULE Slopes<V> slopes_of(const Softcap<T>& softcap, V squashed) {
  const V first = softcap.template derivative<Math>(squashed);
  return {first, squashed * first * (-2 / softcap.cap)};
}

/// A score's tangent after each stage.
template <class V>
struct ScoreTangent {
  V product, biased, score;
};

/// A gradient, and its tangent.
template <class V>
struct Dual {
  V value, tangent;
};

/// Pairs a score's gradient with its tangent at a constant dout. `centred` is s' - lse', and
/// `difference` is drop(dout . v') - dout . out'.
template <class V>
IOATTN_VECTOR_RULE Dual<V> score_gradient(V weight, V gradient, V centred, V difference) {
  return {gradient, gradient * centred + weight * difference};
}

/// Takes the gradient of a stage's result back to that of its input, whose tangent is given.
template <class V>
IOATTN_VECTOR_RULE Dual<V> pull_back(const Dual<V>& gradient, const Slopes<V>& stage, V input) {
  return {stage.first * gradient.value,
          stage.first * gradient.tangent + stage.second * input * gradient.value};
}

template <class V>
struct ScoreStages {
  Slopes<V> softcap, score_mod;

  [[nodiscard]] IOATTN_VECTOR_RULE ScoreTangent<V> tangent(V product, V bias) const {
    const V biased = softcap.first * product + bias;
    return {product, biased, score_mod.first * biased};
  }

  /// The score's second derivative along `a` and `b`, given that of the product.
  [[nodiscard]] IOATTN_VECTOR_RULE V second_tangent(const ScoreTangent<V>& a,
                                                    const ScoreTangent<V>& b, V product) const {
    const V biased = softcap.first * product + softcap.second * a.product * b.product;
    return score_mod.first * biased + score_mod.second * a.biased * b.biased;
  }
};

}  // namespace ioattn::rules
