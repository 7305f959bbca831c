// Turns a row's LSE and its dO . O into the statistics that the backward pass's mainloop reads.
#pragma once

#include "cuda/common/extremes.cuh"
#include "cuda/common/numbers.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda {

/// A whole warp calls this. It returns a bit for each of 32 queries from `first` on that is in
/// `among` and sees no key, and whose q or dout would still spoil the keys' gradients. Beside a
/// sink, a query that sees no key has that for its LSE, and an output of zero.
template <Element kElement>
IOATTN_DEVICE u32 find_blind_queries(const RowInputs& p, const rules::Sequence& sequence, int head,
                                     int first, u32 among) {
  const auto finds = [&](const MagnitudeTest& test, const Rows& rows, int bytes, u32 wanted) {
    return test.finds<1>(rows.at(sequence, first, head), rows.row_stride, bytes, wanted);
  };
  const int query = first + ptx::lane();
  const bool real = query < sequence.visibility.queries && (among >> ptx::lane() & 1) != 0;
  const float lse = real ? statistic(p.lse, sequence, query, head) : ptx::nan();
  const int bytes = p.v_dim * bytes_of(kElement);
  u32 blind = ptx::ballot(lse == -ptx::infinity());
  if (p.sinks.on()) {
    const u32 at_sink = ptx::ballot(lse == number_of_head<kElement>(p.sinks, 0, head));
    if (at_sink != 0)
      blind |= at_sink & ~finds(MagnitudeTest::nonzero(kElement), p.out, bytes, at_sink);
  }
  if (blind == 0) return 0;
  const auto extreme = MagnitudeTest::extreme(kElement);
  return finds(extreme, p.q.rows, p.q.bytes, blind) | finds(extreme, p.dout, bytes, blind);
}

/// A thread takes at most one of a tile's rows.
template <Element kElement>
class StatisticsWriter {
 public:
  /// Starts the loads. Without `given` the thread has no row.
  IOATTN_DEVICE StatisticsWriter(const RowInputs& p, const rules::Sequence& sequence, int head,
                                 int query, bool given)
      : p_(p), sequence_(sequence), head_(head), query_(query), given_(given) {
    if (!is_real()) return;
    lse_ = at(p.lse);
    if (p.dlse.data != nullptr) dlse_ = at(p.dlse);
    if (p.lse_rest.data != nullptr) rest_ = at(p.lse_rest);
  }

  [[nodiscard]] IOATTN_DEVICE bool may_be_blind() const {
    return is_real() && (lse_ == -ptx::infinity() || p_.sinks.on());
  }

  /// The whole block must call this, as it contains a barrier. A `marked` row is blind. `rests` are
  /// the tile's, where Statistics has none.
  template <int kQueries>
  IOATTN_DEVICE void store(float dot, bool marked, Statistics<kElement, kQueries>& statistics,
                           float* rests) const {
    const bool empty = lse_ == -ptx::infinity();
    const float offset = lse_ * static_cast<float>(kLog2E);
    const bool huge =
        kAlwaysHuge<kElement> || ptx::any_in_block(!empty && ptx::abs(offset) > kLargestOffset);
    if (!given_) return;

    const u32 row = static_cast<u32>(query_) % kQueries;
    if (empty || marked) dot = 0;
    const float dlse = empty ? 0 : dlse_;
    const float rest = empty ? 0 : rest_;
    ptx::Float2 delta = {(dot - dlse) * p_.delta_scale, 0};
    if constexpr (kElement == Element::fp32) {
      delta = {dot * p_.delta_scale, -dlse * p_.delta_scale};
      statistics.delta_rest[row] = delta.values[1];
      statistics.lse_rest[row] = rest;
    } else if (huge) {
      rests[row] = rest;
    }
    statistics.lse[row] = empty || marked ? ptx::infinity() : huge ? lse_ : offset;
    statistics.delta[row] = delta.values[0];
    if (threadIdx.x == 0) statistics.huge = huge;
    if (is_real() && p_.deltas.data != nullptr)
      *reinterpret_cast<ptx::Float2*>(&at(p_.deltas)) = delta;
    if (is_real() && p_.sink_terms.data != nullptr) {
      const float sink = number_of_head<kElement>(p_.sinks, 0, head_);
      at(p_.sink_terms) = rules::sink_gradient(sink, lse_, rest, dot - dlse);
    }
  }

 private:
  [[nodiscard]] IOATTN_DEVICE bool is_real() const {
    return given_ && query_ < sequence_.visibility.queries;
  }

  [[nodiscard]] IOATTN_DEVICE float& at(const Rows& rows) const {
    return statistic(rows, sequence_, query_, head_);
  }

  const RowInputs& p_;
  const rules::Sequence& sequence_;
  int head_;
  int query_;
  bool given_;
  float lse_ = -ptx::infinity();
  float dlse_ = 0;
  float rest_ = 0;
};

}  // namespace ioattn::cuda
