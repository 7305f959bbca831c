// The forward pass. A block takes one work tile. Each warp keeps its queries' output in registers
// while K and V stream past: V loads under S = Q K^T, and the next K under the softmax and
// O += P V.
//
// All warps load and compute, and every barrier counts the whole block:
//
//   Barrier in a step     Once it is passed
//   before S              K has arrived, and V's tile is free
//   before the softmax    V and the bias have arrived, and K's tile is free
#pragma once

#include "cuda/common/dropout.cuh"
#include "cuda/common/long_sums.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/sm80/bias.cuh"
#include "cuda/sm80/warp_mma.cuh"

namespace ioattn::cuda::sm80 {

template <KernelTraits kTraits, ForwardTile kTile>
struct ForwardShared {
  static constexpr Element kElement = kTraits.element;

  /// The epilogue reuses it for O.
  SharedTile<kElement, kTile.queries(), kTile.width, kTile.threads()> q;
  SharedTile<kElement, kTile.keys, kTile.width, kTile.threads()> k, v;
  [[no_unique_address]] BiasTile<kTraits, kTile.bias, kTile.queries(), kTile.keys, kTile.threads()>
      bias;
  WorkTile work;
};

template <KernelTraits kTraits, Method kMethod, ForwardTile kTile>
class ForwardBlock {
 public:
  IOATTN_DEVICE explicit ForwardBlock(const ForwardParams& p) : p_(p), scheduler_(p) {
    if constexpr (kOn.dropout != 0) seed_ = uniform_key(p.dropout);
  }

  IOATTN_DEVICE void run() {
    if (!take_work_tile()) return;
    const auto tiles = scheduler_.key_tiles(work_);
    rules::Visited step = tiles.last_before(rules::kMaxLength);
    if (step.tile >= 0 && !kSliced) {
      shared_.q.template load<kTraits.dim>(queries());
      shared_.k.template load<kTraits.dim>(keys(p_.k, step));
    }
    SavedOutput<kElement, kColumns> saved[kBands];
    sum_in_runs_while<kTraits, kTile.keys>(
        step.tile >= 0,
        [&] {
          const rules::Visited next = tiles.last_before(step.tile);
          attend(step, next);
          step = next;
          return step.tile >= 0;
        },
        [&] { for_each_band<kBands>([&](int i) { saved[i].save(out_[i], softmax_[i]); }); },
        [&] {
          for_each_band<kBands>(
              [&](int i) { saved[i].restore(out_[i], softmax_[i], p_.scores.scale_log2); });
        });
    store_results();
  }

 protected:
  static constexpr Element kElement = kTraits.element;
  static constexpr Features kOn = kTraits.features;
  static constexpr int kBands = kTile.bands;
  static constexpr int kColumns = min(kTraits.v_dim, kTile.width);
  static constexpr bool kSliced = kTraits.dim > kTile.width;
  using Mma = WarpMma<kElement, kMethod>;
  using Scores = Accumulator<kTile.keys>;
  using Shared = ForwardShared<kTraits, kTile>;
  static_assert(sizeof(Shared) == kTile.shared_bytes(kElement));

  /// The work tile passes through shared memory, which lets the compiler keep it in uniform
  /// registers.
  IOATTN_DEVICE bool take_work_tile() {
    if (threadIdx.x == 0) {
      const int index = static_cast<int>(blockIdx.x / kTile.slices(kTraits));
      const auto place = p_.schedule.tiling.at(p_.sequences, index, scheduler_.heavy());
      shared_.work = {place.sequence, place.head, place.rank < 0 ? -1 : scheduler_.tile_at(place)};
    }
    ptx::sync_block();
    work_ = shared_.work;
    return work_.tile >= 0;
  }

  [[nodiscard]] IOATTN_DEVICE int first_query() const { return work_.tile * kTile.queries(); }
  [[nodiscard]] IOATTN_DEVICE int warp_row() const { return warp_ * kBands * kWarpRows; }
  [[nodiscard]] static IOATTN_DEVICE int first_column() {
    return static_cast<int>(blockIdx.x % kTile.slices(kTraits)) * kTile.width;
  }
  [[nodiscard]] IOATTN_DEVICE rules::Span warp_queries() const {
    return rules::tile_span(work_.tile * kTile.warps + warp_, kBands * kWarpRows);
  }
  [[nodiscard]] IOATTN_DEVICE Region queries() const {
    return queries_in(p_.q, work_.sequence, work_.head, first_query());
  }
  [[nodiscard]] IOATTN_DEVICE Region keys(const Matrix& tensor, rules::Visited step) const {
    return keys_in(tensor, work_.sequence, work_.head / p_.group, 0)
        .from_row(step.tile * kTile.keys);
  }

  [[nodiscard]] IOATTN_DEVICE bool sees_any(rules::Visited step) const {
    const rules::Span seen = work_.sequence.visibility.keys_of_any(warp_queries());
    return ptx::any_lane(seen.overlaps(rules::tile_span(step.tile, kTile.keys)));
  }

  IOATTN_DEVICE void attend(rules::Visited step, rules::Visited next) {
    finish_copies();
    load_values(step, marks_in(step));
    shared_.bias.load(p_.scores.bias,
                      {work_.sequence, work_.head, first_query(), step.tile * kTile.keys});
    if (kSliced || sees_any(step)) {
      Scores scores[kBands] = {};
      multiply_keys(scores, step);
      load_keys(next);
      weigh(
          scores, step,
          [&](int band) { return shared_.bias.of_queries(warp_row() + band * kWarpRows); },
          [&](int band) { return visible_in(step, band); });
      Mma::template add<kTile.keys>(out_, scores, shared_.v.columns());
    } else {
      load_keys(next);
    }
  }

  [[nodiscard]] IOATTN_DEVICE RowMarks marks_in(rules::Visited step) const {
    return marks_of<kOn, kTile.keys>(p_.unseen, work_.sequence, work_.head / p_.group,
                                     step.tile * kTile.keys);
  }

  IOATTN_DEVICE void load_values(rules::Visited step, const RowMarks& marks) {
    shared_.v.template load<kColumns>(
        keys(p_.v, step).template from_column<kElement>(first_column()), marks);
  }

  IOATTN_DEVICE void multiply_keys(Scores (&scores)[kBands], rules::Visited step) {
    if constexpr (kSliced) {
      Mma::template add_slices<kTraits.dim>(scores, Streamed{shared_.q, queries(), warp_row()},
                                            Streamed{shared_.k, keys(p_.k, step), 0});
    } else {
      Mma::template add<kTraits.dim>(scores, shared_.q.rows(warp_row()), shared_.k.rows());
    }
  }

  /// Waits until V is here, and K is free.
  IOATTN_DEVICE void load_keys(rules::Visited next) {
    if constexpr (kSliced) return;
    finish_copies();
    if (next.tile >= 0) shared_.k.template load<kTraits.dim>(keys(p_.k, next));
  }

  [[nodiscard]] IOATTN_DEVICE WarpTile<false> tile_of(rules::Visited step, int band) const {
    return {work_.sequence, work_.head, warp_queries().begin + band * kWarpRows,
            step.tile * kTile.keys};
  }

  /// Returns flags of type Masks.
  [[nodiscard]] IOATTN_DEVICE int masks_of(rules::Visited step) const {
    const rules::Span keys = rules::tile_span(step.tile, kTile.keys);
    return masks_for(p_.prescale == 1 && work_.sequence.visibility.sees_all(warp_queries(), keys),
                     step.partial);
  }

  [[nodiscard]] IOATTN_DEVICE Visible visible_in(rules::Visited step, int band) const {
    return find_visible<kOn, kTile.keys>(p_.masks, tile_of(step, band), masks_of(step));
  }

  /// bias(band) gives a source of the bias, and visible(band) what visible_in() does.
  template <class Bias, class FindVisible>
  IOATTN_DEVICE void weigh(Scores (&scores)[kBands], rules::Visited step, Bias bias,
                           FindVisible visible) {
    const auto hook = [&](int band) { return score_hook<kTraits>(p_, tile_of(step, band)); };
    for_each_band<kBands>([&](int band) { hook(band).apply(scores[band], bias(band)); });
    if (ptx::any_lane(masks_of(step) != 0)) {
      for_each_band<kBands>([&](int band) {
        if (p_.prescale != 1) scores[band].scale_rows({p_.prescale, p_.prescale});
        hook(band).mask(scores[band], visible(band));
      });
    }
    for_each_band<kBands>(
        [&](int band) { softmax_[band].update_max(scores[band], p_.scores.scale_log2); });
    for_each_band<kBands>([&](int band) {
      if (softmax_[band].needs_rescale()) softmax_[band].rescale(out_[band]);
    });
    for_each_band<kBands>([&](int band) {
      softmax_[band].exponentiate(scores[band], p_.scores.scale_log2);
      if constexpr (kOn.dropout != 0) {
        KeepMask<kTile.keys, false> kept;
        kept.draw(p_.dropout, seed_, tile_of(step, band));
        kept.drop(scores[band]);
      }
    });
  }

  IOATTN_DEVICE void store_results() {
    const rules::Sequence& sequence = work_.sequence;
    for_each_band<kBands>([&](int band) {
      SoftmaxEpilogue<kTraits> ends(p_, softmax_[band], sequence, work_.head);
      if (sequence.faulty()) ends.make_nan();
      out_[band].scale_rows(ends.factors);
      ends.for_each_lse([&](int row, float lse, float rest, float largest) {
        const int query = warp_queries().begin + band * kWarpRows + row;
        if (query >= sequence.visibility.queries || first_column() > 0) return;
        if (p_.lse.data != nullptr) statistic(p_.lse, sequence, query, work_.head) = lse;
        if (kOn.lse_rest != 0 && p_.lse_rest.data != nullptr)
          statistic(p_.lse_rest, sequence, query, work_.head) = rest;
        if constexpr (kOn.max_scores != 0)
          statistic(p_.max_scores, sequence, query, work_.head) = largest;
      });
    });
    // Only this warp has read these rows of Q.
    ptx::sync_warp();
    shared_.q.rows(warp_row()).write(out_);
    ptx::sync_block();
    const Region out = queries_in(p_.out, sequence, work_.head, first_query());
    shared_.q.store(out.from_column<kElement>(first_column()));
  }

  const ForwardParams& p_;
  Shared& shared_ = ptx::shared_memory<Shared>();
  ForwardScheduler<kOn, kTile.queries(), kTile.keys> scheduler_;
  int warp_ = ptx::warp();
  WorkTile work_;
  rules::DropoutKey seed_;
  OnlineSoftmax<kElement> softmax_[kBands];
  Accumulator<kColumns> out_[kBands] = {};
};

template <KernelTraits kTraits, Method kMethod, ForwardTile kTile>
IOATTN_DEVICE void forward(const ForwardParams& p) {
  ForwardBlock<kTraits, kMethod, kTile>(p).run();
}

}  // namespace ioattn::cuda::sm80
