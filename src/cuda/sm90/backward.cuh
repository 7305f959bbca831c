// The warp-specialised backward pass. A block keeps a tile of K and V, with dK and dV in registers,
// while the queries of the heads that share it stream past:
//
//   S^T = K Q^T     P^T = exp(scale S^T - lse)      dV += P^T dO
//   dP^T = V dO^T   dS^T = P^T (dP^T - delta)       dK += dS^T Q      dQ += dS K
//
//   Warp      Role             Work
//   0         producer         schedules work tiles, and loads K and V
//   1         producer         loads Q, dO, the statistics and the bias, and writes the metadata
//   2, 3      dQ store warps   each sends one consumer group's dQ to the accumulator
//   4 to 11   consumers        two groups run the MMAs and the epilogue
//
// One thread works in each of warps 0 to 3. A "full" barrier that TMA fills also awaits its bytes.
//
//   Pipeline              Full arrivals              Empty arrivals
//   queue                 1                          256 consumer threads + warps 1, 2 and 3
//   K                     1, + 1 for the peer's K    8 consumer warps
//   V, dO                 1                          8 consumer warps
//   Q, with metadata      1                          256 consumer threads + 2 dQ store warps
//   bias, per group       1                          128 consumer threads
//   dS exchange           8 consumer warps           8 warps, or 16 with divided keys
//   epilogue, per group   128 consumer threads       1 dQ store warp
//   dq_ready, per group   1 dQ store warp            unused
//
// Without a cluster, the groups ping-pong on named barriers 1 and 2, which count 256 threads.
//
// Transposed, P and dS are left operands as they lie in the registers. Only dQ, which sums over all
// of the work tile's keys, needs dS in shared memory. In the widest tile a group cannot hold 64
// whole rows of dK and dV. The groups then share 64 keys, and divide the scores' and the gradients'
// columns. A cluster of two blocks then shares the work tile, as dQ's sums over only 64 keys would
// be too many for the L2 cache. Wider heads leave no choice but those sums, and the cluster divides
// the columns instead; see peer_sum.cuh.
//
// These do not pay: prefetching into the L2 cache, a third stage for Q and dO, and computing dQ a
// step late. Subtracting delta within dP's MMA would gain about 2%, but needs a second format of
// the statistics.
#pragma once

#include "cuda/common/long_sums.cuh"
#include "cuda/sm90/backward_producer.cuh"
#include "cuda/sm90/backward_scores.cuh"
#include "cuda/sm90/dq_epilogue.cuh"

namespace ioattn::cuda::sm90 {

/// The group computes `kPanels` of dQ.
template <KernelTraits kTraits, BackwardTile kTile, int kPanels>
class BackwardConsumer {
 public:
  IOATTN_DEVICE BackwardConsumer(const BackwardParams& p, BackwardShared<kTraits, kTile>& shared,
                                 int warp)
      : p_(p),
        shared_(shared),
        warp_(warp),
        queue_(shared.queue),
        ping_pong_(group()),
        dq_epilogue_(p, shared, warp),
        k_(shared.k_pipeline),
        v_(shared.v_pipeline),
        q_(shared.q_pipeline),
        dout_(shared.dout_pipeline),
        exchange_(shared.exchange, shared.exchange_barriers),
        step_(p, shared, warp, group_query()) {}

  IOATTN_DEVICE void run() {
    for (int steps; (steps = ptx::broadcast(queue_.wait().steps)) >= 0; queue_.release()) {
      dk_.clear();
      dv_.clear();
      if (steps > 0) {
        mainloop(steps);
      } else {
        if (queue_.work().sequence.faulty()) {
          dk_.fill(ptx::nan());
          dv_.fill(ptx::nan());
        }
        store_gradients(queue_.work());
      }
    }
    epilogue_buffer().wait_until_empty();
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr bool kDropout = kTraits.features.dropout != 0;
  static constexpr bool kOwnKeys = !kTile.clustered();
  static constexpr int kQueries = kOwnKeys ? kTile.queries : kTile.queries / 2;
  static constexpr int kDkColumns = kOwnKeys ? kTraits.dim : kTile.width / 2;
  static constexpr int kDvColumns = kOwnKeys ? kTraits.v_dim : kTile.width / 2;
  // If dQ follows the next S, it waits less for the other group's dS. That pays only where dS takes
  // longest.
  static constexpr bool kDqLast = lse_timing(kTraits.features, kTile) == LseTiming::late;
  using QueryState = PipelineState<kTile.query_stages>;

  [[nodiscard]] IOATTN_DEVICE int group() const { return warp_ / kGroupWarps; }
  [[nodiscard]] IOATTN_DEVICE int group_key() const { return kOwnKeys ? group() * kGroupRows : 0; }
  [[nodiscard]] IOATTN_DEVICE int group_query() const { return kOwnKeys ? 0 : group() * kQueries; }
  [[nodiscard]] IOATTN_DEVICE int group_column() const {
    return kOwnKeys ? 0 : group() * kTile.width / 2;
  }
  [[nodiscard]] IOATTN_DEVICE int warp_key() const {
    return group_key() + warp_ % kGroupWarps * kWarpRows;
  }
  [[nodiscard]] IOATTN_DEVICE int first_key(const WorkTile& work) const {
    return first_key_of<kTile>(work) + warp_key();
  }
  IOATTN_DEVICE auto& epilogue_buffer() { return dq_epilogue_.acquire_buffer(); }

  IOATTN_DEVICE void store_gradients(const WorkTile& work) {
    const float gain = kDropout ? p_.dropout_gain : 1;
    const auto origin = [&](const MappedTensor& tensor) {
      return key_rows_in(tensor, work.sequence, work.head - p_.first_split).down(first_key(work));
    };
    if constexpr (kDropout) dv_.scale_rows({gain, gain});
    dk_.scale_rows({p_.scale * gain, p_.scale * gain});
    const int column = first_column_of_block<kTile>() + group_column();
    epilogue_buffer().store(dv_.template pack<kElement>(), origin(p_.dv), column);
    epilogue_buffer().store(dk_.template pack<kElement>(), origin(p_.dk), column);
  }

  IOATTN_DEVICE void mainloop(int steps) {
    k_.consumer_wait();
    v_.consumer_wait();
    if constexpr (kTile.has_third_panel()) {
      IOATTN_NO_UNROLL for (; steps > 0; --steps)
        step_in_three_turns();
      v_.consumer_release();
      k_.consumer_release();
      store_gradients(queue_.work());
    } else {
      first_step();
      repeat(steps - 1, [&] {
        if constexpr (kOwnKeys) {
          step_ping_pong();
        } else if constexpr (kTile.divides_columns != 0) {
          step_with_two_panels();
        } else {
          step_cooperative();
        }
        differentiate();
      });
      v_.consumer_release();
      last_step();
    }
  }

  template <class Step>
  IOATTN_DEVICE void repeat(int left, Step step) {
    SavedSums<kDkColumns> dk;
    SavedSums<kDvColumns> dv;
    sum_in_runs<kTraits, kTile.queries>(
        left,
        [&] {
          step();
          --left;
        },
        [&] {
          dk.save(dk_);
          dv.save(dv_);
        },
        [&] {
          dk.restore(dk_);
          dv.restore(dv_);
        });
  }

  IOATTN_DEVICE void first_step() {
    ping_pong_.sync();
    start_scores(q_);
    start_dp(q_);
    ping_pong_.arrive();
    fetch_bits(q_);
    differentiate();
  }

  /// Adds one tile's gradients, and starts the next tile's S and dP. The groups ping-pong on the
  /// tensor cores. dQ comes after dV and dK, which gives the other group time to deliver its dS.
  IOATTN_DEVICE void step_ping_pong() {
    const QueryMetadata meta = shared_.stage_metadata[q_.stage()];
    ping_pong_.sync();
    start_dv();
    start_dk();
    if constexpr (kDqLast) {
      finish_dv<1>();
      start_scores(q_.next());
      start_dq();
      ping_pong_.arrive();
      finish_dk<2>();
    } else {
      start_dq();
      finish_dv<2>();
      finish_dk<1>();
      start_scores(q_);
      ping_pong_.arrive();
    }
    fetch_bits(q_);
    wgmma_wait<kDqLast ? 0 : 1>(dq_);
    exchange_.release();
    add_dq<0>(meta);
    start_dp(q_);  // Only now are there registers for dP.
  }

  /// Takes a step for groups that share their keys, and so need each other's P and dS for every
  /// MMA.
  IOATTN_DEVICE void step_cooperative() {
    const QueryMetadata meta = shared_.stage_metadata[q_.stage()];
    const QueryState next = q_.next();
    exchange_.gather(warp_);
    start_dv();
    start_dk();
    finish_dv<1>();
    start_dq();
    start_scores(next);
    fetch_bits(next);
    finish_dk<3>();
    wgmma_wait<1>(dq_);
    exchange_.release();
    add_dq<0>(meta);
    start_dp(q_);
    add_dq<1>(meta);
  }

  /// This is step_cooperative() for a group that has two panels of dQ, and registers for one.
  IOATTN_DEVICE void step_with_two_panels() {
    const QueryMetadata meta = shared_.stage_metadata[q_.stage()];
    run_to_second_panel(meta);
    start_scores(q_);
    fetch_bits(q_);
    wgmma_wait<1>(dq_);
    exchange_.release();
    start_dp(q_);
    add_dq<1>(meta);
  }

  /// Only the MMA for the second panel of dQ is left in flight.
  IOATTN_DEVICE void run_to_second_panel(const QueryMetadata& meta) {
    exchange_.gather(warp_);
    start_dv();
    start_dq<0>();
    finish_dv<1>();
    start_dk();
    wgmma_wait<1>(dq_);
    add_dq<0>(meta);
    start_dq<1>();
    finish_dk<1>();
  }

  IOATTN_DEVICE void last_step() {
    const QueryMetadata meta = shared_.stage_metadata[q_.stage()];
    if constexpr (kTile.divides_columns != 0) {
      run_to_second_panel(meta);
    } else {
      ping_pong_.sync();
      if constexpr (!kOwnKeys) exchange_.gather(warp_);
      start_dv();
      start_dk();
      start_dq();
      ping_pong_.arrive();
      finish_dv<1 + kTile.blocks()>();
      finish_dk<kTile.blocks()>();
    }
    wgmma_wait<0>(dq_);
    k_.consumer_release();
    exchange_.release();
    // dK and dV go first, as dQ may have to wait in the epilogue buffer for its semaphore.
    store_gradients(queue_.work());
    if constexpr (kTile.divides_columns == 0) add_dq<0>(meta);
    if constexpr (kTile.clustered()) add_dq<1>(meta);
  }

  /// Beside three panels of dK, the registers hold only one tile of fp32 values at a time. So P is
  /// rounded before dP starts, and a group takes three turns on the tensor cores. None are left for
  /// long sums.
  IOATTN_DEVICE void step_in_three_turns() {
    ping_pong_.sync();
    start_scores(q_);
    ping_pong_.arrive();
    fetch_bits(q_);
    step_.weigh(q_.stage(), [&] { return present_tile(); });
    weights_ = step_.scores.template pack<kElement>();

    ping_pong_.sync();
    start_dp(q_);
    start_dv();
    ping_pong_.arrive();
    finish_dv<0>();
    step_.differentiate(q_.stage(), weights_);
    ds_ = step_.dp.template pack<kElement>();
    exchange_.write(weights_, ds_, warp_key(), group_query());

    const QueryMetadata meta = shared_.stage_metadata[q_.stage()];
    ping_pong_.sync();
    if constexpr (kPanels == 2) start_dq<0>();  // By the second group's turn, all of dS is there.
    start_dk();
    if constexpr (kPanels == 2) {
      wgmma_wait<1>(dq_);
      add_dq<0>(meta);
    }
    start_dq<kPanels - 1>();
    ping_pong_.arrive();
    finish_dk<1>();
    wgmma_wait<0>(dq_);
    exchange_.release();
    add_dq<kPanels - 1>(meta);
  }

  template <int kInner, class Result, class Left, class Right>
  IOATTN_DEVICE void multiply(Result& result, Left&& left, Right right, bool add) {
    const u32 zero = q_.changing_zero();
    if constexpr (requires { left.blocks; }) {
      start_mma<kElement, kInner>(result, left, right.afresh(zero), add);
    } else {
      start_mma<kElement, kInner>(result, left.afresh(zero), right.afresh(zero), add);
    }
  }

  IOATTN_DEVICE void start_scores(const QueryState& q) {
    multiply<kTraits.dim>(step_.scores, shared_.k[k_.stage()].rows(group_key()),
                          shared_.q[q.consumer_wait()].rows(group_query()), false);
  }

  IOATTN_DEVICE void start_dp(const QueryState& q) {
    step_.look_ahead(q.stage());
    const auto& dout = shared_.dout[dout_.consumer_wait()];
    multiply<kTraits.v_dim>(step_.dp, shared_.v.rows(group_key()), dout.rows(group_query()), false);
  }

  IOATTN_DEVICE void fetch_bits(const QueryState& q) {
    if constexpr (decltype(step_)::kFetchesBits) {
      const QueryMetadata& meta = shared_.stage_metadata[q.consumer_wait()];
      step_.fetch_bits(tile_of(meta), meta.masks);
    }
  }

  [[nodiscard]] IOATTN_DEVICE WarpTile<true> tile_of(const QueryMetadata& meta) const {
    const WorkTile& work = queue_.work();
    return {work.sequence, meta.head, meta.query + group_query(), first_key(work)};
  }

  [[nodiscard]] IOATTN_DEVICE WarpTile<true> present_tile() const {
    return tile_of(shared_.stage_metadata[q_.stage()]);
  }

  /// Turns S and dP into P and dS, rounds them, and passes them to the other groups.
  IOATTN_DEVICE void differentiate() {
    step_.differentiate(q_.stage(), [&] { return present_tile(); }, warp_);
    weights_ = step_.scores.template pack<kElement>();
    ds_ = step_.dp.template pack<kElement>();
    exchange_.write(weights_, ds_, warp_key(), group_query());
  }

  IOATTN_DEVICE void start_dv() {
    const auto dout = shared_.dout[dout_.stage()].columns(group_column());
    if constexpr (kOwnKeys) {
      multiply<kTile.queries>(dv_, weights_, dout, true);
    } else {
      multiply<kTile.queries>(dv_, exchange_.weights().rows(), dout, true);
    }
  }

  IOATTN_DEVICE void start_dk() {
    const auto q = shared_.q[q_.stage()].columns(group_column());
    if constexpr (kOwnKeys) {
      multiply<kTile.queries>(dk_, ds_, q, true);
    } else {
      multiply<kTile.queries>(dk_, exchange_.ds().rows(), q, true);
    }
  }

  template <int kPanel = 0>
  IOATTN_DEVICE void start_dq() {
    if constexpr (kOwnKeys && kPanel == 0) exchange_.gather(warp_);
    const DqPart<kTile> part = {group()};
    const int column = kTile.divides_columns != 0 ? group_column() : part.column();
    multiply<kTile.keys()>(dq_, exchange_.ds().columns(part.row(0)),
                           shared_.k[k_.stage()].columns(column + kPanel * kPanelColumns), false);
    if constexpr (kTile.divides_keys()) {
      multiply<kTile.keys()>(dq_, exchange_.wait_for_peer_ds().columns(),
                             shared_.peer_k.at[0].columns(group() * kPanelColumns), true);
    }
  }

  template <int kSubtile>
  IOATTN_DEVICE void add_dq(const QueryMetadata& meta) {
    dq_epilogue_.template add<kSubtile>(dq_, meta, queue_.work());
  }

  template <int kPending>
  IOATTN_DEVICE void finish_dv() {
    wgmma_wait<kPending>(dv_);
    if constexpr (kOwnKeys) fence_operand(weights_);
    dout_.consumer_release();
  }

  template <int kPending>
  IOATTN_DEVICE void finish_dk() {
    wgmma_wait<kPending>(dk_);
    if constexpr (kOwnKeys) fence_operand(ds_);
    q_.consumer_release_thread();
  }

  const BackwardParams& p_;
  BackwardShared<kTraits, kTile>& shared_;
  int warp_;
  BackwardShared<kTraits, kTile>::Queue::Reader queue_;
  PingPong<kTile.kGroups, kOwnKeys> ping_pong_;
  DqEpilogue<kTraits, kTile> dq_epilogue_;
  PipelineState<kTile.key_stages> k_;
  PipelineState<1> v_;
  QueryState q_;
  PipelineState<kTile.dout_stages> dout_;
  Exchange<kTile> exchange_;

  StepScores<kTraits, kTile, kQueries> step_;
  Packed<kQueries> weights_;
  Packed<kQueries> ds_;
  Accumulator<kPanelColumns> dq_;
  Accumulator<kDkColumns> dk_;
  Accumulator<kDvColumns> dv_;
};

template <KernelTraits kTraits, BackwardTile kTile>
IOATTN_DEVICE void backward(const BackwardParams& p) {
  auto& shared = ptx::shared_memory<BackwardShared<kTraits, kTile>>();
  clear_padding<kTile>(shared.k, shared.v, shared.q, shared.dout);
  const auto produce = [&](int warp) {
    const BackwardProducer<kTraits, kTile> producer = {p, shared};
    if (warp == 0) producer.schedule_and_load_keys();
    if (warp == 1) producer.load_queries();
    if (warp >= 2) DqStoreWarp<kTraits, kTile>(p.query_tiles, shared, warp - 2).run();
  };
  const auto consume = [&](int warp) {
    if constexpr (kTile.has_third_panel()) {
      if (warp >= kGroupWarps) return BackwardConsumer<kTraits, kTile, 2>(p, shared, warp).run();
    }
    BackwardConsumer<kTraits, kTile, 1>(p, shared, warp).run();
  };
  constexpr Roles kRoles = {.groups = kTile.kGroups,
                            .clustered = kTile.clustered(),
                            .roomy_producers = kTile.divides_columns != 0 &&
                                               kTraits.features.dropout == 0 &&
                                               !kTraits.features.changes_scores()};
  run_warp_specialized<kRoles>(shared, produce, consume);
}

}  // namespace ioattn::cuda::sm90
