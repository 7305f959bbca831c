// Tests of whole rows' numbers. They work on the bits, so that one kernel serves every dtype.
#pragma once

#include "cuda/common/vec16b.cuh"
#include "cuda/ptx/memory.cuh"

namespace ioattn::cuda {

/// Tells whether any number's magnitude reaches a bound. NaN reaches all.
class MagnitudeTest {
 public:
  static IOATTN_DEVICE MagnitudeTest nonzero(Element element) { return {element, 1}; }

  /// The bound is rules::kExtreme, which in fp16 only infinity reaches.
  static IOATTN_DEVICE MagnitudeTest extreme(Element element) {
    constexpr u32 kBits = __builtin_bit_cast(u32, rules::kExtreme);
    if (element == Element::fp32) return {element, kBits};
    return {element, element == Element::bf16 ? kBits >> 16 : 0x7c00};
  }

  static IOATTN_DEVICE MagnitudeTest float8_nan() { return {0x80808080U, 0x01010101U}; }

  [[nodiscard]] IOATTN_DEVICE bool finds(const Vec16B& vec) const {
    u32 carries = 0;
    for (const u32 word : vec.words) carries |= (word & ~signs_) + room_;
    return (carries & signs_) != 0;
  }

  /// A whole warp calls this. It returns a bit for each of the `wanted` among 32 rows in which it
  /// finds one. The rows are aligned to a Vec16B. Eight lanes share a row, and have `kLoads` in
  /// flight.
  template <int kLoads>
  [[nodiscard]] IOATTN_DEVICE u32 finds(const char* rows, i64 stride, int bytes, u32 wanted) const {
    const int lane = ptx::lane();
    const int whole = bytes / Vec16B::kBytes * Vec16B::kBytes;
    u32 found = 0;
    IOATTN_NO_UNROLL for (int top = lane / 8; top < 32; top += 4 * kLoads) {
      IOATTN_NO_UNROLL for (int byte = lane % 8 * Vec16B::kBytes; byte < whole;
                            byte += 8 * Vec16B::kBytes) {
        Vec16B vecs[kLoads] = {};
        IOATTN_UNROLL for (int i = 0; i < kLoads; ++i) {
          const int row = top + 4 * i;
          if ((wanted >> row & 1) != 0)
            ptx::load_read_only(rows + row * stride + byte, vecs[i].words);
        }
        IOATTN_UNROLL for (int i = 0; i < kLoads; ++i)
          found |= finds(vecs[i]) ? 1U << (top + 4 * i) : 0;
      }
    }
    if (whole < bytes && (wanted >> lane & 1) != 0)
      found |= finds(Vec16B::load(rows + lane * stride + whole, bytes - whole)) ? 1U << lane : 0;
    IOATTN_UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
      found |= ptx::shuffle_xor(found, lanes);
    return found;
  }

 private:
  /// A magnitude whose bits are `least` or more carries into its sign.
  IOATTN_DEVICE MagnitudeTest(Element element, u32 least)
      : signs_(element == Element::fp32 ? 0x80000000U : 0x80008000U),
        room_(signs_ - (element == Element::fp32 ? least : least * 0x10001U)) {}

  IOATTN_DEVICE MagnitudeTest(u32 signs, u32 room) : signs_(signs), room_(room) {}

  u32 signs_;
  u32 room_;
};

}  // namespace ioattn::cuda
