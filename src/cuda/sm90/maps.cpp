#include "cuda/sm90/maps.h"

#include <array>
#include <bit>

namespace ioattn::cuda::sm90 {
namespace {

/// Axes go from the innermost out.
struct MapShape {
  CUtensorMapDataType type;
  CUtensorMapSwizzle swizzle;
  std::array<i64, 4> extents;
  std::array<i64, 3> strides;
  std::array<int, 4> box;
};

TensorMap encode(void* data, const MapShape& shape) {
  const auto extents = std::bit_cast<std::array<cuuint64_t, 4>>(shape.extents);
  const auto strides = std::bit_cast<std::array<cuuint64_t, 3>>(shape.strides);
  const auto box = std::bit_cast<std::array<cuuint32_t, 4>>(shape.box);
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(&map, shape.type, 4, data, extents.data(), strides.data(),
                                        box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                        shape.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to the GPU");
  return std::bit_cast<TensorMap>(map);
}

i64 halves_of(const Array& tensor) { return i64{tensor.columns} * tensor.element_bytes / 2; }

TensorMap map_rows(const Array& tensor, int box_rows, int box_columns) {
  const Rows rows = tensor.as_rows();
  return encode(
      rows.data,
      {.type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
       .swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
       .extents = {halves_of(tensor), tensor.rows, MappedTensor::kSteps, MappedTensor::kSteps},
       .strides = {rows.row_stride, MappedTensor::kFineBytes, MappedTensor::kCoarseBytes},
       .box = {box_columns, box_rows, 1, 1}});
}

}  // namespace

MappedTensor map_tensor(const Array& tensor, int box_rows) {
  return {map_rows(tensor, box_rows, kPanelColumns), tensor.as_rows(), tensor.rows,
          static_cast<int>(halves_of(tensor))};
}

TrimmedTensor map_trimmed(const Array& tensor, int box_rows) {
  const int rest = round_up(tensor.columns, 8) % kPanelColumns;
  return {map_tensor(tensor, box_rows), rest > 0 ? map_rows(tensor, box_rows, rest) : TensorMap{}};
}

TensorMap map_cache(const Array& cache, int box_rows) {
  const Rows rows = cache.as_rows();
  return encode(rows.data, {.type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                            .swizzle = CU_TENSOR_MAP_SWIZZLE_128B,
                            .extents = {halves_of(cache), cache.rows, cache.heads, cache.batch},
                            .strides = {rows.row_stride, rows.head_stride, rows.batch_stride},
                            .box = {kPanelColumns, box_rows, 1, 1}});
}

Array bias_rows(const Problem& problem, const rules::Broadcast& staged) {
  Array bias = array_of(problem, staged);
  if (bias.rows == 1) bias.rows = problem.queries;
  return bias;
}

TensorMap record_map(void* records, int count, int record_bytes) {
  return encode(records, {.type = CU_TENSOR_MAP_DATA_TYPE_UINT64,
                          .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE,
                          .extents = {record_bytes / 8, count, 1, 1},
                          .strides = {record_bytes, 0, 0},
                          .box = {record_bytes / 8, 1, 1, 1}});
}

}  // namespace ioattn::cuda::sm90
