// The rules that split keys. The host sizes the workspace by their bounds, without the lengths.
#include "cuda/decode/balance.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

namespace ioattn::cuda::decode {
namespace {

class Splits : public ::testing::Test {
 protected:
  int up_to(int most) { return std::uniform_int_distribution(1, most)(random_); }

  /// Equal lengths reach the bounds.
  std::vector<int> draw_lengths(bool equal) {
    std::vector<int> lengths(up_to(1 << up_to(9)), up_to(100000));
    for (int& length : lengths) length = equal ? length : up_to(1 << up_to(20)) - 1;
    return lengths;
  }

  /// Returns each tile's splits, as the list has them.
  static std::vector<int> balanced(const std::vector<int>& lengths, int rows, float at_once) {
    Census census = {.longest = static_cast<float>(std::ranges::max(lengths))};
    for (const int keys : lengths) census.add(rows, keys);
    const Balance balance(census, at_once);
    int most = 1;
    for (int tried = 2; tried <= 128 && !balance.keeps_all_whole(); ++tried) {
      if (balance.time_with(tried) < balance.time_with(most)) most = tried;
    }
    std::vector<int> splits;
    int rank = 0;
    for (const int keys : lengths) {
      splits.push_back(balance.num_splits(keys, rank, most));
      rank += census.is_long(keys) ? 1 : 0;
    }
    return splits;
  }

  static int sum_of_splits(const std::vector<int>& splits) {
    return std::accumulate(splits.begin(), splits.end(), 0,
                           [](int sum, int count) { return count > 1 ? sum + count : sum; });
  }

 private:
  std::mt19937 random_{0};
};

TEST_F(Splits, EvenSharesStayWithinTheirBounds) {
  for (int trial = 0; trial < 2000; ++trial) {
    const SplitKv split_kv = {.cost_fraction = 1 / static_cast<float>(up_to(300)),
                              .least_keys = 256,
                              .max_splits = 128,
                              .most_rows = 64,
                              .rounds_down = trial % 3 == 0};
    const std::vector<int> lengths = draw_lengths(trial % 2 == 0);
    const auto tiles = static_cast<i64>(lengths.size());
    const auto cost = static_cast<float>(std::accumulate(lengths.begin(), lengths.end(), 0.0));
    std::vector<int> splits = lengths;
    for (int& keys : splits) keys = split_kv.num_splits(1, keys, cost);
    ASSERT_LE(sum_of_splits(splits), split_kv.max_split_work_tiles(tiles)) << trial;
    ASSERT_LE(std::accumulate(splits.begin(), splits.end(), 0), split_kv.max_work_tiles(tiles))
        << trial;
  }
}

TEST_F(Splits, BalancedOnesStayWithinTheirBound) {
  for (int trial = 0; trial < 2000; ++trial) {
    const float at_once = static_cast<float>(up_to(300)) / static_cast<float>(up_to(1 << up_to(8)));
    const std::vector<int> splits = balanced(draw_lengths(trial % 2 == 0), up_to(192), at_once);
    ASSERT_LE(sum_of_splits(splits), Balance::max_split_work_tiles(at_once)) << trial;
    ASSERT_GE(std::ranges::min(splits), 1) << trial;
  }
}

TEST_F(Splits, OnlyTheLastWaveIsSplit) {
  EXPECT_EQ(sum_of_splits(balanced(std::vector(32, 8192), 128, 16.5F)), 0);
  const std::vector<int> splits = balanced(std::vector(19, 8192), 128, 16.5F);
  EXPECT_EQ(std::ranges::count(splits, 1), 16);
  EXPECT_EQ(splits.back(), 5);
  EXPECT_EQ(balanced({100000}, 4, 33), std::vector{33});
}

TEST(Queues, PromptsRunInWholeWaves) {
  Queues queues = {.orders = {{.heads = 8, .tiles = 64}, {.heads = 8, .tiles = 63}}};
  queues.divide(132, 0.73F);
  EXPECT_EQ(queues.compute_blocks, 103);  // Five waves hold the 512 work tiles.
  queues.orders[Queues::kComputeBound].tiles = 0;
  queues.divide(132, 0);
  EXPECT_EQ(queues.compute_blocks, 0);
}

}  // namespace
}  // namespace ioattn::cuda::decode
