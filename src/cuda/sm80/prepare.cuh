// Prepares the backward pass for fp32 inputs. dO . O is summed just as dP will be: where one key
// has all the weight, O is its value, and the two then cancel to the last bit.
#pragma once

#include "cuda/common/backward_prepare.cuh"
#include "cuda/sm80/warp_mma.cuh"

namespace ioattn::cuda::sm80 {

template <Method kMethod, int kQueries, int kWidth>
IOATTN_DEVICE void prepare(const PrepareParams& p) {
  constexpr Element kElement = Element::fp32;
  __shared__ SharedTile<kElement, kQueries, 64, kSideThreads> out, dout;
  const int first = ptx::warp() * kWarpRows;
  prepare_with<kElement, kQueries, true>(p, [&](const auto& place, float* dots) {
    const auto region = [&](const Rows& rows) {
      return queries_in({rows, p.v_dim * bytes_of(kElement)}, place.sequence, place.head,
                        place.rank * kQueries);
    };
    Accumulator<16> block[1] = {};
    WarpMma<kElement, kMethod, true>::template add_slices<kWidth>(
        block, Streamed{out, region(p.out), first % kQueries},
        Streamed{dout, region(p.dout), first % kQueries});
    const float dot = diagonal_of(block[0]);
    if (first < kQueries && ptx::lane() < kWarpRows) dots[first + ptx::lane()] = dot;
  });
}

}  // namespace ioattn::cuda::sm80
