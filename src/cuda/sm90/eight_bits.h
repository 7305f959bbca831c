// Brings a forward pass's inputs into the form that Hopper's 8-bit MMAs take.
#pragma once

#include "cuda/launch/family.h"
#include "cuda/launch/staging.h"

namespace ioattn::cuda::sm90 {

/// The rows are in whole Vec16B, and two numbers count as one column.
struct EightBitInputs {
  Array q, k, v;
  EightBitScales scales;
};

struct QuantiseKernel {
  enum class Stage : int { average_keys, quantise };

  Stage stage;
  Element element;
  int width;
};

KernelSource source_of(const QuantiseKernel& kernel);

/// Stages inputs that are e4m3 already.
EightBitInputs stage_float8(const ForwardCall& call, LaunchList& launches);

/// Quantises 16-bit inputs into the workspace.
EightBitInputs quantise(const ForwardCall& call, LaunchList& launches);

}  // namespace ioattn::cuda::sm90
