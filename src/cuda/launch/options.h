// A call's options in the form that kernels of every family take.
#pragma once

#include "cuda/launch/tiling.h"
#include "problem/arena.h"
#include "problem/problem.h"

namespace ioattn::cuda {

Features features_of(const Problem& problem);

/// Tells whether dK and dV may have more terms than one run of long_sums.cuh.
bool has_long_gradients(const Problem& problem);

/// Rounds the dims up to a `multiple`.
KernelTraits traits_of(const Problem& problem, int multiple);
KernelTraits backward_traits_of(const Problem& problem, int multiple);
KernelTraits bias_gradient_traits_of(const Problem& problem, int multiple);

Weighting weighting_of(const Problem& problem);

/// Returns the factor from the x that score_mod is given to the score; see ScoreParams.
float scale_before_score_mod(const Problem& problem);

/// A forward kernel takes the maximum before it scales, which needs a scale that is surely
/// positive. This makes it so, and returns CommonForward::prescale.
float take_prescale(ScoreParams& scores);

/// Returns the masks as seen from `side`, with room for the dense one's bits.
rules::SideMasks take_masks(const Problem& problem, Side side, Arena& arena);

/// Tells whether the mask is a short one of key padding, from which lengths follow.
bool has_padding_mask(const Problem& problem);

/// Takes room for those lengths, or null for any other mask.
/// Keys past a length are then not even loaded, which matters as short calls are bound by memory.
int* take_key_counts(const Problem& problem, Arena& arena);

/// Returns the problem's sequences, with those lengths if there are any.
rules::Sequences sequences_with(const Problem& problem, const int* key_counts);

/// Fills in the bits and the marks. Without either it launches nothing, and returns false.
bool pack_mask(const PackMaskParams& params, LaunchList& launches);

}  // namespace ioattn::cuda
