// Restates the C++ interface's arguments as C's, so that one call can be made through both.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ioattn/c_api.h"
#include "ioattn/ioattn.h"

namespace ioattn::testing {

/// Its results point to memory that it keeps, and may be changed.
class Translator {
 public:
  /// With `shapes_only` no address is passed on, but for its distance from a multiple of 16.
  explicit Translator(bool shapes_only = false) : shapes_only_(shapes_only) {}

  /// Whatever is not given becomes null.
  ioattn_tensor* operator()(const ConstTensor& tensor);
  ioattn_block_mask* operator()(const BlockMask& mask);
  ioattn_function* operator()(const Function& function);
  ioattn_rotary* operator()(const Rotary& rotary);
  ioattn_options* operator()(const Options& options);
  ioattn_forward_tensors* operator()(const ForwardTensors& tensors);
  ioattn_backward_tensors* operator()(const BackwardTensors& tensors);
  ioattn_tangents* operator()(const std::optional<Tangents>& along);
  ioattn_tangent_tensors* operator()(const TangentTensors& tensors);
  ioattn_cache_tensors* operator()(const CacheTensors& tensors);
  ioattn_merge_tensors* operator()(const MergeTensors& tensors);
  ioattn_merge_backward_tensors* operator()(const MergeBackwardTensors& tensors);
  ioattn_classify_tensors* operator()(const ClassifyTensors& tensors);

 private:
  template <class T>
  T* keep(T value) {
    const auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return kept.get();
  }

  template <class Struct>
  Struct* sized(Struct value) {
    value.struct_size = sizeof(Struct);
    return keep(value);
  }

  template <class T>
  const T* optional(const std::optional<T>& value) {
    return value ? keep(*value) : nullptr;
  }

  template <class Tensors>
  const ioattn_tensor* const* list(const Tensors& tensors);

  bool shapes_only_;
  std::vector<std::shared_ptr<void>> kept_;
};

/// These give the function that plans each kind of call.
inline auto* planner_of(const ForwardTensors& /*tensors*/) { return ioattn_plan_forward; }
inline auto* planner_of(const BackwardTensors& /*tensors*/) { return ioattn_plan_backward; }
inline auto* planner_of(const TangentTensors& /*tensors*/) { return ioattn_plan_tangent; }
inline auto* planner_of(const CacheTensors& /*tensors*/) { return ioattn_plan_forward_with_cache; }
inline auto* planner_of(const MergeTensors& /*tensors*/) { return ioattn_plan_merge; }
inline auto* planner_of(const MergeBackwardTensors& /*tensors*/) {
  return ioattn_plan_merge_backward;
}
inline auto* planner_of(const ClassifyTensors& /*tensors*/) { return ioattn_plan_classify_blocks; }

using CPlan = std::unique_ptr<ioattn_plan, decltype(&ioattn_plan_destroy)>;

/// Throws with the library's message unless the status is IOATTN_OK.
void check_status(ioattn_status status);

/// Plans a call through C. The structs that it passes are gone once it has returned.
template <class Tensors, class... Rest>
CPlan c_plan(ioattn_planning planning, const Tensors& tensors, const Rest&... rest) {
  planning.struct_size = sizeof(planning);
  Translator to_c(planning.shapes_only != 0);
  ioattn_plan* made = nullptr;
  check_status(planner_of(tensors)(to_c(tensors), to_c(rest)..., &planning, &made));
  return {made, ioattn_plan_destroy};
}

std::size_t c_workspace_size(const CPlan& plan);

/// Runs a plan on a guarded workspace of just the size that it asks for.
void c_run(const CPlan& plan, Device device = {});

/// It succeeds if the call failed with `expected`, and the message holds `phrase`.
::testing::AssertionResult failed_with(ioattn_status status, const std::string& phrase,
                                       ioattn_status expected = IOATTN_INVALID_ARGUMENT);

}  // namespace ioattn::testing
