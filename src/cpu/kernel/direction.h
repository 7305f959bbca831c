// The tangents of a tile's scores along one direction, once its weights are in scratch.scores_t.
// Even for bf16 inputs, these kernels multiply in fp32 and use no bf16 dot products.
#pragma once

#include "cpu/kernel/recompute.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Gives 0 where the weight is 0, since a hidden score's tangent `x` may be NaN.
template <class V>
V unless_hidden(V weight, V x) {
  return weight == 0 ? V{} : x;
}

/// products_t (+)= k q_t, without the scale.
template <class T>
void multiply_keys(const Tile& tile, Matrix<T> k, Matrix<T> q_t, Matrix<T> products_t,
                   Update update) {
  multiply<T>({.left = as_is(k),
               .right = q_t,
               .result = products_t,
               .rows = tile.keys.size(),
               .columns = tile.queries.size(),
               .depth = tile.problem.dim,
               .update = update});
}

/// The derivatives of softcap and score_mod at the scores last computed.
template <class T>
class TileStages {
 public:
  TileStages(const Tile& tile, const RecomputationScratch<T>& scratch)
      : scratch_(scratch),
        softcap_(rules::Softcap<T>::of(tile.problem.changes.softcap, tile.problem.scale)),
        modified_(tile.problem.score_mod != nullptr && find_slopes(tile, scratch)) {}

  [[nodiscard]] IOATTN_INLINE rules::ScoreStages<Vec<T>> at(int key, int i) const {
    const rules::Slopes<Vec<T>> identity = {splat<T>(1), Vec<T>{}};
    rules::ScoreStages<Vec<T>> stages = {identity, identity};
    if (softcap_.cap != 0)
      stages.softcap = rules::slopes_of<Math<T>>(softcap_, load(scratch_.squashed_t[key] + i));
    if (modified_)
      stages.score_mod = {load(scratch_.slopes_t[key] + i), load(scratch_.curvatures_t[key] + i)};
    return stages;
  }

 private:
  const RecomputationScratch<T>& scratch_;
  rules::Softcap<T> softcap_;
  bool modified_;
};

template <class T>
class TileTangents {
 public:
  using Queries = typename DirectionScratch<T>::Queries;

  TileTangents(const Problem& problem, const Direction& direction,
               const RecomputationScratch<T>& scratch, int number)
      : own(*scratch.along[number]),
        problem_(problem),
        direction_(direction),
        scratch_(scratch),
        scale_(splat(static_cast<T>(problem.scale))) {}

  /// Packs the tangents of a query tile and, for a second derivative, of its LSE.
  void start(const Tile& tile, int index) const {
    const Queries& queries = own.tiles[index];
    const int count = tile.queries.size();
    pack_transposed(tile.query_rows(direction_.q, problem_.dim), queries.q, queries.q_t);
    if (direction_.lse.data == nullptr) return;
    for (int i = 0; i < round_up(count, kLanes<T>); ++i)
      queries.lse[i] = i < count ? tile.statistic<T>(direction_.lse, i) : 0;
  }

  /// The buffers of a tile, or of a strip of it.
  [[nodiscard]] Queries queries_of(const Tile& tile, int index) const {
    const Queries& all = own.tiles[index];
    const int first = tile.queries.begin % kQueryTile;
    return {all.q.from(first), all.q_t.from(0, first), all.lse + first, all.delta + first};
  }

  /// `k` and `q_t` are the tile's own keys and queries.
  IOATTN_OUTLINE void compute(const Tile& tile, int index, Matrix<T> k, Matrix<T> q_t) const {
    pack_seen(tile, direction_.k, problem_.dim, own.k);
    pack_seen(tile, direction_.v, problem_.v_dim, own.v);
    multiply_keys(tile, k, queries_of(tile, index).q_t, own.products_t, Update::assign);
    multiply_keys(tile, own.k, q_t, own.products_t, Update::add);
    if (direction_.bias.on()) pack_bias(tile, direction_.bias, scratch_.staging, own.bias_t);
  }

  [[nodiscard]] IOATTN_INLINE rules::ScoreTangent<Vec<T>> at(
      const rules::ScoreStages<Vec<T>>& stages, int key, int i) const {
    return stages.tangent(load(own.products_t[key] + i) * scale_,
                          direction_.bias.on() ? load(own.bias_t[key] + i) : Vec<T>{});
  }

  const DirectionScratch<T>& own;

 private:
  /// A key that has no weight in the tile gets zeros, if its row could spoil a product.
  void pack_seen(const Tile& tile, const View& view, int columns, Matrix<T> to) const {
    pack_keys(tile, view, columns, to);
    if (!has_masks(problem_) || !has_extreme(to, tile.keys.size(), columns)) return;
    for (int key = 0; key < tile.keys.size(); ++key) {
      if (is_zero(scratch_.scores_t[key], tile.queries.size())) clear(to.from(key), 1);
    }
  }

  const Problem& problem_;
  const Direction& direction_;
  const RecomputationScratch<T>& scratch_;
  Vec<T> scale_;
};

}  // namespace ioattn::cpu::IOATTN_ISA
