#include "c_api/reader.h"

#include <limits>
#include <stdexcept>
#include <string>

#include "c_api/pointers.h"

namespace ioattn::c_api {
namespace {

std::string entry_name(const char* list, std::size_t index) {
  return list + ("[" + std::to_string(index)) + "]";
}

std::int64_t block_size_of(std::int64_t given) {
  return given == 0 ? BlockLayout().query_block : given;
}

Anchor anchor_of(const ioattn_options& options) {
  if (options.anchor == IOATTN_ANCHOR_AT) return Anchor::at(options.anchor_position);
  if (options.anchor_position != 0)
    throw std::invalid_argument("anchor_position is set, but anchor is not IOATTN_ANCHOR_AT");
  if (options.anchor == IOATTN_ANCHOR_DEFAULT) return {};
  if (options.anchor == IOATTN_ANCHOR_END) return Anchor::end();
  if (options.anchor == IOATTN_ANCHOR_LENGTH) return Anchor::length();
  throw std::invalid_argument("anchor is " + std::to_string(options.anchor) +
                              "; it must be one of the IOATTN_ANCHOR constants");
}

}  // namespace

ForwardTensors Reader::read(const ioattn_forward_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.q = tensor("q", t.q),
          .k = tensor("k", t.k),
          .v = tensor("v", t.v),
          .out = tensor("out", t.out),
          .lse = optional("lse", t.lse),
          .lse_rest = optional("lse_rest", t.lse_rest),
          .max_scores = optional("max_scores", t.max_scores),
          .q_scale = optional("q_scale", t.q_scale, "float32"),
          .k_scale = optional("k_scale", t.k_scale, "float32"),
          .v_scale = optional("v_scale", t.v_scale, "float32")};
}

BackwardTensors Reader::read(const ioattn_backward_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.q = tensor("q", t.q),
          .k = tensor("k", t.k),
          .v = tensor("v", t.v),
          .out = tensor("out", t.out),
          .lse = tensor("lse", t.lse),
          .dout = tensor("dout", t.dout),
          .dlse = optional("dlse", t.dlse),
          .dq = tensor("dq", t.dq),
          .dk = tensor("dk", t.dk),
          .dv = tensor("dv", t.dv),
          .lse_rest = optional("lse_rest", t.lse_rest),
          .dbias = optional("dbias", t.dbias),
          .dsinks = optional("dsinks", t.dsinks),
          .dcaptured = gradients("dcaptured", t.dcaptured, t.num_dcaptured),
          .along = read(t.along)};
}

TangentTensors Reader::read(const ioattn_tangent_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.q = tensor("q", t.q),
          .k = tensor("k", t.k),
          .v = tensor("v", t.v),
          .out = tensor("out", t.out),
          .lse = tensor("lse", t.lse),
          .lse_rest = optional("lse_rest", t.lse_rest),
          .along = *read(&required("along", t.along)),
          .then_along = read(t.then_along),
          .out_tangent = tensor("out_tangent", t.out_tangent),
          .lse_tangent = tensor("lse_tangent", t.lse_tangent)};
}

CacheTensors Reader::read(const ioattn_cache_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.q = tensor("q", t.q),
          .k_cache = tensor("k_cache", t.k_cache, kCached),
          .v_cache = tensor("v_cache", t.v_cache, kCached),
          .cache_lengths = tensor("cache_lengths", t.cache_lengths, kIntegers),
          .out = tensor("out", t.out),
          .lse = optional("lse", t.lse),
          .new_k = optional("new_k", t.new_k, "q's"),
          .new_v = optional("new_v", t.new_v, "q's"),
          .page_table = optional("page_table", t.page_table, kIntegers),
          .cache_rows = optional("cache_rows", t.cache_rows, kIntegers),
          .cache_starts = optional("cache_starts", t.cache_starts, kIntegers),
          .rotary = read(t.rotary),
          .k_scale = optional("k_scale", t.k_scale, "float32"),
          .v_scale = optional("v_scale", t.v_scale, "float32"),
          .max_scores = optional("max_scores", t.max_scores),
          .draft_mask = optional("draft_mask", t.draft_mask, "bool"),
          .shared_prefix = t.shared_prefix,
          .shared_prefix_tensor = optional("shared_prefix", t.shared_prefix_tensor, kIntegers),
          .q_scale = optional("q_scale", t.q_scale, "float32")};
}

MergeTensors Reader::read(const ioattn_merge_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.outs = parts("outs", t.outs, t.num_parts),
          .lses = parts("lses", t.lses, t.num_parts),
          .out = tensor("out", t.out),
          .lse = tensor("lse", t.lse)};
}

MergeBackwardTensors Reader::read(const ioattn_merge_backward_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.outs = parts("outs", t.outs, t.num_parts),
          .lses = parts("lses", t.lses, t.num_parts),
          .dout = tensor("dout", t.dout),
          .dlse = optional("dlse", t.dlse),
          .douts = gradients("douts", t.douts, t.num_parts),
          .dlses = gradients("dlses", t.dlses, t.num_parts)};
}

ClassifyTensors Reader::read(const ioattn_classify_tensors* given) {
  const auto t = read_struct("tensors", given);
  return {.any = tensor("any", t.any, "bool"),
          .all = tensor("all", t.all, "bool"),
          .queries = t.queries,
          .keys = t.keys,
          .query_block = block_size_of(t.query_block),
          .key_block = block_size_of(t.key_block)};
}

Options Reader::read(const ioattn_options* given) {
  if (given == nullptr) return {};
  const auto o = read_struct("options", given);
  return {.scale = optional_of(o.scale),
          .causal = o.causal != 0,
          .anchor = anchor_of(o),
          .deterministic = o.deterministic != 0,
          .dropout_p = o.dropout_p,
          .dropout_seed = optional("dropout_seed", o.dropout_seed, "int64"),
          .kv_lengths = optional("kv_lengths", o.kv_lengths, kIntegers),
          .cu_seqlens_q = optional("cu_seqlens_q", o.cu_seqlens_q, kIntegers),
          .cu_seqlens_k = optional("cu_seqlens_k", o.cu_seqlens_k, kIntegers),
          .block_mask = read(o.block_mask, "block_mask"),
          .window = {.left = optional_of(o.window_left), .right = optional_of(o.window_right)},
          .mask = optional("mask", o.mask, "bool"),
          .bias = optional("bias", o.bias, kNumbers),
          .alibi_slopes = optional("alibi_slopes", o.alibi_slopes, kNumbers),
          .sinks = optional("sinks", o.sinks, kNumbers),
          .softcap = optional_of(o.softcap),
          .allow_tf32 = o.allow_tf32 != 0,
          .batch_invariant = o.batch_invariant != 0,
          .score_mod = read(o.score_mod, "score_mod"),
          .mask_mod = read(o.mask_mod, "mask_mod"),
          .full_blocks = read(o.full_blocks, "full_blocks"),
          .allow_fp8 = o.allow_fp8 != 0};
}

Function Reader::read(const ioattn_function* given, const char* name) {
  if (given == nullptr) return {};
  const auto f = read_struct(name, given);
  try {
    // Without code, the function would count as not given, and be ignored.
    if (required("code", f.code) == '\0') throw std::invalid_argument("code is empty");
    const auto integers = array_of("integers", f.integers, f.num_integers);
    const auto reals = array_of("reals", f.reals, f.num_reals);
    return {.code = f.code,
            .integers = {integers.begin(), integers.end()},
            .reals = {reals.begin(), reals.end()},
            .tensors = inputs("tensors", f.tensors, f.num_tensors, kCaptured)};
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(name + std::string(".") + error.what());
  }
}

BlockMask Reader::read(const ioattn_block_mask* given, const char* name) {
  if (given == nullptr) return {};
  const auto m = read_struct(name, given);
  if (m.blocks == nullptr) throw std::invalid_argument(name + std::string(".blocks is null"));
  BlockMask mask = {.layout = {.blocks = tensor(name, m.blocks, "bool"),
                               .query_block = block_size_of(m.query_block),
                               .key_block = block_size_of(m.key_block)},
                    .prepared = {.data = m.prepared, .bytes = m.prepared_bytes}};
  if (m.sparse_shape != nullptr) mask.layout.sparse_shape = {m.sparse_shape[0], m.sparse_shape[1]};
  if (shapes_only_ && m.prepared == nullptr)
    mask.prepared = {.data = stand_in(), .bytes = std::numeric_limits<std::size_t>::max()};
  return mask;
}

std::optional<Tangents> Reader::read(const ioattn_tangents* given) {
  if (given == nullptr) return std::nullopt;
  const auto t = read_struct("along", given);
  return Tangents{.q = tensor("q's tangent", t.q),
                  .k = tensor("k's tangent", t.k),
                  .v = tensor("v's tangent", t.v),
                  .bias = optional("bias's tangent", t.bias, kNumbers),
                  .sinks = optional("sinks' tangent", t.sinks, kNumbers),
                  .out = optional("out's tangent", t.out),
                  .lse = optional("lse's tangent", t.lse)};
}

Rotary Reader::read(const ioattn_rotary* given) {
  if (given == nullptr) return {};
  const auto r = read_struct("rotary", given);
  return {.cos = tensor("rotary.cos", r.cos, kNumbers),
          .sin = tensor("rotary.sin", r.sin, kNumbers),
          .interleaved = r.interleaved != 0,
          .same_query_position = r.same_query_position != 0};
}

Tensor Reader::tensor(const char* name, const ioattn_tensor* given, const char* dtypes) {
  ioattn_tensor described = required(name, given);
  if (shapes_only_ && described.data == nullptr) described.data = stand_in();
  return from_dlpack(name, described, dtypes);
}

Tensor Reader::optional(const char* name, const ioattn_tensor* given, const char* dtypes) {
  return given == nullptr ? Tensor() : tensor(name, given, dtypes);
}

std::vector<ConstTensor> Reader::inputs(const char* name, List given, std::size_t count,
                                        const char* dtypes) {
  std::vector<ConstTensor> views;
  for (const ioattn_tensor* entry : array_of(name, given, count))
    views.emplace_back(tensor(entry_name(name, views.size()).c_str(), entry, dtypes));
  return views;
}

std::span<const ConstTensor> Reader::parts(const char* name, List given, std::size_t count) {
  return parts_.emplace_front(inputs(name, given, count, kFloats));
}

std::span<const Tensor> Reader::gradients(const char* name, List given, std::size_t count) {
  if (count == 0) {
    // A list whose count was forgotten would leave its gradients unwritten.
    if (given == nullptr) return {};
    throw std::invalid_argument(name + std::string(" is given, but its count is 0"));
  }
  std::vector<Tensor>& views = gradients_.emplace_front();
  for (const ioattn_tensor* entry : array_of(name, given, count))
    views.push_back(optional(entry_name(name, views.size()).c_str(), entry));
  return views;
}

void* Reader::stand_in() {
  // They lie above a process's memory and below the arena's placeholders, and are too far apart for
  // a byte offset to lead from one to another.
  constexpr std::uintptr_t kFirst = std::uintptr_t{1} << 56;
  constexpr std::uintptr_t kSpacing = std::uintptr_t{1} << 40;
  return reinterpret_cast<void*>(kFirst + kSpacing * stand_ins_++);
}

}  // namespace ioattn::c_api
