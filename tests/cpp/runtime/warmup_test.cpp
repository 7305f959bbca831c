// Warm-up, and the switch that forbids compiles; against a mock driver and a mock NVRTC.
#include <algorithm>
#include <array>
#include <utility>

#include "random_calls.h"
#include "sandbox.h"

namespace ioattn::cuda {
namespace {

class MockWarmupTest : public Sandbox {
 protected:
  void SetUp() override {
    Sandbox::SetUp();
    if (is_child()) return;
    use_mock_driver();
    set_variable("IOATTN_NVRTC", mocks() / "nvrtc12/libnvrtc.so.12");
    set_variable("MOCK_INERT", "1");
    for (const char* name : {"IOATTN_FAMILY", "IOATTN_CHECK", "IOATTN_NO_COMPILE"})
      set_variable(name, "");
  }

  static Tensor fake(int number, const Dims& shape, DType dtype = DType::bfloat16) {
    return {reinterpret_cast<void*>(std::intptr_t{number} << 32), dtype, shape, {}, Device::cuda()};
  }

  static void attend(const Options& options = {}) {
    const Tensor input = fake(1, {1, 100, 2, 64});
    const ForwardTensors tensors = {input, input, input, fake(2, input.shape)};
    forward(tensors, options, {fake(3, {}).data, workspace_size(tensors, options)});
  }

  static void decode(DType stored) {
    const Tensor cache = fake(1, {1, 100, 2, 64}, stored);
    const CacheTensors tensors = {fake(2, {1, 1, 2, 64}), cache, cache, fake(3, {1}, DType::int32),
                                  fake(4, {1, 1, 2, 64})};
    forward_with_cache(tensors, {}, {fake(5, {}).data, workspace_size(tensors)});
  }

  static std::array<std::size_t, 3> counts_of(const Model& model) {
    const WarmupCounts counts = ioattn::warmup(model);
    return {counts.kernels, counts.compiled, counts.from_disk};
  }

  static inline const Model kPlain = {.device = Device::cuda(), .dim = 64};
};

// Each model has a process and a disk cache of its own, so that no other's kernels can serve it.
TEST_F(MockWarmupTest, NoCallOfAModelCompilesAfterItsWarmup) {
  if (is_child()) {
    ModelCalls calls(std::stoi(environment("WARMUP_SEED")));
    ioattn::forbid_compiles();
    ioattn::warmup(calls.model());
    for (int i = 0; i < 3000; ++i) ASSERT_NO_THROW(calls.call()) << "call " << i;
    return;
  }
  constexpr std::array<std::pair<int, int>, 5> kCards = {
      {{90, 227}, {90, 227}, {90, 227}, {86, 99}, {75, 64}}};
  for (int seed = 0; seed < 40; ++seed) {
    const auto [architecture, shared_kilobytes] = kCards.at(seed % kCards.size());
    set_variable("MOCK_ARCHITECTURE", std::to_string(architecture));
    set_variable("MOCK_SHARED_BYTES", std::to_string(shared_kilobytes * 1024));
    set_variable("WARMUP_SEED", std::to_string(seed));
    set_variable("IOATTN_CACHE_DIR", scratch / std::to_string(seed));
    EXPECT_TRUE(run_children()) << "seed " << seed;
  }
}

// The mock refuses a bad tensor map, and a placeholder in one or in a range that is cleared.
TEST_F(MockWarmupTest, TheDriverAcceptsThePlansOfAttentionWeights) {
  CONTINUE_IN_CHILD();
  for (int seed = 0; seed < 40; ++seed) {
    ModelCalls calls(seed);
    for (int i = 0; i < 50; ++i)
      ASSERT_NO_THROW(calls.inspect()) << "seed " << seed << ", call " << i;
  }
}

TEST_F(MockWarmupTest, CountsWhatItCompilesAndReads) {
  CONTINUE_IN_CHILD();
  const auto [kernels, compiled, from_disk] = counts_of(kPlain);
  EXPECT_LE(kernels, 23);  // Seven of them serve short sequences.
  EXPECT_EQ(compiled, kernels);
  EXPECT_EQ(from_disk, 0);
  EXPECT_EQ(system_info().cache_entries, kernels);
  EXPECT_EQ(counts_of(kPlain), (std::array<std::size_t, 3>{kernels, 0, 0}));
  EXPECT_EQ(counts_of({.device = Device::cuda(1), .dim = 64}),
            (std::array<std::size_t, 3>{kernels, 0, kernels}));
}

TEST_F(MockWarmupTest, ItsDiskCacheServesAProcessThatMayNotCompile) {
  if (!is_child()) {
    EXPECT_TRUE(run_children());
    set_variable("IOATTN_NO_COMPILE", "1");
    EXPECT_TRUE(run_children());
  } else if (environment("IOATTN_NO_COMPILE").empty()) {
    ioattn::warmup(kPlain);
  } else {
    attend();
    decode(DType::bfloat16);
    EXPECT_EQ(system_info().kernels_compiled, 0);
    EXPECT_TRUE(mentions(error_of([] { attend({.softcap = 30}); }),
                         {"IOATTN_NO_COMPILE=1 forbids", "unset the variable"}));
    ioattn::forbid_compiles(false);
    attend({.softcap = 30});
  }
}

TEST_F(MockWarmupTest, ARefusalNamesTheKernelAndTheRemedy) {
  CONTINUE_IN_CHILD();
  ioattn::forbid_compiles();
  EXPECT_TRUE(mentions(error_of([] { decode(DType::bfloat16); }), {"(bfloat16"}));
  ioattn::warmup(kPlain);
  const Options options = {.window = {.left = 8}, .softcap = 30};
  EXPECT_TRUE(
      mentions(error_of([&] { attend(options); }),
               {"forbid_compiles forbids", "sm_90a", "ioattn warmup",
                "ioattn_forward (bfloat16, dim up to 64, v_dim up to 64, window, softcap)"}));
  EXPECT_TRUE(mentions(error_of([] { decode(DType::float8_e4m3); }), {"an 8-bit cache"}));
  ioattn::warmup({.device = Device::cuda(), .dim = 64, .window = true, .softcap = true});
  attend(options);
}

TEST_F(MockWarmupTest, APlanQuantisesOnlyWhereThatGains) {
  CONTINUE_IN_CHILD();
  const auto quantises = [](const Dims& queries, const Dims& keys, Options options = {}) {
    options.allow_fp8 = true;
    options.anchor = Anchor::end();
    const ForwardTensors call = {fake(1, queries), fake(2, keys), fake(3, keys), fake(4, queries)};
    return std::ranges::any_of(plan(call, options).kernels(), [](const std::string& name) {
      return name.starts_with("ioattn_quantise");
    });
  };
  const Dims usual = {2, 8192, 16, 128};
  EXPECT_TRUE(quantises(usual, usual));
  EXPECT_TRUE(quantises({2, 4300, 2, 128}, {2, 8400, 1, 128}, {.window = {6200, 0}}));
  EXPECT_TRUE(quantises({1, 1100, 88, 128}, {1, 40000, 8, 128}));
  EXPECT_TRUE(quantises({44, 1034, 3, 128}, {44, 8400, 1, 128}, {.causal = true}));
  EXPECT_TRUE(quantises({44, 1025, 3, 128}, {44, 8400, 3, 128}));
  EXPECT_TRUE(quantises(usual, usual, {.mask = fake(5, {8192}, DType::boolean)}));
  EXPECT_FALSE(quantises(usual, usual, {.mask = fake(5, {8192, 8192}, DType::boolean)}));
  EXPECT_FALSE(quantises(usual, usual, {.window = {500, 0}}));
  EXPECT_FALSE(quantises({2, 8192, 16, 64}, {2, 8192, 16, 64}));
  EXPECT_FALSE(quantises(usual, usual, {.causal = true}));
}

TEST_F(MockWarmupTest, APlanListsAndLoadsItsOwnKernels) {
  CONTINUE_IN_CHILD();
  ioattn::forbid_compiles();
  const Tensor input = fake(1, {1, 100, 2, 64});
  const Plan held = plan(ForwardTensors{input, input, input, fake(2, input.shape)},
                         {.mask = fake(3, {100, 100}, DType::boolean)});
  const std::vector<std::string> kernels = {
      "ioattn_pack_mask", "ioattn_forward (bfloat16, dim up to 64, v_dim up to 64, mask)"};
  EXPECT_EQ(held.kernels(), kernels);
  EXPECT_EQ(held.warmup().compiled, 2);
  held.run({fake(4, {}).data, held.workspace_size()});
}

TEST_F(MockWarmupTest, AWorkersFailureReachesTheCaller) {
  set_variable("MOCK_LOAD_RESULT", "2");
  CONTINUE_IN_CHILD();
  EXPECT_TRUE(mentions(error_of([] { ioattn::warmup(kPlain); }), {"could not load"}));
}

TEST_F(MockWarmupTest, RefusesWhatNoGpuServes) {
  CONTINUE_IN_CHILD();
  const auto refusal = [](const Model& model) {
    return error_of<std::invalid_argument>([&] { ioattn::warmup(model); });
  };
  EXPECT_TRUE(mentions(refusal({Device::cuda(2), DType::float16, 64}), {"does not exist"}));
  EXPECT_TRUE(mentions(refusal({Device::cuda(), DType::float64, 64}), {"dtype is float64"}));
  EXPECT_EQ(ioattn::warmup({Device::cpu(), DType::float64, 64}).kernels, 0);
}

}  // namespace
}  // namespace ioattn::cuda
