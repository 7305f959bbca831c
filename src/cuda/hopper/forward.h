// The forward pass on Hopper: its share of the workspace, and its launch.
#pragma once

#include "cuda/hopper/kernels.h"
#include "cuda/staging.h"

namespace ioattn::cuda::hopper {

class ForwardPlan {
 public:
  ForwardPlan(const ForwardCall& call, const Gpu& gpu, Arena& arena);

  void run(const Queue& queue) const;

 private:
  const Problem& problem_;
  ForwardKernel kernel_;
  Staging staging_;
  Array q_, k_, v_, out_, lse_, lse_rest_;
  rules::SideMasks masks_;
  int* key_counts_;
  Schedule schedule_;
};

}  // namespace ioattn::cuda::hopper
