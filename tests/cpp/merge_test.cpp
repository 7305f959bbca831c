// Merging attention over separate sets of keys.
#include <algorithm>
#include <cmath>
#include <vector>

#include "support/harness.h"

namespace ioattn::testing {
namespace {

/// An output and its LSE, or their gradients.
struct Pair {
  Array out, lse;

  bool operator==(const Pair&) const = default;
};

struct Parts {
  DType dtype;
  std::vector<Pair> parts;
  Pair gradient;
  bool has_dlse = true;
  bool packed = false;
};

struct Merged {
  Pair whole;
  std::vector<Pair> gradients;

  bool operator==(const Merged&) const = default;
};

Pair pair_of(Shape shape, double out, double lse) {
  return {Array(shape, out), Array({shape[0], shape[1], shape[2], 1}, lse)};
}

Parts random_parts(DType dtype, Shape shape, int count) {
  const auto draw = [&](unsigned seed) {
    return Pair{
        random_array(shape, dtype, 2 * seed),
        random_array({shape[0], shape[1], shape[2], 1}, accumulator_of(dtype), 2 * seed + 1)};
  };
  Parts in = {.dtype = dtype, .gradient = draw(0)};
  for (int n = 1; n <= count; ++n) in.parts.push_back(draw(n));
  return in;
}

/// One row by the definition, in `Real`.
template <class Real>
void merge_row(const Parts& in, int b, int i, int h, Merged& result) {
  std::vector<std::size_t> present;
  Real max = -kInfinity;
  for (std::size_t n = 0; n < in.parts.size(); ++n) {
    if (in.parts[n].lse(b, i, h, 0) == -kInfinity) continue;
    present.push_back(n);
    max = std::max<Real>(max, in.parts[n].lse(b, i, h, 0));
  }
  const auto power = [&](std::size_t n) {
    return std::exp(static_cast<Real>(in.parts[n].lse(b, i, h, 0)) - max);
  };
  Real sum = 0;
  for (const std::size_t n : present) sum += power(n);
  result.whole.lse(b, i, h, 0) = max + std::log(sum);
  std::vector<Real> dots(in.parts.size(), in.has_dlse ? in.gradient.lse(b, i, h, 0) : 0);
  for (int c = 0; c < in.gradient.out.shape[3]; ++c) {
    const Real dout = in.gradient.out(b, i, h, c);
    const auto value = [&](std::size_t n) -> Real { return in.parts[n].out(b, i, h, c); };
    Real out = 0;
    for (const std::size_t n : present) out += power(n) / sum * value(n);
    result.whole.out(b, i, h, c) = out;
    for (const std::size_t n : present) {
      result.gradients[n].out(b, i, h, c) = power(n) / sum * dout;
      dots[n] += dout * (value(n) - out);
    }
  }
  for (const std::size_t n : present)
    result.gradients[n].lse(b, i, h, 0) = power(n) / sum * dots[n];
}

template <class Real>
Merged merge_in(const Parts& in) {
  const Pair zeros = pair_of(in.gradient.out.shape, 0, 0);
  Merged result = {.whole = zeros, .gradients = std::vector(in.parts.size(), zeros)};
  for_each_index(zeros.lse.shape,
                 [&](int b, int i, int h, int) { merge_row<Real>(in, b, i, h, result); });
  return result;
}

/// Views of pairs on a device.
class DevicePairs {
 public:
  DevicePairs(const std::vector<Pair>& pairs, const Parts& in, Device device,
              const Layout& layout) {
    for (const Pair& pair : pairs) {
      const Buffer& out = outs_.emplace_back(pair.out, in.dtype, device, layout);
      const Buffer& lse =
          lses_.emplace_back(pair.lse, accumulator_of(in.dtype), device, statistic_layout(layout));
      outs.push_back(in.packed ? out.tensor({1, 2, 3}) : out.tensor());
      lses.push_back(in.packed ? lse.tensor({2, 1}) : lse.statistic());
    }
  }

  [[nodiscard]] std::vector<Pair> read() const {
    std::vector<Pair> pairs(outs_.size());
    for (std::size_t n = 0; n < pairs.size(); ++n) pairs[n] = {outs_[n].read(), lses_[n].read()};
    return pairs;
  }

  std::vector<Tensor> outs, lses;

 private:
  std::vector<Buffer> outs_, lses_;
};

class Merge : public BackendTest {
 protected:
  /// Both passes.
  static Merged merged(const Parts& in, const Layout& layout = {}) {
    const Pair unset = pair_of(in.gradient.out.shape, kNan, kNan);
    const DevicePairs parts(in.parts, in, device(), layout);
    const DevicePairs gradient({in.gradient}, in, device(), layout);
    const DevicePairs whole({unset}, in, device(), layout);
    const DevicePairs gradients(std::vector(in.parts.size(), unset), in, device(), layout);
    const std::vector<ConstTensor> outs(parts.outs.begin(), parts.outs.end());
    const std::vector<ConstTensor> lses(parts.lses.begin(), parts.lses.end());
    const MergeTensors f = {.outs = outs, .lses = lses, .out = whole.outs[0], .lse = whole.lses[0]};
    const MergeBackwardTensors b = {.outs = outs,
                                    .lses = lses,
                                    .dout = gradient.outs[0],
                                    .dlse = in.has_dlse ? gradient.lses[0] : Tensor{},
                                    .douts = gradients.outs,
                                    .dlses = gradients.lses};
    const GuardedWorkspace first(workspace_size(f), device());
    const GuardedWorkspace second(workspace_size(b), device());
    merge(f, first.get());
    merge_backward(b, second.get());
    first.expect_guards_intact();
    second.expect_guards_intact();
    return {.whole = whole.read()[0], .gradients = gradients.read()};
  }

  /// The plain version works in the accumulator's type, and rounds only its results.
  static void check(const Parts& in) {
    const Merged actual = merged(in);
    const Merged exact = merge_in<long double>(in);
    const Merged plain = in.dtype == DType::float64 ? merge_in<double>(in) : merge_in<float>(in);
    const auto compare = [&](const Pair& a, const Pair& e, Pair p, double factor) {
      for (double& x : p.out.values) x = round_to(in.dtype, x);
      expect_within_rule("out", a.out, e.out, p.out, in.dtype, factor);
      expect_within_rule("lse", a.lse, e.lse, p.lse, accumulator_of(in.dtype), factor);
    };
    compare(actual.whole, exact.whole, plain.whole, 2);
    for (std::size_t n = 0; n < in.parts.size(); ++n) {
      SCOPED_TRACE(::testing::Message() << "the gradients of part " << n);
      compare(actual.gradients[n], exact.gradients[n], plain.gradients[n], 3);
    }
  }
};

TEST_P(Merge, AnyNumberOfParts) {
  for (const int count : {1, 2, 3, 9, 40}) {
    SCOPED_TRACE(count);
    check(random_parts(dtype(), {2, 7, 3, 64}, count));
  }
}

TEST_P(Merge, AnyHeadDim) {
  for (const int dim : {1, 7, 128, 256, 601}) {
    SCOPED_TRACE(dim);
    check(random_parts(dtype(), {1, 67, 2, dim}, 2));
  }
}

TEST_P(Merge, PackedAndWithoutDlse) {
  Parts in = random_parts(dtype(), {1, 141, 3, 40}, 3);
  in.packed = true;
  check(in);
  in.has_dlse = false;
  check(in);
}

TEST_P(Merge, EmptyPartsAddNothingWhateverTheyHold) {
  Parts in = random_parts(dtype(), {1, 8, 2, 64}, 3);
  // The rows go through every subset of the parts, and the last has none.
  for (int i = 0; i < 8; ++i) {
    for (int n = 0; n < 3; ++n) {
      if ((i >> n & 1) == 0) continue;
      in.parts[n].lse.fill(1, i, -kInfinity);
      in.parts[n].out.fill(1, i, kNan);
    }
  }
  in.gradient.out.fill(1, 7, kNan);
  in.gradient.lse.fill(1, 7, kNan);
  check(in);
  const Merged actual = merged(in);
  EXPECT_TRUE(actual.whole.out.rows(6, 7) == in.parts[0].out.rows(6, 7));
  for (const Array* array :
       {&actual.whole.out, &actual.gradients[1].out, &actual.gradients[1].lse}) {
    EXPECT_TRUE(array->rows(7, 8) == Array(array->rows(7, 8).shape));
  }
}

TEST_P(Merge, HugeAndDistantLses) {
  for (const double shift : {-250'000.0, 1e9, -3e38}) {
    SCOPED_TRACE(shift);
    Parts in = random_parts(dtype(), {1, 20, 2, 64}, 3);
    for (const int n : {0, 2}) {
      for (double& x : in.parts[n].lse.values) x = static_cast<float>(x + shift);
    }
    for (int i = 0; i < 10; ++i) in.parts[1].lse.fill(1, i, -kInfinity);
    check(in);
  }
}

TEST_P(Merge, NanPropagatesWithinItsRow) {
  Parts in = random_parts(dtype(), {1, 8, 1, 64}, 2);
  in.parts[0].lse.fill(1, 2, kNan);
  in.parts[1].lse.fill(1, 3, kNan);
  in.parts[1].out.fill(1, 4, kNan);
  const Pair whole = merged(in).whole;
  EXPECT_EQ(count_not_finite(whole.out.rows(2, 5)), 3 * 64);
  EXPECT_EQ(count_not_finite(whole.out), 3 * 64);
  EXPECT_EQ(count_not_finite(whole.lse), 2);
}

TEST_P(Merge, LayoutChangesNoBit) {
  const Parts in = random_parts(dtype(), {2, 9, 3, 264}, 2);
  const Merged contiguous = merged(in);
  for (const Layout& layout : {Layout{.order = {0, 2, 3, 1}},
                               {.step = 2, .offset = 1},
                               {.gap = 3, .signs = {-1, -1, -1, -1}}}) {
    EXPECT_TRUE(merged(in, layout) == contiguous);
  }
}

TEST_P(Merge, EmptyTensors) {
  for (const Shape& shape : {Shape{0, 5, 2, 8}, {2, 0, 2, 8}, {2, 5, 0, 8}}) {
    const Parts in = random_parts(dtype(), shape, 2);
    EXPECT_TRUE(merged(in) == merge_in<double>(in));
  }
}

TEST_P(Merge, EqualsAttentionOverAllKeys) {
  Inputs all = random_inputs(dtype(), {.queries = 70, .keys = 150},
                             {.causal = true, .anchor = Anchor::at(40)});
  all.sinks = random_sinks(2);
  Parts in = {.dtype = dtype(), .gradient = {all.dout, *all.dlse}};
  for (const int first : {0, 50, 100}) {
    Inputs some = all;
    some.k = all.k.rows(first, first + 50);
    some.v = all.v.rows(first, first + 50);
    some.options.anchor = Anchor::at(40 - first);
    if (first != 50) some.sinks.reset();
    const Results results = Tensors(some, Device::cpu()).run();
    in.parts.push_back({results.out, results.lse});
  }
  const Pair whole = merged(in).whole;
  const Results exact = exact_attention(all);
  expect_within_rule("out", whole.out, exact.out, plain_attention(all, dtype()).out, dtype(), 2);
  const DType sums = accumulator_of(dtype());
  expect_within_rule("lse", whole.lse, exact.lse, plain_attention(all, sums).lse, sums, 2);
}

IOATTN_TEST_ON(Merge, all_backends());

}  // namespace
}  // namespace ioattn::testing
