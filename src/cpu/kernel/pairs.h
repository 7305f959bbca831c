// The form of a product's operands. With the bf16 dot product, each 32-bit element holds a pair of
// bf16 numbers that are adjacent in the product's depth. Without it, pairing changes nothing.
#pragma once

#include "cpu/kernel/vector.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Takes one vector for each row of a matrix, in order.
template <class T>
struct PlainRows {
  Matrix<T> to;

  void set(int row, Vec<T> x) const { store(to[row], x); }
  static void finish(int /*rows*/) {}
};

#ifdef IOATTN_BF16_DOT

/// The terms of a sum that one element of an operand holds.
inline constexpr int kTerms = 2;

inline Vec<float> add_products(Vec<float> a, Vec<float> b, Vec<float> sum) {
  return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}

/// Rounds both to bf16, and puts them into the low and high halves of each lane.
inline Vec<float> pair(Vec<float> low, Vec<float> high) {
  using Halves = Vec<std::uint16_t>;
  const auto halves = bits_as<Halves>(_mm512_cvtne2ps_pbh(high, low));
  const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return bits_as<Vec<float>>(
      _mm512_permutexvar_epi16(bits_as<__m512i>(order), bits_as<__m512i>(halves)));
}

/// For a right operand, or a left one that is read transposed. `to` may be `from`.
inline Matrix<float> pair_rows(Matrix<float> from, int rows, int columns, Matrix<float> to) {
  for (int row = 0; row < rows; row += 2) {
    for (int c = 0; c < columns; c += kLanes<float>) {
      const Vec<float> next = row + 1 < rows ? load(from[row + 1] + c) : Vec<float>{};
      store(to[row / 2] + c, pair(load(from[row] + c), next));
    }
  }
  return to;
}

/// This is PlainRows and then pair_rows, in one pass.
template <class T>
struct PairedRows {
  Matrix<T> to;
  Vec<T> last = {};

  void set(int row, Vec<T> x) {
    if ((row & 1) != 0) store(to[row >> 1], pair(last, x));
    last = x;
  }
  void finish(int rows) { set(rows, Vec<T>{}); }
};

/// For a left operand that is read as it is. An odd last column must have a zero beside it.
inline Matrix<float> pair_columns(Matrix<float> from, int rows, int columns, Matrix<float> to) {
  constexpr int kCount = kLanes<float>;
  for (int row = 0; row < rows; ++row) {
    for (int c = 0; c < columns; c += 2 * kCount) {
      const Vec<float> next = c + kCount < columns ? load(from[row] + c + kCount) : Vec<float>{};
      store(to[row] + c / 2, bits_as<Vec<float>>(_mm512_cvtne2ps_pbh(next, load(from[row] + c))));
    }
  }
  return to;
}

#else

inline constexpr int kTerms = 1;

template <class T>
using PairedRows = PlainRows<T>;

template <class V>
inline V add_products(V a, V b, V sum) {
  return mul_add(a, b, sum);
}

template <class T>
Matrix<T> pair_rows(Matrix<T> from, int /*rows*/, int /*columns*/, Matrix<T> /*to*/) {
  return from;
}

template <class T>
Matrix<T> pair_columns(Matrix<T> from, int /*rows*/, int /*columns*/, Matrix<T> /*to*/) {
  return from;
}

#endif

/// The type of a float64 call. None comes to the kernels for bf16 pairs, which so need
/// not compile everything twice.
using Wide = std::conditional_t<kTerms == 1, double, float>;

/// Pairs the rows in place.
template <class T>
void pair_rows(Matrix<T> matrix, int rows, int columns) {
  pair_rows(matrix, rows, columns, matrix);
}

/// Pairs the columns in place.
template <class T>
void pair_columns(Matrix<T> matrix, int rows, int columns) {
  pair_columns(matrix, rows, columns, matrix);
}

}  // namespace ioattn::cpu::IOATTN_ISA
