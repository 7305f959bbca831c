// The products' instruction at its highest rate: no loads, and no sum that waits for another.
#pragma once

#include "cpu/kernel/product.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Returns the number of operations, of which a multiply-add has two.
template <class T>
double spin_registers(int rounds) {
  constexpr int kSums = kRegisters * 3 / 4;
  // The compiler can neither know the operands nor drop the results.
  volatile T opaque = 0x1p-60;
  const Vec<T> factor = splat<T>(opaque);
  Vec<T> sums[kSums];
  for (Vec<T>& sum : sums) sum = splat<T>(1 + opaque);
  for (int round = 0; round < rounds; ++round) {
    IOATTN_PRAGMA(GCC unroll 24)
    for (Vec<T>& sum : sums) sum = add_products(sum, factor, sum);
  }
  for (const Vec<T>& sum : sums) {
    for (int lane = 0; lane < kLanes<T>; ++lane) opaque = sum[lane];
  }
  return 2.0 * kTerms * kLanes<T> * kSums * rounds;
}

}  // namespace ioattn::cpu::IOATTN_ISA
