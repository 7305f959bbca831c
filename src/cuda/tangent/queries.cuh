// What a block that keeps queries does for each of them, before and after its mainloop.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/sm80/copy.cuh"
#include "cuda/tangent/params.h"
#include "rules/total.h"

namespace ioattn::cuda::tangent {

/// The four threads that share a row of a warp's tile each have one of these for it.
template <KernelTraits kTraits, Of kOf>
class Query {
 public:
  IOATTN_DEVICE Query(const Params& p, const rules::Sequence& sequence, int head, int query)
      : p_(p), sequence_(sequence), head_(head), query_(query) {}

  /// The whole warp must call this.
  [[nodiscard]] IOATTN_DEVICE QueryNumbers numbers() const {
    const QueryInputs& in = p_.per_query;
    QueryNumbers found = {
        read(in.lse), read(in.lse_rest), {read(in.lse_tangents[0]), read(in.lse_tangents[1])}};
    found.has_weights = exists() && found.lse != -ptx::infinity() ? 1 : 0;
    if constexpr (kOf == Of::dq) {
      found.delta = (dot_with_dout(in.out) - read(in.dlse)) / p_.dropout_gain;
      found.delta_tangent = dot_with_dout(in.out_tangent) / p_.dropout_gain;
    }
    return found.has_weights != 0 ? found : QueryNumbers{};
  }

  /// A sink is one more score, whose value is zero. This is its term of the LSE's derivative or,
  /// beside dQ, the query's term of the tangent of its gradient.
  [[nodiscard]] IOATTN_DEVICE float sink_term(const QueryNumbers& own) const {
    const QueryInputs& in = p_.per_query;
    if (!in.sinks.on() || own.has_weights == 0) return 0;
    const auto of_head = [&](const rules::Broadcast& numbers) {
      return numbers.on() ? number_of_head<kElement>(numbers, 0, head_) : 0;
    };
    const auto centred = [&](int i) { return of_head(in.sink_tangents[i]) - own.lse_tangents[i]; };
    const float weight = rules::sink_weight(of_head(in.sinks), own.lse, own.lse_rest);
    if constexpr (kOf == Of::out) return weight * of_head(in.sink_tangents[0]);
    if constexpr (kOf == Of::out_tangent) return weight * centred(0) * centred(1);
    return -weight * (centred(0) * own.delta + own.delta_tangent) * p_.dropout_gain;
  }

  /// One of the four threads writes the value, if the tensor is given.
  template <class T>
  IOATTN_DEVICE void write(const Rows& tensor, const T& value) const {
    if (tensor.data != nullptr && exists() && ptx::lane() % 4 == 0)
      *reinterpret_cast<T*>(row_of(tensor)) = value;
  }

 private:
  static constexpr Element kElement = kTraits.element;

  [[nodiscard]] IOATTN_DEVICE bool exists() const { return query_ < sequence_.visibility.queries; }
  [[nodiscard]] IOATTN_DEVICE char* row_of(const Rows& tensor) const {
    return tensor.at(sequence_, query_, head_);
  }
  [[nodiscard]] IOATTN_DEVICE float read(const Rows& tensor) const {
    return tensor.data != nullptr && exists() ? statistic(tensor, sequence_, query_, head_) : 0;
  }

  /// It skips zeros, since a query that sees only a sink has a zero output, and may have NaN in
  /// dout.
  [[nodiscard]] IOATTN_DEVICE float dot_with_dout(const Matrix& other) const {
    const int bytes = exists() ? other.row_bytes : 0;
    float dot = 0;
    for (int byte = ptx::lane() % 4 * Vec16B::kBytes; byte < bytes; byte += 4 * Vec16B::kBytes) {
      const auto load = [&](const Matrix& m) {
        return Vec16B::load(row_of(m.rows) + byte, Vec16B::kBytes);
      };
      const Vec16B dout = load(p_.inputs.of_queries[kDout]);
      const Vec16B values = load(other);
      IOATTN_UNROLL for (int i = 0; i < Vec16B::kBytes / bytes_of(kElement); ++i) {
        const float value = values.at<kElement>(i);
        if (value != 0) dot = ptx::fma(value, dout.at<kElement>(i), dot);
      }
    }
    return across_row(dot, [](float a, float b) { return a + b; });
  }

  const Params& p_;
  const rules::Sequence& sequence_;
  int head_;
  int query_;
};

}  // namespace ioattn::cuda::tangent
