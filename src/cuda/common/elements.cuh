// Loops in which all of a utility kernel's threads share the work.
#pragma once

#include "cuda/common/passes.h"
#include "cuda/ptx/basic.cuh"

namespace ioattn::cuda {

template <class Visit>
IOATTN_DEVICE void for_each_in_grid(i64 count, Visit visit) {
  const i64 stride = i64{gridDim.x} * kUtilityThreads;
  for (i64 i = i64{blockIdx.x} * kUtilityThreads + threadIdx.x; i < count; i += stride) visit(i);
}

template <class Visit>
IOATTN_DEVICE void for_each_in_block(int count, Visit visit) {
  const auto threads = static_cast<int>(blockDim.x);
  IOATTN_NO_UNROLL for (int i = static_cast<int>(threadIdx.x); i < count; i += threads)
    visit(i);
}

template <class Visit>
IOATTN_DEVICE void for_each_element(const Elements& tensor, Visit visit) {
  for_each_in_grid(tensor.count(), [&](i64 i) { visit(tensor.size.at(i)); });
}

}  // namespace ioattn::cuda
