#include "support/option_fixture.h"

namespace ioattn::testing {

Sizes OptionTest::sized(Sizes sizes) {
  if (!on_gpu()) {
    sizes.dim = 20;
    sizes.v_dim = 9;
  }
  return sizes;
}

Inputs OptionTest::batched(const Sizes& sizes, const Options& options) {
  return random_inputs(dtype(), sized(sizes), options);
}

Inputs OptionTest::packed(const Integers& queries, const Integers& keys, const Options& options,
                          int before, int after) {
  return packed_inputs(dtype(), sized({.kv_heads = 1}), queries, keys, options, before, after);
}

void OptionTest::check(const Inputs& clean, const Layout& layout) {
  const Inputs inputs = with_unused_nan(clean);
  const Results actual = Tensors(inputs, device(), layout, layout).run();
  const Results exact = exact_attention(inputs);
  expect_accurate(inputs, actual, exact);
  for (const auto array : {&Results::out, &Results::dq, &Results::dk, &Results::dv, &Results::dbias,
                           &Results::dsinks}) {
    int stray = 0;
    for_each_index((exact.*array).shape, [&](auto... at) {
      stray += (exact.*array)(at...) == 0 && (actual.*array)(at...) != 0;
    });
    EXPECT_EQ(stray, 0) << "values where zeros belong";
  }
}

void OptionTest::check_repeats(const Inputs& inputs) {
  const Results first = run(inputs);
  expect_accurate(inputs, first);
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_TRUE(run(inputs) == first);
}

std::vector<Backend> option_backends() {
  return {{"amx", DType::bfloat16},     {"avx512bf16", DType::bfloat16},
          {"avx512", DType::float32},   {"avx2", DType::bfloat16},
          {"avx2", DType::float64},     {"baseline", DType::float16},
          {"baseline", DType::float32}, {"gpu", DType::float16},
          {"gpu", DType::bfloat16},     {"gpu", DType::float32}};
}

std::vector<NamedLayout> awkward_layouts() {
  const auto order = kByRows.order;
  return {{"transposed", {.order = {0, 2, 3, 1}}},
          {"heads innermost", {.order = {0, 1, 3, 2}}},
          {"offset", {.order = order, .offset = 1}},
          {"odd gaps", {.order = order, .gap = 3}},
          {"every other key", {.order = order, .step = 2}},
          {"queries reversed", {.order = order, .signs = {1, -1, 1, 1}}},
          {"all reversed", {.order = order, .signs = {-1, -1, -1, -1}}}};
}

std::vector<Inputs> empty_inputs(DType dtype) {
  return {random_inputs(dtype, {.batch = 0, .queries = 5, .keys = 8}),
          random_inputs(dtype, {.queries = 0, .keys = 72}),
          random_inputs(dtype, {.queries = 70, .keys = 0}),
          random_inputs(dtype, {.queries = 5, .keys = 8, .heads = 0}),
          packed_inputs(dtype, {}, {70, 0}, {0, 72}),
          packed_inputs(dtype, {}, {70, 3}, {0, 0}),
          packed_inputs(dtype, {}, {}, {}, {}, 3, 5)};
}

}  // namespace ioattn::testing
