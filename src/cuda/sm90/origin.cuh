// Where a sequence's tile lies in a tensor map.
#pragma once

#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::sm90 {

struct Origin {
  const TensorMap* whole_panel;
  const TensorMap* last_panel;
  int row;
  int fine;
  int coarse;

  /// Returns the map for the panel from `column` on, in rows of so many `columns`.
  [[nodiscard]] IOATTN_DEVICE const TensorMap* map(int column, int columns) const {
    const bool is_short = columns % kPanelColumns != 0 && column + kPanelColumns > columns;
    return is_short ? last_panel : whole_panel;
  }

  [[nodiscard]] IOATTN_DEVICE ptx::Corner corner(int column) const {
    return {{column, row, fine, coarse}};
  }

  [[nodiscard]] IOATTN_DEVICE Origin down(int rows) const {
    return {whole_panel, last_panel, row + rows, fine, coarse};
  }
};

IOATTN_DEVICE const TensorMap* last_map(const MappedTensor& tensor) { return &tensor.map; }
IOATTN_DEVICE const TensorMap* last_map(const TrimmedTensor& tensor) { return &tensor.last_panel; }

/// Locates the first of `length` rows from `first` on, so that they end where the map's rows do.
IOATTN_DEVICE Origin origin_of(const auto& tensor, int batch, int head, int first, int length) {
  const int row = tensor.length - length;
  const auto offset = static_cast<u64>(tensor.rows.offset(batch, first - row, head));
  return {.whole_panel = &tensor.map,
          .last_panel = last_map(tensor),
          .row = row,
          .fine = static_cast<int>(offset % MappedTensor::kCoarseBytes / MappedTensor::kFineBytes),
          .coarse = static_cast<int>(offset / MappedTensor::kCoarseBytes)};
}

IOATTN_DEVICE Origin queries_in(const auto& tensor, const rules::Sequence& s, int head) {
  return origin_of(tensor, s.batch, head, s.first_query, s.visibility.queries);
}

/// The rows end before the padding.
IOATTN_DEVICE Origin keys_in(const auto& tensor, const rules::Sequence& s, int head) {
  return origin_of(tensor, s.batch, head, s.first_key, s.visibility.keys);
}

IOATTN_DEVICE Origin key_rows_in(const auto& tensor, const rules::Sequence& s, int head) {
  return origin_of(tensor, s.batch, head, s.first_key, s.key_rows);
}

}  // namespace ioattn::cuda::sm90
