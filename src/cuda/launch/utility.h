// The small kernels that every kernel family shares.
#pragma once

#include "cuda/launch/launch_list.h"
#include "cuda/launch/stub.h"

namespace ioattn::cuda {

enum class Utility : int {
  copy,
  dropout_mask,
  summarize,
  weigh_strips,
  order_strips,
  survey_offsets,
  pack_tiles,
  pack_mask,
  reduce,
  sum_splits,
  upload,
  merge,
  merge_backward,
  prepare_decoding,
  combine_splits,
  combine_rows,
  round_sums,
  // The rest are compiled for a user's function.
  tabulate,
  tabulate_backward,
  bound_columns,
  bound_keys,
  classify,
  classify_blocks
};

struct UtilityKernel {
  Utility utility;
  Architecture architecture;
  /// This is an element's size for a copy, the Element for a kernel that computes, and for one
  /// that classifies cells, whether its rows are keys.
  int variant = 0;
  int function = 0;  ///< This is a DeviceFunction's number.
};

/// Configures the backward pass's preprocess or postprocess kernel.
struct SideKernel {
  enum class Side : int { prepare, prepare_and_mark, finish };

  Side side;
  Architecture architecture;
  Element element;
  int queries;
  int width;
};

KernelSource source_of(const UtilityKernel& kernel);
KernelSource source_of(const SideKernel& kernel);
std::string purpose_of(const UtilityKernel& kernel);

/// Returns enough blocks for `threads` threads, or else to fill the GPU.
unsigned utility_blocks(i64 threads, const Gpu& gpu);

/// Appends a launch of up to `threads` threads, which stride over their work.
template <class Params>
void add_utility(Utility utility, i64 threads, const Params& params, LaunchList& launches,
                 int variant = 0, int function = 0) {
  if (threads == 0) return;
  launches.add(UtilityKernel{utility, launches.target.architecture, variant, function},
               {.blocks = utility_blocks(threads, launches.gpu), .threads = kUtilityThreads},
               relocated(params));
}

}  // namespace ioattn::cuda
