// Ends the rows of a work tile, from a warp's accumulators or from combined partials.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/decode/partials.cuh"

namespace ioattn::cuda::decode {

/// Closes the softmax of the block's row `index`, and returns the factor that turns its sums into
/// the output. One thread `writes` the row's statistics. `total` is in the units of a partial.
template <Element kElement>
IOATTN_DEVICE float close_row(const Results& p, const Place& place, int index,
                              rules::Total<float> total, bool writes) {
  const rules::Sequence& sequence = place.sequence;
  const auto [query, head] = place.row(index);
  total.row_max = ptx::rounded_product(total.row_max, p.scale);
  if (sequence.faulty()) total.sum = ptx::nan();
  writes &= place.first_column == 0;
  if (writes && p.max_scores.data != nullptr)
    statistic(p.max_scores, sequence, query, head) = sequence.faulty() ? ptx::nan() : total.row_max;
  float gain = p.dropout_gain * scale_of_head(p.v_scale, sequence.number, place.kv_head);
  if (p.sinks.on() && !sequence.outside)
    gain *= total.join(number_of_head<kElement>(p.sinks, 0, head));
  if (writes && p.lse.data != nullptr) {
    const float lse = statistic(p.lse, sequence, query, head) = total.lse();
    if (p.lse_rest.data != nullptr) statistic(p.lse_rest, sequence, query, head) = total.rest(lse);
  }
  if (total.sum == 0) return 0;
  return kElement == Element::fp32 ? gain / total.sum : gain * ptx::reciprocal(total.sum);
}

/// Points to the block's slice of a row of the output.
template <Element kElement>
IOATTN_DEVICE char* output_of(const Results& p, const Place& place, int index) {
  const auto [query, head] = place.row(index);
  return p.out.rows.at(place.sequence, query, head) + place.first_column * bytes_of(kElement);
}

/// Writes four columns of the block's row `index`, given its sums over all keys.
template <Element kElement>
IOATTN_DEVICE void end_row(const Results& p, const Place& place, int index, int column, Sums sums) {
  const float factor =
      close_row<kElement>(p, place, index, {sums.row_max, sums.row_sum}, column == 0);
  if (place.first_column + column >= p.out.size.column) return;
  float (&x)[4] = sums.values.values;
  IOATTN_UNROLL for (float& value : x)
    value *= factor;
  char* to = output_of<kElement>(p, place, index) + column * bytes_of(kElement);
  if constexpr (kElement == Element::fp32) {
    *reinterpret_cast<ptx::Float4*>(to) = sums.values;
  } else {
    *reinterpret_cast<u64*>(to) =
        ptx::pack<kElement>(x[0], x[1]) | u64{ptx::pack<kElement>(x[2], x[3])} << 32;
  }
}

/// Ends a warp's band of rows from its registers, as results or as partials. The softmax is needed
/// only by the constructor, so it can start afresh while the last MMA runs.
template <Element kElement>
class BandEpilogue {
 public:
  /// The band starts at the block's row `first`. If it has `failed`, its results are NaN. The
  /// softmax's x are yet to be multiplied by `unit`.
  IOATTN_DEVICE BandEpilogue(const Results& p, const Place& place, int first,
                             const OnlineSoftmax<kElement>& softmax, bool failed, float unit = 1) {
    // Of the four threads that share two rows, each of the first two takes one.
    const int lane = ptx::fresh_lane();
    const rules::Total<float> upper = softmax.total(0, unit);
    const rules::Total<float> lower = softmax.total(1, unit);
    rules::Total<float> total = lane % 2 == 0 ? upper : lower;
    if (failed) total.sum = ptx::nan();
    const int index = first + thread_row(lane % 2, lane);
    if (lane % 4 >= 2 || index >= place.rows.size()) return;
    if (!place.leaves_partials()) {
      factor_ = close_row<kElement>(p, place, index, total, true);
      return;
    }
    IOATTN_NO_UNROLL for (int column = 0; column < p.width; column += kPartialWidth) {
      *reinterpret_cast<ptx::Float2*>(
          partial_of_split(p, place, index, column, place.split).totals) = {total.row_max,
                                                                            total.sum};
    }
  }

  template <int kColumns>
  IOATTN_DEVICE void store(const Results& p, const Place& place, int first,
                           Accumulator<kColumns>& out) const {
    if (ptx::any_lane(first >= place.rows.size())) return;
    const bool partial = ptx::any_lane(place.leaves_partials());
    const int lane = ptx::fresh_lane();
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      const int index = first + thread_row(r, lane);
      if (partial) {
        if (index < place.rows.size()) store_partial(p, place, index, out, r, lane);
      } else {
        const int columns = index < place.rows.size() ? p.out.size.column - place.first_column : 0;
        store_row(output_of<kElement>(p, place, index), columns, out, r, lane);
      }
    }
  }

 private:
  template <int kColumns>
  static IOATTN_DEVICE void store_partial(const Results& p, const Place& place, int index,
                                          Accumulator<kColumns>& out, int r, int lane) {
    IOATTN_UNROLL for (int first = 0; first < kColumns; first += kPartialWidth) {
      float* to =
          partial_of_split(p, place, index, first, place.split).values + thread_column(lane);
      IOATTN_UNROLL for (int c = 0; c < kPartialWidth / 4; c += 2) {
        if (first + 4 * c >= kColumns) continue;
        *reinterpret_cast<ptx::Float2*>(to + column_offset(c)) = {out.at(r, first / 4 + c),
                                                                  out.at(r, first / 4 + c + 1)};
      }
    }
  }

  template <int kColumns>
  IOATTN_DEVICE void store_row(char* to, int columns, Accumulator<kColumns>& out, int r,
                               int lane) const {
    const float factor = ptx::shuffle(factor_, lane / 4 * 4 + r);
    const auto value = [&](int c) { return c < kColumns / 4 ? out.at(r, c) * factor : 0; };
    if constexpr (kElement == Element::fp32) {
      IOATTN_UNROLL for (int c = 0; c < kColumns / 4; c += 2) {
        const int column = thread_column(lane) + column_offset(c);
        if (column < columns)
          reinterpret_cast<ptx::Float2*>(to)[column / 2] = {value(c), value(c + 1)};
      }
    } else {
      IOATTN_UNROLL for (int first = 0; first < kColumns; first += 32) {
        Vec16B vec;
        IOATTN_UNROLL for (int i = 0; i < 4; ++i)
          vec.words[i] =
              ptx::pack<kElement>(value(first / 4 + 2 * i), value(first / 4 + 2 * i + 1));
        transpose_among_four(vec.words, lane);
        const int column = first + lane % 4 * 8;
        if (column < min(columns, kColumns)) vec.store(to + 2 * column);
      }
    }
  }

  /// Word i of the jth thread of a row becomes word j of the ith, which then has adjacent columns.
  static IOATTN_DEVICE void transpose_among_four(u32 (&words)[4], int lane) {
    IOATTN_UNROLL for (int bit = 1; bit < 4; bit *= 2) {
      const bool later = (lane & bit) != 0;
      IOATTN_UNROLL for (int i = 0; i < 4; ++i) {
        if ((i & bit) != 0) continue;
        const u32 received = ptx::shuffle_xor(later ? words[i] : words[i + bit], bit);
        words[i] = later ? received : words[i];
        words[i + bit] = later ? words[i + bit] : received;
      }
    }
  }

  float factor_ = 0;
};

}  // namespace ioattn::cuda::decode
