// The gradients of a block's scores. Each tile's probabilities are rebuilt from the LSE:
//
//   p = exp(scores - lse)        dscores = p * (drop(dout v^T) - delta)
#pragma once

#include "cpu/kernel/dscore_tangents.h"

namespace ioattn::cpu::IOATTN_ISA {

/// With few keys, dout . v and delta nearly cancel, and fp32 shows what is left of their roundings.
/// Short runs gather less of those, but would cost a long sequence 3% of this pass.
inline int run_over_values(const Tile& tile) {
  const bool few_keys = tile.sequence.visibility.keys <= kKeyTile;
  return few_keys && tile.problem.dtype == DType::float32 ? kRun / 4 : kRun;
}

/// Values take dropout's gain first. Where one key has all the weight, its value is then rounded as
/// the output was, and its dscore cancels exactly. Pairs are too short for that, so their product
/// takes the gain.
inline constexpr bool kGainInValues = kTerms == 1;

template <class T>
void apply_gain(const Tile& tile, Matrix<T> v) {
  const auto gain = static_cast<T>(tile.problem.dropout_gain);
  for (int key = 0; key < tile.keys.size(); ++key) {
    for (int c = 0; c < tile.problem.v_dim; c += kLanes<T>)
      store(v[key] + c, load(v[key] + c) * gain);
  }
}

/// Packs a query tile's dout and its statistics, whose spare lanes give a probability of zero.
/// Returns a bit for each query whose sink has all the weight.
template <class T>
u64 pack_statistics(const BackwardCall& call, const Tile& tile, const BackwardScratch<T>& scratch,
                    const typename BackwardScratch<T>::Queries& queries) {
  const int v_dim = call.problem.v_dim;
  pack_transposed(tile.query_rows(call.dout, v_dim), queries.dout, queries.dout_t);
  pack_transposed(tile.query_rows(call.out, v_dim), scratch.staging, scratch.out_t);
  pair_rows(queries.dout_t, v_dim, tile.queries.size());
  pair_rows(scratch.out_t, v_dim, tile.queries.size());
  // Where one key has all the weight, out is that key's value, and its dscore cancels exactly.
  for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
    store(queries.delta + i, column_dots(scratch.out_t.from(0, i), queries.dout_t.from(0, i), v_dim,
                                         run_over_values(tile)));
  }
  pack_lse(call, tile, queries.lse, queries.lse_rest);
  const rules::Broadcast& sinks = call.problem.sinks;
  const T sink = sink_of<T>(sinks, call.problem, tile.head);
  u64 only_sink = 0;
  for (int i = 0; i < tile.queries.size(); ++i) {
    if (sinks.on() && queries.lse[i] == sink && is_zero(scratch.staging[i], v_dim)) {
      only_sink |= u64{1} << i;
      queries.delta[i] = 0;
    }
    if (call.dlse.data != nullptr) queries.delta[i] -= tile.statistic<T>(call.dlse, i);
  }
  return only_sink;
}

template <class T>
class ScoreGradients {
 public:
  using Queries = typename BackwardScratch<T>::Queries;

  ScoreGradients(const BackwardCall& call, const BackwardScratch<T>& scratch)
      : call_(call), problem_(call.problem), scratch_(scratch), dropout_(problem_.dropout) {
    if (kTerms == 1 && problem_.directions > 0) tangents_.emplace(call, scratch);
  }

  void begin_block() { started_ = {}; }

  /// Whether the block's query tile number `index` has had a step, and so is packed.
  [[nodiscard]] bool started(int index) const { return started_[index]; }

  /// Holds the mask of the tile last computed.
  [[nodiscard]] const TileDropout<T>& dropout() const { return dropout_; }

  /// It is null unless the call has a direction.
  [[nodiscard]] const GradientTangents<T>* tangents() const {
    return kTerms == 1 && tangents_ ? &*tangents_ : nullptr;
  }

  void prepare_keys(const Tile& tile) {
    if (kGainInValues && problem_.dropout.on()) apply_gain(tile, scratch_.v);
    k_ = pair_columns(scratch_.k, tile.keys.size(), problem_.dim, scratch_.k_pairs);
    pair_columns(scratch_.v, tile.keys.size(), problem_.v_dim);
  }

  /// Packs a query tile at its first step, since under a mask many have none.
  void start(const Tile& tile, int index) {
    if (std::exchange(started_[index], true)) return;
    pack_queries(tile, scratch_.tiles[index]);
    if (tangents()) tangents()->start(tile, index, scratch_.tiles[index]);
  }

  /// The buffers of a tile, or of a strip of it.
  [[nodiscard]] Queries queries_of(const Tile& tile, int index) const {
    return scratch_.tiles[index].from(tile.queries.begin % kQueryTile, kTerms);
  }

  /// Leaves the probabilities in scratch.scores_t, and the gradients in scratch.dscores_t. With a
  /// direction, it leaves the tangents of both.
  void compute(const Tile& tile, int index, int first_key, BackTo end) {
    compute_after_score_mod(tile, index, first_key);
    if (tangents()) {
      return tangents()->differentiate(tile, index, first_key, queries_of(tile, index), dropout_,
                                       end);
    }
    if (problem_.score_mod != nullptr)
      differentiate_score_mod<T>(tile, scratch_, scratch_.dscores_t);
    if (end == BackTo::products && problem_.changes.softcap != 0)
      differentiate_softcap(tile, scratch_.squashed_t, scratch_.dscores_t);
  }

  /// The same with the gradients of the final scores, and never their tangents.
  void compute_after_score_mod(const Tile& tile, int index, int first_key) {
    start(tile, index);
    const Queries queries = queries_of(tile, index);
    const auto scaled = recompute_scores(tile, call_.q, queries.q_t, scratch_.k.from(first_key),
                                         k_.from(first_key), scratch_);
    multiply<T>({.left = as_is(scratch_.v.from(first_key)),
                 .right = queries.dout_t,
                 .result = scratch_.dscores_t,
                 .rows = tile.keys.size(),
                 .columns = tile.queries.size(),
                 .depth = problem_.v_dim,
                 .scale = kGainInValues ? 1 : static_cast<T>(problem_.dropout_gain),
                 .run = run_over_values(tile)});
    dropout_.draw(tile);
    dropout_.apply(tile, scratch_.dscores_t);
    differentiate_softmax(tile, queries, scaled);
  }

 private:
  void pack_queries(const Tile& tile, const Queries& queries) {
    pack_transposed(tile.query_rows(call_.q, problem_.dim), queries.q, queries.q_t);
    const u64 only_sink = pack_statistics(call_, tile, scratch_, queries);
    for (int i = 0; i < tile.queries.size(); ++i) {
      // Beside a sink, weights may only have been too small to show. Ordinary rows keep them.
      const bool spoils =
          (only_sink >> i & 1) != 0 && (has_extreme(queries.q.from(i), 1, problem_.dim) ||
                                        has_extreme(queries.dout.from(i), 1, problem_.v_dim));
      if (queries.lse[i] == -kInfinity<T> || spoils) silence(queries, i);
    }
    pair_rows(queries.q, tile.queries.size(), problem_.dim);
    pair_rows(queries.q_t, problem_.dim, tile.queries.size());
    pair_rows(queries.dout, tile.queries.size(), problem_.v_dim);
  }

  /// A query that sees no key has no gradient, even if its q, dout or dlse is not finite.
  void silence(const Queries& queries, int i) {
    queries.lse[i] = kInfinity<T>;
    queries.lse_rest[i] = 0;
    queries.delta[i] = 0;
    clear(queries.q.from(i), 1);
    clear(queries.dout.from(i), 1);
    for (int c = 0; c < problem_.v_dim; ++c) queries.dout_t[c][i] = 0;
  }

  /// Turns the scores into probabilities, and the probabilities' gradients into the scores'.
  void differentiate_softmax(const Tile& tile, const Queries& queries, PendingScale<T> scaled) {
    for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
      const Matrix<T> dscores_t = scratch_.dscores_t.from(0, i);
      const Vec<T> delta = load(queries.delta + i);
      rebuild_weights(scratch_.scores_t.from(0, i), scaled, tile.keys.size(), load(queries.lse + i),
                      load(queries.lse_rest + i), [&](int key, Vec<T> probability) {
                        store(dscores_t[key], probability * (load(dscores_t[key]) - delta));
                      });
    }
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const BackwardScratch<T>& scratch_;
  TileDropout<T> dropout_;
  std::optional<GradientTangents<T>> tangents_;
  Matrix<T> k_;  ///< The keys last packed, as the product for the scores reads them.
  std::array<bool, kMaxBlockTiles> started_ = {};
};

}  // namespace ioattn::cpu::IOATTN_ISA
