// The C and C++ interfaces to tangents and second derivatives, beside central differences.
#include <gtest/gtest.h>
#include <ioattn/ioattn.h>

#include <array>
#include <cstddef>
#include <optional>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "c_api/translator.h"

namespace ioattn::central_differences {
namespace {

constexpr int kLength = 70, kHeads = 2, kDim = 5;
constexpr double kStep = 1e-5;

using Values = std::vector<double>;
using Inputs = std::array<Values, 3>;  ///< They are q, k and v, or their tangents or gradients.

Values rows() { return Values(std::size_t{kLength} * kHeads * kDim); }

Inputs random_inputs(unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<double> normal;
  Inputs inputs = {rows(), rows(), rows()};
  for (Values& values : inputs)
    for (double& value : values) value = normal(generator);
  return inputs;
}

Tensor view(Values& values) {
  return {.data = values.data(), .dtype = DType::float64, .shape = {1, kLength, kHeads, kDim}};
}

struct Results {
  Values out = rows();
  Values lse = Values(std::size_t{kLength} * kHeads);

  Tensor lse_view() {
    return {.data = lse.data(), .dtype = DType::float64, .shape = {1, kHeads, kLength}};
  }
};

/// The test's parameter says whether to call through C.
template <class Tensors>
void run(const Tensors& tensors) {
  const Options options = {.causal = true, .softcap = 2.0};
  const Plan planned = plan(tensors, options);
  if (::testing::WithParamInterface<bool>::GetParam())
    return testing::c_run(testing::c_plan({}, tensors, options), Device{});
  std::vector<std::byte> memory(planned.workspace_size());
  planned.run({.data = memory.data(), .bytes = memory.size()});
}

Tangents direction(Inputs& along, Results* results = nullptr) {
  Tangents tangents = {.q = view(along[0]), .k = view(along[1]), .v = view(along[2])};
  if (results != nullptr) {
    tangents.out = view(results->out);
    tangents.lse = results->lse_view();
  }
  return tangents;
}

struct Point {
  explicit Point(Inputs given) : inputs(std::move(given)) {
    run(ForwardTensors{.q = view(inputs[0]),
                       .k = view(inputs[1]),
                       .v = view(inputs[2]),
                       .out = view(results.out),
                       .lse = results.lse_view()});
  }

  Results tangent(const Tangents& along, const std::optional<Tangents>& then = std::nullopt) {
    Results found;
    run(TangentTensors{.q = view(inputs[0]),
                       .k = view(inputs[1]),
                       .v = view(inputs[2]),
                       .out = view(results.out),
                       .lse = results.lse_view(),
                       .along = along,
                       .then_along = then,
                       .out_tangent = view(found.out),
                       .lse_tangent = found.lse_view()});
    return found;
  }

  Inputs gradients(Values& dout, const std::optional<Tangents>& along = std::nullopt) {
    Inputs found = {rows(), rows(), rows()};
    run(BackwardTensors{.q = view(inputs[0]),
                        .k = view(inputs[1]),
                        .v = view(inputs[2]),
                        .out = view(results.out),
                        .lse = results.lse_view(),
                        .dout = view(dout),
                        .dq = view(found[0]),
                        .dk = view(found[1]),
                        .dv = view(found[2]),
                        .along = along});
    return found;
  }

  Inputs inputs;
  Results results;
};

class TangentsTest : public ::testing::TestWithParam<bool> {
 protected:
  [[nodiscard]] Point moved(double step) const {
    Inputs inputs = point.inputs;
    for (std::size_t n = 0; n < inputs.size(); ++n)
      for (std::size_t i = 0; i < inputs[n].size(); ++i) inputs[n][i] += step * along[n][i];
    return Point(inputs);
  }

  /// `of(point)` gives the values whose derivative `found` should be.
  template <class Of>
  void expect_derivative(const Values& found, Of of) const {
    const Values above = of(moved(kStep));
    const Values below = of(moved(-kStep));
    for (std::size_t i = 0; i < found.size(); ++i)
      ASSERT_NEAR(found[i], (above[i] - below[i]) / (2 * kStep), 1e-7);
  }

  Point point{random_inputs(1)};
  Inputs along = random_inputs(2);
  Inputs other = random_inputs(3);
  Results tangents = point.tangent(direction(along));
};

TEST_P(TangentsTest, OfTheOutputAndTheLse) {
  expect_derivative(tangents.out, [](const Point& at) { return at.results.out; });
  expect_derivative(tangents.lse, [](const Point& at) { return at.results.lse; });
}

TEST_P(TangentsTest, OfTangents) {
  Results of_other = point.tangent(direction(other));
  const Results found = point.tangent(direction(other, &of_other), direction(along, &tangents));
  expect_derivative(found.out, [&](Point at) { return at.tangent(direction(other)).out; });
  expect_derivative(found.lse, [&](Point at) { return at.tangent(direction(other)).lse; });
}

TEST_P(TangentsTest, OfGradients) {
  const Inputs found = point.gradients(other[0], direction(along, &tangents));
  for (std::size_t n = 0; n < found.size(); ++n)
    expect_derivative(found[n], [&](Point at) { return at.gradients(other[0])[n]; });
}

TEST_P(TangentsTest, SecondDerivativesNeedTheFirst) {
  EXPECT_THROW(point.gradients(other[0], direction(along)), std::invalid_argument);
  EXPECT_THROW(point.tangent(direction(along), direction(along)), std::invalid_argument);
}

INSTANTIATE_TEST_SUITE_P(ThroughC, TangentsTest, ::testing::Bool());

}  // namespace
}  // namespace ioattn::central_differences
