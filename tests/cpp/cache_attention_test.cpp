// Attention over a KV cache.
#include <cmath>
#include <utility>
#include <vector>

#include "support/cache.h"
#include "support/option_fixture.h"

namespace ioattn::testing {
namespace {

const Options kCausalCall = {.causal = true};

using CacheShapes = CacheTest;

TEST_P(CacheShapes, RaggedLengths) {
  check({.lengths = {0, 1, 15, 63, 64, 130}, .spare = 0});
  check({.lengths = {0, 1, 17, 128}, .new_tokens = std::nullopt, .spare = 0});
  // With fewer keys than queries, the first queries see none.
  check({.lengths = {0, 2, 70}, .queries = 5, .new_tokens = std::nullopt}, kCausalCall);
}

TEST_P(CacheShapes, GroupsAndQueries) {
  // Their products lie on both sides of 16 and of 64.
  const std::pair<int, int> cases[] = {{1, 1}, {1, 17}, {4, 4},  {4, 17}, {7, 2},
                                       {7, 3}, {7, 10}, {32, 1}, {32, 2}, {32, 3}};
  for (const auto& [group, queries] : cases) {
    const int kv_heads = group * queries < 32 ? 2 : 1;
    check({.lengths = {67, 3}, .queries = queries, .heads = group * kv_heads, .kv_heads = kv_heads},
          kCausalCall);
  }
}

TEST_P(CacheShapes, HeadDims) {
  for (const auto& [dim, v_dim] : {std::pair{1, 3}, {37, 80}, {128, 128}, {512, 512}}) {
    SCOPED_TRACE(dim);
    const CacheSizes sizes = {.lengths = {dim < 512 ? 66 : 18, 0},
                              .queries = 2,
                              .heads = 3,
                              .kv_heads = 1,
                              .dim = dim,
                              .v_dim = v_dim,
                              .page_size = 3};
    CacheInputs inputs = cache_inputs(dtype(), sizes, kCausalCall);
    if (dim == 37) add_rotary(inputs, 18, false, dtype());
    check(inputs);
  }
}

TEST_P(CacheShapes, Float8) {
  for (const auto& [queries, page_size] : {std::pair{1, 16}, {10, 0}}) {
    CacheInputs inputs = inputs_of(
        {.lengths = {70, 0, 9}, .queries = queries, .page_size = page_size, .float8 = true},
        kCausalCall);
    inputs.k_scale = {0.3F, 1.7F};
    inputs.v_scale = {2.9F, 0.01F};
    check(inputs);
  }
}

IOATTN_TEST_ON(CacheShapes, all_backends());

class CacheUse : public CacheTest {
 protected:
  /// Long enough for its keys to be split.
  static int many_keys() { return on_gpu() ? 700 : 2100; }
};

TEST_P(CacheUse, NewTokensNeedNotMatchTheQueries) {
  for (const auto& [queries, added] : {std::pair{1, 70}, {5, 2}, {3, 0}, {0, 7}, {0, 0}}) {
    check({.lengths = {0, 30}, .queries = queries, .new_tokens = added, .spare = 0}, kCausalCall);
  }
}

TEST_P(CacheUse, AnAppendWithoutQueriesNeedsOnlyItsOwnPages) {
  CacheInputs inputs = inputs_of({.lengths = {40}, .queries = 0, .new_tokens = 9, .page_size = 16});
  (*inputs.page_table)(0, 0, 0, 0) = (*inputs.page_table)(0, 0, 0, 1) = -1;
  check(inputs);
}

TEST_P(CacheUse, EmptyTensors) {
  check(CacheSizes{});
  check({.lengths = {0, 0}, .new_tokens = std::nullopt, .spare = 0});
  check({.lengths = {0, 0}, .new_tokens = std::nullopt, .page_size = 16, .spare = 0});
  check({.lengths = {5, 9}, .packed = {0, 0}});
  check({.lengths = {5, 9}, .packed = {0, 0}, .before = 2, .after = 1});
  check({.lengths = {5, 9}, .heads = 0, .kv_heads = 0});
}

TEST_P(CacheUse, WithoutLse) {
  const CacheInputs inputs = inputs_of({.lengths = {many_keys()}, .kv_heads = 1});
  CacheBuffers buffers(inputs, device());
  const Array out = buffers.run().out;
  CacheBuffers without(inputs, device());
  without.tensors.lse = {};
  EXPECT_TRUE(without.run().out == out);
}

TEST_P(CacheUse, Rotary) {
  const CacheSizes sizes = {.lengths = {21, 0, -1}, .queries = 3, .starts = {4, 0, 0}};
  for (const Options& options :
       {Options{}, kCausalCall, {.window = {.left = 9}}, {.window = {.right = 1}}}) {
    for (const bool interleaved : {false, true}) {
      SCOPED_TRACE(::testing::Message()
                   << "interleaved " << interleaved << ", causal " << options.causal);
      CacheInputs inputs = inputs_of(sizes, options);
      const bool partial = interleaved == options.causal;
      add_rotary(inputs, partial ? 5 : inputs.q.shape[3] / 2, interleaved,
                 partial ? DType::float32 : dtype());
      check(inputs);
    }
  }
}

TEST_P(CacheUse, RotaryWithOtherCountsOfNewTokens) {
  for (const CacheSizes& sizes :
       {CacheSizes{.lengths = {21, 0}, .queries = 2, .new_tokens = 6},
        {.lengths = {21, 0}, .queries = 6, .new_tokens = 2},
        {.lengths = {21, 0}, .queries = 0, .new_tokens = 2},
        {.lengths = {21, 0}, .queries = 2, .new_tokens = 0},
        {.lengths = {21, 0, 5}, .packed = {1, 35, 0}, .before = 1, .page_size = 3}}) {
    CacheInputs inputs = inputs_of(sizes, kCausalCall);
    add_rotary(inputs, 8, false, dtype());
    check(inputs);
  }
}

TEST_P(CacheUse, RowsAndStarts) {
  for (const int page_size : {0, 16}) {
    // The last three start at their length, among their new tokens and beyond them.
    CacheInputs inputs = inputs_of({.lengths = {90, 40, 7, 0, 2},
                                    .queries = 3,
                                    .page_size = page_size,
                                    .rows = {5, 0, 3, 1, 2},
                                    .starts = {19, 0, 7, 2, 50}},
                                   kCausalCall);
    inputs.index_dtype = page_size == 0 ? DType::int32 : DType::int64;
    check(inputs);
  }
}

TEST_P(CacheUse, SequencesShareRowsAndPages) {
  check({.lengths = {30, 45, 30}, .new_tokens = std::nullopt, .rows = {1, 1, 1}});
  CacheInputs inputs = inputs_of({.lengths = {40, 33}, .page_size = 16});
  Array& table = *inputs.page_table;
  for (const int entry : {0, 1}) table(0, 1, 0, entry) = table(0, 0, 0, entry);
  check(inputs);
}

TEST_P(CacheUse, PageSizes) {
  for (const int page_size : {1, 3, 16, 256}) {
    const int length = page_size == 256 ? 254 : 94;
    check({.lengths = {length, 0}, .queries = 4, .kv_heads = 1, .page_size = page_size},
          kCausalCall);
  }
}

TEST_P(CacheUse, PackedPrefillAndDecode) {
  const CacheSizes mixed = {.lengths = {80, 0, 33, 0, 20, -1, 5},
                            .packed = {1, 70, 0, 0, 9, 2, 1},
                            .before = 2,
                            .after = 3};
  check(mixed, kCausalCall);
  CacheSizes paged = mixed;
  paged.page_size = 16;
  paged.after = 70;
  paged.heads = 2;
  check(paged, kCausalCall);
  check(
      {.lengths = {80, 0, 3}, .new_tokens = std::nullopt, .packed = {1, 2, 7}, .rows = {2, 0, 1}});
}

TEST_P(CacheUse, IdleSlots) {
  for (const int page_size : {0, 16}) {
    CacheInputs inputs =
        inputs_of({.lengths = {-1, 20, -2'000'000'000, 0}, .queries = 2, .page_size = page_size});
    // Nothing else of an idle slot counts.
    inputs.rows = {-7, 1, 1'000'000, 3};
    inputs.starts = {-1, 0, 9, 0};
    check(inputs);
  }
  check(CacheSizes{.lengths = {-1, -1}});
}

TEST_P(CacheUse, SplitKeys) {
  check(cache_inputs(dtype(), {.lengths = {256, 256}, .kv_heads = 1, .dim = 32, .page_size = 256}));
  check({.lengths = {3, many_keys(), 0, -1, 40}, .kv_heads = 1, .page_size = 16});
  check({.lengths = {many_keys(), 9},
         .packed = {3, 20},
         .after = 1,
         .heads = 2,
         .kv_heads = 1,
         .page_size = 3,
         .starts = {77, 0}},
        kCausalCall);
}

TEST_P(CacheUse, SplitKeysWithExtremeScores) {
  CacheInputs inputs =
      inputs_of({.lengths = {many_keys()}, .new_tokens = std::nullopt, .heads = 2, .kv_heads = 1},
                {.scale = 0.125});
  // The first head's scores lie near -100. One late key takes all of the second head's weight.
  for (int j = 0; j < many_keys(); ++j) inputs.k(0, j, 0, 0) = -28;
  inputs.q(0, 0, 0, 0) = 28;
  inputs.q(0, 0, 0, 1) = 0;
  inputs.q(0, 0, 1, 1) = inputs.k(0, many_keys() - 9, 0, 1) = 64;
  check(inputs);
}

TEST_P(CacheUse, ManySequences) {
  // More than a block of the GPU has threads. With fewer heads, a sequence would have too few
  // results for the plain version's largest error to be a measure.
  CacheSizes sizes = {.heads = 8, .kv_heads = 1, .page_size = 3};
  for (int s = 0; s < 300; ++s) {
    sizes.lengths.push_back(s == 289 ? 300 : s % 5 - 1);
    sizes.packed.push_back(s % 3 == 1 ? 1 + s % 2 : 0);
  }
  check(sizes, kCausalCall);
}

TEST_P(CacheUse, PagesBeforeAWindowAreNotRead) {
  for (const auto& [page_size, left] : {std::pair{1, 0}, {3, 20}, {16, 290}}) {
    const int length = left + 75;
    CacheInputs inputs =
        inputs_of({.lengths = {length}, .queries = 3, .kv_heads = 1, .page_size = page_size},
                  {.causal = true, .window = {.left = left}});
    for (int entry = 0; entry < (length - left) / page_size; ++entry) {
      const int page = static_cast<int>(std::exchange((*inputs.page_table)(0, 0, 0, entry), -1));
      for (Array* cache : {&inputs.k, &inputs.v}) cache->fill(0, page, kNan);
    }
    check(inputs);
  }
}

TEST_P(CacheUse, ScalesAnchorsAndWindows) {
  for (const Options& options : {Options{.scale = 0},
                                 {.scale = -0.2, .causal = true},
                                 {.causal = true, .anchor = Anchor::start()},
                                 {.causal = true, .anchor = Anchor::at(-2)},
                                 {.anchor = Anchor::at(30), .window = {.left = 4, .right = 2}},
                                 {.window = {.left = 16, .right = 2'147'483'647}}}) {
    check({.lengths = {70, 1}, .queries = 4, .starts = {3, 0}}, options);
  }
}

TEST_P(CacheUse, TreeMask) {
  // Draft tokens see the cache and their own ancestors.
  constexpr int kParents[] = {-1, 0, 0, 1, 2, 2};
  CacheInputs inputs = inputs_of({.lengths = {70, 12}, .queries = 6, .page_size = 16});
  add_operands(inputs, [&](Inputs& like) {
    Array visible(scores_shape(like, kOverHeads));
    for_each_index(visible.shape, [&](int s, int i, int, int j) {
      const std::int64_t draft = j - inputs.lengths[s];
      int ancestor = i;
      while (ancestor > draft && ancestor >= 0) ancestor = kParents[ancestor];
      visible(s, i, 0, j) = draft < 0 || ancestor == draft;
    });
    like.mask = {.values = visible, .dtype = DType::boolean};
  });
  check(inputs);
}

TEST_P(CacheUse, DraftMask) {
  // The drafts cross a tile's edge, and the last sequence has fewer keys than queries.
  for (const CacheSizes& sizes :
       {CacheSizes{.lengths = {61, -1, 0}, .queries = 6, .page_size = 16, .starts = {0, 0, 2}},
        {.lengths = {40, 2}, .queries = 5, .new_tokens = std::nullopt},
        {.lengths = {9, 30, 5, 70}, .packed = {67, 0, 4, 1}, .after = 2, .heads = 2}}) {
    CacheInputs inputs = inputs_of(sizes, {.causal = !sizes.new_tokens});
    add_random_drafts(inputs);
    inputs.layout = {.gap = 1, .signs = {1, -1, 1, -1}};
    check(inputs);
  }
}

TEST_P(CacheUse, DraftMaskBroadcasts) {
  for (const Shape& shape : {Shape{1, 3, 1, 3}, {2, 1, 1, 3}, {2, 3, 1, 1}}) {
    CacheInputs inputs = inputs_of({.lengths = {20, 0}, .queries = 3});
    inputs.draft_mask = Array(shape, 1);
    inputs.draft_mask->values[1] = inputs.draft_mask->values[5] = 0;
    check(inputs);
  }
}

TEST_P(CacheUse, SharedPrefix) {
  // The first sequence ends within the prefix, and the third starts beyond it.
  CacheInputs inputs = inputs_of({.lengths = {20, 90, 85, -1, 80},
                                  .queries = 2,
                                  .page_size = 16,
                                  .starts = {0, 3, 75, 0, 0},
                                  .shared_prefix = 70},
                                 kCausalCall);
  check(inputs);
  inputs.prefix_is_tensor = true;
  inputs.index_dtype = DType::int64;
  check(inputs);
  check({.lengths = {30, 45, 0},
         .new_tokens = std::nullopt,
         .rows = {1, 1, 0},
         .shared_prefix = 999});
}

TEST_P(CacheUse, Float8WithScalesForEachSequence) {
  for (const Integers& packed : {Integers{}, {1, 2, 19}}) {
    CacheInputs inputs = inputs_of(
        {.lengths = {40, -1, 9}, .packed = packed, .after = 1, .rows = {2, 0, 1}, .float8 = true},
        kCausalCall);
    add_own_scales(inputs);
    check(inputs);
  }
}

TEST_P(CacheUse, SoftcapAlibiAndSinks) {
  // A sequence without keys has its sink, and an idle one has none. Split keys count it once.
  CacheInputs inputs = inputs_of({.lengths = {many_keys(), 0, -1, 30},
                                  .queries = 2,
                                  .new_tokens = std::nullopt,
                                  .heads = 3,
                                  .kv_heads = 1,
                                  .page_size = 16,
                                  .starts = {0, 0, 0, 11}},
                                 {.causal = true, .softcap = 1.5});
  inputs.slopes = random_slopes(4, 3);
  inputs.sinks = random_sinks(3, dtype());
  check(inputs);
}

TEST_P(CacheUse, EveryOptionAtOnce) {
  for (const Integers& packed : {Integers{}, {2, 19, 1}}) {
    CacheInputs inputs = inputs_of({.lengths = {packed.empty() ? 290 : 90, 8, -1},
                                    .queries = 3,
                                    .packed = packed,
                                    .after = 1,
                                    .page_size = 16,
                                    .rows = {2, 0, 1},
                                    .starts = {5, 3, 0},
                                    .shared_prefix = packed.empty() ? 21 : 0},
                                   kEveryOption);
    add_rotary(inputs, 6, true, dtype());
    add_random_drafts(inputs);
    add_operands(inputs, [](Inputs& like) {
      add_every_operand(like);
      add_random_blocks(like, 16, 32, 0.8, {3, 4});
    });
    check(inputs);
  }
}

TEST_P(CacheUse, NanReachesOnlyTheQueriesThatSeeIt) {
  CacheInputs inputs = inputs_of({.lengths = {70, 20, 33}, .queries = 3}, kCausalCall);
  inputs.q(0, 1, 2, 5) = kNan;
  inputs.k(1, 7, 0, 3) = kNan;
  (*inputs.new_k)(2, 2, 1, 0) = kNan;
  check(inputs);
}

TEST_P(CacheUse, Float8WithRotaryAndOneScale) {
  CacheInputs inputs =
      inputs_of({.lengths = {many_keys() / 2}, .queries = 2, .float8 = true}, kCausalCall);
  inputs.k_scale = {0.6F};
  add_rotary(inputs, 7, false, dtype());
  check(inputs);
}

TEST_P(CacheUse, Float8AppendsRoundAndSaturate) {
  // Every number, every tie between two, and what lies beyond them.
  std::vector<double> values = {464, 480, 60'000, kInfinity, 0x1p-11, 0x1p-14};
  for (int code = 0; code < 126; ++code) {
    const std::byte pair[] = {std::byte(code), std::byte(code + 1)};
    const double next = decode(DType::float8_e4m3, pair + 1);
    values.insert(values.end(), {next, (decode(DType::float8_e4m3, pair) + next) / 2});
  }
  for (const double scale : {1.0, 0.25}) {
    CacheInputs inputs =
        inputs_of({.lengths = {1}, .queries = 0, .new_tokens = 17, .float8 = true}, kCausalCall);
    inputs.v_scale = {scale};
    for (Array* tokens : {&*inputs.new_k, &*inputs.new_v}) {
      for (std::size_t n = 0; n < 2 * values.size(); ++n) {
        tokens->values[n] = n % 2 == 0 ? values[n / 2] : -values[n / 2];
      }
      tokens->values.back() = kNan;
    }
    check(inputs);
  }
}

TEST_P(CacheUse, Float8ReadsEveryNumber) {
  // A lone key's weight is 1, so the output is its value.
  CacheInputs inputs = inputs_of(
      {.lengths = Integers(8, 1), .new_tokens = std::nullopt, .float8 = true}, kCausalCall);
  int code = 0;
  for_each_index({8, 1, 2, inputs.v.shape[3]}, [&](auto... at) {
    const auto byte = static_cast<std::byte>(code++);
    inputs.v(at...) = decode(DType::float8_e4m3, &byte);
  });
  const CacheResults results = run(inputs);
  expect_served(inputs, results);
  int changed = 0;
  for_each_index(results.out.shape, [&](int b, int i, int h, int c) {
    const double value = inputs.v(b, i, h / 2, c);
    changed +=
        std::abs(results.out(b, i, h, c) - value) > 2 * epsilon_of(dtype()) * std::abs(value);
  });
  EXPECT_EQ(changed, 0);
}

TEST_P(CacheUse, Layouts) {
  const Layout layouts[] = {{.order = {0, 2, 1, 3}, .gap = 16},
                            {.order = {0, 2, 3, 1}},
                            {.offset = 1},
                            {.step = 2, .gap = 3},
                            {.signs = {-1, -1, -1, -1}}};
  for (std::size_t n = 0; n < std::size(layouts); ++n) {
    for (const bool float8 : {false, true}) {
      SCOPED_TRACE(::testing::Message() << "layout " << n << (float8 ? ", 8-bit" : ""));
      CacheInputs inputs = inputs_of({.lengths = {37, 2},
                                      .queries = 2,
                                      .page_size = float8 == (n % 2 == 0) ? 16 : 0,
                                      .rows = {1, 0},
                                      .starts = {1, 0},
                                      .float8 = float8},
                                     kCausalCall);
      if (float8) inputs.k_scale = inputs.v_scale = {0.5, 1.25};
      add_rotary(inputs, 4, false, dtype());
      inputs.cache_layout = layouts[n];
      inputs.layout = layouts[(n + 1) % std::size(layouts)];
      check(inputs);
    }
  }
}

TEST_P(CacheUse, ACacheThatIsOnlyReadMayBeBroadcast) {
  CacheInputs inputs = inputs_of({.lengths = {20, 37}, .new_tokens = std::nullopt});
  inputs.cache_layout = {.signs = {0, 1, 0, 1}};
  const CacheBuffers buffers(inputs, device());
  inputs.k = buffers.read().k;
  inputs.v = buffers.read().v;
  expect_served(inputs, buffers.run());
}

TEST_P(CacheUse, BatchInvariance) {
  for (const auto& [n, m] : {std::pair{1100, 1}, {on_gpu() ? 1100 : 70, 5}, {60, 37}}) {
    const auto bits = [&](CacheSizes sizes, int place) {
      sizes.kv_heads = 1;
      sizes.seeds = Integers(sizes.lengths.size(), 1);
      sizes.seeds[place] = 0;
      const CacheInputs inputs = inputs_of(sizes, {.causal = true, .batch_invariant = true});
      const CacheResults results = run(inputs);
      if (sizes.lengths.size() == 1 && sizes.page_size == 0) expect_served(inputs, results);
      return std::pair{queries_of(inputs, results.out, place),
                       queries_of(inputs, results.lse, place)};
    };
    SCOPED_TRACE(n);
    const auto alone = bits({.lengths = {n}, .queries = m}, 0);
    EXPECT_TRUE(bits({.lengths = {n}, .queries = m, .page_size = 3, .spare = 50'000}, 0) == alone)
        << "with pages, and another capacity";
    Integers crowd(12, 2);
    crowd[0] = n + 600;
    crowd[9] = n;
    EXPECT_TRUE(bits({.lengths = crowd, .queries = m, .page_size = 16}, 9) == alone)
        << "in a crowd";
    EXPECT_TRUE(bits({.lengths = {0, n + 5}, .packed = {45, m}, .starts = {0, 5}}, 1) == alone)
        << "packed after a prefill, and padded";
  }
}

IOATTN_TEST_ON(CacheUse, option_backends());

}  // namespace
}  // namespace ioattn::testing
