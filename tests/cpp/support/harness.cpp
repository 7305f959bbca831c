#include "support/harness.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <span>
#include <stdexcept>

#include "cpu/backend.h"

namespace ioattn::testing {
namespace {

// No row's allowance is less than this share of its tensor's, so a kernel may drop weights that are
// next to zero.
constexpr double kLeastRowShare = 0x1p-10;
// From float32 on, a few roundings decide the largest error, so its bound is this many times
// looser.
constexpr double kLooseness = 4;
// Few rows are no average. For n rows of one size, the bound on the root-mean-square error grows by
// the factor 1 + kFewRows / n.
constexpr double kFewRows = 16;

Shape statistic_shape(Shape q) { return {q[0], q[1], q[2], 1}; }

/// Full of NaN, and laid out like its operand but never broadcast.
Buffer gradient_buffer(const Operand& operand, Device device) {
  Layout layout = operand.layout;
  std::replace(layout.signs.begin(), layout.signs.end(), 0, 1);
  return {Array(operand.values.shape, kNan), operand.dtype, device, layout};
}

/// An operand's gradient is computed from the inputs, and then rounded to the operand's dtype.
DType coarser(const Inputs& inputs, const std::optional<Operand>& operand) {
  return operand && size_of(operand->dtype) < size_of(inputs.dtype) ? operand->dtype : inputs.dtype;
}

double largest_error(const Array& actual, const Array& exact) {
  double largest = 0;
  for (std::size_t i = 0; i < exact.values.size(); ++i) {
    const double a = actual.values[i];
    const double e = exact.values[i];
    if (a == e || (std::isnan(a) && std::isnan(e))) continue;
    largest = std::isfinite(a - e) ? std::max(largest, std::abs(a - e)) : kInfinity;
  }
  return largest;
}

/// Of the differences that are finite.
double rms_error(const Array& actual, const Array& exact) {
  long double sum = 0;
  for (std::size_t i = 0; i < exact.values.size(); ++i) {
    const long double error = actual.values[i] - exact.values[i];
    if (std::isfinite(error)) sum += error * error;
  }
  return static_cast<double>(std::sqrt(sum / std::max<std::size_t>(exact.values.size(), 1)));
}

/// The most that a row has of the sum of the finite squares.
double share_of_one_row(const Array& array) {
  const std::size_t columns = array.shape[3];
  long double most = 0;
  long double total = 0;
  for (std::size_t first = 0; first < array.values.size(); first += columns) {
    long double row = 0;
    for (const long double x : std::span(array.values).subspan(first, columns))
      row += std::isfinite(x) ? x * x : 0;
    most = std::max(most, row);
    total += row;
  }
  return total == 0 ? 1 : static_cast<double>(most / total);
}

double largest_finite(const Array& array) {
  double largest = 0;
  for (const double x : array.values) {
    if (std::isfinite(x)) largest = std::max(largest, std::abs(x));
  }
  return largest;
}

/// The largest `bound` in a row is the allowance of all its elements. What is not finite is left to
/// the tensor's rule.
void expect_within_row_bounds(const char* name, const Array& actual, const Array& exact,
                              const Array& bound, double least) {
  const auto [batch, length, heads, columns] = exact.shape;
  double worst = 0;
  Shape place = {};
  for_each_index({batch, length, heads, 1}, [&, count = columns](int b, int i, int h, int) {
    double allowed = least;
    for (int c = 0; c < count; ++c) {
      allowed = std::isnan(bound(b, i, h, c)) ? kInfinity : std::max(allowed, bound(b, i, h, c));
    }
    for (int c = 0; c < count; ++c) {
      const double ratio = std::abs(actual(b, i, h, c) - exact(b, i, h, c)) / allowed;
      if (!std::isfinite(ratio) || ratio <= worst) continue;
      worst = ratio;
      place = {b, i, h, c};
    }
  });
  EXPECT_LE(worst, 1) << name << " is up to " << worst << " times a row's bound, at "
                      << ::testing::PrintToString(place);
}

}  // namespace

Layout statistic_layout(Layout layout) {
  const auto place = [&](int axis) {
    return std::find(layout.order.begin(), layout.order.end(), axis);
  };
  std::iter_swap(place(1), place(2));
  return layout;
}

Tensors::Tensors(const Inputs& in, Device device, const Layout& input_layout,
                 const Layout& output_layout)
    : options(in, device, input_layout),
      q(in.q, in.dtype, device, input_layout),
      k(in.k, in.dtype, device, input_layout),
      v(in.v, in.dtype, device, input_layout),
      dout(in.dout, in.dtype, device, input_layout),
      out(Array(in.dout.shape, kNan), in.dtype, device, output_layout),
      lse(Array(statistic_shape(in.q.shape), kNan), accumulator_of(in.dtype), device,
          statistic_layout(output_layout)),
      dq(Array(in.q.shape, kNan), in.dtype, device, output_layout),
      dk(Array(in.k.shape, kNan), in.dtype, device, output_layout),
      dv(Array(in.v.shape, kNan), in.dtype, device, output_layout) {
  if (in.dlse) {
    dlse.emplace(*in.dlse, accumulator_of(in.dtype), device, statistic_layout(input_layout));
  }
  if (in.bias && in.wants_dbias) dbias = gradient_buffer(*in.bias, device);
  if (in.sinks && in.wants_dsinks) dsinks = gradient_buffer(*in.sinks, device);
  if (in.bias || in.slopes || in.options.score_mod.given() || in.dtype == DType::float32) {
    lse_rest.emplace(Array(statistic_shape(in.q.shape), kNan), accumulator_of(in.dtype), device,
                     statistic_layout(output_layout));
  }
}

Tensor Tensors::rows(const Buffer& buffer) const {
  return options.cu_seqlens_q.given() ? buffer.tensor({1, 2, 3}) : buffer.tensor();
}

Tensor Tensors::statistic(const Buffer& buffer) const {
  return options.cu_seqlens_q.given() ? buffer.tensor({2, 1}) : buffer.statistic();
}

ForwardTensors Tensors::for_forward() const {
  return {.q = rows(q),
          .k = rows(k),
          .v = rows(v),
          .out = rows(out),
          .lse = statistic(lse),
          .lse_rest = lse_rest ? statistic(*lse_rest) : Tensor{}};
}

BackwardTensors Tensors::for_backward() const {
  return {
      .q = rows(q),
      .k = rows(k),
      .v = rows(v),
      .out = rows(out),
      .lse = statistic(lse),
      .dout = rows(dout),
      .dlse = dlse ? statistic(*dlse) : Tensor{},
      .dq = rows(dq),
      .dk = rows(dk),
      .dv = rows(dv),
      .lse_rest = lse_rest ? statistic(*lse_rest) : Tensor{},
      .dbias = dbias ? like_scores(*dbias, static_cast<int>(options.bias.shape.size())) : Tensor{},
      .dsinks = dsinks ? dsinks->tensor({2}) : Tensor{}};
}

void Tensors::run_forward() const {
  const GuardedWorkspace workspace(workspace_size(for_forward(), options), q.tensor().device);
  forward(for_forward(), options, workspace.get());
  workspace.expect_guards_intact();
}

void Tensors::run_backward() const {
  const GuardedWorkspace workspace(workspace_size(for_backward(), options), q.tensor().device);
  backward(for_backward(), options, workspace.get());
  workspace.expect_guards_intact();
}

Results Tensors::read() const {
  return {.out = out.read(),
          .lse = lse.read(),
          .dq = dq.read(),
          .dk = dk.read(),
          .dv = dv.read(),
          .dbias = dbias ? dbias->read() : Array(),
          .dsinks = dsinks ? dsinks->read() : Array()};
}

Results Tensors::run() const {
  run_forward();
  if (lse_rest) (void)lse_rest->read();  // Checks its guards.
  run_backward();
  return read();
}

void expect_within_rule(const char* name, const Array& actual, const Array& exact,
                        const Array& plain, DType dtype, double factor, const Array& bound) {
  ASSERT_EQ(actual.shape, exact.shape) << name;
  const double plain_error = largest_error(plain, exact);
  ASSERT_LT(plain_error, kInfinity) << "the plain " << name << " overflows, and so bounds nothing";
  // A result that cancels to zero everywhere is measured at the inputs' magnitude.
  const double magnitude = largest_finite(exact) == 0 ? 1 : largest_finite(exact);
  const bool by_mean = size_of(dtype) > 2 && factor > 0;
  const double allowed =
      (by_mean ? kLooseness : 1) * (factor * plain_error + 2 * epsilon_of(dtype) * magnitude);
  ASSERT_LE(largest_error(actual, exact), allowed)
      << name << ", whose largest value is " << magnitude << " and plain error " << plain_error;
  if (by_mean) {
    const double size = rms_error(exact, Array(exact.shape));
    const double floor = 2 * epsilon_of(dtype) * (size == 0 ? 1 : size);
    EXPECT_LE(rms_error(actual, exact),
              (2 * rms_error(plain, exact) + floor) * (1 + kFewRows * share_of_one_row(exact)))
        << name << "'s root-mean-square error";
  }
  if (!bound.values.empty())
    expect_within_row_bounds(name, actual, exact, bound, kLeastRowShare * allowed);
}

void expect_accurate(const Inputs& inputs, const Results& actual) {
  expect_accurate(inputs, actual, exact_attention(inputs));
}

void expect_accurate(const Inputs& inputs, const Results& actual, const Results& exact) {
  const DType dtype = inputs.dtype;
  const Results plain = plain_attention(inputs, dtype);
  // In wider dtypes the tensor's bound is already a tiny fraction of its small rows.
  const Results bounds = size_of(dtype) == 2 ? rounding_bounds(inputs, exact) : Results();
  expect_within_rule("out", actual.out, exact.out, plain.out, dtype, 2, bounds.out);
  expect_within_rule("dq", actual.dq, exact.dq, plain.dq, dtype, 3, bounds.dq);
  expect_within_rule("dk", actual.dk, exact.dk, plain.dk, dtype, 3, bounds.dk);
  expect_within_rule("dv", actual.dv, exact.dv, plain.dv, dtype, 3, bounds.dv);
  expect_within_rule("dbias", actual.dbias, exact.dbias, plain.dbias, coarser(inputs, inputs.bias),
                     3, bounds.dbias);
  expect_within_rule("dsinks", actual.dsinks, exact.dsinks, plain.dsinks,
                     coarser(inputs, inputs.sinks), 3);
  expect_accurate_lse(actual.lse, exact.lse, plain.lse, exact.lse, dtype);
}

void expect_accurate_lse(const Array& actual, const Array& exact, const Array& plain,
                         const Array& of_rounded_inputs, DType dtype) {
  if (dtype == accumulator_of(dtype))
    return expect_within_rule("lse", actual, exact, plain, dtype, 2);
  // The LSE is fp32, so scores rounded to 16 bits would be too lax a measure.
  EXPECT_LE(largest_error(actual, exact), 2 * largest_error(of_rounded_inputs, exact) +
                                              1e-5 * std::max(1.0, largest_finite(exact)))
      << "lse";
}

int count_not_finite(const Array& array) {
  return static_cast<int>(std::count_if(array.values.begin(), array.values.end(),
                                        [](double x) { return !std::isfinite(x); }));
}

void expect_refusal(const std::function<void()>& call, const std::string& name,
                    const std::string& detail) {
  try {
    call();
    ADD_FAILURE() << "a bad " << name << " was accepted";
  } catch (const std::invalid_argument& error) {
    const std::string message = error.what();
    EXPECT_TRUE(message.starts_with(name + " ")) << '"' << message << "\" should name " << name;
    EXPECT_NE(message.find(detail), std::string::npos) << '"' << message << "\" lacks " << detail;
  }
}

ScopedVariable::ScopedVariable(const char* name, const std::string& value) : name_(name) {
  if (const char* previous = std::getenv(name)) previous_ = previous;
  setenv(name, value.c_str(), 1);
}

ScopedVariable::~ScopedVariable() {
  if (previous_) {
    setenv(name_, previous_->c_str(), 1);
  } else {
    unsetenv(name_);
  }
}

void require_gpu(const std::vector<GpuInfo>& gpus) {
  // Not by its back end, lest a mistyped IOATTN_FAMILY skip every test.
  if (!gpus.empty() && gpus[0].architecture >= 75) return;
  const char* required = std::getenv("IOATTN_REQUIRE_GPU");
  if (required != nullptr && std::string(required) == "1")
    FAIL() << "IOATTN_REQUIRE_GPU=1, but there is no GPU from Turing on";
  GTEST_SKIP() << "needs a GPU from Turing on";
}

std::ostream& operator<<(std::ostream& stream, const Backend& backend) {
  return stream << backend.name << "_" << to_string(backend.dtype);
}

std::vector<Backend> cpu_backends() {
#ifdef __aarch64__
  const auto isas = {"neon"};
  std::vector<Backend> backends;
#else
  const auto isas = {"avx512", "avx2", "baseline"};
  // These two have no other dtype of their own.
  std::vector<Backend> backends = {{"amx", DType::bfloat16}, {"avx512bf16", DType::bfloat16}};
#endif
  for (const char* isa : isas) {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      backends.push_back({isa, dtype});
    }
  }
  return backends;
}

std::vector<Backend> all_backends() {
  std::vector<Backend> backends = cpu_backends();
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    backends.push_back({"gpu", dtype});
  }
  return backends;
}

void BackendTest::SetUp() {
  if (on_gpu()) {
    static const std::vector<GpuInfo> gpus = system_info().gpus;
    return require_gpu(gpus);
  }
  isa_.emplace("IOATTN_CPU_ISA", GetParam().name);
  try {
    SystemInfo info;
    cpu::describe(info);
    ASSERT_EQ(info.cpu_backend, GetParam().name);
  } catch (const std::invalid_argument& error) {
    GTEST_SKIP() << error.what();
  }
}

void BackendTest::check(const Sizes& sizes, const Options& options) {
  SCOPED_TRACE(::testing::Message() << sizes << (options.causal ? ", causal" : ""));
  check(random_inputs(dtype(), sizes, options));
}

}  // namespace ioattn::testing
