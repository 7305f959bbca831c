// Arithmetic, conversions and exchanges within a warp.
#pragma once

#include "cuda/ptx/element.h"

#define IOATTN_DEVICE __device__ __forceinline__

namespace ioattn::cuda::ptx {

/// The stub names the architecture whose instructions may be used.
inline constexpr int kCodePath = IOATTN_CODE_PATH;

IOATTN_DEVICE u32 to_bits(float x) { return __float_as_uint(x); }

IOATTN_DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }

IOATTN_DEVICE float infinity() { return from_bits(0x7f800000U); }

IOATTN_DEVICE float nan() { return from_bits(0x7fffffffU); }

IOATTN_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

IOATTN_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

IOATTN_DEVICE float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

IOATTN_DEVICE float fma(float a, float b, float c) {
  float y;
  asm("fma.rn.f32 %0, %1, %2, %3;" : "=f"(y) : "f"(a), "f"(b), "f"(c));
  return y;
}

/// The compiler never fuses this with an addition.
IOATTN_DEVICE float rounded_product(float a, float b) {
  float y;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

IOATTN_DEVICE float abs(float x) {
  float y;
  asm("abs.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Ignores a NaN.
IOATTN_DEVICE float max(float a, float b) {
  float y;
  asm("max.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

/// Returns the larger, if `a` is not negative. It compares them as integers, which Hopper does
/// three at a time. A cast in C++ would make the compiler keep copies of both types.
IOATTN_DEVICE float max_of_bits(float a, float b) {
  asm("{.reg .s32 a, b; mov.b32 a, %0; mov.b32 b, %1; max.s32 a, a, b; mov.b32 %0, a;}"
      : "+f"(a)
      : "f"(b));
  return a;
}

/// Only `a` may be a NaN.
IOATTN_DEVICE float min_keeping_nan(float a, float b) {
  float y = b < a ? b : a;
  if constexpr (kCodePath >= 80) asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

/// Rounds two values to 16 bits each.
template <Element kElement>
IOATTN_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kCodePath < 80 && kElement == Element::bf16) {
    const auto rounded = [](float x) {
      return abs(x) <= infinity() ? (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16 : 0x7fff;
    };
    pair = rounded(low) | rounded(high) << 16;
  } else if constexpr (kCodePath < 80) {
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else if constexpr (kElement == Element::bf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// Returns the low (0) or high (1) value of a pair.
template <Element kElement>
IOATTN_DEVICE float unpack(u32 pair, int half) {
  if constexpr (kElement == Element::bf16) {
    return from_bits(half == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<unsigned short>(pair >> 16 * half)));
    return x;
  }
}

/// Turns a word of four e4m3 numbers into two pairs. It needs sm_89.
IOATTN_DEVICE void float8_to_fp16(u32 bytes, u32* pairs) {
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(bytes));
}

/// Rounds four values to e4m3, the first into the lowest byte. It needs sm_89.
IOATTN_DEVICE u32 pack_float8(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

/// Each of the selector's four hexadecimal digits picks one of the eight bytes.
IOATTN_DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

IOATTN_DEVICE u32 rotate_left(u32 x, u32 bits) {
  asm("shf.l.wrap.b32 %0, %0, %0, %1;" : "+r"(x) : "r"(bits));
  return x;
}

/// Returns `count` bits from `first` on, as far as the word goes. ptxas turns such a word into
/// predicates seven at a time, and one made by shifts one at a time.
IOATTN_DEVICE u32 run_of_bits(u32 first, u32 count) {
  u32 bits;
  asm("bmsk.clamp.b32 %0, %1, %2;" : "=r"(bits) : "r"(first), "r"(count));
  return bits;
}

IOATTN_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }

/// Code that runs seldom reads its thread's number through this. Whatever derives from lane(), the
/// compiler computes once and keeps in registers for good, even if others then spill.
IOATTN_DEVICE u32 fresh_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

IOATTN_DEVICE int fresh_lane() { return static_cast<int>(fresh_thread() % 32); }

/// Returns lane 0's value. The compiler then knows it to be uniform, and keeps what derives from it
/// in uniform registers.
IOATTN_DEVICE int broadcast(int x) {
  asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(x));
  return x;
}

/// Returns `x`, as grids have one axis, but the compiler must assume that lanes differ in it.
IOATTN_DEVICE int as_divergent(int x) {
  return x + static_cast<int>(fresh_thread() & (gridDim.y - 1));
}

IOATTN_DEVICE int warp() { return broadcast(static_cast<int>(threadIdx.x / 32)); }

IOATTN_DEVICE float shuffle_xor(float x, int lanes) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(lanes));
  return x;
}

IOATTN_DEVICE u32 shuffle_xor(u32 x, int lanes) {
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(lanes));
  return x;
}

IOATTN_DEVICE u32 shuffle_word(u32 x, int from) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(x) : "r"(from));
  return x;
}

/// Returns the value that lane `from` % 32 has.
template <class T>
IOATTN_DEVICE T shuffle(T x, int from) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &x, sizeof x);
  IOATTN_UNROLL for (u32& word : words)
    word = shuffle_word(word, from);
  memcpy(&x, words, sizeof x);
  return x;
}

/// Returns a bit for each lane.
IOATTN_DEVICE u32 ballot(bool condition) {
  u32 bits = condition ? 1 : 0;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; vote.sync.ballot.b32 %0, p, -1;}"
               : "+r"(bits));
  return bits;
}

/// Returns a bit for each lane that has the same value.
IOATTN_DEVICE u32 lanes_with(i64 value) {
  u32 lanes;
  asm volatile("match.any.sync.b64 %0, %1, -1;" : "=r"(lanes) : "l"(value));
  return lanes;
}

IOATTN_DEVICE bool any_lane(bool condition) {
  u32 any = condition ? 1 : 0;
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %0, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p;}"
      : "+r"(any));
  return any != 0;
}

/// Returns true in one lane of a converged warp, the same lane each time.
IOATTN_DEVICE bool elect() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

}  // namespace ioattn::cuda::ptx
