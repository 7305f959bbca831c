// The one matrix product that both passes are made of. Elements of the left operand are broadcast,
// so it may be read transposed for free; rows of the right operand and the result are vectors.
#pragma once

#include "cpu/kernel/amx.h"

namespace ioattn::cpu::IOATTN_ISA {

/// The sums of a patch, one row of the right operand and one broadcast fill the registers.
inline constexpr int kPatchVectors = kRegisters / 8;
/// A narrower patch is taller, so that it still has enough sums that do not wait for one another.
constexpr int patch_rows(int vectors) { return vectors == kPatchVectors ? 6 : 8; }

template <int kRows, int kVectors, class T>
IOATTN_INLINE inline void multiply_patch(const Product<T>& p, int row, int column) {
  Vec<T> sums[kRows][kVectors];
  IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
    IOATTN_UNROLL for (int j = 0; j < kVectors; ++j) { sums[i][j] = Vec<T>{}; }
  }
  const T* left = p.left.data + row * p.left.row_stride;
  const T* right = p.right.data + column;
  const int depth = p.depth;
  if (depth < 1) __builtin_unreachable();
#pragma GCC unroll 2
  for (int term = 0; term < depth; ++term) {
    Vec<T> b[kVectors];
    IOATTN_UNROLL for (int j = 0; j < kVectors; ++j)
      b[j] = load(right + term * p.right.stride + j * kLanes<T>);
    IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec<T> a = splat(left[i * p.left.row_stride + term * p.left.depth_stride]);
      IOATTN_UNROLL for (int j = 0; j < kVectors; ++j)
        sums[i][j] = add_products(a, b[j], sums[i][j]);
    }
  }

  const Outlet<T> outlet(p);
  IOATTN_UNROLL for (int j = 0; j < kVectors; ++j) {
    outlet.take(row, column + j * kLanes<T>, kRows,
                [&](int i) IOATTN_INLINE { return sums[i][j]; });
  }
}

/// Covers kVectors columns from `row` down, with lower patches for what is left over.
template <int kRows, int kVectors, class T>
IOATTN_OUTLINE void multiply_panel(const Product<T>& given, int row, int column) {
  const Product<T> p = given;  // No store can be taken to change a copy.
  for (; row + kRows <= p.rows; row += kRows) multiply_patch<kRows, kVectors>(p, row, column);
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_panel<max(kRows - 2, 1), kVectors>(given, row, column);
  }
}

/// Covers the columns from `column` on, with narrower panels for what is left over.
template <int kVectors, class T>
void multiply_panels(const Product<T>& p, int column) {
  for (; column + (kVectors - 1) * kLanes<T> < p.columns; column += kVectors * kLanes<T>) {
    multiply_panel<patch_rows(kVectors), kVectors>(p, 0, column);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) multiply_panels<kVectors - 1>(p, column);
  }
}

template <class T>
void multiply(Product<T> p) {
  int remaining = p.depth = ceil_div(p.depth, kTerms);
  if constexpr (MatrixUnit::kPresent) {
    multiply_squares(p);
  } else {
    for (; remaining > 0; remaining -= p.run) {
      p.depth = min(remaining, p.run);
      multiply_panels<kPatchVectors>(p, 0);
      p.left = p.left.from_term(p.depth);
      p.right = p.right.from(p.depth);
      p.update = Update::add;
    }
  }
}

/// A left operand for several products. The matrix unit cannot read one transposed, so for it that
/// is done once, into `room`.
template <class T>
LeftOperand<T> reused_transpose(Matrix<T> matrix, int rows, int columns, Matrix<T> room) {
  if constexpr (!MatrixUnit::kPresent) return transposed(matrix);
  transpose(matrix, rows, columns, room);
  return as_is(room);
}

/// The dot products of one vector of columns of `a` with the same of `b`. They are a product's
/// diagonal, and so rounded as any product is.
template <class T>
Vec<T> column_dots(Matrix<T> a, Matrix<T> b, int terms, int run) {
  alignas(Vec<T>) T square[kLanes<T> * kLanes<T>];
  multiply<T>({.left = transposed(a),
               .right = b,
               .result = {.data = square, .stride = kLanes<T>},
               .rows = kLanes<T>,
               .columns = kLanes<T>,
               .depth = terms,
               .run = run});
  Vec<T> dots{};
  for (int i = 0; i < kLanes<T>; ++i) dots[i] = square[i * (kLanes<T> + 1)];
  return dots;
}

}  // namespace ioattn::cpu::IOATTN_ISA
