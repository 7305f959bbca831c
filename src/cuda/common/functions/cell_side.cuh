// The rows or the columns of a cell, and the parts of mask_mod that belong to each.
#pragma once

#include "cuda/common/functions/bounds.cuh"
#include "cuda/common/functions/holder.cuh"
#include "cuda/common/functions/params.h"

namespace ioattn::cuda {

/// Holds one cell's worth of the rows or of the columns, for one head of one sequence.
template <bool kKeyRows>
struct CellSide {
  const ClassifyParams& p;
  rules::Sequence sequence;
  int head;
  int cell;
  rules::Span span;  ///< It is empty if no sequence has this entry.

  /// `number` counts the entries of all heads.
  IOATTN_DEVICE CellSide(const ClassifyParams& params, bool of_rows, i64 number) : p(params) {
    const rules::Runs& runs = of_rows ? p.cells.runs : p.column_runs;
    const auto own = [&](const rules::Sequence& s) {
      return of_rows ? p.cells.span_of<kKeyRows>(s) : p.cells.span_of<!kKeyRows>(s);
    };
    const auto start = [&](const rules::Sequence& s) { return runs.first(s.number, own(s).begin); };
    const i64 entry = number % runs.entries;
    head = static_cast<int>(number / runs.entries);
    sequence = holder_of(entry, p.sequences.first(p.served), runs.each, start);
    const i64 within = entry - start(sequence);
    const int length = own(sequence).size();
    const bool exists = !sequence.outside && within >= 0 && within * rules::kCell < length;
    cell = exists ? static_cast<int>(within) : 0;
    span = exists ? cell_within(cell, length) : rules::Span{};
  }

  static IOATTN_DEVICE rules::Span cell_within(int cell, int length) {
    return {cell * rules::kCell, min((cell + 1) * rules::kCell, length)};
  }

  [[nodiscard]] IOATTN_DEVICE Point point(int row, int column) const {
    return point_at(p.cells.arguments, p.cells.positions, sequence, head, kKeyRows ? column : row,
                    kKeyRows ? row : column);
  }

  /// The whole warp calls this. It returns the bounds of a part's values over the span.
  template <class Part>
  [[nodiscard]] IOATTN_DEVICE auto bounds() const {
    const auto at = [&](int offset) {
      const int index = min(span.begin + offset, span.end - 1);
      return bounds_at<Part>(point(index, index));
    };
    return joined_in_warp(joined(at(ptx::lane()), at(ptx::lane() + 32)));
  }
};

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};

template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

/// Names a mask's parts by the rows and columns of a pass.
template <class Function, bool kKeyRows>
struct MaskParts {
  using Row = Either<kKeyRows, typename Function::Key, typename Function::Query>::Type;
  using Column = Either<kKeyRows, typename Function::Query, typename Function::Key>::Type;
  using BoundedRow =
      Either<kKeyRows, typename Function::BoundedKey, typename Function::BoundedQuery>::Type;
  using BoundedColumn =
      Either<kKeyRows, typename Function::BoundedQuery, typename Function::BoundedKey>::Type;
};

}  // namespace ioattn::cuda
