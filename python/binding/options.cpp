#include "options.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace ioattn::python {
namespace {

namespace nb = nanobind;

Anchor anchor_named(std::string_view name) {
  if (name == "end") return Anchor::end();
  if (name == "length") return Anchor::length();
  throw std::invalid_argument("anchor is unknown: " + std::string(name));
}

/// One entry of the dict. Each read() stores the value if the entry has that name.
class Entry {
 public:
  Entry(const Exchange& torch, nb::handle name, nb::handle value)
      : torch_(torch), name_(nb::cast<std::string_view>(name)), value_(value) {}

  [[nodiscard]] std::string_view name() const { return name_; }

  template <class T>
  bool read(std::string_view name, T& option) const {
    if (name == name_) option = nb::cast<T>(value_);
    return name == name_;
  }

  template <class T>
  bool read(std::string_view name, std::optional<T>& option) const {
    if (name == name_) option = nb::cast<T>(value_);
    return name == name_;
  }

  /// `dtypes` is what an error asks for.
  bool read(const char* name, ConstTensor& option, const char* dtypes) const {
    if (name == name_) option = torch_.view(name, value_, dtypes);
    return name == name_;
  }

  bool read_anchor(Anchor& anchor) const {
    if (name_ == "anchor") anchor = Anchor::at(nb::cast<std::int64_t>(value_));
    if (name_ == "anchor_name") anchor = anchor_named(nb::cast<std::string_view>(value_));
    return name_.starts_with("anchor");
  }

  bool read_block_mask(BlockMask& mask) const {
    BlockLayout& layout = mask.layout;
    if (name_ == "blocks") layout.blocks = torch_.view("block_mask", value_, "bool");
    if (name_ == "prepared") mask.prepared = torch_.workspace(value_);
    return name_ == "blocks" || name_ == "prepared" || read("query_block", layout.query_block) ||
           read("key_block", layout.key_block) || read("sparse_shape", layout.sparse_shape);
  }

  bool read_full_blocks(BlockMask& mask) const {
    if (name_ == "full_prepared") mask.prepared = torch_.workspace(value_);
    return name_ == "full_prepared" || read("full_blocks", mask.layout.blocks, "bool");
  }

  /// The function called "score_mod" has the entries "score_mod_integers", "score_mod_reals", and
  /// "score_mod_0" and on for its tensors.
  bool read_function(const char* name, Function& function) const {
    if (!name_.starts_with(name)) return false;
    const std::string_view part = name_.substr(std::string_view(name).size());
    if (part.empty()) {
      function.code = nb::cast<std::string>(value_);
    } else if (part == "_integers") {
      function.integers = nb::cast<std::vector<std::int64_t>>(value_);
    } else if (part == "_reals") {
      function.reals = nb::cast<std::vector<double>>(value_);
    } else {
      const std::size_t number = part.back() - '0';
      if (function.tensors.size() <= number) function.tensors.resize(number + 1);
      function.tensors[number] = torch_.view(name, value_, kCaptured);
    }
    return true;
  }

 private:
  const Exchange& torch_;
  std::string_view name_;
  nb::handle value_;
};

bool read_scalar(const Entry& entry, CallOptions& o) {
  return entry.read("causal", o.causal) || entry.read("scale", o.scale) ||
         entry.read("heads_first", o.heads_first) ||
         entry.read("out_heads_first", o.out_heads_first) || entry.read_anchor(o.anchor) ||
         entry.read("left", o.window.left) || entry.read("right", o.window.right) ||
         entry.read("dropout_p", o.dropout_p) || entry.read("softcap", o.softcap) ||
         entry.read("deterministic", o.deterministic) || entry.read("allow_tf32", o.allow_tf32) ||
         entry.read("batch_invariant", o.batch_invariant) || entry.read("allow_fp8", o.allow_fp8);
}

bool read_tensor(const Entry& entry, CallOptions& o) {
  return entry.read("mask", o.mask, "bool") || entry.read("bias", o.bias, kNumbers) ||
         entry.read("sinks", o.sinks, kNumbers) ||
         entry.read("alibi_slopes", o.alibi_slopes, kNumbers) ||
         entry.read("dropout_seed", o.dropout_seed, "int64") ||
         entry.read("kv_lengths", o.kv_lengths, kIntegers) ||
         entry.read("cu_seqlens_q", o.cu_seqlens_q, kIntegers) ||
         entry.read("cu_seqlens_k", o.cu_seqlens_k, kIntegers) ||
         entry.read("q_scale", o.q_scale, "float32") ||
         entry.read("k_scale", o.k_scale, "float32") || entry.read("v_scale", o.v_scale, "float32");
}

}  // namespace

CallOptions options_of(const Exchange& torch, const nb::dict& given) {
  CallOptions options;
  for (const auto& [name, value] : given) {
    const Entry entry(torch, name, value);
    if (read_scalar(entry, options) || read_tensor(entry, options) ||
        entry.read_block_mask(options.block_mask) || entry.read_full_blocks(options.full_blocks) ||
        entry.read_function("score_mod", options.score_mod) ||
        entry.read_function("mask_mod", options.mask_mod) || entry.name() == "return_max") {
      continue;
    }
    throw std::logic_error("the binding does not know the option " + std::string(entry.name()));
  }
  options.full_blocks.layout.query_block = options.block_mask.layout.query_block;
  options.full_blocks.layout.key_block = options.block_mask.layout.key_block;
  return options;
}

}  // namespace ioattn::python
