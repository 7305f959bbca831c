// What follows decoding: the blocks of a tile's pieces share its rows, and a warp joins one.
#pragma once

#include "cuda/device/decode/parts.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace ioattn::cuda::decode {

template <Element kElement>
IOATTN_DEVICE void join_pieces(const Results& p) {
  constexpr int kWarps = kUtilityThreads / 32;
  ptx::follow_earlier_kernel();
  const Place place(p);
  if (place.pieces < 2) return;
  const i64 stride = i64{p.kv_heads} * p.slices * p.part_rows * part_floats(p.width);
  const int first = static_cast<int>(threadIdx.x / 32) * place.pieces + place.piece;
  for (int row = first; row < place.rows.size(); row += kWarps * place.pieces) {
    const float* parts = own_part(p, row) - place.piece * stride;
    for_each_four(p.width, [&](int column) {
      const Sums sums = Sums::joined<16>(p, parts, place.pieces, stride, column);
      end_row<kElement>(p, place, row, column, sums);
    });
  }
}

}  // namespace ioattn::cuda::decode
