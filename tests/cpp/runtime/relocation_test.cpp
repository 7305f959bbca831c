// No kernel's parameter keeps a placeholder. The overloads of relocate() list their members by
// hand, and on a GPU one that they miss is a wild pointer.
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <map>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "api/plan.h"
#include "api/validate.h"
#include "cuda/plan/calls.h"
#include "cuda/prefill/params.h"
#include "cuda/sm80/params.h"
#include "cuda/sm90/params.h"
#include "random_calls.h"
#include "sandbox.h"

namespace ioattn::cuda {
namespace {

#if __has_builtin(__builtin_clear_padding)
constexpr bool kClearsPadding = true;

template <class Params>
void clear(void* bytes) {
  // Outside a union, GCC 12 loses its place after an array of structs (its bug 115527).
  union Wrapped {
    Params params;
  };
  __builtin_clear_padding(static_cast<Wrapped*>(bytes));
}
#else
constexpr bool kClearsPadding = false;

template <class Params>
void clear(void* /*bytes*/) {}
#endif

/// The upload kernel's words are copies of these parts, padding included.
struct UploadedParts {
  u64* to;
  int count;
  MergePart parts[UploadParams::kCapacity * sizeof(u64) / sizeof(MergePart)];
};
static_assert(offsetof(UploadedParts, parts) == offsetof(UploadParams, words));

/// Padding holds what was on the stack during planning, which is often a placeholder. A kernel that
/// is not listed here is scanned whole, so it can raise a false alarm but cannot hide a true one.
void clear_padding(const LaunchList::Step& step, void* bytes) {
  if (step.kernel == nullptr) return;
  const bool is_sm90 = step.persistent;
  const std::map<std::string, void (*)(void*)> clearers = {
      {"ioattn_forward", is_sm90 ? clear<sm90::ForwardParams> : clear<sm80::ForwardParams>},
      {"ioattn_backward", is_sm90 ? clear<sm90::BackwardParams> : clear<sm80::BackwardParams>},
      {"ioattn_bias_gradient",
       is_sm90 ? clear<sm90::BiasGradientParams> : clear<sm80::BiasGradientParams>},
      {"ioattn_short_forward", clear<sm80::ForwardParams>},
      {"ioattn_short_backward", clear<sm80::ShortBackwardParams>},
      {"ioattn_tangent", clear<tangent::Params>},
      {"ioattn_bias_tangent", clear<tangent::BiasParams>},
      {"ioattn_survey_offsets", clear<PackParams>},
      {"ioattn_prepare", clear<PrepareParams>},
      {"ioattn_finish", clear<FinishParams>},
      {"ioattn_sum_splits", clear<SumSplitsParams>},
      {"ioattn_prepare_decoding", clear<decode::PrepareParams>},
      {"ioattn_attend", clear<decode::AttendParams>},
      {"ioattn_prefill", clear<prefill::Params>},
      {"ioattn_combine_splits", clear<decode::Results>},
      {"ioattn_combine_rows", clear<decode::Results>},
      {"ioattn_copy", clear<CopyParams>},
      {"ioattn_reduce", clear<ReduceParams>},
      {"ioattn_pack_tiles", clear<PackParams>},
      {"ioattn_pack_mask", clear<PackMaskParams>},
      {"ioattn_tabulate", clear<TabulateParams>},
      {"ioattn_tabulate_backward", clear<TabulateParams>},
      {"ioattn_round_sums", clear<RoundSumsParams>},
      {"ioattn_bound_columns", clear<ClassifyParams>},
      {"ioattn_bound_keys", clear<decode::BoundKeysParams>},
      {"ioattn_classify", clear<ClassifyParams>},
      {"ioattn_classify_blocks", clear<ClassifyBlocksParams>},
      {"ioattn_upload", clear<UploadedParts>},
      {"ioattn_merge", clear<MergeParams>},
      {"ioattn_merge_backward", clear<MergeParams>}};
  const std::string description = step.kernel->description();
  const auto found = clearers.find(description.substr(0, description.find(' ')));
  if (found != clearers.end()) found->second(bytes);
}

/// Plans as a GPU's plan does, but inspects the parameters where that would launch.
class InspectedPlan : public DevicePlan {
 public:
  void add(const Call& call) override { plan_call(call, launches); }

  void run(const Relocator& workspace, Stream /*stream*/) const override {
    const ContextGuard context(launches.gpu, nullptr);
    for (const LaunchList::Step& step : launches.steps()) {
      ASSERT_EQ(placeholders_in(step, workspace), std::vector<std::size_t>{})
          << "These byte offsets are not relocated in the parameter of "
          << (step.kernel == nullptr ? "a step that zeroes" : step.kernel->description());
    }
  }

  /// Returns the byte offsets of the words that still point into the arena.
  static std::vector<std::size_t> placeholders_in(const LaunchList::Step& step,
                                                  const Relocator& workspace) {
    LaunchList::ParamBytes bytes = {};
    step.write(workspace, bytes);
    clear_padding(step, bytes.data());
    const auto words = std::bit_cast<std::array<std::uint64_t, sizeof bytes / 8>>(bytes);
    std::vector<std::size_t> offsets;
    for (std::size_t i = 0; i < words.size(); ++i) {
      if (Arena::is_placeholder(words[i])) offsets.push_back(8 * i);
    }
    return offsets;
  }

  LaunchList launches{gpu(0), arena};
};

struct InspectCall {
  template <class... Arguments>
  void operator()(void* workspace, const Arguments&... arguments) const {
    InspectedPlan work;
    work.add(validate(arguments...));
    work.run(Relocator(workspace), nullptr);
  }

  void operator()(void* workspace, const WeightsTensors& tensors, const Options& options) const {
    InspectedPlan work;
    plan_weights(validate(tensors, options), work);
    work.run(Relocator(workspace), nullptr);
  }
};

class MockRelocationTest : public Sandbox {
 protected:
  void SetUp() override {
    Sandbox::SetUp();
    if (is_child()) return;
    use_mock_driver();
    set_variable("IOATTN_NVRTC", mocks() / "nvrtc12/libnvrtc.so.12");
    set_variable("MOCK_INERT", "1");
    set_variable("IOATTN_FAMILY", "");
  }
};

TEST_F(MockRelocationTest, NoParameterOfARandomCallKeepsAPlaceholder) {
  if (!kClearsPadding) GTEST_SKIP() << "this compiler cannot tell padding from members";
  if (is_child()) {
    for (int seed = 0; seed < 200; ++seed) {
      ModelCalls<InspectCall> calls(seed);
      for (int i = 0; i < 200; ++i) {
        i % 10 == 0 ? calls.inspect() : calls.call();
        ASSERT_FALSE(HasFailure()) << "seed " << seed << ", call " << i;
      }
    }
    return;
  }
  for (const auto& [architecture, shared_kilobytes] : {std::pair{90, 227}, {86, 99}, {75, 64}}) {
    set_variable("MOCK_ARCHITECTURE", std::to_string(architecture));
    set_variable("MOCK_SHARED_BYTES", std::to_string(shared_kilobytes * 1024));
    EXPECT_TRUE(run_children()) << "sm_" << architecture;
  }
}

TEST_F(MockRelocationTest, TheScanFindsAMemberThatIsLeftOut) {
  Arena arena;
  const std::array words = {arena.take<int>(1), arena.take<int>(1)};
  const auto write = [&](const Relocator& to, LaunchList::ParamBytes& bytes) {
    new (bytes.data()) std::array{to(words[0]), words[1]};
  };
  EXPECT_EQ(InspectedPlan::placeholders_in({.write = write}, Relocator(nullptr)),
            std::vector<std::size_t>{8});
}

}  // namespace
}  // namespace ioattn::cuda
