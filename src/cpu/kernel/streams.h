// The two products of a few rows of queries. They read keys and values where they lie, and their
// vectors run along the channels. A row's bits do not depend on the rows beside it.
#pragma once

#include "cpu/kernel/pack.h"

namespace ioattn::cpu::IOATTN_ISA {

/// The keys that a product takes at a time. It is a multiple of the lanes.
inline constexpr int kChunk = 16;
/// A tile's keys, and the chunk that follows them.
inline constexpr int kSlots = kKeyTile + kChunk;

/// One head of a chunk of keys or values, in whole vectors of adjacent channels.
template <class Format>
struct Chunk {
  const typename Format::Element* data;
  const i64* offsets;  ///< One for each key, and then for each of the next chunk.

  /// The hardware does not foresee a jump to another page.
  IOATTN_INLINE void prefetch_next(int key, int channel) const {
    __builtin_prefetch(data + offsets[kChunk + key] + channel, 0, 2);
  }

  [[nodiscard]] IOATTN_INLINE auto at(int key, int channel) const {
    typename Format::Stored x;
    std::memcpy(&x, data + offsets[key] + channel, sizeof x);
    return Format::widen(x);
  }
};

/// GCC would repeat an ordinary load in each multiply-add that uses it, and run out of load ports.
template <class T>
inline Vec<T> load_once(const T* from) {
  using Unaligned = typename VectorOf<T, IOATTN_VECTOR_BYTES>::Unaligned;
  return *reinterpret_cast<const volatile Unaligned*>(from);
}

/// Lane i is the sum of the lanes of vector i.
template <class T>
IOATTN_INLINE inline Vec<T> lane_sums(Vec<T> (&x)[kLanes<T>]) {
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  IOATTN_UNROLL for (int half = kLanes<T> / 2; half > 0; half /= 2) {
    IOATTN_UNROLL for (int i = 0; i < half; ++i) {
      x[i] = interleave<0>(x[i], x[i + half], kAll) +
             interleave<kLanes<T> / 2>(x[i], x[i + half], kAll);
    }
  }
  return x[0];
}

/// scores = scale * q k^T, for a whole chunk.
template <int kRows, class Format, class T>
IOATTN_OUTLINE void dot_rows(Matrix<T> q, Chunk<Format> k, int dim, T scale, Matrix<T> scores) {
  constexpr int kKeys = kRows * 4 <= kRegisters / 2 ? min(4, kLanes<T>) : 2;
  for (int first = 0; first < kChunk; first += kLanes<T>) {
    Vec<T> dots[kRows][kLanes<T>];
#pragma GCC unroll 1
    for (int key = 0; key < kLanes<T>; key += kKeys) {
      Vec<T> sums[kRows][kKeys] = {};
      for (int c = 0; c < dim; c += kLanes<T>) {
        Vec<T> x[kKeys];
        IOATTN_UNROLL for (int j = 0; j < kKeys; ++j) {
          k.prefetch_next(first + key + j, c);
          x[j] = k.at(first + key + j, c);
        }
        IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
          const Vec<T> query = load_once(q[i] + c);
          IOATTN_UNROLL for (int j = 0; j < kKeys; ++j)
            sums[i][j] = mul_add(query, x[j], sums[i][j]);
        }
      }
      IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
        IOATTN_UNROLL for (int j = 0; j < kKeys; ++j)
          dots[i][key + j] = sums[i][j];
      }
    }
#pragma GCC unroll 1
    for (int i = 0; i < kRows; ++i) store(scores[i] + first, lane_sums<T>(dots[i]) * scale);
  }
}

/// out += weights v, for the chunk's first `keys`.
template <int kRows, class Format, class T>
IOATTN_OUTLINE void weigh_rows(Matrix<T> weights, Chunk<Format> v, int keys, int v_dim,
                               Matrix<T> out) {
  constexpr int kVectors = kRows * 4 <= kRegisters / 2 ? 4 : 2;
  const int last = (v_dim - 1) / kLanes<T> * kLanes<T>;
  for (int c = 0; c < v_dim; c += kVectors * kLanes<T>) {
    int columns[kVectors];  // Past the end, they repeat the last vector.
    Vec<T> sums[kRows][kVectors];
    IOATTN_UNROLL for (int j = 0; j < kVectors; ++j) {
      columns[j] = min(c + j * kLanes<T>, last);
      IOATTN_UNROLL for (int i = 0; i < kRows; ++i)
        sums[i][j] = load(out[i] + columns[j]);
    }
    for (int key = 0; key < keys; ++key) {
      IOATTN_UNROLL for (int j = 0; j < kVectors; ++j) {
        if (j % 2 == 0) v.prefetch_next(key, columns[j]);
        const Vec<T> x = v.at(key, columns[j]);
        IOATTN_UNROLL for (int i = 0; i < kRows; ++i)
          sums[i][j] = mul_add(splat(weights[i][key]), x, sums[i][j]);
      }
    }
    IOATTN_UNROLL for (int i = 0; i < kRows * kVectors; ++i)
      store(out[i / kVectors] + columns[i % kVectors], sums[i / kVectors][i % kVectors]);
  }
}

/// Covers `rows` with calls of product(first row, count), where the count is a constant.
template <int kRows = 4, class Product>
IOATTN_INLINE inline void in_patches(Span rows, Product product) {
  for (; rows.size() >= kRows; rows.begin += kRows) {
    product(rows.begin, std::integral_constant<int, kRows>{});
  }
  if constexpr (kRows > 1) in_patches<kRows - 1>(rows, product);
}

}  // namespace ioattn::cpu::IOATTN_ISA
