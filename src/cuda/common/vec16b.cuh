// Sixteen adjacent bytes of a row that is aligned to as many.
#pragma once

#include "cuda/common/passes.h"
#include "cuda/ptx/basic.cuh"

namespace ioattn::cuda {

struct alignas(16) Vec16B {
  static constexpr int kBytes = 16;

  u32 words[kBytes / 4];

  /// Only the first `bytes` are read, an even number. The others count as zero.
  static IOATTN_DEVICE Vec16B load(const char* from, int bytes) {
    Vec16B vec = {};
    if (bytes >= kBytes) vec = *reinterpret_cast<const Vec16B*>(from);
    if (bytes % kBytes != 0 && bytes < kBytes) {
      const auto* halves = reinterpret_cast<const unsigned short*>(from);
      IOATTN_UNROLL for (int i = 0; i < kBytes / 2; ++i) {
        if (2 * i < bytes) vec.words[i / 2] |= u32{halves[i]} << i % 2 * 16;
      }
    }
    return vec;
  }

  template <Element kElement>
  static IOATTN_DEVICE Vec16B of(const float* values) {
    Vec16B vec;
    IOATTN_UNROLL for (int i = 0; i < kBytes / 4; ++i) {
      if constexpr (kElement == Element::fp32) {
        vec.words[i] = ptx::to_bits(values[i]);
      } else {
        vec.words[i] = ptx::pack<kElement>(values[2 * i], values[2 * i + 1]);
      }
    }
    return vec;
  }

  /// The row must have room for all of it.
  IOATTN_DEVICE void store(char* to) const { *reinterpret_cast<Vec16B*>(to) = *this; }

  template <Element kElement>
  [[nodiscard]] IOATTN_DEVICE float at(int i) const {
    if constexpr (kElement == Element::fp32) {
      return ptx::from_bits(words[i]);
    } else {
      return ptx::unpack<kElement>(words[i / 2], i % 2);
    }
  }
};

}  // namespace ioattn::cuda
