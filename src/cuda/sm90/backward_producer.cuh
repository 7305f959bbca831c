// The producers, which fill the backward kernel's shared memory.
#pragma once

#include "cuda/sm90/backward_shared.cuh"

namespace ioattn::cuda::sm90 {

template <KernelTraits kTraits, BackwardTile kTile>
struct BackwardProducer {
  static constexpr Features kOn = kTraits.features;

  const BackwardParams& p;
  BackwardShared<kTraits, kTile>& shared;

  IOATTN_DEVICE void schedule_and_load_keys() const {
    const auto plan = [&](const rules::Tiling::Place& place, BackwardWorkTile& work) {
      work.tile = scheduler().tile_at(place);
      work.share = scheduler().share_of(place, work.tile);
      work.steps = count_steps(work);
    };
    PipelineState k(shared.k_pipeline);
    PipelineState v(shared.v_pipeline);
    shared.queue.schedule_all(p.schedule, p.sequences, scheduler().heavy(), plan,
                              [&](const BackwardWorkTile& work) {
                                if (work.steps == 0) return;
                                load_keys(work, k, v);
                                k.advance();
                                v.advance();
                              });
  }

  IOATTN_DEVICE void load_keys(const BackwardWorkTile& work,
                               const PipelineState<kTile.key_stages>& k,
                               const PipelineState<1>& v) const {
    const int kv_head = work.share.kv_head;
    const Origin keys = keys_in(p.k, work.sequence, kv_head);
    const Origin values = keys_in(p.v, work.sequence, kv_head);
    const int first_of_work = work.tile * kTile.work_tile_keys();
    const RowMarks all =
        marks_of<kOn, kTile.work_tile_keys()>(p.unseen, work.sequence, kv_head, first_of_work);
    const auto marks = [&](int key) { return all.from_row(key - first_of_work); };
    const int first = first_key_of<kTile>(work);
    const auto once = ptx::Eviction::first();
    LoadBarrier& own = shared.keys_loaded;
    v.producer_acquire();
    shared.v.template load<kTile.columns.values>(values.down(first), marks(first), own, v.full(),
                                                 once, 0, range_of_block<kTile>(p.v.columns));
    shared.k[k.producer_acquire()].template load<kTile.columns.keys>(
        keys.down(first), marks(first), own, k.full(), once, 0, range_of_block<kTile>(p.k.columns));
    if constexpr (kTile.divides_keys()) {
      const int rank = ptx::rank_in_cluster();
      const int others = first_key_of<kTile>(work, rank ^ 1);
      shared.peer_k.at[0].load(keys.down(others), marks(others), own, k.full(), once, 0,
                               {rank * kTile.width / 2});
    }
  }

  /// Tells whether all of a work tile's heads visit the same tiles.
  [[nodiscard]] IOATTN_DEVICE bool heads_agree() const {
    return !kOn.skips_cells() || p.by_key.same_for_all_heads();
  }

  [[nodiscard]] IOATTN_DEVICE int count_steps(const BackwardWorkTile& work) const {
    const int first = work.share.first_head;
    if (heads_agree()) return scheduler().query_tiles(work, first).count() * p.group;
    int steps = 0;
    IOATTN_NO_UNROLL for (int head = first; head < first + p.group; ++head)
      steps += scheduler().query_tiles(work, head).count();
    return steps;
  }

  /// Calls visit(head, tile, whether a mask hides some of it). Tiles go last to first, each for all
  /// heads: under a causal mask the work tiles of a KV head then all read the same queries in the
  /// same order.
  template <class Visit>
  IOATTN_DEVICE void for_each_step(const BackwardWorkTile& work, Visit visit) const {
    const int head_interleave = heads_agree() ? p.group : 1;
    IOATTN_NO_UNROLL for (int first = work.share.first_head;
                          first < work.share.first_head + p.group; first += head_interleave) {
      scheduler().query_tiles(work, first).for_each([&](int tile, bool partial) {
        IOATTN_NO_UNROLL for (int head = first; head < first + head_interleave; ++head)
          visit(head, tile, partial);
      });
    }
  }

  IOATTN_DEVICE void load_queries() const {
    PipelineState q(shared.q_pipeline);
    PipelineState dout(shared.dout_pipeline);
    PipelineState bias(shared.bias_pipelines[0]);
    shared.queue.for_each_work_tile([&](const BackwardWorkTile& work) {
      if (work.steps == 0) return shared.queue.request_next();
      int until_request = max(work.steps - lookahead(kOn), 0);
      for_each_step(work, [&](int head, int tile, bool partial) {
        if (until_request-- == 0) shared.queue.request_next();
        load_step(work, metadata_for(work, head, tile, partial), q, dout);
        q.advance();
        dout.advance();
        if constexpr (kTile.holds_bias != 0) {
          load_bias({work.sequence, head, tile * kTile.queries, first_key_of<kTile>(work)}, bias);
          bias.advance();
        }
      });
    });
  }

  IOATTN_DEVICE void load_bias(WarpTile<false> at, const PipelineState<1>& place) const {
    for (int group = 0; group < kTile.kGroups; ++group, at.key += kGroupRows) {
      const PipelineState state = place.in(shared.bias_pipelines[group]);
      state.producer_acquire();
      shared.bias.at[group].load(p.bias, at, state.full());
    }
  }

  [[nodiscard]] IOATTN_DEVICE QueryMetadata metadata_for(const BackwardWorkTile& work, int head,
                                                         int tile, bool partial) const {
    const rules::Visibility& visibility = work.sequence.visibility;
    const rules::Span rows = rules::tile_span(tile, kTile.queries);
    const int key = first_key_of<kTile>(work);
    const bool regular = backward_sees_all<kOn>(visibility, rows, {key, key + kTile.keys()});
    return {.query = rows.begin,
            .head = head,
            .masks = masks_for(regular, partial),
            .dq = dq_metadata_for(work, head, tile)};
  }

  [[nodiscard]] IOATTN_DEVICE DqMetadata dq_metadata_for(const BackwardWorkTile& work, int head,
                                                         int tile) const {
    const QueryTiles& tiles = p.query_tiles;
    const int index = scheduler().index_of(work, head, tile);
    if (tiles.dq_semaphores == nullptr) return {.index = index};
    const int earlier = scheduler().earlier_key_tiles(work, head, tile).count();
    // The test that is known at compile time saves registers.
    const bool reduces_in_kernel = kOn.mask_mod == 0 && tiles.reduces_in_kernel;
    const int later =
        reduces_in_kernel ? scheduler().key_tiles(work, head, tile).count() - earlier - 1 : -1;
    return {.index = index,
            .wait_count = tiles.ordered || later == 0 ? earlier : min(earlier, 1),
            .release_now = tiles.release_every_step || earlier == 0 || later <= 2,
            .is_first = reduces_in_kernel && earlier == 0,
            .is_last = later == 0};
  }

  IOATTN_DEVICE void load_step(const WorkTile& work, const QueryMetadata& meta,
                               const PipelineState<kTile.query_stages>& q,
                               const PipelineState<kTile.dout_stages>& dout) const {
    const Origin queries = queries_in(p.q, work.sequence, meta.head).down(meta.query);
    const Origin gradients = queries_in(p.dout, work.sequence, meta.head).down(meta.query);
    const auto eviction = meta.dq.is_last != 0 ? ptx::Eviction::first() : ptx::Eviction::normal();
    const RowMarks marks =
        kOn.guards != 0 ? p.query_tiles.marks_of(meta.dq.index, kTile.queries) : RowMarks{};
    LoadBarrier& own = shared.queries_loaded;
    const u32 stage = q.producer_acquire();
    shared.stage_metadata[stage] = meta;
    shared.q[stage].template load<kTile.columns.keys>(queries, marks, own, q.full(), eviction,
                                                      sizeof(shared.statistics[0]),
                                                      range_of_block<kTile>(p.q.columns));
    ptx::tma_load(ptx::shared_address(&shared.statistics[stage]), &p.statistics,
                  {{0, meta.dq.index, 0, 0}}, q.full());
    shared.dout[dout.producer_acquire()].template load<kTile.columns.values>(
        gradients, marks, own, dout.full(), eviction, 0, range_of_block<kTile>(p.dout.columns));
  }

  [[nodiscard]] IOATTN_DEVICE auto scheduler() const {
    return BackwardScheduler<kOn, kTile.queries, kTile.work_tile_keys()>(p);
  }
};

}  // namespace ioattn::cuda::sm90
