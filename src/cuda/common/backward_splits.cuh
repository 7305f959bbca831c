// Sums dK and dV over the splits. Each has been rounded to the inputs' dtype, as each head's
// gradient is in unfused attention, so in fp16 a split can overflow where the sum would not.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/common/vec16b.cuh"

namespace ioattn::cuda {

template <Element kElement>
IOATTN_DEVICE void sum_splits(const SumSplitsParams& p) {
  constexpr int kValues = Vec16B::kBytes / bytes_of(kElement);
  IOATTN_UNROLL for (const SumSplitsParams::Gradient& gradient : p.gradients) {
    for_each_in_grid(gradient.vecs.count(), [&](i64 i) {
      const Index at = gradient.vecs.at(i);
      const auto address = [&](const Rows& rows, int batch, int head) {
        return rows.data + rows.offset(batch, at.row, head) + at.column * Vec16B::kBytes;
      };
      float sums[kValues] = {};
      for (int split = 0; split < p.splits; ++split) {
        const auto vec = *reinterpret_cast<const Vec16B*>(
            address(gradient.from, 0, at.batch * p.splits + split));
        IOATTN_UNROLL for (int j = 0; j < kValues; ++j)
          sums[j] += vec.at<kElement>(j);
      }
      const int head = p.first + at.batch;
      Vec16B::of<kElement>(sums).store(address(gradient.to, head / p.kv_heads, head % p.kv_heads));
    });
  }
}

}  // namespace ioattn::cuda
