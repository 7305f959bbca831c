// Validates the tensors that broadcast over a call's scores, and their gradients.
#pragma once

#include "api/argument.h"
#include "ioattn/options.h"

namespace ioattn {

/// Sets the mask, the bias, the slopes and the sinks of a problem whose sequences are known.
void apply_broadcasts(const Options& options, Problem& problem);

rules::Broadcast broadcast_of(const Argument& argument);

/// They must be float32, or of q's dtype.
void expect_numbers(const Argument& argument, const Problem& problem);

/// The axis must have extent 1 or `size`.
void expect_broadcast(const Argument& argument, Axis axis, const char* meaning, int size);

/// `gradient`, which may also be a tangent, must be like `tensor`, the option called `name`.
rules::Broadcast gradient_of(const char* name, const ConstTensor& tensor, const Argument& gradient);

}  // namespace ioattn
