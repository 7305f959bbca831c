// Views of the caller's memory. The library never owns a tensor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <type_traits>

namespace ioattn {

/// The largest v_dim.
inline constexpr int kMaxHeadDim = 512;
/// The largest dim of queries and keys. Latent attention has this many channels.
inline constexpr int kMaxKeyDim = 576;

/// float8_e4m3 is for caches and for the inputs of a forward pass. It is the format without
/// infinities, PyTorch's float8_e4m3fn.
enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  boolean,
  int32,
  int64,
  float8_e4m3
};

constexpr std::size_t size_of(DType dtype) {
  if (dtype == DType::float64 || dtype == DType::int64) return 8;
  if (dtype == DType::float32 || dtype == DType::int32) return 4;
  return dtype == DType::boolean || dtype == DType::float8_e4m3 ? 1 : 2;
}

/// The type of the log-sum-exp, and of all sums, for inputs of type `dtype`.
constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::float64 ? DType::float64 : DType::float32;
}

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {.type = DeviceType::cuda, .index = index}; }
  bool operator==(const Device&) const = default;
};

/// A shape or its strides, stored inline.
class Dims {
 public:
  static constexpr std::size_t kCapacity = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values)) {}
  /// Throws std::invalid_argument for more than kCapacity values.
  explicit Dims(std::span<const std::int64_t> values);

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](std::size_t axis) const { return values_[axis]; }
  std::int64_t& operator[](std::size_t axis) { return values_[axis]; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<std::int64_t, kCapacity> values_{};
  std::size_t size_ = 0;
};

/// A strided view. A default-constructed one stands for an optional tensor that is not given.
template <class Void>
struct BasicTensor {
  Void* data = nullptr;  ///< It is aligned to the element's size.
  DType dtype = DType::float32;
  Dims shape = {};
  /// In elements. They may be negative, and in an input zero. Left empty, the tensor is contiguous.
  Dims strides = {};
  Device device = {};

  [[nodiscard]] bool given() const { return data != nullptr || !shape.empty(); }

  // NOLINTNEXTLINE(google-explicit-constructor): converts as a pointer does.
  operator BasicTensor<const void>() const
    requires(!std::is_const_v<Void>)
  {
    return {.data = data, .dtype = dtype, .shape = shape, .strides = strides, .device = device};
  }
};

using Tensor = BasicTensor<void>;
using ConstTensor = BasicTensor<const void>;

std::string to_string(DType dtype);
std::string to_string(Device device);
std::string to_string(const Dims& dims);

}  // namespace ioattn
