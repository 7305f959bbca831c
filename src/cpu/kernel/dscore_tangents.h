// The tangents of a tile's weights and of its scores' gradients, at a constant dout.
#pragma once

#include "cpu/kernel/direction.h"
#include "cpu/kernel/dropout.h"

namespace ioattn::cpu::IOATTN_ISA {

/// A score's gradient is taken back through score_mod for dbias, and also through softcap for dQ
/// and dK.
enum class BackTo : std::uint8_t { bias, products };

template <class T>
class GradientTangents : public TileTangents<T> {
 public:
  using Primal = typename BackwardScratch<T>::Queries;

  GradientTangents(const BackwardCall& call, const BackwardScratch<T>& scratch)
      : TileTangents<T>(call.problem, call.along, scratch, 0), call_(call), scratch_(scratch) {}

  /// `primal` holds the tile's dout, and an LSE of infinity for a query that has no gradient.
  IOATTN_OUTLINE void start(const Tile& tile, int index, const Primal& primal) const {
    TileTangents<T>::start(tile, index);
    const auto& queries = this->own.tiles[index];
    const int v_dim = call_.problem.v_dim;
    pack_transposed(tile.query_rows(call_.along.out, v_dim), scratch_.staging, scratch_.out_t);
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      store(queries.delta + i,
            column_dots(scratch_.out_t.from(0, i), primal.dout_t.from(0, i), v_dim, kRun));
    }
    for (int i = 0; i < tile.queries.size(); ++i) {
      if (primal.lse[i] == kInfinity<T>) clear(queries.q.from(i), 1);
    }
  }

  /// Replaces the weights in scratch.scores_t, and the final scores' gradients in
  /// scratch.dscores_t, by tangents. The gradients themselves, taken as far back, go to
  /// scratch.dproducts_t.
  IOATTN_OUTLINE void differentiate(const Tile& tile, int index, int first_key,
                                    const Primal& primal, const TileDropout<T>& dropout,
                                    BackTo end) const {
    this->compute(tile, index, scratch_.k.from(first_key), primal.q_t);
    multiply<T>({.left = as_is(this->own.v),
                 .right = primal.dout_t,
                 .result = scratch_.dproducts_t,
                 .rows = tile.keys.size(),
                 .columns = tile.queries.size(),
                 .depth = call_.problem.v_dim,
                 .scale = static_cast<T>(call_.problem.dropout_gain)});
    dropout.apply(tile, scratch_.dproducts_t);
    const TileStages<T> all_stages(tile, scratch_);
    const auto queries = this->queries_of(tile, index);
    for_each_vector<T>(tile, [&](int key, int i) {
      const auto stages = all_stages.at(key, i);
      const auto tangent = this->at(stages, key, i);
      const Vec<T> weight = load(scratch_.scores_t[key] + i);
      const Vec<T> dscore = load(scratch_.dscores_t[key] + i);
      const Vec<T> centred = tangent.score - load(queries.lse + i);
      const Vec<T> difference = load(scratch_.dproducts_t[key] + i) - load(queries.delta + i);
      auto gradient = rules::score_gradient(weight, dscore, centred, difference);
      gradient = rules::pull_back(gradient, stages.score_mod, tangent.biased);
      if (end == BackTo::products)
        gradient = rules::pull_back(gradient, stages.softcap, tangent.product);
      store(scratch_.scores_t[key] + i, unless_hidden(weight, weight * centred));
      store(scratch_.dscores_t[key] + i, unless_hidden(weight, gradient.tangent));
      store(scratch_.dproducts_t[key] + i, unless_hidden(weight, gradient.value));
    });
  }

 private:
  const BackwardCall& call_;
  const BackwardScratch<T>& scratch_;
};

}  // namespace ioattn::cpu::IOATTN_ISA
