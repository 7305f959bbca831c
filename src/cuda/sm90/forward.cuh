// The warp-specialised, persistent forward pass. forward_consumer.cuh has its mainloop.
//
//   Warp    Role        Work
//   0       producer    schedules work tiles, and loads Q
//   1       producer    loads K, writes its stage metadata, and requests the next work tile
//   2       producer    loads V
//   3       producer    loads the bias, if `holds_bias`
//   4 on    consumers   two or three groups run the MMAs, the softmax and the epilogue
//
// One thread works in each producer warp. A "full" barrier takes that thread's arrival and, but for
// the queue's, TMA's bytes. With W consumer warps, the "empty" barriers take:
//
//   Pipeline           Arrivals                From
//   queue              32 W + 2 + holds_bias   every consumer thread, and producers 1, 2 and 3
//   Q, per group       4                       the group's warps
//   K, with metadata   32 W                    every consumer thread, as each reads the metadata
//   V                  W                       the consumer warps
//   bias, per group    128                     the group's threads
//
// With 8-bit operands float8_consumer.cuh has the mainloop, and warp 1 loads both K and V. All 64
// threads of warps 2 and 3 transpose V, fill its pipeline and read the queue.
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/sm90/forward_producer.cuh"

namespace ioattn::cuda::sm90 {

/// A consumer warp's rows are 16 adjacent queries of one head.
template <KernelTraits kTraits, ForwardTile kTile>
class QueryBand {
 public:
  IOATTN_DEVICE QueryBand(const ForwardParams& p, ForwardShared<kTraits, kTile>& shared, int warp)
      : p_(p), shared_(shared), warp_(warp), bias_(shared.bias_pipelines[warp / kGroupWarps]) {
    if constexpr (kDropout) seed_ = uniform_key(p.dropout);
  }

  template <class Wait, class Softmax>
  IOATTN_DEVICE void weigh(const WorkTile& work, const KeyMetadata& meta,
                           Accumulator<kTile.keys>& scores, Wait wait, Softmax softmax) {
    // Masks and dropout need no scores, so they are worked out while the MMA runs.
    const auto tile = [&] {
      const int query = work.tile * kTile.queries() + warp_ * kWarpRows;
      return WarpTile<false>{work.sequence, work.head, query, meta.key};
    };
    const auto hook = score_hook<kTraits>(p_, tile());
    KeepMask<kTile.keys, false> kept;
    if constexpr (kDropout) kept.draw(p_.dropout, seed_, tile());
    const bool masked = ptx::any_lane(meta.masks != 0);
    Visible visible;
    if (masked) visible = find_visible<kOn, kTile.keys>(p_.masks, tile(), meta.masks);

    wait();
    hook.apply(scores, bias_source<false>(shared_.bias, bias_, warp_));
    if (masked) {
      if (p_.prescale != 1) scores.scale_rows({p_.prescale, p_.prescale});
      hook.mask(scores, visible);
    }
    softmax();
    if constexpr (kDropout) kept.drop(scores);
  }

  [[nodiscard]] IOATTN_DEVICE float scale_log2(const WorkTile& /*work*/) const {
    return p_.scores.scale_log2;
  }

  static IOATTN_DEVICE float key_scale(const ForwardWorkTile& work) { return work.scales.k; }

  [[nodiscard]] IOATTN_DEVICE RowScales query_scales(const WorkTile& work, int r) const {
    const int query =
        work.tile * kTile.queries() + warp_ * kWarpRows + thread_row(r, ptx::fresh_lane());
    return p_.scales.of_row(work.sequence, min(query, work.sequence.visibility.queries - 1),
                            work.head);
  }

  [[nodiscard]] IOATTN_DEVICE float prescale() const { return p_.prescale; }

  IOATTN_DEVICE void sit_out_step() {
    if constexpr (kTile.holds_bias != 0) {
      bias_.consumer_wait();
      bias_.consumer_release_thread();
    }
  }

  [[nodiscard]] IOATTN_DEVICE SoftmaxEpilogue<kTraits> close(
      const ForwardWorkTile& work, const OnlineSoftmax<kTraits.element>& softmax) const {
    const SoftmaxEpilogue<kTraits> ends(p_, softmax, work.sequence, work.head);
    ends.for_each_lse([&](int row, float lse, float rest, float largest) {
      row += warp_ * kWarpRows;
      if constexpr (kOn.max_scores != 0) {
        const int query = work.tile * kTile.queries() + row;
        if (query < work.sequence.visibility.queries)
          statistic(p_.max_scores, work.sequence, query, work.head) = largest;
      }
      if (row >= work.rows) return;
      ptx::store_global(reinterpret_cast<float*>(work.lse + row * p_.lse.row_stride), lse);
      if (kOn.lse_rest != 0 && p_.lse_rest.data != nullptr)
        statistic(p_.lse_rest, work.sequence, work.tile * kTile.queries() + row, work.head) = rest;
    });
    return ends;
  }

  IOATTN_DEVICE void store(const ForwardWorkTile& work, const SoftmaxEpilogue<kTraits>& ends,
                           Accumulator<kTraits.v_dim>& out) {
    const float v_scale = kTile.eight_bits == ForwardTile::kFloat8 ? work.scales.v : 1;
    out.scale_rows({ends.factors[0] * v_scale, ends.factors[1] * v_scale});
    const Origin origin = work.out.down(warp_ * kWarpRows);
    shared_.epilogue_buffers[warp_]
        .template store<kTile.columns.values*(kTile.eight_bits != 0 ? 2 : 1)>(
            out.template pack<kTraits.element>(), origin, first_column_of_block<kTile>());
  }

 private:
  static constexpr Features kOn = kTraits.features;
  static constexpr bool kDropout = kOn.dropout != 0;

  const ForwardParams& p_;
  ForwardShared<kTraits, kTile>& shared_;
  int warp_;
  PipelineState<1> bias_;
  rules::DropoutKey seed_;
};

template <KernelTraits kTraits, ForwardTile kTile>
IOATTN_DEVICE void forward(const ForwardParams& p) {
  using Shared = ForwardShared<kTraits, kTile>;
  auto& shared = ptx::shared_memory<Shared>();
  clear_padding<kTile>(shared.q, shared.k);
  if constexpr (Shared::kEightBits) write_ones(shared.v);
  constexpr Roles kRoles = {.groups = kTile.groups,
                            .clustered = kTile.divides_columns != 0,
                            .lone_warps = kGroupWarps - Shared::kTransposingWarps,
                            .roomy_producers = Shared::kEightBits};
  run_warp_specialized<kRoles>(
      shared, [&](int warp) { ForwardProducer<kTraits, kTile>{p, shared}.run(warp); },
      [&](int warp) {
        QueryBand<kTraits, kTile> band(p, shared, warp);
        consume_forward<kTraits, kTile>(shared, band, warp);
        shared.epilogue_buffers[warp].wait_until_empty();
      });
}

}  // namespace ioattn::cuda::sm90
