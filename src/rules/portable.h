// What a header needs in order to compile both on the host and under NVRTC, which has no
// standard library.
#pragma once

#ifdef __CUDACC_RTC__
#define IOATTN_RULE __device__ __forceinline__ constexpr
#define IOATTN_FUNCTION __device__ __forceinline__
#define IOATTN_UNROLL _Pragma("unroll")
#define IOATTN_NO_UNROLL _Pragma("unroll 1")
#define IOATTN_PRAGMA(text) _Pragma(#text)
#define IOATTN_UNROLL_BY(count) IOATTN_PRAGMA(unroll(count))
#else
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
// Inlined, a rule is compiled for the instruction set of the kernel that uses it.
#define IOATTN_RULE __attribute__((always_inline)) constexpr
#define IOATTN_FUNCTION inline
#define IOATTN_UNROLL _Pragma("GCC unroll 16")
#define IOATTN_NO_UNROLL
#endif

// A function can take a wide vector only if it is compiled for an instruction set that has one.
#ifdef IOATTN_ISA_FEATURES
#define IOATTN_VECTOR_RULE __attribute__((target(IOATTN_ISA_FEATURES))) IOATTN_RULE
#else
#define IOATTN_VECTOR_RULE IOATTN_RULE
#endif

namespace ioattn {

#ifdef __CUDACC_RTC__
using i64 = long long;
using u64 = unsigned long long;
#else
using i64 = std::int64_t;
using u64 = std::uint64_t;
#endif
using u32 = unsigned;

inline constexpr double kLog2E = 1.4426950408889634;

#ifdef __CUDACC_RTC__
template <class T>
inline constexpr T kInfinite = __builtin_bit_cast(float, 0x7f800000U);
#else
template <class T>
inline constexpr T kInfinite = __builtin_inff();
#endif

template <class T>
IOATTN_RULE T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
IOATTN_RULE T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
IOATTN_RULE T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

/// It needs a >= 0 and b > 0.
template <class T>
IOATTN_RULE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
IOATTN_RULE T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

/// The count must be from 0 to 32.
IOATTN_RULE u32 low_bits(int count) { return static_cast<u32>((u64{1} << count) - 1); }

#ifdef __CUDACC_RTC__
IOATTN_FUNCTION int count_bits(u32 x) { return __popc(x); }
IOATTN_FUNCTION int highest_bit(u32 x) { return 31 - __clz(static_cast<int>(x)); }
IOATTN_FUNCTION float exponential(float x) { return expf(x); }
IOATTN_FUNCTION float logarithm(float x) { return logf(x); }
#else
IOATTN_FUNCTION int count_bits(u32 x) { return std::popcount(x); }
IOATTN_FUNCTION int highest_bit(u32 x) { return 31 - std::countl_zero(x); }
IOATTN_FUNCTION auto exponential(std::floating_point auto x) { return std::exp(x); }
IOATTN_FUNCTION auto logarithm(std::floating_point auto x) { return std::log(x); }
#endif

IOATTN_FUNCTION int lowest_bit(u32 x) { return highest_bit(x & (0 - x)); }

}  // namespace ioattn
