// Plans each kind of call: these take its share of the workspace, and append its launches.
#pragma once

#include "cuda/launch/family.h"
#include "cuda/launch/launch_list.h"
#include "cuda/tangent/kernel.h"

namespace ioattn::cuda {

/// Plans any call, through the functions below. Throws for a dtype that no GPU kernel serves.
void plan_call(const Call& call, LaunchList& launches);

/// These five need at least one query and one key.
void plan_forward(const ForwardCall& call, LaunchList& launches);
void plan_backward(const BackwardCall& call, LaunchList& launches);
void plan_tangent(const TangentCall& call, LaunchList& launches);
void plan_backward_tangent(const BackwardCall& call, LaunchList& launches);
void plan_weights(const WeightsCall& call, LaunchList& launches);

void plan_with_cache(const CacheCall& call, LaunchList& launches);
void plan_merge(const MergeCall& call, LaunchList& launches);

/// Earlier launches must have filled these in, unless they are empty.
struct RecomputationInputs {
  Arrays arrays;
  rules::SideMasks by_query;
  ScoreModParams score_mod;
  const int* served;
  Rows deltas;
};

void plan_bias_gradient(const BackwardCall& call, const RecomputationInputs& inputs,
                        LaunchList& launches);
void plan_bias_tangent(const BackwardCall& call, const RecomputationInputs& inputs,
                       const tangent::Inputs& operands, LaunchList& launches);
void plan_captured_gradients(const BackwardCall& call, const RecomputationInputs& inputs,
                             LaunchList& launches);

}  // namespace ioattn::cuda
