#include "support/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "rules/dropout.h"
#include "support/recall.h"

namespace ioattn::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The error of an fp32 dot product, relative to the product of its operands' norms. It has room for
// a GPU's truncating sums.
constexpr double kDotError = 16.0 * std::numeric_limits<float>::epsilon();
// Twice the relative error of a GPU's tanh.approx.
constexpr double kTanhError = 0x1p-10;

/// The absolute error near zero: float16 has subnormal numbers, and bfloat16's may be flushed.
double underflow_of(DType dtype) { return dtype == DType::float16 ? 0x1p-24 : 0x1p-126; }

struct Sequence {
  int number, batch;
  int first_query, queries;
  int first_key, keys;
};

std::vector<Sequence> sequences_of(const Inputs& in) {
  std::vector<Sequence> sequences;
  const std::vector<int> q(in.cu_seqlens_q.begin(), in.cu_seqlens_q.end());
  const std::vector<int> k(in.cu_seqlens_k.begin(), in.cu_seqlens_k.end());
  const int count = in.packed() ? static_cast<int>(q.size()) - 1 : in.q.shape[0];
  sequences.reserve(count);
  for (int s = 0; s < count; ++s) {
    sequences.push_back(in.packed() ? Sequence{s, 0, q[s], q[s + 1] - q[s], k[s], k[s + 1] - k[s]}
                                    : Sequence{s, s, 0, in.q.shape[1], 0, in.k.shape[1]});
  }
  return sequences;
}

/// Holds the sum of any anchor and any bound.
using Wide = __int128;

/// The query's position less the key's.
Wide distance(const Inputs& in, const Sequence& s, int i, int j) {
  const bool at_length = in.options.anchor == Anchor::length() && !in.kv_lengths.empty();
  const std::int64_t keys = at_length ? in.kv_lengths[s.number] : s.keys;
  return Wide{in.options.anchor.position().value_or(keys - s.queries)} + i - j;
}

bool sees(const Inputs& in, const Sequence& s, int h, int i, int j) {
  const Wide behind = distance(in, s, i, j);
  const auto& [left, right] = in.options.window;
  if (in.options.causal && behind < 0) return false;
  if ((left && behind > *left) || (right && -behind > *right)) return false;
  if (in.mask && (*in.mask)(s.number, i, h, j) == 0) return false;
  if (in.bias && (*in.bias)(s.number, i, h, j) == -kInfinity) return false;
  if (!in.kv_lengths.empty() && j >= in.kv_lengths[s.number]) return false;
  if (!in.blocks) return true;
  const auto& [visible, query_block, key_block] = *in.blocks;
  return visible(s.number % visible.shape[0], i / query_block, h % visible.shape[2],
                 j / key_block) != 0;
}

template <class Real>
class Reference {
 public:
  /// Intermediate results are rounded to `dtype`, if there is one.
  Reference(const Inputs& inputs, std::optional<DType> dtype)
      : in_(inputs),
        dtype_(dtype),
        scale_(inputs.options.scale.value_or(1 / std::sqrt(inputs.q.shape[3]))),
        dbias_(inputs.bias ? inputs.bias->values.values.size() : 0),
        dsinks_(inputs.q.shape[2]) {}

  Results run() { return for_each_query(&Reference::attend); }
  /// How far rounding can move each result, before the result itself is rounded.
  Results bounds() { return for_each_query(&Reference::bound); }

 private:
  using Row = std::vector<Real>;
  using Rows = std::vector<Row>;

  template <class Step>
  Results for_each_query(Step step) {
    const auto [batch, queries, heads, dim] = in_.q.shape;
    results_ = {.out = Array(in_.dout.shape),
                .lse = Array({batch, queries, heads, 1}, -kInfinity),
                .dq = Array(in_.q.shape),
                .dk = Array(in_.k.shape),
                .dv = Array(in_.v.shape)};
    const int kv_heads = in_.k.shape[2];
    for (const Sequence& s : sequences_of(in_)) {
      for (int g = 0; g < kv_heads; ++g) {
        const Rows k = rows_of(in_.k, s, g);
        const Rows v = rows_of(in_.v, s, g);
        Rows dk(k.size(), Row(dim));
        Rows dv(v.size(), Row(in_.v.shape[3]));
        for (int h = g * heads / kv_heads; h < (g + 1) * heads / kv_heads; ++h) {
          for (int i = 0; i < s.queries; ++i) {
            if (const auto query = weigh(s, i, h, k, v))
              (this->*step)(s, i, h, *query, k, v, dk, dv);
          }
        }
        for (int j = 0; in_.wants_gradients && j < s.keys; ++j) {
          put(dk[j], results_.dk, s.batch, s.first_key + j, g);
          put(dv[j], results_.dv, s.batch, s.first_key + j, g);
        }
      }
    }
    if (in_.bias && in_.wants_dbias) results_.dbias = gradient_of(*in_.bias, dbias_);
    if (in_.sinks && in_.wants_dsinks) results_.dsinks = gradient_of(*in_.sinks, dsinks_);
    return results_;
  }

  [[nodiscard]] Real rounded(Real x) const { return dtype_ ? round_to(*dtype_, x) : x; }
  [[nodiscard]] Real times(Real x, Real y) const { return y == 1 ? x : rounded(x * y); }

  static Row row_of(const Array& array, int b, int i, int h) {
    Row row(array.shape[3]);
    for (int c = 0; c < array.shape[3]; ++c) row[c] = array(b, i, h, c);
    return row;
  }

  static Rows rows_of(const Array& array, const Sequence& s, int h) {
    Rows rows(s.keys);
    for (int j = 0; j < s.keys; ++j) rows[j] = row_of(array, s.batch, s.first_key + j, h);
    return rows;
  }

  void put(const Row& row, Array& array, int b, int i, int h) const {
    for (int c = 0; c < array.shape[3]; ++c) array(b, i, h, c) = rounded(row[c]);
  }

  [[nodiscard]] Array gradient_of(const Operand& operand, const Row& sums) const {
    Array gradient(operand.values.shape);
    for (std::size_t n = 0; n < sums.size(); ++n) {
      gradient.values[n] = dtype_ ? round_to(operand.dtype, sums[n]) : sums[n];
    }
    return gradient;
  }

  static Real dot(const Row& a, const Row& b) {
    Real sum = 0;
    for (std::size_t c = 0; c < a.size(); ++c) sum += a[c] * b[c];
    return sum;
  }

  static void add(Real weight, const Row& from, Row& to) {
    for (std::size_t c = 0; c < from.size(); ++c) to[c] += weight * from[c];
  }

  static void add_magnitudes(Real weight, const Row& from, Row& to) {
    for (std::size_t c = 0; c < from.size(); ++c) to[c] += weight * std::abs(from[c]);
  }

  struct Visible {
    int key;
    Real gain;  ///< Dropout's; 0 for a dropped weight.
  };

  [[nodiscard]] std::vector<Visible> visible_keys(const Sequence& s, int i, int h) const {
    const double p = in_.options.dropout_p;
    std::vector<Visible> visible;
    for (int j = 0; j < s.keys; ++j) {
      if (!sees(in_, s, h, i, j)) continue;
      const bool kept = dropout_keeps(p, in_.dropout_seed, s.number, h, i, j);
      visible.push_back({j, kept ? 1 / static_cast<Real>(1 - p) : 0});
    }
    return visible;
  }

  /// Turns scores into probabilities, and returns their log-sum-exp.
  Real softmax(Row& row) const {
    const Real max = *std::max_element(row.begin(), row.end());
    Real sum = 0;
    for (Real& x : row) sum += x = std::exp(x - max);
    for (Real& x : row) x = rounded(x / sum);
    return max + std::log(sum);
  }

  struct Score {
    Real value;
    Real derivative;  ///< By the scaled product.
  };

  [[nodiscard]] Score score_of(const Sequence& s, int i, int h, int j, Real product) const {
    Score score = {rounded(scale_ * rounded(product)), 1};
    if (in_.options.softcap) {
      const Real cap = *in_.options.softcap;
      const Real squashed = std::tanh(score.value / cap);
      score = {rounded(cap * squashed), 1 - squashed * squashed};
    }
    if (in_.slopes) {
      const Real slope = (*in_.slopes)(s.number, 0, h, 0);
      score.value -= slope * std::abs(static_cast<Real>(distance(in_, s, i, j)));
    }
    if (in_.bias) score.value += static_cast<Real>((*in_.bias)(s.number, i, h, j));
    return score;
  }

  struct Query {
    Row q, dout;
    std::vector<Visible> visible;
    Row p, dp, derivatives;  ///< For each visible key; p and dp end with the sink's.
    Real lse = 0;
    Real delta = 0;
  };

  /// Returns nothing for a query that has neither a visible key nor a sink.
  [[nodiscard]] std::optional<Query> weigh(const Sequence& s, int i, int h, const Rows& k,
                                           const Rows& v) const {
    const int row = s.first_query + i;
    Query x = {.q = row_of(in_.q, s.batch, row, h),
               .dout = row_of(in_.dout, s.batch, row, h),
               .visible = visible_keys(s, i, h)};
    const Real sink = in_.sinks ? (*in_.sinks)(0, 0, h, 0) : -kInfinity;
    if (x.visible.empty() && sink == -kInfinity) return std::nullopt;
    for (const auto& [j, gain] : x.visible) {
      const Score score = score_of(s, i, h, j, dot(x.q, k[j]));
      x.p.push_back(score.value);
      x.derivatives.push_back(score.derivative);
      x.dp.push_back(in_.wants_gradients ? times(rounded(dot(x.dout, v[j])), gain) : 0);
    }
    // The sink is one more key, whose value is zero.
    x.p.push_back(sink);
    x.dp.push_back(0);
    x.lse = softmax(x.p);
    x.delta = dot(x.p, x.dp) - (in_.dlse ? (*in_.dlse)(s.batch, row, h, 0) : 0);
    return x;
  }

  void attend(const Sequence& s, int i, int h, const Query& x, const Rows& k, const Rows& v,
              Rows& dk, Rows& dv) {
    const int row = s.first_query + i;
    results_.lse(s.batch, row, h, 0) = x.lse;
    dsinks_[h] += rounded(-x.p.back() * x.delta);
    Row out(x.dout.size()), dq(x.q.size());
    for (std::size_t n = 0; n < x.visible.size(); ++n) {
      const auto& [j, gain] = x.visible[n];
      const Real weight = times(x.p[n], gain);
      add(weight, v[j], out);
      if (!in_.wants_gradients) continue;
      const Real dscore = rounded(x.p[n] * (x.dp[n] - x.delta));
      if (in_.bias) dbias_[in_.bias->index(s.number, i, h, j)] += dscore;
      const Real ds = rounded(scale_ * times(dscore, x.derivatives[n]));
      add(weight, x.dout, dv[j]);
      add(ds, k[j], dq);
      add(ds, x.q, dk[j]);
    }
    put(out, results_.out, s.batch, row, h);
    put(dq, results_.dq, s.batch, row, h);
  }

  /// The error of a dot product of `row` with the longest of the visible `keys`.
  static Real dot_error(const Row& row, const Rows& keys, const std::vector<Visible>& visible) {
    Real longest = 0;
    for (const auto& [j, gain] : visible) longest = std::max(longest, dot(keys[j], keys[j]));
    return kDotError * std::sqrt(dot(row, row) * longest);
  }

  [[nodiscard]] Real kept_gain() const {
    return in_.options.dropout_p < 1 ? 1 / (1 - in_.options.dropout_p) : 1;
  }

  /// An error in a score changes its own weight and, through the LSE, all the others in its row.
  [[nodiscard]] Row weight_errors(const Query& x, const Rows& k, Real score_error) const {
    Row errors(x.visible.size());
    if (const auto& cap = in_.options.softcap) {
      for (std::size_t n = 0; n < errors.size(); ++n) {
        errors[n] =
            kTanhError * std::min<Real>(std::abs(scale_ * dot(x.q, k[x.visible[n].key])), *cap);
      }
    }
    const Real shared = 2 * score_error + dot(errors, x.p);
    for (std::size_t n = 0; n < errors.size(); ++n) {
      errors[n] = x.p[n] * (epsilon_of(in_.dtype) + std::expm1(shared + errors[n])) +
                  underflow_of(in_.dtype) * kept_gain();
    }
    return errors;
  }

  [[nodiscard]] Real delta_error(const Query& x, const Rows& v, const Row& p_errors) const {
    Real error = 2 * kept_gain() * dot_error(x.dout, v, x.visible);
    Row out(x.dout.size());
    for (std::size_t n = 0; n < x.visible.size(); ++n) {
      add(x.p[n] * x.visible[n].gain, v[x.visible[n].key], out);
      error += p_errors[n] * std::abs(x.dp[n]);
    }
    for (std::size_t c = 0; c < out.size(); ++c) {
      error += std::abs(x.dout[c]) *
               (epsilon_of(in_.dtype) * std::abs(out[c]) + underflow_of(in_.dtype));
    }
    return error;
  }

  /// Follows attend(), with an error in place of each value.
  void bound(const Sequence& s, int i, int h, const Query& x, const Rows& k, const Rows& v,
             Rows& dk, Rows& dv) {
    const Real score_error =
        std::abs(scale_) * dot_error(x.q, k, x.visible) + kDotError * std::abs(x.lse);
    const auto& cap = in_.options.softcap;
    const Real derivative_error = cap ? 2 * (kTanhError + score_error / *cap) : 0;
    const Real underflow = underflow_of(in_.dtype) * kept_gain();
    const Row p_errors = weight_errors(x, k, score_error);
    const Real in_delta = delta_error(x, v, p_errors);
    Row out(x.dout.size()), dq(x.q.size());
    for (std::size_t n = 0; n < x.visible.size(); ++n) {
      const auto& [j, gain] = x.visible[n];
      const Real dscore = std::abs(x.dp[n] - x.delta) * (p_errors[n] + x.p[n] * derivative_error) +
                          x.p[n] * in_delta + underflow;
      if (in_.bias) dbias_[in_.bias->index(s.number, i, h, j)] += dscore;
      // A kernel may apply the scale before it rounds dS, or after.
      const Real ds = std::abs(scale_) * dscore + underflow;
      add_magnitudes(p_errors[n] * gain, v[j], out);
      add_magnitudes(p_errors[n] * gain, x.dout, dv[j]);
      add_magnitudes(ds, k[j], dq);
      add_magnitudes(ds, x.q, dk[j]);
    }
    put(out, results_.out, s.batch, s.first_query + i, h);
    put(dq, results_.dq, s.batch, s.first_query + i, h);
  }

  const Inputs& in_;
  std::optional<DType> dtype_;
  Real scale_;
  Row dbias_, dsinks_;
  Results results_;
};

}  // namespace

std::size_t Operand::index(int b, int i, int h, int j) const {
  const Shape at = {b, i, h, j};
  std::size_t index = 0;
  for (int axis = 0; axis < 4; ++axis) {
    index = index * values.shape[axis] + (values.shape[axis] == 1 ? 0 : at[axis]);
  }
  return index;
}

bool dropout_keeps(double p, const Integers& seed, int sequence, int head, int i, int j) {
  if (p == 0) return true;
  const rules::Integers values = {.data = seed.data(), .stride = 1, .wide = true};
  return rules::keeps(rules::Dropout::of(p, values), rules::DropoutKey::of(values), sequence, head,
                      i, j);
}

Inputs with_unseen_as(double value, Inputs inputs) {
  const auto [batch, queries, heads, dim] = inputs.q.shape;
  const int group = heads / inputs.k.shape[2];
  Array seeing({batch, queries, heads, 1});
  Array seen({batch, inputs.k.shape[1], heads / group, 1});
  for (const Sequence& s : sequences_of(inputs)) {
    for_each_index({1, s.queries, heads, s.keys}, [&](int, int i, int h, int j) {
      if (!sees(inputs, s, h, i, j)) return;
      seeing(s.batch, s.first_query + i, h, 0) = seen(s.batch, s.first_key + j, h / group, 0) = 1;
    });
  }
  // A row gets one such number, in one of its two tensors, so that none may be overlooked.
  const auto spoil = [&](const Array& in_sight, Array& first, Array& second) {
    for_each_index(in_sight.shape, [&](int b, int i, int h, int) {
      Array& tensor = (i + h) % 2 == 0 ? first : second;
      const int columns = tensor.shape[3];
      if (in_sight(b, i, h, 0) == 0) tensor(b, i, h, columns - 1 - i / 2 % columns) = value;
    });
  };
  spoil(seeing, inputs.q, inputs.dout);
  spoil(seen, inputs.k, inputs.v);
  return inputs;
}

Results exact_attention(const Inputs& inputs) {
  return recall("exact", inputs, [&] {
    if (inputs.dtype == DType::float64) return Reference<long double>(inputs, std::nullopt).run();
    return Reference<double>(inputs, std::nullopt).run();
  });
}

Results plain_attention(const Inputs& inputs, DType dtype) {
  return recall("plain " + to_string(dtype), inputs, [&] {
    if (dtype == DType::float64) return Reference<double>(inputs, dtype).run();
    return Reference<float>(inputs, dtype).run();
  });
}

Results rounding_bounds(const Inputs& inputs, const Results& exact) {
  Results bounds =
      recall("bounds", inputs, [&] { return Reference<double>(inputs, std::nullopt).bounds(); });
  for (const auto array :
       {&Results::out, &Results::dq, &Results::dk, &Results::dv, &Results::dbias}) {
    std::vector<double>& values = (bounds.*array).values;
    for (std::size_t n = 0; n < values.size(); ++n) {
      values[n] += epsilon_of(inputs.dtype) * std::abs((exact.*array).values[n]) +
                   underflow_of(inputs.dtype);
    }
  }
  return bounds;
}

}  // namespace ioattn::testing
