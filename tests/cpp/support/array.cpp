#include "support/array.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>

namespace ioattn::testing {
namespace {

/// A 16-bit format, converted from its definition rather than by bit tricks.
struct Half {
  int fraction_bits;
  int bias;

  [[nodiscard]] int infinity() const { return (2 * bias + 1) << fraction_bits; }

  [[nodiscard]] std::uint16_t encode(double x) const {
    const int sign = std::signbit(x) ? 0x8000 : 0;
    if (std::isnan(x)) return 0x7fff;
    if (std::isinf(x)) return sign | infinity();
    const int exponent = std::clamp(std::ilogb(x), 1 - bias, bias + 1);
    const double steps = std::nearbyint(std::ldexp(std::abs(x), fraction_bits - exponent));
    const double code = ((exponent + bias - 1) << fraction_bits) + steps;
    return sign | static_cast<int>(std::min<double>(code, infinity()));
  }

  [[nodiscard]] double decode(std::uint16_t bits) const {
    const double sign = bits >= 0x8000 ? -1 : 1;
    const int code = bits & 0x7fff;
    if (code > infinity()) return std::numeric_limits<double>::quiet_NaN();
    if (code == infinity()) return sign * std::numeric_limits<double>::infinity();
    const int field = std::max(code >> fraction_bits, 1);
    return sign * std::ldexp(code - ((field - 1) << fraction_bits), field - bias - fraction_bits);
  }
};

Half half_of(DType dtype) { return dtype == DType::float16 ? Half{10, 15} : Half{7, 127}; }

/// e4m3, likewise. It has no infinity, and saturates.
std::uint8_t encode_float8(double x) {
  if (std::isnan(x)) return 0x7f;
  const double size = std::min(std::abs(x), 448.0);
  const int exponent = std::max(std::ilogb(size), -6);
  const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return (std::signbit(x) ? 0x80 : 0) | (8 * (exponent + 6) + steps);
}

double decode_float8(std::uint8_t bits) {
  const int code = bits & 0x7f;
  if (code == 0x7f) return std::numeric_limits<double>::quiet_NaN();
  const int field = std::max(code / 8, 1);
  return (bits >= 0x80 ? -1 : 1) * std::ldexp(code - 8 * (field - 1), field - 10);
}

template <class T>
void write(T x, std::byte* to) {
  std::memcpy(to, &x, sizeof x);
}

template <class T>
T read(const std::byte* from) {
  T x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

}  // namespace

void Array::fill(int axis, int index, double value) {
  for_each_index(shape, [&](int b, int i, int h, int c) {
    if (Shape{b, i, h, c}[axis] == index) (*this)(b, i, h, c) = value;
  });
}

Array Array::rows(int begin, int end) const {
  Array part({shape[0], end - begin, shape[2], shape[3]});
  for_each_index(part.shape, [&](int b, int i, int h, int c) {
    part(b, i, h, c) = (*this)(b, begin + i, h, c);
  });
  return part;
}

Array random_array(Shape shape, DType dtype, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<double> normal;
  Array array(shape);
  for (double& x : array.values) x = round_to(dtype, normal(generator));
  return array;
}

double epsilon_of(DType dtype) {
  if (dtype == DType::float64) return std::numeric_limits<double>::epsilon();
  if (dtype == DType::float32) return std::numeric_limits<float>::epsilon();
  return std::ldexp(1, -half_of(dtype).fraction_bits);
}

double round_to(DType dtype, double x) {
  std::byte bytes[sizeof x];
  encode(dtype, x, bytes);
  return decode(dtype, bytes);
}

void encode(DType dtype, double x, std::byte* to) {
  if (dtype == DType::boolean) return write(x != 0, to);
  if (dtype == DType::int32) return write(static_cast<std::int32_t>(x), to);
  if (dtype == DType::int64) return write(static_cast<std::int64_t>(x), to);
  if (dtype == DType::float64) return write(x, to);
  if (dtype == DType::float32) return write(static_cast<float>(x), to);
  if (dtype == DType::float8_e4m3) return write(encode_float8(x), to);
  write(half_of(dtype).encode(x), to);
}

double decode(DType dtype, const std::byte* from) {
  if (dtype == DType::boolean) return read<std::uint8_t>(from);
  if (dtype == DType::int32) return read<std::int32_t>(from);
  if (dtype == DType::int64) return static_cast<double>(read<std::int64_t>(from));
  if (dtype == DType::float64) return read<double>(from);
  if (dtype == DType::float32) return read<float>(from);
  if (dtype == DType::float8_e4m3) return decode_float8(read<std::uint8_t>(from));
  return half_of(dtype).decode(read<std::uint16_t>(from));
}

}  // namespace ioattn::testing
