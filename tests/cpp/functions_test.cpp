// score_mod and mask_mod as lambdas. Each is held to the reference of the options that it imitates.
#include <cmath>

#include "support/option_fixture.h"

namespace ioattn::testing {
namespace {

using Arg = const Value&;

constexpr Sizes kSizes = {.batch = 2, .queries = 200, .keys = 200, .heads = 4, .kv_heads = 2};

class Functions : public OptionTest {
 protected:
  /// The tensors of `inputs`, with these functions in place of its masks and changes of the scores.
  static Tensors with_functions(Inputs inputs, const Options& functions) {
    inputs.options = functions;
    inputs.mask = inputs.bias = inputs.slopes = std::nullopt;
    return {inputs, device()};
  }

  static void expect_like(const Inputs& meaning, const Options& functions) {
    expect_accurate(meaning, with_functions(meaning, functions).run());
  }

  /// Each token's document. They are 70 long.
  static Buffer documents() {
    Array numbers({1, kSizes.keys, 1, 1});
    for (int j = 0; j < kSizes.keys; ++j) numbers.values[j] = std::floor(j / 70.0);
    return {numbers, DType::int32, device()};
  }

  static Function causal_within(const Buffer& documents) {
    const ConstTensor document = documents.tensor({1});
    return mask_function(
        [&](Arg, Arg, Arg i, Arg j) { return at(document, {i}) == at(document, {j}) && j <= i; });
  }

  static bool sees_within_document(int i, int j) { return i / 70 == j / 70 && j <= i; }
};

TEST_P(Functions, AWindowAndASoftcap) {
  const Sizes sizes = {.batch = 2, .queries = 141, .keys = 300, .heads = 4, .kv_heads = 2};
  expect_like(
      batched(sizes, {.window = {90, 3}, .softcap = 2}),
      {.score_mod = score_function([](Arg s, Arg, Arg, Arg, Arg) { return 2 * tanh(s / 2); }),
       .mask_mod =
           mask_function([](Arg, Arg, Arg i, Arg j) { return i - j <= 90 && j - i <= 3; })});
}

TEST_P(Functions, PackedSequencesCountFromTheirOwnStart) {
  Inputs meaning = packed({70, 0, 137, 5}, {133, 9, 137, 0}, {.causal = true});
  meaning.slopes = random_slopes(4, 2);
  const Buffer slopes(meaning.slopes->values, accumulator_of(dtype()), device());
  expect_like(meaning, {.score_mod = score_function([&](Arg s, Arg b, Arg h, Arg i, Arg j) {
                          return s - at(slopes.tensor({0, 2}), {b, h}) * (i - j);
                        }),
                        .mask_mod = mask_function([](Arg, Arg, Arg i, Arg j) { return j <= i; })});
}

TEST_P(Functions, ACapturedTensorGetsItsGradient) {
  Inputs meaning = batched(kSizes);
  meaning.bias = random_bias(scores_shape(meaning, kOverBatch | kOverQueries));
  const Array& values = meaning.bias->values;
  const Buffer table(values, DType::float32, device(), {.step = 2});
  const Buffer gradient(Array(values.shape, kNan), DType::float32, device());
  const Tensors tensors =
      with_functions(meaning, {.score_mod = score_function([&](Arg s, Arg, Arg h, Arg, Arg j) {
                                 return s + at(table.tensor({2, 3}), {h, j});
                               })});
  tensors.run_forward();
  const std::array dcaptured = {gradient.tensor({2, 3})};
  BackwardTensors gradients = tensors.for_backward();
  gradients.dcaptured = dcaptured;
  const GuardedWorkspace workspace(workspace_size(gradients, tensors.options), device());
  backward(gradients, tensors.options, workspace.get());
  workspace.expect_guards_intact();
  Results results = tensors.read();
  results.dbias = gradient.read();
  expect_accurate(meaning, results);

  const std::array strided = {table.tensor({2, 3})};
  gradients.dcaptured = strided;
  expect_refusal([&] { plan(gradients, tensors.options); }, "dcaptured[0]", "contiguous");
}

TEST_P(Functions, ClassifiedBlocksServeAPass) {
  const Buffer numbers = documents();
  Options options = {.mask_mod = causal_within(numbers)};
  Inputs meaning = batched(kSizes);
  meaning.mask = Operand{Array({1, kSizes.queries, 1, kSizes.keys}), DType::boolean};
  Array any({1, 4, 1, 4}, 0), all({1, 4, 1, 4}, 1);
  for_each_index(meaning.mask->values.shape, [&](int, int i, int, int j) {
    const bool sees = sees_within_document(i, j);
    meaning.mask->values(0, i, 0, j) = sees ? 1 : 0;
    (sees ? any : all)(0, i / 64, 0, j / 64) = sees ? 1 : 0;
  });
  expect_like(meaning, options);

  const Buffer found_any(all, DType::boolean, device()), found_all(any, DType::boolean, device());
  const ClassifyTensors blocks = {.any = like_scores(found_any, 4),
                                  .all = like_scores(found_all, 4),
                                  .queries = kSizes.queries,
                                  .keys = kSizes.keys,
                                  .query_block = 64,
                                  .key_block = 64};
  const GuardedWorkspace workspace(workspace_size(blocks, options.mask_mod), device());
  classify_blocks(blocks, options.mask_mod, workspace.get());
  workspace.expect_guards_intact();
  EXPECT_TRUE(found_any.read() == any);
  EXPECT_TRUE(found_all.read() == all);

  const BlockLayout some = {.blocks = blocks.any, .query_block = 64, .key_block = 64};
  const BlockLayout full = {.blocks = blocks.all, .query_block = 64, .key_block = 64};
  const GuardedWorkspace for_some(prepared_size(some), device());
  const GuardedWorkspace for_full(prepared_size(full), device());
  options.block_mask = prepare(some, for_some.get());
  options.full_blocks = prepare(full, for_full.get());
  expect_like(meaning, options);
}

TEST_P(Functions, TheLargestScores) {
  const Tensors tensors = with_functions(
      batched(kSizes),
      {.score_mod = score_function([](Arg, Arg b, Arg h, Arg, Arg j) { return j / 4 + b - 8 * h; }),
       .mask_mod = mask_function([](Arg, Arg, Arg i, Arg j) { return j < i; })});
  const Shape shape = {kSizes.batch, kSizes.queries, kSizes.heads, 1};
  const Buffer largest(Array(shape, kNan), accumulator_of(dtype()), device());
  ForwardTensors call = tensors.for_forward();
  call.max_scores = largest.statistic();
  const GuardedWorkspace workspace(workspace_size(call, tensors.options), device());
  forward(call, tensors.options, workspace.get());
  const Array found = largest.read();
  for_each_index(shape, [&](int b, int i, int h, int) {
    if (i == 0) {
      ASSERT_EQ(found(b, i, h, 0), -kInfinity);
    } else {
      ASSERT_NEAR(found(b, i, h, 0), (i - 1) / 4.0 + b - 8 * h, 1e-4);
    }
  });
}

TEST_P(Functions, AnIndexOutOfRangeThrowsOrReadsTheNearestElement) {
  const Buffer numbers = documents();
  const Options options = {.mask_mod = causal_within(numbers)};
  Inputs meaning = batched({.queries = 270, .keys = 270});
  if (!on_gpu()) {
    return expect_refusal([&] { with_functions(meaning, options).run_forward(); }, "mask_mod",
                          "out of range");
  }
  meaning.mask = Operand{Array({1, 270, 1, 270}), DType::boolean};
  for_each_index(meaning.mask->values.shape, [&](int, int i, int, int j) {
    const bool sees = j <= i && sees_within_document(std::min(i, 199), std::min(j, 199));
    meaning.mask->values(0, i, 0, j) = sees ? 1 : 0;
  });
  expect_like(meaning, options);
}

TEST_P(Functions, OnlyFloat64CallsCaptureFloat64) {
  const Buffer gain(Array({1, 1, 1, 1}, 1), DType::float64, device());
  const ConstTensor captured = gain.tensor({0});
  const Options options = {.score_mod = score_function([&](Arg score, Arg b, Arg, Arg, Arg) {
                             return score * at(captured, {b});
                           })};
  const Tensors tensors = with_functions(batched({.queries = 3, .keys = 3}), options);
  const auto make_plan = [&] { plan(tensors.for_forward(), tensors.options); };
  if (dtype() == DType::float64) return make_plan();
  expect_refusal(make_plan, "score_mod", "only a call on float64 inputs");
}

TEST_P(Functions, EmptyTensors) {
  const Function causal = mask_function([](Arg, Arg, Arg i, Arg j) { return j <= i; });
  for (Inputs meaning : empty_inputs(dtype())) {
    SCOPED_TRACE(::testing::PrintToString(scores_shape(meaning)));
    meaning.options.causal = true;
    expect_like(meaning, {.mask_mod = causal});
  }
}

/// On a GPU each function costs compiles, so one dtype serves for each family of kernels.
std::vector<Backend> backends() {
  std::vector<Backend> all = option_backends();
  std::erase_if(all, [](const Backend& x) { return x.name == "gpu" && x.dtype == DType::float16; });
  return all;
}

IOATTN_TEST_ON(Functions, backends());

}  // namespace
}  // namespace ioattn::testing
