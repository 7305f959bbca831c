// What score_mod and mask_mod do to a tile's scores and their gradients.
#pragma once

#include "cpu/kernel/tile_function.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Calls visit(the output's row, key) for each key of the tile.
template <class Element, class T, class Visit>
void for_each_output_row(const TileFunction<T>& function, const program::Program& program,
                         Matrix<T> scores_t, Matrix<T> seeds_t, const Visit& visit) {
  function.run_core(program, scores_t, seeds_t, [&](const Interpreter<T>& core, Span keys) {
    for (int key = keys.begin; key < keys.end; ++key)
      visit(core.template row<const Element>(core.output(), key - keys.begin), key);
    return true;
  });
}

/// Records a fault if a check fails at a score that scratch.scores_t leaves visible.
template <class T>
IOATTN_OUTLINE void find_fault(const Tile& tile, const program::BoundFunction& bound,
                               const StepScratch<T>& scratch) {
  const TileFunction<T> function(tile, bound, scratch.interpreter);
  FunctionFault& fault = *FunctionState(tile.problem).fault;
  function.compute_lines();
  for_each_output_row<i64>(function, function.staged().valid, scratch.unmodified_t, {},
                           [&](const i64* valid, int key) {
                             for (int i = 0; i < tile.queries.size(); ++i) {
                               if (valid[i] != 0 || scratch.scores_t[key][i] == -kInfinity<T> ||
                                   fault.found.exchange(true))
                                 continue;
                               fault.function = &bound;
                               fault.sequence = tile.sequence.number;
                               fault.head = tile.head;
                               fault.query = function.first_query() + i;
                               fault.key = tile.keys.begin + key;
                             }
                           });
}

/// Applies score_mod, and keeps the earlier scores in scratch.unmodified_t. It leaves the spare
/// lanes alone, where the function may give NaN. Returns whether its checks surely hold.
template <class T>
IOATTN_OUTLINE bool modify_scores(const Tile& tile, const StepScratch<T>& scratch) {
  const TileFunction<T> function(tile, *tile.problem.score_mod, scratch.interpreter);
  const int count = tile.queries.size();
  copy(scratch.scores_t, tile.keys.size(), count, scratch.unmodified_t);
  function.compute_lines();
  for_each_output_row<T>(function, function.staged().value, scratch.unmodified_t, {},
                         [&](const T* modified, int key) {
                           T* scores = scratch.scores_t[key];
#pragma omp simd
                           for (int i = 0; i < count; ++i)
                             scores[i] = scores[i] == -kInfinity<T> ? scores[i] : modified[i];
                         });
  return function.surely_valid();
}

/// Applies mask_mod, which must come after the other masks.
template <class T>
IOATTN_OUTLINE void hide_by_function(const Tile& tile, const StepScratch<T>& scratch) {
  const TileFunction<T> function(tile, *tile.problem.mask_mod, scratch.interpreter);
  const int count = tile.queries.size();
  function.compute_lines();
  if (!function.surely_valid()) find_fault(tile, *tile.problem.mask_mod, scratch);
  for_each_output_row<i64>(function, function.staged().value, {}, {},
                           [&](const i64* visible, int key) {
                             T* scores = scratch.scores_t[key];
#pragma omp simd
                             for (int i = 0; i < count; ++i)
                               scores[i] = visible[i] != 0 ? scores[i] : -kInfinity<T>;
                           });
}

/// What mask_mod shows of a tile that its bounds leave open, as the lowest bits. A tile in which a
/// check may fail counts as partly visible. This costs far less than the tile's products.
template <class T>
IOATTN_OUTLINE rules::Cells shown_by_function(const Tile& tile, const InterpreterScratch& scratch) {
  const TileFunction<T> function(tile, *tile.problem.mask_mod, scratch);
  function.compute_lines();
  if (!function.surely_valid()) return {.any = 1};
  i64 any = 0;
  i64 all = 1;
  function.run_core(function.staged().value, {}, {}, [&](const Interpreter<T>& core, Span keys) {
    for (int r = 0; r < keys.size(); ++r) {
      const i64* visible = core.template row<const i64>(core.output(), r);
      for (int i = 0; i < tile.queries.size(); ++i) {
        any |= visible[i];
        all &= visible[i];
      }
    }
    return any == all;
  });
  return {static_cast<u32>(any), static_cast<u32>(all)};
}

/// Takes the gradients in `dscores_t` back to those of the scores before score_mod.
template <class T>
IOATTN_OUTLINE void differentiate_score_mod(const Tile& tile, const StepScratch<T>& scratch,
                                            Matrix<T> dscores_t) {
  const TileFunction<T> function(tile, *tile.problem.score_mod, scratch.interpreter);
  if (function.staged().is_additive()) return;
  function.compute_lines();
  for_each_output_row<T>(function, function.staged().score_gradient, scratch.unmodified_t,
                         dscores_t, [&](const T* gradient, int key) {
                           std::copy_n(gradient, tile.queries.size(), dscores_t[key]);
                         });
}

/// Leaves score_mod's first and second derivatives in scratch.slopes_t and scratch.curvatures_t.
/// Returns false instead if they are 1 and 0.
template <class T>
IOATTN_OUTLINE bool find_slopes(const Tile& tile, const RecomputationScratch<T>& scratch) {
  const TileFunction<T> function(tile, *tile.problem.score_mod, scratch.interpreter);
  if (function.staged().is_additive()) return false;
  function.compute_lines();
  const auto evaluate = [&](const program::Program& program, Matrix<T> to) {
    for_each_vector<T>(tile, [=](int key, int i) { store(to[key] + i, splat<T>(1)); });
    for_each_output_row<T>(function, program, scratch.unmodified_t, to, [&](const T* row, int key) {
      std::copy_n(row, tile.queries.size(), to[key]);
    });
  };
  evaluate(function.staged().score_gradient, scratch.slopes_t);
  evaluate(function.staged().score_curvature, scratch.curvatures_t);
  return true;
}

}  // namespace ioattn::cpu::IOATTN_ISA
