// The forward kernel's shared memory, and the producers that fill it. forward.cuh explains the
// barriers' arrival counts.
#pragma once

#include "cuda/sm90/bias.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/forward_consumer.cuh"

namespace ioattn::cuda::sm90 {

/// The scheduler works out these addresses, which would stall the consumers for 200 cycles a work
/// tile.
struct ForwardWorkTile : WorkTile {
  int rows;   ///< This many of the tile's rows get an LSE.
  char* lse;  ///< This and `out` point to the tile's first row.
  Origin out;
  /// Each group sits out this many first steps, whose keys all lie ahead of it.
  int idle_steps[3];
};

template <KernelTraits kTraits, ForwardTile kTile>
struct ForwardShared {
  static constexpr int kThreads = kTile.threads();
  static constexpr int kWarps = kTile.groups * kGroupWarps;

  SharedTile<kGroupRows, kTraits.dim> q[kTile.groups][kTile.query_stages];
  SharedTile<kTile.keys, kTraits.dim> k[kTile.key_stages];
  SharedTile<kTile.keys, kTraits.v_dim> v[kTile.key_stages];
  EpilogueBuffer<(kTraits.v_dim > kPanelColumns ? 2 : 1)> epilogue_buffers[kWarps];
  Tiles<BiasTile<bias_element(kTraits.element, kTraits.features), kGroupRows, kTile.keys>,
        kTile.holds_bias * kTile.groups>
      bias;
  KeyMetadata stage_metadata[kTile.key_stages];
  Pipeline<kTile.query_stages> q_pipelines[kTile.groups];
  Pipeline<kTile.key_stages> k_pipeline;
  Pipeline<kTile.key_stages> v_pipeline;
  Pipeline<1> bias_pipelines[kTile.groups];
  LoadBarrier v_loaded;
  WorkQueue<ForwardWorkTile> queue;

  IOATTN_DEVICE void init() {
    for (auto& pipeline : q_pipelines) pipeline.init(1, kGroupWarps);
    k_pipeline.init(1, 32 * kWarps);
    v_pipeline.init(1, kWarps);
    if constexpr (kTraits.features.loads_unseen_keys()) v_loaded.init();
    if constexpr (kTile.holds_bias != 0) {
      for (auto& pipeline : bias_pipelines) pipeline.init(1, kGroupThreads);
    }
    queue.init(32 * kWarps + 2 + kTile.holds_bias);
  }
};

template <KernelTraits kTraits, ForwardTile kTile>
struct ForwardProducer {
  const ForwardParams& p;
  ForwardShared<kTraits, kTile>& shared;

  IOATTN_DEVICE void run(int warp) const {
    if (warp == 0) schedule_and_load_queries();
    if (warp == 1 || warp == 2) load_keys_or_values(warp == 1);
    if constexpr (kTile.holds_bias != 0) {
      if (warp == 3) load_bias();
    }
  }

  IOATTN_DEVICE void schedule_and_load_queries() const {
    ptx::prefetch_map(&p.q.map);
    ptx::prefetch_map(&p.out.map);
    const auto plan = [&](const rules::Tiling::Place& place, ForwardWorkTile& work) {
      work.tile = scheduler().tile_at(place);
      work.steps = max(scheduler().key_tiles(work).count(), 1);
      const int first = work.tile * kTile.queries();
      work.rows = p.lse.data != nullptr ? place.sequence.visibility.queries - first : 0;
      work.lse = p.lse.at(place.sequence, first, place.head);
      work.out = queries_in(p.out, place.sequence, place.head).down(first);
      for (int group = 0; group < kTile.groups; ++group)
        work.idle_steps[group] = idle_steps(work, first + group * kGroupRows);
      if (work.sequence.faulty()) write_nan(work);
    };
    PipelineState state(shared.q_pipelines[0]);
    shared.queue.schedule_all(p.schedule, p.sequences, scheduler().heavy(), plan,
                              [&](const WorkTile& work) { load_queries(work, state); });
  }

  /// It is slow in one thread, but spares the consumer warps a test in every work tile.
  IOATTN_DEVICE void write_nan(const WorkTile& work) const {
    const rules::Span queries = rules::tile_span(work.tile, kTile.queries());
    const int end = min(queries.end, work.sequence.visibility.queries);
    IOATTN_NO_UNROLL for (int query = queries.begin; query < end; ++query) {
      if (p.lse.data != nullptr) statistic(p.lse, work.sequence, query, work.head) = ptx::nan();
      if (p.lse_rest.data != nullptr)
        statistic(p.lse_rest, work.sequence, query, work.head) = ptx::nan();
      if constexpr (kTraits.features.max_scores != 0)
        statistic(p.max_scores, work.sequence, query, work.head) = ptx::nan();
      char* row = p.out.rows.at(work.sequence, query, work.head);
      IOATTN_NO_UNROLL for (int column = 0; column < p.v_dim; ++column)
        store_number<kTraits.element>(ptx::nan(), row, column);
    }
  }

  /// Queries that exist take at least one step, which gives them their results, unless their
  /// sequence is faulty.
  [[nodiscard]] IOATTN_DEVICE int idle_steps(const WorkTile& work, int first_query) const {
    const rules::Visibility& visibility = work.sequence.visibility;
    if (first_query >= visibility.queries || work.sequence.faulty()) return work.steps;
    const int keys = visibility.keys_of_any({first_query, first_query + kGroupRows}).end;
    if (keys == visibility.keys) return 0;
    // To count the group's own tiles instead would read a mask's whole row once more.
    const int ahead = scheduler().key_tiles(work, ceil_div(keys, int{kTile.keys})).count();
    return min(ahead, work.steps - 1);
  }

  IOATTN_DEVICE void load_queries(const WorkTile& work,
                                  PipelineState<kTile.query_stages>& place) const {
    const Origin origin =
        queries_in(p.q, work.sequence, work.head).down(work.tile * kTile.queries());
    for (int group = 0; group < kTile.groups; ++group) {
      const PipelineState state = place.in(shared.q_pipelines[group]);
      shared.q[group][state.producer_acquire()].template load<kTile.columns.keys>(
          origin.down(group * kGroupRows), state.full(), ptx::Eviction::first());
    }
    place.advance();
  }

  /// Two warps share this code. With a copy each, a masked kernel's loops would outgrow the 32 KB
  /// of the instruction cache.
  IOATTN_DEVICE void load_keys_or_values(bool of_keys) const {
    const TrimmedTensor& tensor = of_keys ? p.k : p.v;
    ptx::prefetch_map(&tensor.map);
    PipelineState state(of_keys ? shared.k_pipeline : shared.v_pipeline);
    shared.queue.for_each_work_tile([&](const WorkTile& work) {
      const Origin origin = keys_in(tensor, work.sequence, work.head / p.group);
      int until_request = of_keys ? work.steps - 1 - lookahead(kTraits.features) : -1;
      if (of_keys && until_request < 0) shared.queue.request_next();
      for_each_step(work, [&](int key, bool partial) {
        of_keys ? load_keys(work, origin, key, partial, state)
                : load_values(work, origin, key, state);
        state.advance();
        if (until_request-- == 0) shared.queue.request_next();
      });
    });
  }

  IOATTN_DEVICE void load_keys(const WorkTile& work, const Origin& origin, int key, bool partial,
                               const PipelineState<kTile.key_stages>& state) const {
    const rules::Span rows = rules::tile_span(work.tile, kTile.queries());
    const bool regular =
        p.prescale == 1 && work.sequence.visibility.sees_all(rows, {key, key + kTile.keys});
    const u32 stage = state.producer_acquire();
    shared.stage_metadata[stage] = {.key = key, .masks = masks_for(regular, partial)};
    shared.k[stage].template load<kTile.columns.keys>(origin.down(key), state.full());
  }

  IOATTN_DEVICE void load_values(const WorkTile& work, const Origin& origin, int key,
                                 const PipelineState<kTile.key_stages>& state) const {
    const RowMarks marks =
        marks_of<kTraits.features, kTile.keys>(p.unseen, work.sequence, work.head / p.group, key);
    shared.v[state.producer_acquire()].template load<kTile.columns.values>(
        origin.down(key), marks, shared.v_loaded, state.full());
  }

  IOATTN_DEVICE void load_bias() const {
    ptx::prefetch_map(&p.bias.map);
    PipelineState place(shared.bias_pipelines[0]);
    shared.queue.for_each_work_tile([&](const WorkTile& work) {
      for_each_step(work, [&](int key, bool) {
        for (int group = 0; group < kTile.groups; ++group) {
          const PipelineState state = place.in(shared.bias_pipelines[group]);
          const int query = work.tile * kTile.queries() + group * kGroupRows;
          state.producer_acquire();
          shared.bias.at[group].load(p.bias, {work.sequence, work.head, query, key}, state.full());
        }
        place.advance();
      });
    });
  }

  [[nodiscard]] IOATTN_DEVICE auto scheduler() const {
    return ForwardScheduler<kTraits.features, kTile.queries(), kTile.keys>(p);
  }

  /// Calls visit(first key, whether a mask hides some of the tile). Queries that see
  /// nothing take one step past the last key, which reads no memory and ends as any empty row does.
  template <class Visit>
  IOATTN_DEVICE void for_each_step(const WorkTile& work, Visit visit) const {
    bool any = false;
    scheduler().key_tiles(work).for_each([&](int tile, bool partial) {
      any = true;
      visit(tile * kTile.keys, partial);
    });
    if (!any) visit(round_up(work.sequence.visibility.keys, int{kTile.keys}), false);
  }
};

}  // namespace ioattn::cuda::sm90
