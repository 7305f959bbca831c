// The forward kernel's shared memory, and the producers that fill it. forward.cuh explains the
// barriers' arrival counts.
#pragma once

#include "cuda/sm90/bias.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/float8_consumer.cuh"

namespace ioattn::cuda::sm90 {

/// The scheduler works out these addresses, which would stall the consumers for 200 cycles a work
/// tile.
struct ForwardWorkTile : WorkTile {
  int rows;   ///< This many of the tile's rows get an LSE.
  char* lse;  ///< This and `out` point to the tile's first row.
  Origin out;
  /// Each group sits out this many first steps, whose keys all lie ahead of it.
  int idle_steps[3];
  TileScales scales;  ///< With e4m3 inputs, all tiles have these.
};

template <bool kIsScaled>
struct StageMetadata : KeyMetadata {};

template <>
struct alignas(16) StageMetadata<true> : KeyMetadata {
  TileScales scales;
};

template <KernelTraits kTraits, ForwardTile kTile>
struct ForwardShared {
  static constexpr int kThreads = kTile.threads();
  static constexpr int kWarps = kTile.groups * kGroupWarps;
  static constexpr bool kEightBits = kTile.eight_bits != 0;
  static constexpr int kTransposingWarps = kEightBits ? 2 : 0;

  SharedTile<kGroupRows, kTile.filled_by(kTraits.dim)> q[kTile.groups][kTile.query_stages];
  SharedTile<kTile.keys, kTile.filled_by(kTraits.dim)> k[kTile.key_stages];
  ValueTile<kEightBits, kTile.keys, kTraits.v_dim> v[kTile.value_stages()];
  EpilogueBuffer<(kTraits.v_dim > kPanelColumns && !kEightBits ? 2 : kTile.blocks())>
      epilogue_buffers[kWarps];
  Tiles<BiasTile<bias_element(kTraits.element, kTraits.features), kGroupRows, kTile.keys>,
        kTile.holds_bias * kTile.groups>
      bias;
  StageMetadata<kTile.is_int8()> stage_metadata[kTile.key_stages];
  Pipeline<kTile.query_stages> q_pipelines[kTile.groups];
  Pipeline<kTile.key_stages> k_pipeline;
  Pipeline<kTile.value_stages()> v_pipeline;
  Pipeline<1> bias_pipelines[kTile.groups];
  LoadBarrier v_loaded;
  WorkQueue<ForwardWorkTile, kTile.divides_columns != 0> queue;
  PeerSumBarriers peer_barriers[kTile.groups];
  ptx::Barrier v_untransposed[kTile.value_stages()];

  IOATTN_DEVICE void init() {
    for (auto& pipeline : q_pipelines) pipeline.init(1, kGroupWarps);
    k_pipeline.init(1, 32 * kWarps);
    v_pipeline.init(kEightBits ? 32 * kTransposingWarps : 1, kWarps);
    if constexpr (kEightBits) {
      for (auto& barrier : v_untransposed) barrier.init(1);
    }
    if constexpr (kTraits.features.loads_unseen_keys()) v_loaded.init();
    if constexpr (kTile.holds_bias != 0) {
      for (auto& pipeline : bias_pipelines) pipeline.init(1, kGroupThreads);
    }
    if constexpr (kTile.divides_columns != 0) {
      for (auto& barriers : peer_barriers) barriers.init();
    }
    queue.init(32 * (kWarps + kTransposingWarps) + (kEightBits ? 1 : 2) + kTile.holds_bias);
  }
};

template <KernelTraits kTraits, ForwardTile kTile>
struct ForwardProducer {
  const ForwardParams& p;
  ForwardShared<kTraits, kTile>& shared;

  IOATTN_DEVICE void run(int warp) const {
    if (warp == 0) schedule_and_load_queries();
    if constexpr (kTile.eight_bits == 0) {
      if (warp == 1 || warp == 2) load_keys_or_values(warp == 1);
    } else {
      if (warp == 1) load_keys_and_values();
      if (warp >= 2) transpose_values();
    }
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
      if constexpr (kTile.eight_bits == ForwardTile::kFloat8) work.scales = scales_of(work);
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
          origin.down(group * kGroupRows), state.full(), ptx::Eviction::first(), 0,
          range_of_block<kTile>(p.q.columns));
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
      for_each_step(work, of_keys, [&](int key, bool partial) {
        of_keys ? load_keys(work, origin, key, partial, state)
                : load_values(work, origin, key, state, state.full());
        state.advance();
      });
    });
  }

  IOATTN_DEVICE void load_keys_and_values() const {
    ptx::prefetch_map(&p.k.map);
    ptx::prefetch_map(&p.v.map);
    PipelineState k(shared.k_pipeline);
    PipelineState v(shared.v_pipeline);
    shared.queue.for_each_work_tile([&](const WorkTile& work) {
      const Origin keys = keys_in(p.k, work.sequence, work.head / p.group);
      const Origin values = keys_in(p.v, work.sequence, work.head / p.group);
      for_each_step(work, true, [&](int key, bool partial) {
        load_keys(work, keys, key, partial, k);
        load_values(work, values, key, v, shared.v_untransposed[v.stage()]);
        k.advance();
        v.advance();
      });
    });
  }

  IOATTN_DEVICE void transpose_values() const {
    convert_tiles(shared.queue, shared.v_untransposed, shared.v_pipeline,
                  [&](u32 stage) { shared.v[stage].template transpose<2, 2>(); });
  }

  [[nodiscard]] IOATTN_DEVICE TileScales scales_of(const WorkTile& work) const {
    if (work.sequence.visibility.keys == 0 || work.sequence.outside) return {1, 1};
    const auto of = [&](const rules::Broadcast& scales) {
      return scale_of_head(scales, work.sequence.number, work.head / p.group);
    };
    return {of(p.scales.q) * of(p.scales.k), of(p.scales.v)};
  }

  [[nodiscard]] IOATTN_DEVICE TileScales scales_of(const WorkTile& work, int key) const {
    const rules::Sequence& sequence = work.sequence;
    const int kv_head = work.head / p.group;
    return key < sequence.visibility.keys ? p.scales.of_tile(sequence, kv_head, key / kTile.keys)
                                          : TileScales{1, 1};
  }

  IOATTN_DEVICE void load_keys(const WorkTile& work, const Origin& origin, int key, bool partial,
                               const PipelineState<kTile.key_stages>& state) const {
    const rules::Span rows = rules::tile_span(work.tile, kTile.queries());
    const bool regular =
        p.prescale == 1 && work.sequence.visibility.sees_all(rows, {key, key + kTile.keys});
    StageMetadata<kTile.is_int8()> meta = {{.key = key, .masks = masks_for(regular, partial)}};
    if constexpr (kTile.is_int8()) meta.scales = scales_of(work, key);
    const u32 stage = state.producer_acquire();
    shared.stage_metadata[stage] = meta;
    shared.k[stage].template load<kTile.columns.keys>(origin.down(key), state.full(),
                                                      ptx::Eviction::normal(), 0,
                                                      range_of_block<kTile>(p.k.columns));
  }

  IOATTN_DEVICE void load_values(const WorkTile& work, const Origin& origin, int key,
                                 const PipelineState<kTile.value_stages()>& state,
                                 ptx::Barrier& done) const {
    const RowMarks marks =
        marks_of<kTraits.features, kTile.keys>(p.unseen, work.sequence, work.head / p.group, key);
    shared.v[state.producer_acquire()].template load<kTile.columns.values>(
        origin.down(key), marks, shared.v_loaded, done, ptx::Eviction::normal(), 0,
        range_of_block<kTile>(p.v.columns));
  }

  IOATTN_DEVICE void load_bias() const {
    ptx::prefetch_map(&p.bias.map);
    PipelineState place(shared.bias_pipelines[0]);
    shared.queue.for_each_work_tile([&](const WorkTile& work) {
      for_each_step(work, false, [&](int key, bool) {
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
  /// One of the producers `requests` the next work tile on its way.
  template <class Visit>
  IOATTN_DEVICE void for_each_step(const WorkTile& work, bool requests, Visit visit) const {
    int until_request = requests ? work.steps - 1 - lookahead(kTraits.features) : -1;
    if (requests && until_request < 0) shared.queue.request_next();
    bool any = false;
    scheduler().key_tiles(work).for_each([&](int tile, bool partial) {
      any = true;
      visit(tile * kTile.keys, partial);
      if (until_request-- == 0) shared.queue.request_next();
    });
    if (!any) visit(round_up(work.sequence.visibility.keys, int{kTile.keys}), false);
  }
};

}  // namespace ioattn::cuda::sm90
