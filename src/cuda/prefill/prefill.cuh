// The prefill kernel: Hopper's forward mainloop on the decoding kernel's work tiles. It reads
// pages, packs a group's heads into a tile's rows, and serves any mix of prompts, chunks and single
// tokens.
//
//   Warp      Role        Work
//   0         scheduler   finds work tiles, and plans their steps
//   1, 2      loaders     load K with its stage metadata, and V
//   3         locator     reads the page table for the loaders, and gathers Q
//   4 to 7    converters  only with 8 bits: two widen K and two V, or all transpose V
//   the rest  consumers   two or three groups run the MMAs, the softmax and the epilogue
//
// The locator requests the next work tile if this one is short, and else K's loader does. With W
// consumer warps, the barriers take these arrivals:
//
//   Pipeline           Full                  Empty
//   queue              the scheduler's 1     32 (W + 1): consumers and locator; converters add 128
//   runs               the locator's 32      the loaders' 64
//   Q, per group       the locator's 1       the group's 4 warps
//   K, with metadata   its loader's 1        the consumers' 32 W threads
//   V                  its loader's 1        the W consumer warps
//
// A loader's barrier also counts TMA's bytes. With 8 bits that barrier is "loaded", and "full"
// takes the threads that then convert the tile. Under Tile::has_one_loader(), warp 1 loads both and
// warp 2 transposes V, which leaves registers for three groups of 8-bit consumers. Heads wider than
// kBlockColumns take a cluster, as in sm90/peer_sum.cuh, unless the cache is latent. latent.cuh
// then has the consumers.
#pragma once

#include "cuda/decode/epilogue.cuh"
#include "cuda/decode/rows.cuh"
#include "cuda/prefill/latent.cuh"
#include "cuda/prefill/loader.cuh"
#include "cuda/prefill/locator.cuh"
#include "cuda/prefill/scheduler.cuh"
#include "cuda/prefill/widen.cuh"

namespace ioattn::cuda::prefill {

/// A consumer warp's rows are 16 of packed GQA. forward_consumer.cuh describes the interface.
template <KernelTraits kTraits, Tile kTile>
class PackedBand {
 public:
  IOATTN_DEVICE PackedBand(const Params& p, Shared<kTraits, kTile>& shared, int warp,
                           int first_column)
      : p_(p), shared_(shared), warp_(warp), first_column_(first_column) {}

  template <class Wait, class Softmax>
  IOATTN_DEVICE void weigh(const WorkTile& work, const sm90::KeyMetadata& meta,
                           Accumulator<kTile.forward.keys>& scores, Wait wait,
                           Softmax softmax) const {
    const auto rows = [&] { return Rows(p_, work, first_row(), ptx::fresh_lane()); };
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

  static IOATTN_DEVICE float key_scale(const WorkTile& work) { return work.k_scale; }

  IOATTN_DEVICE void sit_out_step() const {}

  [[nodiscard]] IOATTN_DEVICE auto close(const WorkTile& work,
                                         const OnlineSoftmax<kTraits.element>& softmax) const {
    return Epilogue(p_, work, first_row(), softmax, false, kFoldsScale ? work.k_scale : 1);
  }

  IOATTN_DEVICE void store(const WorkTile& work, const auto& ends,
                           Accumulator<kTraits.v_dim>& out) const {
    ends.store(p_, work, first_row(), out, shared_.epilogue_buffers[warp_].bytes(), first_column_);
  }

 private:
  static constexpr Features kOn = kTraits.features;
  /// If nothing changes the scores, an 8-bit cache's scale costs no multiplication of its own.
  static constexpr bool kFoldsScale = kTile.widens() && !kOn.changes_scores();
  using Rows = decode::WarpRows<kTraits, kTile.widens() && !kFoldsScale>;
  using Epilogue = decode::BandEpilogue<kTraits.element>;
  static_assert(serves(kOn));

  [[nodiscard]] IOATTN_DEVICE int first_row() const {
    return first_row_of_block<kTile>() + warp_ * kWarpRows;
  }

  const Params& p_;
  Shared<kTraits, kTile>& shared_;
  int warp_;
  int first_column_;  ///< The warp has the output's columns from here on.
};

template <KernelTraits kTraits, Tile kTile>
IOATTN_DEVICE void produce(const Params& p, Shared<kTraits, kTile>& shared, int warp) {
  using Keys = Loader<kTraits, kTile, false>;
  using Values = Loader<kTraits, kTile, true>;
  if constexpr (kTile.has_one_loader()) {
    if (warp == 1) return run_loaders(p, shared, Keys(p, shared), Values(p, shared));
  } else {
    if (warp == 1) return run_loaders(p, shared, Keys(p, shared));
    if (warp == 2) return run_loaders(p, shared, Values(p, shared));
  }
  if (warp == 3) return Locator<kTraits, kTile>(p, shared).run();
  if constexpr (kTile.forward.eight_bits != 0) {
    if (warp > 0) {
      return sm90::convert_tiles(shared.queue, shared.v_loaded, shared.v_pipeline, [&](u32 stage) {
        shared.v[stage]
            .template transpose<kTile.has_one_loader() ? 1 : 4, kTile.has_one_loader() ? 2 : 4>();
      });
    }
  } else if constexpr (kTile.widens()) {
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
IOATTN_DEVICE void consume(const Params& p, Shared<kTraits, kTile>& shared, int warp) {
  using Band = PackedBand<kTraits, kTile>;
  if constexpr (kTile.latent == 0) {
    Band band(p, shared, warp, sm90::first_column_of_block<kTile.forward>());
    sm90::consume_forward<kTraits, kTile.forward>(shared, band, warp);
  } else if (warp < sm90::kGroupWarps) {
    LatentLeader<kTraits, kTile, Band>(shared, {p, shared, warp, kTraits.v_dim}, warp).run();
  } else {
    warp -= sm90::kGroupWarps;
    LatentFollower<kTraits, kTile, Band>(shared, {p, shared, warp, 0}, warp).run();
  }
}

template <KernelTraits kTraits, Tile kTile>
IOATTN_DEVICE void prefill(const Params& p) {
  constexpr int kProducerWarps = kTile.producer_groups() * sm90::kGroupWarps;
  constexpr int kGroups = kTile.consumer_groups();
  constexpr bool kNeedsMore = kTraits.features.mask_mod != 0 && kTile.eight_bits == 0;
  constexpr int kProducerRegisters = kGroups == 3 ? 32 : kNeedsMore ? 56 : 40;
  // The consumers take the rest of what the block has at its launch. Registers come in eights.
  constexpr int kRegisters = 65536 / kTile.threads() / 8 * 8 * (kGroups + kTile.producer_groups());
  constexpr int kConsumerRegisters =
      (kRegisters - kTile.producer_groups() * kProducerRegisters) / kGroups / 8 * 8;
  constexpr bool kClustered = kTile.blocks() > 1;
  auto& shared = ptx::shared_memory<Shared<kTraits, kTile>>();
  sm90::clear_padding<kTile.forward>(shared.k);
  if constexpr (kTile.forward.eight_bits != 0) sm90::write_ones(shared.v);
  sm90::start_block<kClustered>(shared);
  ptx::pdl_launch_dependents();
  const int warp = ptx::warp() - kProducerWarps;
  if (warp < 0) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    produce(p, shared, warp + kProducerWarps);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume(p, shared, warp);
  }
  // Each block must outlive the other's last signal.
  if constexpr (kClustered) ptx::cluster_sync();
}

}  // namespace ioattn::cuda::prefill
