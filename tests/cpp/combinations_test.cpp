// Many options in one call.
#include <random>
#include <sstream>
#include <string>
#include <utility>

#include "support/option_fixture.h"

namespace ioattn::testing {
namespace {

class Combinations : public OptionTest {
 protected:
  static Options all_scalars() {
    return {.deterministic = true, .dropout_p = 0.25, .window = {120, 30}, .softcap = 3};
  }

  static Inputs with_all_tensors(Inputs inputs) {
    inputs.mask = random_mask(scores_shape(inputs, kOverHeads));
    inputs.bias = random_bias(scores_shape(inputs, kOverBatch), dtype());
    inputs.slopes = random_slopes(scores_shape(inputs)[0], inputs.q.shape[2]);
    inputs.sinks = random_sinks(inputs.q.shape[2]);
    add_random_blocks(inputs, 32, 48, 0.8, {1, inputs.q.shape[2]});
    return inputs;
  }
};

TEST_P(Combinations, EverythingWithPadding) {
  Inputs inputs =
      batched({.batch = 2, .queries = 141, .keys = 200, .heads = 4, .kv_heads = 2}, all_scalars());
  inputs.kv_lengths = {170, 97};
  check(with_all_tensors(inputs));
}

TEST_P(Combinations, EverythingWithPackedSequences) {
  check(with_all_tensors(packed({141, 0, 37, 5}, {200, 9, 67, 0}, all_scalars(), 3, 5)));
}

TEST_P(Combinations, EverythingInOddLayouts) {
  Inputs inputs = with_all_tensors(batched({.batch = 2, .queries = 70, .keys = 91}, all_scalars()));
  const Layout odd = {.order = {0, 2, 3, 1}, .step = 2, .offset = 1, .signs = {-1, -1, 1, -1}};
  for (auto* operand : {&inputs.mask, &inputs.bias, &inputs.slopes, &inputs.sinks})
    (*operand)->layout = odd;
  check(inputs, odd);
}

/// Draws one call. Braces keep the draws in order on every compiler.
class RandomCall {
 public:
  RandomCall(unsigned seed, DType dtype, bool on_gpu)
      : generator_(seed), dtype_(dtype), on_gpu_(on_gpu) {}

  Inputs inputs() {
    Inputs in = sequences();
    const int heads = in.q.shape[2];
    if (one_in(2)) in.mask = laid_out(random_mask(scores_shape(in, draw(0, 15))));
    if (one_in(2)) {
      const DType dtype = operand_dtype();
      in.bias =
          laid_out(random_bias(scores_shape(in, one_in(2) ? draw(0, 15) : draw(0, 1)), dtype));
      in.wants_dbias = !one_in(4);
    }
    if (one_in(3)) {
      const DType dtype = operand_dtype();
      in.slopes = random_slopes(one_in(2) ? 1 : scores_shape(in)[0], heads, dtype);
    }
    if (one_in(3)) in.sinks = random_sinks(heads, operand_dtype());
    if (one_in(4)) {
      const std::array blocks = {draw(16, 70), draw(16, 70)};
      add_random_blocks(in, blocks[0], blocks[1], 0.7, {1, one_in(2) ? 1 : heads});
    }
    return in;
  }

 private:
  int draw(int low, int high) { return low + static_cast<int>(generator_() % (high - low + 1)); }
  bool one_in(int count) { return draw(1, count) == 1; }
  DType operand_dtype() { return one_in(2) ? dtype_ : DType::float32; }

  /// Often a multiple of 8, which aligns the rows of a bias.
  int length() { return one_in(2) ? 8 * draw(3, 25) : draw(20, 200); }

  template <class T>
  std::optional<T> sometimes(T value) {
    return one_in(3) ? std::optional(value) : std::nullopt;
  }

  Operand laid_out(Operand operand) {
    const std::vector<NamedLayout> layouts = awkward_layouts();
    if (one_in(3)) operand.layout = layouts[generator_() % layouts.size()].layout;
    return operand;
  }

  Options options() {
    return {
        .scale = sometimes(draw(-20, 20) / 100.0),
        .causal = one_in(3),
        .anchor = one_in(2) ? Anchor::end() : Anchor::at(draw(-20, 60)),
        .deterministic = one_in(3),
        .dropout_p = one_in(3) ? 0.3 : 0,
        .window = {sometimes<std::int64_t>(draw(5, 100)), sometimes<std::int64_t>(draw(5, 100))},
        .softcap = sometimes<double>(draw(1, 30))};
  }

  Inputs sequences() {
    const int kv_heads = draw(1, 2);
    Sizes sizes = {.batch = draw(1, 2),
                   .queries = length(),
                   .keys = length(),
                   .heads = kv_heads * draw(1, 2),
                   .kv_heads = kv_heads,
                   .dim = on_gpu_ ? 64 * draw(1, 2) : draw(4, 40)};
    if (!on_gpu_) sizes.v_dim = draw(4, 40);
    const Options drawn = options();
    if (one_in(3)) {
      const Integers queries = {sizes.queries, draw(0, 70), draw(0, 1)};
      const Integers keys = {sizes.keys, draw(0, 150), draw(0, 70)};
      const int before = draw(0, 3);
      return packed_inputs(dtype_, sizes, queries, keys, drawn, before, draw(0, 3));
    }
    Inputs in = random_inputs(dtype_, sizes, drawn);
    if (one_in(3)) {
      for (int b = 0; b < sizes.batch; ++b) in.kv_lengths.push_back(draw(0, sizes.keys));
    }
    return in;
  }

  std::mt19937 generator_;
  DType dtype_;
  bool on_gpu_;
};

std::string summary_of(const Inputs& in) {
  std::ostringstream text;
  const Options& options = in.options;
  text << (in.packed()             ? "packed"
           : in.kv_lengths.empty() ? "batched"
                                   : "padded")
       << " scores " << ::testing::PrintToString(scores_shape(in)) << ", dim " << in.q.shape[3];
  for (const auto& [name, on] : {std::pair{"causal", options.causal},
                                 {"deterministic", options.deterministic},
                                 {"dropout", options.dropout_p != 0},
                                 {"window", options.window.left || options.window.right},
                                 {"softcap", options.softcap.has_value()},
                                 {"blocks", in.blocks.has_value()}}) {
    if (on) text << ", " << name;
  }
  for (const auto& [name, operand] : {std::pair{"mask", &in.mask},
                                      {"bias", &in.bias},
                                      {"slopes", &in.slopes},
                                      {"sinks", &in.sinks}}) {
    if (*operand) text << ", " << name << " " << ::testing::PrintToString((*operand)->values.shape);
  }
  return text.str();
}

// Each dtype has seeds of its own. A GPU compiles for nearly every trial, and so has fewer.
TEST_P(Combinations, RandomOptionsAndShapes) {
  const int on_a_gpu = dtype() == DType::float32 ? 5 : 12;
  for (int trial = 0; trial < (on_gpu() ? on_a_gpu : 40); ++trial) {
    const unsigned seed = 1000 * static_cast<unsigned>(dtype()) + trial;
    const Inputs inputs = RandomCall(seed, dtype(), on_gpu()).inputs();
    SCOPED_TRACE("seed " + std::to_string(seed) + ": " + summary_of(inputs));
    check(inputs);
  }
}

IOATTN_TEST_ON(Combinations, all_backends());

/// Each dim has tile shapes of its own on a GPU, where one dtype is enough to meet them.
class OptionsAtHeadDims : public Combinations {
 protected:
  template <class Add>
  static void check_each_dim(const Options& options, Add add) {
    for (const int dim : {16, 64, 128, 192, 256}) {
      SCOPED_TRACE(dim);
      check(add(random_inputs(dtype(), {.queries = 200, .keys = 264, .kv_heads = 1, .dim = dim},
                              options)));
    }
  }
};

TEST_P(OptionsAtHeadDims, Bias) {
  check_each_dim({}, [](Inputs inputs) {
    inputs.bias = random_bias(scores_shape(inputs, kOverHeads));
    return inputs;
  });
}

TEST_P(OptionsAtHeadDims, MaskAndWindow) {
  check_each_dim({.window = {130, 40}}, [](Inputs inputs) {
    inputs.mask = random_mask(scores_shape(inputs));
    return inputs;
  });
}

TEST_P(OptionsAtHeadDims, Everything) { check_each_dim(all_scalars(), with_all_tensors); }

IOATTN_TEST_ON(OptionsAtHeadDims, (std::vector<Backend>{{"avx512", DType::float16},
                                                        {"avx2", DType::float64},
                                                        {"baseline", DType::float32},
                                                        {"gpu", DType::bfloat16}}));

}  // namespace
}  // namespace ioattn::testing
