// Rebuilds a tile's weights from the LSE, for the passes that follow a forward pass.
#pragma once

#include "cpu/kernel/streams.h"
#include "cpu/kernel/unseen.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Packs a query tile's LSE, whose spare lanes give a weight of zero.
template <class Call, class T>
void pack_lse(const Call& call, const Tile& tile, T* lse, T* rest) {
  const int count = tile.queries.size();
  for (int i = 0; i < round_up(count, kLanes<T>); ++i) {
    lse[i] = i < count ? tile.statistic<T>(call.lse, i) : kInfinity<T>;
    rest[i] = i < count && call.lse_rest.data != nullptr ? tile.statistic<T>(call.lse_rest, i) : 0;
  }
}

/// Computes the scores as the decode kernel did, which sums their products in another order.
template <class T>
IOATTN_OUTLINE void compute_few_scores(const Tile& tile, const View& q, Matrix<T> k,
                                       const RecomputationScratch<T>& scratch) {
  const Problem& problem = tile.problem;
  const int keys = tile.keys.size();
  const T scale = product_scale<T>(problem, tile.sequence.number, tile.kv_head);
  pack(tile.query_rows(q, problem.dim), scratch.staging);
  i64 offsets[kSlots];
  for (int key = 0; key < kSlots; ++key) offsets[key] = min(key, keys - 1) * k.stride;
  for (int key = 0; key < keys; key += kChunk) {
    in_patches({0, tile.queries.size()}, [&](int row, auto count) {
      dot_rows<count>(scratch.staging.from(row), Chunk<Plain<T>>{k.data, offsets + key},
                      problem.dim, scale, scratch.few_scores.from(row, key));
    });
  }
  transpose_queries(scratch.few_scores, tile.queries.size(), keys, scratch.scores_t);
  finish_scores(tile, scratch);
}

/// Computes the scores in the way that the forward pass did. `k_pairs` is `k` as a product reads
/// it.
template <class T>
PendingScale<T> recompute_scores(const Tile& tile, const View& q, Matrix<T> q_t, Matrix<T> k,
                                 Matrix<T> k_pairs, const RecomputationScratch<T>& scratch) {
  if (!has_few_queries(tile.sequence)) return compute_scores<T>(tile, k_pairs, q_t, scratch);
  compute_few_scores(tile, q, k, scratch);
  return {};
}

/// Turns the scores of one vector of queries into weights, and calls use(key, weight) for each.
template <class T, class Use>
IOATTN_INLINE inline void rebuild_weights(Matrix<T> scores_t, PendingScale<T> scaled, int keys,
                                          Vec<T> lse, Vec<T> rest, Use use) {
  const auto exponent = [&](int key) {
    // A caller's LSE may have been rounded to below a large score.
    const Vec<T> excess = (scaled(load(scores_t[key])) - lse) - rest;
    return excess > 0 ? Vec<T>{} : excess;
  };
  for_each_exp<T>(keys, exponent, [&](int key, Vec<T> weight) {
    store(scores_t[key], weight);
    use(key, weight);
  });
}

}  // namespace ioattn::cpu::IOATTN_ISA
