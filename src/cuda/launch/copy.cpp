#include "cuda/launch/copy.h"

#include <bit>

#include "cuda/launch/staging.h"

namespace ioattn::cuda {
namespace {

void add_copy(const Array& from, u64 fill, const Array& to, LaunchList& launches) {
  const CopyParams params = {.from = from.as_elements(),
                             .to = to.as_elements(),
                             .fill = fill,
                             .in_vecs = in_whole_vecs(to)};
  const int each = params.in_vecs ? kAccessBytes / to.element_bytes : 1;
  add_utility(Utility::copy, params.to.count() / each, params, launches, to.element_bytes);
}

}  // namespace

Rows Array::as_rows() const {
  const auto bytes = [&](i64 stride, int extent) {
    return extent > 1 ? stride * element_bytes : 0;
  };
  return {.data = static_cast<char*>(view.data),
          .batch_stride = bytes(view.batch_stride, batch),
          .row_stride = bytes(view.row_stride, rows),
          .head_stride = bytes(view.head_stride, heads)};
}

Elements Array::as_elements() const {
  return {.rows = as_rows(),
          .column_stride = view.column_stride * element_bytes,
          .size = {.batch = batch, .row = rows, .head = heads, .column = columns}};
}

Array per_query(const Problem& problem, const View& view, int columns) {
  return {.view = view,
          .batch = problem.batch,
          .rows = problem.queries,
          .heads = problem.heads,
          .columns = columns,
          .element_bytes = static_cast<int>(size_of(problem.dtype))};
}

Array per_key(const Problem& problem, const View& view, int columns) {
  Array array = per_query(problem, view, columns);
  array.rows = problem.keys;
  array.heads = problem.kv_heads;
  array.element_bytes = static_cast<int>(size_of(problem.kv_dtype));
  return array;
}

Array queries_of(const ForwardCall& call) {
  Array array = per_query(call.problem, call.q, call.problem.dim);
  array.element_bytes = static_cast<int>(size_of(call.problem.q_dtype()));
  return array;
}

Array statistic(const Problem& problem, const View& view) {
  Array array = per_query(problem, view, 1);
  array.element_bytes = sizeof(float);
  return array;
}

Array array_of(const Problem& problem, const rules::Broadcast& numbers) {
  return {.view = {.data = numbers.data,
                   .batch_stride = numbers.batch_stride,
                   .row_stride = numbers.row_stride,
                   .head_stride = numbers.head_stride,
                   .column_stride = numbers.column_stride},
          .batch = numbers.batches,
          .rows = numbers.rows,
          .heads = numbers.heads,
          .columns = numbers.columns,
          .element_bytes = static_cast<int>(size_of(dtype_of(numbers, problem)))};
}

rules::Broadcast take_floats(const Index& size, Arena& arena) {
  const i64 plane = i64{size.row} * size.column;
  return {.data = arena.take<float>(size.count()),
          .batch_stride = size.batch > 1 ? plane * size.head : 0,
          .head_stride = size.head > 1 ? plane : 0,
          .row_stride = size.row > 1 ? size.column : 0,
          .column_stride = size.column > 1 ? 1 : 0,
          .batches = size.batch,
          .heads = size.head,
          .rows = size.row,
          .columns = size.column,
          .is_float32 = true};
}

void copy(const Array& from, const Array& to, LaunchList& launches) {
  add_copy(from, 0, to, launches);
}

void fill(const Array& to, u64 bits, LaunchList& launches) { add_copy({}, bits, to, launches); }

void zero(void* data, i64 count, int element_bytes, LaunchList& launches) {
  for (i64 first = 0; first < count; first += rules::kMaxLength) {
    const View view = {.data = static_cast<char*>(data) + first * element_bytes,
                       .column_stride = 1};
    const auto columns = static_cast<int>(min<i64>(count - first, rules::kMaxLength));
    fill({view, 1, 1, 1, columns, element_bytes}, 0, launches);
  }
}

void reduce(const Problem& problem, const rules::Broadcast& from, const rules::Broadcast& to,
            LaunchList& launches) {
  constexpr i64 kTermsPerThread = 8;
  ReduceParams params = {.from = array_of(problem, from).as_elements(),
                         .to = array_of(problem, to).as_elements()};
  const i64 threads = params.from.count() / params.to.count() / kTermsPerThread;
  params.threads_per_sum =
      static_cast<int>(std::bit_floor<u32>(clamp<i64>(threads, 1, kUtilityThreads)));
  const Element element = element_of(dtype_of(to, problem));
  add_utility(Utility::reduce, params.to.count() * params.threads_per_sum, params, launches,
              static_cast<int>(element));
}

}  // namespace ioattn::cuda
