#include "cuda/sm80/short_kernels.h"

#include <bit>

#include "cuda/launch/options.h"
#include "cuda/launch/tiling.h"
#include "cuda/sm80/launch.h"
#include "cuda/sm80/tiles.h"

namespace ioattn::cuda::sm80 {
namespace {

constexpr int kWidestShort = 128;  // The accumulators of wider rows would not fit the registers.
/// Packed sequences take four more launches, which only so many short heads repay.
constexpr int kFewestPacked = 2048;
/// Of packed sequences with a mean length of n, about kMeanOfShort / n are taken to be short.
constexpr double kMeanOfShort = 24;
/// Backward, a block takes a group's heads in turn. A larger group needs blocks enough for a GPU.
constexpr int kLargestLoneGroup = 8;
constexpr int kBlocksToFill = 128;
/// A multiprocessor gets this many runs, which evens out their lengths.
constexpr int kBlocksForRuns = 96;
/// It gets fewer if each run loads a bias to keep.
constexpr int kBlocksForBiasRuns = 8;

/// Returns the rows of each square tile that the call needs.
std::vector<int> sizes_for(const Problem& problem) {
  const int longest = max(problem.queries, problem.keys);
  const int count = problem.sequences.count;
  if (max(problem.dim, problem.v_dim) > kWidestShort || problem.q_has_8_bits) return {};
  if (!problem.sequences.packed()) {
    if (longest > kLongestShort) return {};
    return {static_cast<int>(std::bit_ceil<u32>(max(longest, kWarpRows)))};
  }
  const int mean = max(longest / max(count, 1), 1);
  const double short_heads = min(kMeanOfShort / mean, 1.0) * count * problem.heads;
  if (short_heads < kFewestPacked || mean > 2 * kLongestShort) return {};
  return {kLongestShort, kLongestShort / 2, kLongestShort / 4};
}

/// A block takes `group` query heads.
ShortPass pass_for(const Problem& problem, int group) {
  const rules::Broadcast& bias = problem.changes.bias;
  const bool packed = problem.sequences.packed();
  const bool keeps_bias = bias.on() && bias.batch_stride == 0 && !packed && group == 1;
  const bool has_lengths = problem.sequences.key_counts.given() || has_padding_mask(problem);
  return {.packed = packed ? 1 : 0,
          .keeps_bias = keeps_bias ? 1 : 0,
          .has_lengths = keeps_bias && has_lengths ? 1 : 0,
          .grouped = group > 1 ? 1 : 0};
}

/// Returns the blocks on a multiprocessor, for a kernel that holds sums from one step to the next.
int resident_with_sums(const ShortBackward& kernel) {
  constexpr int kNarrowWarps = 12;  // Rows of 32 leave registers for so many.
  const bool narrow = kernel.tile.width <= 32 && kernel.build.method == Method::halves;
  return (narrow ? kNarrowWarps : kResidentWarps) / kernel.tile.warps;
}

/// Makes at most about so many `blocks`.
SequenceRuns runs_of(const Problem& problem, const ShortPass& pass, int heads, i64 blocks) {
  const int count = problem.sequences.count;
  expect_few_tiles(count, heads, kWarpRows);
  if (!pass.has_runs()) return {heads, 1};
  return {heads, static_cast<int>(ceil_div<i64>(count, max<i64>(blocks / heads, 1)))};
}

template <class Tile>
KernelSource short_instance(const ShortKernel<Tile>& kernel, const std::string& function,
                            const char* params, const char* tile, int resident) {
  return source_of(Stub{.header = "sm80/" + function + ".cuh",
                        .scope = "ioattn::cuda::sm80",
                        .function = function,
                        .template_arguments = template_arguments_of(kernel.build) + ", " +
                                              to_source(tile, kernel.tile) + ", " +
                                              to_source("ShortPass", kernel.pass),
                        .params = params,
                        .threads = kernel.tile.threads(),
                        .resident = resident,
                        .architecture = kernel.build.architecture,
                        .definitions = definitions_of(kernel.build.traits)});
}

Launch shape_of_runs(const rules::Sequences& sequences, const SequenceRuns& runs, int threads,
                     int shared_bytes) {
  return {.blocks = static_cast<unsigned>(ceil_div(sequences.count, runs.length) * runs.heads),
          .threads = static_cast<unsigned>(threads),
          .shared_bytes = static_cast<unsigned>(shared_bytes)};
}

}  // namespace

std::vector<ShortForward> short_forward_kernels(const Problem& problem, const Target& target) {
  const Build build = build_for(problem, target, traits_of(problem, 16));
  std::vector<ShortForward> kernels;
  for (const int size : sizes_for(problem)) {
    const ForwardTile tile = {.width = max(build.traits.dim, build.traits.v_dim),
                              .warps = size / kWarpRows,
                              .bands = 1,
                              .keys = size};
    if (tile.shared_bytes(build.traits.element) > target.shared_bytes) return {};
    kernels.push_back({build, tile, pass_for(problem, 1)});
  }
  return kernels;
}

std::vector<ShortBackward> short_backward_kernels(const Problem& problem, const Target& target,
                                                  bool sums_bias) {
  const i64 blocks = i64{problem.sequences.count} * problem.kv_heads;
  if (problem.group() > kLargestLoneGroup && blocks < kBlocksToFill) return {};
  Build build = build_for(problem, target, backward_traits_of(problem, 16));
  build.traits.features.guards = 1;  // They cost little here, and so one kernel serves either way.
  ShortPass pass = pass_for(problem, problem.group());
  pass.sums_bias = sums_bias ? 1 : 0;
  std::vector<ShortBackward> kernels;
  for (const int size : sizes_for(problem)) {
    const auto width = std::bit_ceil<u32>(max(build.traits.dim, build.traits.v_dim));
    const BackwardTile tile = {.width = static_cast<int>(width),
                               .warps = size / kWarpRows,
                               .bands = 1,
                               .keys = size,
                               .queries = size,
                               .stages = 1};
    if (tile.short_shared_bytes(build.traits.element) > target.shared_bytes) return {};
    kernels.push_back({build, tile, pass});
  }
  return kernels;
}

SequenceRuns runs_for(const Problem& problem, const ShortForward& kernel, const Gpu& gpu) {
  const int blocks = kernel.pass.keeps_bias != 0 ? kBlocksForBiasRuns : kBlocksForRuns;
  return runs_of(problem, kernel.pass, problem.heads, i64{blocks} * gpu.multiprocessors);
}

SequenceRuns runs_for(const Problem& problem, const ShortBackward& kernel, const Gpu& gpu) {
  // Each run of a bias's gradient has sums of its own, so those runs make just one wave.
  const int blocks = kernel.pass.sums_bias != 0 ? resident_with_sums(kernel) : kBlocksForRuns;
  return runs_of(problem, kernel.pass, problem.kv_heads, i64{blocks} * gpu.multiprocessors);
}

KernelSource source_of(const ShortForward& kernel) {
  return short_instance(kernel, "short_forward", "ForwardParams", "ForwardTile", 0);
}

KernelSource source_of(const ShortBackward& kernel) {
  // Left to choose, the compiler spills in these forms.
  const bool holds_sums = kernel.pass.grouped != 0 || kernel.pass.keeps_bias != 0;
  return short_instance(kernel, "short_backward", "ShortBackwardParams", "BackwardTile",
                        holds_sums ? resident_with_sums(kernel) : 0);
}

void add_launch(const ShortForward& kernel, const Arrays& arrays, const CommonForward& common,
                LaunchList& launches) {
  const Launch shape = shape_of_runs(common.sequences, common.runs, kernel.tile.threads(),
                                     kernel.tile.shared_bytes(kernel.build.traits.element));
  launches.add(kernel, shape, [=](const Relocator& to) {
    const Arrays x = to(arrays);
    return ForwardParams{to(common), matrix(x.q), matrix(x.k), matrix(x.v), matrix(x.out)};
  });
}

void relocate(ShortInputs& x, const Relocator& to) {
  to.update(x.runs.served, x.rows, x.bias_sums);
}

void add_launch(const ShortBackward& kernel, const Arrays& arrays, const CommonBackward& common,
                const ShortInputs& inputs, LaunchList& launches) {
  const Launch shape = shape_of_runs(common.sequences, inputs.runs, kernel.tile.threads(),
                                     kernel.tile.short_shared_bytes(kernel.build.traits.element));
  launches.add(kernel, shape, [=](const Relocator& to) {
    const Arrays x = to(arrays);
    return ShortBackwardParams{backward_params(to(common), x), to(inputs), matrix(x.out),
                               matrix(x.dq)};
  });
}

}  // namespace ioattn::cuda::sm80
