// The C interface takes the structs of other releases, and answers bad arguments with a status.
#include <cstddef>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "c_api/translator.h"
#include "support/harness.h"

namespace ioattn::testing {
namespace {

/// This is a struct as a later release might declare it.
template <class Struct>
struct Newer {
  explicit Newer(const Struct& fields) : known(fields) { known.struct_size = sizeof(Newer); }

  Struct known;
  std::int64_t appended[2] = {};
};

class CArguments : public ::testing::Test {
 protected:
  ioattn_status plan_it(const ioattn_planning* planning = nullptr) {
    auto* result = reinterpret_cast<ioattn_plan*>(this);  // A failure must overwrite it.
    const ioattn_status status = ioattn_plan_forward(tensors, options, planning, &result);
    EXPECT_EQ(result != nullptr, status == IOATTN_OK);
    made.reset(result);
    return status;
  }

  /// Plans the call, and holds its output against that of C++ under `meant`.
  void expect_meaning(const Options& meant) {
    ASSERT_EQ(plan_it(), IOATTN_OK) << ioattn_last_error();
    c_run(made);
    const Tensors expected(random_inputs(DType::float32, kSizes, meant), Device::cpu());
    expected.run_forward();
    EXPECT_TRUE(buffers.out.read() == expected.out.read());
  }

  static constexpr Sizes kSizes = {.queries = 20, .keys = 20, .dim = 8};
  Tensors buffers{random_inputs(DType::float32, kSizes), Device::cpu()};
  Translator to_c;
  ioattn_forward_tensors* tensors = to_c(buffers.for_forward());
  ioattn_options* options = to_c(Options{.causal = true, .softcap = 2});
  CPlan made = {nullptr, ioattn_plan_destroy};
};

TEST_F(CArguments, NullOptionsAndZeroedOnesAreTheDefaults) {
  *options = {.struct_size = sizeof(ioattn_options)};
  expect_meaning({});
  options = nullptr;
  expect_meaning({});
}

TEST_F(CArguments, AnOlderStructLacksItsLaterFields) {
  constexpr std::size_t kOldSize = offsetof(ioattn_options, softcap);
  std::memset(reinterpret_cast<char*>(options) + kOldSize, 0xff, sizeof(*options) - kOldSize);
  options->struct_size = kOldSize;
  tensors->struct_size = offsetof(ioattn_forward_tensors, lse);
  expect_meaning({.causal = true});
  EXPECT_EQ(count_not_finite(buffers.lse.read()), kSizes.queries * kSizes.heads);

  // The address sanitizer sees a read past this copy.
  std::vector<std::byte> exact(kOldSize);
  std::memcpy(exact.data(), options, kOldSize);
  options = reinterpret_cast<ioattn_options*>(exact.data());
  expect_meaning({.causal = true});
}

TEST_F(CArguments, ANewerStructServesUntilItSetsANewField) {
  Newer newer_options(*options);
  Newer newer_tensors(*tensors);
  options = &newer_options.known;
  tensors = &newer_tensors.known;
  expect_meaning({.causal = true, .softcap = 2});

  newer_options.appended[0] = 1;
  EXPECT_TRUE(failed_with(plan_it(),
                          "options sets a field at byte " + std::to_string(sizeof(ioattn_options)),
                          IOATTN_UNSUPPORTED));
  newer_options.appended[0] = 0;
  newer_tensors.appended[1] = std::int64_t{1} << 56;
  EXPECT_TRUE(failed_with(plan_it(), "tensors sets a field", IOATTN_UNSUPPORTED));
}

TEST_F(CArguments, NestedStructsHaveSizesOfTheirOwn) {
  Newer mask(ioattn_block_mask{});
  Newer function(ioattn_function{});
  Newer planning(ioattn_planning{});
  mask.appended[0] = function.appended[0] = planning.appended[0] = 1;
  EXPECT_TRUE(failed_with(plan_it(&planning.known), "planning sets", IOATTN_UNSUPPORTED));
  options->mask_mod = &function.known;
  EXPECT_TRUE(failed_with(plan_it(), "mask_mod sets", IOATTN_UNSUPPORTED));
  options->mask_mod = nullptr;
  options->full_blocks = &mask.known;
  EXPECT_TRUE(failed_with(plan_it(), "full_blocks sets", IOATTN_UNSUPPORTED));
}

TEST_F(CArguments, ASizeThatNoReleaseHasIsRefused) {
  for (const std::size_t size : {std::size_t{0}, sizeof(*options) - 4, std::size_t{1} << 40}) {
    options->struct_size = size;
    EXPECT_TRUE(failed_with(plan_it(), "options has a struct_size of " + std::to_string(size)));
  }
}

TEST_F(CArguments, BadTensors) {
  const auto with = [&](const std::function<void(ioattn_tensor&)>& spoil) {
    ioattn_tensor* k = to_c(buffers.k.tensor());
    spoil(*k);
    tensors->k = k;
    return plan_it();
  };
  using T = ioattn_tensor;
  EXPECT_TRUE(failed_with(with([](T& k) { k.ndim = -1; }), "k has a negative ndim"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.ndim = 9; }), "k has too many dimensions: 9"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.shape = nullptr; }), "its shape is null"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.shape[1] = -2; }), "no extent may be negative"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.data = nullptr; }), "k has elements but no memory"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.byte_offset = 2; }), "k has data that is not aligned"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.dtype.lanes = 4; }),
                          "k has dtype {code 2, bits 32, lanes 4}; it must be float16"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.dtype.code = 1; }), "k has dtype {code 1,"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.dtype.bits = 16; }), "to suit q it must be float32"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.device = {10, 0}; }),
                          "k is on device {device_type 10, device_id 0}"));
  EXPECT_TRUE(failed_with(with([](T& k) { k.device = {IOATTN_CUDA, 1}; }), "on device cuda:1"));
  EXPECT_EQ(with([](T& k) { k.device = {IOATTN_CUDA_HOST, 0}; }), IOATTN_OK);
  tensors->k = nullptr;
  EXPECT_TRUE(failed_with(plan_it(), "k is null"));
}

TEST_F(CArguments, NoOptionIsIgnored) {
  const auto with = [&](const ioattn_options& fields) {
    *options = fields;
    options->struct_size = sizeof(fields);
    return plan_it();
  };
  EXPECT_TRUE(failed_with(with({.anchor = 4}), "anchor is 4"));
  EXPECT_TRUE(failed_with(with({.anchor_position = 3}), "anchor_position is set"));
  EXPECT_TRUE(failed_with(with({.dropout_p = 0.5}), "dropout_seed is missing"));
  EXPECT_TRUE(failed_with(with({.batch_invariant = 1}), "batch_invariant applies only"));

  // In C++ each of these would be an option that is not given.
  const ioattn_tensor scalar = {.device = {IOATTN_CPU, 0}, .dtype = {IOATTN_FLOAT, 32, 1}};
  EXPECT_TRUE(failed_with(with({.bias = &scalar}), "bias has elements but no memory"));
  const ioattn_block_mask mask = {.struct_size = sizeof(mask)};
  EXPECT_TRUE(failed_with(with({.block_mask = &mask}), "block_mask.blocks is null"));
  ioattn_function function = {.struct_size = sizeof(function)};
  EXPECT_TRUE(failed_with(with({.score_mod = &function}), "score_mod.code is null"));
  function.code = "";
  EXPECT_TRUE(failed_with(plan_it(), "score_mod.code is empty"));
  function.code = "nonsense;";
  EXPECT_TRUE(failed_with(plan_it(), "score_mod has a trace that this release cannot read"));
  function.num_reals = 1;
  EXPECT_TRUE(failed_with(plan_it(), "score_mod.reals is null"));

  ioattn_backward_tensors* gradients = to_c(buffers.for_backward());
  gradients->dcaptured = &tensors->q;
  ioattn_plan* result = nullptr;
  EXPECT_TRUE(failed_with(ioattn_plan_backward(gradients, nullptr, nullptr, &result),
                          "dcaptured is given, but its count is 0"));
}

TEST_F(CArguments, AnEmptyTensorNeedsNoMemory) {
  const Tensor empty = {.shape = {0, 20, 2, 8}};
  tensors = to_c(ForwardTensors{empty, empty, empty, empty});
  ASSERT_EQ(plan_it(), IOATTN_OK) << ioattn_last_error();
  EXPECT_EQ(ioattn_plan_run(made.get(), nullptr, 0, nullptr), IOATTN_OK);
}

TEST_F(CArguments, ARunThatFailsWritesNothing) {
  std::int32_t length = 21;
  options->kv_lengths = to_c(ConstTensor{.data = &length, .dtype = DType::int32, .shape = {1}});
  ASSERT_EQ(plan_it(), IOATTN_OK);
  std::vector<std::byte> memory(c_workspace_size(made));
  const auto run_on = [&](std::size_t bytes) {
    return ioattn_plan_run(made.get(), memory.data(), bytes, nullptr);
  };
  EXPECT_TRUE(failed_with(run_on(memory.size()), "kv_lengths has 21 at index 0"));
  length = 20;
  EXPECT_TRUE(failed_with(run_on(memory.size() - 1), "workspace has"));
  EXPECT_EQ(count_not_finite(buffers.out.read()), std::ssize(buffers.out.read().values));
  EXPECT_EQ(run_on(memory.size()), IOATTN_OK);
  EXPECT_EQ(count_not_finite(buffers.out.read()), 0);
}

TEST_F(CArguments, APlanFromShapesIsValidatedButDoesNotRun) {
  Translator to_shapes(/*shapes_only=*/true);
  tensors = to_shapes(buffers.for_forward());
  ioattn_planning planning = {.struct_size = sizeof(planning)};
  EXPECT_TRUE(failed_with(plan_it(&planning), "only a plan with shapes_only allows"));
  planning.shapes_only = 1;
  ASSERT_EQ(plan_it(&planning), IOATTN_OK);
  EXPECT_EQ(ioattn_plan_warmup(made.get()), IOATTN_OK);
  std::vector<std::byte> memory(c_workspace_size(made));
  EXPECT_TRUE(failed_with(ioattn_plan_run(made.get(), memory.data(), memory.size(), nullptr),
                          "plan was made with shapes_only"));
  tensors->v->shape[1] = 19;
  EXPECT_TRUE(failed_with(plan_it(&planning), "v has shape (1, 19, 2, 8)"));
  planning.cpu_threads = -1;
  EXPECT_TRUE(failed_with(plan_it(&planning), "cpu_threads is -1"));
}

TEST_F(CArguments, NullPointers) {
  std::size_t bytes = 0;
  ioattn_plan* result = nullptr;
  ASSERT_EQ(plan_it(), IOATTN_OK);
  EXPECT_TRUE(failed_with(ioattn_plan_forward(tensors, nullptr, nullptr, nullptr), "plan is null"));
  EXPECT_TRUE(failed_with(ioattn_plan_merge(nullptr, nullptr, &result), "tensors is null"));
  const ioattn_merge_tensors parts = {.struct_size = sizeof(parts), .num_parts = 2};
  EXPECT_TRUE(failed_with(ioattn_plan_merge(&parts, nullptr, &result), "outs is null"));
  EXPECT_TRUE(failed_with(ioattn_plan_workspace_size(made.get(), nullptr), "bytes is null"));
  EXPECT_TRUE(failed_with(ioattn_plan_workspace_size(nullptr, &bytes), "plan is null"));
  EXPECT_TRUE(failed_with(ioattn_plan_run(nullptr, nullptr, 0, nullptr), "plan is null"));
  EXPECT_TRUE(failed_with(ioattn_plan_warmup(nullptr), "plan is null"));
  EXPECT_TRUE(failed_with(ioattn_prepared_size(nullptr, &bytes), "block_mask is null"));
  EXPECT_TRUE(failed_with(ioattn_prepare(nullptr, nullptr), "block_mask is null"));
  EXPECT_TRUE(failed_with(ioattn_pattern_butterfly(64, 16, 0, nullptr), "pattern is null"));
  EXPECT_TRUE(failed_with(ioattn_add_compiler_directory(nullptr), "directory is null"));
  EXPECT_EQ(ioattn_pattern_blocks(nullptr), nullptr);
  EXPECT_EQ(ioattn_pattern_sparse_shape(nullptr), nullptr);
  ioattn_plan_destroy(nullptr);
  ioattn_pattern_destroy(nullptr);
}

TEST_F(CArguments, EachThreadKeepsItsOwnMessage) {
  ioattn_pattern* pattern = nullptr;
  EXPECT_TRUE(failed_with(ioattn_pattern_butterfly(64, 16, 2, &pattern), "storage is 2"));
  const char* message = ioattn_last_error();
  std::thread([] {
    EXPECT_STREQ(ioattn_last_error(), "");
    EXPECT_TRUE(failed_with(ioattn_plan_warmup(nullptr), "plan is null"));
  }).join();
  EXPECT_EQ(plan_it(), IOATTN_OK);
  EXPECT_EQ(ioattn_last_error(), message);
  EXPECT_TRUE(std::string(message).starts_with("storage is 2"));
}

}  // namespace
}  // namespace ioattn::testing
