// A block mask: the caller's layout, and the summary of it from which kernels pick their tiles.
//
// The summary has two bits for each *cell* of 64 x 64 scores, whatever the block size. Every tile
// is made of whole cells or lies within one, so one summary serves all tile shapes and back ends.
#pragma once

#include "rules/visibility.h"

namespace ioattn::rules {

inline constexpr int kSmallestBlock = 16;
inline constexpr int kCell = 64;
/// Rows are ordered by cost in strips of this many.
inline constexpr int kStrip = 2 * kCell;

/// A bit for each of 32 cells in a row: whether any of its scores is visible, and whether all are.
struct alignas(8) Cells {
  u32 any = 0;
  u32 all = 0;
};

/// Booleans over (batch, heads, row blocks, column blocks). What lies past the last is hidden.
struct Layout {
  const unsigned char* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 row_stride = 0;
  i64 column_stride = 0;
  int rows = 0;
  int columns = 0;
  int row_size = 0;  ///< Of a block.
  int column_size = 0;

  [[nodiscard]] IOATTN_RULE Layout transposed() const {
    return {data,    batch_stride, head_stride, column_stride, row_stride,
            columns, rows,         column_size, row_size};
  }

  [[nodiscard]] IOATTN_RULE bool has_block(int batch, int head, int row, int column) const {
    return row < rows && column < columns &&
           data[batch * batch_stride + head * head_stride + row * row_stride +
                column * column_stride] != 0;
  }

  /// One cell, as the lowest bits.
  [[nodiscard]] IOATTN_RULE Cells cell(int batch, int head, int row, int column) const {
    const Span down = tiles_of(tile_span(row, kCell), row_size);
    const Span across = tiles_of(tile_span(column, kCell), column_size);
    Cells cell = {.any = 0, .all = 1};
    for (int r = down.begin; r < down.end; ++r) {
      for (int c = across.begin; c < across.end; ++c) {
        const u32 visible = has_block(batch, head, r, c) ? 1 : 0;
        cell = {.any = cell.any | visible, .all = cell.all & visible};
      }
    }
    return cell;
  }
};

/// A mask as seen from its queries, or transposed, from its keys. A *plane* is one batch entry's
/// and head's part; `batches` or `heads` is 1 if they share it.
struct MaskSide {
  Layout layout;
  int batches = 0;
  int heads = 0;
  int strips = 0;     ///< In a plane.
  int row_words = 0;  ///< In a row of cells.
  Cells* words = nullptr;
  int* costs = nullptr;  ///< Each strip's visible cells.
  int* order = nullptr;  ///< Each plane's strips, costliest first.
  int* heavy = nullptr;  ///< The most strips in any plane that cost far more than its average.

  [[nodiscard]] IOATTN_RULE i64 planes() const { return i64{batches} * heads; }
  [[nodiscard]] IOATTN_RULE int cell_rows() const { return strips * (kStrip / kCell); }

  [[nodiscard]] IOATTN_RULE i64 plane(int batch, int head) const {
    return i64{batches > 1 ? batch : 0} * heads + (heads > 1 ? head : 0);
  }

  [[nodiscard]] IOATTN_RULE Cells* row(i64 plane, int cell_row) const {
    return words + (plane * cell_rows() + cell_row) * row_words;
  }

  [[nodiscard]] IOATTN_RULE Cells cells(int batch, int head, int cell_row, int word) const {
    if (cell_row >= cell_rows() || word >= row_words) return {};
    return row(plane(batch, head), cell_row)[word];
  }

  /// The tile that comes at `rank`, where `tile_size` divides a strip.
  [[nodiscard]] IOATTN_RULE int tile_at(i64 plane, int rank, int tile_size) const {
    const int parts = kStrip / tile_size;
    return order[plane * strips + rank / parts] * parts + rank % parts;
  }
};

struct BlockMask {
  MaskSide by_query;
  MaskSide by_key;

  [[nodiscard]] IOATTN_RULE bool on() const { return by_query.layout.row_size > 0; }
};

}  // namespace ioattn::rules
