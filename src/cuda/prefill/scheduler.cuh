// The prefill kernel's first warp, which finds the block's work tiles and plans their steps.
#pragma once

#include "cuda/decode/scheduler.cuh"
#include "cuda/prefill/shared.cuh"

namespace ioattn::cuda::prefill {

template <KernelTraits kTraits, Tile kTile>
class Scheduler {
 public:
  IOATTN_DEVICE Scheduler(const Params& p, Shared<kTraits, kTile>& shared)
      : p_(p), shared_(shared) {}

  IOATTN_DEVICE void run() {
    typename Queue::Writer writer(shared_.queue);
    const bool listed = p_.queues != nullptr;
    const auto own = static_cast<int>(Queue::taker());
    int next = !listed                           ? own
               : own < p_.queues->compute_blocks ? Queues::kComputeBound
                                                 : Queues::kMemoryBound;
    IOATTN_NO_UNROLL for (u32 fetched = 0;; ++fetched) {
      WorkTile& work = writer.acquire();
      const auto fetch = [&] { return listed ? draw(next) : 0; };
      const int drawn = ptx::broadcast(shared_.queue.agree_on(fetched, fetch, leads()));
      const int block = listed ? take_listed(drawn, work) : take_own(next, work);
      ptx::sync_warp();
      if (block >= 0) plan(block, work);
      if (leads() && block < 0) work.steps = -1;
      writer.publish(leads());
      ptx::sync_warp();
      if (block < 0) return;
      writer.await_request(fetched);
    }
  }

 private:
  using Queue = Shared<kTraits, kTile>::Queue;
  using Queues = decode::Queues;
  static constexpr sm90::ForwardTile kShape = kTile.forward;
  static constexpr int kKeys = kShape.keys;
  static constexpr bool kMaskMod = kTraits.features.mask_mod != 0;

  static IOATTN_DEVICE bool leads() { return ptx::fresh_lane() == 0; }

  /// Takes an index from a queue, and returns it with the kind in its lowest bit, or -1.
  IOATTN_DEVICE int draw(int& kind) const {
    Queues& queues = *p_.queues;
    IOATTN_NO_UNROLL for (int tried = 0; tried < Queues::kKinds; ++tried, kind ^= 1) {
      const int size = queues.orders[kind].size();
      if (size == 0) continue;
      const int index = ptx::broadcast(leads() ? ptx::fetch_and_add(&queues.taken[kind], 1) : 0);
      if (index < size) return 2 * index + kind;
    }
    return -1;
  }

  // The next two fill in `found`, and return its KV head, or -1 if no work is left.

  /// Without a list there is about one wave, and a block's number decides its work tiles.
  IOATTN_DEVICE int take_own(int& index, decode::WorkTile& found) const {
    const rules::Divisor& heads = p_.blocks_per_work_tile;
    IOATTN_NO_UNROLL while (index / heads < p_.work_tile_count) {
      const int kv_head = index % heads;
      const decode::WorkTile work =
          decode::take_unlisted(p_, index / heads, kv_head == 0 && leads());
      if (leads()) decode::store(work, &found);
      index += static_cast<int>(Queue::takers());
      if (work.num_splits > 0) return kv_head;
    }
    return -1;
  }

  IOATTN_DEVICE int take_listed(int drawn, decode::WorkTile& found) const {
    if (drawn < 0) return -1;
    const Queues& queues = *p_.queues;
    const int kind = drawn % 2;
    const auto [kv_head, rank] = queues.orders[kind].at(drawn / 2);
    const int first = kind == Queues::kComputeBound ? 0 : queues.orders[0].tiles;
    const auto* from = reinterpret_cast<const Vec16B*>(p_.work_tiles + first + rank);
    const u32 lane = ptx::fresh_lane();
    if (lane < sizeof found / sizeof(Vec16B)) reinterpret_cast<Vec16B*>(&found)[lane] = from[lane];
    return kv_head;
  }

  IOATTN_DEVICE void plan(int kv_head, WorkTile& work) const {
    if (leads()) {
      static_cast<decode::Place&>(work) = {p_, work, kv_head};
      work.wanted = work.keys(kKeys);
    }
    ptx::sync_warp();
    const int steps = ShownTiles<kTraits, kTile>(p_, work, work.wanted).count();
    ptx::sync_warp();
    if (leads()) plan_steps(steps, work);
  }

  /// Rows that see nothing take one step past the last key, and end as any empty row does.
  IOATTN_DEVICE void plan_steps(int steps, WorkTile& work) const {
    const rules::Visibility& visibility = work.sequence.visibility;
    if (steps == 0) work.wanted = {};
    const rules::Span tiles = rules::tiles_of(work.wanted, kKeys);
    if (tiles.empty()) work.k_scale = 1;  // An idle slot may have any scale.
    work.steps = max(steps, 1);
    work.last_key = tiles.empty() ? round_up(visibility.keys, int{kKeys}) : (tiles.end - 1) * kKeys;
    IOATTN_NO_UNROLL for (int group = 0; group < kShape.groups; ++group) {
      const int first = work.rows.begin + group * sm90::kGroupRows;
      const int last_query = (min(first + sm90::kGroupRows, work.rows.end) - 1) / p_.group;
      const int end = ceil_div(visibility.keys_of(last_query).end, int{kKeys});
      const int ahead = kMaskMod ? 0 : tiles.end - end;
      work.idle_steps[group] = first < work.rows.end ? clamp(ahead, 0, work.steps - 1) : work.steps;
    }
    work.read_once = work.rows.size() == visibility.queries * p_.group.value ? 1 : 0;
    // As in the forward kernel, a tile may hold keys that only other queries of its sequence see.
    // A NaN in their values would reach more rows than with small pages, which invariance forbids.
    // Under mask_mod, it may be that those queries do not see them either.
    const bool aligned =
        p_.box_rows > 0 && (!p_.cache.paged() || work.sequence.first_key % p_.box_rows == 0);
    const rules::Span in_use = kMaskMod || p_.split_kv.is_invariant()
                                   ? work.wanted
                                   : visibility.keys_of_any({0, visibility.queries});
    work.boxed = {in_use.begin, aligned ? min(in_use.end, work.first_draft) : 0};
  }

  const Params& p_;
  Shared<kTraits, kTile>& shared_;
};

}  // namespace ioattn::cuda::prefill
