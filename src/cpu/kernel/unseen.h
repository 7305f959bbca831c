// A hidden key's weight is zero, but zero times NaN or infinity is NaN. Rows that hold such numbers
// are rare, so kernels only look for them, and then clear those that are out of sight.
#pragma once

#include "cpu/kernel/scores.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Whether anything but positions hides keys. No kernel reads a key that positions hide from all.
inline bool has_masks(const Problem& problem) {
  return problem.mask.on() || problem.block_mask.on() || problem.changes.bias.on() ||
         problem.mask_mod != nullptr || problem.cache.draft_mask.on();
}

template <class T>
bool is_zero(const T* row, int columns) {
  bool zero = true;
  for (int c = 0; c < columns; ++c) zero &= row[c] == 0;
  return zero;
}

/// Whether some packed rows hold a NaN, or a number of rules::kExtreme or more.
template <class T>
IOATTN_OUTLINE bool has_extreme(Matrix<T> matrix, int rows, int columns) {
  auto ordinary = Vec<T>{} == 0;
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < columns; c += kLanes<T>)
      ordinary &= magnitude<T>(load(matrix[row] + c)) < T{rules::kExtreme};
  }
  bool all = true;
  for (int lane = 0; lane < kLanes<T>; ++lane) all &= ordinary[lane] != 0;
  return !all;
}

/// Whether a column's keys and values can spoil no query from which a mask hides them.
template <class T>
bool is_harmless(const Tile& column, Matrix<T> k, Matrix<T> v) {
  const Problem& problem = column.problem;
  const int keys = column.keys.size();
  return !has_masks(problem) ||
         (!has_extreme(k, keys, problem.dim) && !has_extreme(v, keys, problem.v_dim));
}

/// Clears the rows of scratch.k and scratch.v, which hold the keys `packed`, that no query of the
/// tile sees. It uses up scratch.scores_t.
template <class T>
IOATTN_OUTLINE void clear_unseen_keys(const Tile& tile, Span packed,
                                      const StepScratch<T>& scratch) {
  clear(scratch.scores_t, tile.keys.size());
  if (tile.problem.changes.any()) change_scores(tile, scratch);
  apply_masks(tile, scratch);
  for (int key = packed.begin; key < packed.end; ++key) {
    bool seen = false;
    for (int i = 0; i < tile.queries.size() && tile.keys.contains(key); ++i)
      seen |= scratch.scores_t[key - tile.keys.begin][i] != -kInfinity<T>;
    if (seen) continue;
    clear(scratch.k.from(key - packed.begin), 1);
    clear(scratch.v.from(key - packed.begin), 1);
  }
}

}  // namespace ioattn::cpu::IOATTN_ISA
