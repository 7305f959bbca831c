// Copies, fills and sums of tensors with any strides, on the GPU.
#pragma once

#include "cuda/launch/utility.h"
#include "problem/arena.h"
#include "problem/problem.h"

namespace ioattn::cuda {

/// Adds its extents to a view.
struct Array {
  View view;
  int batch = 0;
  int rows = 0;
  int heads = 0;
  int columns = 0;
  int element_bytes = 2;

  /// Drops the column stride. An axis of one element has stride zero, whatever the view says.
  [[nodiscard]] Rows as_rows() const;
  [[nodiscard]] Elements as_elements() const;
  [[nodiscard]] InputRows as_input() const { return {as_rows(), columns * element_bytes}; }
};

inline void relocate(Array& x, const Relocator& to) { to.update(x.view); }

Array per_query(const Problem& problem, const View& view, int columns);
Array per_key(const Problem& problem, const View& view, int columns);
Array queries_of(const ForwardCall& call);
Array statistic(const Problem& problem, const View& view);
Array array_of(const Problem& problem, const rules::Broadcast& numbers);

/// Takes a contiguous fp32 array in the workspace, whose columns are adjacent, and then its rows.
rules::Broadcast take_floats(const Index& size, Arena& arena);

// The next four append their launches to the list.

/// Columns that `from` lacks become zero.
void copy(const Array& from, const Array& to, LaunchList& launches);

/// Sets every element to the low bits of `bits`.
void fill(const Array& to, u64 bits, LaunchList& launches);

/// Zeroes `count` adjacent elements.
void zero(void* data, i64 count, int element_bytes, LaunchList& launches);

/// Sums `from`, which is fp32, over the axes on which `to` has one element.
void reduce(const Problem& problem, const rules::Broadcast& from, const rules::Broadcast& to,
            LaunchList& launches);

}  // namespace ioattn::cuda
