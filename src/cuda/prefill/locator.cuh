// The warp that reads the page table some steps ahead of the loaders, and gathers Q. A tile whose
// keys are all in use comes by TMA, in one box or more for each page, unless mask_mod may hide some
// of it. Any other is gathered a row at a time, with zeros for the keys that no row sees, so that
// unused slots are never read. Tiles that mask_mod hides are passed over.
#pragma once

#include "cuda/decode/masks.cuh"
#include "cuda/decode/page_table.cuh"
#include "cuda/prefill/shared.cuh"

namespace ioattn::cuda::prefill {

template <KernelTraits kTraits, Tile kTile>
class Locator {
 public:
  IOATTN_DEVICE Locator(const Params& p, Shared<kTraits, kTile>& shared)
      : p_(p), shared_(shared), state_(shared.run_pipeline), q_state_(shared.q_pipelines[0]) {}

  IOATTN_DEVICE void run() {
    shared_.queue.for_each_work_tile([&](const WorkTile& work) {
      const int steps = ptx::broadcast(work.steps);
      if (steps <= kLookahead && ptx::elect()) shared_.queue.request_next();
      ShownTiles<kTraits, kTile> shown(p_, work, work.wanted);
      IOATTN_NO_UNROLL for (int step = 0, hidden = 0; step < steps;) {
        const bool first = step == 0;
        const auto tile = [&] { return work.last_key / kKeys - step - hidden; };
        hidden += shown.hidden_up_to(tile());
        step += locate(work, work.last_key - (step + hidden) * kKeys, shown.whole_up_to(tile()),
                       step, steps);
        if (first) load_queries(work);
      }
    });
    KeyRun& last = shared_.runs[state_.producer_acquire()];
    if (ptx::elect()) last.steps = 0;
    state_.full().arrive();
  }

 private:
  static constexpr sm90::ForwardTile kShape = kTile.forward;
  static constexpr int kKeys = kShape.keys;
  /// The next work tile takes about this many steps to fetch, locate and load.
  static constexpr int kLookahead = 4;
  using KeyRun = Run<kKeys>;
  using Memory = Shared<kTraits, kTile>;

  /// Passes on a run from `step` on, which starts at `key`, and returns its length. mask_mod hides
  /// nothing in its first `whole` steps.
  IOATTN_DEVICE int locate(const WorkTile& work, int key, int whole, int step, int steps) {
    KeyRun& run = shared_.runs[state_.producer_acquire()];
    const decode::PageTable table(p_, work.sequence);
    const int boxed_steps =
        whole > 0 ? find_boxes(work, table, key, min(steps - step, whole), run) : 0;
    const bool lost = boxed_steps == 0 && find_rows(work, table, key, run);
    if (boxed_steps == 0 && (whole == 0 || key + kKeys > work.first_draft))
      drop_hidden_values(work, key, run);
    if (ptx::elect()) {
      run.steps = max(boxed_steps, 1);
      run.has_boxes = boxed_steps > 0 ? 1 : 0;
      run.key = key;
      run.until_request = steps > kLookahead ? steps - kLookahead - step : -1;
      run.unmasked = whole > 0 ? work.unmasked : rules::Span{};
      run.kv_head = work.kv_head;
      run.lost = lost ? kLostKeys : 0;
      run.read_once = work.read_once;
    }
    state_.full().arrive();
    state_.advance();
    return max(boxed_steps, 1);
  }

  /// Each lane finds one box. Returns how many steps they make, which is 0 if TMA cannot load them.
  IOATTN_DEVICE int find_boxes(const WorkTile& work, const decode::PageTable& table, int key,
                               int steps_left, KeyRun& run) const {
    if (ptx::any_lane(!work.boxed.holds({key, key + kKeys}))) return 0;
    const int steps = min(min(steps_left, p_.run_steps), (key - work.boxed.begin) / kKeys + 1);
    const int own = key + kKeys - min((ptx::lane() + 1) * p_.box_rows, steps * kKeys);
    const rules::Slot slot = table.slot_of(table.look_up(own));
    run.slots[ptx::lane()] = slot;
    return ptx::any_lane(slot.page < 0) ? 0 : ptx::broadcast(steps);
  }

  /// Tells whether a key has no page.
  IOATTN_DEVICE bool find_rows(const WorkTile& work, const decode::PageTable& table, int first_key,
                               KeyRun& run) const {
    const rules::Span wanted = work.wanted;
    const int lane = ptx::fresh_lane();
    // A key that is not wanted asks for one that is, so that all loads can be in flight together.
    decode::PageTable::Lookup found[kKeys / 32] = {};
    if (!wanted.empty()) {
      IOATTN_UNROLL for (int i = 0; i < kKeys / 32; ++i)
        found[i] = table.look_up(clamp(first_key + lane + 32 * i, wanted.begin, wanted.end - 1));
    }
    ptx::sync_warp();
    bool lost = false;
    IOATTN_UNROLL for (int i = 0; i < kKeys / 32; ++i) {
      const auto [page, index] = table.slot_of(found[i]);
      const bool is_wanted = wanted.contains(first_key + lane + 32 * i);
      lost |= is_wanted && page < 0;
      const auto address = [&](const Rows& rows) {
        const i64 offset =
            rows.offset(static_cast<u32>(page), static_cast<u32>(index), work.kv_head);
        return RowAddress::of(rows.data + offset + skipped_bytes<kTile>(), is_wanted && page >= 0);
      };
      run.addresses[0][lane + 32 * i] = address(p_.k.rows);
      run.addresses[1][lane + 32 * i] = address(p_.v.rows);
    }
    return ptx::any_lane(lost);
  }

  /// A hidden key's score is replaced, but its value would be multiplied by zero.
  IOATTN_DEVICE void drop_hidden_values(const WorkTile& work, int first_key, KeyRun& run) const {
    const decode::WorkTileMasks<kTraits.element, kTraits.features> masks(p_, work);
    IOATTN_NO_UNROLL for (int row = ptx::fresh_lane(); row < kKeys; row += 32) {
      if (masks.show_any_of_many(first_key + row) && masks.draft_mask_shows_any(first_key + row))
        continue;
      run.addresses[1][row] = RowAddress::of(nullptr, false);
      if constexpr (kTile.latent != 0) run.addresses[0][row] = RowAddress::of(nullptr, false);
    }
  }

  /// The next run lends its room to the queries' addresses.
  IOATTN_DEVICE void load_queries(const WorkTile& work) {
    RowAddress* addresses = shared_.runs[state_.producer_acquire()].addresses[0];
    IOATTN_NO_UNROLL for (int group = 0; group < kShape.groups; ++group) {
      const int first = first_row_of_block<kTile>() + group * sm90::kGroupRows;
      const bool has_rows = ptx::any_lane(first < work.rows.size());
      if (has_rows) find_queries(work, first, addresses);
      auto& tile = shared_.q[group][q_state_.in(shared_.q_pipelines[group]).producer_acquire()];
      if (has_rows) {
        start_gathering<1, kTile.is_wide() ? 1 : 2, kTile.is_wide()>(tile, addresses,
                                                                     query_bytes());
      }
      // With one stage, the next group is still at work, and this one must not wait for it.
      if (kShape.query_stages == 1) announce_queries(group, group + 1);
    }
    if (kShape.query_stages > 1) announce_queries(0, kShape.groups);
    q_state_.advance();
  }

  [[nodiscard]] IOATTN_DEVICE int query_bytes() const {
    return p_.q.row_bytes - 2 * sm90::first_column_of_block<kShape>();
  }

  IOATTN_DEVICE void find_queries(const WorkTile& work, int first, RowAddress* addresses) const {
    ptx::sync_warp();
    IOATTN_UNROLL for (int i = 0; i < sm90::kGroupRows / 32; ++i) {
      const int row = 32 * i + ptx::fresh_lane();
      const auto [query, head] = work.row(first + row);
      const char* address =
          p_.q.rows.at(work.sequence, query, head) + 2 * sm90::first_column_of_block<kShape>();
      addresses[row] = RowAddress::of(address, first + row < work.rows.size());
      // The load cannot start until the last moment then, and should find the row in the L2 cache.
      IOATTN_UNROLL for (int byte = 0; byte < 2 * Memory::kQueryColumns; byte += ptx::kLineBytes) {
        if (kShape.query_stages == 1 && byte < query_bytes()) ptx::prefetch(address + byte);
      }
    }
    ptx::sync_warp();
  }

  IOATTN_DEVICE void announce_queries(int first_group, int end) const {
    finish_gathering();
    const int group = first_group + ptx::lane();
    if (group < end) q_state_.in(shared_.q_pipelines[group]).full().arrive();
  }

  const Params& p_;
  Memory& shared_;
  sm90::PipelineState<Memory::kRunStages> state_;
  sm90::PipelineState<kShape.query_stages> q_state_;
};

}  // namespace ioattn::cuda::prefill
