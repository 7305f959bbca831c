// The backward pass's workspace follows the real tokens; against a mock driver.
#include <cstdint>

#include "ioattn/ioattn.h"
#include "sandbox.h"

namespace ioattn::cuda {
namespace {

using Size = std::int64_t;

class MockWorkspaceTest : public Sandbox {
 protected:
  void SetUp() override {
    Sandbox::SetUp();
    if (!is_child()) use_mock_driver();
  }

  Tensor fake(const Dims& shape, DType dtype = DType::bfloat16) {
    return {reinterpret_cast<void*>(address_ += std::intptr_t{1} << 44),
            dtype,
            shape,
            {},
            Device::cuda()};
  }

  BackwardTensors tensors_of(Size count, Size length, Size heads, Size kv_heads, Size dim,
                             bool packed) {
    const Size tokens = count * length;
    const auto rows = [&](Size own_heads) {
      return fake(packed ? Dims{tokens, own_heads, dim} : Dims{count, length, own_heads, dim});
    };
    const Tensor lse =
        fake(packed ? Dims{heads, tokens} : Dims{count, heads, length}, DType::float32);
    return {rows(heads), rows(kv_heads), rows(kv_heads), rows(heads),   lse, rows(heads),
            {},          rows(heads),    rows(kv_heads), rows(kv_heads)};
  }

  void expect_bounded(Size count, Size length, Size heads, Size kv_heads, Size dim, bool packed) {
    Options options = {.causal = true};
    if (packed) options.cu_seqlens_q = options.cu_seqlens_k = fake({count + 1}, DType::int32);
    const BackwardTensors tensors = tensors_of(count, length, heads, kv_heads, dim, packed);
    const Size q_bytes = 2 * count * length * heads * dim;
    EXPECT_LE(workspace_size(tensors, options), 5 * q_bytes / 2 + (64 << 20))
        << count << " x " << length << " x " << heads << " on " << kv_heads << " x " << dim
        << (packed ? ", packed" : "");
  }

 private:
  std::intptr_t address_ = 0;
};

TEST_F(MockWorkspaceTest, BackwardTakesAtMostTwoAndAHalfTimesQ) {
  CONTINUE_IN_CHILD();
  for (const char* family : {"", "mma"}) {
    set_variable("IOATTN_FAMILY", family);
    for (const Size length : {1, 4, 16, 64, 65, 100, 129, 257, 1000, 65536}) {
      for (const Size dim : {32, 40, 64, 128, 192, 256}) {
        for (const bool packed : {false, true}) {
          expect_bounded(2'800'000 / length, length, 6, 6, dim, packed);
          expect_bounded(1'000'000 / length, length, 16, 1, dim, packed);
        }
      }
    }
  }
}

TEST_F(MockWorkspaceTest, AHugeUnalignedBiasIsNotCopied) {
  CONTINUE_IN_CHILD();
  const BackwardTensors tensors = tensors_of(8, 4097, 16, 16, 64, false);
  const Options biased = {.bias = fake({8, 16, 4097, 4097})};
  EXPECT_LE(workspace_size(tensors, biased), workspace_size(tensors) + (1 << 20));
}

/// A plan from shapes alone cannot tell whether they are.
TEST_F(MockWorkspaceTest, OffsetsThatAreOneTensorNeedNoMore) {
  CONTINUE_IN_CHILD();
  for (const Size length : {4, 16, 32, 64}) {
    for (const Size dim : {64, 128}) {
      const BackwardTensors tensors = tensors_of(512, length, 8, 8, dim, true);
      Options options;
      options.cu_seqlens_q = options.cu_seqlens_k = fake({513}, DType::int32);
      const std::size_t shared = workspace_size(tensors, options);
      options.cu_seqlens_k = fake({513}, DType::int32);
      EXPECT_LE(shared, workspace_size(tensors, options)) << length << " x " << dim;
    }
  }
}

}  // namespace
}  // namespace ioattn::cuda
