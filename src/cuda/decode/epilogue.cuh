// Ends the rows of a work tile, from a warp's accumulators or from combined partials.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/decode/partials.cuh"
#include "cuda/sm80/tile.cuh"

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

  /// The warp has `buffer`, a panel of 16 rows in shared memory, to itself. `out` starts at the
  /// slice's `column`, a multiple of kPartialWidth.
  template <int kColumns>
  IOATTN_DEVICE void store(const Results& p, const Place& place, int first,
                           Accumulator<kColumns>& out, char* buffer, int column = 0) const {
    const int rows = place.rows.size() - first;
    if (ptx::any_lane(rows <= 0)) return;
    const int lane = ptx::fresh_lane();
    if (ptx::any_lane(place.leaves_partials())) {
      IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
        if (thread_row(r, lane) < rows)
          store_partial(p, place, first + thread_row(r, lane), column, out, r, lane);
      }
      return;
    }
    out.scale_rows({ptx::shuffle(factor_, lane / 4 * 4), ptx::shuffle(factor_, lane / 4 * 4 + 1)});
    const Destination to = {
        output_of<kElement>(p, place, first + lane % kWarpRows) + column * bytes_of(kElement), rows,
        p.out.size.column - place.first_column - column};
    if constexpr (kElement == Element::fp32) {
      store_directly(out, to, lane);
    } else {
      store_through({buffer, 0, 0}, out.template pack<kElement>(), to, lane);
    }
  }

 private:
  struct Destination {
    char* row;  ///< Lane i has row i.
    int rows;
    int columns;
  };

  template <int kColumns>
  static IOATTN_DEVICE void store_partial(const Results& p, const Place& place, int index,
                                          int column, Accumulator<kColumns>& out, int r, int lane) {
    IOATTN_UNROLL for (int first = 0; first < kColumns; first += kPartialWidth) {
      float* to = partial_of_split(p, place, index, column + first, place.split).values +
                  thread_column(lane);
      IOATTN_UNROLL for (int c = 0; c < kPartialWidth / 4; c += 2) {
        if (first + 4 * c >= kColumns) continue;
        *reinterpret_cast<ptx::Float2*>(to + column_offset(c)) = {out.at(r, first / 4 + c),
                                                                  out.at(r, first / 4 + c + 1)};
      }
    }
  }

  template <int kColumns>
  static IOATTN_DEVICE void store_directly(Accumulator<kColumns>& out, Destination to, int lane) {
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      auto* pairs = reinterpret_cast<ptx::Float2*>(ptx::shuffle(to.row, thread_row(r, lane)));
      IOATTN_UNROLL for (int c = 0; c < kColumns / 4; c += 2) {
        const int column = thread_column(lane) + column_offset(c);
        if (thread_row(r, lane) < to.rows && column < to.columns)
          pairs[column / 2] = {out.at(r, c), out.at(r, c + 1)};
      }
    }
  }

  /// Eight lanes read back a row of the panel, and so store 128 adjacent bytes.
  template <int kColumns>
  static IOATTN_DEVICE void store_through(sm80::View<kElement, kWarpRows, false> buffer,
                                          const Packed<kColumns>& out, Destination to, int lane) {
    constexpr int kPanelColumns = sm80::kPanelBytes / 2;
    const int column = lane % 8 * 8;
    char* rows[4];
    IOATTN_UNROLL for (int r = 0; r < 4; ++r)
      rows[r] = ptx::shuffle(to.row, 4 * r + lane / 8) + 2 * column;
    IOATTN_UNROLL for (int first = 0; first < kColumns; first += kPanelColumns) {
      ptx::sync_warp();
      IOATTN_UNROLL for (int c = 0; c < min(kColumns - first, int{kPanelColumns}); c += 16)
        buffer.write_block(out.blocks[(first + c) / 16], c, lane);
      ptx::sync_warp();
      Vec16B vecs[4];
      IOATTN_UNROLL for (int r = 0; r < 4; ++r)
        vecs[r] = *buffer.template at<Vec16B>(r % 2 * 4 + lane / 8, column, r / 2 * 8, 0);
      IOATTN_UNROLL for (int r = 0; r < 4; ++r) {
        if (4 * r + lane / 8 < to.rows && first + column < min(to.columns, kColumns))
          ptx::store_global(rows[r] + 2 * first, vecs[r].words);
      }
    }
  }

  float factor_ = 0;
};

}  // namespace ioattn::cuda::decode
