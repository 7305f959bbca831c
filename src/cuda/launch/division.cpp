// A cost model of the backward pass, and the choices that follow from it. On Hopper, the traffic of
// the dQ accumulator in the L2 cache bounds the pass.
//
// The unit of time is a step of the mainloop, which takes about as long whatever the tile shape.
#include "cuda/launch/division.h"

#include <cmath>

#include "cuda/launch/tiling.h"

namespace ioattn::cuda {
namespace {

/// A work tile's prologue and epilogue take this long.
constexpr double kWorkTileOverhead = 1;
/// A split writes its dK and dV, and one more launch reads them again.
constexpr double kSplitOverhead = 1;
constexpr double kLaunchOverhead = 2;
/// Splits take workspace, so more of them must cut the time to this fraction.
constexpr double kSplitThreshold = 0.975;
/// They may always take so much. Any more must fit beside one KV head's dQ in chunks_of().
constexpr double kSplitBytes = 48 << 20;

/// This much passes between a work tile's dQ MMA and its successor's acquire of the semaphore.
constexpr double kSemaphoreLatency = 2;
/// Unequal work tiles of more than kClumpingSteps start in clumps rather than at even intervals.
/// Under `deterministic` they then wait as if the latency were longer.
constexpr double kClumpingSteps = 48;
constexpr double kClumpedSemaphoreLatency = 4.5;

/// The in-kernel dQ reduction saves a work tile about 3.5 steps, and its semaphores slow every step
/// by 2 to 3%. Beyond this length it is used only under `deterministic`, which needs them anyway.
constexpr double kInKernelReductionSteps = 96;

/// Unequal work tiles start at intervals. If those exceed kL2ReuseInterval, a tile of queries has
/// left the L2 cache before the next work tile reads it, and every step is slower.
constexpr double kL2ReuseInterval = 1.5;
constexpr double kL2MissSlowdown = 1.1;

/// Over few keys, a head's long work tiles start together and queue at each tile of dQ. The first
/// wave is slower by this share, and later ones have drifted apart.
constexpr double kQueuingShare = 0.25;
constexpr double kFewKeysPerQuery = 1.0 / 8;

/// Under a block mask, work tiles of no more steps than this are nearly equal.
constexpr int kFewSteps = 16;

/// Counts the steps of a work tile that has one query head.
struct Steps {
  double all;  ///< This many tiles of queries exist.
  double longest;
  double mean;
};

/// Samples the first, middle and last keys. Packed sequences are taken to be equally long.
Steps steps_of(const Problem& problem, const Geometry& tile) {
  const rules::Sequences& all = problem.sequences;
  const int count = all.per_entry();
  const rules::Visibility one =
      all.positions.visibility(ceil_div(problem.queries, count), ceil_div(problem.keys, count));
  const auto from_key = [&](int key) {
    const rules::Span queries = one.queries_of_any({key, key + tile.keys});
    return static_cast<double>(max(rules::tiles_of(queries, tile.queries).size(), 1));
  };
  const double first = from_key(0);
  const double middle = from_key(one.keys / 2);
  const double last = from_key(one.keys - 1);
  return {.all = static_cast<double>(ceil_div(one.queries, tile.queries)),
          .longest = max(max(first, middle), last),
          .mean = (first + 2 * middle + last) / 4};
}

class CostModel {
 public:
  /// The GPU runs `blocks` work tiles at once.
  CostModel(const Problem& problem, const Geometry& tile, int blocks)
      : problem_(problem),
        blocks_(blocks),
        filled_(static_cast<double>(problem.dim) / tile.width),
        first_wave_queues_(tile.persistent && problem.keys > tile.keys &&
                           problem.keys <= kFewKeysPerQuery * problem.queries),
        steps_(steps_of(problem, tile)),
        key_tiles_(static_cast<double>(most_tiles(problem, problem.keys, tile.keys)) *
                   problem.batch * problem.kv_heads) {}

  /// With few KV heads or few keys, one work tile for each tile of keys would leave most of the GPU
  /// idle.
  [[nodiscard]] Splits best_splits() const {
    const int group = problem_.group();
    Splits best;
    // Splits of the heads are always equal, so the queries are split only once those have run out.
    for (int count = 2; count <= most_splits(); ++count) {
      const Splits splits = {min(count, group), max(count / group, 1)};
      const bool divides = group % count == 0 || count % group == 0;
      if (divides && time(splits) < kSplitThreshold * time(best)) best = splits;
    }
    return best;
  }

  [[nodiscard]] bool reduces_in_kernel(Splits splits) const {
    // A mask can make one work tile far longer than the rest, which must not wait for it.
    const bool waits_little = problem_.block_mask.on() && steps_.longest <= kFewSteps;
    if (problem_.mask_mod != nullptr || (has_irregular_mask(problem_) && !waits_little))
      return false;
    if (problem_.deterministic) return true;
    // The saving is for each tile of dQ, and the cost for each of its contributors.
    const double queries_per_key = static_cast<double>(problem_.queries) / problem_.keys;
    // A dim that leaves part of the tile idle saves less, and its shorter steps wait more.
    const double longest = kInKernelReductionSteps * max(filled_ * filled_, 0.3);
    return !queues_at_dq(splits, queries_per_key) &&
           steps_.mean <= longest * max(queries_per_key, 1.0);
  }

  /// Returns how many heads must alternate in the schedule for a work tile to start one semaphore
  /// latency after its predecessor.
  [[nodiscard]] double heads_to_hide_latency(Splits splits) const {
    const double duration = steps_.mean * problem_.group() / splits.count() + kWorkTileOverhead;
    const bool clumped =
        problem_.deterministic && !has_equal_tiles(problem_) && steps_.mean > kClumpingSteps;
    return (clumped ? kClumpedSemaphoreLatency : kSemaphoreLatency) * blocks_ / duration;
  }

  [[nodiscard]] bool is_long() const { return steps_.mean > kInKernelReductionSteps; }

 private:
  /// A head's equal work tiles that start together reach each tile of dQ together, and queue there.
  /// So do those of one head that fill many waves. The factors are fitted to measurements.
  [[nodiscard]] bool queues_at_dq(Splits splits, double queries_per_key) const {
    const double kv_heads = static_cast<double>(problem_.batch) * problem_.kv_heads;
    const double tiles_per_head = key_tiles_ / kv_heads;
    const bool one_wave = key_tiles_ * splits.count() <= blocks_;
    const bool few_heads = 2.5 * kv_heads * splits.count() < blocks_ && tiles_per_head > 6;
    const bool long_tiles = queries_per_key >= 3 * splits.queries;
    return (has_equal_tiles(problem_) && (one_wave || few_heads) && !long_tiles) ||
           tiles_per_head > 8 * blocks_;
  }

  [[nodiscard]] int most_splits() const {
    const double other_heads = static_cast<double>(problem_.batch) * problem_.kv_heads - 1;
    const double their_dq = 4.0 * other_heads * problem_.group() * problem_.queries * problem_.dim;
    const double room = kSplitBytes + their_dq * static_cast<double>(size_of(problem_.dtype)) / 2;
    return static_cast<int>(min<double>(blocks_, room / gradient_bytes(problem_)));
  }

  /// The pass lasts as long as its waves, or as its longest work tile.
  [[nodiscard]] double time(Splits splits) const {
    const int count = splits.count();
    const double heads = static_cast<double>(problem_.group()) / splits.heads;
    const double overhead = kWorkTileOverhead + (count > 1 ? kSplitOverhead : 0);
    const double share = std::ceil(steps_.all / splits.queries);
    const double longest = min(steps_.longest, share) * heads + overhead;
    const double waves = key_tiles_ * count / blocks_;
    const double mean = steps_.mean * heads / splits.queries + overhead;
    const double slowdown = mean / blocks_ > kL2ReuseInterval ? kL2MissSlowdown : 1;
    // Beyond two waves, unequal work tiles no longer pair up, and end unevenly.
    const double unequal = mean * waves * slowdown + (waves > 2 ? longest / 4 : 0);
    const double equal = longest * (std::ceil(waves) + (first_wave_queues_ ? kQueuingShare : 0));
    const double all = has_equal_tiles(problem_) ? equal : unequal;
    return max(all, longest) + (count > 1 ? kLaunchOverhead : 0);
  }

  const Problem& problem_;
  int blocks_;
  double filled_;  ///< The dim is this share of the tile's width.
  bool first_wave_queues_;
  Steps steps_;
  double key_tiles_;  ///< This counts those of all KV heads and batch entries.
};

}  // namespace

double gradient_bytes(const Problem& problem) {
  return static_cast<double>(size_of(problem.dtype)) * problem.keys *
         (round_up(problem.dim, 8) + round_up(problem.v_dim, 8));
}

Division divide_backward(const Problem& problem, const Geometry& tile, int multiprocessors) {
  const int blocks = tile.at_once(multiprocessors);
  const CostModel model(problem, tile, blocks);
  const Splits splits = model.best_splits();
  // Only the persistent kernels have dQ store warps.
  if (!tile.persistent) return {.splits = splits, .blocks = blocks};
  Division division = {
      .splits = splits,
      .reduces_in_kernel = model.reduces_in_kernel(splits),
      // Interleaving more heads at the end would cost more in the L2 cache than an even end gains.
      .blocks = has_irregular_mask(problem) ? blocks : ceil_div(blocks, 4)};
  if (!division.reduces_in_kernel && !problem.deterministic) return division;

  // A release after every second step halves the fences and doubles the latency. Long work tiles
  // gain by that, if there are heads enough to hide it.
  const double interleave = model.heads_to_hide_latency(splits);
  const double heads = static_cast<double>(problem.batch) * problem.kv_heads * splits.count();
  const bool defers_releases =
      division.reduces_in_kernel && model.is_long() && 2 * interleave <= heads;
  division.release_every_step = problem.deterministic && !defers_releases;
  division.head_interleave = max(static_cast<int>((defers_releases ? 2 : 1) * interleave), 1);
  return division;
}

}  // namespace ioattn::cuda
