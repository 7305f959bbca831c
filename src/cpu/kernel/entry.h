// Defines one instruction set's kernels. Only the files in isa/ include it.
#pragma once

#include "cpu/kernel/backward.h"
#include "cpu/kernel/dbias.h"
#include "cpu/kernel/dsinks.h"
#include "cpu/kernel/forward.h"
#include "cpu/kernel/merge.h"

namespace ioattn::cpu::IOATTN_ISA {

inline void forward(const ForwardCall& call, const ForwardTask& task, void* scratch) {
  Arena arena(scratch);
  if (in_double(call.problem)) {
    Forward<double>(call, task, arena).run();
  } else {
    Forward<float>(call, task, arena).run();
  }
}

inline void backward(const BackwardCall& call, const BackwardTask& task, void* scratch,
                     void* sums) {
  Arena arena(scratch);
  if (in_double(call.problem)) {
    Backward<double>(call, task, arena, sums).run();
  } else {
    Backward<float>(call, task, arena, sums).run();
  }
}

inline void dbias(const BackwardCall& call, const BiasTask& task, void* scratch, void* sums) {
  Arena arena(scratch);
  if (in_double(call.problem)) {
    BiasGradient<double>(call, task, arena, sums).run();
  } else {
    BiasGradient<float>(call, task, arena, sums).run();
  }
}

inline void dsink(const BackwardCall& call, int head, void* scratch) {
  Arena arena(scratch);
  if (in_double(call.problem)) {
    differentiate_sink<double>(call, head, arena);
  } else {
    differentiate_sink<float>(call, head, arena);
  }
}

inline void merge(const MergeCall& call, int batch, Span rows) {
  if (call.problem.dtype == DType::float64) {
    merge_rows<double>(call, batch, rows);
  } else {
    merge_rows<float>(call, batch, rows);
  }
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each includer has a namespace of its own.
const Kernels kKernels = {
    .forward = forward, .backward = backward, .dbias = dbias, .dsink = dsink, .merge = merge};

}  // namespace ioattn::cpu::IOATTN_ISA

IOATTN_END_TARGET
