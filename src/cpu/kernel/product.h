// The one matrix product that both passes are made of. Elements of the left operand are broadcast,
// so it may be read transposed for free; rows of the right operand and the result are vectors.
// Both operands are in the form that pairs.h gives them.
#pragma once

#include "cpu/kernel/pairs.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
struct LeftOperand {
  const T* data;
  i64 row_stride;
  i64 depth_stride;
};

template <class T>
LeftOperand<T> as_is(Matrix<T> matrix) {
  return {.data = matrix.data, .row_stride = matrix.stride, .depth_stride = 1};
}

template <class T>
LeftOperand<T> transposed(Matrix<T> matrix) {
  return {.data = matrix.data, .row_stride = 1, .depth_stride = matrix.stride};
}

enum class Update : std::uint8_t {
  assign,           ///< result = scale * left right
  add,              ///< result += scale * left right
  rescale_and_add,  ///< result = column_scales * result + left right
};

/// Terms are summed from zero in runs of this many, and only then meet the result. A long sum thus
/// has two levels and gathers less error, and a run of the right operand fits the first cache.
inline constexpr int kRun = 64;

template <class T>
struct Product {
  LeftOperand<T> left;  ///< rows x depth
  Matrix<T> right;      ///< depth x columns
  Matrix<T> result;     ///< rows x columns
  int rows;
  int columns;  ///< Rounded up to whole vectors.
  int depth;    ///< At least 1.
  Update update = Update::assign;
  T scale = 1;
  const T* column_scales = nullptr;
  int run = kRun;
};

/// The sums of a patch, one row of the right operand and one broadcast fill the registers.
inline constexpr int kPatchRows = 6;
inline constexpr int kPatchVectors = kRegisters / 8;

template <int kRows, int kVectors, class T>
inline void multiply_patch(const Product<T>& p, int row, int column) {
  Vec<T> sums[kRows][kVectors];
  IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
    IOATTN_UNROLL for (int j = 0; j < kVectors; ++j)
      sums[i][j] = Vec<T>{};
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

  const Matrix<T> result = p.result.from(row, column);
  const Update update = p.update;
  const Vec<T> scale = splat(p.scale);
  IOATTN_UNROLL for (int j = 0; j < kVectors; ++j) {
    const Matrix<T> to = result.from(0, j * kLanes<T>);
    if (update == Update::assign) {
      IOATTN_UNROLL for (int i = 0; i < kRows; ++i)
        store(to[i], sums[i][j] * scale);
    } else if (update == Update::add) {
      IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
        store(to[i], mul_add(sums[i][j], scale, load(to[i])));
      }
    } else {
      const Vec<T> kept = load(p.column_scales + column + j * kLanes<T>);
      IOATTN_UNROLL for (int i = 0; i < kRows; ++i) {
        store(to[i], mul_add(load(to[i]), kept, sums[i][j]));
      }
    }
  }
}

/// Covers kVectors columns from `row` down, with lower patches for what is left over.
template <int kRows, int kVectors, class T>
void multiply_panel(const Product<T>& p, int row, int column) {
  for (; row + kRows <= p.rows; row += kRows) multiply_patch<kRows, kVectors>(p, row, column);
  if constexpr (kRows > 1) {
    if (row < p.rows) multiply_panel<greater(kRows - 2, 1), kVectors>(p, row, column);
  }
}

/// Covers the columns from `column` on, with narrower panels for what is left over.
template <int kVectors, class T>
void multiply_panels(const Product<T>& p, int column) {
  for (; column + (kVectors - 1) * kLanes<T> < p.columns; column += kVectors * kLanes<T>) {
    multiply_panel<kPatchRows, kVectors>(p, 0, column);
  }
  if constexpr (kVectors > 1) {
    if (column < p.columns) multiply_panels<kVectors / 2>(p, column);
  }
}

template <class T>
void multiply(Product<T> p) {
  for (int remaining = ceil_div(p.depth, kTerms); remaining > 0; remaining -= p.run) {
    p.depth = lesser(remaining, p.run);
    multiply_panels<kPatchVectors>(p, 0);
    p.left.data += p.depth * p.left.depth_stride;
    p.right = p.right.from(p.depth);
    p.update = Update::add;
  }
}

/// The dot products of one vector of columns of `a` with the same of `b`, rounded just as
/// `multiply` would round them.
template <class T>
Vec<T> column_dots(Matrix<T> a, Matrix<T> b, int terms, int run) {
  const int depth = ceil_div(terms, kTerms);
  Vec<T> total{};
  for (int first = 0; first < depth; first += run) {
    Vec<T> sum{};
    for (int i = first; i < lesser(first + run, depth); ++i) {
      sum = add_products(load(a[i]), load(b[i]), sum);
    }
    total += sum;
  }
  return total;
}

}  // namespace ioattn::cpu::IOATTN_ISA
