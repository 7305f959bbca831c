// The backward pass of one task:
//
//   dv += drop(p)^T dout         dk += scale dscores^T q          dq += scale dscores k
//
// With a direction it sums the tangents of these products instead.
#pragma once

#include "cpu/kernel/dscores.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
class Backward {
 public:
  Backward(const BackwardCall& call, const BackwardTask& task, Arena& arena, void* sums)
      : call_(call),
        problem_(call.problem),
        task_(task),
        scratch_(arena, problem_),
        sums_(sums, problem_),
        gradients_(call, scratch_) {}

  void run() {
    if (task_.writes_dkv) clear(sums_.both(), task_.keys.size());
    const int tiles = backward_block_tiles(problem_);
    const int block_size = tiles * kQueryTile;
    const int heads = max(1, tiles / max(1, ceil_div(task_.queries.size(), kQueryTile)));
    for (int head = task_.heads.begin; head < task_.heads.end; head += heads) {
      for (int i = 0; i * block_size < task_.queries.size(); ++i) {
        if (must_stop()) return;
        Tile block = block_of(head, chunk_of(task_.queries, i, block_size));
        block.heads = min(heads, task_.heads.end - head);
        run_block(block);
      }
    }
    if (task_.writes_dkv) {
      const Tile all = block_of(task_.heads.begin, task_.queries);
      unpack(sums_.dk, scale(), all.key_rows(call_.dk, problem_.dim, all.keys.begin));
      unpack(sums_.dv, gain(), all.key_rows(call_.dv, problem_.v_dim, all.keys.begin));
    }
  }

  void prepare_keys(const Tile& tile, int /*first_key*/) {
    const int keys = tile.keys.size();
    const Matrix<T> pairs = pair_rows(scratch_.k, keys, problem_.dim, scratch_.k_row_pairs);
    k_t_ = reused_transpose(pairs, ceil_div(keys, kTerms), problem_.dim, scratch_.k_pairs_t);
    gradients_.prepare_keys(tile);
  }

  void step(const Tile& tile, int index, int first_key) {
    if (!gradients_.started(index)) start(tile, index);
    if (task_.writes_dq && is_last_step(tile)) prefetch(tile.query_rows(call_.dq, problem_.dim));
    for_each_strip<T>(tile, [&](const Tile& strip) { differentiate(strip, index, first_key); });
  }

 private:
  void start(const Tile& tile, int index) {
    clear_dq(tile, index);
    gradients_.start(tile, index);
    if (index + 1 == block_->query_tiles()) return;
    const Tile next = block_->query_tile(index + 1);
    prefetch(next.query_rows(call_.q, problem_.dim));
    prefetch(next.query_rows(call_.out, problem_.v_dim));
    prefetch(next.query_rows(call_.dout, problem_.v_dim));
  }

  void differentiate(const Tile& tile, int index, int first_key) {
    const auto queries = gradients_.queries_of(tile, index);
    gradients_.compute(tile, index, first_key, BackTo::products);
    if (task_.writes_dq)
      add_to_queries(tile, k_t_.from_term(first_key / kTerms), scratch_.dscores_t, queries.dq_t);
    if (task_.writes_dkv) {
      add_to_keys(tile, scratch_.dscores_t, queries.q, problem_.dim, sums_.dk);
      gradients_.dropout().apply(tile, scratch_.scores_t);
      add_to_keys(tile, scratch_.scores_t, queries.dout, problem_.v_dim, sums_.dv);
    }
    const GradientTangents<T>* tangents = gradients_.tangents();
    if (tangents != nullptr && task_.writes_dq)
      add_to_queries(tile, transposed(tangents->own.k), scratch_.dproducts_t, queries.dq_t);
    if (tangents != nullptr && task_.writes_dkv) {
      add_to_keys(tile, scratch_.dproducts_t, tangents->queries_of(tile, index).q, problem_.dim,
                  sums_.dk);
    }
  }

  [[nodiscard]] T scale() const { return static_cast<T>(problem_.scale); }
  [[nodiscard]] T gain() const { return static_cast<T>(problem_.dropout_gain); }

  [[nodiscard]] Tile block_of(int head, Span queries) const {
    return {problem_, task_.sequence, head, task_.kv_head, queries, task_.keys};
  }

  void run_block(const Tile& block) {
    block_ = &block;
    gradients_.begin_block();
    if (task_.stage != Stage::combine) for_each_tile(call_, block, scratch_, *this);
    if (!task_.writes_dq) return;
    for (int i = 0; i < block.query_tiles(); ++i) {
      const Tile tile = block.query_tile(i);
      if (!gradients_.started(i)) clear_dq(tile, i);
      finish(tile, scratch_.tiles[i].dq_t);
    }
  }

  void finish(const Tile& tile, Matrix<T> dq_t) {
    if (task_.stage == Stage::part) {
      const int split = task_.keys.begin / task_.parts.keys_per_split;
      return copy(dq_t, problem_.dim, tile.queries.size(),
                  part_at<T>(task_.parts, tile.head, split));
    }
    for (int split = 0; split < task_.parts.count; ++split) {
      const Matrix<T> part = part_at<T>(task_.parts, tile.head, split);
      for (int c = 0; c < problem_.dim; ++c) {
        for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
          store(dq_t[c] + i, load(dq_t[c] + i) + load(part[c] + i));
        }
      }
    }
    unpack_transposed(dq_t, scale(), scratch_.staging, tile.query_rows(call_.dq, problem_.dim));
  }

  void clear_dq(const Tile& tile, int index) {
    clear(scratch_.tiles[index].dq_t, round_up(problem_.dim, kLanes<T>), tile.queries.size());
  }

  /// dq_t += k^T dscores_t
  void add_to_queries(const Tile& tile, LeftOperand<T> k_t, Matrix<T> dscores_t,
                      Matrix<T> dq_t) const {
    const int keys = tile.keys.size();
    const int queries = tile.queries.size();
    multiply<T>({.left = k_t,
                 .right = pair_rows(dscores_t, keys, queries, scratch_.dscore_pairs_t),
                 .result = dq_t,
                 .rows = problem_.dim,
                 .columns = queries,
                 .depth = keys,
                 .update = Update::add});
  }

  /// sums[tile.keys] += weights_t rows, which uses up weights_t.
  void add_to_keys(const Tile& tile, Matrix<T> weights_t, Matrix<T> rows, int columns,
                   Matrix<T> sums) const {
    pair_columns(weights_t, tile.keys.size(), tile.queries.size());
    multiply<T>({.left = as_is(weights_t),
                 .right = rows,
                 .result = sums.from(tile.keys.begin - task_.keys.begin),
                 .rows = tile.keys.size(),
                 .columns = columns,
                 .depth = tile.queries.size(),
                 .update = Update::add});
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const BackwardTask& task_;
  const BackwardScratch<T> scratch_;
  const KeySums<T> sums_;
  ScoreGradients<T> gradients_;
  const Tile* block_ = nullptr;
  LeftOperand<T> k_t_ = {};  ///< The keys last packed, as a product over keys reads them.
};

}  // namespace ioattn::cpu::IOATTN_ISA
