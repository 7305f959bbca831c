// Reads a call's options from the dict that ioattn._ops.options.Options describes.
#pragma once

#include <nanobind/nanobind.h>

#include "exchange.h"
#include "ioattn/options.h"

namespace ioattn::python {

/// Its tensors are views, which last as long as the dict keeps them.
struct CallOptions : Options {
  bool heads_first = false;      ///< q, k, v and their gradients are (batch, heads, length, dim).
  bool out_heads_first = false;  ///< So are the output and its gradient.
  ConstTensor q_scale, k_scale, v_scale;  ///< They are those of ForwardTensors.
};

CallOptions options_of(const Exchange& torch, const nanobind::dict& given);

}  // namespace ioattn::python
