// The start of every call's validation: q, and the tensors whose shapes follow from it.
#pragma once

#include "api/argument.h"
#include "ioattn/options.h"

namespace ioattn {

class Queries {
 public:
  /// Sets the problem's device, dtype and the extents that q has.
  /// A forward pass gives its `out`, with which q may have 8 bits.
  Queries(const ConstTensor& queries, bool is_packed, const Tensor* out = nullptr);

  /// Sets the problem's KV heads.
  void take_heads(const Argument& keys);

  /// Completes the problem, but for the values' dim.
  void take_options(const Options& options, std::span<const Tensor> dcaptured = {});

  /// The scale, if one is given, of the tensor `owner`, which has this dtype.
  rules::Broadcast take_scale(const char* name, const ConstTensor& tensor, const char* owner,
                              DType dtype);

  [[nodiscard]] Argument rows(const char* name, const ConstTensor& tensor) const;
  [[nodiscard]] Argument per_query(const char* name, const ConstTensor& tensor, int columns) const;
  [[nodiscard]] Argument statistic(const char* name, const ConstTensor& tensor) const;

  View read(const Argument& argument) { return memory_.read(argument); }
  View write(const Argument& argument) { return memory_.write(argument); }

  Memory& memory() { return memory_; }

  bool packed;
  Argument q;
  Problem problem;

 private:
  Memory memory_;
};

}  // namespace ioattn
