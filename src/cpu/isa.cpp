#include "cpu/isa.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdlib>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ioattn::cpu {
namespace {

#ifdef __x86_64__
/// Not every compiler's __builtin_cpu_supports knows it.
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

/// Linux grants a process the matrix registers only on request, as they enlarge its signal frames.
bool obtain_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) == 0 || (~edx & kBf16AndTiles) != 0)
    return false;
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

/// Best first.
std::span<const Isa> all_isas() {
#ifdef __x86_64__
  __builtin_cpu_init();  // The caller may be a static constructor that runs before libgcc's.
  static const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  static const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  static const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  static const Isa isas[] = {
      {.name = "amx",
       .kernels = &avx512::kKernels,
       .supported = has_bf16 && obtain_amx(),
       .bf16_kernels = &amx::kKernels},
      // The peak of Intel's dot product is half that of its multiply-add.
      {.name = "avx512bf16",
       .kernels = &avx512::kKernels,
       .supported = has_bf16,
       .by_default = __builtin_cpu_is("amd") != 0,
       .bf16_kernels = &avx512bf16::kKernels},
      {.name = "avx512", .kernels = &avx512::kKernels, .supported = has_avx512},
      {.name = "avx2", .kernels = &avx2::kKernels, .supported = has_avx2},
      {.name = "baseline", .kernels = &baseline::kKernels, .supported = true},
  };
#elif defined(__aarch64__)
  static const Isa isas[] = {
      {.name = "neon", .kernels = &neon::kKernels, .supported = true},
      {.name = "baseline", .kernels = &neon::kKernels, .supported = true},
  };
#else
  static const Isa isas[] = {
      {.name = "baseline", .kernels = &baseline::kKernels, .supported = true},
  };
#endif
  return isas;
}

}  // namespace

const Isa& chosen_isa() {
  const char* variable = std::getenv("IOATTN_CPU_ISA");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view wanted = variable == nullptr ? "" : variable;
  for (const Isa& isa : all_isas()) {
    if (isa.supported && (wanted.empty() ? isa.by_default : wanted == isa.name)) return isa;
  }
  std::string message = "IOATTN_CPU_ISA is \"" + std::string(wanted) + "\", but this CPU runs only";
  const char* separator = ": ";
  for (const Isa& isa : all_isas()) {
    if (!isa.supported) continue;
    message.append(separator).append(isa.name);
    separator = ", ";
  }
  throw std::invalid_argument(message);
}

}  // namespace ioattn::cpu
