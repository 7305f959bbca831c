// A *partial* is one row's softmax over some of its keys: its sums of values, then its row_max and
// its row_sum. Warps leave partials in shared memory, and splits leave them in the workspace.
#pragma once

#include "cuda/decode/place.cuh"
#include "cuda/ptx/memory.cuh"

namespace ioattn::cuda::decode {

/// Points to a lane's four columns of a partial, and to the partial's totals.
struct PartialView {
  float* values;
  float* totals;
};

struct Sums {
  ptx::Float4 values = {};
  float row_max = -ptx::infinity();
  float row_sum = 0;

  /// The lane with the partial's first columns stores the totals.
  IOATTN_DEVICE void store(PartialView partial) const {
    *reinterpret_cast<ptx::Float4*>(partial.values) = values;
    if (ptx::lane() == 0) *reinterpret_cast<ptx::Float2*>(partial.totals) = {row_max, row_sum};
  }

  /// Returns these with `count` partials that lie `kStride` apart. `kAtOnce` are in flight
  /// together.
  template <int kAtOnce, int kStride>
  [[nodiscard]] IOATTN_DEVICE Sums with(PartialView partials, int count, float scale_log2) const {
    Sums all = *this;
    IOATTN_NO_UNROLL for (; count > 0; count -= kAtOnce) {
      Sums some[kAtOnce];
      IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (i >= count) continue;
        const auto totals = *reinterpret_cast<const ptx::Float2*>(partials.totals + i * kStride);
        some[i].values = *reinterpret_cast<const ptx::Float4*>(partials.values + i * kStride);
        some[i].row_max = totals.values[0];
        some[i].row_sum = totals.values[1];
      }
      Sums more = {.row_max = all.row_max};
      IOATTN_UNROLL for (const Sums& one : some)
        more.row_max = ptx::max(more.row_max, one.row_max);
      more.add(all, scale_log2);
      IOATTN_UNROLL for (const Sums& one : some)
        more.add(one, scale_log2);
      all = more;
      partials = {partials.values + kAtOnce * kStride, partials.totals + kAtOnce * kStride};
    }
    return all;
  }

 private:
  /// The partial's row_max must be no higher than this one's.
  IOATTN_DEVICE void add(const Sums& partial, float scale_log2) {
    const float factor =
        ptx::exp2((partial.row_max - (row_max == -ptx::infinity() ? 0 : row_max)) * scale_log2);
    row_sum = ptx::fma(partial.row_sum, factor, row_sum);
    IOATTN_UNROLL for (int i = 0; i < 4; ++i)
      values.values[i] = ptx::fma(partial.values.values[i], factor, values.values[i]);
  }
};

/// Locates a split's partial in the workspace, where the splits of a row are adjacent.
IOATTN_DEVICE PartialView partial_of_split(const Results& p, const Place& place, int row,
                                           int column, int split) {
  const int each = ceil_div(p.width, kPartialWidth);
  const int own = (place.block * place.rows.size() + row) * each + column / kPartialWidth;
  const i64 first = i64{place.first_partial} * (p.blocks_per_work_tile.value * each);
  float* partial =
      p.partials + (first + i64{own} * place.num_splits + split) * partial_floats(kPartialWidth);
  return {partial + column % kPartialWidth, partial + kPartialWidth};
}

/// Locates a row's partial over the shared prefix.
IOATTN_DEVICE PartialView partial_of_prefix(const Results& p, const Place& place, int row,
                                            int column) {
  const auto [query, head] = place.row(row);
  const rules::Sequence& sequence = place.sequence;
  const i64 token = i64{sequence.batch} * p.out.size.row + sequence.first_query + query;
  float* partial =
      p.cascade.partials + (token * p.out.size.head + head) * partial_floats(p.cascade.width);
  return {partial + place.first_column + column, partial + p.cascade.width};
}

/// Calls visit(column) for each of the lane's groups of four columns.
template <class Visit>
IOATTN_DEVICE void for_each_four(int width, Visit visit) {
  for (int column = 4 * ptx::lane(); column < width; column += kPartialWidth) visit(column);
}

}  // namespace ioattn::cuda::decode
