// The mainloop of the forward and prefill kernels. Each consumer warp group keeps 64 rows and their
// output in registers while K and V stream past.
//
// A step starts S = Q K^T for one tile of keys together with O += P V for the tile before, and
// computes the softmax of S while the second MMA runs. The overlap carries on from one work tile to
// the next, so the tensor cores never drain between them. Taking some of the exponentials by a
// polynomial does not pay. Group g awaits its ping-pong turn at named barrier 1 + g, which counts
// 256 threads. In a cluster, the peer's part of S arrives in the warp's epilogue buffer.
//
// The kernels differ in what a warp's rows are, and say so by a class `Band`:
//
//   weigh(work, metadata, scores, wait, softmax)   turns products into weights; it calls wait()
//                                                  before it touches them, and then softmax()
//   scale_log2(work)                               the scale of the x that softmax() takes
//   sit_out_step()                                 lets a step pass in which the group sees nothing
//   close(work, softmax)                           stores the statistics, and returns some `ends`
//   store(work, ends, out)                         stores the output
#pragma once

#include "cuda/common/long_sums.cuh"
#include "cuda/sm90/peer_sum.cuh"
#include "cuda/sm90/tile.cuh"
#include "cuda/sm90/work_queue.cuh"

namespace ioattn::cuda::sm90 {

/// This stage metadata travels with a tile of K, so that the consumer warps need not know which
/// tiles are visited.
struct alignas(8) KeyMetadata {
  int key;
  int masks;  ///< It holds flags of type Masks, and is not 0 if the scores need the prescale.
};

/// Lets `idle` steps pass, in which the group sees nothing, and takes them off `steps_left`.
IOATTN_DEVICE void sit_out(int idle, int& steps_left, auto& k, auto& v, const auto& ping_pong,
                           auto& band) {
  IOATTN_NO_UNROLL for (; idle > 0; --idle, --steps_left) {
    k.consumer_wait();
    ping_pong.sync();
    ping_pong.arrive();
    k.consumer_release_thread();
    band.sit_out_step();
    v.consumer_wait();
    v.consumer_release();
  }
}

/// Starts out += weights * v, over the first columns of `v`, in a block of `kThreads`.
template <Element kElement, int kThreads, int kColumns, int kKeys, class Values>
IOATTN_DEVICE void start_output_mma(Accumulator<kColumns>& out, Packed<kKeys>& weights,
                                    const Values& v) {
  // ptxas wants one MMA's operands to fit the registers that a thread has at its launch.
  if constexpr (kThreads > 3 * kGroupThreads && kColumns > 128) {
    start_split_mma<kElement, 128>(out, weights, v.columns(), v.columns(128));
  } else {
    start_mma<kElement, kKeys>(out, weights, v.columns(), true);
  }
}

template <KernelTraits kTraits, ForwardTile kTile, class Shared, class Band>
class ForwardConsumer {
 public:
  IOATTN_DEVICE ForwardConsumer(Shared& shared, Band& band, int warp)
      : shared_(shared),
        band_(band),
        warp_(warp),
        queue_(shared.queue),
        ping_pong_(group()),
        q_(shared.q_pipelines[group()]),
        k_(shared.k_pipeline),
        v_(shared.v_pipeline),
        peer_sum_(shared.epilogue_buffers[warp].bytes(), shared.peer_barriers[group()]) {}

  IOATTN_DEVICE void run() {
    while (take_work_tile()) {
      if (skip_idle_steps()) mainloop();
    }
  }

 private:
  using QueueReader = decltype(Shared::queue)::Reader;
  static constexpr Features kOn = kTraits.features;
  // Without ping-pong, a group finds the maxima while it would wait for its own MMA anyway.
  static constexpr bool kKeepsMax = kTile.ping_pong != 0 && kOn.max_scores == 0;

  [[nodiscard]] IOATTN_DEVICE int group() const { return warp_ / kGroupWarps; }

  [[nodiscard]] IOATTN_DEVICE float scale_log2() const { return band_.scale_log2(queue_.work()); }

  IOATTN_DEVICE bool take_work_tile() {
    steps_left_ = ptx::broadcast(queue_.wait().steps);
    return steps_left_ >= 0;
  }

  [[nodiscard]] IOATTN_DEVICE int idle_steps() const {
    return ptx::broadcast(queue_.work().idle_steps[group()]);
  }

  /// Sits out the work tile's idle steps, and tells whether any others are left.
  IOATTN_DEVICE bool skip_idle_steps() {
    q_.consumer_wait();
    sit_out(idle_steps(), steps_left_, k_, v_, ping_pong_, band_);
    if (steps_left_ > 0) return true;
    q_.consumer_release();
    queue_.release();
    return false;
  }

  /// Runs work tiles from the present one on, until there is none or one has steps to sit out.
  IOATTN_DEVICE void mainloop() {
    start_scores();
    ping_pong_.arrive();
    weigh_scores<0, true>();
    weights_ = scores_.template pack<kTraits.element>();
    out_.clear();

    while (true) {
      SavedOutput<kTraits.element, kTraits.v_dim> saved;
      sum_in_runs<kTraits, kTile.keys>(
          steps_left_, [&] { step(); }, [&] { saved.save(out_, softmax_); },
          [&] { saved.restore(out_, softmax_, scale_log2()); });
      QueueReader finished = queue_;
      queue_.advance();
      if (!take_work_tile() || idle_steps() > 0) return last_epilogue(finished);
      q_.consumer_wait();
      start_scores();
      start_output();
      ping_pong_.arrive();
      const auto ends = finish_softmax(finished);
      weigh_scores<1, true>();
      finish_output();
      weights_ = scores_.template pack<kTraits.element>();
      band_.store(finished.work(), ends, out_);
      finished.release();
      out_.clear();
    }
  }

  IOATTN_DEVICE void step() {
    start_scores();
    start_output();
    ping_pong_.arrive();
    weigh_scores<1, false>();
    finish_output();
    weights_ = scores_.template pack<kTraits.element>();
    if (needs_rescale_) softmax_.rescale(out_);
  }

  IOATTN_DEVICE void start_scores() {
    if constexpr (kTile.divides_columns != 0) {
      shared_.epilogue_buffers[warp_].wait_until_empty();
      peer_sum_.open();
    }
    const u32 stage = k_.consumer_wait();
    meta_ = shared_.stage_metadata[stage];
    ping_pong_.sync();
    start_mma<kTraits.element, kTraits.dim>(
        scores_, shared_.q[group()][q_.stage()].rows().afresh(k_.changing_zero()),
        shared_.k[stage].rows(), false);
  }

  template <int kPending, bool kFirst>
  IOATTN_DEVICE void weigh_scores() {
    const auto wait = [&] {
      // Three groups have no registers for a bias until the last weights are free.
      wgmma_wait<(kTile.groups == 3 && kOn.bias != 0 ? 0 : kPending)>(scores_);
      k_.consumer_release_thread();
      if (--steps_left_ == 0) q_.consumer_release();
      if constexpr (kTile.divides_columns != 0) peer_sum_.add(scores_);
    };
    band_.weigh(queue_.work(), meta_, scores_, wait, [&] {
      needs_rescale_ = kFirst || !kKeepsMax || !softmax_.try_keep_max(scores_, scale_log2());
      if (needs_rescale_)
        softmax_.template update_max<!kFirst && kOn.max_scores == 0>(scores_, scale_log2());
      softmax_.exponentiate(scores_, scale_log2());
    });
  }

  IOATTN_DEVICE void start_output() {
    start_output_mma<kTraits.element, Shared::kThreads>(out_, weights_,
                                                        shared_.v[v_.consumer_wait()]);
  }

  IOATTN_DEVICE void finish_output() {
    wgmma_wait<0>(out_, weights_);
    v_.consumer_release();
  }

  /// Starts the softmax afresh.
  IOATTN_DEVICE auto finish_softmax(const QueueReader& finished) {
    const auto ends = band_.close(finished.work(), softmax_);
    softmax_ = {};
    return ends;
  }

  IOATTN_DEVICE void last_epilogue(QueueReader& finished) {
    start_output();
    const auto ends = finish_softmax(finished);
    finish_output();
    band_.store(finished.work(), ends, out_);
    finished.release();
  }

  Shared& shared_;
  Band& band_;
  int warp_;
  QueueReader queue_;
  PingPong<kTile.groups, kTile.ping_pong != 0> ping_pong_;
  PipelineState<kTile.query_stages> q_;
  PipelineState<kTile.key_stages> k_;
  PipelineState<kTile.key_stages> v_;
  PeerSum<kTile.keys> peer_sum_;

  int steps_left_;
  KeyMetadata meta_;
  bool needs_rescale_;
  OnlineSoftmax<kTraits.element> softmax_;
  Accumulator<kTile.keys> scores_;
  Packed<kTile.keys> weights_;
  Accumulator<kTraits.v_dim> out_;
};

}  // namespace ioattn::cuda::sm90
