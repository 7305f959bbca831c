// Dropout's mask for one tile at a time. The passes apply the gain, as they pack and store.
#pragma once

#include "cpu/kernel/tile.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Philox with a generator in each lane. The compiler's own vectors for it take twice as long on
/// x86, as it shuffles the products' halves across the vector.
struct PhiloxLanes {
  using Word = Vec<u32>;

  static rules::WideProduct<Word> times(const Word& x, u32 factor) {
    constexpr u64 kLow = ~u32{};
    const auto pairs = bits_as<Vec<u64>>(x);
    const Vec<u64> even = times_low_half(pairs, factor);
    const Vec<u64> odd = times_low_half(pairs >> 32, factor);
    return {.high = bits_as<Word>(even >> 32 | (odd & ~kLow)),
            .low = bits_as<Word>((even & kLow) | odd << 32)};
  }
};

template <class T>
class TileDropout {
 public:
  explicit TileDropout(const rules::Dropout& dropout)
      : dropout_(dropout),
        seed_(dropout.on() ? rules::DropoutKey::of(dropout.seed) : rules::DropoutKey{}) {}

  IOATTN_OUTLINE void draw(const Tile& tile) {
    if (!dropout_.on()) return;
    const int first_key = tile.keys.begin / kKeyTile * kKeyTile;
    const int rows = row_of(round_up(tile.keys.end - first_key, 16));
    u32 patches[kRows * kColumns];
    draw_patches(tile, first_key, rows * kColumns, patches);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < tile.queries.size(); i += kLanes<T>) {
        store(words_[row] + i, spread(patches + row * kColumns, i));
      }
    }
  }

  /// Zeroes what was dropped in the tile last drawn.
  IOATTN_OUTLINE void apply(const Tile& tile, Matrix<T> weights_t) const {
    if (!dropout_.on()) return;
    const int queries = tile.queries.size();
    const Span keys = tile.keys;
    for (int key = keys.begin; key < keys.end; ++key) {
      const Bits<T>* words = words_[row_of(key & (kKeyTile - 1))];
      const Bits<T> bit = 1U << rules::patch_bit(0, key);
      T* weights = weights_t[key - keys.begin];
      IOATTN_UNROLL for (int i = 0; i < kQueryTile; i += kLanes<T>) {
        if (i >= queries) break;
        store(weights + i, (load(words + i) & bit) != 0 ? load(weights + i) : Vec<T>{});
      }
    }
  }

 private:
  // A tile's patches form a grid, with a row for every 8 keys and a column for every 4 queries.
  static_assert(rules::kPatchQueryBits == 0b1001 && rules::kPatchKeyBits == 0b1101);
  static constexpr int kRows = kKeyTile / 8;
  static constexpr int kColumns = kQueryTile / 4;
  static constexpr u32 row_of(u32 key) { return key / 16 * 2 + key / 2 % 2; }
  static constexpr u32 column_of(u32 query) { return query / 16 * 4 + query / 2 % 4; }
  static Vec<u32> key_of(Vec<u32> row) { return row / 2 * 16 + row % 2 * 2; }
  static Vec<u32> query_of(Vec<u32> column) { return column / 4 * 16 + column % 4 * 2; }

  void draw_patches(const Tile& tile, u32 first_key, u32 count, u32* to) const {
    const u32 first_query = tile.queries.begin;
    for (u32 first = 0; first < count; first += kLanes<u32>) {
      const Vec<u32> n = lane_numbers<u32>() + first;
      store(to + first,
            rules::kept_in_patch<PhiloxLanes>(dropout_, seed_, tile.sequence.number, tile.head,
                                              first_query + query_of(n % kColumns),
                                              first_key + key_of(n / kColumns)));
    }
  }

  static Vec<Bits<T>> spread(const u32* row, int first_query) {
    const u32* first = row + column_of(first_query);
    Vec<Bits<T>> patches{};
    Vec<Bits<T>> shifts{};
    IOATTN_UNROLL for (int lane = 0; lane < kLanes<T>; ++lane) {
      patches[lane] = first[column_of(lane)];
      shifts[lane] = rules::patch_bit(lane, 0);
    }
    return patches >> shifts >> rules::patch_bit(first_query, 0);
  }

  const rules::Dropout dropout_;
  const rules::DropoutKey seed_;
  /// Each query's patch in each row, shifted so that its bits lie where query 0's do.
  alignas(IOATTN_VECTOR_BYTES) Bits<T> words_[kRows][kQueryTile];
};

}  // namespace ioattn::cpu::IOATTN_ISA
