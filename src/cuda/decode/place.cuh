// A block's work tile, and what its rows and keys are.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/numbers.cuh"
#include "cuda/common/vec16b.cuh"
#include "cuda/decode/params.h"

namespace ioattn::cuda::decode {

/// An assignment would go a byte at a time.
template <class Entry>
IOATTN_DEVICE void store(const Entry& entry, Entry* to) {
  static_assert(alignof(Entry) == Vec16B::kBytes);
  Vec16B vecs[sizeof entry / Vec16B::kBytes];
  memcpy(vecs, &entry, sizeof entry);
  auto* next = reinterpret_cast<Vec16B*>(to);
  IOATTN_UNROLL for (const Vec16B& vec : vecs)
    *next++ = vec;
}

/// An assignment would load each field where it is first used, and wait for each in turn.
IOATTN_DEVICE WorkTile load(const WorkTile* from) {
  ptx::Float4 vecs[sizeof(WorkTile) / sizeof(ptx::Float4)];
  const auto* next = reinterpret_cast<const ptx::Float4*>(from);
  IOATTN_UNROLL for (ptx::Float4& vec : vecs)
    vec = ptx::load_fresh(next++);
  WorkTile work;
  memcpy(&work, vecs, sizeof work);
  return work;
}

struct Row {
  int query;
  int head;
};

struct Place : WorkTile {
  rules::Divisor group;
  rules::Span rows;
  int block;  ///< This counts among the work tile's blocks.
  int kv_head;
  int first_column;      ///< The block's slice of V starts here.
  float k_scale;         ///< It includes that of an 8-bit q.
  int first_draft;       ///< The draft mask applies from this key on.
  rules::Span unmasked;  ///< If only positions and drafts count, every row sees these keys.

  /// This form knows only the rows and the keys.
  IOATTN_DEVICE Place(const Planning& p, const WorkTile& work)
      : WorkTile(work), group(p.group), rows(rules::tile_span(tile, p.tile_rows.value)) {
    rows.end = min(rows.end, sequence.visibility.queries * group.value);
  }

  IOATTN_DEVICE Place(const Results& p, const WorkTile& work, int number) : Place(p, work) {
    block = number;
    kv_head = block / p.slices;
    first_column = block % p.slices * p.width;
    k_scale = scale_of_head(p.k_scale, sequence.number, kv_head) *
              scale_of_head(p.q_scale, sequence.number, kv_head);
    const bool drafts = p.cache.draft_mask.on() && p.cascade.pass != Cascade::Pass::prefix;
    first_draft = drafts ? rules::Cache::first_draft(sequence) : rules::Positions::kFar;
    const rules::Visibility& visibility = sequence.visibility;
    // Only masked tiles get the prescale.
    const int end = p.prescale == 1 ? min(visibility.keys_of(queries().begin).end, first_draft) : 0;
    unmasked = {visibility.keys_of(queries().end - 1).begin, end};
  }

  /// An index past the tile's last row stands for that row.
  [[nodiscard]] IOATTN_DEVICE Row row(int index) const {
    const int number = min(rows.begin + index, rows.end - 1);
    return {.query = number / group, .head = kv_head * group.value + number % group};
  }

  [[nodiscard]] IOATTN_DEVICE rules::Span queries() const {
    return {rows.begin / group, (rows.end - 1) / group + 1};
  }

  /// Returns the keys of all splits that any row sees.
  [[nodiscard]] IOATTN_DEVICE rules::Span seen() const {
    const rules::Span keys = sequence.visibility.keys_of_any(queries());
    return {max(keys.begin, prefix_keys), keys.end};
  }

  /// Returns this split's part of those. Splits meet at multiples of `step`.
  [[nodiscard]] IOATTN_DEVICE rules::Span keys(int step) const {
    const rules::Span all = seen();
    const rules::Span steps = rules::tiles_of(all, step);
    const auto each = static_cast<int>(static_cast<u32>(steps.size()) / num_splits);
    const int longer = steps.size() - each * num_splits;
    const auto edge = [&](int i) {
      return clamp((steps.begin + i * each + min(i, longer)) * step, all.begin, all.end);
    };
    return {edge(split), edge(split + 1)};
  }
};

}  // namespace ioattn::cuda::decode
