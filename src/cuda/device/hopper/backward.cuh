// The backward pass. A block keeps a tile of K and V, with dK and dV in registers, while the
// queries of every head in the group stream past:
//
//   S^T = K Q^T     P^T = exp(scale S^T - lse)      dV += P^T dO
//   dP^T = V dO^T   dS^T = P^T (dP^T - delta)       dK += dS^T Q      dQ += dS K
//
// Transposed, P and dS are left operands as they lie in the registers. Only dQ, which sums over
// both groups' keys, needs dS in shared memory. Above dim 128 a group cannot hold 64 whole rows of
// dK and dV; the groups then share 64 keys, and divide the scores' and the gradients' columns.
#pragma once

#include "cuda/device/gradient.cuh"
#include "cuda/device/hopper/dq_adder.cuh"

namespace ioattn::cuda::hopper {

template <Operands kOps, BackwardTile kTile, bool kOrdered>
class BackwardWarp {
 public:
  IOATTN_DEVICE BackwardWarp(const BackwardParams& p, BackwardShared<kOps, kTile>& shared, int warp)
      : p_(p),
        shared_(shared),
        warp_(warp),
        jobs_(shared.queue),
        turns_(group()),
        dq_adder_(p.query_tiles, warp),
        k_(shared.k_ring),
        v_(shared.v_ring),
        q_(shared.q_ring),
        exchange_(shared.exchange_ring),
        bias_(shared.bias_rings[group()]) {
    if constexpr (kDropout) seed_ = uniform_key(p.dropout);
  }

  IOATTN_DEVICE void run() {
    for (int steps; (steps = ptx::broadcast(jobs_.wait().steps)) >= 0; jobs_.release()) {
      dk_.clear();
      dv_.clear();
      if (steps > 0) sweep_queries(steps);
      store_gradients(jobs_.job());
      dq_adder_.end_turn();
    }
    outbox().wait_until_empty();
  }

 private:
  static constexpr Element kElement = kOps.element;
  static constexpr Features kOn = kOps.features;
  static constexpr bool kDropout = kOn.dropout != 0;
  static constexpr bool kOwnKeys = kTile.splits_keys();
  static constexpr int kQueries = kOwnKeys ? kTile.queries : kTile.queries / 2;
  using QueryCursor = Cursor<kTile.query_stages>;

  [[nodiscard]] IOATTN_DEVICE int group() const { return warp_ / kGroupWarps; }
  [[nodiscard]] IOATTN_DEVICE int group_key() const { return kOwnKeys ? group() * kGroupRows : 0; }
  [[nodiscard]] IOATTN_DEVICE int group_query() const { return kOwnKeys ? 0 : group() * kQueries; }
  [[nodiscard]] IOATTN_DEVICE int group_column() const {
    return kOwnKeys ? 0 : group() * kTile.width / 2;
  }
  [[nodiscard]] IOATTN_DEVICE int warp_key() const {
    return group_key() + warp_ % kGroupWarps * kWarpRows;
  }
  [[nodiscard]] IOATTN_DEVICE int first_key(const Job& job) const {
    return job.tile * kTile.keys + warp_key();
  }
  IOATTN_DEVICE auto& outbox() { return shared_.outboxes[warp_]; }
  IOATTN_DEVICE auto& shared_ds() { return shared_.exchange[exchange_.stage()]; }
  IOATTN_DEVICE auto& shared_weights() { return shared_.exchange[1]; }

  IOATTN_DEVICE void store_gradients(const Job& job) {
    const float gain = kDropout ? p_.dropout_gain : 1;
    const auto store = [&](const auto& gradient, const MappedTensor& tensor) {
      const Origin origin = key_rows_in(tensor, job.sequence, job.head).down(first_key(job));
      outbox().store(gradient.template pack<kElement>(), origin, group_column());
    };
    if constexpr (kDropout) dv_.scale_rows({gain, gain});
    dk_.scale_rows({p_.scale * gain, p_.scale * gain});
    store(dv_, p_.dv);
    store(dk_, p_.dk);
  }

  IOATTN_DEVICE void sweep_queries(int steps) {
    k_.wait_full();
    v_.wait_full();
    turns_.take();
    start_scores(q_);
    start_dp(q_);
    turns_.pass();
    draw_dropout(q_);
    differentiate(steps == 1);
    IOATTN_NO_UNROLL for (int left = steps - 1; left > 0; --left) {
      if constexpr (kOwnKeys) {
        step_in_turn();
      } else {
        step_together();
      }
      differentiate(left == 1);
    }
    last_step();
  }

  /// Adds one tile's gradients, and starts the next tile's S and dP. The groups alternate on the
  /// tensor cores. dQ comes after dV and dK, which gives the other group time to deliver its dS.
  IOATTN_DEVICE void step_in_turn() {
    const QueryNote note = shared_.notes[q_.stage()];
    turns_.take();
    start_dv();
    start_dk();
    start_dq();
    finish_dv<2>();
    finish_dk<1>();
    start_scores(q_);
    turns_.pass();
    draw_dropout(q_);
    finish_products<1>(dq_);
    exchange_.release();
    dq_adder_.add(dq_, note, outbox());
    start_dp(q_);  // Only now are there registers for it.
  }

  /// The same for groups that share their keys, and so need each other's P and dS for everything.
  IOATTN_DEVICE void step_together() {
    const QueryNote note = shared_.notes[q_.stage()];
    QueryCursor next = q_;
    next.advance();
    start_dq();
    start_dv();
    start_dk();
    draw_dropout(next);
    finish_products<2>(dq_);
    dq_adder_.add(dq_, note, outbox());
    start_scores(next);
    finish_dv<2>();
    finish_dk<1>();
    exchange_.release();
    start_dp(q_);
  }

  IOATTN_DEVICE void last_step() {
    const QueryNote note = shared_.notes[q_.stage()];
    turns_.take();
    if constexpr (!kOwnKeys) exchange_.wait_full();
    start_dv();
    start_dk();
    start_dq();
    turns_.pass();
    finish_dv<2>();
    finish_dk<1>();
    finish_products<0>(dq_);
    k_.release();
    exchange_.release();
    dq_adder_.add(dq_, note, outbox());
  }

  IOATTN_DEVICE void start_scores(const QueryCursor& q) {
    // With one stage of K, ptxas would keep its descriptors for good, and then spill them.
    const int first = kTile.holds_bias != 0 ? ptx::broadcast(group_key()) : group_key();
    start_product<kElement, kOps.dim>(scores_, shared_.k[k_.stage()].rows(first),
                                      shared_.q[q.wait_full()].rows(group_query()), false);
  }

  IOATTN_DEVICE void start_dp(const QueryCursor& q) {
    // Read any later, these hold up the product's instructions, which costs 2% at dim 64.
    masks_ = shared_.notes[q.stage()].masks;
    huge_ = shared_.statistics[q.stage()].huge;
    const auto& dout = shared_.dout[q.in(shared_.dout_ring).wait_full()];
    start_product<kElement, kOps.v_dim>(dp_, shared_.v.rows(group_key()), dout.rows(group_query()),
                                        false);
  }

  IOATTN_DEVICE void draw_dropout(const QueryCursor& q) {
    if constexpr (kDropout) kept_.draw(p_.dropout, seed_, tile_of(shared_.notes[q.wait_full()]));
  }

  [[nodiscard]] IOATTN_DEVICE WarpTile<true> tile_of(const QueryNote& note) const {
    const Job& job = jobs_.job();
    return {job.sequence, note.head, note.query + group_query(), first_key(job)};
  }

  /// From S and dP to P and dS.
  IOATTN_DEVICE void differentiate(bool last) {
    const QueryNote& note = shared_.notes[q_.stage()];
    const ScoreChanges<kElement, kOn, true> changes(p_.scores, p_.sequences.positions,
                                                    tile_of(note));
    const bool masked = ptx::any_lane(masks_ != 0);
    const bool huge = ptx::any_lane(huge_ != 0);
    const ScoreGradient<kOps, kQueries, kTile.queries> gradient = {shared_.statistics[q_.stage()],
                                                                   group_query()};
    const auto finish_dp = [&] {
      finish_products<0>(dp_);
      if (last) v_.release();
    };

    finish_products<1>(scores_);
    if constexpr (kOn.softcap != 0) {
      changes.squash(scores_);
      finish_dp();
      gradient.pass_cap(scores_, dp_, kept_);
    }
    add_to_scores<kTile.holds_bias != 0, true>(scores_, changes, shared_.bias, bias_, warp_);
    gradient.subtract_lse(scores_, p_, huge, [&] { return note.index; });
    if (masked)
      find_visible<kOn, kQueries>(p_.by_key, tile_of(note), note.masks).hide_others(scores_);
    gradient.exponentiate(scores_);
    if constexpr (kOn.softcap == 0) finish_dp();
    gradient.finish(scores_, dp_, kept_);
    publish();
  }

  /// Rounds P and dS, and hands the other group what it needs of them.
  IOATTN_DEVICE void publish() {
    weights_ = scores_.template pack<kElement>();
    ds_ = dp_.template pack<kElement>();

    exchange_.wait_free();
    shared_ds().write(ds_, warp_key(), group_query());
    if constexpr (!kOwnKeys) shared_weights().write(weights_, warp_key(), group_query());
    ptx::fence_shared_for_async();
    ptx::sync_warp();
    if (ptx::elect()) exchange_.full().arrive();
  }

  IOATTN_DEVICE void start_dv() {
    const auto dout = shared_.dout[q_.stage()].columns(group_column());
    if constexpr (kOwnKeys) {
      start_product<kElement, kTile.queries>(dv_, weights_, dout, true);
    } else {
      start_product<kElement, kTile.queries>(dv_, shared_weights().rows(), dout, true);
    }
  }

  IOATTN_DEVICE void start_dk() {
    const auto q = shared_.q[q_.stage()].columns(group_column());
    if constexpr (kOwnKeys) {
      start_product<kElement, kTile.queries>(dk_, ds_, q, true);
    } else {
      start_product<kElement, kTile.queries>(dk_, shared_ds().rows(), q, true);
    }
  }

  IOATTN_DEVICE void start_dq() {
    exchange_.wait_full();
    start_product<kElement, kTile.keys>(dq_, shared_ds().columns(kTile.dq_row(group())),
                                        shared_.k[k_.stage()].columns(kTile.dq_column(group())),
                                        false);
  }

  template <int kPending>
  IOATTN_DEVICE void finish_dv() {
    finish_products<kPending>(dv_);
    if constexpr (kOwnKeys) pin(weights_);
    q_.in(shared_.dout_ring).release();
  }

  template <int kPending>
  IOATTN_DEVICE void finish_dk() {
    finish_products<kPending>(dk_);
    if constexpr (kOwnKeys) pin(ds_);
    q_.release_thread();
  }

  const BackwardParams& p_;
  BackwardShared<kOps, kTile>& shared_;
  int warp_;
  JobQueue<BackwardJob>::Reader jobs_;
  Turns<kTile.kGroups, kOwnKeys> turns_;
  DqAdder<kTile, kOrdered> dq_adder_;
  Cursor<kTile.key_stages> k_;
  Cursor<1> v_;
  QueryCursor q_;
  Cursor<BackwardShared<kOps, kTile>::kExchangeStages> exchange_;
  Cursor<1> bias_;

  int masks_;
  int huge_;
  rules::DropoutKey seed_;
  Kept<kQueries, true> kept_;
  Accumulator<kQueries> scores_;
  Accumulator<kQueries> dp_;
  Packed<kQueries> weights_;
  Packed<kQueries> ds_;
  Accumulator<kTile.dq_columns()> dq_;
  Accumulator<kOwnKeys ? kOps.dim : kTile.width / 2> dk_;
  Accumulator<kOwnKeys ? kOps.v_dim : kTile.width / 2> dv_;
};

template <Operands kOps, BackwardTile kTile, bool kOrdered>
IOATTN_DEVICE void backward(const BackwardParams& p) {
  auto& shared = ptx::shared_memory<BackwardShared<kOps, kTile>>();
  run_roles<kTile.kGroups>(
      shared, [&](int warp) { BackwardLoader<kOps, kTile, kOrdered>{p, shared}.run(warp); },
      [&](int warp) { BackwardWarp<kOps, kTile, kOrdered>(p, shared, warp).run(); });
}

}  // namespace ioattn::cuda::hopper
