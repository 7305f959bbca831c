// The buffers that a task works in. T is the type of the arithmetic: double for float64, and
// otherwise float.
//
// A name that ends in _t is a transposed tile, with a column for each query. Vectors run along the
// queries, so a softmax needs no sum across lanes and no key is ever padded.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "cpu/functions.h"
#include "cpu/task.h"
#include "problem/arena.h"
#include "problem/problem.h"

namespace ioattn::cpu {

/// A multiple of every instruction set's lanes.
inline constexpr int kPadding = 16;
/// A block's buffers take about a large second-level cache. Less is slower even where that cache is
/// smaller: they are read in order, while each further block gathers K and V once more.
inline constexpr int kBlockBytes = 2 << 20;
inline constexpr int kMaxBlockTiles = 16;
/// The most tiles of keys in a step of the forward pass on the matrix unit.
inline constexpr int kPanelTiles = 4;

inline bool in_double(const Problem& problem) { return problem.dtype == DType::float64; }

/// The room for one number in scratch memory.
inline int number_bytes(const Problem& problem) { return in_double(problem) ? 8 : 4; }

/// Row-major, with every row aligned and padded to whole vectors.
template <class T>
struct Matrix {
  T* data = nullptr;
  i64 stride = 0;

  T* operator[](i64 row) const { return data + row * stride; }
  [[nodiscard]] Matrix from(i64 row, i64 column = 0) const {
    return {.data = data + row * stride + column, .stride = stride};
  }
};

/// An odd multiple of the padding, so that a column does not crowd into a few cache sets.
constexpr int stride_of(int columns) { return round_up(columns, kPadding) | kPadding; }

/// A row for each query or key.
template <class T>
Matrix<T> take_rows(Arena& arena, int rows, int columns) {
  const int stride = stride_of(columns);
  return {.data = arena.take<T>(static_cast<std::size_t>(rows) * stride), .stride = stride};
}

template <class T>
Matrix<T> take_transposed(Arena& arena, int rows) {
  return take_rows<T>(arena, round_up(rows, kPadding), kQueryTile);
}

/// The most query tiles in a block, if each query keeps `values` numbers.
inline int block_tiles(const Problem& problem, int values) {
  const int tile_bytes = kQueryTile * values * number_bytes(problem);
  const i64 of_group = i64{problem.group()} * ceil_div(problem.queries, kQueryTile);
  const auto most = static_cast<int>(min<i64>(kMaxBlockTiles, of_group));
  return max(1, min(kBlockBytes / tile_bytes, most));
}

inline int forward_block_tiles(const Problem& problem) {
  return block_tiles(problem, problem.dim + problem.v_dim);
}

inline int backward_block_tiles(const Problem& problem) {
  return block_tiles(problem, (3 + 2 * problem.directions) * problem.dim + 2 * problem.v_dim);
}

/// Room for an operand that the bf16 dot product takes in pairs. Other dtypes need none.
template <class T>
Matrix<T> take_pairs(Arena& arena, const Problem& problem, int rows, int columns) {
  return take_rows<T>(arena, problem.dtype == DType::bfloat16 ? rows : 0, columns);
}

/// What both passes use afresh at every step, which has up to `step_keys` keys.
template <class T>
struct StepScratch {
  Matrix<T> k, v;  ///< The tile last packed.
  Matrix<T> k_pairs, scores_t;
  Matrix<T> staging;       ///< A query tile's rows, on their way to or from a transposed tile.
  Matrix<T> bias_t;        ///< It includes ALiBi.
  Matrix<T> squashed_t;    ///< The softcap's tanh.
  Matrix<T> unmodified_t;  ///< The scores that score_mod takes.
  InterpreterScratch interpreter;

  StepScratch(Arena& arena, const Problem& problem, int step_keys = kKeyTile)
      : k(take_rows<T>(arena, kKeyTile, problem.dim)),
        v(take_rows<T>(arena, kKeyTile, problem.v_dim)),
        k_pairs(take_pairs<T>(arena, problem, step_keys, ceil_div(problem.dim, 2))),
        scores_t(take_transposed<T>(arena, step_keys)),
        staging(take_rows<T>(arena, kQueryTile, std::max({problem.dim, problem.v_dim, kKeyTile}))),
        bias_t(take_transposed<T>(arena, problem.changes.any() ? kKeyTile : 0)),
        squashed_t(take_transposed<T>(arena, problem.changes.softcap != 0 ? kKeyTile : 0)),
        unmodified_t(take_transposed<T>(arena, problem.score_mod != nullptr ? kKeyTile : 0)),
        interpreter(arena, problem) {}
};

/// The decode kernel's own buffers have a row for each query of each head.
template <class T>
struct DecodeScratch : StepScratch<T> {
  Matrix<T> q, scores, out;
  Matrix<T> fresh;  ///< What one tile of keys adds to `out`.
  Matrix<T> sums;   ///< A vector, whose lanes add up to the softmax's sum.
  T* max;
  T* rescale;

  DecodeScratch(Arena& arena, const Problem& problem) : StepScratch<T>(arena, problem) {
    const auto rows = static_cast<int>(min<i64>(i64{problem.heads} * problem.queries, kQueryTile));
    q = take_rows<T>(arena, rows, problem.dim);
    scores = take_rows<T>(arena, rows, kKeyTile);
    out = take_rows<T>(arena, rows, problem.v_dim);
    fresh = take_rows<T>(arena, rows, problem.v_dim);
    sums = take_rows<T>(arena, rows, kPadding);
    max = arena.take<T>(rows);
    rescale = arena.take<T>(rows);
  }
};

template <class T>
struct ForwardScratch : StepScratch<T> {
  struct Queries {
    Matrix<T> q_t, out_t;
    T* max = nullptr;
    T* sum = nullptr;

    [[nodiscard]] Queries from(int query) const {
      return {q_t.from(0, query), out_t.from(0, query), max + query, sum + query};
    }
  };
  Queries tiles[kMaxBlockTiles];
  T* rescale;
  Matrix<T> v_pairs_t;  ///< A row for each channel, for the matrix unit.

  ForwardScratch(Arena& arena, const Problem& problem)
      : StepScratch<T>(arena, problem, step_keys(problem)),
        rescale(arena.take<T>(kQueryTile)),
        v_pairs_t(take_pairs<T>(arena, problem, round_up(problem.v_dim, kPadding),
                                step_keys(problem) / 2)) {
    for (int i = 0, count = forward_block_tiles(problem); i < count; ++i) {
      tiles[i] = {.q_t = take_transposed<T>(arena, problem.dim),
                  .out_t = take_transposed<T>(arena, problem.v_dim),
                  .max = arena.take<T>(kQueryTile),
                  .sum = arena.take<T>(kQueryTile)};
    }
  }

 private:
  static int step_keys(const Problem& problem) {
    return (problem.dtype == DType::bfloat16 ? kPanelTiles : 1) * kKeyTile;
  }
};

/// The tangents along one direction.
template <class T>
struct DirectionScratch {
  struct Queries {
    Matrix<T> q, q_t;
    T* lse = nullptr;
    T* delta = nullptr;
  };
  Queries tiles[kMaxBlockTiles];
  Matrix<T> k, v, products_t, bias_t;

  DirectionScratch(Arena& arena, const Problem& problem)
      : k(take_rows<T>(arena, kKeyTile, problem.dim)),
        v(take_rows<T>(arena, kKeyTile, problem.v_dim)),
        products_t(take_transposed<T>(arena, kKeyTile)),
        bias_t(take_transposed<T>(arena, kKeyTile)) {
    for (int i = 0, count = backward_block_tiles(problem); i < count; ++i) {
      tiles[i] = {.q = take_rows<T>(arena, kQueryTile, problem.dim),
                  .q_t = take_transposed<T>(arena, problem.dim),
                  .lse = arena.take<T>(kQueryTile),
                  .delta = arena.take<T>(kQueryTile)};
    }
  }
};

/// What a pass that rebuilds the weights from the LSE uses at every step.
template <class T>
struct RecomputationScratch : StepScratch<T> {
  Matrix<T> few_scores;  ///< A row for each query, if the sequence has few.
  std::optional<DirectionScratch<T>> along[2];
  Matrix<T> slopes_t, curvatures_t;  ///< score_mod's two derivatives, if there is a direction.

  RecomputationScratch(Arena& arena, const Problem& problem)
      : StepScratch<T>(arena, problem),
        few_scores(take_rows<T>(arena, kPadding, kKeyTile)),
        slopes_t(take_transposed<T>(arena, problem.directions > 0 ? kKeyTile : 0)),
        curvatures_t(take_transposed<T>(arena, problem.directions > 0 ? kKeyTile : 0)) {
    for (int i = 0; i < problem.directions; ++i) along[i].emplace(arena, problem);
  }
};

template <class T>
struct TangentScratch : RecomputationScratch<T> {
  struct Queries {
    Matrix<T> q_t, sums_t;
    T* lse = nullptr;
    T* lse_rest = nullptr;
    T* total = nullptr;
  };
  Queries tiles[kMaxBlockTiles];
  Matrix<T> terms_t, out_t;

  TangentScratch(Arena& arena, const Problem& problem)
      : RecomputationScratch<T>(arena, problem),
        terms_t(take_transposed<T>(arena, kKeyTile)),
        out_t(take_transposed<T>(arena, problem.v_dim)) {
    for (int i = 0, count = backward_block_tiles(problem); i < count; ++i) {
      tiles[i] = {.q_t = take_transposed<T>(arena, problem.dim),
                  .sums_t = take_transposed<T>(arena, problem.v_dim),
                  .lse = arena.take<T>(kQueryTile),
                  .lse_rest = arena.take<T>(kQueryTile),
                  .total = arena.take<T>(kQueryTile)};
    }
  }
};

template <class T>
struct BackwardScratch : RecomputationScratch<T> {
  struct Queries {
    Matrix<T> q, q_t, dout, dout_t, dq_t;
    T* lse = nullptr;
    T* lse_rest = nullptr;
    T* delta = nullptr;  ///< dout . out - dlse

    /// A row of q and dout holds `terms` queries.
    [[nodiscard]] Queries from(int query, int terms) const {
      return {q.from(query / terms), q_t.from(0, query),  dout.from(query / terms),
              dout_t.from(0, query), dq_t.from(0, query), lse + query,
              lse_rest + query,      delta + query};
    }
  };
  Queries tiles[kMaxBlockTiles];
  Matrix<T> dscores_t, out_t;
  Matrix<T> dproducts_t;  ///< With a direction, dscores_t holds the tangents of these.
  Matrix<T> k_row_pairs, k_pairs_t, dscore_pairs_t;

  BackwardScratch(Arena& arena, const Problem& problem)
      : RecomputationScratch<T>(arena, problem),
        dscores_t(take_transposed<T>(arena, kKeyTile)),
        out_t(take_transposed<T>(arena, problem.v_dim)),
        dproducts_t(take_transposed<T>(arena, problem.directions > 0 ? kKeyTile : 0)),
        k_row_pairs(take_pairs<T>(arena, problem, kKeyTile / 2, problem.dim)),
        k_pairs_t(take_pairs<T>(arena, problem, round_up(problem.dim, kPadding), kKeyTile / 2)),
        dscore_pairs_t(take_pairs<T>(arena, problem, kKeyTile / 2, kQueryTile)) {
    for (int i = 0, count = backward_block_tiles(problem); i < count; ++i) {
      tiles[i] = {.q = take_rows<T>(arena, kQueryTile, problem.dim),
                  .q_t = take_transposed<T>(arena, problem.dim),
                  .dout = take_rows<T>(arena, kQueryTile, problem.v_dim),
                  .dout_t = take_transposed<T>(arena, problem.v_dim),
                  .dq_t = take_transposed<T>(arena, problem.dim),
                  .lse = arena.take<T>(kQueryTile),
                  .lse_rest = arena.take<T>(kQueryTile),
                  .delta = arena.take<T>(kQueryTile)};
    }
  }
};

template <template <class> class Buffers>
std::size_t bytes_of(const Problem& problem) {
  Arena arena;
  if (in_double(problem)) {
    [[maybe_unused]] const Buffers<double> buffers(arena, problem);
  } else {
    [[maybe_unused]] const Buffers<float> buffers(arena, problem);
  }
  return round_up(arena.bytes(), Arena::kAlignment);
}

template <class T>
Matrix<T> part_at(const Parts& parts, int head, int split) {
  const Matrix<T> all = {.data = static_cast<T*>(parts.data), .stride = parts.stride};
  return all.from((i64{head} * parts.count + split) * parts.rows);
}

/// The part that a forward task leaves for one of its heads.
template <class T>
Matrix<T> own_part(const ForwardTask& task, int head) {
  return part_at<T>(task.parts, head, task.keys.begin / task.parts.keys_per_split);
}

/// The output's rows, then the maximum and the sum.
inline int forward_part_rows(const Problem& problem) { return problem.v_dim + 2; }

/// One key's row holds its dk and then its dv.
inline int key_sums_stride(const Problem& problem) {
  return stride_of(round_up(problem.dim, kPadding) + problem.v_dim);
}

/// The running gradients of a task's keys.
template <class T>
struct KeySums {
  Matrix<T> dk, dv;

  KeySums(void* memory, const Problem& problem)
      : dk{.data = static_cast<T*>(memory), .stride = key_sums_stride(problem)},
        dv(dk.from(0, round_up(problem.dim, kPadding))) {}

  [[nodiscard]] Matrix<T> both() const { return dk; }
};

}  // namespace ioattn::cpu
