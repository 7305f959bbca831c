// What a product is given, and how its sums reach the result. Both operands are in the form that
// pairs.h gives them.
#pragma once

#include "cpu/kernel/pairs.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
struct LeftOperand {
  const T* data;
  i64 row_stride;
  i64 depth_stride;

  [[nodiscard]] LeftOperand from_term(int term) const {
    return {data + term * depth_stride, row_stride, depth_stride};
  }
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
  add,              ///< result += left right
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
  T scale = 1;  ///< Only a product that assigns may have one.
  const T* column_scales = nullptr;
  int run = kRun;
};

/// A copy of what it needs of a Product, which no store can then be taken to change.
template <class T>
class Outlet {
 public:
  explicit Outlet(const Product<T>& p)
      : result_(p.result),
        update_(p.update),
        column_scales_(p.column_scales),
        scale_(splat(p.scale)) {}

  /// sum(i) is the vector for row `row + i`, from `column` on.
  template <class Sum>
  IOATTN_INLINE void take(int row, int column, int rows, Sum sum) const {
    const Matrix<T> to = result_.from(row, column);
    if (update_ == Update::assign) {
      IOATTN_UNROLL for (int i = 0; i < rows; ++i)
        store(to[i], sum(i) * scale_);
    } else if (update_ == Update::add) {
      IOATTN_UNROLL for (int i = 0; i < rows; ++i)
        store(to[i], mul_add(sum(i), scale_, load(to[i])));
    } else {
      const Vec<T> kept = load(column_scales_ + column);
      IOATTN_UNROLL for (int i = 0; i < rows; ++i)
        store(to[i], mul_add(load(to[i]), kept, sum(i)));
    }
  }

 private:
  Matrix<T> result_;
  Update update_;
  const T* column_scales_;
  Vec<T> scale_;
};

}  // namespace ioattn::cpu::IOATTN_ISA
