// A consumer warp's side of the dQ reduction. It hands its contribution to the dQ store warp. As a
// tile's last contributor, it adds the accumulator to its registers instead, and writes dQ.
#pragma once

#include "cuda/sm90/dq_store_warp.cuh"

namespace ioattn::cuda::sm90 {

template <KernelTraits kTraits, BackwardTile kTile>
class DqEpilogue {
 public:
  using Tile = Accumulator<kPanelColumns>;

  IOATTN_DEVICE DqEpilogue(const BackwardParams& p, BackwardShared<kTraits, kTile>& shared,
                           int warp)
      : p_(p),
        shared_(shared),
        warp_(warp),
        epilogue_(shared.epilogue_pipelines[group()]),
        dq_ready_(shared.dq_ready_pipelines[group()]) {}

  /// The warp calls this once for each subtile, in order. Every call arrives on the pipeline, even
  /// with nothing to send, so that the store warp stays in phase.
  template <int kSubtile>
  IOATTN_DEVICE void add(Tile& dq, const QueryMetadata& meta, const WorkTile& work) {
    auto& epilogue_buffer = acquire_buffer();
    if (!ptx::any_lane(meta.dq.is_last != 0)) {
      epilogue_buffer.leave(dq, kTile.divides_keys() ? kSubtile : 0);
    } else if constexpr (kSubtile == 0 || !kTile.divides_keys()) {
      finish_sum<kSubtile>(dq, meta, work);
    }
    epilogue_.full().arrive();
    epilogue_.advance();
  }

  /// Returns the warp's epilogue buffer, once the dQ store warp is done with it.
  IOATTN_DEVICE auto& acquire_buffer() const {
    epilogue_.producer_acquire();
    return shared_.epilogue_buffers[warp_];
  }

 private:
  [[nodiscard]] IOATTN_DEVICE int group() const { return warp_ / kGroupWarps; }

  [[nodiscard]] IOATTN_DEVICE DqPart<kTile> part() const { return {group()}; }

  /// Adds the sums of the earlier contributors, of which the band has so many more `units`.
  static IOATTN_DEVICE void add_accumulated(Tile& dq, const DqUnit* sums, int units) {
    constexpr int kUnits = kPanelColumns / DqUnit::kColumns;
    constexpr int kAtOnce = kTile.has_third_panel() ? 2 : kUnits;
    IOATTN_UNROLL for (int first = 0; first < kUnits; first += kAtOnce) {
      ptx::Float4 fours[kAtOnce] = {};
      IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const auto* own = reinterpret_cast<const ptx::Float4*>(sums + first + i) + ptx::lane();
        if (first + i < units) fours[i] = ptx::load_fresh(own);
      }
      IOATTN_UNROLL for (int i = 0; i < 4 * kAtOnce; ++i)
        dq.values[4 * first + i] += fours[i / 4].values[i % 4];
    }
  }

  template <int kPanel>
  IOATTN_DEVICE void finish_sum(Tile& dq, const QueryMetadata& meta, const WorkTile& work) {
    if constexpr (kPanel == 0) {
      dq_ready_.consumer_wait();
      dq_ready_.advance();
    }
    const int column = part().column() + kPanel * kPanelColumns;
    const int units = part().units(p_.query_tiles, column);
    const auto sums = [&] {
      return part().sums(p_.query_tiles, meta.dq.index, warp_ % kGroupWarps, column);
    };
    if (!ptx::any_lane(meta.dq.is_first != 0)) add_accumulated(dq, sums(), units);
    const float scale = p_.scale * (kTraits.features.dropout != 0 ? p_.dropout_gain : 1);
    dq.scale_rows({scale, scale});
    const Origin origin = queries_in(p_.dq, work.sequence, meta.head);
    shared_.epilogue_buffers[warp_].store(dq.pack<kTraits.element>(),
                                          origin.down(meta.query + part().row(warp_ % kGroupWarps)),
                                          column);

    static_assert(sizeof dq == ptx::kLineBytes);
    const int byte = ptx::fresh_lane() * ptx::kLineBytes;
    if (byte < units * int{sizeof(DqUnit)})
      ptx::discard_line(reinterpret_cast<char*>(sums()) + byte);
  }

  const BackwardParams& p_;
  BackwardShared<kTraits, kTile>& shared_;
  int warp_;
  PipelineState<1> epilogue_;
  PipelineState<1> dq_ready_;
};

}  // namespace ioattn::cuda::sm90
