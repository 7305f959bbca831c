// How a call's tiles are split and shared out among blocks. It compiles on both sides. Costs are in
// keys, and a tile stands for one work tile of each KV head.
#pragma once

#include "rules/order.h"

namespace ioattn::cuda::decode {

/// Splits each sequence's keys without regard to the order of the work.
struct SplitKv {
  /// One work tile should have this fraction of the call's cost. It is 0 if the splits must not
  /// depend on other sequences.
  float cost_fraction;
  int least_keys;
  int max_splits;
  int most_rows;     ///< A sequence with more rows is not split.
  bool rounds_down;  ///< The splits then fit into one wave.

  [[nodiscard]] IOATTN_RULE bool is_invariant() const { return cost_fraction == 0; }

  /// `cost` sums the keys of all tiles.
  [[nodiscard]] IOATTN_RULE int num_splits(int rows, int keys, float cost) const {
    const float even = max(cost * cost_fraction, static_cast<float>(least_keys));
    const float ideal_splits = static_cast<float>(keys) / even - (rounds_down ? 0.49F : 0);
    return rows > most_rows ? 1 : nearest(ideal_splits, max_splits);
  }

  /// Bounds the work tiles that are splits, if at most `tiles` can be split.
  [[nodiscard]] IOATTN_RULE i64 max_split_work_tiles(i64 tiles) const {
    const i64 all = max_splits > 1 ? tiles * max_splits : 0;
    return is_invariant() ? all : min(all, static_cast<i64>(kRounding / cost_fraction) + 1);
  }

  /// Bounds all work tiles. A tile gains fewer of them than its ideal splits.
  [[nodiscard]] IOATTN_RULE i64 max_work_tiles(i64 tiles) const {
    const i64 all = tiles * max_splits;
    return is_invariant() ? all : min(all, tiles + static_cast<i64>(1 / cost_fraction));
  }

  /// At worst, rounding turns one and a half ideal splits into two.
  static constexpr float kRounding = 4.0F / 3;

  static IOATTN_RULE int nearest(float ideal_splits, int most) {
    return clamp((static_cast<int>(2 * ideal_splits) + 1) / 2, 1, most);
  }
};

/// Sums over a call's tiles. A tile is *long* if it has over three quarters of the longest's keys.
struct Census {
  float longest = 0;
  float tiles = 0;
  float long_tiles = 0;
  float long_rows = 0;
  float long_keys = 0;
  float other_keys = 0;

  [[nodiscard]] IOATTN_RULE bool is_long(int keys) const {
    return static_cast<float>(keys) > 0.75F * longest;
  }

  IOATTN_RULE void add(int rows, int keys) {
    const bool counts = is_long(keys);
    tiles += 1;
    long_tiles += counts ? 1 : 0;
    long_rows += counts ? static_cast<float>(rows) : 0;
    long_keys += counts ? static_cast<float>(keys) : 0;
    other_keys += counts ? 0 : static_cast<float>(keys);
  }
};

/// Blocks take the longest work tiles first, so short ones fill the gaps by themselves. Long ones
/// run in waves. Those in the waves that fit into an even share of the call stay whole, and only
/// the rest are split, which keeps the partials few. If no wave fits, any tile may be split.
class Balance {
 public:
  /// `at_once` tiles run at a time.
  IOATTN_RULE Balance(const Census& census, float at_once)
      : census_(census),
        at_once_(at_once),
        share_((census.long_keys + census.other_keys + census.tiles * kWorkTileCost) / at_once),
        waves_(round_down(share_ / (census.longest + kWorkTileCost))),
        whole_(min(round_down(waves_ * at_once), census.long_tiles)) {}

  /// Bounds the work tiles that are splits.
  static IOATTN_RULE int max_split_work_tiles(float at_once) {
    return static_cast<int>(kMostSplitWaves * at_once) + 1;
  }

  [[nodiscard]] IOATTN_RULE bool keeps_all_whole() const { return whole_ >= census_.long_tiles; }

  /// Estimates the time that follows the whole waves, if the longest tile has `num_splits`. It is
  /// infinite if there is no room for their partials.
  [[nodiscard]] IOATTN_RULE float time_with(int num_splits) const {
    const auto splits = static_cast<float>(num_splits);
    const float rest = census_.long_tiles - whole_;
    const float others = waves_ > 0 ? 0 : census_.other_keys / max(census_.longest, 1.0F);
    const float work_tiles = splits * (rest + SplitKv::kRounding * others);
    if (num_splits > 1 && work_tiles > kMostSplitWaves * at_once_) return kInfinite<float>;
    const float keys = census_.longest / splits;
    // A partial is written and read again, in fp32.
    const float partial =
        num_splits > 1 ? 2 * census_.long_rows / max(census_.long_tiles, 1.0F) : 0;
    const float waves = -round_down(-rest * splits / at_once_);
    const float added = (rest + others) * ((splits - 1) * kWorkTileCost + splits * partial);
    const float ragged_end = others / max(rest + others, 1.0F) * keys / 4;
    const float even = share_ - waves_ * (census_.longest + kWorkTileCost) + added / at_once_;
    return max(waves * (keys + kWorkTileCost + partial), even + ragged_end) +
           (num_splits > 1 ? kCombineCost : 0);
  }

  /// Returns a tile's splits, if the longest has `most`. `rank` counts the long tiles before it.
  [[nodiscard]] IOATTN_RULE int num_splits(int keys, int rank, int most) const {
    const bool whole = census_.is_long(keys) ? static_cast<float>(rank) < whole_ : waves_ > 0;
    if (whole || most == 1) return 1;
    return SplitKv::nearest(static_cast<float>(keys) / census_.longest * static_cast<float>(most),
                            most);
  }

  /// Returns about the most keys that a work tile is left with.
  [[nodiscard]] IOATTN_RULE float longest_work_tile(int most) const {
    return waves_ > 0 ? census_.longest
                      : min(1.0F, 1.5F / static_cast<float>(most)) * census_.longest;
  }

 private:
  static constexpr float kWorkTileCost = 128;
  static constexpr float kCombineCost = 256;
  static constexpr float kMostSplitWaves = 3;

  static IOATTN_RULE float round_down(float x) {
    const auto truncated = static_cast<float>(static_cast<i64>(x));
    return truncated > x ? truncated - 1 : truncated;
  }

  Census census_;
  float at_once_;
  float share_;
  float waves_;
  float whole_;
};

/// A sequence with several tiles reads its keys from the L2 cache, and is bound by the tensor
/// cores. One with a single tile is bound by memory. Persistent blocks divide themselves between a
/// queue of each kind, so that both limits are worked on at once, as in POD-Attention (Kamath et
/// al., 2025). A block whose queue is empty moves to the other.
struct Queues {
  enum Kind : int { kComputeBound, kMemoryBound, kKinds };

  rules::TileOrder orders[kKinds];  ///< In the list, the second queue's tiles follow the first's.
  int taken[kKinds];
  int compute_blocks;  ///< The first so many blocks start with the first queue.

  /// Gives the first queue at least its share of the blocks, such that it runs in whole waves.
  IOATTN_RULE void divide(int blocks, float compute_share) {
    const int work_tiles = orders[kComputeBound].size();
    const int share = max(static_cast<int>(static_cast<float>(blocks) * compute_share), 1);
    compute_blocks = ceil_div(work_tiles, max(work_tiles / share, 1));
  }
};

}  // namespace ioattn::cuda::decode
