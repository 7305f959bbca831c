// What the library finds on this machine.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "ioattn/tensor.h"

namespace ioattn {

struct GpuInfo {
  std::string name;
  int architecture = 0;  ///< 90 for sm_90
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  std::string backend;  ///< The kernel family that serves it; empty if none does.
};

struct SystemInfo {
  std::string version;
  std::string cpu_backend;  ///< The instruction set in use.
  int cpu_threads = 0;
  std::vector<GpuInfo> gpus;
  std::string driver_version;    ///< The CUDA version that the driver supports, if there is one.
  std::string driver_problem;    ///< Why no driver can be used; empty if one can.
  std::string compiler_version;  ///< NVRTC's, if it was found.
  std::string compiler_path;
  std::string compiler_problem;  ///< Why no compiler can be used; empty if one can.
  std::string cache_directory;   ///< Empty if kernels are kept in memory only.
  std::size_t cache_entries = 0;
  std::size_t cache_bytes = 0;
  std::size_t kernels_compiled = 0;   ///< By this process.
  std::size_t kernels_from_disk = 0;  ///< By this process.
};

/// Does not throw for a missing driver or compiler: the `_problem` fields say what to install.
SystemInfo system_info();

/// Adds a directory to those searched for NVRTC. It has no effect once NVRTC is loaded.
void add_compiler_directory(const std::string& directory);

/// Measures the CPU's operations a second, in a loop over registers alone of the instruction that
/// multiplies a large call's matrices of `dtype`: a multiply-add, or the bf16 dot product. It uses
/// the instruction set and the threads that a call would, for some tens of milliseconds.
double cpu_peak_flops(DType dtype);

}  // namespace ioattn
