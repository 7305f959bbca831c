// Inputs that random normal ones never resemble.
#include <algorithm>
#include <cmath>

#include "support/harness.h"

namespace ioattn::testing {
namespace {

using EdgeCases = BackendTest;

constexpr int kLengthAxis = 1;
constexpr int kDimAxis = 3;

bool all_equal(const Array& array, double value) { return array == Array(array.shape, value); }

void expect_finite(const Results& results) {
  for (const Array* array : {&results.out, &results.lse, &results.dq, &results.dk, &results.dv}) {
    EXPECT_EQ(count_not_finite(*array), 0);
  }
}

/// Moves every dot product by -size^2.
Inputs with_low_scores(Inputs inputs, double size) {
  inputs.q.fill(kDimAxis, 0, size);
  inputs.k.fill(kDimAxis, 0, -size);
  return inputs;
}

TEST_P(EdgeCases, EmptyTensors) {
  for (const Sizes& sizes :
       {Sizes{.batch = 0, .queries = 5, .keys = 5}, Sizes{.queries = 0, .keys = 70},
        Sizes{.queries = 70, .keys = 0}, Sizes{.queries = 0, .keys = 0},
        Sizes{.queries = 5, .keys = 5, .heads = 0},
        Sizes{.queries = 5, .keys = 5, .heads = 0, .kv_heads = 2}}) {
    for (const bool causal : {false, true}) {
      const Inputs inputs = random_inputs(dtype(), sizes, {.causal = causal});
      EXPECT_TRUE(run(inputs) == exact_attention(inputs)) << sizes;
    }
  }
}

TEST_P(EdgeCases, EmptyRowsGiveZeroAndHaveNoGradient) {
  for (const auto& [queries, keys] : {std::pair{34, 1}, {300, 40}}) {
    Inputs inputs = random_inputs(dtype(), {.queries = queries, .keys = keys}, {.causal = true});
    const int empty = queries - keys;
    // Merging two empty rows sends back a NaN.
    inputs.dlse->fill(kLengthAxis, empty - 1, kNan);
    const Results results = run(inputs);
    EXPECT_TRUE(all_equal(results.out.rows(0, empty), 0));
    EXPECT_TRUE(all_equal(results.lse.rows(0, empty), -kInfinity));
    EXPECT_TRUE(all_equal(results.dq.rows(0, empty), 0));
    expect_accurate(inputs, results);
  }
}

TEST_P(EdgeCases, UnseenKeysHaveNoGradient) {
  const Results results = run(random_inputs(dtype(), {.queries = 40, .keys = 300},
                                            {.causal = true, .anchor = Anchor::start()}));
  EXPECT_TRUE(all_equal(results.dk.rows(40, 300), 0));
  EXPECT_TRUE(all_equal(results.dv.rows(40, 300), 0));
}

// The LSE's gradient inherits the rounding of an LSE this large, in PyTorch too but not in the
// reference here. So the Python tests, whose measure is PyTorch, hold the case with a dlse.
TEST_P(EdgeCases, ScoresNearMinus100) {
  for (const int length : {64, 192, 1216}) {
    Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = length, .heads = 1});
    inputs.dlse.reset();
    check(with_low_scores(inputs, 28));
  }
}

TEST_P(EdgeCases, DotProductsNearMinus250000) {
  const Inputs inputs = with_low_scores(random_inputs(dtype(), {.queries = 70, .keys = 150}), 500);
  const Results results = run(inputs);
  expect_finite(results);
  // Sixteen bits cannot hold these scores, so the measure is plain attention in the wider type.
  const Results exact = exact_attention(inputs);
  const Results plain = plain_attention(inputs, accumulator_of(dtype()));
  expect_within_rule("out", results.out, exact.out, plain.out, dtype(), 2);
  expect_within_rule("dv", results.dv, exact.dv, plain.dv, dtype(), 3);
}

TEST_P(EdgeCases, ScoresNearOneBillion) {
  Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = 150}, {.scale = 0.7});
  for (Array* array : {&inputs.q, &inputs.k}) {
    for (double& x : array->values) x *= 8192;
  }
  inputs.dout = Array(inputs.dout.shape, 1.0 / 1024);
  inputs.dlse.reset();
  const Results results = run(inputs);
  expect_finite(results);
  const Results exact = exact_attention(inputs);
  EXPECT_GT(*std::max_element(exact.lse.values.begin(), exact.lse.values.end()), 1e9);
  expect_within_rule("out", results.out, exact.out, exact.out, dtype(), 0);
  // With a constant dout, dv counts each key's probabilities, and none may exceed 1.
  for_each_index(exact.dv.shape,
                 [&](auto... at) { ASSERT_LE(results.dv(at...), exact.dv(at...)); });
}

TEST_P(EdgeCases, NanInAQueryReachesItsRowAlone) {
  Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = 150}, {.causal = true});
  inputs.q(0, 33, 1, 5) = kNan;
  const Results results = run(inputs);
  EXPECT_TRUE(std::isnan(results.lse(0, 33, 1, 0)));
  EXPECT_TRUE(std::isnan(results.out(0, 33, 1, 0)));
  EXPECT_TRUE(std::isnan(results.dq(0, 33, 1, 0)));
  EXPECT_EQ(count_not_finite(results.lse), 1);
  EXPECT_EQ(count_not_finite(results.out), 64);
  EXPECT_EQ(count_not_finite(results.dq), 64);
}

TEST_P(EdgeCases, NanInAKeyReachesOnlyTheQueriesThatSeeIt) {
  Inputs inputs = random_inputs(dtype(), {.queries = 150, .keys = 150}, {.causal = true});
  const Results clean = run(inputs);
  inputs.k.fill(kLengthAxis, 100, kNan);
  const Results results = run(inputs);
  EXPECT_TRUE(results.out.rows(0, 100) == clean.out.rows(0, 100));
  EXPECT_EQ(count_not_finite(results.out), 50 * 2 * 64);
}

TEST_P(EdgeCases, TiedMaximaLeaveNoBias) {
  // A row's errors share their denominator's. These rows bring the mean's noise to 0.03 epsilon.
  Inputs inputs = random_inputs(dtype(), {.queries = 2048, .keys = 200});
  for_each_index(inputs.k.shape, [&](int b, int j, int h, int c) {
    inputs.k(b, j, h, c) = inputs.k(b, j / 2 * 2 % 100, h, c);
  });
  for (double& x : inputs.v.values) x = round_to(dtype(), 1 + std::abs(x));
  const Array out = run(inputs).out;
  const Array exact = exact_attention(inputs).out;
  double mean_error = 0;
  for_each_index(out.shape, [&](auto... at) { mean_error += out(at...) - exact(at...); });
  mean_error /= static_cast<double>(out.values.size());
  // Truncating the result would give half an epsilon. Tensor cores do truncate their fp32 sums,
  // which only a float32 result can show: once for each eight keys, and never adding up.
  const bool shows_tensor_cores = on_gpu() && dtype() == DType::float32;
  EXPECT_LT(std::abs(mean_error), epsilon_of(dtype()) * (shows_tensor_cores ? 2 : 0.125));
}

IOATTN_TEST_ON(EdgeCases, all_backends());

}  // namespace
}  // namespace ioattn::testing
