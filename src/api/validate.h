// Turns the public arguments into a call, or throws std::invalid_argument naming the bad one.
#pragma once

#include "ioattn/attention.h"
#include "ioattn/block_mask.h"
#include "ioattn/cache.h"
#include "ioattn/inspect.h"
#include "ioattn/merge.h"
#include "problem/problem.h"

namespace ioattn {

ForwardCall validate(const ForwardTensors& tensors, const Options& options);
BackwardCall validate(const BackwardTensors& tensors, const Options& options);
TangentCall validate(const TangentTensors& tensors, const Options& options);
CacheCall validate(const CacheTensors& tensors, const Options& options);
ClassifyCall validate(const ClassifyTensors& tensors, const Function& mask_mod);
MergeCall validate(const MergeTensors& tensors);
MergeCall validate(const MergeBackwardTensors& tensors);

/// The call has the weights for its output, and as yet no values.
ForwardCall validate(const WeightsTensors& tensors, const Options& options);

DropoutMaskCall validate_dropout_mask(const Tensor& tensor, const Options& options);

}  // namespace ioattn
