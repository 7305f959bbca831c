// The back ends that this build has.
#pragma once

#include <stdexcept>
#include <string>

#include "cpu/backend.h"
#include "cuda/plan/backend.h"

namespace ioattn {

#ifdef IOATTN_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

inline constexpr const char* kWithoutCuda = "ioattn has a CUDA back end on Linux only";

/// Throws for a GPU that this build cannot use.
inline bool on_cpu(Device device) {
  if (device.type == DeviceType::cpu || kWithCuda) return device.type == DeviceType::cpu;
  throw std::invalid_argument("the tensors are on " + to_string(device) + "; " + kWithoutCuda);
}

}  // namespace ioattn
