// The consumers for a latent cache, whose values are its keys' first channels. One load of a tile
// serves both products. Its first v_dim channels come through V's pipeline, and the rest through
// K's. Two groups take the same 64 rows, as one has registers for only half of the output:
//
//   the leader     S = Q [V K]^T, the softmax, and O += P K for the second half of the output
//   the follower   O += P V for the first half
//
// The follower is a step late, so that its MMA runs under the leader's next softmax:
//
//   tensor cores   P(j) K(j)   Q K(j+1)^T   Q V(j+1)^T   P(j) V(j)       P(j+1) K(j+1)
//   leader                                               softmax(j+1)
//
// Only two tiles fit into shared memory, so the loaders must refill a stage in half a step. With
// more than 64 rows, two blocks of a cluster each load half of a tile for both, and fetch it into
// the L2 cache beforehand. A lone block is bound by memory, and its follower does not wait.
//
// A leader's warp relays P and its rows' corrections to the follower's warp of the same rows, and
// in the end what closes those rows. The relay's barriers each count one group's 128 threads. The
// follower awaits its turn on the tensor cores at named barrier 1, and releases the relay only
// then, so the leader is never two turns ahead. K's stages are released by the leader alone, and
// V's by the follower.
#pragma once

#include "cuda/decode/epilogue.cuh"
#include "cuda/prefill/shared.cuh"

namespace ioattn::cuda::prefill {

/// Holds one warp's end of the relay. Whichever warp has it also has its epilogue buffer.
template <KernelTraits kTraits, Tile kTile>
class Relay {
 public:
  IOATTN_DEVICE Relay(Shared<kTraits, kTile>& shared, int warp)
      : state(shared.relay_pipeline), shared_(shared), warp_(warp) {}

  /// Returns the thread's value number `i` in the buffer.
  template <class T>
  [[nodiscard]] IOATTN_DEVICE T& own(int i = 0) const {
    return reinterpret_cast<T*>(shared_.epilogue_buffers[warp_].bytes())[32 * i + ptx::lane()];
  }

  [[nodiscard]] IOATTN_DEVICE ptx::Float2& corrections() const {
    return shared_.corrections[warp_][thread_row(0)];
  }

  IOATTN_DEVICE void hand_over() {
    state.full().arrive();
    state.advance();
  }

  static IOATTN_DEVICE void give_turn() { ptx::named_barrier_arrive(1, 2 * sm90::kGroupThreads); }
  static IOATTN_DEVICE void await_turn() { ptx::named_barrier_sync(1, 2 * sm90::kGroupThreads); }

  sm90::PipelineState<1> state;

 private:
  Shared<kTraits, kTile>& shared_;
  int warp_;
};

/// sm90/forward_consumer.cuh describes `Band`.
template <KernelTraits kTraits, Tile kTile, class Band>
class LatentLeader {
 public:
  IOATTN_DEVICE LatentLeader(Shared<kTraits, kTile>& shared, const Band& band, int warp)
      : shared_(shared),
        band_(band),
        relay_(shared, warp),
        queue_(shared.queue),
        q_(shared.q_pipelines[0]),
        k_(shared.k_pipeline) {}

  IOATTN_DEVICE void run() {
    for (; (steps_left_ = ptx::broadcast(queue_.wait().steps)) >= 0; queue_.release()) {
      softmax_ = {};
      out_.clear();
      q_.consumer_wait();
      start_scores(k_);
      add_to_scores();
      weigh_scores<true>();
      SavedOutput<kElement, kTraits.v_dim> saved;
      sum_in_runs<kTraits, kKeys>(
          steps_left_, [&] { step(); }, [&] { saved.save(out_, softmax_); },
          [&] { saved.restore(out_, softmax_, scale_log2()); });
      last_step();
    }
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr int kKeys = kTile.forward.keys;
  static constexpr bool kLazy = kTraits.features.max_scores == 0;
  using KeyState = sm90::PipelineState<kTile.forward.key_stages>;

  [[nodiscard]] IOATTN_DEVICE float scale_log2() const { return band_.scale_log2(queue_.work()); }

  IOATTN_DEVICE void step() {
    start_output();
    if constexpr (kTile.multicasts != 0) {
      start_scores(k_.next());
      finish_output<1>();
      add_to_scores();
      relay_.give_turn();
    } else {
      relay_.give_turn();
      finish_output<0>();
      start_scores(k_);
      add_to_scores();
    }
    weigh_scores<false>();
    if (needs_rescale_) softmax_.rescale(out_);
  }

  IOATTN_DEVICE void last_step() {
    start_output();
    relay_.give_turn();
    const auto ends = band_.close(queue_.work(), softmax_);
    finish_output<0>();
    relay_.state.producer_acquire();
    band_.store(queue_.work(), ends, out_);
    ptx::sync_warp();
    relay_.template own<decode::BandEpilogue<kElement>>() = ends;
    relay_.hand_over();
  }

  [[nodiscard]] IOATTN_DEVICE auto queries(int column) const {
    return shared_.q[0][0].rows(0, column).afresh(k_.changing_zero());
  }

  IOATTN_DEVICE void start_scores(const KeyState& k) {
    const u32 stage = k.consumer_wait();
    meta_ = shared_.stage_metadata[stage];
    sm90::start_mma<kElement, kTraits.dim>(scores_, queries(kTraits.v_dim), shared_.k[stage].rows(),
                                           false);
  }

  IOATTN_DEVICE void add_to_scores() {
    const u32 stage = k_.in(shared_.v_pipeline).consumer_wait();
    sm90::start_mma<kElement, kTraits.v_dim>(scores_, queries(0), shared_.v[stage].rows(), true);
  }

  template <bool kFirst>
  IOATTN_DEVICE void weigh_scores() {
    const auto wait = [&] {
      sm90::wgmma_wait<0>(scores_);
      if (--steps_left_ == 0) q_.consumer_release();
    };
    band_.weigh(queue_.work(), meta_, scores_, wait, [&] {
      needs_rescale_ = kFirst || !kLazy || !softmax_.try_keep_max(scores_, scale_log2());
      if (needs_rescale_) softmax_.template update_max<!kFirst && kLazy>(scores_, scale_log2());
      softmax_.exponentiate(scores_, scale_log2());
    });
    weights_ = scores_.template pack<kElement>();
  }

  IOATTN_DEVICE void start_output() {
    sm90::start_output_mma<kElement, kTile.threads()>(out_, weights_, shared_.k[k_.stage()]);
    relay_.state.producer_acquire();
    IOATTN_UNROLL for (int i = 0; i < kKeys / 16; ++i) {
      const u32(&block)[4] = weights_.blocks[i];
      relay_.template own<Vec16B>(i) = {block[0], block[1], block[2], block[3]};
    }
    const auto correction = [&](int r) { return needs_rescale_ ? softmax_.correction(r) : 1; };
    if (thread_column() == 0) relay_.corrections() = {correction(0), correction(1)};
    relay_.hand_over();
  }

  template <int kPending>
  IOATTN_DEVICE void finish_output() {
    sm90::wgmma_wait<kPending>(out_, weights_);
    if (kTile.multicasts != 0 && ptx::elect()) ptx::arrive_at_peer(k_.empty());
    k_.consumer_release_thread();
  }

  Shared<kTraits, kTile>& shared_;
  Band band_;
  Relay<kTraits, kTile> relay_;
  Shared<kTraits, kTile>::Queue::Reader queue_;
  sm90::PipelineState<1> q_;
  KeyState k_;

  int steps_left_;
  sm90::KeyMetadata meta_;
  bool needs_rescale_;
  OnlineSoftmax<kElement> softmax_;
  Accumulator<kKeys> scores_;
  Packed<kKeys> weights_;
  Accumulator<kTraits.v_dim> out_;
};

template <KernelTraits kTraits, Tile kTile, class Band>
class LatentFollower {
 public:
  IOATTN_DEVICE LatentFollower(Shared<kTraits, kTile>& shared, const Band& band, int warp)
      : shared_(shared), band_(band), relay_(shared, warp), v_(shared.v_pipeline) {}

  IOATTN_DEVICE void run() {
    typename Shared<kTraits, kTile>::Queue::Reader queue(shared_.queue);
    for (int left; (left = ptx::broadcast(queue.wait().steps)) >= 0; queue.release()) {
      out_.clear();
      SavedSums<kTraits.v_dim> saved;
      sum_in_runs<kTraits, kKeys>(
          left,
          [&] {
            step();
            --left;
          },
          [&] {
            saved.save(out_);
            since_saved_[0] = since_saved_[1] = 1;
          },
          [&] { saved.restore(out_, since_saved_); });
      relay_.state.consumer_wait();
      const auto ends = relay_.template own<decode::BandEpilogue<kTraits.element>>();
      band_.store(queue.work(), ends, out_);
      relay_.state.consumer_release_thread();
    }
  }

 private:
  static constexpr int kKeys = kTile.forward.keys;

  IOATTN_DEVICE void step() {
    relay_.state.consumer_wait();
    Packed<kKeys> weights;
    IOATTN_UNROLL for (int i = 0; i < kKeys / 16; ++i) {
      const Vec16B block = relay_.template own<Vec16B>(i);
      memcpy(weights.blocks[i], block.words, sizeof block);
    }
    const ptx::Float2 corrections = relay_.corrections();
    if (ptx::any_lane(corrections.values[0] != 1 || corrections.values[1] != 1)) {
      out_.scale_rows(corrections.values);
      IOATTN_UNROLL for (int r = 0; r < 2; ++r)
        since_saved_[r] *= corrections.values[r];
    }
    const auto& v = shared_.v[v_.consumer_wait()];
    relay_.await_turn();
    sm90::start_output_mma<kTraits.element, kTile.threads()>(out_, weights, v);
    relay_.state.consumer_release_thread();
    sm90::wgmma_wait<0>(out_, weights);
    if (kTile.multicasts != 0 && ptx::elect()) ptx::arrive_at_peer(v_.empty());
    v_.consumer_release();
  }

  Shared<kTraits, kTile>& shared_;
  Band band_;
  Relay<kTraits, kTile> relay_;
  sm90::PipelineState<kTile.forward.key_stages> v_;

  float since_saved_[2] = {1, 1};  ///< These are the products of the corrections.
  Accumulator<kTraits.v_dim> out_;
};

}  // namespace ioattn::cuda::prefill
