// The decoding kernel, which runs one work tile for one KV head. Every warp loads 16 keys of each
// tile by cp.async, and computes by mma.sync:
//
//   Rows         A warp takes                         Barrier before each tile of K or V
//   up to 16     all rows, and its own 16 keys        its own warp's alone
//   more         its own bands of rows, and all keys  the block's
//
// A block barrier also follows the load of Q, and the mainloop. With up to 16 rows, the warps then
// store partials over the tiles, and combine them after one more barrier. The block writes the
// output, or one partial for each row, which the last block to end (split_counter.cuh) or the
// combine kernel takes up.
#pragma once

#include "cuda/common/long_sums.cuh"
#include "cuda/decode/combine.cuh"
#include "cuda/decode/rows.cuh"
#include "cuda/decode/scheduler.cuh"
#include "cuda/decode/split_counter.cuh"
#include "cuda/decode/stream.cuh"
#include "cuda/sm80/warp_mma.cuh"

namespace ioattn::cuda::decode {

template <KernelTraits kTraits, sm80::Method kMethod, Tile kTile>
class AttendBlock {
 public:
  IOATTN_DEVICE AttendBlock(const AttendParams& p, const Place& place) : p_(p), place_(place) {}

  IOATTN_DEVICE void run() {
    const bool few_rows = kTile.bands == 0 || place_.rows.size() <= kWarpRows;
    // The stream's first look at the page table must not queue behind the queries.
    Stream stream(p_, place_, memory_ + kTile.query_bytes(kTraits), few_rows);
    load_queries();
    stream.fill();
    if (few_rows) {
      attend_by_keys(stream);
    } else if constexpr (kTile.has_many_rows()) {
      attend_by_rows(stream);
    }
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr Features kOn = kTraits.features;
  static constexpr int kKeys = kTile.keys();
  static constexpr int kWidth = kTile.width;
  static constexpr int kPartialFloats = partial_floats(kWidth);
  static constexpr bool kWidensInRegisters = kTile.widens() && kMethod == sm80::Method::halves;
  using Stream = KeyStream<kTraits, kTile>;
  using Mma = sm80::WarpMma<kElement, kMethod>;
  using Band = WarpRows<kTraits, kTile.eight_bits != 0>;
  using Queries = sm80::View<kElement, kTile.rows(), false>;
  using Along = sm80::View<kElement, kKeys, false>;
  using Down = sm80::View<kElement, kKeys, true>;

  template <int kBands>
  struct State {
    OnlineSoftmax<kElement> softmax[kBands];
    Accumulator<kWidth> out[kBands] = {};
  };

  /// Loads the rows of the warps that will compute. Rows past the last repeat it.
  IOATTN_DEVICE void load_queries() const {
    const int rows = round_up(place_.rows.size(), max(kTile.bands, 1) * kWarpRows);
    const int byte = ptx::lane() % 8 * Vec16B::kBytes;
    for (int row = static_cast<int>(threadIdx.x / 8); row < rows; row += kTile.threads() / 8) {
      const auto [query, head] = place_.row(row);
      const char* from = p_.q.rows.at(place_.sequence, query, head) + byte;
      IOATTN_UNROLL for (int first = 0; first < kTraits.dim * Along::kBytes;
                         first += sm80::kPanelBytes) {
        char* to = Queries{memory_, 0, 0}.at(row, byte / Along::kBytes, 0, first / Along::kBytes);
        sm80::start_copy(to, from + first, first + byte < p_.q.row_bytes);
      }
    }
    sm80::cp_async_commit();
  }

  static IOATTN_DEVICE void wait_for_queries() {
    sm80::cp_async_wait<kTile.stages - 1>();
    ptx::sync_block();
  }

  IOATTN_DEVICE void attend_by_keys(Stream& stream) const {
    const u32 own_keys = warp_ * kWarpRows;
    Band band(p_, place_, 0, ptx::lane());
    if (counts_splits()) SplitCounter(p_, place_).start();
    wait_for_queries();
    if constexpr (kWidensInRegisters) {
      const float factor =
          NarrowMma<kElement>::template convert_queries<kTraits.dim>(Queries{memory_, 0, 0});
      band.scale_products(
          {ptx::shuffle(factor, thread_row(0)), ptx::shuffle(factor, thread_row(1))});
    }
    State<1> state;
    mainloop<kWarpRows>(stream, state, [&](int key) {
      Accumulator<kWarpRows> scores[1] = {};
      const Queries q = {memory_, 0, 0};
      const Along k = {stream.template next<false, !kWidensInRegisters>(), own_keys, 0};
      if constexpr (kWidensInRegisters) {
        NarrowMma<kElement>::template add_scores<kTraits.dim>(scores[0], q, k);
      } else {
        add_scores(scores, q, k);
      }
      weigh(scores, key + static_cast<int>(own_keys), kOn.skips_cells(), state,
            [only = &band](int) -> Band& { return *only; });
      const Down v = values<!kWidensInRegisters>(stream, k);
      if constexpr (kWidensInRegisters) {
        NarrowMma<kElement>::add_output(state.out[0], scores[0], v);
      } else {
        Mma::template add<kWarpRows>(state.out, scores, v);
      }
    });
    store_partials(state, ptx::any_in_block(stream.lost_keys()));
    ptx::sync_block();
    combine_warps();
    if (!counts_splits() || !SplitCounter(p_, place_).arrives_last()) return;
    IOATTN_NO_UNROLL for (int row = warp_; row < place_.rows.size(); row += kTile.warps)
      combine_row<kElement>(p_, place_, row);
  }

  [[nodiscard]] IOATTN_DEVICE bool counts_splits() const {
    return !kTile.has_many_rows() && p_.counter_tag != 0 && place_.leaves_partials();
  }

  IOATTN_DEVICE void attend_by_rows(Stream& stream) const {
    constexpr int kBands = kTile.bands;
    const auto first_row = [&](int band) { return (warp_ * kBands + band) * kWarpRows; };
    const bool has_rows = first_row(0) < place_.rows.size();
    wait_for_queries();
    State<kBands> state;
    typename Stream::Shown shown(p_, place_, place_.keys(kKeys));
    mainloop<kKeys>(stream, state, [&](int key) {
      const bool attends = has_rows && shown.shows_any(key / kKeys);
      Accumulator<kKeys> scores[kBands] = {};
      const Along k = {stream.template next<false, true>(), 0, 0};
      if (attends) {
        add_scores(scores, Queries{memory_, static_cast<u32>(first_row(0)), 0}, k);
        const bool hidden_cells =
            kOn.mask != 0 || kOn.block_mask != 0 || !shown.shows_all(key / kKeys);
        weigh(scores, key, hidden_cells, state,
              [&](int band) { return Band(p_, place_, first_row(band), ptx::fresh_lane()); });
      }
      const Down v = values<true>(stream, k);
      if (attends) Mma::template add<kKeys>(state.out, scores, v);
    });
    const bool failed = ptx::any_in_block(stream.lost_keys());
    sm80::for_each_band<kBands>([&](int band) {
      BandEpilogue<kElement>(p_, place_, first_row(band), state.softmax[band], failed)
          .store(p_, place_, first_row(band), state.out[band],
                 memory_ + first_row(band) * sm80::kPanelBytes);
    });
  }

  template <int kBands, int kCount>
  static IOATTN_DEVICE void add_scores(Accumulator<kCount> (&scores)[kBands], Queries q, Along k) {
    if constexpr (kTile.sums_as_cluster == 0) {
      Mma::template add<kTraits.dim>(scores, q, k);
    } else {
      Mma::template add<kBlockColumns>(scores, q, k);
      Accumulator<kCount> rest[kBands] = {};
      q.column = k.column = kBlockColumns;
      Mma::template add<kTraits.dim - kBlockColumns>(rest, q, k);
      sm80::for_each_band<kBands>([&](int i) { scores[i].add(rest[i]); });
    }
  }

  /// Returns the values that go with the keys `k`. Without `kWide`, a column is two 8-bit numbers.
  template <bool kWide>
  IOATTN_DEVICE Down values(Stream& stream, const Along& k) const {
    if constexpr (kTile.latent == 0) return {stream.template next<true, kWide>(), k.row, 0};
    return {k.bytes, k.row, static_cast<u32>(place_.first_column) / (kWide ? 1 : 2)};
  }

  /// Calls step(its first key) for each tile, of which a warp takes `kOwnKeys`.
  template <int kOwnKeys, int kBands, class Step>
  IOATTN_DEVICE void mainloop(const Stream& stream, State<kBands>& state, Step step) const {
    const rules::Span tiles = stream.tiles();
    int left = tiles.size();
    SavedOutput<kElement, kWidth> saved[kBands];
    sum_in_runs<kTraits, kOwnKeys>(
        left, [&] { step((tiles.end - left--) * kKeys); },
        [&] {
          sm80::for_each_band<kBands>(
              [&](int i) { saved[i].save(state.out[i], state.softmax[i]); });
        },
        [&] {
          sm80::for_each_band<kBands>(
              [&](int i) { saved[i].restore(state.out[i], state.softmax[i], p_.scale_log2); });
        });
  }

  /// Turns products into weights. band(i) gives the rows of scores[i].
  template <int kCount, int kBands, class BandOf>
  IOATTN_DEVICE void weigh(Accumulator<kCount> (&scores)[kBands], int key, bool hidden_cells,
                           State<kBands>& state, BandOf band) const {
    const auto for_each = [](auto visit) { sm80::for_each_band<kBands>(visit); };
    for_each([&](int i) { band(i).score(scores[i], key); });
    if (hidden_cells || ptx::any_lane(!place_.unmasked.holds({key, key + kCount}))) {
      for_each([&](int i) {
        auto&& rows = band(i);
        rows.mask(scores[i], key, rows.template find_visible<kCount>(key));
      });
    }
    for_each([&](int i) { state.softmax[i].update_max(scores[i], p_.scale_log2); });
    for_each([&](int i) {
      if (state.softmax[i].needs_rescale()) state.softmax[i].rescale(state.out[i]);
    });
    for_each([&](int i) {
      state.softmax[i].exponentiate(scores[i], p_.scale_log2);
      if constexpr (kOn.dropout != 0) band(i).drop(scores[i], key);
    });
  }

  [[nodiscard]] IOATTN_DEVICE float* warp_partial(int row) const {
    return reinterpret_cast<float*>(memory_) + row * kPartialFloats;
  }

  IOATTN_DEVICE void store_partials(State<1>& state, bool failed) const {
    Accumulator<kWidth>& out = state.out[0];
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      float* partial = warp_partial(warp_ * kWarpRows + thread_row(r));
      IOATTN_UNROLL for (int first = 0; first < kWidth; first += kWidensInRegisters ? 16 : 8) {
        if constexpr (kWidensInRegisters) {
          *reinterpret_cast<ptx::Float4*>(partial + first + 2 * thread_column()) =
              NarrowMma<kElement>::adjacent_columns(out, r, first);
        } else {
          *reinterpret_cast<ptx::Float2*>(partial + first + thread_column()) = {
              out.at(r, first / 4), out.at(r, first / 4 + 1)};
        }
      }
      const auto [row_max, row_sum] = state.softmax[0].total(r, 1);
      if (thread_column() == 0)
        *reinterpret_cast<ptx::Float2*>(partial + kWidth) = {row_max,
                                                             failed ? ptx::nan() : row_sum};
    }
  }

  IOATTN_DEVICE void combine_warps() const {
    for (int row = warp_; row < place_.rows.size(); row += kTile.warps) {
      for_each_four(kWidth, [&](int column) {
        Sums sums;
        sums.add<kTile.warps, kWarpRows * kPartialFloats>(
            {warp_partial(row) + column, warp_partial(row) + kWidth}, kTile.warps, p_.scale_log2);
        if (place_.leaves_partials())
          return sums.store(partial_of_split(p_, place_, row, column, place_.split));
        end_row<kElement>(p_, place_, row, column, sums);
      });
    }
  }

  const AttendParams& p_;
  const Place& place_;
  char* memory_ = &ptx::shared_memory<char>();
  int warp_ = ptx::warp();
};

/// KV heads are adjacent among the blocks, as they usually are in memory.
template <KernelTraits kTraits, sm80::Method kMethod, Tile kTile>
IOATTN_DEVICE void attend(const AttendParams& p) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const int number = static_cast<int>(blockIdx.x) / p.blocks_per_work_tile;
  const int block = static_cast<int>(blockIdx.x) % p.blocks_per_work_tile;
  const WorkTile work = p.work_tiles != nullptr
                            ? load(p.work_tiles + number)
                            : take_unlisted(p, number, block == 0 && threadIdx.x == 0);
  if (work.num_splits == 0) return;
  const Place place(p, work, block);
  if constexpr (kTile.keeps_place()) {
    static_assert(sizeof(Place) <= kPlaceBytes);
    auto* kept = reinterpret_cast<Place*>(&ptx::shared_memory<char>() + kTile.tiles_bytes(kTraits));
    if (threadIdx.x == 0) store(place, kept);
    ptx::sync_block();
    AttendBlock<kTraits, kMethod, kTile>(p, *kept).run();
  } else {
    AttendBlock<kTraits, kMethod, kTile>(p, place).run();
  }
}

}  // namespace ioattn::cuda::decode
