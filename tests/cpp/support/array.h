// Tensors as the tests see them: dense arrays of doubles, and each dtype's numbers among those.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "ioattn/tensor.h"

namespace ioattn::testing {

/// (batch, length, heads, dim). Row statistics such as the LSE have a dim of 1.
using Shape = std::array<int, 4>;

struct Array {
  Shape shape = {};
  std::vector<double> values;

  Array() = default;
  explicit Array(Shape extents, double value = 0)
      : shape(extents), values(offset(extents[0], 0, 0, 0), value) {}

  double& operator()(int b, int i, int h, int c) { return values[offset(b, i, h, c)]; }
  double operator()(int b, int i, int h, int c) const { return values[offset(b, i, h, c)]; }
  bool operator==(const Array&) const = default;

  /// Sets everything whose index along `axis` is `index`.
  void fill(int axis, int index, double value);
  /// The indices from `begin` up to `end` of the length.
  [[nodiscard]] Array rows(int begin, int end) const;

 private:
  [[nodiscard]] std::size_t offset(std::size_t b, int i, int h, int c) const {
    return ((b * shape[1] + i) * shape[2] + h) * shape[3] + c;
  }
};

/// Calls visit(b, i, h, c) in the order of Array::values.
template <class Visit>
void for_each_index(Shape shape, Visit visit) {
  for (int b = 0; b < shape[0]; ++b) {
    for (int i = 0; i < shape[1]; ++i) {
      for (int h = 0; h < shape[2]; ++h) {
        for (int c = 0; c < shape[3]; ++c) visit(b, i, h, c);
      }
    }
  }
}

/// Standard normal values that `dtype` holds exactly.
Array random_array(Shape shape, DType dtype, unsigned seed);

/// The gap between 1 and the next number.
double epsilon_of(DType dtype);

/// The nearest number, ties to even. float8_e4m3 saturates.
double round_to(DType dtype, double x);

void encode(DType dtype, double x, std::byte* to);
double decode(DType dtype, const std::byte* from);

}  // namespace ioattn::testing
