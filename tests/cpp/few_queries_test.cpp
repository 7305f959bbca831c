// Plain attention with as few queries as a decoding step has.
#include <limits>
#include <vector>

#include "support/option_fixture.h"

namespace ioattn::testing {
namespace {

/// With at most 16 queries and at least 256 keys to a sequence, and no block mask, a GPU's forward
/// pass takes the kernels that serve a cache. Backward then starts from their LSE.
using CacheKernelsForFewQueries = OptionTest;

TEST_P(CacheKernelsForFewQueries, Batched) {
  check(batched({.queries = 1, .keys = 700, .heads = 4, .kv_heads = 1}));
  check(batched({.queries = 16, .keys = 256, .heads = 2, .kv_heads = 1}, {.causal = true}));
  check(batched({.queries = 2, .keys = 257, .heads = 1}), {.offset = 1});
}

TEST_P(CacheKernelsForFewQueries, KvLengths) {
  Inputs inputs = batched({.batch = 3, .queries = 3, .keys = 300, .kv_heads = 1}, {.causal = true});
  inputs.kv_lengths = {299, 0, 70};
  check(inputs);
}

TEST_P(CacheKernelsForFewQueries, Packed) {
  check(packed({1, 0, 4, 2}, {400, 630, 3, 0}, {.causal = true}, 2, 1));
}

TEST_P(CacheKernelsForFewQueries, EveryOptionAtOnce) {
  for (Inputs inputs : {batched({.queries = 3, .keys = 300, .kv_heads = 1}, kEveryOption),
                        packed({2, 5}, {480, 40}, kEveryOption)}) {
    add_every_operand(inputs);
    // One that differs among a group's heads would keep the call from these kernels.
    Shape shape = scores_shape(inputs);
    shape[1] = 1;
    inputs.mask = random_mask(shape);
    check(inputs);
  }
}

TEST_P(CacheKernelsForFewQueries, RowOfTheLowestBias) {
  Inputs inputs = batched({.queries = 3, .keys = 600, .heads = 1});
  inputs.bias = random_bias(scores_shape(inputs));
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  for (int j = 0; j < 400; ++j) inputs.bias->values.fill(3, j, kLowest);
  inputs.bias->values.fill(1, 1, kLowest);
  check(inputs);
}

TEST_P(CacheKernelsForFewQueries, ScoresNearOneBillion) {
  Inputs inputs = random_inputs(dtype(), {.queries = 9, .keys = 600}, {.scale = 0.7});
  for (Array* array : {&inputs.q, &inputs.k}) {
    for (double& x : array->values) x *= 8192;
  }
  inputs.dout = Array(inputs.dout.shape, 1.0 / 1024);
  inputs.dlse.reset();
  const Results results = run(inputs);
  const Results exact = exact_attention(inputs);
  expect_within_rule("out", results.out, exact.out, exact.out, dtype(), 0);
  EXPECT_EQ(count_not_finite(results.dq) + count_not_finite(results.dk), 0);
  // With a constant dout, dv counts each key's probabilities, and none may exceed 1.
  for_each_index(exact.dv.shape,
                 [&](auto... at) { ASSERT_LE(results.dv(at...), exact.dv(at...)); });
}

// The CPU has no such path, and its one level only shows that the tests are sound.
IOATTN_TEST_ON(CacheKernelsForFewQueries, (std::vector<Backend>{{"baseline", DType::float32},
                                                                {"gpu", DType::float16},
                                                                {"gpu", DType::bfloat16},
                                                                {"gpu", DType::float32}}));

}  // namespace
}  // namespace ioattn::testing
