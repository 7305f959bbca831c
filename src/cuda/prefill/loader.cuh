// The warps that load K and V from where locator.cuh has found them.
#pragma once

#include "cuda/prefill/gather.cuh"
#include "cuda/prefill/shared.cuh"

namespace ioattn::cuda::prefill {

template <KernelTraits kTraits, Tile kTile, bool kValues>
class Loader {
 public:
  IOATTN_DEVICE Loader(const Params& p, Shared<kTraits, kTile>& shared)
      : p_(p), shared_(shared), state_(kValues ? shared.v_pipeline : shared.k_pipeline) {}

  IOATTN_DEVICE void run() {
    if (p_.box_rows > 0) ptx::prefetch_map(map());
    for (sm90::PipelineState located(shared_.run_pipeline);;) {
      const KeyRun& run = shared_.runs[located.consumer_wait()];
      const int steps = ptx::broadcast(run.steps);
      if (steps == 0) return;
      if (ptx::any_lane(run.has_boxes != 0)) {
        load_boxes(run, steps);
        located.consumer_release_thread();
        continue;
      }
      const int columns = (kValues ? p_.v : p_.k).size.column;
      start_gathering<kPanelStep, kKeys / 16>(acquire(run, 0), run.addresses[kValues ? 1 : 0],
                                              kTile.eight_bits != 0 ? columns : 2 * columns);
      located.consumer_release_thread();
      finish_gathering();
      if (ptx::elect()) loaded().arrive();
      state_.advance();
    }
  }

 private:
  static constexpr int kKeys = kTile.forward.keys;
  static constexpr int kPanelStep = panel_step(kTile);
  using KeyRun = Run<kKeys>;

  [[nodiscard]] IOATTN_DEVICE const sm90::TensorMap* map() const {
    return kValues ? &p_.v_map : &p_.k_map;
  }

  [[nodiscard]] IOATTN_DEVICE ptx::Barrier& loaded() const {
    if constexpr (kTile.eight_bits == 0) return state_.full();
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

  IOATTN_DEVICE void load_boxes(const KeyRun& run, int steps) {
    const auto eviction =
        ptx::any_lane(run.read_once != 0) ? ptx::Eviction::first() : ptx::Eviction::normal();
    const int kv_head = ptx::broadcast(run.kv_head);
    const rules::Slot* slot = run.slots;
    IOATTN_NO_UNROLL for (int step = 0; step < steps; ++step, state_.advance()) {
      auto& tile = acquire(run, step);
      if (ptx::elect())
        loaded().arrive_expecting(ceil_div(tile.kPanels, int{kPanelStep}) * tile.kPanelBytes);
      const auto load_box = [&](int row, rules::Slot from) {
        IOATTN_UNROLL for (int panel = 0; panel < tile.kPanels; panel += kPanelStep) {
          const int column = panel / kPanelStep * sm90::kPanelColumns;
          ptx::tma_load(tile.address(panel) + row * sm90::kRowBytes, map(),
                        {{column, from.index, kv_head, from.page}}, loaded(), eviction);
        }
      };
      // The commonest pages are also small, and a loop over them would take twice the instructions.
      if (p_.box_rows == 16) {
        if (ptx::elect()) {
          IOATTN_UNROLL for (int box = 0; box < kKeys / 16; ++box)
            load_box(kKeys - 16 * (box + 1), slot[box]);
        }
        slot += kKeys / 16;
      } else {
        IOATTN_NO_UNROLL for (int row = kKeys - p_.box_rows; row >= 0; row -= p_.box_rows, ++slot) {
          if (ptx::elect()) load_box(row, *slot);
        }
      }
    }
  }

  const Params& p_;
  Shared<kTraits, kTile>& shared_;
  sm90::PipelineState<kTile.forward.key_stages> state_;
};

}  // namespace ioattn::cuda::prefill
