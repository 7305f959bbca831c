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

  /// Adds `count` partials that lie `kStride` apart. The whole warp calls this. `kAtOnce` are in
  /// flight together. Lane i computes the rescaling factor of the ith, and shares it by a shuffle.
  template <int kAtOnce, int kStride>
  IOATTN_DEVICE void add(PartialView partials, int count, float scale_log2) {
    IOATTN_NO_UNROLL for (; count > 0; count -= kAtOnce) {
      const auto for_each = [&](auto visit) {
        IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i) {
          if (i % 8 == 0 && i >= count) break;
          visit(i, i < count);
        }
      };
      const int own = ptx::lane() % kAtOnce;
      ptx::Float2 totals = {-ptx::infinity(), 0};
      if (own < count) totals = *reinterpret_cast<ptx::Float2*>(partials.totals + own * kStride);
      ptx::Float4 some[kAtOnce];
      for_each([&](int i, bool exists) {
        some[i] = {};
        if (exists) some[i] = *reinterpret_cast<ptx::Float4*>(partials.values + i * kStride);
      });
      const float own_factor = add_totals<kAtOnce>(totals.values[0], totals.values[1], scale_log2);
      for_each([&](int i, bool) {
        const float factor = ptx::shuffle(own_factor, i);
        IOATTN_UNROLL for (int c = 0; c < 4; ++c)
          values.values[c] = ptx::fma(some[i].values[c], factor, values.values[c]);
      });
      partials = {partials.values + kAtOnce * kStride, partials.totals + kAtOnce * kStride};
    }
  }

 private:
  /// Each of `kLanes` lanes brings a partial's totals, and gets the factor for its values.
  template <int kLanes>
  IOATTN_DEVICE float add_totals(float own_max, float own_sum, float scale_log2) {
    const float largest = ptx::max(
        row_max, among_lanes<kLanes>(own_max, [](float a, float b) { return ptx::max(a, b); }));
    const auto factor_for = [&](float x) {
      return ptx::exp2((x - (largest == -ptx::infinity() ? 0 : largest)) * scale_log2);
    };
    const float earlier = factor_for(row_max);
    const float factor = factor_for(own_max);
    const float added = among_lanes<kLanes>(ptx::rounded_product(own_sum, factor),
                                            [](float a, float b) { return a + b; });
    row_max = largest;
    row_sum = ptx::fma(row_sum, earlier, added);
    IOATTN_UNROLL for (float& value : values.values)
      value *= earlier;
    return factor;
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

/// Calls visit(column) for each of the lane's groups of four columns. Lanes past the last group
/// repeat it, so that the warp stays together.
template <class Visit>
IOATTN_DEVICE void for_each_four(int width, Visit visit) {
  for (int first = 0; first < width; first += kPartialWidth)
    visit(min(first + 4 * ptx::lane(), (width - 1) / 4 * 4));
}

}  // namespace ioattn::cuda::decode
