// The forward pass of one block of queries: an online softmax over the tiles of keys.
#pragma once

#include "cpu/kernel/decode.h"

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
    if (task_.stage == Stage::combine) return combine();
    if constexpr (kTerms == 1) {
      if (task_.decodes) return decode();
    }
    const Tile block = block_of(problem_, task_, task_.heads.begin);
    for (int i = 0; i < block.query_tiles(); ++i) start(block.query_tile(i), scratch_.tiles[i]);
    for_each_tile(call_, block, scratch_, *this);
    for (int i = 0; i < block.query_tiles(); ++i) conclude(block.query_tile(i), scratch_.tiles[i]);
  }

  void prepare_keys(const Tile& tile) {
    pair_columns(scratch_.k, tile.keys.size(), problem_.dim);
    pair_rows(scratch_.v, tile.keys.size(), problem_.v_dim);
    if constexpr (MatrixUnit::kPresent) {
      transpose(scratch_.v, ceil_div(tile.keys.size(), kTerms), problem_.v_dim, scratch_.v_pairs_t);
    }
  }

  /// On a causal diagonal, each strip of queries stops at the last key that it sees.
  void step(const Tile& tile, int index, int first_key) {
    const rules::Visibility& visibility = tile.sequence.visibility;
    const bool ragged =
        visibility.keys_of_any(chunk_of(tile.queries, 0, kStrip)).end < tile.keys.end;
    const int width = ragged ? kStrip : kQueryTile;
    for (int i = 0; i * width < tile.queries.size(); ++i) {
      Tile strip = tile;
      strip.queries = chunk_of(tile.queries, i, width);
      strip.keys.end = min(tile.keys.end, visibility.keys_of_any(strip.queries).end);
      if (!strip.keys.empty()) attend(strip, scratch_.tiles[index].from(i * width), first_key);
    }
  }

 private:
  using Queries = typename ForwardScratch<T>::Queries;

  /// As narrow as a product runs at full speed, and as dropout's patches allow.
  static constexpr int kStrip = max(kPatchVectors * kLanes<T>, 16);

  void decode() {
    Decode<T> rows(call_, task_, scratch_, dropout_);
    rows.run();
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      reset(scratch_.tiles[0]);
      rows.hand_over(head, scratch_.tiles[0]);
      conclude(block_of(problem_, task_, head), scratch_.tiles[0]);
    }
  }

  void combine() {
    const Queries& queries = scratch_.tiles[0];
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      reset(queries);
      for (int i = 0; i < task_.parts.count; ++i)
        combine_part(part_at<T>(task_.parts, head, i), queries);
      finish(block_of(problem_, task_, head), queries);
    }
  }

  void attend(const Tile& tile, const Queries& queries, int first_key) {
    compute_scores(tile, scratch_.k.from(first_key), queries.q_t, scratch_);
    round_scores<T>(tile, scratch_.scores_t, kHugeScore);
    update_softmax(tile, queries);
    dropout_.draw(tile);
    dropout_.apply(tile, scratch_.scores_t);
    pair_rows(scratch_.scores_t, tile.keys.size(), tile.queries.size());
    multiply<T>({.left = values_t(first_key / kTerms),
                 .right = scratch_.scores_t,
                 .result = queries.out_t,
                 .rows = problem_.v_dim,
                 .columns = tile.queries.size(),
                 .depth = tile.keys.size(),
                 .update = Update::rescale_and_add,
                 .column_scales = scratch_.rescale});
  }

  /// The matrix unit cannot read an operand transposed, so that is done once for a block.
  [[nodiscard]] LeftOperand<T> values_t(int first) const {
    if constexpr (MatrixUnit::kPresent) return as_is(scratch_.v_pairs_t.from(0, first));
    return transposed(scratch_.v.from(first));
  }

  void start(const Tile& tile, const Queries& queries) {
    pack_queries(call_, task_.sequence, tile, scratch_.staging);
    transpose_queries(scratch_.staging, tile.queries.size(), problem_.dim, queries.q_t);
    pair_rows(queries.q_t, problem_.dim, tile.queries.size());
    reset(queries);
  }

  void reset(const Queries& queries) {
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
      const Vec<T> shift = shift_of<T>(max);
      Vec<T> sum{};
      const auto exponent = [&](int key) { return load(scores_t[key]) - shift; };
      for_each_exp<T>(keys, exponent, [&](int key, Vec<T> weight) {
        store(scores_t[key], weight);
        sum += weight;
      });
      const Vec<T> rescale = exp_nonpositive<T>(old_max - shift);
      store(scratch_.rescale + i, rescale);
      store(queries.max + i, max);
      store(queries.sum + i, mul_add(load(queries.sum + i), rescale, sum));
    }
  }

  /// Finishes a tile, or leaves its part.
  void conclude(const Tile& tile, const Queries& queries) {
    if (task_.stage == Stage::whole) return finish(tile, queries);
    const Matrix<T> part =
        part_at<T>(task_.parts, tile.head, task_.keys.begin / task_.parts.keys_per_split);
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

  /// Writes the LSE, and lets the sink join each sum that divides the output.
  void finish_totals(const Tile& tile, const Queries& queries) {
    const bool has_sink = problem_.sinks.on() && !tile.sequence.outside;
    const T sink =
        has_sink ? read_number<T>(element_of(problem_.sinks, problem_, 0, tile.head)) : 0;
    for (int i = 0; i < tile.queries.size(); ++i) {
      rules::Total<double> total = {.row_max = queries.max[i], .sum = queries.sum[i]};
      if (call_.max_scores.data != nullptr) tile.set_statistic(call_.max_scores, i, total.row_max);
      if (has_sink) {
        const double correction = total.join(sink);
        queries.sum[i] = static_cast<T>(total.sum / correction);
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
    const double gain =
        problem_.dropout_gain * scale_of(problem_.v_scale, tile.sequence.number, tile.kv_head);
    unpack_transposed(queries.out_t, static_cast<T>(gain), scratch_.staging,
                      tile.query_rows(call_.out, problem_.v_dim));
  }

  const ForwardCall& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const ForwardScratch<T> scratch_;
  TileDropout<T> dropout_;
};

}  // namespace ioattn::cpu::IOATTN_ISA
