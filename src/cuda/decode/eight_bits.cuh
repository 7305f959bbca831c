// The widening of an e4m3 cache's numbers, which is exact.
#pragma once

#include "cuda/sm80/methods.cuh"
#include "rules/float8.h"

namespace ioattn::cuda::decode {

/// Widens the 8-bit numbers that fill a Vec16B: those of two words, or for fp32 of the first.
template <Element kElement>
IOATTN_DEVICE Vec16B widened(u32 first, u32 second) {
  constexpr int kCount = Vec16B::kBytes / bytes_of(kElement);
  Vec16B halves = {};
  float values[kCount];
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
    const u32 word = i < 4 ? first : second;
    if constexpr (ptx::kCodePath >= 90) {
      if (i % 4 == 0) ptx::float8_to_fp16(word, halves.words + i / 2);
      values[i] = halves.at<Element::fp16>(i);
    } else {
      values[i] = rules::from_float8(word >> 8 * (i % 4));
    }
  }
  return ptx::kCodePath >= 90 && kElement == Element::fp16 ? halves : Vec16B::of<kElement>(values);
}

/// `from` is aligned to as many bytes as are read.
template <Element kElement>
IOATTN_DEVICE Vec16B widened(const char* from) {
  if constexpr (kElement == Element::fp32)
    return widened<kElement>(*reinterpret_cast<const u32*>(from), 0);
  const u64 words = *reinterpret_cast<const u64*>(from);
  return widened<kElement>(static_cast<u32>(words), static_cast<u32>(words >> 32));
}

/// A warp that has 16 keys to itself widens them in registers, which spares shared memory most of
/// its traffic. ldmatrix takes two numbers for one, and so gives a thread other columns than an MMA
/// expects. Among each 16, thread t of a row has columns 4t to 4t + 3. Q's columns are reordered
/// to match beforehand, and the output's afterwards. The tiles are views of such pairs.
///
/// It multiplies in fp16 whatever the inputs are, as bf16 would take four times the conversions.
/// Powers of two bring each row of Q, and the weights, to the top of fp16's range. Only what is
/// 2^28 times smaller than a row's largest then loses a bit.
template <Element kInputs>
struct NarrowMma {
  static constexpr Element kElement = Element::fp16;
  static constexpr float kTop = 1 << 14;

  /// The whole block rewrites the 16 rows of Q. Each lane gets the factor by which the products of
  /// its row, lane % 16, must be multiplied.
  template <int kDim, class Queries>
  static IOATTN_DEVICE float convert_queries(const Queries& q) {
    const u32 row = threadIdx.x % kWarpRows;
    const auto vec_at = [&](u32 column) -> Vec16B& {
      return *q.template at<Vec16B>(row, column, 0, 0);
    };
    const float scale = kInputs == kElement ? 1 : scale_to_top<kDim>(vec_at);
    if constexpr (kInputs != kElement) ptx::sync_block();
    for (u32 first = threadIdx.x - row; first < kDim; first += blockDim.x) {
      const Vec16B a = converted(vec_at(first), scale);
      const Vec16B b = converted(vec_at(first + 8), scale);
      vec_at(first) = {a.words[0], a.words[2], b.words[0], b.words[2]};
      vec_at(first + 8) = {a.words[1], a.words[3], b.words[1], b.words[3]};
    }
    ptx::sync_block();
    return ptx::reciprocal(scale);
  }

  template <int kDim, class Queries, class Along>
  static IOATTN_DEVICE void add_scores(Accumulator<16>& scores, const Queries& q, const Along& k) {
    IOATTN_UNROLL for (int first = 0; first < kDim; first += 32) {
      const auto bytes = sm80::Fragment<sm80::Role::right>::load(k, 0, first / 2);
      IOATTN_UNROLL for (int half = 0; half < 2 && first + 16 * half < kDim; ++half) {
        const auto a = sm80::Fragment<sm80::Role::left>::load(q, 0, first + 16 * half);
        const Vec16B b = widened<kElement>(bytes.words[half], bytes.words[2 + half]);
        ptx::mma<kElement>(scores.values, a.words, b.words);
        ptx::mma<kElement>(scores.values + 4, a.words, b.words + 2);
      }
    }
  }

  template <int kWidth, class Down>
  static IOATTN_DEVICE void add_output(Accumulator<kWidth>& out, Accumulator<16> weights,
                                       const Down& v) {
    weights.scale_rows({kTop, kTop});
    const Packed<16> a = weights.pack<kElement>();
    IOATTN_UNROLL for (int first = 0; first < kWidth; first += 32) {
      const auto bytes = sm80::Fragment<sm80::Role::right_columns>::load(v, first / 2, 0);
      IOATTN_UNROLL for (int half = 0; half < 2 && first + 16 * half < kWidth; ++half) {
        // A word has an even and an odd column of two keys.
        const u32 early = bytes.words[2 * half];
        const u32 late = bytes.words[2 * half + 1];
        const Vec16B b = widened<kElement>(ptx::permute_bytes(early, late, 0x6420),
                                           ptx::permute_bytes(early, late, 0x7531));
        float* sums = out.values + first / 2 + 8 * half;
        ptx::mma<kElement>(sums, a.blocks[0], b.words);
        ptx::mma<kElement>(sums + 4, a.blocks[0], b.words + 2);
      }
    }
  }

  /// Returns the thread's four adjacent columns of row `r`, among the 16 from `first` on.
  template <int kWidth>
  static IOATTN_DEVICE ptx::Float4 adjacent_columns(Accumulator<kWidth>& out, int r, int first) {
    const int c = first / 4;
    const auto column = [&](int i) { return out.at(r, c + i) * (1 / kTop); };
    return {column(0), column(2), column(1), column(3)};
  }

 private:
  template <int kDim, class VecAt>
  static IOATTN_DEVICE float scale_to_top(VecAt vec_at) {
    float largest = 0x1p-100F;
    IOATTN_UNROLL_BY(2)
    for (u32 column = ptx::lane() / kWarpRows * 8; column < kDim; column += 16) {
      const Vec16B vec = vec_at(column);
      IOATTN_UNROLL for (int i = 0; i < 8; ++i)
        largest = ptx::max(largest, ptx::abs(vec.at<kInputs>(i)));
    }
    largest = ptx::max(largest, ptx::shuffle_xor(largest, kWarpRows));
    const u32 exponent = min(ptx::to_bits(largest), ptx::to_bits(0x1p127F)) & 0x7f800000U;
    return ptx::from_bits(ptx::to_bits(kTop) + ptx::to_bits(1.0F) - exponent);
  }

  static IOATTN_DEVICE Vec16B converted(const Vec16B& vec, float scale) {
    float values[8];
    IOATTN_UNROLL for (int i = 0; i < 8; ++i)
      values[i] = vec.at<kInputs>(i) * scale;
    return kInputs == kElement ? vec : Vec16B::of<kElement>(values);
  }
};

}  // namespace ioattn::cuda::decode
