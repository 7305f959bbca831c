// Tensor maps, through which TMA reads and writes.
#pragma once

#include "cuda/launch/copy.h"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::sm90 {

/// Returns a map that moves `box_rows` rows of one panel at a time. Staging must have passed the
/// tensor.
MappedTensor map_tensor(const Array& tensor, int box_rows);
TrimmedTensor map_trimmed(const Array& tensor, int box_rows);

/// Its axes are the columns, the slots of a page or row, the heads, and the pages or rows.
TensorMap map_cache(const Array& cache, int box_rows);

/// Returns the staged bias, with a row for each query.
Array bias_rows(const Problem& problem, const rules::Broadcast& staged);

/// Returns a map that moves one record at a time, of at most 2 KB.
TensorMap record_map(void* records, int count, int record_bytes);

}  // namespace ioattn::cuda::sm90
