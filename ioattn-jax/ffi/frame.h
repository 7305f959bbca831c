// Presents the buffers and attributes of one XLA call by name, in the C interface's types.
#pragma once

#include <forward_list>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

#include "ioattn/c_api.h"
#include "xla/ffi/api/ffi.h"

namespace ioattn::jax {

namespace ffi = xla::ffi;

/// A handler catches this, and returns the error to XLA.
struct Failure {
  ffi::Error error;
};

template <class T>
T value_of(ffi::ErrorOr<T> result) {
  if (result.has_error()) throw Failure{result.error()};
  return *result;
}

using Device = decltype(ioattn_tensor::device);
using DType = decltype(ioattn_tensor::dtype);

inline DType dtype_of(const std::string& name, ffi::DataType type) {
  const auto bits = static_cast<uint8_t>(8 * ffi::ByteWidth(type));
  if (type == ffi::PRED) return {IOATTN_BOOL, bits, 1};
  if (type == ffi::S32 || type == ffi::S64) return {IOATTN_INT, bits, 1};
  if (type == ffi::BF16) return {IOATTN_BFLOAT, bits, 1};
  if (type == ffi::F16 || type == ffi::F32 || type == ffi::F64) return {IOATTN_FLOAT, bits, 1};
  throw Failure{ffi::Error::InvalidArgument(name + " has a dtype that ioattn does not take")};
}

/// The attribute `buffers` names the operands and then the results, with spaces between them.
/// Whatever a frame returns lasts as long as the frame does.
class Frame {
 public:
  Frame(Device device, ffi::RemainingArgs operands, ffi::RemainingRets results,
        ffi::Dictionary attributes)
      : attributes_(attributes) {
    std::istringstream names(std::string(get<std::string_view>("buffers")));
    std::size_t index = 0;
    for (std::string name; names >> name; ++index) {
      const ffi::AnyBuffer buffer =
          index < operands.size() ? value_of(operands.get<ffi::AnyBuffer>(index))
                                  : *value_of(results.get<ffi::AnyBuffer>(index - operands.size()));
      tensors_[name] = describe(name, buffer, device);
    }
  }

  /// Returns null if the call has no such buffer.
  [[nodiscard]] const ioattn_tensor* tensor(const std::string& name) const {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] bool has(std::string_view name) const { return attributes_.contains(name); }

  /// An attribute that is left out is zero or empty.
  template <class T>
  [[nodiscard]] T get(std::string_view name) const {
    return has(name) ? value_of(attributes_.get<T>(name)) : T();
  }

  /// These two return null if the attribute is left out.
  const double* real(std::string_view name) {
    return has(name) ? &reals_.emplace_front(get<double>(name)) : nullptr;
  }
  const int64_t* integer(std::string_view name) {
    return has(name) ? &integers_.emplace_front(get<int64_t>(name)) : nullptr;
  }

 private:
  ioattn_tensor describe(const std::string& name, const ffi::AnyBuffer& buffer, Device device) {
    ioattn_tensor tensor = {.data = buffer.untyped_data(), .device = device};
    if (name == "dropout_seed" && buffer.size_bytes() == 2 * sizeof(int64_t)) {
      // JAX has no 64-bit integers by default, so the seed comes as four 32-bit ones.
      tensor.ndim = 1;
      tensor.dtype = {IOATTN_INT, 64, 1};
      tensor.shape = &integers_.emplace_front(2);
      return tensor;
    }
    tensor.ndim = static_cast<int32_t>(buffer.dimensions().size());
    tensor.dtype = dtype_of(name, buffer.element_type());
    // DLPack's shape is not const, but the library only reads it.
    tensor.shape = const_cast<int64_t*>(buffer.dimensions().begin());
    return tensor;
  }

  ffi::Dictionary attributes_;
  std::map<std::string, ioattn_tensor> tensors_;
  std::forward_list<double> reals_;
  std::forward_list<int64_t> integers_;
};

}  // namespace ioattn::jax
