// The part of DLPack's binary interface that the binding uses. Its layout is fixed within a major
// version: https://dmlc.github.io/dlpack/latest/c_api.html
#pragma once

#include <cstdint>

namespace ioattn::python::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr const char* kAttribute = "__dlpack_c_exchange_api__";
inline constexpr const char* kCapsuleName = "dlpack_exchange_api";

inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kPinnedCpu = 3;

inline constexpr std::uint8_t kInt = 0;
inline constexpr std::uint8_t kFloat = 2;
inline constexpr std::uint8_t kBfloat = 4;
inline constexpr std::uint8_t kBool = 6;
inline constexpr std::uint8_t kFloat8E4m3fn = 10;

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

/// A framework's table of functions. Each returns 0, or sets a Python exception.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* older;  ///< The table of an earlier major version, or null.
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* python_tensor, Tensor* out);  ///< May be null.
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** out);
};

}  // namespace ioattn::python::dlpack
