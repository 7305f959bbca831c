#include "c_api/translator.h"

#include <map>
#include <stdexcept>

#include "support/buffer.h"

namespace ioattn::testing {

template <class Tensors>
const ioattn_tensor* const* Translator::list(const Tensors& tensors) {
  std::vector<const ioattn_tensor*> entries;
  entries.reserve(tensors.size());
  for (const auto& tensor : tensors) entries.push_back((*this)(tensor));
  return entries.empty() ? nullptr : keep(entries)->data();
}

ioattn_tensor* Translator::operator()(const ConstTensor& tensor) {
  if (!tensor.given()) return nullptr;
  // The numbers are DLPack's own, so that a wrong constant in c_api.h would show.
  const std::map<DType, std::uint8_t> codes = {
      {DType::float16, 2}, {DType::bfloat16, 4}, {DType::float32, 2}, {DType::float64, 2},
      {DType::boolean, 6}, {DType::int32, 0},    {DType::int64, 0},   {DType::float8_e4m3, 10}};
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  const std::uintptr_t offset = address % 16;
  return keep(ioattn_tensor{
      .data = shapes_only_ ? nullptr : reinterpret_cast<void*>(address - offset),
      .device = {tensor.device.type == DeviceType::cpu ? 1 : 2, tensor.device.index},
      .ndim = static_cast<std::int32_t>(tensor.shape.size()),
      .dtype = {codes.at(tensor.dtype), static_cast<std::uint8_t>(8 * size_of(tensor.dtype)), 1},
      .shape = tensor.shape.empty() ? nullptr : &(*keep(tensor.shape))[0],
      .strides = tensor.strides.empty() ? nullptr : &(*keep(tensor.strides))[0],
      .byte_offset = offset});
}

ioattn_block_mask* Translator::operator()(const BlockMask& mask) {
  const BlockLayout& layout = mask.layout;
  if (!layout.blocks.given()) return nullptr;
  return sized(ioattn_block_mask{
      .blocks = (*this)(layout.blocks),
      .query_block = layout.query_block,
      .key_block = layout.key_block,
      .sparse_shape = layout.sparse_shape ? keep(*layout.sparse_shape)->data() : nullptr,
      .prepared = shapes_only_ ? nullptr : mask.prepared.data,
      .prepared_bytes = shapes_only_ ? 0 : mask.prepared.bytes});
}

ioattn_function* Translator::operator()(const Function& function) {
  if (!function.given()) return nullptr;
  const Function& kept = *keep(function);
  return sized(ioattn_function{.code = kept.code.c_str(),
                               .integers = kept.integers.data(),
                               .num_integers = kept.integers.size(),
                               .reals = kept.reals.data(),
                               .num_reals = kept.reals.size(),
                               .tensors = list(kept.tensors),
                               .num_tensors = kept.tensors.size()});
}

ioattn_rotary* Translator::operator()(const Rotary& rotary) {
  if (!rotary.cos.given()) return nullptr;
  return sized(ioattn_rotary{.cos = (*this)(rotary.cos),
                             .sin = (*this)(rotary.sin),
                             .interleaved = rotary.interleaved,
                             .same_query_position = rotary.same_query_position});
}

ioattn_options* Translator::operator()(const Options& options) {
  Translator& to_c = *this;
  const Anchor anchor = options.anchor;
  return sized(ioattn_options{.scale = optional(options.scale),
                              .causal = options.causal,
                              .anchor = anchor.position()            ? IOATTN_ANCHOR_AT
                                        : anchor == Anchor::end()    ? IOATTN_ANCHOR_END
                                        : anchor == Anchor::length() ? IOATTN_ANCHOR_LENGTH
                                                                     : IOATTN_ANCHOR_DEFAULT,
                              .anchor_position = anchor.position().value_or(0),
                              .window_left = optional(options.window.left),
                              .window_right = optional(options.window.right),
                              .softcap = optional(options.softcap),
                              .dropout_p = options.dropout_p,
                              .dropout_seed = to_c(options.dropout_seed),
                              .kv_lengths = to_c(options.kv_lengths),
                              .cu_seqlens_q = to_c(options.cu_seqlens_q),
                              .cu_seqlens_k = to_c(options.cu_seqlens_k),
                              .mask = to_c(options.mask),
                              .bias = to_c(options.bias),
                              .alibi_slopes = to_c(options.alibi_slopes),
                              .sinks = to_c(options.sinks),
                              .block_mask = to_c(options.block_mask),
                              .score_mod = to_c(options.score_mod),
                              .mask_mod = to_c(options.mask_mod),
                              .full_blocks = to_c(options.full_blocks),
                              .deterministic = options.deterministic,
                              .allow_tf32 = options.allow_tf32,
                              .batch_invariant = options.batch_invariant,
                              .allow_fp8 = options.allow_fp8});
}

ioattn_forward_tensors* Translator::operator()(const ForwardTensors& tensors) {
  Translator& to_c = *this;
  return sized(ioattn_forward_tensors{.q = to_c(tensors.q),
                                      .k = to_c(tensors.k),
                                      .v = to_c(tensors.v),
                                      .out = to_c(tensors.out),
                                      .lse = to_c(tensors.lse),
                                      .lse_rest = to_c(tensors.lse_rest),
                                      .max_scores = to_c(tensors.max_scores),
                                      .q_scale = to_c(tensors.q_scale),
                                      .k_scale = to_c(tensors.k_scale),
                                      .v_scale = to_c(tensors.v_scale)});
}

ioattn_backward_tensors* Translator::operator()(const BackwardTensors& tensors) {
  Translator& to_c = *this;
  return sized(ioattn_backward_tensors{.q = to_c(tensors.q),
                                       .k = to_c(tensors.k),
                                       .v = to_c(tensors.v),
                                       .out = to_c(tensors.out),
                                       .lse = to_c(tensors.lse),
                                       .dout = to_c(tensors.dout),
                                       .dq = to_c(tensors.dq),
                                       .dk = to_c(tensors.dk),
                                       .dv = to_c(tensors.dv),
                                       .lse_rest = to_c(tensors.lse_rest),
                                       .dlse = to_c(tensors.dlse),
                                       .dbias = to_c(tensors.dbias),
                                       .dsinks = to_c(tensors.dsinks),
                                       .dcaptured = list(tensors.dcaptured),
                                       .num_dcaptured = tensors.dcaptured.size(),
                                       .along = to_c(tensors.along)});
}

ioattn_tangents* Translator::operator()(const std::optional<Tangents>& along) {
  if (!along) return nullptr;
  Translator& to_c = *this;
  return sized(ioattn_tangents{.q = to_c(along->q),
                               .k = to_c(along->k),
                               .v = to_c(along->v),
                               .bias = to_c(along->bias),
                               .sinks = to_c(along->sinks),
                               .out = to_c(along->out),
                               .lse = to_c(along->lse)});
}

ioattn_tangent_tensors* Translator::operator()(const TangentTensors& tensors) {
  Translator& to_c = *this;
  return sized(ioattn_tangent_tensors{.q = to_c(tensors.q),
                                      .k = to_c(tensors.k),
                                      .v = to_c(tensors.v),
                                      .out = to_c(tensors.out),
                                      .lse = to_c(tensors.lse),
                                      .along = to_c(std::optional(tensors.along)),
                                      .out_tangent = to_c(tensors.out_tangent),
                                      .lse_tangent = to_c(tensors.lse_tangent),
                                      .lse_rest = to_c(tensors.lse_rest),
                                      .then_along = to_c(tensors.then_along)});
}

ioattn_cache_tensors* Translator::operator()(const CacheTensors& tensors) {
  Translator& to_c = *this;
  return sized(ioattn_cache_tensors{.q = to_c(tensors.q),
                                    .k_cache = to_c(tensors.k_cache),
                                    .v_cache = to_c(tensors.v_cache),
                                    .cache_lengths = to_c(tensors.cache_lengths),
                                    .out = to_c(tensors.out),
                                    .lse = to_c(tensors.lse),
                                    .max_scores = to_c(tensors.max_scores),
                                    .new_k = to_c(tensors.new_k),
                                    .new_v = to_c(tensors.new_v),
                                    .page_table = to_c(tensors.page_table),
                                    .cache_rows = to_c(tensors.cache_rows),
                                    .cache_starts = to_c(tensors.cache_starts),
                                    .rotary = to_c(tensors.rotary),
                                    .k_scale = to_c(tensors.k_scale),
                                    .v_scale = to_c(tensors.v_scale),
                                    .draft_mask = to_c(tensors.draft_mask),
                                    .shared_prefix = tensors.shared_prefix,
                                    .shared_prefix_tensor = to_c(tensors.shared_prefix_tensor),
                                    .q_scale = to_c(tensors.q_scale)});
}

ioattn_merge_tensors* Translator::operator()(const MergeTensors& tensors) {
  return sized(ioattn_merge_tensors{.num_parts = tensors.outs.size(),
                                    .outs = list(tensors.outs),
                                    .lses = list(tensors.lses),
                                    .out = (*this)(tensors.out),
                                    .lse = (*this)(tensors.lse)});
}

ioattn_merge_backward_tensors* Translator::operator()(const MergeBackwardTensors& tensors) {
  return sized(ioattn_merge_backward_tensors{.num_parts = tensors.outs.size(),
                                             .outs = list(tensors.outs),
                                             .lses = list(tensors.lses),
                                             .dout = (*this)(tensors.dout),
                                             .douts = list(tensors.douts),
                                             .dlses = list(tensors.dlses),
                                             .dlse = (*this)(tensors.dlse)});
}

ioattn_classify_tensors* Translator::operator()(const ClassifyTensors& tensors) {
  return sized(ioattn_classify_tensors{.any = (*this)(tensors.any),
                                       .all = (*this)(tensors.all),
                                       .queries = tensors.queries,
                                       .keys = tensors.keys,
                                       .query_block = tensors.query_block,
                                       .key_block = tensors.key_block});
}

void check_status(ioattn_status status) {
  if (status != IOATTN_OK) throw std::runtime_error(ioattn_last_error());
}

std::size_t c_workspace_size(const CPlan& plan) {
  std::size_t bytes = 0;
  check_status(ioattn_plan_workspace_size(plan.get(), &bytes));
  return bytes;
}

void c_run(const CPlan& plan, Device device) {
  const GuardedWorkspace workspace(c_workspace_size(plan), device);
  check_status(ioattn_plan_run(plan.get(), workspace.get().data, workspace.get().bytes, nullptr));
  workspace.expect_guards_intact();
}

::testing::AssertionResult failed_with(ioattn_status status, const std::string& phrase,
                                       ioattn_status expected) {
  const std::string message = ioattn_last_error();
  if (status == expected && message.find(phrase) != std::string::npos)
    return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "the status is " << status << ", after: " << message;
}

}  // namespace ioattn::testing
