// The tangents of a score and of its gradient. A score is made in three stages:
//
//   product = scale q.k      biased = softcap(product) + bias      score = score_mod(biased)
//
// ALiBi counts as a constant bias. `V` is a number or a vector of them.
#pragma once

#include "rules/portable.h"

namespace ioattn::rules {

/// A stage's first and second derivatives at one score.
template <class V>
struct Slopes {
  V first, second;
};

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
