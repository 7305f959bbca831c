#include "api/functions.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace ioattn {
namespace {

/// The elements that the tensor's strides step over.
Dims strides_of(const ConstTensor& tensor) {
  return tensor.strides.empty() ? contiguous_strides(tensor.shape) : tensor.strides;
}

void expect_at_most(std::size_t count, int most, const char* things) {
  if (count <= static_cast<std::size_t>(most)) return;
  throw std::invalid_argument("has " + std::to_string(count) + " " + things + "; at most " +
                              std::to_string(most) + " are allowed");
}

void expect_readable(const ConstTensor& tensor, const Problem& problem) {
  const auto reject = [&](const std::string& complaint) {
    throw std::invalid_argument("captures a tensor of shape " + to_string(tensor.shape) + " that " +
                                complaint);
  };
  if (tensor.device != problem.device)
    reject("is on device " + to_string(tensor.device) + "; it must be on q's, " +
           to_string(problem.device));
  if (tensor.dtype == DType::float8_e4m3)
    reject("has dtype float8_e4m3, which a function cannot read");
  if (tensor.dtype == DType::float64 && problem.dtype != DType::float64)
    reject("has dtype float64, in which only a call on float64 inputs computes");
  if (std::ranges::any_of(tensor.shape, [](i64 extent) { return extent < 1; }))
    reject("has no element to read");
  if (strides_of(tensor).size() != tensor.shape.size())
    reject("has strides " + to_string(tensor.strides));
  if (tensor.data == nullptr ||
      reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0)
    reject("has data that is null, or is not aligned to its elements");
}

std::vector<u64> words_of(const Function& function) {
  std::vector<u64> words;
  words.reserve(function.tensors.size() + function.integers.size() + function.reals.size());
  for (const ConstTensor& tensor : function.tensors)
    words.push_back(std::bit_cast<u64>(tensor.data));
  for (const i64 integer : function.integers) words.push_back(integer);
  for (const double real : function.reals) words.push_back(std::bit_cast<u64>(real));
  for (const ConstTensor& tensor : function.tensors) {
    const Dims strides = strides_of(tensor);
    const Dims contiguous = contiguous_strides(tensor.shape);
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      for (const i64 word : {tensor.shape[axis], strides[axis], contiguous[axis]})
        words.push_back(word);
    }
  }
  return words;
}

std::shared_ptr<const program::BoundFunction> bind_function(const char* name,
                                                            const Function& function, bool is_mask,
                                                            std::span<const Tensor> gradients,
                                                            const Problem& problem) {
  if (!function.given()) return nullptr;
  try {
    expect_at_most(std::ranges::count(function.code, ';'), Function::kMaxOperations, "operations");
    expect_at_most(function.integers.size() + function.reals.size(), Function::kMaxNumbers,
                   "numbers");
    expect_at_most(function.tensors.size(), Function::kMaxTensors, "captured tensors");
    program::Signature signature = {.code = function.code,
                                    .is_mask = is_mask,
                                    .integers = static_cast<int>(function.integers.size()),
                                    .reals = static_cast<int>(function.reals.size())};
    for (const ConstTensor& tensor : function.tensors) {
      expect_readable(tensor, problem);
      const bool learned = !gradients.empty() && gradients[signature.tensors.size()].given();
      signature.tensors.push_back({tensor.dtype, static_cast<int>(tensor.shape.size()), learned});
    }
    return std::make_shared<const program::BoundFunction>(program::BoundFunction{
        &program::Analysis::of(signature), words_of(function), problem.dtype == DType::float64});
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(name + std::string(" ") + error.what());
  }
}

}  // namespace

void apply_functions(const Options& options, std::span<const Tensor> gradients, Problem& problem) {
  if (!gradients.empty() && gradients.size() != options.score_mod.tensors.size()) {
    throw std::invalid_argument("dcaptured has " + std::to_string(gradients.size()) +
                                " tensors; score_mod captures " +
                                std::to_string(options.score_mod.tensors.size()));
  }
  problem.score_mod = bind_function("score_mod", options.score_mod, false, gradients, problem);
  problem.mask_mod = bind_function("mask_mod", options.mask_mod, true, {}, problem);
}

std::vector<CapturedGradient> captured_gradients(const Function& function,
                                                 std::span<const Tensor> gradients,
                                                 Memory& memory) {
  std::vector<CapturedGradient> given;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    const Tensor& gradient = gradients[i];
    const ConstTensor& tensor = function.tensors[i];
    if (!gradient.given()) continue;
    const bool is_real = tensor.dtype <= DType::float64;
    if (!is_real || gradient.dtype != tensor.dtype || gradient.shape != tensor.shape ||
        gradient.device != tensor.device ||
        strides_of(gradient) != contiguous_strides(tensor.shape)) {
      throw std::invalid_argument(
          "dcaptured[" + std::to_string(i) +
          "] must be contiguous, with the floating-point dtype, the shape and "
          "the device of the tensor that score_mod captures");
    }
    i64 elements = 1;
    for (const i64 extent : tensor.shape) elements *= extent;
    const ConstTensor flat = {gradient.data, gradient.dtype, {elements}, {}, gradient.device};
    memory.write(Argument("dcaptured", flat, axes::kVector));
    given.push_back({static_cast<int>(i), gradient.data, gradient.dtype, elements});
  }
  return given;
}

}  // namespace ioattn
