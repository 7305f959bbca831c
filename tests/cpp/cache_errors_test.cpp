// What a call with a cache refuses, what a GPU makes of bad values, and the 8-bit format.
#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "rules/float8.h"
#include "support/cache.h"

namespace ioattn::testing {
namespace {

TEST(CacheFloat8, TheTestsOwnConversionMeetsTheDefinition) {
  for (const auto& [code, value] : {std::pair{0x00, 0.0},
                                    {0x01, 0x1p-9},
                                    {0x07, 0x1.cp-7},
                                    {0x08, 0x1p-6},
                                    {0x38, 1},
                                    {0xb9, -1.125},
                                    {0x78, 256},
                                    {0x7e, 448}}) {
    const auto byte = static_cast<std::byte>(code);
    EXPECT_EQ(decode(DType::float8_e4m3, &byte), value);
    EXPECT_EQ(round_to(DType::float8_e4m3, value), value);
  }
  EXPECT_EQ(round_to(DType::float8_e4m3, 17), 16);
  EXPECT_EQ(round_to(DType::float8_e4m3, 19), 20);
  EXPECT_EQ(round_to(DType::float8_e4m3, -kInfinity), -448);
}

TEST(CacheFloat8, EveryByteIsRead) {
  for (unsigned code = 0; code < 256; ++code) {
    const auto byte = static_cast<std::byte>(code);
    const float value = rules::from_float8(code);
    if (code % 128 == 127) {
      EXPECT_TRUE(std::isnan(value));
    } else {
      EXPECT_EQ(value, decode(DType::float8_e4m3, &byte)) << code;
    }
    EXPECT_EQ(std::signbit(value), code >= 128) << code;
    EXPECT_EQ(rules::to_float8(value), code);
  }
}

TEST(CacheFloat8, EveryFloatIsRounded) {
  // A float's low half can only break a tie, so three of those stand for all.
  for (std::uint32_t high = 0; high < 0x10000; ++high) {
    for (const std::uint32_t low : {0, 1, 0xffff}) {
      const auto x = __builtin_bit_cast(float, high << 16 | low);
      std::byte expected{};
      encode(DType::float8_e4m3, x, &expected);
      const int actual = rules::to_float8(x);
      ASSERT_EQ(std::isnan(x) ? actual & 0x7f : actual, static_cast<int>(expected)) << x;
    }
  }
}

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
    inputs.options.causal = false;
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
    inputs.k_scale = {};
    inputs.v_scale = {scale};
    expect_refused(inputs, "v_scale", "at index 0; a scale must be positive and finite");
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
  for (const Integers& offsets : {Integers{0, 7, 3, 9},
                                  {0, 3, 7, 10},
                                  {-1, 3, 7, 9},
                                  {0, -2'000'000'000, 2'000'000'000, 9}}) {
    CacheInputs inputs = inputs_of({.lengths = {20, 5, 0}, .packed = {3, 4, 2}});
    inputs.cu_seqlens_q = offsets;
    expect_refused(inputs, "cu_seqlens_q", "offsets must never fall");
    if (!on_gpu()) continue;
    const CacheResults results = run_unchecked(inputs);
    inputs.cu_seqlens_q = {0, 0, 0, 0};
    expect_served(inputs, results);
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
  expect_refused(inputs, "mask", "but sequence 1 has (2, 48)");
  if (on_gpu()) {
    // Unchecked, the sequences that it covers are unharmed.
    const Array out = run_unchecked(inputs).out;
    inputs.lengths[1] = -1;
    const Array without = run_unchecked(inputs).out;
    for (const int s : {0, 2})
      EXPECT_TRUE(queries_of(inputs, out, s) == queries_of(inputs, without, s));
  }
  inputs = three(0);
  inputs.bias = random_bias({1, 2, 1, 47});
  expect_refused(inputs, "bias", "but sequence 1 has (2, 48)");
}

IOATTN_TEST_ON(CacheValues,
               (std::vector<Backend>{{"baseline", DType::float32}, {"gpu", DType::bfloat16}}));

class CacheValidation : public ::testing::Test {
 protected:
  static CacheInputs with_every_tensor() {
    CacheInputs in = cache_inputs(DType::float32, {.lengths = {5, 2},
                                                   .queries = 3,
                                                   .dim = 8,
                                                   .v_dim = 6,
                                                   .page_size = 4,
                                                   .rows = {1, 0},
                                                   .starts = {0, 0},
                                                   .float8 = true});
    in.k_scale = in.v_scale = {1, 2};
    add_rotary(in, 4, false, DType::float32);
    return in;
  }

  void expect_refused(const std::string& name, const std::string& detail) {
    expect_refusal([&] { forward_with_cache(t, options, workspace.get()); }, name, detail);
    expect_refusal([&] { workspace_size(t, options); }, name, detail);
    t = buffers.tensors;
    options = {};
  }

  /// Spoils each tensor in turn but q, which sets what the others must be.
  template <class Spoil>
  void expect_each_refused(const std::string& detail, Spoil spoil) {
    for (const auto& [name, tensor] : {std::pair{"k_cache", &t.k_cache},
                                       {"v_cache", &t.v_cache},
                                       {"out", &t.out},
                                       {"lse", &t.lse}}) {
      spoil(*tensor);
      expect_refused(name, detail);
    }
    for (const auto& [name, tensor] : {std::pair{"cache_lengths", &t.cache_lengths},
                                       {"new_k", &t.new_k},
                                       {"new_v", &t.new_v},
                                       {"page_table", &t.page_table},
                                       {"cache_rows", &t.cache_rows},
                                       {"cache_starts", &t.cache_starts},
                                       {"rotary.cos", &t.rotary.cos},
                                       {"rotary.sin", &t.rotary.sin},
                                       {"k_scale", &t.k_scale},
                                       {"v_scale", &t.v_scale}}) {
      spoil(*tensor);
      expect_refused(name, detail);
    }
  }

  void TearDown() override { expect_nothing_written(inputs, buffers.read()); }

  const CacheInputs inputs = with_every_tensor();
  const CacheBuffers buffers{inputs, Device::cpu()};
  CacheTensors t = buffers.tensors;
  Options options;
  const GuardedWorkspace workspace{workspace_size(t), Device::cpu()};
};

TEST_F(CacheValidation, EachTensor) {
  expect_each_refused("dtype bfloat16", [](auto& tensor) { tensor.dtype = DType::bfloat16; });
  expect_each_refused("cuda:1", [](auto& tensor) { tensor.device = Device::cuda(1); });
  expect_each_refused("it must have", [](auto& tensor) { tensor.shape = {1, 1, 1, 1, 1}; });
  expect_each_refused("strides", [](auto& tensor) { tensor.strides = {1, 1, 1, 1, 1}; });
  expect_each_refused("null", [](auto& tensor) { tensor.data = nullptr; });
}

TEST_F(CacheValidation, MissingTensors) {
  t.cache_lengths = {};
  expect_refused("cache_lengths", "it must have 1 axis");
  t.new_k = t.new_v = {};
  expect_refused("new_k", "is missing; rotary needs it");
  t.new_k = {};
  t.rotary = {};
  expect_refused("new_k", "is missing; new_v needs it");
  t.new_v = {};
  expect_refused("new_v", "is missing; new_k needs it");
  t.rotary.cos = {};
  expect_refused("rotary.cos", "is missing; rotary.sin needs it");
  t.rotary.sin = {};
  expect_refused("rotary.sin", "is missing; rotary.cos needs it");
}

TEST_F(CacheValidation, Caches) {
  t.k_cache.dtype = DType::float16;
  expect_refused("k_cache", "it must be float32 or float8_e4m3");
  t.v_cache.dtype = DType::float32;
  expect_refused("v_cache", "to suit k_cache it must be float8_e4m3");
  t.q.dtype = DType::float8_e4m3;
  expect_refused("q", "has dtype float8_e4m3");
  t.k_cache.shape[2] = 3;
  expect_refused("k_cache", "has 3 heads; that must divide q's 4");
  t.k_cache.shape[3] = 7;
  expect_refused("k_cache", "(pages, page size, heads, dim) must be (6, 4, 2, 8)");
  t.v_cache.shape[1] = 3;
  expect_refused("v_cache", "must be (6, 4, 2, 6)");
  t.v_cache.shape[3] = 513;
  expect_refused("v_cache", "its head dim must be from 1 to 512");
  t.k_cache.shape[1] = t.v_cache.shape[1] = 0;
  expect_refused("k_cache", "its page size must be from 1");
}

TEST_F(CacheValidation, OneEntryForEachSequence) {
  for (const auto& [name, tensor] : {std::pair{"cache_lengths", &t.cache_lengths},
                                     {"cache_rows", &t.cache_rows},
                                     {"cache_starts", &t.cache_starts}}) {
    tensor->shape = {1};
    expect_refused(name, "it must be (2), one for each sequence");
  }
  t.cache_rows = {};
  t.page_table.shape[0] = 1;
  expect_refused("page_table", "has 1 rows; without cache_rows it needs one for each of 2");
  t.cache_rows = t.page_table = {};
  t.k_cache.shape[0] = t.v_cache.shape[0] = 1;
  expect_refused("k_cache", "has 1 rows; without cache_rows it needs one for each of 2");
}

TEST_F(CacheValidation, NewTokensAndResults) {
  t.new_k.shape[2] = 4;
  expect_refused("new_k", "must be (2, 3, 2, 8)");
  t.new_v.shape[1] = 2;
  expect_refused("new_v", "must be (2, 3, 2, 6)");
  t.new_k.dtype = DType::float8_e4m3;
  expect_refused("new_k", "to suit q it must be float32");
  t.out.shape[3] = 8;
  expect_refused("out", "must be (2, 3, 4, 6)");
  t.lse.shape = {2, 3, 4};
  expect_refused("lse", "must be (2, 4, 3)");
}

TEST_F(CacheValidation, PackedNewTokensAreAsTheQueries) {
  const CacheBuffers packed(cache_inputs(DType::float32, {.lengths = {5, 2}, .packed = {1, 3}}),
                            Device::cpu());
  t = packed.tensors;
  options.cu_seqlens_q = packed.options.cu_seqlens_q;
  t.new_k.shape[0] = t.new_v.shape[0] = 3;
  expect_refused("new_k", "must be (4, 2, 64)");
  options.cu_seqlens_q = packed.options.cu_seqlens_q;
  expect_refused("q", "it must have 3 axes");
}

TEST_F(CacheValidation, Rotary) {
  t.rotary.cos.shape[1] = 5;
  expect_refused("rotary.cos", "its pairs of channels must be from 1 to 4");
  t.rotary.cos.shape[0] = 0;
  expect_refused("rotary.cos", "its positions must be from 1");
  t.rotary.sin.shape[0] = 7;
  expect_refused("rotary.sin", "must be (8, 4)");
}

TEST_F(CacheValidation, Scales) {
  t.k_scale.shape = {4};
  expect_refused("k_scale", "its head count must be 1 or 2");
  t.k_cache.dtype = t.v_cache.dtype = DType::float32;
  t.k_scale = {};
  expect_refused("v_scale", "only a cache of float8_e4m3 has scales");
}

TEST_F(CacheValidation, Overlaps) {
  t.k_cache.strides[0] = 0;
  expect_refused("k_cache", "must not overlap");
  t.v_cache.data = t.k_cache.data;
  expect_refused("v_cache", "shares its memory with k_cache");
  t.out.data = t.v_cache.data;
  expect_refused("out", "shares its memory with v_cache");
  t.new_k.data = t.k_cache.data;
  expect_refused("k_cache", "shares its memory with new_k");
}

TEST_F(CacheValidation, OptionsThatDoNotApply) {
  options.kv_lengths = t.cache_lengths;
  expect_refused("kv_lengths", "does not apply to a cache");
  options.cu_seqlens_k = t.cache_lengths;
  expect_refused("cu_seqlens_k", "does not apply to a cache");
  const Tensors plain(random_inputs(DType::float32, {.queries = 1, .keys = 2}), Device::cpu());
  expect_refusal([&] { workspace_size(plain.for_forward(), {.batch_invariant = true}); },
                 "batch_invariant", "applies only to attention with a cache");
}

TEST_F(CacheValidation, SmallWorkspace) {
  expect_refusal([&] { forward_with_cache(t, {}, {workspace.get().data, 16}); }, "workspace",
                 std::to_string(workspace_size(t)));
}

}  // namespace
}  // namespace ioattn::testing
