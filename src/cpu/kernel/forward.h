// The forward pass of one block of queries: an online softmax over the tiles of keys.
#pragma once

#include "cpu/kernel/dropout.h"
#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/tokens.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
class Forward {
 public:
  Forward(const ForwardCall& call, const ForwardTask& task, Arena& arena)
      : call_(call),
        problem_(call.problem),
        task_(task),
        scratch_(arena, problem_),
        dropout_(problem_.dropout),
        block_(block_of(problem_, task, task.heads.begin)) {
    block_.heads = task.heads.size();
  }

  void run() {
    if (task_.stage == Stage::combine) return combine();
    for (int i = 0; i < block_.query_tiles(); ++i)
      reset(scratch_.tiles[i], block_.query_tile(i).queries.size());
    for_each_tile(call_, block_, scratch_, *this, MatrixUnit::kPresent ? kPanelTiles : 1);
    for (int i = 0; i < block_.query_tiles(); ++i)
      conclude(block_.query_tile(i), scratch_.tiles[i]);
  }

  /// Takes the column's keys and values where they lie, if it can and the block is too small to
  /// repay their packing.
  bool read_in_place(const Tile& column) {
    constexpr int kMostTiles = 4;
    if (kTerms > 1 || block_.query_tiles() > kMostTiles) return false;
    const Slice keys = column.key_rows(call_.k, problem_.dim, column.keys.begin);
    const Matrix<T> v = in_place<T>(column.key_rows(call_.v, problem_.v_dim, column.keys.begin));
    k_ = in_place<T>(keys);
    v_t_ = transposed(v);
    const bool in_one_page = keys.rows.size() == column.keys.size();
    return in_one_page && k_.data != nullptr && v.data != nullptr && is_harmless(column, k_, v);
  }

  void prepare_keys(const Tile& tile, int first_key) {
    const int keys = tile.keys.size();
    k_ = pair_columns(scratch_.k, keys, problem_.dim, scratch_.k_pairs.from(first_key))
             .from(-first_key);
    pair_rows(scratch_.v, keys, problem_.v_dim);
    const int first = first_key / kTerms;
    v_t_ = reused_transpose(scratch_.v, ceil_div(keys, kTerms), problem_.v_dim,
                            scratch_.v_pairs_t.from(0, first))
               .from_term(-first);
  }

  void step(const Tile& tile, int index, int first_key) {
    if (!std::exchange(started_[index], true)) {
      start(tile, scratch_.tiles[index]);
      if (index + 1 < block_.query_tiles())
        prefetch(block_.query_tile(index + 1).rows_of_q(call_.q));
    }
    if (is_last_step(tile)) prefetch(tile.query_rows(call_.out, problem_.v_dim));
    // A whole tile's scores for a panel would not fit the first cache.
    for_each_strip<T, MatrixUnit::kPresent>(tile, [&](const Tile& strip) {
      attend(strip, scratch_.tiles[index].from(strip.queries.begin % kQueryTile), first_key);
    });
  }

 private:
  using Queries = typename ForwardScratch<T>::Queries;

  void combine() {
    const Queries& queries = scratch_.tiles[0];
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      reset(queries, task_.queries.size());
      for (int i = 0; i < task_.parts.count; ++i)
        combine_part(part_at<T>(task_.parts, head, i), queries);
      finish(block_of(problem_, task_, head), queries);
    }
  }

  void attend(const Tile& tile, const Queries& queries, int first_key) {
    const auto scaled = compute_scores(tile, k_.from(first_key), queries.q_t, scratch_);
    if (kTerms > 1 && !problem_.dropout.on()) {
      update_softmax<PairedRows<T>>(tile, queries, scaled);
    } else {
      update_softmax<PlainRows<T>>(tile, queries, scaled);
      dropout_.draw(tile);
      dropout_.apply(tile, scratch_.scores_t);
      pair_rows(scratch_.scores_t, tile.keys.size(), tile.queries.size());
    }
    multiply<T>({.left = v_t_.from_term(first_key / kTerms),
                 .right = scratch_.scores_t,
                 .result = queries.out_t,
                 .rows = problem_.v_dim,
                 .columns = tile.queries.size(),
                 .depth = tile.keys.size(),
                 .update = Update::rescale_and_add,
                 .column_scales = scratch_.rescale});
  }

  void start(const Tile& tile, const Queries& queries) {
    pack_queries(call_, task_.sequence, tile, scratch_.staging);
    transpose_queries(scratch_.staging, tile.queries.size(), problem_.dim, queries.q_t);
    pair_rows(queries.q_t, problem_.dim, tile.queries.size());
  }

  void reset(const Queries& queries, int count) {
    clear(queries.out_t, round_up(problem_.v_dim, kLanes<T>), count);
    for (int i = 0; i < count; i += kLanes<T>) {
      store(queries.max + i, splat(-kInfinity<T>));
      store(queries.sum + i, Vec<T>{});
    }
  }

  /// Four chains hide the latency of the comparison.
  static Vec<T> column_max(Matrix<T> scores_t, int keys) {
    Vec<T> max = splat(-kInfinity<T>);
    Vec<T> chains[] = {max, max, max, max};
    int key = 0;
    for (; key + 4 <= keys; key += 4) {
      IOATTN_UNROLL for (int i = 0; i < 4; ++i) {
        chains[i] = larger(chains[i], load(scores_t[key + i]));
      }
    }
    for (; key < keys; ++key) max = larger(max, load(scores_t[key]));
    return larger(larger(larger(chains[0], chains[1]), larger(chains[2], chains[3])), max);
  }

  /// Turns the scores into weights relative to the new maximum, and leaves in `rescale` the factor
  /// that brings earlier sums to it. `Rows` stores the weights.
  template <class Rows>
  void update_softmax(const Tile& tile, const Queries& queries, PendingScale<T> scaled) {
    const int keys = tile.keys.size();
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      const Matrix<T> scores_t = scratch_.scores_t.from(0, i);
      const Vec<T> old_max = load(queries.max + i);
      const Vec<T> max = larger(old_max, scaled(column_max(scores_t, keys)));
      const Vec<T> shift = shift_of<T>(max);
      Vec<T> sum{};
      const auto exponent = [&](int key) { return scaled(load(scores_t[key])) - shift; };
      Rows weights = {scores_t};
      for_each_exp<T>(keys, exponent, [&](int key, Vec<T> weight) {
        weights.set(key, weight);
        sum += weight;
      });
      weights.finish(keys);
      const Vec<T> rescale = exp_nonpositive<T>(old_max - shift);
      store(scratch_.rescale + i, rescale);
      store(queries.max + i, max);
      store(queries.sum + i, mul_add(load(queries.sum + i), rescale, sum));
    }
  }

  /// Finishes a tile, or leaves its part.
  void conclude(const Tile& tile, const Queries& queries) {
    if (task_.stage == Stage::whole) return finish(tile, queries);
    const Matrix<T> part = own_part<T>(task_, tile.head);
    const int count = task_.queries.size();
    copy(queries.out_t, problem_.v_dim, count, part);
    copy(Matrix<T>{.data = queries.max}, 1, count, part.from(problem_.v_dim));
    copy(Matrix<T>{.data = queries.sum}, 1, count, part.from(problem_.v_dim + 1));
  }

  void combine_part(Matrix<T> part, const Queries& queries) {
    for (int i = 0; i < task_.queries.size(); i += kLanes<T>) {
      const Vec<T> old_max = load(queries.max + i);
      const Vec<T> its_max = load(part[problem_.v_dim] + i);
      const Vec<T> max = larger(old_max, its_max);
      const Vec<T> rescale = exp_nonpositive<T>(old_max - shift_of<T>(max));
      const Vec<T> weight = exp_nonpositive<T>(its_max - shift_of<T>(max));
      const auto join = [&](T* total, const T* more) {
        store(total + i, mul_add(load(total + i), rescale, load(more + i) * weight));
      };
      for (int c = 0; c < problem_.v_dim; ++c) join(queries.out_t[c], part[c]);
      join(queries.sum, part[problem_.v_dim + 1]);
      store(queries.max + i, max);
    }
  }

  void finish(const Tile& tile, const Queries& queries) {
    finish_totals(call_, tile, queries.max, queries.sum);
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      const Vec<T> sum = load(queries.sum + i);
      for (int c = 0; c < problem_.v_dim; ++c) normalize(queries.out_t[c] + i, sum);
    }
    unpack_transposed(queries.out_t, output_scale<T>(tile), scratch_.staging,
                      tile.query_rows(call_.out, problem_.v_dim));
  }

  const ForwardCall& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const ForwardScratch<T> scratch_;
  TileDropout<T> dropout_;
  Tile block_;
  /// The panel's keys and values from its start, as the products read them.
  Matrix<T> k_;
  LeftOperand<T> v_t_ = {};
  /// Queries are packed at their first step, so that the step before can prefetch them.
  std::array<bool, kMaxBlockTiles> started_ = {};
};

}  // namespace ioattn::cpu::IOATTN_ISA
