// The prefill kernel: Hopper's forward mainloop on the decoding kernel's work tiles. It reads
// pages, packs a group's heads into a tile's rows, and serves any mix of prompts, chunks and single
// tokens.
//
//   Warp      Role        Work
//   0         scheduler   finds work tiles, and plans their steps
//   1, 2      loaders     load K with its stage metadata, and V
//   3         locator     reads the page table for the loaders, and gathers Q
//   4 to 7    wideners    only with 8 bits: two widen K, and two V
//   the rest  consumers   two or three groups run the MMAs, the softmax and the epilogue
//
// The locator requests the next work tile if this one is short, and else K's loader does. With W
// consumer warps, the barriers take these arrivals:
//
//   Pipeline           Full                  Empty
//   queue              the scheduler's 1     32 (W + 1): consumers and locator; wideners add 128
//   runs               the locator's 32      the loaders' 64
//   Q, per group       the locator's 1       the group's 4 warps
//   K, with metadata   its loader's 1        the consumers' 32 W threads
//   V                  its loader's 1        the W consumer warps
//
// A loader's barrier also counts TMA's bytes. With 8 bits that barrier is "loaded", and "full"
// takes the 64 threads that then widen the tile.
#pragma once

#include "cuda/decode/epilogue.cuh"
#include "cuda/decode/rows.cuh"
#include "cuda/prefill/loader.cuh"
#include "cuda/prefill/locator.cuh"
#include "cuda/prefill/scheduler.cuh"
#include "cuda/prefill/widen.cuh"

namespace ioattn::cuda::prefill {

/// A consumer warp's rows are 16 of packed GQA. forward_consumer.cuh describes the interface.
template <KernelTraits kTraits, Tile kTile>
class PackedBand {
 public:
  IOATTN_DEVICE PackedBand(const Params& p, Shared<kTraits, kTile>& shared, int warp)
      : p_(p), shared_(shared), first_row_(warp * kWarpRows) {}

  template <class Wait, class Softmax>
  IOATTN_DEVICE void weigh(const WorkTile& work, const sm90::KeyMetadata& meta,
                           Accumulator<kTile.forward.keys>& scores, Wait wait,
                           Softmax softmax) const {
    const auto rows = [&] { return Rows(p_, work, first_row_, ptx::fresh_lane()); };
    Rows early = rows();
    const bool masked = ptx::any_lane(meta.masks != 0);
    Visible visible;
    // Were the key known to be uniform, it would move to a uniform register between the last MMA
    // and the ping-pong barrier, and hold that up.
    if (masked)
      visible = rows().template find_visible<kTile.forward.keys>(ptx::as_divergent(meta.key));

    wait();
    early.score(scores, meta.key);
    if (masked) {
      if (ptx::any_lane((meta.masks & kLostKeys) != 0)) scores.fill(ptx::nan());
      early.mask(scores, meta.key, visible);
    }
    softmax();
  }

  [[nodiscard]] IOATTN_DEVICE float scale_log2(const WorkTile& work) const {
    if constexpr (!kFoldsScale) return p_.scale_log2;
    const float scale = p_.scale_log2 * work.k_scale;
    return scale < 1e-37F ? 1e-37F : scale;  // It must be positive, or NaN.
  }

  IOATTN_DEVICE void sit_out_step() const {}

  [[nodiscard]] IOATTN_DEVICE auto close(const WorkTile& work,
                                         const OnlineSoftmax<kTraits.element>& softmax) const {
    return Epilogue(p_, work, first_row_, softmax, false, kFoldsScale ? work.k_scale : 1);
  }

  IOATTN_DEVICE void store(const WorkTile& work, const auto& ends,
                           Accumulator<kTraits.v_dim>& out) const {
    ends.store(p_, work, first_row_, out, shared_.epilogue_buffers[first_row_ / kWarpRows].bytes);
  }

 private:
  static constexpr Features kOn = kTraits.features;
  /// If nothing changes the scores, an 8-bit cache's scale costs no multiplication of its own.
  static constexpr bool kFoldsScale =
      kTile.eight_bits != 0 && kOn.softcap == 0 && kOn.alibi == 0 && kOn.score_mod == 0;
  using Rows = decode::WarpRows<kTraits, kTile.eight_bits != 0 && !kFoldsScale>;
  using Epilogue = decode::BandEpilogue<kTraits.element>;
  static_assert(serves(kOn));

  const Params& p_;
  Shared<kTraits, kTile>& shared_;
  int first_row_;
};

template <KernelTraits kTraits, Tile kTile>
IOATTN_DEVICE void produce(const Params& p, Shared<kTraits, kTile>& shared, int warp) {
  if (warp == 1) return Loader<kTraits, kTile, false>(p, shared).run();
  if (warp == 2) return Loader<kTraits, kTile, true>(p, shared).run();
  if (warp == 3) return Locator<kTraits, kTile>(p, shared).run();
  if constexpr (kTile.eight_bits != 0) {
    // Where K and V have one shape, their warps share the code, and so the instruction cache.
    if constexpr (kTraits.dim == kTraits.v_dim) {
      if (warp >= 4) {
        const bool values = warp >= 6;
        return widen_tiles(shared, values ? shared.v : shared.k,
                           values ? shared.v_loaded : shared.k_loaded,
                           values ? shared.v_pipeline : shared.k_pipeline, warp % 2);
      }
    } else {
      if (warp / 2 == 2)
        return widen_tiles(shared, shared.k, shared.k_loaded, shared.k_pipeline, warp % 2);
      if (warp / 2 == 3)
        return widen_tiles(shared, shared.v, shared.v_loaded, shared.v_pipeline, warp % 2);
    }
  }
  Scheduler<kTraits, kTile>(p, shared).run();
}

template <KernelTraits kTraits, Tile kTile>
IOATTN_DEVICE void prefill(const Params& p) {
  constexpr int kProducerWarps = kTile.producer_groups() * sm90::kGroupWarps;
  constexpr int kGroups = kTile.forward.groups;
  constexpr bool kNeedsMore = kTraits.features.mask_mod != 0 && kTile.eight_bits == 0;
  constexpr int kProducerRegisters = kGroups == 3 ? 32 : kNeedsMore ? 56 : 40;
  // The consumers take the rest of what the block has at its launch. Registers come in eights.
  constexpr int kRegisters = 65536 / kTile.threads() / 8 * 8 * (kGroups + kTile.producer_groups());
  constexpr int kConsumerRegisters =
      (kRegisters - kTile.producer_groups() * kProducerRegisters) / kGroups / 8 * 8;
  using Memory = Shared<kTraits, kTile>;
  using Band = PackedBand<kTraits, kTile>;
  auto& shared = ptx::shared_memory<Memory>();
  sm90::start_block(shared);
  ptx::pdl_launch_dependents();
  const int warp = ptx::warp() - kProducerWarps;
  if (warp < 0) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    produce(p, shared, warp + kProducerWarps);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    Band band(p, shared, warp);
    sm90::ForwardConsumer<kTraits, kTile.forward, Memory, Band>(shared, band, warp).run();
  }
}

}  // namespace ioattn::cuda::prefill
