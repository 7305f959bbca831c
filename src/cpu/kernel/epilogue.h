// What both forward kernels do after their last tile of keys.
#pragma once

#include "cpu/kernel/broadcast.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Writes the LSE and the largest score of each of a tile's queries, and lets the sink join each
/// `sum`, which divides the output.
template <class T>
IOATTN_OUTLINE void finish_totals(const ForwardCall& call, const Tile& tile, const T* max, T* sum) {
  const Problem& problem = call.problem;
  const bool has_sink = problem.sinks.on() && !tile.sequence.outside;
  if (!has_sink && call.lse.data == nullptr && call.max_scores.data == nullptr) return;
  const T sink = has_sink ? sink_of<T>(problem.sinks, problem, tile.head) : 0;
  for (int i = 0; i < tile.queries.size(); ++i) {
    rules::Total<double> total = {.row_max = max[i], .sum = sum[i]};
    if (call.max_scores.data != nullptr) tile.set_statistic(call.max_scores, i, total.row_max);
    if (has_sink) {
      const double correction = total.join(sink);
      sum[i] = static_cast<T>(total.sum / correction);
    }
    if (call.lse.data == nullptr) continue;
    const double lse = tile.set_statistic(call.lse, i, total.lse());
    if (call.lse_rest.data != nullptr) tile.set_statistic(call.lse_rest, i, total.rest(lse));
  }
}

/// A query that sees no key gets zeros.
template <class T>
inline void normalize(T* out, Vec<T> sum) {
  store(out, sum == 0 ? Vec<T>{} : load(out) / sum);
}

/// What multiplies the normalized output.
template <class T>
T output_scale(const Tile& tile) {
  const Problem& problem = tile.problem;
  return static_cast<T>(problem.dropout_gain *
                        scale_of(problem.v_scale, tile.sequence.number, tile.kv_head));
}

}  // namespace ioattn::cpu::IOATTN_ISA
