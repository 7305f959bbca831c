#include "cuda/launch/staging.h"

#include <cmath>
#include <cstdint>
#include <cstdlib>

namespace ioattn::cuda {
namespace {

constexpr i64 kStrideLimit = i64{1} << 40;  // A tensor map's strides must be below this.
/// A bias is copied only up to this size, so that the workspace stays bounded.
constexpr double kLargestBiasCopy = 256 << 20;
constexpr int kLineBytes = 128;  // TMA is fastest over whole, aligned lines.

// An input's axis of stride zero is copied once, and expanded again.
Array distinct_part(Array tensor) {
  if (tensor.view.batch_stride == 0) tensor.batch = 1;
  if (tensor.view.row_stride == 0) tensor.rows = 1;
  if (tensor.view.head_stride == 0) tensor.heads = 1;
  return tensor;
}

int padded_columns(const Array& tensor) {
  return round_up(tensor.columns, kAccessBytes / tensor.element_bytes);
}

/// Returns a stand-in for the tensor, which repeats a copy of its `part`.
Array expanded_copy(Array tensor, const Array& part, LaunchList& launches) {
  const Array stand_in = take_padded(part, launches.arena);
  copy(part, stand_in, launches);
  tensor.view = stand_in.view;
  return tensor;
}

}  // namespace

bool readable_in_place(const Array& tensor) {
  const Rows rows = tensor.as_rows();
  const auto suits = [](i64 stride) {
    return stride >= 0 && stride < kStrideLimit && stride % kAccessBytes == 0;
  };
  return (tensor.view.column_stride == 1 || tensor.columns == 1) &&
         reinterpret_cast<std::uintptr_t>(rows.data) % kAccessBytes == 0 &&
         suits(rows.batch_stride) && suits(rows.row_stride) && suits(rows.head_stride);
}

bool in_whole_vecs(const Array& tensor) {
  return readable_in_place(tensor) && padded_columns(tensor) == tensor.columns;
}

Array take_padded(Array tensor, Arena& arena) {
  i64 elements = tensor.columns = padded_columns(tensor);
  const auto next_stride = [&](int extent) {
    const i64 stride = extent > 1 ? elements : 0;
    elements *= extent;
    return stride;
  };
  tensor.view.column_stride = 1;
  tensor.view.head_stride = next_stride(tensor.heads);
  tensor.view.row_stride = next_stride(tensor.rows);
  tensor.view.batch_stride = next_stride(tensor.batch);
  tensor.view.data = arena.take<char>(elements * tensor.element_bytes);
  return tensor;
}

bool has_tiled_bias(const Problem& problem) {
  const rules::Broadcast bias = problem.changes.bias.distinct();
  if (!bias.on() || bias.column_stride == 0) return false;
  const Array array = array_of(problem, bias);
  if (in_whole_vecs(array)) return true;
  // A view whose elements overlap, such as a Toeplitz matrix, would grow in a copy.
  const auto reach = [](i64 stride, int extent) { return std::abs(stride) * (extent - 1); };
  const i64 span = reach(bias.batch_stride, bias.batches) + reach(bias.head_stride, bias.heads) +
                   reach(bias.row_stride, bias.rows) + reach(bias.column_stride, bias.columns) + 1;
  const double rows = static_cast<double>(bias.batches) * bias.heads * bias.rows;
  const double row_bytes = static_cast<double>(bias.columns) * array.element_bytes;
  return rows * bias.columns <= static_cast<double>(span) &&
         rows * kLineBytes * std::ceil(row_bytes / kLineBytes) <= kLargestBiasCopy;
}

rules::Broadcast stage_bias(const Problem& problem, bool has_tma, LaunchList& launches) {
  rules::Broadcast bias = problem.changes.bias;
  const Array given = array_of(problem, bias);
  if (has_tma ? readable_in_place(given) : in_whole_vecs(given)) return bias;
  const Array distinct = distinct_part(given);
  Array lines = distinct;
  lines.columns = round_up(lines.columns, kLineBytes / lines.element_bytes);
  const Array stand_in = take_padded(lines, launches.arena);
  bias.columns = stand_in.columns;
  copy(distinct, stand_in, launches);
  const View view = stand_in.view;
  bias.data = view.data;
  bias.batch_stride = view.batch_stride;
  bias.head_stride = view.head_stride;
  bias.row_stride = view.row_stride;
  bias.column_stride = view.column_stride;
  return bias;
}

Array Staging::input(const Array& tensor) {
  if (has_tma_ ? readable_in_place(tensor) : in_whole_vecs(tensor)) return tensor;
  return expanded_copy(tensor, distinct_part(tensor), *launches_);
}

Array Staging::input_with_own_rows(const Array& tensor) {
  if (tensor.view.row_stride != 0 || tensor.rows == 1) return input(tensor);
  Array part = distinct_part(tensor);
  part.rows = tensor.rows;
  return expanded_copy(tensor, part, *launches_);
}

Array Staging::output(const Array& tensor) {
  if (in_whole_vecs(tensor)) return tensor;
  Array stand_in = take_padded(tensor, launches_->arena);
  stand_in.columns = tensor.columns;
  outputs_.emplace_back(stand_in, tensor);
  return stand_in;
}

void Staging::copy_outputs() const {
  for (const auto& [stand_in, tensor] : outputs_) copy(stand_in, tensor, *launches_);
}

}  // namespace ioattn::cuda
