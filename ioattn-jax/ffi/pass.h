// Runs the forward or the backward pass that a frame describes, through the C interface.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "frame.h"

namespace ioattn::jax {

/// Returns memory on the call's device, which stays valid for the work that the call queues.
using Allocate = std::function<void*(std::size_t bytes)>;

inline void check(ioattn_status status) {
  if (status == IOATTN_OK) return;
  auto code = ffi::ErrorCode::kInternal;
  if (status == IOATTN_INVALID_ARGUMENT) code = ffi::ErrorCode::kInvalidArgument;
  if (status == IOATTN_OUT_OF_MEMORY) code = ffi::ErrorCode::kResourceExhausted;
  throw Failure{ffi::Error(code, std::string("ioattn: ") + ioattn_last_error())};
}

/// This is the frame's score_mod or mask_mod. Its tensors are the buffers `name`_0 and so on.
class Function {
 public:
  Function(const Frame& frame, const std::string& name) : code_(frame.get<std::string_view>(name)) {
    while (const auto* tensor = frame.tensor(name + "_" + std::to_string(tensors_.size()))) {
      gradients_.push_back(frame.tensor("d" + name + "_" + std::to_string(tensors_.size())));
      tensors_.push_back(tensor);
    }
    const auto integers = frame.get<ffi::Span<const int64_t>>(name + "_integers");
    const auto reals = frame.get<ffi::Span<const double>>(name + "_reals");
    function_ = {.struct_size = sizeof(function_),
                 .code = code_.c_str(),
                 .integers = integers.begin(),
                 .num_integers = integers.size(),
                 .reals = reals.begin(),
                 .num_reals = reals.size(),
                 .tensors = tensors_.data(),
                 .num_tensors = tensors_.size()};
  }
  Function(const Function&) = delete;
  Function& operator=(const Function&) = delete;

  /// Returns null if the call has no such function.
  [[nodiscard]] const ioattn_function* get() const { return code_.empty() ? nullptr : &function_; }
  [[nodiscard]] const std::vector<const ioattn_tensor*>& gradients() const { return gradients_; }

 private:
  std::string code_;
  std::vector<const ioattn_tensor*> tensors_;
  std::vector<const ioattn_tensor*> gradients_;
  ioattn_function function_ = {};
};

/// Its `blocks` are null if the call has no block mask.
inline ioattn_block_mask prepare_blocks(const Frame& frame, const Allocate& allocate,
                                        void* stream) {
  ioattn_block_mask mask = {.struct_size = sizeof(mask),
                            .blocks = frame.tensor("block_mask"),
                            .query_block = frame.get<int64_t>("query_block"),
                            .key_block = frame.get<int64_t>("key_block")};
  if (mask.blocks == nullptr) return mask;
  check(ioattn_prepared_size(&mask, &mask.prepared_bytes));
  mask.prepared = allocate(mask.prepared_bytes);
  check(ioattn_prepare(&mask, stream));
  return mask;
}

/// The block mask and the functions are left for the caller to set.
inline ioattn_options plain_options(Frame& frame) {
  return {.struct_size = sizeof(ioattn_options),
          .scale = frame.real("scale"),
          .causal = frame.get<bool>("causal"),
          .anchor = static_cast<int32_t>(frame.get<int64_t>("anchor")),
          .anchor_position = frame.get<int64_t>("anchor_position"),
          .window_left = frame.integer("window_left"),
          .window_right = frame.integer("window_right"),
          .softcap = frame.real("softcap"),
          .dropout_p = frame.get<double>("dropout_p"),
          .dropout_seed = frame.tensor("dropout_seed"),
          .kv_lengths = frame.tensor("kv_lengths"),
          .cu_seqlens_q = frame.tensor("cu_seqlens_q"),
          .cu_seqlens_k = frame.tensor("cu_seqlens_k"),
          .mask = frame.tensor("mask"),
          .bias = frame.tensor("bias"),
          .alibi_slopes = frame.tensor("alibi_slopes"),
          .sinks = frame.tensor("sinks"),
          .deterministic = frame.get<bool>("deterministic"),
          .allow_tf32 = frame.get<bool>("allow_tf32")};
}

inline ioattn_plan* plan_forward(const Frame& frame, const ioattn_options& options) {
  const ioattn_forward_tensors tensors = {.struct_size = sizeof(tensors),
                                          .q = frame.tensor("q"),
                                          .k = frame.tensor("k"),
                                          .v = frame.tensor("v"),
                                          .out = frame.tensor("out"),
                                          .lse = frame.tensor("lse"),
                                          .lse_rest = frame.tensor("lse_rest"),
                                          .max_scores = frame.tensor("max_scores")};
  ioattn_plan* plan = nullptr;
  check(ioattn_plan_forward(&tensors, &options, nullptr, &plan));
  return plan;
}

inline ioattn_plan* plan_backward(const Frame& frame, const ioattn_options& options,
                                  const std::vector<const ioattn_tensor*>& dcaptured) {
  const ioattn_backward_tensors tensors = {
      .struct_size = sizeof(tensors),
      .q = frame.tensor("q"),
      .k = frame.tensor("k"),
      .v = frame.tensor("v"),
      .out = frame.tensor("out"),
      .lse = frame.tensor("lse"),
      .dout = frame.tensor("dout"),
      .dq = frame.tensor("dq"),
      .dk = frame.tensor("dk"),
      .dv = frame.tensor("dv"),
      .lse_rest = frame.tensor("lse_rest"),
      .dbias = frame.tensor("dbias"),
      .dsinks = frame.tensor("dsinks"),
      .dcaptured = dcaptured.empty() ? nullptr : dcaptured.data(),
      .num_dcaptured = dcaptured.size()};
  ioattn_plan* plan = nullptr;
  check(ioattn_plan_backward(&tensors, &options, nullptr, &plan));
  return plan;
}

/// A frame that has `dout` describes the backward pass.
inline void run_pass(Frame& frame, const Allocate& allocate, void* stream) {
  const Function score_mod(frame, "score_mod");
  const Function mask_mod(frame, "mask_mod");
  const ioattn_block_mask blocks = prepare_blocks(frame, allocate, stream);
  ioattn_options options = plain_options(frame);
  options.block_mask = blocks.blocks == nullptr ? nullptr : &blocks;
  options.score_mod = score_mod.get();
  options.mask_mod = mask_mod.get();

  const std::unique_ptr<ioattn_plan, decltype(&ioattn_plan_destroy)> plan(
      frame.tensor("dout") == nullptr ? plan_forward(frame, options)
                                      : plan_backward(frame, options, score_mod.gradients()),
      ioattn_plan_destroy);
  std::size_t bytes = 0;
  check(ioattn_plan_workspace_size(plan.get(), &bytes));
  check(ioattn_plan_run(plan.get(), allocate(bytes), bytes, stream));
}

}  // namespace ioattn::jax
