#include "ioattn/warmup.h"

#include <algorithm>
#include <initializer_list>

#include "api/backends.h"
#include "api/functions.h"

namespace ioattn {
namespace {

void expect_head_dim(const std::string& name, int dim, int most) {
  if (1 <= dim && dim <= most) return;
  throw std::invalid_argument(name + " is " + std::to_string(dim) + "; it must be from 1 to " +
                              std::to_string(most));
}

void expect_among(const std::string& name, DType dtype, std::initializer_list<DType> allowed,
                  const std::string& requirement) {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  throw std::invalid_argument(name + " is " + to_string(dtype) + "; " + requirement);
}

cuda::ModelFunctions functions_of(const Model& model) {
  const Options options = {.score_mod = model.score_mod, .mask_mod = model.mask_mod};
  const std::vector<ConstTensor>& tensors = model.score_mod.tensors;
  if (!model.learned.empty() && model.learned.size() != tensors.size()) {
    throw std::invalid_argument("learned has " + std::to_string(model.learned.size()) +
                                " entries; score_mod captures " + std::to_string(tensors.size()) +
                                " tensors");
  }
  Problem problem = {.device = model.device, .dtype = model.dtype};
  apply_functions(options, {}, problem);
  cuda::ModelFunctions functions = {problem.score_mod, problem.mask_mod};

  // Planning never looks at a gradient's elements, so each tensor can stand for its own.
  std::vector<Tensor> gradients(model.learned.size());
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!model.learned[i]) continue;
    gradients[i] = {const_cast<void*>(tensors[i].data), tensors[i].dtype, tensors[i].shape};
    functions.dcaptured.push_back({static_cast<int>(i), gradients[i].data, tensors[i].dtype, 1});
  }
  apply_functions(options, gradients, problem);
  functions.learned_score_mod = problem.score_mod;
  return functions;
}

}  // namespace

WarmupCounts warmup(const Model& model) {
  using enum DType;
  expect_among("dtype", model.dtype, {float16, bfloat16, float32, float64},
               "it must be float16, bfloat16, float32 or float64");
  expect_head_dim("dim", model.dim, kMaxKeyDim);
  expect_head_dim("v_dim", model.v_dim.value_or(model.dim), kMaxHeadDim);
  const std::string own = " or the model's dtype, " + to_string(model.dtype);
  expect_among("cache_dtype", model.cache_dtype.value_or(model.dtype), {float8_e4m3, model.dtype},
               "it must be " + to_string(float8_e4m3) + own);
  expect_among("bias", model.bias.value_or(model.dtype), {float32, model.dtype},
               "it must be float32" + own);
  const cuda::ModelFunctions functions = functions_of(model);
  if (on_cpu(model.device)) return {};
  expect_among("dtype", model.dtype, {float16, bfloat16, float32},
               "on a GPU it must be float16, bfloat16 or float32");
  if constexpr (kWithCuda) return cuda::warmup(model, functions);
  return {};
}

void forbid_compiles([[maybe_unused]] bool forbid) {
  if constexpr (kWithCuda) cuda::forbid_compiles(forbid);
}

}  // namespace ioattn
