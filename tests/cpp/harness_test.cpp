// The tests' own tools.
#include "support/harness.h"

#include <gtest/gtest-spi.h>

#include <algorithm>

namespace ioattn::testing {
namespace {

TEST(Harness, OnlyTheRowsBoundsCatchASmallFaultInLateCausalRows) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    Inputs inputs = random_inputs(dtype, {.queries = 300, .keys = 300, .heads = 1, .dim = 32},
                                  {.causal = true});
    inputs.bias = random_bias(scores_shape(inputs), dtype);
    const Results right = Tensors(inputs, Device::cpu()).run();
    const Results exact = exact_attention(inputs);
    expect_accurate(inputs, right, exact);
    for (const auto array :
         {&Results::out, &Results::dq, &Results::dk, &Results::dv, &Results::dbias}) {
      Results wrong = right;
      Array& spoiled = wrong.*array;
      // The tensor's floor is two epsilons of its largest value, which is in an early row.
      spoiled(0, 299, 0, 0) += 2 * epsilon_of(dtype) * *std::ranges::max_element(spoiled.values);
      EXPECT_NONFATAL_FAILURE(expect_accurate(inputs, wrong, exact), "times a row's bound");
    }
  }
}

TEST(Harness, OnlyTheMeanErrorCatchesASmallFaultInEveryFloat32Element) {
  const Inputs inputs = random_inputs(DType::float32, {.queries = 300, .keys = 300, .dim = 32});
  Results wrong = Tensors(inputs, Device::cpu()).run();
  for (double& x : wrong.out.values) x *= 1 + 16 * epsilon_of(DType::float32);
  EXPECT_NONFATAL_FAILURE(expect_accurate(inputs, wrong), "root-mean-square");
}

/// What require_gpu() reports when the first GPU has this architecture, or for 0 when there is
/// none.
std::string verdict_on(int architecture, const std::string& required) {
  const ScopedVariable variable("IOATTN_REQUIRE_GPU", required);
  std::vector<GpuInfo> gpus(architecture == 0 ? 0 : 1);
  for (GpuInfo& gpu : gpus) gpu.architecture = architecture;
  ::testing::TestPartResultArray reports;
  const ::testing::ScopedFakeTestPartResultReporter reporter(&reports);
  require_gpu(gpus);
  if (reports.size() == 0) return "runs";
  return reports.GetTestPartResult(0).fatally_failed() ? "fails" : "skips";
}

TEST(Harness, AMissingDeviceFailsATestOnlyIfItIsRequired) {
  for (const int architecture : {0, 70}) {
    EXPECT_EQ(verdict_on(architecture, ""), "skips");
    EXPECT_EQ(verdict_on(architecture, "0"), "skips");
    EXPECT_EQ(verdict_on(architecture, "1"), "fails");
  }
  EXPECT_EQ(verdict_on(75, "1"), "runs");
}

}  // namespace
}  // namespace ioattn::testing
