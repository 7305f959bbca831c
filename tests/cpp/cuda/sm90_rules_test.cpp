// What the Hopper family chooses for a call on 132 multiprocessors. tests/python/test_schedules.py
// runs the calls of schedule_sizes.h, and counts on these choices.
#include "compile.h"
#include "cuda/launch/chunks.h"
#include "cuda/sm90/tiles.h"
#include "schedule_sizes.h"

namespace ioattn::cuda::sm90 {
namespace {

constexpr int kBlocks = 132;

void causal(Problem& p) { p.sequences.positions = rules::Positions::of(true, 0, -1, 0); }
void deterministic(Problem& p) { p.deterministic = true; }
void grouped(Problem& p) { p.kv_heads = p.heads / 4; }
void padded(Problem& p) { p.sequences.key_counts.data = memory; }
void two_packed(Problem& p) {
  p.sequences.count = 2;
  p.sequences.query_offsets.data = p.sequences.key_offsets.data = memory;
  p.sequences.queries = p.queries = kPackedQueries[0] + kPackedQueries[1];
  p.sequences.keys = p.keys = kPackedKeys[0] + kPackedKeys[1];
}

Problem call(const CallSizes& sizes, const std::vector<Option>& options = {}, int dim = 64) {
  Problem problem = problem_of(DType::bfloat16, sizes.queries, dim, dim, options);
  problem.batch = problem.sequences.count = sizes.batch;
  problem.keys = problem.sequences.keys = sizes.keys;
  problem.heads = sizes.heads;
  problem.kv_heads = sizes.kv_heads;
  return problem;
}

Problem call(int batch, int length, int heads, int kv_heads,
             const std::vector<Option>& options = {}, int dim = 64) {
  return call({batch, length, length, heads, kv_heads}, options, dim);
}

int groups_of(const Problem& problem) { return forward_kernel(problem, kBlocks).tile.groups; }
Division division_of(const Problem& problem) {
  return divide_backward(problem, backward_kernel(problem).geometry(), kBlocks);
}

TEST(HopperRules, ThreeGroupsOnlyWhereTheyFillTheGpuAsWell) {
  EXPECT_EQ(groups_of(call(kManyJobs)), 3);
  EXPECT_EQ(groups_of(call(kLong, {causal})), 3);
  EXPECT_EQ(groups_of(call(1, 1500, 12, 12)), 3);  // One wave in place of two.
  EXPECT_EQ(groups_of(call(1, 4096, 2, 2)), 2);
  EXPECT_EQ(groups_of(call(1, 4096, 2, 2, {causal})), 2);
  EXPECT_EQ(groups_of(call(1, 4096, 8, 8)), 2);  // Two waves either way.
}

TEST(HopperRules, TallTilesOnlyForLengthsThatTheyFitBetter) {
  const auto keys_of = [](int length, int dim, const std::vector<Option>& options = {}) {
    return forward_kernel(call(16384 / length, length, 16, 16, options, dim), kBlocks).tile.keys;
  };
  for (const int dim : {64, 128}) {
    EXPECT_EQ(keys_of(141, dim), 80);
    EXPECT_EQ(keys_of(300, dim), 80);
    EXPECT_EQ(keys_of(141, dim, {dropout}), 128);
    for (const int length : {100, 197, 256, 512, 1024, 2048}) {
      EXPECT_EQ(keys_of(length, dim), 128) << length;
      EXPECT_EQ(keys_of(length, dim, {causal}), 128) << length;
    }
  }
  EXPECT_EQ(groups_of(call(100, 185, 16, 16, {dropout})), 3);
}

TEST(HopperRules, TheBatchDoesNotChangeATilesKeys) {
  for (const int dim : {40, 64, 72, 96, 128, 192}) {
    for (const auto& options : {std::vector<Option>{}, {causal}, {dropout}}) {
      for (int length = 65; length < 5000; length += 13) {
        const auto keys_of = [&](int batch) {
          return forward_kernel(call(batch, length, 4, 4, options, dim), kBlocks).tile.keys;
        };
        for (const int batch : {3, 40, 1000}) ASSERT_EQ(keys_of(batch), keys_of(1)) << length;
      }
    }
  }
}

TEST(HopperRules, JobsShareAGroupWhenKvHeadsAreFew) {
  EXPECT_EQ(division_of(call(kOneKvHead)).splits.heads, 12);
  EXPECT_EQ(division_of(call(1, 2048, 32, 1, {}, 128)).splits.heads, 8);
  EXPECT_EQ(division_of(call(8, 2048, 32, 8, {causal}, 128)).splits.heads, 1);
  EXPECT_EQ(division_of(call(1, 128, 4, 4)).splits.heads, 1);
}

/// tests/python/test_awkward_shapes.py runs these calls.
TEST(HopperRules, QueriesAreSplitWhenKeysAreFew) {
  EXPECT_GT(division_of(call({1, 5000, 77, 2, 2})).splits.queries, 1);
  EXPECT_EQ(division_of(call({2, 1500, 1400, 7, 1})).splits.heads, 7);
}

TEST(HopperRules, OneWaveOfLongWorkTilesOverFewKeysIsSplitToo) {
  EXPECT_GT(division_of(call({2, 16384, 512, 16, 16}, {}, 128)).splits.queries, 1);
}

TEST(HopperRules, ADimThatFillsItsTileBadlyReducesInTheKernelOnlyWhenShort) {
  EXPECT_TRUE(division_of(call(4, 4096, 16, 16, {}, 128)).reduces_in_kernel);
  EXPECT_FALSE(division_of(call(4, 4096, 16, 16, {}, 88)).reduces_in_kernel);
  EXPECT_TRUE(division_of(call(16, 1024, 16, 16, {}, 88)).reduces_in_kernel);
}

TEST(HopperRules, ShortSequencesOfManyHeadsGoInChunks) {
  for (const Problem& problem : {call({90, 5, 70, 96, 32}), call({90, 9, 9, 48, 48}, {}, 256)}) {
    const Geometry tile = backward_kernel(problem).geometry();
    EXPECT_GT(chunks_of(problem, tile, {}, false).kv_heads.count(), 1);
  }
}

TEST(HopperRules, SharesDivideTheGroupAndHeadsAreAbreast) {
  for (const int group : {1, 2, 7, 12, 71, 1000}) {
    for (const int length : {1, 129, 5000, 1'000'000}) {
      for (const auto& options : {std::vector<Option>{}, {causal}, {window, deterministic}}) {
        const Division division = division_of(call(1, length, 2 * group, 2, options));
        ASSERT_EQ(group % division.splits.heads, 0);
        ASSERT_GE(division.head_interleave, 1);
        ASSERT_GE(division.blocks, 1);
      }
    }
  }
}

TEST(HopperRules, NoRelayWhereAJobCouldHoldUpTheRest) {
  EXPECT_TRUE(division_of(call(kManyJobs)).reduces_in_kernel);
  EXPECT_TRUE(division_of(call(kManyJobs, {padding_mask})).reduces_in_kernel);
  EXPECT_FALSE(division_of(call(kManyJobs, {mask})).reduces_in_kernel);
  EXPECT_TRUE(division_of(call(64, 512, 8, 8, {block_mask})).reduces_in_kernel);
  EXPECT_FALSE(division_of(call(4, 8192, 8, 8, {block_mask, deterministic})).reduces_in_kernel);
  EXPECT_FALSE(division_of(call(1, 1024, 4, 4)).reduces_in_kernel);
  EXPECT_TRUE(division_of(call(1, 1024, 4, 4, {deterministic})).reduces_in_kernel);
}

TEST(HopperRules, OrderedStepsShareFencesOnlyInLongJobsOfEnoughHeads) {
  const auto release_every_step = [](int queries, int heads, const std::vector<Option>& options) {
    Problem problem = call(1, queries, heads, heads, options);
    problem.keys = 1100;
    return division_of(problem).release_every_step;
  };
  EXPECT_FALSE(release_every_step(13'000, 16, {deterministic}));
  EXPECT_TRUE(release_every_step(13'000, 16, {causal, deterministic}));  // Few queries see a key.
  EXPECT_TRUE(release_every_step(13'000, 2, {deterministic}));
  EXPECT_TRUE(release_every_step(2300, 16, {deterministic}));
  EXPECT_TRUE(release_every_step(13'000, 16, {block_mask, deterministic}));
  EXPECT_FALSE(release_every_step(2300, 16, {}));
}

TEST(HopperRules, LongJobsShareFencesWithEachRegularOption) {
  for (const int dim : {64, 128, 256}) {
    for (const bool is_causal : {false, true}) {
      const auto release_every_step = [&](const std::vector<Option>& options, int left = -1,
                                          int right = -1) {
        Problem problem = call(kLongJobs, {deterministic}, dim);
        problem.sequences.positions = rules::Positions::of(false, 0, left, is_causal ? 0 : right);
        for (const Option option : options) option(problem);
        return division_of(problem).release_every_step;
      };
      SCOPED_TRACE(::testing::Message() << "dim " << dim << ", causal " << is_causal);
      EXPECT_FALSE(release_every_step({}));
      EXPECT_FALSE(release_every_step({grouped}));
      EXPECT_FALSE(release_every_step({padded}));
      EXPECT_FALSE(release_every_step({two_packed}));
      EXPECT_FALSE(release_every_step({}, kLongJobsWindow[0], kLongJobsWindow[1]));
    }
  }
}

}  // namespace
}  // namespace ioattn::cuda::sm90
