// The tangents of one block of queries, by the formulas of rules/tangents.h.
#pragma once

#include "cpu/kernel/direction.h"
#include "cpu/kernel/dropout.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
class Tangent {
 public:
  Tangent(const TangentCall& call, Arena& arena)
      : call_(call),
        problem_(call.problem),
        scratch_(arena, problem_),
        dropout_(problem_.dropout),
        first_(problem_, call.along[0], scratch_, 0),
        last_(problem_, call.along[problem_.directions - 1], scratch_, problem_.directions - 1) {}

  void run(const TangentTask& task) {
    const Span keys = {.begin = 0, .end = task.sequence.visibility.keys};
    const int kv_head = task.head / problem_.group();
    const Tile block = {problem_, task.sequence, task.head, kv_head, task.queries, keys};
    for (int i = 0; i < block.query_tiles(); ++i) start(block.query_tile(i), i);
    for_each_tile(call_, block, scratch_, *this);
    for (int i = 0; i < block.query_tiles(); ++i) finish(block.query_tile(i), i);
  }

  static void prepare_keys(const Tile& /*tile*/, int /*first_key*/) {}

  void step(const Tile& tile, int index, int first_key) {
    const Queries& queries = scratch_.tiles[index];
    const Matrix<T> k = scratch_.k.from(first_key);
    const auto scaled = recompute_scores(tile, call_.q, queries.q_t, k, k, scratch_);
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      rebuild_weights(scratch_.scores_t.from(0, i), scaled, tile.keys.size(), load(queries.lse + i),
                      load(queries.lse_rest + i), [](int, Vec<T>) {});
    }
    dropout_.draw(tile);
    first_.compute(tile, index, k, queries.q_t);
    if (is_second()) {
      last_.compute(tile, index, k, queries.q_t);
      weigh_second(tile, index);
      add_values(tile, first_.own.products_t, last_.own.v, queries);
      add_values(tile, last_.own.products_t, first_.own.v, queries);
    } else {
      weigh_first(tile, queries);
      add_values(tile, scratch_.scores_t, first_.own.v, queries);
    }
    add_values(tile, scratch_.terms_t, scratch_.v.from(first_key), queries);
  }

 private:
  using Queries = typename TangentScratch<T>::Queries;

  [[nodiscard]] bool is_second() const { return problem_.directions == 2; }

  void start(const Tile& tile, int index) {
    const Queries& queries = scratch_.tiles[index];
    const int count = tile.queries.size();
    pack_transposed(tile.query_rows(call_.q, problem_.dim), scratch_.staging, queries.q_t);
    pack_lse(call_, tile, queries.lse, queries.lse_rest);
    std::replace(queries.lse, queries.lse + count, -kInfinity<T>, kInfinity<T>);
    clear(queries.sums_t, round_up(problem_.v_dim, kLanes<T>), count);
    std::fill_n(queries.total, kQueryTile, 0);
    first_.start(tile, index);
    if (is_second()) last_.start(tile, index);
  }

  /// Sets scratch_.terms_t to the weights times factor(key, i), and adds those to the totals.
  template <class Factor>
  void weigh(const Tile& tile, const Queries& queries, Factor factor) const {
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      Vec<T> sum{};
      for (int key = 0; key < tile.keys.size(); ++key) {
        const Vec<T> weight = load(scratch_.scores_t[key] + i);
        const Vec<T> term = unless_hidden(weight, weight * factor(key, i));
        store(scratch_.terms_t[key] + i, term);
        sum += term;
      }
      store(queries.total + i, load(queries.total + i) + sum);
    }
  }

  void weigh_first(const Tile& tile, const Queries& queries) const {
    const TileStages<T> stages(tile, scratch_);
    weigh(tile, queries,
          [&](int key, int i) { return first_.at(stages.at(key, i), key, i).score; });
  }

  /// It also leaves the weights' tangents in place of each direction's products.
  void weigh_second(const Tile& tile, int index) const {
    const TileStages<T> all_stages(tile, scratch_);
    const auto& of_first = first_.own.tiles[index];
    const auto& of_last = last_.own.tiles[index];
    multiply_keys(tile, first_.own.k, of_last.q_t, scratch_.terms_t, Update::assign);
    multiply_keys(tile, last_.own.k, of_first.q_t, scratch_.terms_t, Update::add);
    weigh(tile, scratch_.tiles[index], [&](int key, int i) {
      const auto stages = all_stages.at(key, i);
      const auto first = first_.at(stages, key, i);
      const auto last = last_.at(stages, key, i);
      const Vec<T> a = first.score - load(of_first.lse + i);
      const Vec<T> b = last.score - load(of_last.lse + i);
      const Vec<T> weight = load(scratch_.scores_t[key] + i);
      store(first_.own.products_t[key] + i, unless_hidden(weight, weight * a));
      store(last_.own.products_t[key] + i, unless_hidden(weight, weight * b));
      const Vec<T> product = load(scratch_.terms_t[key] + i) * static_cast<T>(problem_.scale);
      return a * b + stages.second_tangent(first, last, product);
    });
  }

  /// sums_t += v^T drop(weights_t)
  void add_values(const Tile& tile, Matrix<T> weights_t, Matrix<T> v,
                  const Queries& queries) const {
    dropout_.apply(tile, weights_t);
    multiply<T>({.left = transposed(v),
                 .right = weights_t,
                 .result = queries.sums_t,
                 .rows = problem_.v_dim,
                 .columns = tile.queries.size(),
                 .depth = tile.keys.size(),
                 .update = Update::add});
  }

  /// A sink is one more score, whose value is zero.
  void add_sink(const Tile& tile, int index) const {
    const Queries& queries = scratch_.tiles[index];
    const T sink = sink_of<T>(problem_.sinks, problem_, tile.head);
    const T first = sink_of<T>(call_.along[0].sinks, problem_, tile.head);
    const T last = sink_of<T>(call_.along[1].sinks, problem_, tile.head);
    for (int i = 0; i < tile.queries.size(); ++i) {
      if (queries.lse[i] == kInfinity<T>) continue;
      const T factor = is_second() ? (first - first_.own.tiles[index].lse[i]) *
                                         (last - last_.own.tiles[index].lse[i])
                                   : first;
      queries.total[i] += factor * rules::sink_weight(sink, queries.lse[i], queries.lse_rest[i]);
    }
  }

  void finish(const Tile& tile, int index) const {
    const Queries& queries = scratch_.tiles[index];
    const auto gain = static_cast<T>(problem_.dropout_gain);
    if (problem_.sinks.on()) add_sink(tile, index);
    pack_transposed(tile.query_rows(call_.out, problem_.v_dim), scratch_.staging, scratch_.out_t);
    for (int c = 0; c < problem_.v_dim; ++c) {
      for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
        const Vec<T> share = load(queries.total + i) * load(scratch_.out_t[c] + i);
        store(queries.sums_t[c] + i, load(queries.sums_t[c] + i) * gain - share);
      }
    }
    unpack_transposed(queries.sums_t, T{1}, scratch_.staging,
                      tile.query_rows(call_.out_tangent, problem_.v_dim));
    for (int i = 0; i < tile.queries.size(); ++i)
      tile.set_statistic(call_.lse_tangent, i, queries.total[i]);
  }

  const TangentCall& call_;
  const Problem& problem_;
  const TangentScratch<T> scratch_;
  TileDropout<T> dropout_;
  const TileTangents<T> first_, last_;  ///< With one direction, they are the same.
};

}  // namespace ioattn::cpu::IOATTN_ISA
