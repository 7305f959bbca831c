// The vector layer: the compiler's vector types, and the few operations that they lack.
#pragma once

#include "cpu/kernel/target.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T, int kBytes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(kBytes)));
  /// Unlike memcpy, a store through this tells the compiler that no pointer or size has changed.
  // NOLINTNEXTLINE(modernize-use-using)
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<T, IOATTN_VECTOR_BYTES>::Type;

template <class T>
inline constexpr int kLanes = IOATTN_VECTOR_BYTES / sizeof(T);

/// The unsigned integer of T's size.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();

#if IOATTN_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

/// std::bit_cast is compiled for the baseline, which cannot pass a wide vector.
template <class To, class From>
inline To bits_as(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
inline Vec<T> splat(T x) {
  return x - Vec<T>{};  // Unlike adding zero, this is exact for -0 and so costs nothing.
}

template <class T>
inline Vec<T> load(const T* from) {
  return *reinterpret_cast<const typename VectorOf<T, IOATTN_VECTOR_BYTES>::Unaligned*>(from);
}

template <class T>
inline void store(T* to, Vec<T> x) {
  *reinterpret_cast<typename VectorOf<T, IOATTN_VECTOR_BYTES>::Unaligned*>(to) = x;
}

/// The `count` elements that lie `step` apart, and then zeros. It reads no others.
template <class V, class Element>
IOATTN_INLINE inline V load_part(const Element* from, int count, i64 step) {
  V x{};
#if IOATTN_VECTOR_BYTES == 64
  if (step == 1) {
    const __m512i bytes = _mm512_maskz_loadu_epi8(~u64{} >> (64 - count * sizeof(Element)), from);
    std::memcpy(&x, &bytes, sizeof x);
    return x;
  }
#endif
  for (int i = 0; i < count; ++i) x[i] = from[i * step];
  return x;
}

/// Writes the first `count` lanes, `step` apart.
template <class V, class Element>
IOATTN_INLINE inline void store_part(Element* to, V x, int count, i64 step) {
#if IOATTN_VECTOR_BYTES == 64
  if (step == 1) {
    __m512i bytes{};
    std::memcpy(&bytes, &x, sizeof x);
    return _mm512_mask_storeu_epi8(to, ~u64{} >> (64 - count * sizeof(Element)), bytes);
  }
#endif
  for (int i = 0; i < count; ++i) to[i * step] = x[i];
}

/// A bit for each of up to 64 bytes, which is set unless the byte is zero.
inline u64 nonzero_bytes(const std::uint8_t* bytes, int count) {
#if IOATTN_VECTOR_BYTES == 64
  const auto all = load_part<__m512i>(bytes, count, 1);
  return _mm512_test_epi8_mask(all, all);
#else
  constexpr u64 kLowSevens = 0x7f7f7f7f7f7f7f7f;
  u64 bits = 0;
  int i = 0;
  for (; i + 8 <= count; i += 8) {
    u64 eight = 0;
    std::memcpy(&eight, bytes + i, sizeof eight);
    // Any bit of a byte carries into its top bit, and the product gathers those in the top byte.
    const u64 tops = (((eight & kLowSevens) + kLowSevens) | eight) & ~kLowSevens;
    bits |= tops * 0x0002040810204081 >> 56 << i;
  }
  for (; i < count; ++i) bits |= u64{bytes[i] != 0} << i;
  return bits;
#endif
}

/// a * b + c, with one rounding where the CPU can.
template <class V>
inline V mul_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(a[0]) == 4;
  // clang-format off
#if IOATTN_VECTOR_BYTES == 64
  if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c); else return _mm512_fmadd_pd(a, b, c);
#elif IOATTN_VECTOR_BYTES == 32
  if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c); else return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__)
  if constexpr (kSingle) return vfmaq_f32(c, a, b); else return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
  // clang-format on
}

/// The whole product of each lane's low 32 bits and `factor`.
inline Vec<u64> times_low_half(Vec<u64> x, u32 factor) {
  // clang-format off
#if IOATTN_VECTOR_BYTES == 64
  return bits_as<Vec<u64>>(_mm512_maskz_mul_epu32(0xff, bits_as<__m512i>(x), _mm512_set1_epi64(factor)));
#elif IOATTN_VECTOR_BYTES == 32
  return bits_as<Vec<u64>>(_mm256_mul_epu32(bits_as<__m256i>(x), _mm256_set1_epi64x(factor)));
#elif defined(__aarch64__)
  return vmull_n_u32(vmovn_u64(x), factor);
#else
  return Vec<u64>{(x[0] & ~u32{}) * factor, (x[1] & ~u32{}) * factor};
#endif
  // clang-format on
}

/// Passes over a NaN in `b`.
template <class V>
inline V larger(V a, V b) {
  return b > a ? b : a;
}

template <class T>
inline Vec<T> magnitude(Vec<T> x) {
  return bits_as<Vec<T>>(bits_as<Vec<Bits<T>>>(x) & (~Bits<T>{} >> 1));
}

/// 0, 1, 2 and so on.
template <class T>
inline Vec<T> lane_numbers() {
  static constexpr T kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

/// Alternates the lanes of `a` and `b`, from lane kFirst of each.
template <int kFirst, class V, int... kLane>
inline V interleave(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kCount = sizeof...(kLane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(kFirst + kLane / 2 + kLane % 2 * kCount)...});
#endif
}

/// Every lane gets it. No lane may be NaN.
template <class T>
inline Vec<T> largest_lane(Vec<T> x) {
  constexpr std::make_integer_sequence<int, kLanes<T>> kAll;
  IOATTN_UNROLL for (int left = kLanes<T>; left > 1; left /= 2)
    x = larger(interleave<0>(x, x, kAll), interleave<kLanes<T> / 2>(x, x, kAll));
  return x;
}

/// Transposes a square of kLanes vectors.
template <class T>
inline void transpose_square(Matrix<T> from, Matrix<T> to) {
  constexpr int kCount = kLanes<T>;
  constexpr std::make_integer_sequence<int, kCount> kAll;
  Vec<T> rows[kCount];
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
    rows[i] = load(from[i]);
  // Each round rotates the bits of an element's index (row, lane) by one.
  IOATTN_UNROLL for (int round = 0; round < __builtin_ctz(kCount); ++round) {
    Vec<T> next[kCount];
    IOATTN_UNROLL for (int i = 0; i < kCount; i += 2) {
      next[i] = interleave<0>(rows[i / 2], rows[(i + kCount) / 2], kAll);
      next[i + 1] = interleave<kCount / 2>(rows[i / 2], rows[(i + kCount) / 2], kAll);
    }
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
      rows[i] = next[i];
  }
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
    store(to[i], rows[i]);
}

}  // namespace ioattn::cpu::IOATTN_ISA
