// How each dtype is stored, and its conversion to and from a vector. Narrowing rounds to the
// nearest, ties to even.
#pragma once

#include "cpu/kernel/vector.h"

namespace ioattn::cpu::IOATTN_ISA {

using Words = Vec<std::uint32_t>;
using HalfWords = VectorOf<std::uint16_t, IOATTN_VECTOR_BYTES / 2>::Type;

template <class T>
struct Plain {
  using Element = T;
  using Stored = Vec<T>;

  static Vec<T> widen(Stored x) { return x; }
  static Stored narrow(Vec<T> x) { return x; }
};

/// As many elements as a vector has of T.
template <class Element, class T>
using LanesOf = typename VectorOf<Element, kLanes<T> * sizeof(Element)>::Type;

/// Converts each lane to a wider type. On wide vectors GCC's own conversion works by halves, in
/// four instructions for one.
template <class To, class From>
inline To extended(From x) {
  if constexpr (IOATTN_VECTOR_BYTES == 16) return __builtin_convertvector(x, To);
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) IOATTN_INLINE {
    return To{x[kLane]...};
  }(std::make_integer_sequence<int, sizeof x / sizeof x[0]>{});
}

/// For an option's tensor beside fp64 inputs.
struct Float32InDouble {
  using Element = float;
  using Stored = LanesOf<float, double>;

  static Vec<double> widen(Stored x) { return extended<Vec<double>>(x); }
  static Stored narrow(Vec<double> x) { return __builtin_convertvector(x, Stored); }
};

struct BFloat16 {
  using Element = std::uint16_t;
  using Stored = HalfWords;

  static Vec<float> widen(Stored x) { return bits_as<Vec<float>>(extended<Words>(x) << 16); }

  static Stored narrow(Vec<float> x) {
    const auto bits = bits_as<Words>(x);
    const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    const Words result = (bits & 0x7fffffff) > 0x7f800000 ? splat(0x7fc0U) : rounded;
    return __builtin_convertvector(result, HalfWords);
  }
};

struct Float16 {
  using Element = std::uint16_t;
  using Stored = HalfWords;

#if IOATTN_VECTOR_BYTES == 64
  // The forms with a mask, since GCC 12 warns of an undefined value in the others.
  static Vec<float> widen(Stored x) { return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(x)); }
  static Stored narrow(Vec<float> x) {
    return bits_as<Stored>(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif IOATTN_VECTOR_BYTES == 32
  static Vec<float> widen(Stored x) { return _mm256_cvtph_ps(bits_as<__m128i>(x)); }
  static Stored narrow(Vec<float> x) {
    return bits_as<Stored>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__aarch64__)
  static Vec<float> widen(Stored x) { return vcvt_f32_f16(bits_as<float16x4_t>(x)); }
  static Stored narrow(Vec<float> x) { return bits_as<Stored>(vcvt_f16_f32(x)); }
#else
  /// The difference between the two formats' exponent biases, in a float's exponent field.
  static constexpr std::uint32_t kRebias = (127U - 15U) << 23;
  /// A float in [0.5, 1) counts in steps of 2^-24, as a subnormal half does.
  static constexpr std::uint32_t kOneHalf = 0x3f000000;

  static Vec<float> widen(Stored x) {
    const Words bits = __builtin_convertvector(x, Words);
    const Words magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + kRebias;
    const auto subnormal = bits_as<Words>(bits_as<Vec<float>>(magnitude | kOneHalf) - 0.5F);
    const Words finite = magnitude < 0x400 ? subnormal : normal;
    const Words result = magnitude >= 0x7c00 ? normal + kRebias : finite;
    return bits_as<Vec<float>>(result | ((bits & 0x8000) << 16));
  }

  static Stored narrow(Vec<float> x) {
    const auto bits = bits_as<Words>(x);
    const Words magnitude = bits & 0x7fffffff;
    const auto absolute = bits_as<Vec<float>>(magnitude);
    const Words normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    const Words subnormal = bits_as<Words>(absolute + 0.5F) - kOneHalf;
    const Words finite = absolute < 0x1p-14F ? subnormal : normal;
    const Words special = magnitude > 0x7f800000 ? splat(0x7e00U) : splat(0x7c00U);
    const Words result = absolute < 0x1p16F ? finite : special;
    return __builtin_convertvector(result | ((bits >> 16) & 0x8000), HalfWords);
  }
#endif
};

template <class T>
struct Float8 {
  using Element = std::uint8_t;
  using Stored = LanesOf<std::int8_t, T>;

  static Vec<T> widen(Stored x) {
    if constexpr (std::is_same_v<T, float>) {
      // Moved into a half, the fields give 2^-8 of the number. Bit 14 then repeats the sign, and
      // must be set for NaN alone, whose ones carry into it.
      const auto moved = bits_as<HalfWords>(extended<LanesOf<std::int16_t, T>>(x)) << 7;
      return Float16::widen(moved ^ ((moved + 0x80) & 0x4000)) * 256;
    } else {
      Vec<T> numbers{};
      for (int i = 0; i < kLanes<T>; ++i)
        numbers[i] = rules::from_float8(static_cast<Element>(x[i]));
      return numbers;
    }
  }
};

/// Calls use(format) with that in which T reads numbers of `dtype`.
template <class T, class Use>
void with_format(DType dtype, Use use) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::float16) return use(Float16{});
    if (dtype == DType::bfloat16) return use(BFloat16{});
  } else if (dtype == DType::float32) {
    return use(Float32InDouble{});
  }
  if (dtype == DType::float8_e4m3) return use(Float8<T>{});
  use(Plain<T>{});
}

}  // namespace ioattn::cpu::IOATTN_ISA
