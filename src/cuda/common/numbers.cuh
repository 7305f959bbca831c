// Single numbers in memory, as fp32.
#pragma once

#include "cuda/common/passes.h"
#include "cuda/ptx/basic.cuh"

namespace ioattn::cuda {

template <Element kElement>
IOATTN_DEVICE float load_number(const void* data, i64 index = 0) {
  if constexpr (kElement == Element::fp32) {
    return static_cast<const float*>(data)[index];
  } else {
    return ptx::unpack<kElement>(static_cast<const unsigned short*>(data)[index], 0);
  }
}

template <Element kElement>
IOATTN_DEVICE void store_number(float x, void* data, i64 index = 0) {
  if constexpr (kElement == Element::fp32) {
    static_cast<float*>(data)[index] = x;
  } else {
    static_cast<unsigned short*>(data)[index] = ptx::pack<kElement>(x, 0);
  }
}

/// Reads an element that is either fp32 or of the inputs' type, `kElement`.
template <Element kElement>
IOATTN_DEVICE float number_at(const rules::Broadcast& numbers, i64 index) {
  return numbers.is_float32 ? load_number<Element::fp32>(numbers.data, index)
                            : load_number<kElement>(numbers.data, index);
}

/// Reads an ALiBi slope or a sink.
template <Element kElement>
IOATTN_DEVICE float number_of_head(const rules::Broadcast& numbers, int sequence, int head) {
  return number_at<kElement>(numbers, numbers.offset(sequence, head));
}

/// Reads an 8-bit cache's scale. One that is not positive and finite becomes NaN.
IOATTN_DEVICE float scale_of_head(const rules::Broadcast& scales, int sequence, int kv_head) {
  if (!scales.on()) return 1;
  const float scale = load_number<Element::fp32>(scales.data, scales.offset(sequence, kv_head));
  return 0 < scale && scale < ptx::infinity() ? scale : ptx::nan();
}

/// Returns a query's entry in a tensor such as the LSE.
IOATTN_DEVICE float& statistic(const Rows& rows, const rules::Sequence& sequence, int query,
                               int head) {
  return *reinterpret_cast<float*>(rows.at(sequence, query, head));
}

}  // namespace ioattn::cuda
