// Fills in KeyBounds, once for all work tiles. A warp takes a cell of keys for the heads of a
// group.
#pragma once

#include "cuda/common/functions/bounds.cuh"
#include "cuda/common/packing.cuh"
#include "cuda/decode/params.h"

namespace ioattn::cuda::decode {

template <class Function = MaskMod<true>>
IOATTN_DEVICE void bound_keys(const BoundKeysParams& p) {
  const rules::Sequences sequences =
      p.sequences.packed() ? served_sequences(p.sequences) : p.sequences;
  const KeyBounds& table = p.bounds;
  for_each_in_grid(i64{32} * sequences.count * table.heads * p.warps, [&](i64 thread) {
    const i64 row = thread / 32 / p.warps;
    const auto kv_head = static_cast<int>(row % table.heads);
    const rules::Sequence sequence =
        p.cache.sequence(sequences, static_cast<int>(row / table.heads));
    const int keys = sequence.visibility.keys;
    for (auto cell = static_cast<int>(thread / 32 % p.warps); cell < ceil_div(keys, rules::kCell);
         cell += p.warps) {
      const auto at = [&](int head, int half) {
        const int key = min(cell * rules::kCell + 32 * half + ptx::lane(), keys - 1);
        return bounds_at<typename Function::BoundedKey>(
            point_at(p.arguments, sequences.positions, sequence, kv_head * p.group + head, 0, key));
      };
      auto bounds = at(0, 0);
      IOATTN_NO_UNROLL for (int i = 1; i < 2 * p.group; ++i)
        bounds = joined(bounds, at(i / 2, i % 2));
      bounds = joined_in_warp(bounds);
      if (ptx::lane() == 0) bounds.store(table.entries, table.first(sequence, kv_head) + cell);
    }
  });
}

}  // namespace ioattn::cuda::decode
