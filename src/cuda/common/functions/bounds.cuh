// The least and the largest of the values that a part of mask_mod takes, as its bounds() needs
// them.
#pragma once

#include "cuda/common/functions/function.cuh"

namespace ioattn::cuda {

template <class Part>
IOATTN_DEVICE auto bounds_at(const Point& point) {
  return Part::at(point).map([]<class T>(T x) {
    if constexpr (ops::kIsReal<T>) {
      return ops::Interval<float>::of(x);
    } else {
      return ops::Interval<i64>::of(x);
    }
  });
}

template <class Bounds>
IOATTN_DEVICE Bounds joined(const Bounds& some, const Bounds& others) {
  return some.map([](auto a, auto b) { return a.joined(b); }, others);
}

/// The whole warp calls this, and every lane gets the result.
template <class Bounds>
IOATTN_DEVICE Bounds joined_in_warp(Bounds bounds) {
  if constexpr (!Bounds::kEmpty) {
    IOATTN_NO_UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
      bounds = joined(bounds, bounds.of_lane(ptx::lane() ^ lanes));
  }
  return bounds;
}

}  // namespace ioattn::cuda
