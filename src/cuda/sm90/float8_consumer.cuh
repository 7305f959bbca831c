// The mainloop of the forward and prefill kernels for 8-bit operands.
//
// The tensor cores keep about 14 bits of a sum of e4m3 products, and cut off the rest. An output
// that they added up would lose 5% over 4096 keys. So each tile's P V starts from zero, in the
// registers that S has left, and ordinary fp32 multiply-adds take it into the output. A group's
// MMAs and its softmax thus cannot overlap, and other groups fill the gaps. They do that best when
// they run freely, so there is no ping-pong.
//
// `Band` is as in forward_consumer.cuh, and has three more functions:
//
//   key_scale(work)              for e4m3, the scale of q.k; store() applies that of v
//   query_scales(work, r)        for int8, the RowScales of the thread's row r
//   prescale()                   for int8, CommonForward::prescale
#pragma once

#include "cuda/sm90/float8_softmax.cuh"
#include "cuda/sm90/float8_tile.cuh"
#include "cuda/sm90/forward_consumer.cuh"

namespace ioattn::cuda::sm90 {

template <KernelTraits kTraits, ForwardTile kTile, class Shared, class Band>
class Float8Consumer {
 public:
  IOATTN_DEVICE Float8Consumer(Shared& shared, Band& band, int warp)
      : shared_(shared),
        band_(band),
        group_(warp / kGroupWarps),
        queue_(shared.queue),
        q_(shared.q_pipelines[group_]),
        k_(shared.k_pipeline),
        v_(shared.v_pipeline) {}

  IOATTN_DEVICE void run() {
    for (; (steps_left_ = ptx::broadcast(queue_.wait().steps)) >= 0; queue_.release()) {
      q_.consumer_wait();
      sit_out(ptx::broadcast(work().idle_steps[group_]), steps_left_, k_, v_,
              PingPong<kTile.groups, false>(group_), band_);
      if (steps_left_ > 0) {
        attend();
      } else {
        q_.consumer_release();
      }
    }
  }

 private:
  static constexpr Features kOn = kTraits.features;
  static constexpr bool kIntegers = kTile.is_int8();
  /// If nothing changes the scores, their scales cost no multiplication of their own.
  static constexpr bool kFoldsScales = !kOn.changes_scores();
  /// P V takes so many channels at a time.
  static constexpr int kChunk = kTile.groups == 3 && (kIntegers || kTile.exact_sum != 0) ? 32 : 64;
  using Softmax = Float8Softmax<kTraits.element, kOn.max_scores == 0, kTile.exact_sum != 0>;
  using Weights = Packed<kFloat8Keys / 2>;

  [[nodiscard]] IOATTN_DEVICE const auto& work() const { return queue_.work(); }

  [[nodiscard]] IOATTN_DEVICE TileScales scales_of(const auto& meta) const {
    if constexpr (kIntegers) {
      return meta.scales;
    } else {
      return {band_.key_scale(work()), 1};
    }
  }

  IOATTN_DEVICE void attend() {
    softmax_ = {};
    out_.clear();
    if constexpr (kIntegers) {
      IOATTN_UNROLL for (int r = 0; r < 2; ++r)
        rows_[r] = band_.query_scales(work(), r);
    }
    k_.consumer_wait();
    IOATTN_NO_UNROLL do
      step();
    while (steps_left_ > 0);
    if constexpr (kIntegers && kFoldsScales) {
      IOATTN_UNROLL for (int r = 0; r < 2; ++r)
        softmax_.shift(r, band_.query_scales(work(), r).shift * band_.prescale());
    }
    if constexpr (kOn.dropout == 0) softmax_.make_up_for_rounding(out_);
    band_.store(work(), band_.close(work(), softmax_), out_);
  }

  IOATTN_DEVICE void step() {
    const u32 stage = k_.stage();
    const auto meta = shared_.stage_metadata[stage];
    const TileScales scales = scales_of(meta);
    const auto unit = [&](int r) { return kIntegers ? rows_[r].scale * scales.k : scales.k; };
    const auto q = shared_.q[group_][q_.stage()].rows().afresh(k_.changing_zero());
    Accumulator<kFloat8Keys> scores;
    u32 integers[kFloat8Keys / 2];
    if constexpr (kIntegers) {
      start_mma8<kTraits.dim>(integers, q, shared_.k[stage].rows());
    } else {
      start_mma8<kTraits.dim>(scores.values, q, shared_.k[stage].rows());
    }
    const auto wait = [&] {
      ptx::wgmma_wait_group<0>();
      IOATTN_UNROLL for (int i = 0; i < kFloat8Keys / 2; ++i) {
        kIntegers ? ptx::fence_operand(integers[i]) : ptx::fence_operand(scores.values[i]);
        if constexpr (kIntegers)
          scores.values[i] = static_cast<float>(static_cast<int>(integers[i]));
      }
      if constexpr (!kFoldsScales)
        scores.for_each([&](float& x, int r, int) { x = ptx::fma(x, unit(r), rows_[r].shift); });
    };
    typename Softmax::Step step;
    band_.weigh(work(), meta, scores, wait, [&] {
      step = softmax_.begin(scores, {kFoldsScales ? unit(0) : 1, kFoldsScales ? unit(1) : 1},
                            band_.scale_log2(work()), out_);
      softmax_.exponentiate(scores, step);
    });
    Weights weights = pack_float8(scores);
    add_output(weights, step, scales.v);
  }

  /// Two chunks are in flight. An even one starts eight rows early, which gives the first the sums
  /// of the weights. A later chunk takes a changing_zero(), or ptxas would start it early in other
  /// registers, and spill.
  IOATTN_DEVICE void add_output(Weights& weights, const Softmax::Step& step, float v_scale) {
    constexpr int kChunks = kTraits.v_dim / kChunk;
    constexpr int kEarly = RowsOfOnes::kRows;
    const auto& v = shared_.v[v_.consumer_wait()];
    const float factors[2] = {step.factors[0] * v_scale, step.factors[1] * v_scale};
    const auto start = [&](int i, auto& sums) {
      if (i >= kChunks) return;
      start_mma8<kFloat8Keys>(sums.values, weights,
                              v.channels(i * kChunk - (i % 2 == 0 ? kEarly : 0)),
                              i < 2 ? 0 : k_.changing_zero());
    };
    const auto finish = [&](int i, auto& sums) {
      if (i >= kChunks) return;
      i + 1 < kChunks ? wgmma_wait<1>(sums) : wgmma_wait<0>(sums, weights);
      if (i + 1 == kChunks) v_.consumer_release();
      if (i == 0) softmax_.add_rounded({sums.at(0, 0), sums.at(1, 0)}, step);
      IOATTN_UNROLL for (int j = 0; j < kChunk / 2; ++j) {
        float& total = out_.values[i * kChunk / 2 + j];
        total = ptx::fma(sums.values[j + (i % 2 == 0 ? kEarly / 2 : 0)], factors[j / 2 % 2], total);
      }
      start(i + 2, sums);
    };
    Accumulator<kEarly + kChunk> even;
    Accumulator<kChunk> odd;
    start(0, even);
    start(1, odd);
    // These take no time under the MMAs.
    k_.consumer_release_thread();
    --steps_left_ == 0 ? q_.consumer_release() : static_cast<void>(k_.consumer_wait());
    IOATTN_UNROLL for (int i = 0; i < kChunks; i += 2) {
      finish(i, even);
      finish(i + 1, odd);
    }
  }

  Shared& shared_;
  Band& band_;
  int group_;
  decltype(Shared::queue)::Reader queue_;
  PipelineState<kTile.query_stages> q_;
  PipelineState<kTile.key_stages> k_;
  PipelineState<kTile.value_stages()> v_;

  int steps_left_;
  RowScales rows_[2] = {};
  Softmax softmax_;
  Accumulator<kTraits.v_dim> out_;
};

/// Runs the mainloop that suits the tile's operands.
template <KernelTraits kTraits, ForwardTile kTile, class Shared, class Band>
IOATTN_DEVICE void consume_forward(Shared& shared, Band& band, int warp) {
  if constexpr (kTile.eight_bits != 0) {
    Float8Consumer<kTraits, kTile, Shared, Band>(shared, band, warp).run();
  } else {
    ForwardConsumer<kTraits, kTile, Shared, Band>(shared, band, warp).run();
  }
}

}  // namespace ioattn::cuda::sm90
