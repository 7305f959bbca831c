// Differentiates a program in reverse mode.
#pragma once

#include "program/program.h"

namespace ioattn::program {

/// The derivative takes the program's inputs, and a seed for each output through which a gradient
/// flows. Its first output is the gradient of the score. The others accumulate to the hoisted
/// values and scatter to the tensors that are learned.
///
/// Where all seeds are zero, so are the outputs, even if the function's own values are not finite
/// there, as those of a hidden score need not be.
Program differentiate(const Program& program);

/// Takes the gradient of the score, as a derivative's only output, to the function's second
/// derivative by the score, times the seed.
Program curvature_of(const Program& score_gradient);

}  // namespace ioattn::program
