// A tile's scores, for both passes. An option that changes scores belongs here, and branches once a
// tile.
#pragma once

#include "cpu/kernel/exp.h"
#include "cpu/kernel/functions.h"
#include "cpu/kernel/hide.h"
#include "cpu/kernel/product.h"

namespace ioattn::cpu::IOATTN_ISA {

/// What the rules for scores ask of a vector.
template <class T>
struct Math {
  static Vec<T> fma(Vec<T> a, Vec<T> b, Vec<T> c) { return mul_add(a, b, c); }
  static Vec<T> abs(Vec<T> x) { return magnitude<T>(x); }
  static Vec<T> tanh(Vec<T> x) { return hyperbolic_tangent<T>(x); }
};

template <class T>
void add_alibi(const Tile& tile, Matrix<T> bias_t) {
  const Problem& problem = tile.problem;
  const Slice slope = element_of(problem.changes.slopes, problem, tile.sequence.number, tile.head);
  // From the grid, so that a huge distance is rounded alike in a whole tile and in a strip of it.
  const int first = tile.queries.begin % kQueryTile;
  const auto alibi =
      rules::Alibi<T>::at(read_number<T>(slope), problem.sequences.positions, tile.sequence,
                          tile.queries.begin - first, tile.keys.begin);
  for_each_vector<T>(tile, [=](int key, int i) {
    const Vec<T> distance = (lane_numbers<T>() + static_cast<T>(first + i - key)) + alibi.corner;
    store(bias_t[key] + i, alibi.template add_to<Math<T>>(load(bias_t[key] + i), distance));
  });
}

/// Turns the products in scratch.scores_t into scores.
template <class T>
void change_scores(const Tile& tile, const StepScratch<T>& scratch) {
  const Problem& problem = tile.problem;
  const rules::ScoreChanges& changes = problem.changes;
  const Matrix<T> scores_t = scratch.scores_t;
  const Matrix<T> bias_t = scratch.bias_t;
  pack_bias(tile, changes.bias, scratch.staging, bias_t);
  if (changes.slopes.on()) add_alibi(tile, bias_t);

  const bool capped = changes.softcap != 0;
  const auto softcap = rules::Softcap<T>::of(changes.softcap, problem.scale);
  const Matrix<T> x_t = capped ? scratch.squashed_t : scores_t;
  const T factor = capped ? softcap.cap : static_cast<T>(problem.scale);
  if (capped) {
    for_each_vector<T>(tile, [=](int key, int i) {
      store(x_t[key] + i, softcap.template squash<Math<T>>(load(scores_t[key] + i)));
    });
  }
  for_each_vector<T>(tile, [=](int key, int i) {
    const Vec<T> bias = load(bias_t[key] + i);
    store(scores_t[key] + i, rules::biased<Math<T>>(load(x_t[key] + i), factor, bias));
  });
}

/// What multiplies q.k. If scores are changed, change_scores applies the call's scale.
template <class T>
T product_scale(const Problem& problem, int sequence, int kv_head) {
  const double scale = problem.changes.any() ? 1 : problem.scale;
  return static_cast<T>(scale * scale_of(problem.q_scale, sequence, kv_head) *
                        scale_of(problem.k_scale, sequence, kv_head));
}

/// Whether finish_scores has nothing to do.
inline bool products_are_scores(const Tile& tile) {
  return !tile.problem.changes.any() && !tile.has_hidden_blocks && !tile.partly_masked &&
         !tile.needs_mask_mod && !has_drafts(tile) && tile.problem.score_mod == nullptr &&
         tile.sequence.visibility.sees_all(tile.queries, tile.keys);
}

template <class T>
void apply_masks(const Tile& tile, const StepScratch<T>& scratch) {
  const Matrix<T> scores_t = scratch.scores_t;
  if (!tile.sequence.visibility.sees_all(tile.queries, tile.keys)) hide_unseen(tile, scores_t);
  if (tile.has_hidden_blocks) hide_blocks(tile, scores_t);
  if (tile.partly_masked) hide_masked(tile, scores_t);
  if (has_drafts(tile)) hide_drafts(tile, scores_t);
  if (tile.needs_mask_mod) hide_by_function(tile, scratch);
}

/// Changes and hides the scaled products in scratch.scores_t.
template <class T>
IOATTN_OUTLINE void finish_scores(const Tile& tile, const StepScratch<T>& scratch) {
  const Problem& problem = tile.problem;
  if (problem.changes.any()) change_scores(tile, scratch);
  const bool surely_valid = problem.score_mod == nullptr || modify_scores(tile, scratch);
  apply_masks(tile, scratch);
  if (!surely_valid) find_fault(tile, *problem.score_mod, scratch);
}

/// The positive factor that a tile's scores still lack. Only the matrix unit leaves one, as it
/// would need a pass of its own to apply it.
template <class T>
struct PendingScale {
  T factor = 1;

  Vec<T> operator()(Vec<T> x) const { return MatrixUnit::kPresent ? x * factor : x; }
};

/// Leaves a tile's final scores in scratch.scores_t, in natural-log units, with -inf for a hidden
/// key, except for the scale that it returns. The backward pass gets the very bits that the forward
/// pass did.
template <class T>
[[nodiscard]] PendingScale<T> compute_scores(const Tile& tile, Matrix<T> k, Matrix<T> q_t,
                                             const StepScratch<T>& scratch) {
  const T scale = product_scale<T>(tile.problem, tile.sequence.number, tile.kv_head);
  const bool pending = MatrixUnit::kPresent && scale > 0 && products_are_scores(tile);
  multiply<T>({.left = as_is(k),
               .right = q_t,
               .result = scratch.scores_t,
               .rows = tile.keys.size(),
               .columns = tile.queries.size(),
               .depth = tile.problem.dim,
               .scale = pending ? 1 : scale});
  if (pending) return {scale};
  finish_scores(tile, scratch);
  return {};
}

/// Takes the gradients of the scores last computed back to those of the scaled products.
template <class T>
void differentiate_softcap(const Tile& tile, Matrix<T> squashed_t, Matrix<T> dscores_t) {
  for_each_vector<T>(tile, [=](int key, int i) {
    const Vec<T> dscore = load(dscores_t[key] + i);
    const auto slope = rules::Softcap<T>::template derivative<Math<T>>(load(squashed_t[key] + i));
    // A hidden score's product may be NaN.
    store(dscores_t[key] + i, dscore == 0 ? dscore : dscore * slope);
  });
}

}  // namespace ioattn::cpu::IOATTN_ISA
