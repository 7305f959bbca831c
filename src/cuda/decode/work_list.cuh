// One block lists a call's work tiles, which follow from lengths that the host never learns. Long
// work tiles come first. Sums and ranks are taken in a fixed order, so the splits are repeatable;
// only the places in the lists, which change no result, depend on timing.
#pragma once

#include "cuda/decode/numbering.cuh"

namespace ioattn::cuda::decode {

/// The whole block calls this, and every thread gets the results.
template <int kCount, class Combine>
IOATTN_DEVICE void reduce_in_block(float (&values)[kCount], Combine combine) {
  constexpr int kWarps = kPrepareDecodingThreads / 32;
  __shared__ float of_warps[kCount][kWarps];
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
    const float own = among_lanes<32>(values[i], combine);
    if (ptx::lane() == 0) of_warps[i][threadIdx.x / 32] = own;
  }
  ptx::sync_block();
  IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
    values[i] = among_lanes<kWarps>(of_warps[i][threadIdx.x % kWarps], combine);
  ptx::sync_block();
}

/// Sorts the work tiles by counting, with a bin for each lane in each of the Queues.
class WorkLister {
 public:
  IOATTN_DEVICE WorkLister(const Planning& p, const rules::Sequences& sequences) : p_(p) {
    const TileNumbering numbering(p, sequences);
    numbers_ = numbering.size();
    IOATTN_NO_UNROLL for (int i = max(numbers_ - 1, 0) / kPrepareDecodingThreads *
                                      kPrepareDecodingThreads +
                                  thread();
                          i >= 0; i -= kPrepareDecodingThreads) {
      first_ = numbering.at(i);
      if (i >= kPrepareDecodingThreads && i < numbers_) store(first_, p.found + i);
    }
  }

  IOATTN_DEVICE void run() {
    __shared__ Counts counts;
    if (thread() < sizeof counts / sizeof(int)) reinterpret_cast<int*>(&counts)[thread()] = 0;
    take_census();
    const Balance balance(census_, p_.at_once());
    const int most_splits = p_.balances ? best_splits(balance) : 1;

    for_each_split(balance, most_splits, [&](const FoundTile& tile, int num_splits, int bin) {
      ptx::fetch_and_add_shared(&counts.bins[kind_of(tile)][bin], num_splits);
    });
    ptx::sync_block();
    if (thread() < 32) turn_bins_into_starts(counts);
    ptx::sync_block();
    const int listed = counts.ends[Queues::kMemoryBound];
    // The last warp is the least likely to have tiles.
    if (p_.queues != nullptr && thread() == kPrepareDecodingThreads - 1)
      start_queues(counts.ends[Queues::kComputeBound], listed, most_splits > 1);
    for_each_split(balance, most_splits, [&](const FoundTile& tile, int num_splits, int bin) {
      list(tile, num_splits,
           ptx::fetch_and_add_shared(&counts.bins[kind_of(tile)][bin], num_splits), counts);
    });
    if (p_.queues == nullptr) end_list(p_.work_tiles + listed, p_.work_tile_count - listed);
    ptx::sync_block();
    end_list(p_.unfinished + counts.unfinished, p_.unfinished_count - counts.unfinished);
  }

 private:
  struct Counts {
    int bins[Queues::kKinds][32];
    int ends[Queues::kKinds];
    int unfinished;
    int partial_rows;
  };

  static IOATTN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

  static IOATTN_DEVICE int kind_of(const FoundTile& tile) {
    return tile.is_only ? Queues::kMemoryBound : Queues::kComputeBound;
  }

  /// All threads take equally many turns. Most calls need one, whose tiles stay in registers.
  template <class Visit>
  IOATTN_DEVICE void for_each_tile(Visit visit) const {
    FoundTile tile = first_;
    IOATTN_NO_UNROLL for (int next = kPrepareDecodingThreads;; next += kPrepareDecodingThreads) {
      visit(tile);
      if (next >= numbers_) return;
      tile = next + thread() < numbers_ ? p_.found[next + thread()] : FoundTile{};
    }
  }

  IOATTN_DEVICE void take_census() {
    float longest[1] = {0};
    for_each_tile([&](const FoundTile& tile) {
      longest[0] = max(longest[0], static_cast<float>(tile.keys));
    });
    reduce_in_block(longest, [](float a, float b) { return max(a, b); });
    Census own = {.longest = longest[0]};
    float compute_keys = 0;
    for_each_tile([&](const FoundTile& tile) {
      if (tile.rows > 0) own.add(tile.rows, tile.keys);
      if (!tile.is_only) compute_keys += static_cast<float>(tile.keys);
    });
    float sums[] = {own.tiles,     own.long_tiles, own.long_rows,
                    own.long_keys, own.other_keys, compute_keys};
    reduce_in_block(sums, [](float a, float b) { return a + b; });
    census_ = {longest[0], sums[0], sums[1], sums[2], sums[3], sums[4]};
    compute_share_ = sums[5] / max(census_.long_keys + census_.other_keys, 1.0F);
  }

  /// Each thread tries one number of splits, and puts it in the last bits of its estimate.
  [[nodiscard]] IOATTN_DEVICE int best_splits(const Balance& balance) const {
    constexpr u32 kLastBits = kPrepareDecodingThreads - 1;
    const int allowed = p_.split_kv.num_splits(0, static_cast<int>(census_.longest), 0.0F);
    if (allowed == 1 || balance.keeps_all_whole()) return 1;
    const int own = thread() + 1;
    const float time = own > allowed ? 2e30F : clamp(balance.time_with(own), 1.0F, 1e30F);
    float best[1] = {ptx::from_bits((ptx::to_bits(time) & ~kLastBits) | (own - 1))};
    reduce_in_block(best, [](float a, float b) { return min(a, b); });
    return static_cast<int>(ptx::to_bits(best[0]) & kLastBits) + 1;
  }

  /// Returns the threads before this one whose condition holds, plus `total`, and adds all to it.
  static IOATTN_DEVICE int rank_in_block(bool condition, int& total) {
    __shared__ int of_warps[kPrepareDecodingThreads / 32];
    const u32 lanes = ptx::ballot(condition);
    if (ptx::lane() == 0) of_warps[thread() / 32] = count_bits(lanes);
    ptx::sync_block();
    const int ends =
        sum_up_to_lane(ptx::lane() < kPrepareDecodingThreads / 32 ? of_warps[ptx::lane()] : 0);
    const int rank = total + ptx::shuffle(ends, thread() / 32) - count_bits(lanes >> ptx::lane());
    total += ptx::shuffle(ends, 31);
    ptx::sync_block();
    return rank;
  }

  /// Calls visit(tile, its splits, their bin).
  template <class Visit>
  IOATTN_DEVICE void for_each_split(const Balance& balance, int most_splits, Visit visit) const {
    const float bins_per_key = 32 / max(balance.longest_work_tile(most_splits), 1.0F);
    int long_tiles = 0;
    for_each_tile([&](const FoundTile& tile) {
      const int rank = most_splits > 1 ? rank_in_block(census_.is_long(tile.keys), long_tiles) : 0;
      if (tile.rows == 0) return;
      const int rows = tile.work.sequence.visibility.queries * p_.group.value;
      const int num_splits = p_.balances ? balance.num_splits(tile.keys, rank, most_splits)
                                         : p_.split_kv.num_splits(rows, tile.keys, 0);
      const float keys = static_cast<float>(tile.keys) / static_cast<float>(num_splits);
      visit(tile, num_splits, 31 - min(static_cast<int>(keys * bins_per_key), 31));
    });
  }

  static IOATTN_DEVICE void turn_bins_into_starts(Counts& counts) {
    int before = 0;
    IOATTN_UNROLL for (int kind = 0; kind < Queues::kKinds; ++kind) {
      const int count = counts.bins[kind][ptx::lane()];
      const int end = before + sum_up_to_lane(count);
      counts.bins[kind][ptx::lane()] = end - count;
      before = ptx::shuffle(end, 31);
      if (ptx::lane() == 0) counts.ends[kind] = before;
    }
  }

  IOATTN_DEVICE void list(const FoundTile& tile, int num_splits, int entry, Counts& counts) const {
    WorkTile work = tile.work;
    work.num_splits = num_splits;
    work.first_partial = -1;
    int unfinished = 0;
    if (num_splits > 1 || work.prefix_keys > 0 || p_.cascade.pass == Cascade::Pass::prefix) {
      work.first_partial = ptx::fetch_and_add_shared(&counts.partial_rows, num_splits * tile.rows);
      unfinished = ptx::fetch_and_add_shared(&counts.unfinished, num_splits);
    }
    IOATTN_NO_UNROLL for (work.split = 0; work.split < num_splits; ++work.split) {
      store(work, p_.work_tiles + entry + work.split);
      if (work.leaves_partials() && p_.unfinished_count > 0)
        store(work, p_.unfinished + unfinished + work.split);
    }
  }

  static IOATTN_DEVICE void end_list(WorkTile* unused, int count) {
    for_each_in_block(count, [&](int i) { unused[i].num_splits = 0; });
  }

  /// Splits must come after the whole tiles of all heads, so with them no head goes ahead.
  IOATTN_DEVICE void start_queues(int compute_bound, int listed, bool has_splits) const {
    const int heads = p_.blocks_per_work_tile.value;
    Queues queues = {
        .orders = {{heads, compute_bound, heads}, {heads, listed - compute_bound, heads}}};
    if (compute_bound > 0 && !has_splits)
      queues.orders[0] = rules::TileOrder::of(heads, compute_bound, p_.resident_blocks, false);
    queues.divide(p_.resident_blocks, compute_share_);
    *p_.queues = queues;
  }

  const Planning& p_;
  int numbers_;
  FoundTile first_;
  Census census_;
  float compute_share_ = 0;
};

}  // namespace ioattn::cuda::decode
