// Which GPUs are served, by which family, and IOATTN_FAMILY; against a mock driver.
#include <array>

#include "ioattn/ioattn.h"
#include "sandbox.h"

namespace ioattn::cuda {
namespace {

class MockFamilyTest : public Sandbox {
 protected:
  /// For the child process, which asks the driver only once.
  void use_card(int architecture, int shared_kilobytes) {
    use_mock_driver();
    set_variable("IOATTN_NVRTC", mocks() / "nvrtc12/libnvrtc.so.12");
    set_variable("IOATTN_FAMILY", "");
    set_variable("MOCK_ARCHITECTURE", std::to_string(architecture));
    set_variable("MOCK_SHARED_BYTES", std::to_string(shared_kilobytes * 1024));
  }

  static std::string backend() { return system_info().gpus.at(0).backend; }

  /// Empty if a call is accepted. The query for its workspace reads no tensor.
  static std::string refusal(DType dtype = DType::float16, int dim = 64) {
    alignas(16) static std::array<char, 32> memory;
    const Tensor input = {memory.data(), dtype, {1, 1, 1, dim}, {}, Device::cuda()};
    Tensor out = input;
    out.data = &memory[16];
    try {
      workspace_size(ForwardTensors{.q = input, .k = input, .v = input, .out = out});
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return "";
  }

  static void expect_served_by(const std::string& family) {
    EXPECT_EQ(backend(), family);
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
      for (const int dim : {64, 512}) EXPECT_EQ(refusal(dtype, dim), "") << family;
    }
  }

  void expect_taken(std::initializer_list<const char*> values) {
    for (const char* value : values) {
      set_variable("IOATTN_FAMILY", value);
      expect_served_by(value);
    }
  }

  void expect_refused(std::initializer_list<const char*> values) {
    for (const char* value : values) {
      set_variable("IOATTN_FAMILY", value);
      const std::string message = refusal();
      EXPECT_TRUE(message.starts_with("IOATTN_FAMILY is")) << value << ": " << message;
      EXPECT_NO_THROW(system_info());
    }
  }
};

TEST_F(MockFamilyTest, HopperRunsEveryPath) {
  use_card(90, 227);
  CONTINUE_IN_CHILD();
  expect_taken({"mma", "mma_sm75", "mma_sm80", "mma_sm86", "mma_sm89", "mma_sm90", "mma_sm100",
                "mma_sm120"});
  expect_refused({"MMA", "mma_sm", "mma_sm70", "mma_sm80x", "sm80"});
  set_variable("IOATTN_FAMILY", "");
  expect_served_by("hopper");
  EXPECT_EQ(refusal(DType::float64),
            "q has dtype float64; on a GPU it must be float16, bfloat16 or float32");
}

TEST_F(MockFamilyTest, TuringRunsOnlyItsOwnPath) {
  use_card(75, 64);
  CONTINUE_IN_CHILD();
  expect_served_by("mma");
  expect_taken({"mma_sm75"});
  expect_refused({"mma_sm80", "mma_sm86"});
}

TEST_F(MockFamilyTest, AConsumerCardLacksTheSharedMemoryOfSomePaths) {
  use_card(89, 99);
  CONTINUE_IN_CHILD();
  expect_served_by("mma");
  expect_taken({"mma_sm75", "mma_sm86", "mma_sm89"});
  expect_refused({"mma_sm80", "mma_sm90"});
}

TEST_F(MockFamilyTest, AFutureCardIsServed) {
  use_card(990, 227);
  CONTINUE_IN_CHILD();
  expect_served_by("mma");
}

TEST_F(MockFamilyTest, VoltaIsNot) {
  use_card(70, 96);
  CONTINUE_IN_CHILD();
  EXPECT_EQ(backend(), "");
  EXPECT_TRUE(mentions(refusal(), {"the GPU kernels need Turing (sm_75) or newer"}));
}

}  // namespace
}  // namespace ioattn::cuda
