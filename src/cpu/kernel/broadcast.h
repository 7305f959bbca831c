// Reads and writes the tensors that broadcast over the scores.
#pragma once

#include "cpu/kernel/tile.h"

namespace ioattn::cpu::IOATTN_ISA {

inline Slice slice_of(const rules::Broadcast& x, DType dtype, int sequence, int head, Span rows,
                      Span columns) {
  const i64 offset = x.offset(sequence, head, 0, columns.begin) * static_cast<i64>(size_of(dtype));
  const View view = {.data = static_cast<char*>(x.data) + offset,
                     .row_stride = x.row_stride,
                     .column_stride = x.column_stride};
  return {view, dtype, 0, 0, rows, columns.size()};
}

/// The one element that the slopes, the sinks or their gradient have for a head.
inline Slice element_of(const rules::Broadcast& x, const Problem& problem, int sequence, int head) {
  constexpr Span kFirst = {.begin = 0, .end = 1};
  return slice_of(x, dtype_of(x, problem), sequence, head, kFirst, kFirst);
}

/// What a sequence multiplies a KV head's stored numbers by.
inline float scale_of(const rules::Broadcast& scales, int sequence, int kv_head) {
  return scales.on() ? static_cast<const float*>(scales.data)[scales.offset(sequence, kv_head)] : 1;
}

template <class T>
T read_number(const Slice& element) {
  T lanes[kLanes<T>];
  pack(element, Matrix<T>{.data = lanes});
  return lanes[0];
}

/// A head's sink, or its tangent. It is 0 if there is none.
template <class T>
T sink_of(const rules::Broadcast& sinks, const Problem& problem, int head) {
  return sinks.on() ? read_number<T>(element_of(sinks, problem, 0, head)) : 0;
}

template <class T>
void write_number(T x, const Slice& element) {
  T lanes[kLanes<T>] = {x};
  unpack(Matrix<T>{.data = lanes}, T{1}, element);
}

/// Packs the tile's part of a bias, with a row for each key. Spare lanes are zero, and so is all of
/// a bias that is off.
template <class T>
void pack_bias(const Tile& tile, const rules::Broadcast& x, Matrix<T> staging, Matrix<T> to) {
  if (!x.on()) return clear(to, tile.keys.size(), tile.queries.size());
  const DType dtype = dtype_of(x, tile.problem);
  const int sequence = tile.sequence.number;
  if (x.row_stride == 1) {
    pack(slice_of(x.transposed(), dtype, sequence, tile.head, tile.keys, tile.queries), to);
  } else {
    pack_transposed(slice_of(x, dtype, sequence, tile.head, tile.queries, tile.keys), staging, to);
  }
}

/// The tile's part of the boolean mask: for each query, a bit for each key.
IOATTN_OUTLINE inline std::array<u64, kQueryTile> mask_bits(const Tile& tile) {
  const rules::Broadcast& mask = tile.problem.mask;
  const auto* first =
      static_cast<const std::uint8_t*>(mask.data) +
      mask.offset(tile.sequence.number, tile.head, tile.queries.begin, tile.keys.begin);
  const int queries = tile.queries.size();
  const int keys = tile.keys.size();
  const i64 stride = mask.row_stride;
  std::array<u64, kQueryTile> rows = {};
  if (mask.column_stride == 1) {
    for (int i = 0; i < queries; ++i) rows[i] = nonzero_bytes(first + i * stride, keys);
    return rows;
  }
  for (int key = 0; key < keys; ++key) {
    const std::uint8_t* column = first + key * mask.column_stride;
    for (int i = 0; i < queries; ++i) rows[i] |= u64{column[i * stride] != 0} << key;
  }
  return rows;
}

}  // namespace ioattn::cpu::IOATTN_ISA
