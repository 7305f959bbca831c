// The kernels, once for each instruction set, and the choice among them.
#pragma once

#include "cpu/task.h"
#include "problem/problem.h"

namespace ioattn::cpu {

struct Kernels {
  void (*forward)(const ForwardCall& call, const ForwardTask& task, void* scratch);
  void (*backward)(const BackwardCall& call, const BackwardTask& task, void* scratch, void* sums);
  void (*tangent)(const TangentCall& call, const TangentTask& task, void* scratch);
  void (*dbias)(const BackwardCall& call, const BiasTask& task, void* scratch, void* sums);
  void (*dsink)(const BackwardCall& call, int head, void* scratch);
  void (*summarize_mask)(const Problem& problem, const SummaryTask& task, void* scratch);
  void (*classify)(const ClassifyCall& call, int batch, int head, int row, void* scratch);
  /// Sums share number `first` of `count` of the gradients of score_mod's tensors.
  void (*dcaptured)(const BackwardCall& call, int first, int count, void* scratch, double* sums);
  void (*write_captured)(const CapturedGradient& gradient, i64 first, std::span<const double> sums);
  void (*merge)(const MergeCall& call, int batch, Span rows);
  void (*append)(const CacheCall& call, const rules::CachedSequence& sequence, Span tokens);
  /// Runs the products' instruction on registers alone, and returns the number of operations.
  double (*spin)(DType dtype, int rounds);
};

// The first two serve only bfloat16 passes that have no direction.
namespace amx {
extern const Kernels kKernels;
}
namespace avx512bf16 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace baseline {
extern const Kernels kKernels;
}

struct Isa {
  const char* name;
  const Kernels* kernels;
  bool supported;
  bool by_default = true;
  const Kernels* bf16_kernels = nullptr;  ///< Those that use a bf16 dot product, if any.

  /// The kernels for a pass. Few queries would not repay the pairing of keys and values.
  [[nodiscard]] const Kernels& for_pass(DType dtype, int queries) const {
    const bool dot = bf16_kernels != nullptr && dtype == DType::bfloat16 && queries > 16;
    return dot ? *bf16_kernels : *kernels;
  }
};

/// The best that this CPU has, or the one that IOATTN_CPU_ISA names at the time of the call.
/// Throws std::invalid_argument if that is unknown or the CPU lacks it.
const Isa& chosen_isa();

}  // namespace ioattn::cpu
