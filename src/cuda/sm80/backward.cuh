// The backward pass. A block keeps a tile of K and V, with dK and dV in registers, while the
// queries of every head in the group stream past:
//
//   S^T = K Q^T     P^T = exp(scale S^T - lse)      dV += P^T dO
//   dP^T = V dO^T   dS^T = P^T (dP^T - delta)       dK += dS^T Q      dQ += dS K
//
// P and dS pass through shared memory, so that the warps can divide each product in the way that
// reads least from there.
//
// All warps load and compute, and every barrier counts the whole block:
//
//   Barrier in a step             Once it is passed
//   before S                      the step's tiles have arrived, and the exchange is free
//   before dV, dK and dQ          P and dS are in the exchange, and the bias's tile is free
//   before dQ, with one stage     Q and dO are free for the next step's loads
//
// dQ goes to the accumulator by atomic additions, which with `kOrdered` wait at a DqSemaphore.
#pragma once

#include "cuda/common/dq_accum.cuh"
#include "cuda/common/gradient.cuh"
#include "cuda/common/long_sums.cuh"
#include "cuda/sm80/backward_load.cuh"
#include "cuda/sm80/warp_mma.cuh"

namespace ioattn::cuda::sm80 {

/// Says where a step finds what its scores need.
template <class Bias, class FindVisible, class Rests>
struct Sources {
  Bias bias;            ///< It gives a band's source of the bias.
  FindVisible visible;  ///< It gives what visible_in() does for a band.
  Rests rests;          ///< ScoreGradient describes it.
};

template <class Bias, class FindVisible, class Rests>
Sources(Bias, FindVisible, Rests) -> Sources<Bias, FindVisible, Rests>;

template <KernelTraits kTraits, Method kMethod, BackwardTile kTile, bool kOrdered>
class BackwardBlock : protected BackwardLoader<kTraits, kTile, kOrdered> {
 public:
  IOATTN_DEVICE explicit BackwardBlock(const BackwardParams& p) : Loader(p), p_(p) {
    if constexpr (kOn.dropout != 0) seed_ = uniform_key(p.dropout);
  }

  IOATTN_DEVICE void run() {
    if (!Loader::take_work_tile()) return;
    Step step = Loader::first_step();
    if (step.tile >= 0 && !kSliced) {
      Loader::load_keys(Loader::key_marks());
      Loader::load_step(step, 0);
    }
    Loader::load_bias(step);
    SavedSums<kColumns> dk[kBands], dv[kBands];
    sum_in_runs_while<kTraits, kTile.queries>(
        step.tile >= 0,
        [&] {
          step = take_step(step);
          return step.tile >= 0;
        },
        [&] {
          for_each_band<kBands>([&](int band) {
            dk[band].save(dk_[band]);
            dv[band].save(dv_[band]);
          });
        },
        [&] {
          for_each_band<kBands>([&](int band) {
            dk[band].restore(dk_[band]);
            dv[band].restore(dv_[band]);
          });
        });
    store_gradients(gain_of(shared().work.sequence));
  }

 protected:
  using Loader = BackwardLoader<kTraits, kTile, kOrdered>;
  using Loader::shared;
  using Loader::work;
  static constexpr Element kElement = kTraits.element;
  static constexpr Features kOn = kTraits.features;
  static constexpr bool kSliced = kTile.slices(kTraits) > 1;
  static constexpr int kBands = kTile.bands;
  static constexpr int kQueries = kTile.queries / kTile.sharers();
  static constexpr int kColumns = kTile.width / kTile.sharers();
  static_assert(!kSliced || kTile.stages == 1);
  using Mma = WarpMma<kElement, kMethod, true>;
  using Scores = Accumulator<kQueries>[kBands];
  using Dq = Accumulator<kTile.dq_columns()>[kTile.dq_bands()];

  // These give the warp's first key, query and column within the tiles.
  [[nodiscard]] IOATTN_DEVICE int key() const {
    return warp_ / kTile.sharers() * kBands * kWarpRows;
  }
  [[nodiscard]] IOATTN_DEVICE int query() const { return warp_ % kTile.sharers() * kQueries; }
  [[nodiscard]] IOATTN_DEVICE int column() const { return warp_ % kTile.sharers() * kColumns; }
  [[nodiscard]] IOATTN_DEVICE rules::Span warp_keys() const {
    const int first = work().tile * kTile.keys + key();
    return {first, first + kBands * kWarpRows};
  }

  [[nodiscard]] IOATTN_DEVICE bool sees_any(const Step& step) const {
    const rules::Span seeing = work().sequence.visibility.queries_of_any(warp_keys());
    return ptx::any_lane(seeing.overlaps(rules::tile_span(step.tile, kTile.queries)));
  }

  /// Returns the next step.
  IOATTN_DEVICE Step take_step(const Step& step) {
    // Slices leave no register for the next step until the scores are done.
    Step next = kSliced ? step : Loader::next_after(step);
    const bool busy = kSliced || sees_any(step);
    if constexpr (!kSliced) finish_copies();
    if (kTile.stages == 2 && next.tile >= 0) Loader::load_step(next, stage_ ^ 1);
    const Sources sources = {
        [&](int band) { return shared().bias.of_keys(key() + band * kWarpRows, query()); },
        [&](int band) { return visible_in(step, band); },
        [&] { return p_.query_tiles.lse_rests + i64{Loader::index_of(step)} * kTile.queries; }};
    differentiate(step, busy, sources, [](Scores&) {});
    ptx::sync_block();
    if constexpr (kSliced) next = Loader::next_after(step);
    Loader::load_bias(next);
    if (busy) add_dv_and_dk();
    if (kTile.stages == 1 && !kSliced) {
      ptx::sync_block();
      if (next.tile >= 0) Loader::load_step(next, 0);
    }
    add_dq(step);
    stage_ ^= kTile.stages - 1;
    return next;
  }

  [[nodiscard]] IOATTN_DEVICE WarpTile<true> tile_of(const Step& step, int band) const {
    return {work().sequence, step.head, step.tile * kTile.queries + query(),
            warp_keys().begin + band * kWarpRows};
  }

  /// Returns flags of type Masks.
  [[nodiscard]] IOATTN_DEVICE int masks_of(const Step& step) const {
    const int first = tile_of(step, 0).query;
    return masks_for(
        backward_sees_all<kOn>(work().sequence.visibility, {first, first + kQueries}, warp_keys()),
        step.partial);
  }

  [[nodiscard]] IOATTN_DEVICE Visible visible_in(const Step& step, int band) const {
    return find_visible<kOn, kQueries>(p_.by_key, tile_of(step, band), masks_of(step));
  }

  /// Leaves P and dS in the exchange, and passes dS to use().
  template <class Use>
  IOATTN_DEVICE void differentiate(const Step& step, bool busy, const auto& sources, Use use) {
    Scores scores = {};
    Scores dp = {};
    if constexpr (kSliced) {
      multiply_slices(step, scores, dp);
      weigh(step, scores, dp, sources, [] {});
    } else if (busy) {
      multiply<kTraits.dim>(scores, shared().k, shared().q[stage_]);
      weigh(step, scores, dp, sources,
            [&] { multiply<kTraits.v_dim>(dp, shared().v, shared().dout[stage_]); });
    }
    shared().exchange.rows(key(), query()).write(scores);
    shared().exchange.rows(key(), kTile.queries + query()).write(dp);
    use(dp);
  }

  template <int kDim>
  IOATTN_DEVICE void multiply(Scores& sums, auto& of_keys, auto& of_queries) const {
    Mma::template add<kDim>(sums, of_keys.rows(key()), of_queries.rows(query()));
  }

  /// Afterwards the tiles hold the work tile's own slice.
  IOATTN_DEVICE void multiply_slices(const Step& step, Scores& scores, Scores& dp) {
    Mma::template add_slices<kTraits.dim>(
        scores, Streamed{shared().k, Loader::keys(p_.k), key(), Loader::key_marks()},
        Streamed{shared().q[0], Loader::queries(p_.q, step), query(), Loader::query_marks(step)});
    Mma::template add_slices<kTraits.v_dim>(
        dp, Streamed{shared().v, Loader::keys(p_.v), key(), Loader::key_marks()},
        Streamed{shared().dout[0], Loader::queries(p_.dout, step), query(),
                 Loader::query_marks(step)});
    ptx::sync_block();
    Loader::load_keys(Loader::key_marks());
    Loader::load_step(step, 0);
    finish_copies();
  }

  /// dP comes as late as it can, so that its MMA runs under the exponentials.
  template <class MultiplyDp>
  IOATTN_DEVICE void weigh(const Step& step, Scores& scores, Scores& dp, const auto& sources,
                           MultiplyDp multiply_dp) {
    const auto& statistics = shared().statistics[stage_];
    const ScoreGradient<kTraits, kQueries, kTile.queries> gradient = {statistics, query()};
    const auto tile = [&](int band) { return tile_of(step, band); };
    const bool huge = ptx::any_lane(statistics.huge != 0);
    KeepMask<kQueries, true> kept[kBands];

    if constexpr (kOn.nonlinear()) multiply_dp();
    for_each_band<kBands>([&](int band) {
      const auto hook = score_hook<kTraits>(p_, tile(band));
      if constexpr (kOn.dropout != 0) kept[band].draw(p_.dropout, seed_, tile(band));
      gradient.apply(hook, sources.bias(band), scores[band], dp[band], kept[band], [] {});
      gradient.subtract_lse(scores[band], p_, huge, sources.rests);
    });
    if (ptx::any_lane(masks_of(step) != 0)) {
      for_each_band<kBands>([&](int band) {
        score_hook<kTraits>(p_, tile(band)).mask(scores[band], sources.visible(band));
      });
    }
    for_each_band<kBands>([&](int band) { gradient.exponentiate(scores[band]); });
    if constexpr (!kOn.nonlinear()) multiply_dp();
    for_each_band<kBands>([&](int band) { gradient.finish(scores[band], dp[band], kept[band]); });
  }

  IOATTN_DEVICE void add_dv_and_dk() {
    auto& exchange = shared().exchange;
    Mma::template add<kTile.queries>(dv_, exchange.rows(key()),
                                     shared().dout[stage_].columns(column()));
    Mma::template add<kTile.queries>(dk_, exchange.rows(key(), kTile.queries),
                                     shared().q[stage_].columns(column()));
  }

  // These give the warp's first row and column within the tile of dQ.
  [[nodiscard]] IOATTN_DEVICE int dq_row() const {
    return warp_ / (kTile.width / kTile.dq_columns()) * kTile.dq_bands() * kWarpRows;
  }
  [[nodiscard]] IOATTN_DEVICE int dq_column() const {
    return warp_ % (kTile.width / kTile.dq_columns()) * kTile.dq_columns();
  }

  IOATTN_DEVICE void multiply_dq(Dq& dq) const {
    Mma::template add<kTile.keys>(dq, shared().exchange.columns(kTile.queries + dq_row()),
                                  shared().k.columns(dq_column()));
  }

  IOATTN_DEVICE void add_dq(const Step& step) {
    const int first_column = Loader::slice() * kTile.width + dq_column();
    if (kTraits.dim < kTile.slices(kTraits) * kTile.width && first_column >= kTraits.dim) return;
    Dq dq = {};
    multiply_dq(dq);

    // The semaphore holds the number of the last key tile that has added, plus 1.
    const int index = Loader::index_of(step);
    const DqSemaphore semaphore = {
        p_.query_tiles.semaphore_of(index, Loader::slice() * kTile.warps + warp_)};
    const int predecessor = kOrdered ? Loader::predecessor(step) : 0;
    if constexpr (kOrdered) semaphore.wait_for(predecessor + 1);
    for_each_band<kTile.dq_bands()>([&](int band) {
      add_atomically(
          dq[band],
          dq_accum<kTile.queries>(p_.query_tiles, index, dq_row() + band * kWarpRows, first_column),
          dq_units(p_.query_tiles, first_column));
    });
    if constexpr (kOrdered) semaphore.advance(work().tile - predecessor);
  }

  /// Returns the factor that all of a sequence's gradients still lack.
  [[nodiscard]] IOATTN_DEVICE float gain_of(const rules::Sequence& sequence) const {
    if (sequence.faulty()) return ptx::nan();
    return kOn.dropout != 0 ? p_.dropout_gain : 1;
  }

  IOATTN_DEVICE void store_gradients(float gain) {
    for_each_band<kBands>([&](int band) {
      dv_[band].scale_rows({gain, gain});
      dk_[band].scale_rows({p_.scale * gain, p_.scale * gain});
    });
    ptx::sync_block();
    shared().k.rows(key(), column()).write(dk_);
    shared().v.rows(key(), column()).write(dv_);
    ptx::sync_block();
    const auto rows = [&](const Matrix& tensor) {
      return Loader::own_slice(key_rows_in(tensor, work().sequence, work().head - p_.first_split,
                                           work().tile * kTile.keys));
    };
    shared().k.store(rows(p_.dk));
    shared().v.store(rows(p_.dv));
  }

  const BackwardParams& p_;
  int warp_ = ptx::warp();
  int stage_ = 0;
  rules::DropoutKey seed_;
  Accumulator<kColumns> dk_[kBands] = {};
  Accumulator<kColumns> dv_[kBands] = {};
};

template <KernelTraits kTraits, Method kMethod, BackwardTile kTile, bool kOrdered>
IOATTN_DEVICE void backward(const BackwardParams& p) {
  BackwardBlock<kTraits, kMethod, kTile, kOrdered>(p).run();
}

}  // namespace ioattn::cuda::sm80
