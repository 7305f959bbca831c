// The forward pass of one block of queries: an online softmax over the tiles of keys.
#pragma once

#include "cpu/kernel/dropout.h"
#include "cpu/kernel/exp.h"
#include "cpu/kernel/scores.h"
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
        dropout_(problem_.dropout) {}

  void run() {
    const Span keys = {.begin = 0, .end = task_.sequence.key_rows};
    const int kv_head = task_.head / problem_.group();
    const Tile block = {problem_, task_.sequence, task_.head, kv_head, task_.queries, keys};
    for (int i = 0; i < block.query_tiles(); ++i) start(block.query_tile(i), scratch_.tiles[i]);
    for_each_tile(call_, block, scratch_, *this);
    for (int i = 0; i < block.query_tiles(); ++i) finish(block.query_tile(i), scratch_.tiles[i]);
  }

  void step(const Tile& tile, int index, int first_key) {
    const Queries& queries = scratch_.tiles[index];
    compute_scores(tile, scratch_.k.from(first_key), queries.q_t, scratch_);
    round_scores<T>(tile, scratch_.scores_t, kHugeScore);
    update_softmax(tile, queries);
    dropout_.draw(tile);
    dropout_.apply(tile, scratch_.scores_t);
    multiply<T>({.left = transposed(scratch_.v.from(first_key)),
                 .right = scratch_.scores_t,
                 .result = queries.out_t,
                 .rows = problem_.v_dim,
                 .columns = tile.queries.size(),
                 .depth = tile.keys.size(),
                 .update = Update::rescale_and_add,
                 .column_scales = scratch_.rescale});
  }

 private:
  using Queries = typename ForwardScratch<T>::Queries;

  void start(const Tile& tile, const Queries& queries) {
    pack_transposed(tile.query_rows(call_.q, problem_.dim), scratch_.staging, queries.q_t);
    clear(queries.out_t, round_up(problem_.v_dim, kLanes<T>));
    for (int i = 0; i < kQueryTile; i += kLanes<T>) {
      store(queries.max + i, splat(-kInfinity<T>));
      store(queries.sum + i, Vec<T>{});
    }
  }

  /// Four chains hide the latency of the comparison.
  static Vec<T> column_max(Matrix<T> scores_t, int keys, Vec<T> max) {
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
  /// that brings earlier sums to it.
  void update_softmax(const Tile& tile, const Queries& queries) {
    const int keys = tile.keys.size();
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      const Matrix<T> scores_t = scratch_.scores_t.from(0, i);
      const Vec<T> old_max = load(queries.max + i);
      const Vec<T> max = column_max(scores_t, keys, old_max);
      const Vec<T> shift = max == -kInfinity<T> ? Vec<T>{} : max;
      Vec<T> sum{};
      for (int key = 0; key < keys; ++key) {
        const Vec<T> weight = exp_nonpositive<T>(load(scores_t[key]) - shift);
        store(scores_t[key], weight);
        sum += weight;
      }
      const Vec<T> rescale = exp_nonpositive<T>(old_max - shift);
      store(scratch_.rescale + i, rescale);
      store(queries.max + i, max);
      store(queries.sum + i, mul_add(load(queries.sum + i), rescale, sum));
    }
  }

  /// Writes the LSE, and lets the sink join each sum that divides the output.
  void finish_totals(const Tile& tile, const Queries& queries) {
    const bool has_sink = problem_.sinks.on() && !tile.sequence.outside;
    const T sink =
        has_sink ? read_number<T>(element_of(problem_.sinks, problem_, 0, tile.head)) : 0;
    for (int i = 0; i < tile.queries.size(); ++i) {
      rules::Total<double> total = {.top = queries.max[i], .sum = queries.sum[i]};
      if (has_sink) {
        const double shrink = total.join(sink);
        queries.sum[i] = static_cast<T>(total.sum / shrink);
      }
      if (call_.lse.data == nullptr) continue;
      const double lse = tile.set_statistic(call_.lse, i, total.lse());
      if (call_.lse_rest.data != nullptr) tile.set_statistic(call_.lse_rest, i, total.rest(lse));
    }
  }

  void finish(const Tile& tile, const Queries& queries) {
    finish_totals(tile, queries);
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      const Vec<T> sum = load(queries.sum + i);
      for (int c = 0; c < problem_.v_dim; ++c) {
        T* out = queries.out_t[c] + i;
        store(out, sum == 0 ? Vec<T>{} : load(out) / sum);
      }
    }
    unpack_transposed(queries.out_t, static_cast<T>(problem_.dropout_gain), scratch_.staging,
                      tile.query_rows(call_.out, problem_.v_dim));
  }

  const ForwardCall& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const ForwardScratch<T> scratch_;
  TileDropout<T> dropout_;
};

}  // namespace ioattn::cpu::IOATTN_ISA
