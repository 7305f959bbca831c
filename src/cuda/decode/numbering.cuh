// Numbers the tiles of all sequences, with a few gaps, so that each thread can find its own.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/decode/place.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda::decode {

class TileNumbering {
 public:
  /// The whole block calls this.
  IOATTN_DEVICE TileNumbering(const Planning& p, const rules::Sequences& sequences)
      : p_(p),
        sequences_(sequences),
        prefix_keys_(p.cascade.pass != Cascade::Pass::none ? p.cascade.keys(p.cache) : 0),
        prefix_row_(is_prefix() ? find_prefix_row() : 0) {}

  [[nodiscard]] IOATTN_DEVICE int size() const {
    if (is_prefix()) return prefix_row_ < 0 ? 0 : tiles_for(tokens());
    return sequences_.packed() ? tiles_before(sequences_.queries) + sequences_.size()
                               : sequences_.count * tiles_for(sequences_.queries);
  }

  [[nodiscard]] IOATTN_DEVICE FoundTile at(int number) const {
    if (number >= size()) return {};
    WorkTile work = is_prefix() ? of_prefix(number) : of_sequence(number);
    const int tiles = tiles_for(work.sequence.visibility.queries);
    if (work.tile >= tiles) return {};
    work.num_splits = 1;
    const Place place(p_, work);
    return {work, place.rows.size(), place.seen().size(), tiles == 1};
  }

 private:
  [[nodiscard]] IOATTN_DEVICE bool is_prefix() const {
    return p_.cascade.pass == Cascade::Pass::prefix;
  }
  [[nodiscard]] IOATTN_DEVICE int tokens() const {
    return sequences_.queries * (sequences_.packed() ? 1 : sequences_.count);
  }
  [[nodiscard]] IOATTN_DEVICE int tiles_before(int token) const {
    return token * p_.group.value / p_.tile_rows;
  }
  [[nodiscard]] IOATTN_DEVICE int tiles_for(int queries) const {
    return (queries * p_.group.value + p_.tile_rows.value - 1) / p_.tile_rows;
  }

  /// Returns the cache's row for some sequence that takes part, or -1.
  [[nodiscard]] IOATTN_DEVICE int find_prefix_row() const {
    __shared__ int negated_row;
    if (threadIdx.x == 0) negated_row = 1;
    ptx::sync_block();
    int own = -1;
    for_each_in_block(sequences_.count, [&](int i) {
      const rules::CachedSequence sequence = p_.cache.sequence(sequences_, i);
      if (Cascade::takes_part(p_.cache, sequence, prefix_keys_)) own = max(own, sequence.row);
    });
    ptx::atomic_min(&negated_row, -own);
    ptx::sync_block();
    return -negated_row;
  }

  [[nodiscard]] IOATTN_DEVICE WorkTile of_prefix(int number) const {
    const rules::Sequence all = {.key_rows = prefix_keys_,
                                 .visibility = rules::Visibility::full(tokens(), prefix_keys_)};
    return {.sequence = {all, prefix_row_}, .tile = number};
  }

  [[nodiscard]] IOATTN_DEVICE WorkTile of_sequence(int number) const {
    int index = 0;
    int tile = 0;
    if (sequences_.packed()) {
      const int order = order_of(number);
      index = index_at(order);
      tile = number - first_number(order);
    } else {
      index = number / tiles_for(sequences_.queries);
      tile = number % tiles_for(sequences_.queries);
    }
    const rules::CachedSequence sequence = p_.cache.sequence(sequences_, index);
    const bool takes_part = Cascade::takes_part(p_.cache, sequence, prefix_keys_);
    return {.sequence = sequence, .tile = tile, .prefix_keys = takes_part ? prefix_keys_ : 0};
  }

  /// `order` counts packed sequences in the order of their tokens.
  [[nodiscard]] IOATTN_DEVICE int index_at(int order) const {
    return order == 0 ? sequences_.count + 1 : order - 1;
  }

  /// Each sequence may end on a short tile, and so has one number more than its rows would fill.
  [[nodiscard]] IOATTN_DEVICE int first_number(int order) const {
    return tiles_before(sequences_.query_rows(index_at(order)).begin) + order;
  }

  [[nodiscard]] IOATTN_DEVICE int order_of(int number) const {
    int low = max(number - tiles_before(sequences_.queries), 0);
    for (int high = min(number, sequences_.size() - 1); low < high;) {
      const int middle = high - (high - low) / 2;
      if (first_number(middle) <= number) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  const Planning& p_;
  const rules::Sequences& sequences_;
  int prefix_keys_;
  int prefix_row_;
};

}  // namespace ioattn::cuda::decode
