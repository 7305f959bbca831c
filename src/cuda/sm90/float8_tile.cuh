// Tiles of 8-bit numbers. To a SharedTile and a tensor map, two of them are one column.
//
// An 8-bit MMA sums along the rows of both operands, so V must be transposed. Its panels have 128
// keys of 128 channels, and are transposed in place. Among each 16, the keys go into the order in
// which the threads hold their weights: 0, 1, 8, 9, then 2, 3, 10, 11, and so on.
#pragma once

#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/tile.cuh"

namespace ioattn::cuda::sm90 {

/// These eight rows come before V's channels, so that P V also sums the rows of P.
struct alignas(1024) RowsOfOnes {
  static constexpr int kRows = 8;

  u32 words[kRows * kRowBytes / 4];
};

template <int kChannels>
struct Float8Values : RowsOfOnes, SharedTile<kFloat8Keys, kChannels / 2> {
  /// Returns the transposed rows from `channel` on, which run on from the rows of ones through all
  /// panels.
  [[nodiscard]] IOATTN_DEVICE auto channels(int channel) const { return this->rows(channel); }

  /// `kWarps` adjacent warps share the work, each with `kAtOnce` pairs of blocks in flight.
  template <int kWarps, int kAtOnce>
  IOATTN_DEVICE void transpose() {
    constexpr int kEach = 4 / kWarps;
    constexpr int kPanels = Float8Values::kPanels;
    const u32 thread = ptx::fresh_thread();
    const u32 lane = thread % 32;
    // A thread gets two channels. Which of them it stores first is chosen to avoid bank conflicts.
    const u32 first = lane < 16 ? 0x6420 : 0x7531;
    const u32 from = this->offset(lane % 16, 0);
    const u32 to = this->offset(lane % 8 * 2 + (lane / 4 + lane / 8) % 2, 0);
    const auto address = [&](u32 own, u32 step, int turn) {
      const u32 d = turn / kPanels / kEach;
      const u32 pair = corner(d, thread / 32 % kWarps * kEach, lane >= 16) ^
                       corner(d, turn / kPanels % kEach, false);
      return this->address(turn % kPanels) + (own ^ pair ^ d * step);
    };
    IOATTN_UNROLL for (int done = 0; done < 8 * kEach * kPanels; done += kAtOnce) {
      u32 words[kAtOnce][4];
      IOATTN_UNROLL for (int n = 0; n < kAtOnce; ++n)
        ptx::ldmatrix<true>(address(from, kAcross, done + n), words[n]);
      IOATTN_UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const auto pick = [&](int i, u32 selector) {
          return ptx::permute_bytes(words[n][i], words[n][i + 1], selector);
        };
        ptx::stmatrix(address(to, kDown, done + n), {pick(0, first), pick(0, first ^ 0x1111),
                                                     pick(2, first), pick(2, first ^ 0x1111)});
      }
    }
  }

 private:
  // A step of 16 rows, or of 16 bytes, is an exclusive or, as is the swizzle.
  static constexpr u32 kDown = 16 * kRowBytes;
  static constexpr u32 kAcross = 16;

  /// For each d there are four pairs of blocks of 16 x 16, (i, i ^ d) and its `mirror` image, of
  /// which half a warp takes each. This locates (i, i) for pair `n`, or (i ^ d, i ^ d).
  static IOATTN_DEVICE u32 corner(u32 d, u32 n, bool mirror) {
    const u32 partner = d == 0 ? 4 : d;
    const u32 i = n + (n & -(partner & -partner));  // It lacks the partner's lowest bit.
    return i * (kDown + kAcross) ^ (mirror ? partner * (kDown + kAcross) : 0);
  }
};

template <bool kEightBits, int kKeys, int kChannels>
struct ValueTile : SharedTile<kKeys, kChannels> {};

template <int kKeys, int kChannels>
struct ValueTile<true, kKeys, kChannels> : Float8Values<kChannels> {};

/// The whole block calls this once, before start_block().
template <int kStages, int kKeys, int kChannels>
IOATTN_DEVICE void write_ones(ValueTile<true, kKeys, kChannels> (&tiles)[kStages]) {
  constexpr u32 kFourOnes = 0x38383838;
  if (threadIdx.x < sizeof(RowsOfOnes) / 4) {
    for (RowsOfOnes& ones : tiles) ones.words[threadIdx.x] = kFourOnes;
  }
  ptx::fence_shared_for_async();
}

/// Some warps stand between a pipeline's loader and its consumers, and call convert(stage) for each
/// tile. The loader arrives on `loaded`, and each of their threads on "full".
template <int kStages, class Queue, class Convert>
IOATTN_DEVICE void convert_tiles(Queue& queue, ptx::Barrier (&loaded)[kStages],
                                 Pipeline<kStages>& pipeline, Convert convert) {
  PipelineState state(pipeline);
  queue.for_each_work_tile([&](const auto& work) {
    IOATTN_NO_UNROLL for (int left = ptx::broadcast(work.steps); left > 0; --left) {
      loaded[state.stage()].wait(state.phase());
      convert(state.stage());
      ptx::fence_shared_for_async();
      state.full().arrive();
      state.advance();
    }
  });
}

/// Rounds weights into the left operand of P V.
IOATTN_DEVICE Packed<kFloat8Keys / 2> pack_float8(Accumulator<kFloat8Keys>& weights) {
  Packed<kFloat8Keys / 2> packed;
  IOATTN_UNROLL for (int i = 0; i < kFloat8Keys / 8; ++i) {
    const auto at = [&](int c) { return weights.at(i % 2, i / 2 * 4 + c); };
    packed.blocks[i / 4][i % 4] = ptx::pack_float8(at(0), at(1), at(2), at(3));
  }
  return packed;
}

/// Starts result += left * right^T over `kInner` numbers; if `add` is 0, result = left * right^T.
/// Sums of type u32 take int8 operands.
template <int kInner, class Sum, int kSums, class Left, class Right>
IOATTN_DEVICE void start_mma8(Sum (&result)[kSums], Left&& left, Right right, u32 add = 0) {
  constexpr bool kInRegisters = requires { left.blocks; };
  if constexpr (kInRegisters) fence_operand(left);
  ptx::wgmma_fence();
  IOATTN_UNROLL for (int i = 0; i < kInner / 32; ++i) {
    if constexpr (kInRegisters) {
      ptx::Wgmma8<2 * kSums>::run(result, left.blocks[i], right.block(i), i > 0 ? 1 : add);
    } else {
      ptx::Wgmma8<2 * kSums>::run(result, left.block(i), right.block(i), i > 0 ? 1 : add);
    }
  }
  ptx::wgmma_commit_group();
}

}  // namespace ioattn::cuda::sm90
