// Copies or fills a tensor of any strides.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/common/vec16b.cuh"

namespace ioattn::cuda {

template <int kBytes>
IOATTN_DEVICE void copy(const CopyParams& p) {
  struct alignas(kBytes) Bits {
    char bytes[kBytes];
  };
  const auto read = [&](const Index& at) {
    const void* from =
        at.column < p.from.size.column ? p.from.at(at) : static_cast<const void*>(&p.fill);
    return *static_cast<const Bits*>(from);
  };
  if (!p.in_vecs) {
    return for_each_element(p.to,
                            [&](const Index& at) { *static_cast<Bits*>(p.to.at(at)) = read(at); });
  }
  constexpr int kCount = Vec16B::kBytes / kBytes;
  struct alignas(Vec16B) Vec {
    Bits elements[kCount];
  };
  Index vecs = p.to.size;
  vecs.column /= kCount;
  for_each_in_grid(vecs.count(), [&](i64 number) {
    Index at = vecs.at(number);
    at.column *= kCount;
    Vec vec;
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
      vec.elements[i] = read({at.batch, at.row, at.head, at.column + i});
    *static_cast<Vec*>(p.to.at(at)) = vec;
  });
}

}  // namespace ioattn::cuda
