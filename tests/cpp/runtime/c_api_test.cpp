// The C interface plans and runs GPU calls, on the mock driver.
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "c_api/translator.h"
#include "random_calls.h"
#include "sandbox.h"

namespace ioattn::cuda {
namespace {

using testing::c_plan;
using testing::c_workspace_size;
using testing::failed_with;

/// Sizes the workspace with no address known, and then runs on just that much.
struct SizeFromShapes {
  template <class... Arguments>
  void operator()(void* workspace, const Arguments&... arguments) const {
    const std::size_t bytes = c_workspace_size(c_plan({.shapes_only = 1}, arguments...));
    EXPECT_EQ(bytes, workspace_size(arguments...));
    const testing::CPlan made = c_plan({}, arguments...);
    EXPECT_EQ(bytes, c_workspace_size(made));
    EXPECT_EQ(ioattn_plan_run(made.get(), workspace, bytes, nullptr), IOATTN_OK)
        << ioattn_last_error();
  }
};

class MockCInterfaceTest : public Sandbox {
 protected:
  void SetUp() override {
    Sandbox::SetUp();
    if (is_child()) return;
    use_mock_driver();
    set_variable("IOATTN_NVRTC", mocks() / "nvrtc12/libnvrtc.so.12");
    set_variable("MOCK_INERT", "1");
    set_variable("IOATTN_FAMILY", "");
  }

  /// The tensors' addresses are odd multiples of `alignment`.
  static ForwardTensors call_at(std::uintptr_t alignment) {
    const auto rows = [&](std::uintptr_t number) {
      return Tensor{.data = reinterpret_cast<void*>((number << 32) + alignment),
                    .shape = {2, 300, 4, 64},
                    .device = Device::cuda()};
    };
    return {rows(1), rows(2), rows(3), rows(4)};
  }
};

TEST_F(MockCInterfaceTest, ShapesAloneSizeTheWorkspaceOfRandomCalls) {
  if (is_child()) {
    for (int seed = 0; seed < 40; ++seed) {
      ModelCalls<SizeFromShapes> calls(seed, /*has_addresses=*/false);
      for (int i = 0; i < 50; ++i) {
        calls.call();
        ASSERT_FALSE(HasFailure()) << "seed " << seed << ", call " << i;
      }
    }
    return;
  }
  for (const auto& [architecture, shared_kilobytes] : {std::pair{90, 227}, {86, 99}}) {
    set_variable("MOCK_ARCHITECTURE", std::to_string(architecture));
    set_variable("MOCK_SHARED_BYTES", std::to_string(shared_kilobytes * 1024));
    EXPECT_TRUE(run_children()) << "sm_" << architecture;
  }
}

TEST_F(MockCInterfaceTest, SixteenBytesAreTheAlignmentThatShapesAssume) {
  CONTINUE_IN_CHILD();
  const std::size_t bytes = c_workspace_size(c_plan({.shapes_only = 1}, call_at(256), Options()));
  EXPECT_EQ(workspace_size(call_at(16)), bytes);
  const testing::CPlan unaligned = c_plan({}, call_at(8), Options());
  EXPECT_TRUE(failed_with(ioattn_plan_run(unaligned.get(), this, bytes, nullptr), "workspace has"));
}

TEST_F(MockCInterfaceTest, APlanFromShapesWarmsUpTheKernelsOfItsCall) {
  CONTINUE_IN_CHILD();
  const ForwardTensors tensors = call_at(16);
  const auto run = [&](const Options& options) {
    const testing::CPlan made = c_plan({}, tensors, options);
    return ioattn_plan_run(made.get(), this, c_workspace_size(made), nullptr);
  };
  ASSERT_EQ(ioattn_forbid_compiles(1), IOATTN_OK);
  EXPECT_TRUE(failed_with(run({}), "forbids compiling", IOATTN_RUNTIME_ERROR));
  EXPECT_EQ(ioattn_plan_warmup(c_plan({.shapes_only = 1}, tensors, Options()).get()), IOATTN_OK);
  EXPECT_EQ(run({}), IOATTN_OK) << ioattn_last_error();
  EXPECT_TRUE(failed_with(run({.allow_tf32 = true}), "forbids compiling", IOATTN_RUNTIME_ERROR));
  ASSERT_EQ(ioattn_forbid_compiles(0), IOATTN_OK);
  EXPECT_EQ(run({.allow_tf32 = true}), IOATTN_OK) << ioattn_last_error();
}

TEST_F(MockCInterfaceTest, ARunTakesTheCallersStream) {
  CONTINUE_IN_CHILD();
  // The mock's stream is a context: its GPU's number, and its multiprocessors.
  std::array<std::array<int, 2>, 2> streams = {{{0, 132}, {0, 132}}};
  const testing::CPlan made = c_plan({}, call_at(16), Options());
  void** last_stream = nullptr;
  Library(mocks() / "driver/libcuda.so.1").bind(last_stream, "mock_last_stream");
  EXPECT_EQ(ioattn_plan_run(made.get(), this, c_workspace_size(made), &streams[0]), IOATTN_OK);
  EXPECT_EQ(*last_stream, &streams[0]);

  const BlockLayout layout = {{this, DType::boolean, {3, 3}, {}, Device::cuda()}};
  const BlockMask mask = {layout, {this, prepared_size(layout)}};
  EXPECT_EQ(ioattn_prepare(testing::Translator()(mask), &streams[1]), IOATTN_OK);
  EXPECT_EQ(*last_stream, &streams[1]);
}

}  // namespace
}  // namespace ioattn::cuda
