// A *part* is one row's softmax over some of its keys: its sums of values, then its largest x and
// its total weight. Warps leave parts in shared memory, and pieces in the workspace.
#pragma once

#include "cuda/device/decode/place.cuh"
#include "cuda/device/numbers.cuh"
#include "cuda/device/ptx/memory.cuh"
#include "rules/total.h"

namespace ioattn::cuda::decode {

/// Four columns of a part.
struct Sums {
  ptx::Float4 values = {};
  float top = -ptx::infinity();
  float weight = 0;

  static IOATTN_DEVICE Sums load(const float* part, int width, int column) {
    const auto total = *reinterpret_cast<const ptx::Float2*>(part + width);
    return {*reinterpret_cast<const ptx::Float4*>(part + column), total.values[0], total.values[1]};
  }

  IOATTN_DEVICE void store(float* part, int width, int column) const {
    *reinterpret_cast<ptx::Float4*>(part + column) = values;
    if (column == 0) *reinterpret_cast<ptx::Float2*>(part + width) = {top, weight};
  }

  /// Those of `count` parts that lie `stride` apart. `kAtOnce` are in flight together.
  template <int kAtOnce>
  static IOATTN_DEVICE Sums joined(const Results& p, const float* parts, int count, i64 stride,
                                   int column) {
    Sums all;
    for (int first = 0; first < count; first += kAtOnce) {
      Sums some[kAtOnce];
      Sums more = {.top = all.top};
      IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) some[i] = load(parts + (first + i) * stride, p.width, column);
      }
      IOATTN_UNROLL for (const Sums& one : some)
        more.top = ptx::max(more.top, one.top);
      more.add(all, p.rate);
      IOATTN_UNROLL for (const Sums& one : some)
        more.add(one, p.rate);
      all = more;
    }
    return all;
  }

 private:
  /// For a part whose top is no higher.
  IOATTN_DEVICE void add(const Sums& part, float rate) {
    const float factor = ptx::exp2((part.top - (top == -ptx::infinity() ? 0 : top)) * rate);
    weight = ptx::fma(part.weight, factor, weight);
    IOATTN_UNROLL for (int i = 0; i < 4; ++i)
      values.values[i] = ptx::fma(part.values.values[i], factor, values.values[i]);
  }
};

/// Row `index` of the parts of this block.
IOATTN_DEVICE float* own_part(const Results& p, int index) {
  return p.parts + (i64{blockIdx.x} * p.part_rows + index) * part_floats(p.width);
}

/// Calls visit(column) for each of the lane's fours.
template <class Visit>
IOATTN_DEVICE void for_each_four(int width, Visit visit) {
  for (int column = 4 * ptx::lane(); column < width; column += 4 * 32) visit(column);
}

/// Writes the results of the block's row `index`, given its sums over all keys.
template <Element kElement>
IOATTN_DEVICE void end_row(const Results& p, const Place& place, int index, int column,
                           const Sums& sums) {
  const rules::Sequence& sequence = place.sequence;
  const auto [query, head] = place.row(index);
  rules::Total<float> total = {ptx::rounded_product(sums.top, p.scale), sums.weight};
  float gain = p.dropout_gain * scale_of_head(p.v_scale, place.kv_head);
  if (p.sinks.on() && !sequence.outside)
    gain *= total.join(number_of_head<kElement>(p.sinks, 0, head));
  const float factor = total.sum == 0 ? 0 : gain / total.sum;
  column += place.first_column;
  IOATTN_UNROLL for (int i = 0; i < 4; ++i) {
    if (column + i >= p.out.size.column) break;
    store_number<kElement>(
        sums.values.values[i] * factor,
        p.out.at({sequence.batch, sequence.first_query + query, head, column + i}));
  }
  if (column > 0 || p.lse.data == nullptr) return;
  const float lse = statistic(p.lse, sequence, query, head) = total.lse();
  if (p.lse_rest.data != nullptr) statistic(p.lse_rest, sequence, query, head) = total.rest(lse);
}

}  // namespace ioattn::cuda::decode
