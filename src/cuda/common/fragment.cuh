// Tiles in registers. A warp holds 16 rows; each thread has two of them, 8 apart, and in every 8
// columns two adjacent ones.
#pragma once

#include "cuda/common/passes.h"
#include "cuda/ptx/memory.cuh"

namespace ioattn::cuda {

/// Returns the thread's row `r` (0 or 1) among its warp's.
IOATTN_DEVICE int thread_row(int r, int lane = ptx::lane()) { return lane / 4 + 8 * r; }

/// Returns the thread's first column. Its column number `c` lies column_offset(c) further on.
IOATTN_DEVICE int thread_column(int lane = ptx::lane()) { return lane % 4 * 2; }
IOATTN_RULE int column_offset(int c) { return c / 2 * 8 + c % 2; }

/// Combines the values of each `kLanes` adjacent lanes, which all get the result.
template <int kLanes, class Combine>
IOATTN_DEVICE float among_lanes(float x, Combine combine) {
  IOATTN_UNROLL for (int lanes = 1; lanes < kLanes; lanes *= 2)
    x = combine(x, ptx::shuffle_xor(x, lanes));
  return x;
}

/// Combines the values of the four threads that share a row.
template <class Combine>
IOATTN_DEVICE float across_row(float x, Combine combine) {
  return among_lanes<4>(x, combine);
}

IOATTN_DEVICE float sum_of_warp(float x) {
  return among_lanes<32>(x, [](float a, float b) { return a + b; });
}

/// Sums the values of this lane and those before it.
IOATTN_DEVICE int sum_up_to_lane(int x) {
  IOATTN_UNROLL for (int back = 1; back < 32; back *= 2) {
    const int earlier = ptx::shuffle(x, ptx::lane() - back);
    if (ptx::lane() >= back) x += earlier;
  }
  return x;
}

/// Says where a warp's tile of scores lies. With `kKeyRows` it is transposed, as in the backward
/// pass.
template <bool kKeyRows>
struct WarpTile {
  const rules::Sequence& sequence;
  int head;
  int query;  ///< `query` and `key` are the tile's first.
  int key;

  [[nodiscard]] IOATTN_DEVICE int row() const { return kKeyRows ? key : query; }
  [[nodiscard]] IOATTN_DEVICE int column() const { return kKeyRows ? query : key; }
};

/// Holds 16-bit values, in blocks of 16 columns, as a product's left operand and stmatrix take
/// them.
template <int kColumns>
struct Packed {
  u32 blocks[kColumns / 16][4];
};

template <int kColumns>
struct Accumulator {
  static constexpr int kThreadColumns = kColumns / 4;

  float values[kColumns / 2];

  IOATTN_DEVICE float& at(int r, int c) { return values[c / 2 * 4 + 2 * r + c % 2]; }

  /// Returns the thread's values in the 8 columns from 8 * `i` on.
  [[nodiscard]] IOATTN_DEVICE ptx::Float4 four(int i) const {
    return {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
  }

  /// Calls visit(value, r, c) for each of the thread's values.
  template <class Visit>
  IOATTN_DEVICE void for_each(Visit visit) {
    IOATTN_UNROLL for (int i = 0; i < kColumns / 2; ++i)
      visit(values[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  IOATTN_DEVICE void fill(float value) {
    for_each([=](float& x, int, int) { x = value; });
  }

  IOATTN_DEVICE void clear() { fill(0); }

  IOATTN_DEVICE void add(const Accumulator& other) {
    IOATTN_UNROLL for (int i = 0; i < kColumns / 2; ++i)
      values[i] += other.values[i];
  }

  IOATTN_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& x, int r, int) { x *= factors[r]; });
  }

  template <Element kElement>
  [[nodiscard]] IOATTN_DEVICE Packed<kColumns> pack() const {
    Packed<kColumns> packed;
    IOATTN_UNROLL for (int i = 0; i < kColumns / 4; ++i) {
      packed.blocks[i / 4][i % 4] = ptx::pack<kElement>(values[2 * i], values[2 * i + 1]);
    }
    return packed;
  }

  template <Element kElement>
  static IOATTN_DEVICE Accumulator unpack(const Packed<kColumns>& packed) {
    Accumulator tile;
    IOATTN_UNROLL for (int i = 0; i < kColumns / 2; ++i)
      tile.values[i] = ptx::unpack<kElement>(packed.blocks[i / 8][i / 2 % 4], i % 2);
    return tile;
  }
};

/// Gives lanes i and i + 16 the block's value in row i and column i.
IOATTN_DEVICE float diagonal_of(Accumulator<16>& block) {
  const int row = ptx::lane() % kWarpRows;
  float own = 0;
  IOATTN_UNROLL for (int c = 0; c < 4; ++c) {
    const float x = ptx::shuffle(block.at(c / 2, c), row % 8 * 4 + row % 8 / 2);
    if (c == row / 8 * 2 + row % 2) own = x;
  }
  return own;
}

}  // namespace ioattn::cuda
