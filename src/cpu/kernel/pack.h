// Moves tiles between the caller's tensors and scratch.
#pragma once

#include "cpu/kernel/formats.h"
#include "cpu/kernel/vector.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Some rows of one head of a tensor.
struct Slice {
  View view;
  DType dtype;
  int batch;
  int head;
  Span rows;
  int columns;
};

template <class Format, class T>
void pack_as(const Slice& from, Matrix<T> to) {
  using Element = typename Format::Element;
  const int columns = from.columns;
  const i64 step = from.view.column_stride;
  const int whole = step == 1 ? columns - columns % kLanes<T> : 0;
  const Element* row = from.view.row<Element>(from.batch, from.rows.begin, from.head);
  const i64 stride = from.view.row_stride;
  for (int i = 0, rows = from.rows.size(); i < rows; ++i, row += stride) {
    for (int c = 0; c < whole; c += kLanes<T>) {
      typename Format::Stored x;
      std::memcpy(&x, row + c, sizeof x);
      store(to[i] + c, Format::widen(x));
    }
    for (int c = whole; c < columns; c += kLanes<T>) {
      const int count = min(kLanes<T>, columns - c);
      store(to[i] + c,
            Format::widen(load_part<typename Format::Stored>(row + c * step, count, step)));
    }
  }
}

template <class Format, class T>
void unpack_as(Matrix<T> from, T scale, const Slice& to) {
  using Element = typename Format::Element;
  const int columns = to.columns;
  const i64 step = to.view.column_stride;
  const int whole = step == 1 ? columns - columns % kLanes<T> : 0;
  Element* row = to.view.row<Element>(to.batch, to.rows.begin, to.head);
  const i64 stride = to.view.row_stride;
  for (int i = 0, rows = to.rows.size(); i < rows; ++i, row += stride) {
    for (int c = 0; c < whole; c += kLanes<T>) {
      const auto x = Format::narrow(load(from[i] + c) * scale);
      std::memcpy(row + c, &x, sizeof x);
    }
    for (int c = whole; c < columns; c += kLanes<T>) {
      const auto x = Format::narrow(load(from[i] + c) * scale);
      store_part(row + c * step, x, min(kLanes<T>, columns - c), step);
    }
  }
}

/// Converts to T, and pads each row with zeros to whole vectors.
template <class T>
IOATTN_OUTLINE void pack(const Slice& from, Matrix<T> to) {
  with_format<T>(from.dtype, [&]<class Format>(Format) { pack_as<Format>(from, to); });
}

/// The rows where they lie, if packing would only copy them. Otherwise its data is null.
template <class T>
Matrix<T> in_place(const Slice& rows) {
  const DType own = std::is_same_v<T, double> ? DType::float64 : DType::float32;
  if (rows.dtype != own || rows.view.column_stride != 1 || rows.columns % kLanes<T> != 0) return {};
  return {rows.view.row<T>(rows.batch, rows.rows.begin, rows.head), rows.view.row_stride};
}

/// Starts to bring rows into the second-level cache, while the products of a step go on. Other
/// heads lie between them, so the hardware would not foresee them.
IOATTN_OUTLINE inline void prefetch(const Slice& rows) {
  constexpr int kLine = 64;
  if (rows.view.column_stride != 1) return;
  const auto size = static_cast<i64>(size_of(rows.dtype));
  const i64 first = rows.batch * rows.view.batch_stride + rows.head * rows.view.head_stride;
  for (int i = rows.rows.begin; i < rows.rows.end; ++i) {
    const char* row =
        static_cast<char*>(rows.view.data) + (first + i * rows.view.row_stride) * size;
    for (int byte = 0; byte < rows.columns * size; byte += kLine)
      __builtin_prefetch(row + byte, 0, 2);
  }
  asm volatile("");  // GCC would drop the call of a function that only prefetches.
}

/// to = scale * from
template <class T>
IOATTN_OUTLINE void unpack(Matrix<T> from, T scale, const Slice& to) {
  if constexpr (std::is_same_v<T, float>) {
    if (to.dtype == DType::float16) return unpack_as<Float16>(from, scale, to);
    if (to.dtype == DType::bfloat16) return unpack_as<BFloat16>(from, scale, to);
  } else if (to.dtype == DType::float32) {
    return unpack_as<Float32InDouble>(from, scale, to);
  }
  unpack_as<Plain<T>>(from, scale, to);
}

template <class T>
void clear(Matrix<T> matrix, int rows) {
  std::memset(matrix.data, 0, rows * matrix.stride * sizeof(T));
}

/// The columns are rounded up to whole vectors, here and in `copy`.
template <class T>
IOATTN_OUTLINE void clear(Matrix<T> matrix, int rows, int columns) {
  for (int c = 0; c < columns; c += kLanes<T>) {
    for (int i = 0; i < rows; ++i) store(matrix[i] + c, Vec<T>{});
  }
}

template <class T>
IOATTN_OUTLINE void copy(Matrix<T> from, int rows, int columns, Matrix<T> to) {
  for (int i = 0; i < rows; ++i) {
    for (int c = 0; c < columns; c += kLanes<T>) store(to[i] + c, load(from[i] + c));
  }
}

/// Both extents are rounded up to whole vectors.
template <class T>
IOATTN_OUTLINE void transpose(Matrix<T> from, int rows, int columns, Matrix<T> to) {
  for (int i = 0; i < rows; i += kLanes<T>) {
    for (int j = 0; j < columns; j += kLanes<T>) transpose_square(from.from(i, j), to.from(j, i));
  }
}

/// Transposes a packed query tile, and leaves zeros in the spare lanes.
template <class T>
void transpose_queries(Matrix<T> rows, int count, int columns, Matrix<T> to) {
  clear(rows.from(count), round_up(count, kLanes<T>) - count, columns);
  transpose(rows, count, columns, to);
}

/// Packs a query tile into `rows` and its transpose into `to`.
template <class T>
void pack_transposed(const Slice& from, Matrix<T> rows, Matrix<T> to) {
  pack(from, rows);
  transpose_queries(rows, from.rows.size(), from.columns, to);
}

template <class T>
void unpack_transposed(Matrix<T> from, T scale, Matrix<T> staging, const Slice& to) {
  transpose(from, to.columns, to.rows.size(), staging);
  unpack(staging, scale, to);
}

}  // namespace ioattn::cpu::IOATTN_ISA
