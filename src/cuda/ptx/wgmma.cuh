// wgmma, a warp group's asynchronous MMA: D (64 x width) = or += A (64 x 16) B (16 x width).
#pragma once

#include "cuda/ptx/basic.cuh"

namespace ioattn::cuda::ptx {

/// Orders earlier accesses to accumulators and register operands before the MMAs that follow.
IOATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

IOATTN_DEVICE void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until at most the latest `kPending` commits are unfinished.
template <int kPending>
IOATTN_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of the register across this point.
IOATTN_DEVICE void fence_operand(float& x) { asm volatile("" : "+f"(x)::"memory"); }
IOATTN_DEVICE void fence_operand(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

/// Describes an operand in shared memory, made of panels whose rows are 128 swizzled bytes.
struct Descriptor {
  u32 low;

  /// The distance between panels matters only to an operand whose inner axis runs down the rows.
  static IOATTN_DEVICE Descriptor at(u32 address, u32 panel_bytes) {
    return {(address & 0x3ffffU) / 16 + (panel_bytes / 16 << 16)};
  }

  IOATTN_DEVICE Descriptor operator+(int bytes) const { return {low + bytes / 16}; }

  [[nodiscard]] IOATTN_DEVICE u64 bits() const {
    constexpr u64 kEightRows = 1024 / 16;
    constexpr u64 kSwizzle128 = 1U << 30;
    return (kEightRows | kSwizzle128) << 32 | low;
  }
};

/// `kDownA` and `kDownB` say that the operand's inner axis runs down its rows.
template <int kWidth>
struct Wgmma;

/// With 8-bit operands an MMA sums 32 terms, along the rows of both. Sums of e4m3 products keep
/// only about 14 bits, and are cut towards zero. Those of int8 products are exact.
template <int kWidth>
struct Wgmma8;

// Inline PTX takes no arrays, so each width lists its accumulators and numbers its other operands.
// clang-format off
#define IOATTN_UP_TO_16(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define IOATTN_UP_TO_32(X) IOATTN_UP_TO_16(X) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define IOATTN_UP_TO_40(X) IOATTN_UP_TO_32(X) X(16) X(17) X(18) X(19)
#define IOATTN_UP_TO_48(X) IOATTN_UP_TO_40(X) X(20) X(21) X(22) X(23)
#define IOATTN_UP_TO_64(X) IOATTN_UP_TO_48(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define IOATTN_UP_TO_72(X) IOATTN_UP_TO_64(X) X(32) X(33) X(34) X(35)
#define IOATTN_UP_TO_80(X) IOATTN_UP_TO_72(X) X(36) X(37) X(38) X(39)
#define IOATTN_UP_TO_96(X) IOATTN_UP_TO_80(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define IOATTN_UP_TO_112(X) IOATTN_UP_TO_96(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)
#define IOATTN_UP_TO_128(X) IOATTN_UP_TO_112(X) X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define IOATTN_UP_TO_144(X) IOATTN_UP_TO_128(X) X(64) X(65) X(66) X(67) X(68) X(69) X(70) X(71)
#define IOATTN_UP_TO_160(X) IOATTN_UP_TO_144(X) X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79)
#define IOATTN_UP_TO_176(X) IOATTN_UP_TO_160(X) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87)
#define IOATTN_UP_TO_192(X) IOATTN_UP_TO_176(X) X(88) X(89) X(90) X(91) X(92) X(93) X(94) X(95)
#define IOATTN_UP_TO_208(X) IOATTN_UP_TO_192(X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103)
#define IOATTN_UP_TO_224(X) IOATTN_UP_TO_208(X) X(104) X(105) X(106) X(107) X(108) X(109) X(110) X(111)
#define IOATTN_UP_TO_240(X) IOATTN_UP_TO_224(X) X(112) X(113) X(114) X(115) X(116) X(117) X(118) X(119)
#define IOATTN_UP_TO_256(X) IOATTN_UP_TO_240(X) X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)

#define IOATTN_NAME(i) ", %" #i
#define IOATTN_FLOAT(i) , "+f"(d[i])
#define IOATTN_INT(i) , "+r"(d[i])

#define IOATTN_ASM(width, types, constraint, bind, add, traits, ...)                            \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #add ", 0;"                                \
               " wgmma.mma_async.sync.aligned.m64n" #width types                                \
               " {%0" IOATTN_UP_TO_##width(IOATTN_NAME) "}, " traits ";}"                       \
               : constraint(d[0]) IOATTN_UP_TO_##width(bind) : __VA_ARGS__)

#define IOATTN_FLOATS(width, types, ...) IOATTN_ASM(width, types, "+f", IOATTN_FLOAT, __VA_ARGS__)

#define IOATTN_EITHER_TYPE(width, ...)                                                          \
  if constexpr (kElement == Element::bf16) { IOATTN_FLOATS(width, "k16.f32.bf16.bf16", __VA_ARGS__); } \
  else { IOATTN_FLOATS(width, "k16.f32.f16.f16", __VA_ARGS__); }

#define IOATTN_WGMMA(width, i0, i1, i2, i3, i4, i5, i6)                                         \
  template <>                                                                                   \
  struct Wgmma<width> {                                                                         \
    template <Element kElement, int kDownA, int kDownB>                                         \
    static IOATTN_DEVICE void run(float (&d)[(width) / 2], Descriptor a, Descriptor b, int add) { \
      IOATTN_EITHER_TYPE(width, i0, "%" #i1 ", %" #i2 ", add, 1, 1, %" #i3 ", %" #i4,           \
                         "r"(add), "l"(a.bits()), "l"(b.bits()), "n"(kDownA), "n"(kDownB))      \
    }                                                                                           \
    template <Element kElement, int kDownA, int kDownB>                                         \
    static IOATTN_DEVICE void run(float (&d)[(width) / 2], const u32 (&a)[4], Descriptor b, int add) { \
      IOATTN_EITHER_TYPE(width, i0,                                                             \
                         "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1, %" #i6, \
                         "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()),   \
                         "n"(kDownB))                                                           \
    }                                                                                           \
  };

IOATTN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
IOATTN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
IOATTN_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
IOATTN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
IOATTN_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
IOATTN_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
IOATTN_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
IOATTN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
IOATTN_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
IOATTN_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
IOATTN_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
IOATTN_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
IOATTN_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
IOATTN_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
IOATTN_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
IOATTN_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

#define IOATTN_WGMMA8(width, i0, i1, i2, i3, i4, i5)                                            \
  template <>                                                                                   \
  struct Wgmma8<width> {                                                                        \
    static IOATTN_DEVICE void run(float (&d)[(width) / 2], Descriptor a, Descriptor b, int add) { \
      IOATTN_FLOATS(width, "k32.f32.e4m3.e4m3", i0, "%" #i1 ", %" #i2 ", add, 1, 1",            \
                    "r"(add), "l"(a.bits()), "l"(b.bits()));                                    \
    }                                                                                           \
    static IOATTN_DEVICE void run(float (&d)[(width) / 2], const u32 (&a)[4], Descriptor b, int add) { \
      IOATTN_FLOATS(width, "k32.f32.e4m3.e4m3", i0,                                             \
                    "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", add, 1, 1",            \
                    "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()));       \
    }                                                                                           \
    static IOATTN_DEVICE void run(u32 (&d)[(width) / 2], Descriptor a, Descriptor b, int add) { \
      IOATTN_ASM(width, "k32.s32.s8.s8", "+r", IOATTN_INT, i0, "%" #i1 ", %" #i2 ", add",       \
                 "r"(add), "l"(a.bits()), "l"(b.bits()));                                       \
    }                                                                                           \
  };

IOATTN_WGMMA8(32, 16, 17, 18, 19, 20, 21)
IOATTN_WGMMA8(40, 20, 21, 22, 23, 24, 25)
IOATTN_WGMMA8(64, 32, 33, 34, 35, 36, 37)
IOATTN_WGMMA8(72, 36, 37, 38, 39, 40, 41)
IOATTN_WGMMA8(128, 64, 65, 66, 67, 68, 69)
// clang-format on

}  // namespace ioattn::cuda::ptx
