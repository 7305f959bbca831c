#include "api/queries.h"

#include "api/broadcast.h"
#include "api/functions.h"
#include "api/options.h"

namespace ioattn {

Queries::Queries(const ConstTensor& queries, bool is_packed, const Tensor* out)
    : packed(is_packed), q(rows("q", queries)) {
  problem.device = queries.device;
  problem.dtype = problem.kv_dtype = queries.dtype;
  // An output of 8 bits comes from a caller that knows nothing of scales.
  if (out != nullptr && queries.dtype == DType::float8_e4m3 && out->dtype != queries.dtype) {
    rows("out", *out).expect_dtype({DType::float16, DType::bfloat16});
    problem.dtype = out->dtype;
    problem.q_has_8_bits = true;
  } else {
    q.expect_dtype({DType::float16, DType::bfloat16, DType::float32, DType::float64});
  }
  problem.batch = q.extent(Axis::batch, "batch size");
  problem.queries = q.extent(Axis::row, "length");
  problem.heads = q.extent(Axis::head, "head count");
  problem.dim = q.extent(Axis::column, "head dim", 1, kMaxKeyDim);
  read(q);
}

void Queries::take_heads(const Argument& keys) {
  problem.kv_heads = keys.extent(Axis::head, "head count");
  if (problem.kv_heads * problem.group() == problem.heads) return;
  std::string complaint = "has " + std::to_string(problem.kv_heads) +
                          " heads; that must divide q's " + std::to_string(problem.heads);
  // More heads than keys suggests PyTorch's order of axes, with the heads before the length.
  if (problem.kv_heads > keys.size(Axis::row)) {
    complaint += std::string(". Its axes must be in the order ") + keys.axes().names;
  }
  keys.reject(complaint);
}

void Queries::take_options(const Options& options, std::span<const Tensor> dcaptured) {
  apply_functions(options, dcaptured, problem);
  apply_options(options, problem);
  for (const ConstTensor& tensor : options.score_mod.tensors) memory_.note("score_mod", tensor);
  for (const ConstTensor& tensor : options.mask_mod.tensors) memory_.note("mask_mod", tensor);
  memory_.note("mask", options.mask);
  memory_.note("bias", options.bias);
  memory_.note("alibi_slopes", options.alibi_slopes);
  memory_.note("sinks", options.sinks);
}

rules::Broadcast Queries::take_scale(const char* name, const ConstTensor& tensor, const char* owner,
                                     DType dtype) {
  if (!tensor.given()) return {};
  const Argument scale(name, tensor, axes::kScales);
  if (dtype != DType::float8_e4m3) {
    scale.reject("is given, but " + std::string(owner) + " has dtype " + to_string(dtype) +
                 "; only a tensor of float8_e4m3 has a scale");
  }
  scale.expect_device(problem.device);
  scale.expect_dtype({DType::float32});
  expect_broadcast(scale, Axis::batch, "batch size", problem.sequences.count);
  expect_broadcast(scale, Axis::head, "head count", problem.kv_heads);
  read(scale);
  return broadcast_of(scale);
}

Argument Queries::rows(const char* name, const ConstTensor& tensor) const {
  return {name, tensor, packed ? axes::kPackedRows : axes::kRows};
}

Argument Queries::per_query(const char* name, const ConstTensor& tensor, int columns) const {
  const Problem& p = problem;
  const Argument argument = rows(name, tensor);
  argument.expect({p.batch, p.queries, p.heads, columns}, p.dtype, p.device);
  return argument;
}

Argument Queries::statistic(const char* name, const ConstTensor& tensor) const {
  const Problem& p = problem;
  const Argument argument(name, tensor, packed ? axes::kPackedStatistics : axes::kStatistics);
  argument.expect({p.batch, p.queries, p.heads, 1}, accumulator_of(p.dtype), p.device);
  return argument;
}

}  // namespace ioattn
