// The warps that load K and V from where locator.cuh has found them.
#pragma once

#include "cuda/prefill/gather.cuh"
#include "cuda/prefill/shared.cuh"

namespace ioattn::cuda::prefill {

template <KernelTraits kTraits, Tile kTile, bool kValues>
class Loader {
 public:
  using KeyRun = Run<kTile.forward.keys>;

  IOATTN_DEVICE Loader(const Params& p, Shared<kTraits, kTile>& shared)
      : p_(p), shared_(shared), state_(pipeline_in(shared)) {
    if (p.box_rows > 0) ptx::prefetch_map(map());
  }

  /// Loads the run's `step`, whose boxes are those from `slot` on.
  IOATTN_DEVICE void load_boxes(const KeyRun& run, int step, const rules::Slot* slot, int kv_head,
                                ptx::Eviction eviction) {
    if constexpr (kTile.multicasts != 0) {
      if (ptx::elect()) prefetch(slot, kv_head, eviction);
    }
    auto& tile = acquire(run, step);
    const int panels =
        min(int{tile.kPanels}, sm90::range_of_block<kTile.forward>(columns()).panels);
    if (ptx::elect())
      loaded().arrive_expecting(ceil_div(panels, int{kPanelStep}) * tile.kPanelBytes);
    const auto load_box = [&](int row, rules::Slot from) {
      IOATTN_UNROLL for (int panel = 0; panel < tile.kPanels; panel += kPanelStep) {
        const u32 to = tile.address(panel) + row * sm90::kRowBytes;
        const ptx::Corner corner = corner_of(from, kv_head, panel);
        if (panel >= panels) break;
        if constexpr (kTile.multicasts == 0) {
          ptx::tma_load(to, map(), corner, loaded(), eviction);
        } else if (is_own(panel)) {
          ptx::tma_multicast(to, map(), corner, loaded(), eviction);
        }
      }
    };
    // The commonest pages are also small, and a loop over them would take twice the instructions.
    if (p_.box_rows == 16) {
      if (ptx::elect()) {
        IOATTN_UNROLL for (int box = 0; box < kKeys / 16; ++box)
          load_box(kKeys - 16 * (box + 1), slot[box]);
      }
    } else {
      IOATTN_NO_UNROLL for (int row = kKeys - p_.box_rows; row >= 0; row -= p_.box_rows, ++slot) {
        if (ptx::elect()) load_box(row, *slot);
      }
    }
    state_.advance();
  }

  IOATTN_DEVICE void start_rows(const KeyRun& run) const {
    const int bytes = (kTile.eight_bits != 0 ? 1 : 2) * columns() - skipped_bytes<kTile>();
    start_gathering<kPanelStep, kKeys / 16, kTile.is_wide()>(acquire(run, 0),
                                                             run.addresses[kValues ? 1 : 0], bytes);
  }

  /// finish_gathering() must have come between start_rows() and this.
  IOATTN_DEVICE void announce_rows() {
    if (ptx::elect()) loaded().arrive();
    state_.advance();
  }

 private:
  static constexpr int kKeys = kTile.forward.keys;
  static constexpr int kPanelStep = panel_step(kTile);

  static IOATTN_DEVICE auto& pipeline_in(Shared<kTraits, kTile>& shared) {
    if constexpr (kValues) {
      return shared.v_pipeline;
    } else {
      return shared.k_pipeline;
    }
  }

  [[nodiscard]] IOATTN_DEVICE const sm90::TensorMap* map() const {
    return kValues ? &p_.v_map : &p_.k_map;
  }

  [[nodiscard]] IOATTN_DEVICE int columns() const { return (kValues ? p_.v : p_.k).size.column; }

  [[nodiscard]] IOATTN_DEVICE ptx::Barrier& loaded() const {
    if constexpr (kTile.eight_bits == 0 || (!kValues && !kTile.widens())) return state_.full();
    return (kValues ? shared_.v_loaded : shared_.k_loaded)[state_.stage()];
  }

  /// Returns the tile for the run's step. The thread that will arrive for it writes K's metadata.
  IOATTN_DEVICE auto& acquire(const KeyRun& run, int step) const {
    if constexpr (kValues) {
      return shared_.v[state_.producer_acquire()];
    } else {
      const int key = run.key - step * kKeys;
      const int masks = masks_for(run.unmasked.holds({key, key + kKeys}), false) | run.lost;
      if (ptx::elect() && step == run.until_request) shared_.queue.request_next();
      const u32 stage = state_.producer_acquire();
      if (ptx::elect()) shared_.stage_metadata[stage] = {.key = key, .masks = masks};
      return shared_.k[stage];
    }
  }

  static IOATTN_DEVICE ptx::Corner corner_of(rules::Slot slot, int kv_head, int panel) {
    const int column = skipped_bytes<kTile>() / 2 + panel / kPanelStep * sm90::kPanelColumns;
    return {{column, slot.index, kv_head, slot.page}};
  }

  /// Tells whether this block loads the panel for both.
  static IOATTN_DEVICE bool is_own(int panel) {
    return panel / kPanelStep % 2 == ptx::rank_in_cluster();
  }

  /// A latent tile is needed too soon after its stage is free to come from beyond the L2 cache.
  IOATTN_DEVICE void prefetch(const rules::Slot* slot, int kv_head, ptx::Eviction eviction) const {
    constexpr int kPanels = ceil_div(kValues ? kTraits.v_dim : kTraits.dim, sm90::kPanelColumns);
    IOATTN_NO_UNROLL for (int rows = 0; rows < kKeys; rows += p_.box_rows, ++slot) {
      IOATTN_UNROLL for (int panel = 0; panel < kPanels; panel += kPanelStep)
        if (is_own(panel)) ptx::tma_prefetch(map(), corner_of(*slot, kv_head, panel), eviction);
    }
  }

  const Params& p_;
  Shared<kTraits, kTile>& shared_;
  sm90::PipelineState<kValues ? kTile.forward.value_stages() : kTile.forward.key_stages> state_;
};

/// A warp runs the loader of K, that of V, or both.
template <class Memory, class... Loaders>
IOATTN_DEVICE void run_loaders(const Params& p, Memory& shared, Loaders... loaders) {
  for (sm90::PipelineState located(shared.run_pipeline);;) {
    const auto& run = shared.runs[located.consumer_wait()];
    const int steps = ptx::broadcast(run.steps);
    if (steps == 0) return;
    if (!ptx::any_lane(run.has_boxes != 0)) {
      (loaders.start_rows(run), ...);
      located.consumer_release_thread();
      finish_gathering();
      (loaders.announce_rows(), ...);
      continue;
    }
    const auto eviction =
        ptx::any_lane(run.read_once != 0) ? ptx::Eviction::first() : ptx::Eviction::normal();
    const int kv_head = ptx::broadcast(run.kv_head);
    IOATTN_NO_UNROLL for (int step = 0; step < steps; ++step)
      (loaders.load_boxes(run, step, run.slots + step * p.step_boxes, kv_head, eviction), ...);
    located.consumer_release_thread();
  }
}

}  // namespace ioattn::cuda::prefill
