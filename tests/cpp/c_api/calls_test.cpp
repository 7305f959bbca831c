// Every kind of call gives through C the results that the references, or C++, give.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>
#include <vector>

#include "c_api/translator.h"
#include "support/cache.h"

namespace ioattn::testing {
namespace {

/// One instruction set is enough, as the interface only passes arguments on.
std::vector<Backend> c_backends() {
  std::vector<Backend> backends = all_backends();
  std::erase_if(backends, [](const Backend& b) {
    return b.name != "gpu" && b.name != "avx2" && b.name != "neon";
  });
  return backends;
}

class CInterface : public CacheTest {
 protected:
  /// It also holds the size from shapes alone, and that of C++, against the plan's.
  template <class... Arguments>
  static void call_c(const Arguments&... arguments) {
    const CPlan made = c_plan({}, arguments...);
    EXPECT_EQ(c_workspace_size(made), workspace_size(arguments...));
    EXPECT_EQ(c_workspace_size(made), c_workspace_size(c_plan({.shapes_only = 1}, arguments...)));
    c_run(made, device());
  }

  static void check_passes(const Inputs& inputs, const Layout& layout = {}) {
    const Tensors tensors(inputs, device(), layout, layout);
    const Options& options = tensors.options;
    call_c(tensors.for_forward(), options);
    call_c(tensors.for_backward(), options);
    expect_accurate(inputs, tensors.read());
  }

  static void check_cache(const CacheInputs& inputs) {
    const CacheBuffers buffers(inputs, device());
    call_c(buffers.tensors, static_cast<const Options&>(buffers.options));
    expect_served(inputs, buffers.read());
  }

  /// make(call) hands call() the arguments of plan(), with new outputs, and returns what those get.
  template <class Make>
  static void expect_as_in_cpp(const Make& make) {
    const std::vector<Array> expected = make([](const auto&... arguments) {
      const Plan made = plan(arguments...);
      made.run(GuardedWorkspace(made.workspace_size(), device()).get());
    });
    EXPECT_TRUE(expected == make([](const auto&... arguments) { call_c(arguments...); }));
  }

  static Buffer random(Shape shape, DType type, unsigned seed) {
    return {random_array(shape, type, seed), type, device()};
  }
  static Buffer blank(Shape shape, DType type) { return {Array(shape, kNan), type, device()}; }
};

TEST_P(CInterface, EveryOptionInOddLayouts) {
  Options options = kEveryOption;
  options.scale = 0.2;
  Inputs inputs = random_inputs(dtype(), {2, 70, 91, 4, 2}, options);
  add_every_operand(inputs);
  add_random_blocks(inputs, 32, 48, 0.8);
  check_passes(inputs, {.order = {0, 2, 3, 1}, .step = 2, .offset = 1, .signs = {-1, -1, 1, -1}});
}

TEST_P(CInterface, Anchors) {
  for (const Anchor anchor : {Anchor::end(), Anchor::length(), Anchor::start(), Anchor::at(-3)}) {
    Inputs inputs = random_inputs(dtype(), {2, 20, 50}, {.anchor = anchor, .window = {9, 2}});
    inputs.kv_lengths = {47, 31};
    check_passes(inputs);
  }
}

TEST_P(CInterface, ZeroIsAValueOfAnOptionalNumber) {
  check_passes(random_inputs(dtype(), {1, 20, 20}, {.scale = 0}));
  check_passes(random_inputs(dtype(), {1, 20, 20}, {.window = {0, 1}}));
  check_passes(random_inputs(dtype(), {1, 20, 20}, {.window = {1, 0}}));
}

TEST_P(CInterface, PackedSequences) {
  check_passes(packed_inputs(dtype(), {}, {41, 0, 37, 5}, {70, 9, 67, 0}, {.causal = true}, 3, 5));
}

TEST_P(CInterface, PagedCacheWithRotary) {
  for (const bool interleaved : {false, true}) {
    CacheInputs inputs = inputs_of(
        {.lengths = {40, 7}, .queries = 3, .page_size = 16, .rows = {2, 0}, .starts = {5, 1}},
        {.causal = true, .batch_invariant = true});
    add_rotary(inputs, 4, interleaved, DType::float32);
    inputs.rotary->same_query_position = !interleaved;
    check_cache(inputs);
  }
}

TEST_P(CInterface, Float8CacheWithPackedQueries) {
  CacheInputs inputs = inputs_of({.lengths = {40, 7}, .packed = {1, 4}, .float8 = true});
  inputs.k_scale = {0.5};
  inputs.v_scale = {0.25, 2};
  check_cache(inputs);
}

TEST_P(CInterface, DraftsOnASharedPrefix) {
  CacheInputs inputs =
      inputs_of({.lengths = {40, 33}, .queries = 3, .page_size = 16, .shared_prefix = 20});
  add_random_drafts(inputs);
  for (const bool is_tensor : {false, true}) {
    inputs.prefix_is_tensor = is_tensor;
    check_cache(inputs);
  }
}

TEST_P(CInterface, MaxScores) {
  expect_as_in_cpp([](const auto& call) {
    const Tensors tensors(random_inputs(dtype(), {1, 20, 30}), device());
    const CacheBuffers cache(inputs_of({.lengths = {9}}), device());
    const Buffer largest = blank({1, 20, 2, 1}, accumulator_of(dtype()));
    const Buffer largest_cached = blank({1, 1, 4, 1}, accumulator_of(dtype()));
    ForwardTensors plain = tensors.for_forward();
    CacheTensors cached = cache.tensors;
    plain.max_scores = largest.statistic();
    cached.max_scores = largest_cached.statistic();
    call(plain, Options());
    call(cached, Options());
    return std::vector{largest.read(), largest_cached.read()};
  });
}

TEST_P(CInterface, FunctionsWithFullBlocksAndCapturedGradients) {
  if (on_gpu()) GTEST_SKIP() << "a GPU's sums for captured tensors have no fixed order";
  expect_as_in_cpp([](const auto& call) {
    const Tensors tensors(random_inputs(dtype(), {1, 140, 200}), device());
    const Buffer fixed = random({1, 1, 1, 2}, DType::float32, 1);
    const Buffer table = random({1, 1, 1, 200}, DType::float32, 2);
    const Buffer dtable = blank({1, 1, 1, 200}, DType::float32);
    Options options;
    options.score_mod = score_function(
        [&](const Value& s, const Value&, const Value& h, const Value&, const Value& j) {
          const Value scaled = s * at(fixed.tensor({3}), {h}) * 0.5;
          return scaled + at(table.tensor({3}), {j});
        });
    options.mask_mod = mask_function(
        [](const Value&, const Value&, const Value& i, const Value& j) { return j <= i + 70; });

    const Buffer any(Array({1, 1, 3, 2}), DType::boolean, device());
    const Buffer all(Array({1, 1, 3, 2}), DType::boolean, device());
    call(ClassifyTensors{any.tensor(), all.tensor(), 140, 200, 64, 128}, options.mask_mod);
    const BlockLayout shown = {any.tensor(), 64, 128}, full = {all.tensor(), 64, 128};
    const GuardedWorkspace first(prepared_size(shown), device());
    const GuardedWorkspace second(prepared_size(full), device());
    options.block_mask = prepare(shown, first.get());
    options.full_blocks = prepare(full, second.get());

    const std::array dcaptured = {Tensor(), dtable.tensor({3})};
    BackwardTensors gradients = tensors.for_backward();
    gradients.dcaptured = dcaptured;
    call(tensors.for_forward(), options);
    call(gradients, options);
    return std::vector{any.read(), all.read(), tensors.out.read(), tensors.dk.read(),
                       dtable.read()};
  });
}

TEST_P(CInterface, MergeInBothDirections) {
  expect_as_in_cpp([](const auto& call) {
    const Shape rows = {2, 5, 3, 8}, statistics = {2, 5, 3, 1};
    const DType sum = accumulator_of(dtype());
    const std::array given = {random(rows, dtype(), 1),   random(rows, dtype(), 2),
                              random(rows, dtype(), 3),   random(statistics, sum, 4),
                              random(statistics, sum, 5), random(statistics, sum, 6)};
    const std::array made = {blank(rows, dtype()),   blank(rows, dtype()),
                             blank(rows, dtype()),   blank(statistics, sum),
                             blank(statistics, sum), blank(statistics, sum)};
    const std::array<ConstTensor, 2> outs = {given[0].tensor(), given[1].tensor()};
    const std::array<ConstTensor, 2> lses = {given[3].statistic(), given[4].statistic()};
    const std::array douts = {made[0].tensor(), made[1].tensor()};
    const std::array dlses = {made[3].statistic(), made[4].statistic()};
    call(MergeTensors{outs, lses, made[2].tensor(), made[5].statistic()});
    call(MergeBackwardTensors{outs, lses, given[2].tensor(), given[5].statistic(), douts, dlses});
    std::vector<Array> results(made.size());
    std::ranges::transform(made, results.begin(), &Buffer::read);
    return results;
  });
}

IOATTN_TEST_ON(CInterface, c_backends());

TEST(CPlanning, CpuThreadsFixTheWorkspaceOnAnyThread) {
  const Inputs inputs = random_inputs(DType::float32, {2, 130, 130});
  const Tensors tensors(inputs, Device::cpu());
  const auto size_with = [&](int threads) {
    return c_workspace_size(
        c_plan({.shapes_only = 1, .cpu_threads = threads}, tensors.for_forward(), Options()));
  };
  const std::size_t promised = size_with(3);
  EXPECT_LT(size_with(1), promised);
  EXPECT_EQ(size_with(0), size_with(ioattn_cpu_threads()));

  for (const int offered : {1, 5}) {
    const Tensors outputs(inputs, Device::cpu());
    std::thread([&] {
      omp_set_num_threads(offered);
      const CPlan made = c_plan({.cpu_threads = 3}, outputs.for_forward(), Options());
      EXPECT_EQ(ioattn_cpu_threads(), offered);
      EXPECT_EQ(c_workspace_size(made), promised);
      c_run(made);
      c_run(c_plan({.cpu_threads = 3}, outputs.for_backward(), Options()));
    }).join();
    expect_accurate(inputs, outputs.read());
  }
}

using CPattern = std::unique_ptr<ioattn_pattern, decltype(&ioattn_pattern_destroy)>;

template <class Function, class... Arguments>
CPattern c_pattern(Function* function, Arguments... arguments) {
  ioattn_pattern* made = nullptr;
  check_status(function(arguments..., &made));
  return {made, ioattn_pattern_destroy};
}

TEST(CPatterns, AreThoseOfCpp) {
  const auto expect_same = [](const CPattern& actual, const patterns::Pattern& expected) {
    const ioattn_tensor& blocks = *ioattn_pattern_blocks(actual.get());
    ASSERT_EQ(Dims(std::span(blocks.shape, blocks.ndim)), (Dims{expected.rows, expected.columns}));
    EXPECT_EQ(std::memcmp(blocks.data, expected.blocks.data(), expected.blocks.size()), 0);
    EXPECT_EQ(ioattn_pattern_sparse_shape(actual.get()), nullptr);
  };
  constexpr int kDense = IOATTN_STORAGE_DENSE;
  const std::int64_t stride = 3, keys = 700;
  expect_same(c_pattern(ioattn_pattern_butterfly, 500, 16, kDense), patterns::butterfly(500, 16));
  expect_same(c_pattern(ioattn_pattern_strided, 500, 16, nullptr, kDense),
              patterns::strided(500, 16));
  expect_same(c_pattern(ioattn_pattern_strided, 500, 16, &stride, kDense),
              patterns::strided(500, 16, stride));
  expect_same(c_pattern(ioattn_pattern_sliding_window, 500, 16, 90, 40, 17, &keys, kDense),
              patterns::sliding_window(500, 16, {90, 40, 17, keys}));
  expect_same(c_pattern(ioattn_pattern_bigbird, 500, 16, 2, 1, 4, 7, kDense),
              patterns::bigbird(500, 16, {2, 1, 4, 7}));
}

TEST(CPatterns, MaskACallInEitherStorage) {
  const Inputs inputs = random_inputs(DType::float32, {1, 500, 500, 1, 1, 8});
  const patterns::Pattern butterfly = patterns::butterfly(500);
  const GuardedWorkspace summary(prepared_size(butterfly.layout()), Device::cpu());
  Tensors expected(inputs, Device::cpu());
  expected.options.block_mask = prepare(butterfly.layout(), summary.get());
  expected.run_forward();

  for (const int storage : {IOATTN_STORAGE_DENSE, IOATTN_STORAGE_SPARSE}) {
    const CPattern pattern = c_pattern(ioattn_pattern_butterfly, 500, 128, storage);
    ioattn_block_mask mask = {.struct_size = sizeof(mask),
                              .blocks = ioattn_pattern_blocks(pattern.get()),
                              .sparse_shape = ioattn_pattern_sparse_shape(pattern.get())};
    check_status(ioattn_prepared_size(&mask, &mask.prepared_bytes));
    EXPECT_EQ(mask.prepared_bytes, storage == IOATTN_STORAGE_DENSE ? summary.get().bytes : 0);
    const GuardedWorkspace memory(mask.prepared_bytes, Device::cpu());
    mask.prepared = memory.get().data;
    check_status(ioattn_prepare(&mask, nullptr));
    memory.expect_guards_intact();

    const Tensors actual(inputs, Device::cpu());
    const ioattn_options options = {.struct_size = sizeof(options), .block_mask = &mask};
    ioattn_plan* made = nullptr;
    check_status(ioattn_plan_forward(Translator()(actual.for_forward()), &options, nullptr, &made));
    c_run({made, ioattn_plan_destroy});
    EXPECT_TRUE(actual.out.read() == expected.out.read()) << "storage " << storage;
  }
}

}  // namespace
}  // namespace ioattn::testing
