// The kernel for the tangent of the output, of such a tangent, of dQ, of dK or of dV. A block sums
// one tile of its result in registers, so there are no atomic additions and results are repeatable.
//
// A hidden row's weights are zero, but the tensor cores make NaN of zero times NaN or infinity. A
// block that finds NaN in its sums therefore starts again, and this time loads zeros for the
// streamed rows that have no weight in its tile.
#pragma once

#include "cuda/common/long_sums.cuh"
#include "cuda/common/scheduler.cuh"
#include "cuda/tangent/queries.cuh"
#include "cuda/tangent/row_ranges.cuh"
#include "cuda/tangent/terms.cuh"

namespace ioattn::cuda::tangent {

template <KernelTraits kTraits, Method kMethod, Tile kTile>
class TangentBlock {
 public:
  IOATTN_DEVICE explicit TangentBlock(const Params& p)
      : p_(p), operands_(p.inputs, p.group, shared_.operands) {
    if constexpr (kOn.dropout != 0) seed_ = uniform_key(p.dropout);
  }

  IOATTN_DEVICE void run() {
    if (!take_work_tile()) return;
    operands_.load_kept(corner_of({{}, first_head()}));
    if constexpr (!kKeyRows) {
      IOATTN_UNROLL for (int r = 0; r < 2; ++r)
        own_[r] = query(r).numbers();
    }
    IOATTN_NO_UNROLL for (bool clears = false;; clears = true) {
      sum(clears);
      if (clears || !ptx::any_in_block(has_nan())) break;
    }
    store_results();
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr Features kOn = kTraits.features;
  static constexpr Of kOf = kTile.of;
  static constexpr bool kKeyRows = kTile.keeps_keys();
  static constexpr int kSlices = kTile.slices(kTraits);
  static constexpr int kColumns = min(kTile.result_dim(kTraits), kTile.width);
  using OwnOperands = Operands<kTraits, kMethod, kTile>;
  using Corner = WarpTile<kKeyRows>;

  struct Shared {
    OwnOperands::Shared operands;
    QueryNumbers numbers[2][kKeyRows ? kTile.columns : 2];  ///< Streamed queries have them here.
    WorkTile work;
    u32 unweighted[2];  ///< These are RowMarks.
  };
  static_assert(sizeof(Shared) == kTile.shared_bytes(kElement));

  /// A step takes one tile of columns, for one query head.
  struct Step : rules::Visited {
    int head;
  };

  /// The tiles that cost most under a causal mask go first.
  IOATTN_DEVICE bool take_work_tile() {
    if (threadIdx.x == 0) {
      const auto place = p_.tiling.at(p_.sequences, static_cast<int>(blockIdx.x / kSlices));
      const int last = p_.tiling.tiles_in(place.sequence) - 1;
      const int tile = kKeyRows || place.rank < 0 ? place.rank : last - place.rank;
      shared_.work = {place.sequence, place.head, tile};
    }
    ptx::sync_block();
    work_ = shared_.work;
    return work_.tile >= 0;
  }

  [[nodiscard]] IOATTN_DEVICE int heads() const { return kKeyRows ? p_.group : 1; }
  [[nodiscard]] IOATTN_DEVICE int first_head() const { return work_.head * heads(); }
  [[nodiscard]] IOATTN_DEVICE rules::Span rows() const {
    return rules::tile_span(work_.tile, kTile.rows());
  }
  [[nodiscard]] static IOATTN_DEVICE int first_column() {
    return static_cast<int>(blockIdx.x % kSlices) * kTile.width;
  }
  [[nodiscard]] IOATTN_DEVICE Query<kTraits, kOf> query(int r) const {
    return {p_, work_.sequence, work_.head, rows().begin + ptx::warp() * kWarpRows + thread_row(r)};
  }

  [[nodiscard]] IOATTN_DEVICE Corner corner_of(const Step& step) const {
    const int column = step.tile * kTile.columns;
    return {work_.sequence, step.head, kKeyRows ? column : rows().begin,
            kKeyRows ? rows().begin : column};
  }

  [[nodiscard]] IOATTN_DEVICE int masks_of(const Step& step) const {
    const rules::Span columns = rules::tile_span(step.tile, kTile.columns);
    const rules::Visibility& visibility = work_.sequence.visibility;
    return masks_for(
        kKeyRows ? visibility.sees_all(columns, rows()) : visibility.sees_all(rows(), columns),
        step.partial);
  }

  [[nodiscard]] IOATTN_DEVICE Step next_after(const Step& step) const {
    const rules::Visibility& visibility = work_.sequence.visibility;
    const rules::Span within = rules::tiles_of(
        kKeyRows ? visibility.queries_of_any(rows()) : visibility.keys_of_any(rows()),
        kTile.columns);
    Step next = step;
    IOATTN_NO_UNROLL for (;; next = {{.tile = rules::kMaxLength}, next.head + 1}) {
      const auto tiles = visited_tiles<kOn, kTile.rows(), kTile.columns, kKeyRows>(
          p_.masks, work_.sequence, next.head, work_.tile, within);
      next = {tiles.last_before(next.tile), next.head};
      if (!kKeyRows || next.tile >= 0 || next.head + 1 == first_head() + heads()) return next;
    }
  }

  IOATTN_DEVICE void load(const Step& step, int stage) {
    if (step.tile < 0) return;
    const Corner at = corner_of(step);
    operands_.load_streamed(at, stage);
    if constexpr (kKeyRows) {
      constexpr int kVecs = sizeof(QueryNumbers) / Vec16B::kBytes;
      static_assert(kVecs * kTile.columns <= kTile.threads());
      const auto own = static_cast<int>(threadIdx.x / kVecs);
      const u32 byte = threadIdx.x % kVecs * Vec16B::kBytes;
      if (own >= kTile.columns) return;
      sm80::start_copy(reinterpret_cast<char*>(&shared_.numbers[stage][own]) + byte,
                       p_.inputs.numbers.at(at.sequence, at.query + own, at.head) + byte,
                       at.query + own < at.sequence.visibility.queries);
    }
  }

  IOATTN_DEVICE void sum(bool clears) {
    sums_.clear();
    totals_[0] = totals_[1] = 0;
    Step step = next_after({{.tile = rules::kMaxLength}, first_head()});
    int stage = 0;
    load(step, stage);
    SavedSums<kColumns> saved;
    RowRanges<kElement> ranges;
    sum_in_runs_while<kTraits, kTile.columns>(
        step.tile >= 0,
        [&] {
          step = add(step, stage, clears, ranges);
          stage ^= 1;
          return step.tile >= 0;
        },
        [&] {
          ranges.undo(sums_);
          saved.save(sums_);
        },
        [&] { saved.restore(sums_, ranges.factors); });
    ranges.undo(sums_);
  }

  /// Returns the next step, whose loads start under this one's products.
  IOATTN_DEVICE Step add(const Step& step, int stage, bool clears, RowRanges<kElement>& ranges) {
    const Corner at = corner_of(step);
    const auto numbers = [&](int r, int c) -> const QueryNumbers& {
      return kKeyRows ? shared_.numbers[stage][thread_column() + column_offset(c)] : own_[r];
    };
    Terms<kTraits, kMethod, kTile> terms(p_, p_.inputs, at, masks_of(step));
    await_operands<kTile>();
    terms.multiply(operands_, stage);
    const Step next = next_after(step);
    load(next, stage ^ 1);
    terms.weigh(p_.masks, numbers);
    RowMarks marks;
    if (clears) {
      marks = mark_unweighted(terms.values[0]);
      operands_.load_streamed(at, stage, marks);
      await_operands<kTile>();
    }
    terms.differentiate(numbers, seed_, totals_);
    const auto times = [&]<int kCount>(const int (&which)[kCount]) {
      ranges.template fit<kCount>(terms.values, sums_);
      operands_.add_weighted(sums_, terms.values, which, at, stage, first_column(), marks);
    };
    if constexpr (kOf == Of::out) times({kV1, kV});
    if constexpr (kOf == Of::out_tangent) times({kV, kV2, kV1});
    if constexpr (kOf == Of::dq) times({kK, kK1});
    if constexpr (kOf == Of::dk) times({kQ, kQ1});
    if constexpr (kOf == Of::dv) times({kDout});
    return next;
  }

  /// The block gathers a bit for each column that has a weight, and then inverts those.
  IOATTN_DEVICE RowMarks mark_unweighted(Accumulator<kTile.columns>& weights) {
    u64 weighted = 0;
    weights.for_each([&](float x, int, int c) { weighted |= u64{x != 0} << column_offset(c); });
    weighted <<= thread_column();
    if (threadIdx.x < 2) shared_.unweighted[threadIdx.x] = 0;
    ptx::sync_block();
    IOATTN_UNROLL for (int i = 0; i < 2; ++i)
      ptx::fetch_and_or(&shared_.unweighted[i], static_cast<u32>(weighted >> 32 * i));
    ptx::sync_block();
    if (threadIdx.x < 2) shared_.unweighted[threadIdx.x] ^= ~0U;
    ptx::sync_block();
    return {shared_.unweighted, 0, kTile.columns};
  }

  IOATTN_DEVICE bool has_nan() {
    bool found = false;
    sums_.for_each([&](float x, int, int) { found |= x != x; });
    return found;
  }

  IOATTN_DEVICE void store_results() {
    const rules::Sequence& sequence = work_.sequence;
    const float fault = sequence.faulty() ? ptx::nan() : 1;
    const float gain = fault * p_.dropout_gain * (kTile.has_dp() ? p_.inputs.scale : 1);
    sums_.scale_rows({gain, gain});
    if constexpr (!kKeyRows) {
      IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
        const float scores = across_row(totals_[r], [](float a, float b) { return a + b; });
        totals_[r] = fault * (scores + query(r).sink_term(own_[r]));
        if (first_column() > 0) continue;
        query(r).write(p_.statistic, totals_[r]);
        if constexpr (kOf == Of::dq) query(r).write(p_.inputs.numbers, own_[r]);
      }
    }
    const auto part_of = [&](const Matrix& tensor) {
      const auto region = kKeyRows ? sm80::key_rows_in(tensor, sequence, work_.head, rows().begin)
                                   : sm80::queries_in(tensor, sequence, work_.head, rows().begin);
      return region.template from_column<kElement>(first_column());
    };
    if constexpr (kOf == Of::out || kOf == Of::out_tangent)
      operands_.subtract(sums_, part_of(p_.per_query.out), totals_);
    operands_.store(sums_, part_of(p_.result));
  }

  const Params& p_;
  Shared& shared_ = ptx::shared_memory<Shared>();
  OwnOperands operands_;
  WorkTile work_;
  rules::DropoutKey seed_;
  QueryNumbers own_[2];  ///< Kept queries have theirs here.
  Accumulator<kColumns> sums_;
  float totals_[2];
};

template <KernelTraits kTraits, Method kMethod, Tile kTile>
IOATTN_DEVICE void tangent(const Params& p) {
  TangentBlock<kTraits, kMethod, kTile>(p).run();
}

}  // namespace ioattn::cuda::tangent
