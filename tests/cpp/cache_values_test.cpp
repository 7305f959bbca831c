// Bad lengths, rows, pages and offsets of a cache: what is refused, and what a GPU makes of them.
#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "support/cache.h"

namespace ioattn::testing {
namespace {

class CacheValues : public CacheTest {
 protected:
  static void expect_refused(const CacheInputs& inputs, const char* name, const char* detail) {
    const ScopedVariable checks("IOATTN_CHECK", on_gpu() ? "1" : "0");
    const CacheBuffers buffers(inputs, device());
    expect_refusal([&] { (void)buffers.run(); }, name, detail);
    expect_nothing_written(inputs, buffers.read());
  }

  static CacheResults run_unchecked(const CacheInputs& inputs) {
    const ScopedVariable checks("IOATTN_CHECK", "0");
    return run(inputs);
  }

  /// The fault is that of sequence 1.
  static void expect_fault(const CacheInputs& inputs, const char* name, const char* detail) {
    SCOPED_TRACE(detail);
    expect_refused(inputs, name, detail);
    if (on_gpu()) expect_served(inputs, run_unchecked(inputs), 1);
  }

  /// Sequence 1 fills its row, of 48.
  static CacheInputs three(int page_size) {
    return inputs_of({.lengths = {20, 46, 3}, .queries = 2, .page_size = page_size, .spare = 0});
  }

  static constexpr std::int64_t kBeyond32Bits = std::int64_t{1} << 32;
};

TEST_P(CacheValues, GoodOnesPassTheCheck) {
  const ScopedVariable checks("IOATTN_CHECK", "1");
  check(three(0));
  CacheInputs inputs = inputs_of({.lengths = {20, -1, 46},
                                  .packed = {2, 1, 2},
                                  .page_size = 16,
                                  .spare = 0,
                                  .rows = {2, 0, 1},
                                  .starts = {17, 0, 0}});
  inputs.layout = {.gap = 1, .signs = {1, -1, 1, -1}};
  check(inputs);
}

TEST_P(CacheValues, FullCache) {
  for (const int page_size : {0, 16}) {
    for (const std::int64_t length : Integers{47, 48, 2'147'483'647, kBeyond32Bits + 5}) {
      CacheInputs inputs = three(page_size);
      inputs.lengths[1] = length;
      inputs.index_dtype = length < kBeyond32Bits ? DType::int32 : DType::int64;
      const std::string detail = "has " + std::to_string(length) +
                                 " at index 1; with 2 new tokens that overflows a row of " +
                                 (page_size == 0 ? "k_cache" : "page_table") + ", which holds 48";
      expect_fault(inputs, "cache_lengths", detail.c_str());
    }
  }
}

TEST_P(CacheValues, FullCacheAmongPackedAndSplitSequences) {
  CacheInputs inputs = inputs_of(
      {.lengths = {600, 5, 0}, .packed = {1, 20, 2}, .kv_heads = 1, .page_size = 16, .spare = 0});
  inputs.lengths[1] = 589;
  expect_fault(inputs, "cache_lengths", "with 20 new tokens");
}

TEST_P(CacheValues, LengthBeyondTheCapacityWithoutAnAppend) {
  CacheInputs inputs = inputs_of({.lengths = {4, 9}, .new_tokens = std::nullopt, .spare = 0});
  inputs.lengths[1] = 10;
  expect_fault(inputs, "cache_lengths", "which holds 9");
}

TEST_P(CacheValues, Rows) {
  for (const int page_size : {0, 16}) {
    for (const std::int64_t row : Integers{-1, 3, kBeyond32Bits + 1}) {
      CacheInputs inputs = three(page_size);
      inputs.rows = {0, row, 2};
      inputs.index_dtype = DType::int64;
      expect_fault(
          inputs, "cache_rows",
          page_size == 0 ? "index 1; k_cache has 3 rows" : "index 1; page_table has 3 rows");
    }
  }
}

TEST_P(CacheValues, NegativeStart) {
  CacheInputs inputs = three(0);
  inputs.starts = {0, -1, 0};
  expect_fault(inputs, "cache_starts", "has -1 at index 1; a start must not be negative");
}

TEST_P(CacheValues, ShortRotaryTables) {
  // The new keys pass the end, and then the queries alone.
  for (const auto& [queries, added] : {std::pair{1, 3}, {3, 1}}) {
    CacheInputs inputs = inputs_of(
        {.lengths = {20, 46, 3}, .queries = queries, .new_tokens = added}, {.causal = true});
    add_rotary(inputs, 4, false, dtype());
    for (Array* table : {&inputs.rotary->cos, &inputs.rotary->sin}) *table = table->rows(0, 48);
    expect_fault(inputs, "cache_lengths", "beyond the 48 positions of rotary.cos");
    // Queries that do not advance need one row.
    inputs.rotary->same_query_position = true;
    if (added == 1) check(inputs);
  }
}

TEST_P(CacheValues, ASequenceWithoutTokensNeedsNoRotaryRow) {
  CacheInputs inputs = inputs_of({.lengths = {3, 46}, .packed = {2, 0}}, {.causal = true});
  add_rotary(inputs, 4, false, dtype());
  for (Array* table : {&inputs.rotary->cos, &inputs.rotary->sin}) *table = table->rows(0, 5);
  const ScopedVariable checks("IOATTN_CHECK", "1");
  check(inputs);
}

TEST_P(CacheValues, Scales) {
  for (const double scale : {0.0, -1.0, kInfinity, kNan}) {
    CacheInputs inputs = inputs_of({.lengths = {3}, .float8 = true});
    inputs.k_scale = {1, scale};
    expect_refused(inputs, "k_scale", "at index 1; a scale must be positive and finite");
    if (on_gpu()) {
      const Array out = run_unchecked(inputs).out;
      EXPECT_EQ(count_not_finite(out), out.values.size() / 2) << "for one KV head of two";
    }
    inputs.k_scale = {1};
    inputs.v_scale = {scale};
    expect_refused(inputs, "v_scale", "at index 0; a scale must be positive and finite");
    if (!on_gpu()) continue;
    EXPECT_EQ(count_not_finite(run_unchecked(inputs).out), inputs.q.values.size());
  }
}

TEST_P(CacheValues, BadPageThatIsRead) {
  for (const std::int64_t page : Integers{-1, 8, 2'000'000'000, kBeyond32Bits + 1}) {
    CacheInputs inputs =
        inputs_of({.lengths = {20, 46, 3}, .new_tokens = std::nullopt, .page_size = 16});
    ASSERT_EQ(inputs.k.shape[0], 8);
    (*inputs.page_table)(0, 1, 0, 1) = static_cast<double>(page);
    inputs.index_dtype = DType::int64;
    expect_fault(inputs, "page_table", "at index (1, 1), which is in use; k_cache has 8 pages");
  }
}

TEST_P(CacheValues, BadPageAmongSplitKeys) {
  CacheInputs inputs =
      inputs_of({.lengths = {3, 600}, .new_tokens = std::nullopt, .kv_heads = 1, .page_size = 3});
  (*inputs.page_table)(0, 1, 0, 150) = -1;
  expect_fault(inputs, "page_table", "has -1 at index (1, 150)");
}

TEST_P(CacheValues, BadPageThatIsAppendedTo) {
  for (const int queries : {1, 0}) {
    CacheInputs inputs =
        inputs_of({.lengths = {20, 32, 3}, .queries = queries, .new_tokens = 2, .page_size = 16});
    (*inputs.page_table)(0, 1, 0, 2) = inputs.k.shape[0];
    expect_fault(inputs, "page_table", "at index (1, 2)");
  }
}

TEST_P(CacheValues, Offsets) {
  for (const Integers& offsets : {Integers{0, 3, 2, 9},
                                  {0, 3, 7, 10},
                                  {-1, 3, 7, 9},
                                  {0, -2'000'000'000, 2'000'000'000, 9}}) {
    CacheInputs inputs = inputs_of({.lengths = {20, 5, 0}, .packed = {3, 4, 2}});
    inputs.cu_seqlens_q = offsets;
    expect_refused(inputs, "cu_seqlens_q", "offsets must never fall");
    if (!on_gpu()) continue;
    const CacheResults results = run_unchecked(inputs);
    // The tokens are served up to the last good offset.
    const auto served =
        static_cast<int>(offsets[0] == 0 && offsets[1] > 0 ? std::max(offsets[1], offsets[2]) : 0);
    EXPECT_EQ(count_not_finite(results.out.rows(0, served)), 0);
    const Array rest = results.out.rows(served, 9);
    EXPECT_EQ(count_not_finite(rest), rest.values.size());
    if (served == 0) expect_nothing_written(inputs, results);
  }
}

TEST_P(CacheValues, TwoAppendsToOneSlot) {
  CacheInputs rows = three(0);
  rows.lengths = {20, 46, 21};
  rows.rows = {0, 1, 0};
  expect_refused(rows, "cache_rows", "sequences 0 and 2 to one slot, 21 of row 0");
  CacheInputs pages = three(16);
  (*pages.page_table)(0, 2, 0, 0) = (*pages.page_table)(0, 0, 0, 1);
  expect_refused(pages, "page_table", "sequences 2 and 0 to one slot, 4 of page ");
}

TEST_P(CacheValues, OperandsCoverTheNewKeys) {
  CacheInputs inputs = three(0);
  inputs.mask = random_mask({1, 2, 1, 47});
  expect_fault(inputs, "mask", "but sequence 1 has (2, 48)");
  inputs = three(0);
  inputs.bias = random_bias({1, 2, 1, 47});
  expect_fault(inputs, "bias", "but sequence 1 has (2, 48)");
}

TEST_P(CacheValues, DraftMaskCoversPackedQueries) {
  for (const Shape& shape : {Shape{1, 3, 1, 4}, {1, 1, 1, 3}}) {
    CacheInputs inputs = inputs_of({.lengths = {20, 5, 0}, .packed = {3, 4, 2}});
    inputs.draft_mask = Array(shape, 1);
    expect_fault(inputs, "draft_mask", "covers 3 queries, but sequence 1 has 4");
  }
}

TEST_P(CacheValues, ScalesOfEachSequence) {
  CacheInputs inputs = inputs_of({.lengths = {3, 4, 5}, .float8 = true});
  add_own_scales(inputs);
  inputs.layout = {.gap = 1, .signs = {1, -1, 1, -1}};
  inputs.v_scale[4] = 0;
  expect_refused(inputs, "v_scale", "at index (2, 0); a scale must be positive and finite");
}

TEST_P(CacheValues, PrefixThatIsNotShared) {
  for (const bool is_tensor : {false, true}) {
    // The first sequence is too short to disagree with either of the others.
    CacheInputs inputs =
        inputs_of({.lengths = {9, 50, -1, 40}, .page_size = 16, .shared_prefix = 20});
    inputs.prefix_is_tensor = is_tensor;
    inputs.shared_prefix = 33;
    expect_refused(inputs, "shared_prefix",
                   "sequences 1 and 3 have position 32 in different pages");
    inputs.shared_prefix = -1;
    expect_refused(inputs, "shared_prefix", "is -1; it must not be negative");
    const ScopedVariable checks("IOATTN_CHECK", "1");
    inputs.shared_prefix = 32;
    check(inputs);
  }
  CacheInputs rows = three(0);
  rows.shared_prefix = 1;
  expect_refused(rows, "shared_prefix", "sequences 0 and 1 have position 0 in different rows");
}

IOATTN_TEST_ON(CacheValues,
               (std::vector<Backend>{{"baseline", DType::float32}, {"gpu", DType::bfloat16}}));

}  // namespace
}  // namespace ioattn::testing
