#include "cuda/launch/utility.h"

#include <array>

#include "cuda/launch/device_function.h"

namespace ioattn::cuda {
namespace {

enum class Variant : std::uint8_t { none, number, element, side };
struct Names {
  const char *header, *function, *params;
  Variant variant = Variant::none;
  /// The decoding kernels have blocks of their own size, and cannot afford a spill.
  int decoding_threads = 0;
};

Names names_of(Utility utility) {
  constexpr std::array<Names, 23> kNames = {
      {{"common/copy.cuh", "copy", "CopyParams", Variant::number},
       {"common/dropout_mask.cuh", "dropout_mask", "DropoutMaskParams"},
       {"common/summary.cuh", "summarize", "rules::MaskSide"},
       {"common/summary.cuh", "weigh_strips", "rules::MaskSide"},
       {"common/summary.cuh", "order_strips", "OrderParams"},
       {"common/packing.cuh", "survey_offsets", "PackParams"},
       {"common/packing.cuh", "pack_tiles", "PackParams"},
       {"common/mask_bits.cuh", "pack_mask", "PackMaskParams"},
       {"common/reduce.cuh", "reduce", "ReduceParams", Variant::element},
       {"common/backward_splits.cuh", "sum_splits", "SumSplitsParams", Variant::element},
       {"common/merge.cuh", "upload", "UploadParams"},
       {"common/merge.cuh", "merge", "MergeParams", Variant::element},
       {"common/merge.cuh", "merge_backward", "MergeParams", Variant::element},
       {"decode/prepare.cuh", "prepare_decoding", "PrepareParams", Variant::element,
        kPrepareDecodingThreads},
       {"decode/combine.cuh", "combine_splits", "Results", Variant::element, kCombineThreads},
       {"decode/combine.cuh", "combine_rows", "Results", Variant::element, kCombineThreads},
       {"common/functions/tabulate.cuh", "round_sums", "RoundSumsParams"},
       {"common/functions/tabulate.cuh", "tabulate", "TabulateParams"},
       {"common/functions/tabulate.cuh", "tabulate_backward", "TabulateParams"},
       {"common/functions/classify.cuh", "bound_columns", "ClassifyParams", Variant::side},
       {"decode/bound_keys.cuh", "bound_keys", "BoundKeysParams", Variant::none, kUtilityThreads},
       {"common/functions/classify.cuh", "classify", "ClassifyParams", Variant::side},
       {"common/functions/classify_blocks.cuh", "classify_blocks", "ClassifyBlocksParams"}}};
  return kNames.at(static_cast<std::size_t>(utility));
}

}  // namespace

std::string purpose_of(const UtilityKernel& kernel) {
  const Variant variant = names_of(kernel.utility).variant;
  if (kernel.function != 0) return "score_mod or mask_mod";
  if (variant == Variant::element) return purpose_of(static_cast<Element>(kernel.variant));
  return variant == Variant::number ? std::to_string(8 * kernel.variant) + "-bit elements" : "";
}

KernelSource source_of(const UtilityKernel& kernel) {
  const Names names = names_of(kernel.utility);
  const bool decodes = names.decoding_threads != 0;
  std::string argument;
  if (names.variant == Variant::number) argument = std::to_string(kernel.variant);
  if (names.variant == Variant::element) argument = to_source(static_cast<Element>(kernel.variant));
  if (names.variant == Variant::side) argument = kernel.variant != 0 ? "true" : "false";
  return source_of(Stub{.header = names.header,
                        .scope = decodes ? "ioattn::cuda::decode" : "ioattn::cuda",
                        .function = names.function,
                        .template_arguments = argument,
                        .params = names.params,
                        .threads = decodes ? names.decoding_threads : kUtilityThreads,
                        .resident = decodes ? 1 : 0,
                        .architecture = kernel.architecture,
                        .definitions = DeviceFunction::source_of(kernel.function)});
}

KernelSource source_of(const SideKernel& kernel) {
  const bool before = kernel.side != SideKernel::Side::finish;
  const bool marks = kernel.side == SideKernel::Side::prepare_and_mark;
  return source_of(
      Stub{.header = before ? "common/backward_prepare.cuh" : "common/backward_finish.cuh",
           .scope = "ioattn::cuda",
           .function = before ? "prepare" : "finish",
           .template_arguments = to_source(kernel.element) + ", " + std::to_string(kernel.queries) +
                                 ", " + std::to_string(kernel.width) + (marks ? ", true" : ""),
           .params = before ? "PrepareParams" : "FinishParams",
           .threads = kSideThreads,
           .architecture = kernel.architecture});
}

unsigned utility_blocks(i64 threads, const Gpu& gpu) {
  return min(ceil_div<i64>(threads, kUtilityThreads), i64{32} * gpu.multiprocessors);
}

}  // namespace ioattn::cuda
