// Forward-mode differentiation, and second derivatives. Both run in linear memory.
#pragma once

#include <cstddef>
#include <optional>

#include "ioattn/options.h"
#include "ioattn/plan.h"

namespace ioattn {

/// A direction in which a call's inputs change. Each tangent has the shape and dtype of its tensor,
/// and strides of 0 spell zeros cheaply. The tensors that score_mod captures stay as they are.
struct Tangents {
  ConstTensor q = {};
  ConstTensor k = {};
  ConstTensor v = {};
  ConstTensor bias = {};   ///< optional
  ConstTensor sinks = {};  ///< optional
  /// What tangent() gives for the five above. Only second derivatives need these two.
  ConstTensor out = {};
  ConstTensor lse = {};
};

struct TangentTensors {
  /// These six are those of a forward pass with the same options. lse_rest is optional.
  ConstTensor q = {};
  ConstTensor k = {};
  ConstTensor v = {};
  ConstTensor out = {};
  ConstTensor lse = {};
  ConstTensor lse_rest = {};
  Tangents along = {};
  /// With it, the results are second derivatives: along the first direction, and then this one.
  std::optional<Tangents> then_along = std::nullopt;
  Tensor out_tangent = {};
  Tensor lse_tangent = {};
};

Plan plan(const TangentTensors& tensors, const Options& options = {});
std::size_t workspace_size(const TangentTensors& tensors, const Options& options = {});

/// The derivatives of the output and the LSE along a direction, which are Jacobian-vector products.
/// Both are 0 for a query that sees neither a key nor a sink. For Hessian-vector products, see
/// BackwardTensors::along.
void tangent(const TangentTensors& tensors, const Options& options, Workspace workspace,
             Stream stream = nullptr);

}  // namespace ioattn
