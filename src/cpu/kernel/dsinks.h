// The gradient of one head's sink or, with a direction, that gradient's tangent.
#pragma once

#include "cpu/kernel/dscores.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Replaces each delta by the tangent of its product with the sink's weight, over that weight.
template <class T>
void differentiate_deltas(const BackwardCall& call, const Tile& tile,
                          const BackwardScratch<T>& scratch, u64 only_sink) {
  const auto& queries = scratch.tiles[0];
  const GradientTangents<T> along(call, scratch);
  along.start(tile, 0, queries);
  const auto& tangents = along.own.tiles[0];
  const T sink = sink_of<T>(call.along.sinks, call.problem, tile.head);
  for (int i = 0; i < tile.queries.size(); ++i) {
    const T delta = (only_sink >> i & 1) != 0 ? 0 : tangents.delta[i];
    queries.delta[i] = (sink - tangents.lse[i]) * queries.delta[i] + delta;
  }
}

template <class T>
void differentiate_sink(const BackwardCall& call, int head, Arena& arena) {
  const Problem& problem = call.problem;
  const BackwardScratch<T> scratch(arena, problem);
  const auto& queries = scratch.tiles[0];
  const T sink = sink_of<T>(problem.sinks, problem, head);
  double sum = 0;
  for (int number = 0; number < problem.sequences.count; ++number) {
    const rules::Sequence sequence = problem.sequences[number];
    const Span rows = {.begin = 0, .end = sequence.visibility.queries};
    const Tile all = {problem, sequence, head, head / problem.group(), rows, {}};
    for (int index = 0; index < all.query_tiles(); ++index) {
      const Tile tile = all.query_tile(index);
      const u64 only_sink = pack_statistics(call, tile, scratch, queries);
      if (kTerms == 1 && problem.directions > 0)
        differentiate_deltas(call, tile, scratch, only_sink);
      double part = 0;
      for (int i = 0; i < tile.queries.size(); ++i) {
        part += rules::sink_gradient<double>(sink, queries.lse[i], queries.lse_rest[i],
                                             queries.delta[i]);
      }
      sum += part;
    }
  }
  write_number(static_cast<T>(sum), element_of(call.dsinks, problem, 0, head));
}

}  // namespace ioattn::cpu::IOATTN_ISA
