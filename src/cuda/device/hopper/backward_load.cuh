// The backward kernel's shared memory, and the threads that fill it.
#pragma once

#include "cuda/device/hopper/bias.cuh"
#include "cuda/device/hopper/outbox.cuh"
#include "cuda/device/hopper/queue.cuh"

namespace ioattn::cuda::hopper {

struct BackwardJob : Job {
  int first_query_tile;  ///< Of the sequence, in QueryTiles.
};

/// Travels with a tile of Q, so that the computing warps need not know which tiles are visited.
struct alignas(16) QueryNote {
  int query;
  int head;
  int masks;  ///< Of type Masks.
  int index;  ///< In QueryTiles.
  int turn;   ///< How many key tiles add to this tile of dQ first, if they go in order.
};

template <Operands kOps, BackwardTile kTile>
struct BackwardShared {
  static_assert(kTile.holds_bias == 0 || kTile.splits_keys());

  // A step's transposed tiles, on their way from the registers to both groups. P^T takes this
  // way only if the groups share their keys, and then it has dS^T's second place.
  static constexpr int kExchangeStages = kTile.splits_keys() ? 2 : 1;

  SharedTile<kTile.keys, kTile.width> k[kTile.key_stages];
  SharedTile<kTile.keys, kTile.width> v;
  SharedTile<kTile.queries, kTile.width> q[kTile.query_stages];
  SharedTile<kTile.queries, kTile.width> dout[kTile.query_stages];
  SharedTile<kTile.keys, kTile.queries> exchange[2];
  Outbox<kTile.splits_keys() ? 2 : 1> outboxes[kTile.kWarps];
  BiasTiles<BiasTile<bias_element(kOps.element, kOps.features), kTile.queries, kGroupRows>,
            kTile.holds_bias * kTile.kGroups>
      bias;
  Statistics<kOps.element, kTile.queries> statistics[kTile.query_stages];
  QueryNote notes[kTile.query_stages];
  Ring<kTile.key_stages> k_ring;
  Ring<1> v_ring;
  Ring<kTile.query_stages> q_ring;
  Ring<kTile.query_stages> dout_ring;
  Ring<kExchangeStages> exchange_ring;
  Ring<1> bias_rings[kTile.kGroups];
  JobQueue<BackwardJob> queue;

  IOATTN_DEVICE void init() {
    k_ring.init(1, kTile.kWarps);
    v_ring.init(1, kTile.kWarps);
    q_ring.init(1, 32 * kTile.kWarps);
    dout_ring.init(1, kTile.kWarps);
    exchange_ring.init(kTile.kWarps, kTile.kWarps);
    if constexpr (kTile.holds_bias != 0) {
      for (auto& ring : bias_rings) ring.init(1, kGroupThreads);
    }
    queue.init(32 * kTile.kWarps + 1 + kTile.holds_bias);
  }
};

template <Operands kOps, BackwardTile kTile, bool kOrdered>
struct BackwardLoader {
  static constexpr Features kOn = kOps.features;

  const BackwardParams& p;
  BackwardShared<kOps, kTile>& shared;

  IOATTN_DEVICE void run(int warp) const {
    if (warp == 0) draw_keys();
    if (warp == 1) load_queries();
    if constexpr (kTile.holds_bias != 0) {
      if (warp == 2) load_bias();
    }
  }

  IOATTN_DEVICE void draw_keys() const {
    const auto plan = [&](const rules::Tiling::Place& place, BackwardJob& job) {
      job.tile = jobs().tile_at(place);
      job.first_query_tile = jobs().first_index(place);
      job.steps = count_steps(job);
    };
    Cursor k(shared.k_ring);
    Cursor v(shared.v_ring);
    shared.queue.draw_all(p.schedule, p.sequences, jobs().heavy(), plan, [&](const Job& job) {
      if (job.steps == 0) return;
      const Origin keys = keys_in(p.k, job.sequence, job.head).down(job.tile * kTile.keys);
      const Origin values = keys_in(p.v, job.sequence, job.head).down(job.tile * kTile.keys);
      prefetch<kOps.dim>(keys);
      prefetch<kOps.v_dim>(values);
      v.wait_free();
      shared.v.template load<kOps.v_dim>(values, v.full());
      shared.k[k.wait_free()].template load<kOps.dim>(keys, k.full());
      k.advance();
      v.advance();
    });
  }

  [[nodiscard]] IOATTN_DEVICE int count_steps(const Job& job) const {
    const int first = job.head * p.group;
    if (!kOn.skips_cells() || p.by_key.same_for_all_heads())
      return jobs().query_tiles(job, first).count() * p.group;
    int steps = 0;
    IOATTN_NO_UNROLL for (int head = first; head < first + p.group; ++head)
      steps += jobs().query_tiles(job, head).count();
    return steps;
  }

  /// Calls visit(head, tile, whether a mask hides some of it). Tiles go last to first: under a
  /// causal mask all of a head's jobs then start on the same queries.
  template <class Visit>
  IOATTN_DEVICE void for_each_step(const Job& job, Visit visit) const {
    IOATTN_NO_UNROLL for (int head = job.head * p.group; head < (job.head + 1) * p.group; ++head) {
      jobs().query_tiles(job, head).for_each(
          [&](int tile, bool partial) { visit(head, tile, partial); });
    }
  }

  IOATTN_DEVICE void load_queries() const {
    Cursor q(shared.q_ring);
    shared.queue.for_each_job([&](const BackwardJob& job) {
      if (job.steps == 0) return shared.queue.ask_for_next();
      int until_asking = greater(job.steps - kLookahead, 0);
      for_each_step(job, [&](int head, int tile, bool partial) {
        if (until_asking-- == 0) shared.queue.ask_for_next();
        load_step(job, note_for(job, head, tile, partial), q);
        q.advance();
      });
    });
  }

  IOATTN_DEVICE void load_bias() const {
    Cursor place(shared.bias_rings[0]);
    shared.queue.for_each_job([&](const Job& job) {
      for_each_step(job, [&](int head, int tile, bool) {
        for (int group = 0; group < kTile.kGroups; ++group) {
          const Cursor cursor = place.in(shared.bias_rings[group]);
          const int key = job.tile * kTile.keys + group * kGroupRows;
          cursor.wait_free();
          shared.bias.of_group[group].load(p.bias, {job.sequence, head, tile * kTile.queries, key},
                                           cursor.full());
        }
        place.advance();
      });
    });
  }

  [[nodiscard]] IOATTN_DEVICE QueryNote note_for(const BackwardJob& job, int head, int tile,
                                                 bool partial) const {
    const rules::Visibility& visibility = job.sequence.visibility;
    const rules::Span rows = rules::tile_span(tile, kTile.queries);
    const bool regular = visibility.sees_all(rows, rules::tile_span(job.tile, kTile.keys));
    return {.query = rows.begin,
            .head = head,
            .masks = masks_for(regular, partial),
            .index = job.first_query_tile + jobs().index_within(job, head, tile),
            .turn = kOrdered ? jobs().earlier_key_tiles(job, head, tile).count() : 0};
  }

  IOATTN_DEVICE void load_step(const Job& job, const QueryNote& note,
                               const Cursor<kTile.query_stages>& q) const {
    const Origin queries = queries_in(p.q, job.sequence, note.head).down(note.query);
    const Origin gradients = queries_in(p.dout, job.sequence, note.head).down(note.query);
    const u32 stage = q.wait_free();
    shared.notes[stage] = note;
    shared.q[stage].template load<kOps.dim>(queries, q.full(), sizeof(shared.statistics[0]));
    ptx::load_box(ptx::shared_address(&shared.statistics[stage]), &p.statistics,
                  {{0, note.index, 0, 0}}, q.full());
    const Cursor dout = q.in(shared.dout_ring);
    shared.dout[dout.wait_free()].template load<kOps.v_dim>(gradients, dout.full());
  }

  [[nodiscard]] IOATTN_DEVICE auto jobs() const {
    return BackwardJobs<kOn, kTile.queries, kTile.keys, kOrdered>(p);
  }
};

}  // namespace ioattn::cuda::hopper
