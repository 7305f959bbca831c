// Defines one instruction set's kernels. Only the files in isa/ include it.
#pragma once

#include "cpu/kernel/backward.h"
#include "cpu/kernel/classify.h"
#include "cpu/kernel/dbias.h"
#include "cpu/kernel/dcaptured.h"
#include "cpu/kernel/decode.h"
#include "cpu/kernel/dsinks.h"
#include "cpu/kernel/forward.h"
#include "cpu/kernel/merge.h"
#include "cpu/kernel/spin.h"
#include "cpu/kernel/tangent.h"

namespace ioattn::cpu::IOATTN_ISA {

/// Calls task(zero, arena), with a zero of the task's type, on a thread that is ready to multiply.
template <class Task>
void run_task(bool wide, void* scratch, Task task) {
  [[maybe_unused]] const MatrixUnit unit;
  Arena arena(scratch);
  if (wide) return task(Wide{}, arena);
  task(float{}, arena);
}

inline void forward(const ForwardCall& call, const ForwardTask& task, void* scratch) {
  run_task(in_double(call.problem), scratch, [&]<class T>(T, Arena& arena) {
    if constexpr (kTerms == 1) {
      if (has_few_queries(task.sequence)) return Decode<T>(call, task, arena).run();
    }
    Forward<T>(call, task, arena).run();
  });
}

inline void backward(const BackwardCall& call, const BackwardTask& task, void* scratch,
                     void* sums) {
  run_task(in_double(call.problem), scratch,
           [&]<class T>(T, Arena& arena) { Backward<T>(call, task, arena, sums).run(); });
}

inline void tangent([[maybe_unused]] const TangentCall& call,
                    [[maybe_unused]] const TangentTask& task, void* scratch) {
  run_task(in_double(call.problem), scratch, [&]<class T>(T, [[maybe_unused]] Arena& arena) {
    if constexpr (kTerms == 1) Tangent<T>(call, arena).run(task);
  });
}

inline void dbias(const BackwardCall& call, const BiasTask& task, void* scratch, void* sums) {
  run_task(in_double(call.problem), scratch,
           [&]<class T>(T, Arena& arena) { BiasGradient<T>(call, task, arena, sums).run(); });
}

inline void dsink(const BackwardCall& call, int head, void* scratch) {
  run_task(in_double(call.problem), scratch,
           [&]<class T>(T, Arena& arena) { differentiate_sink<T>(call, head, arena); });
}

inline void summarize(const Problem& problem, const SummaryTask& task, void* scratch) {
  run_task(in_double(problem), scratch,
           [&]<class T>(T, Arena& arena) { summarize_mask<T>(problem, task, arena); });
}

inline void classify(const ClassifyCall& call, int batch, int head, int row, void* scratch) {
  run_task(in_double(call.problem), scratch,
           [&]<class T>(T, Arena& arena) { classify_row<T>(call, batch, head, row, arena); });
}

inline void dcaptured(const BackwardCall& call, int first, int count, void* scratch, double* sums) {
  run_task(in_double(call.problem), scratch, [&]<class T>(T, Arena& arena) {
    CapturedGradients<T>(call, arena, sums).run(first, count);
  });
}

inline void write_gradient(const CapturedGradient& gradient, i64 first,
                           std::span<const double> sums) {
  if (gradient.dtype == DType::float64) return write_captured<Wide>(gradient, first, sums);
  write_captured<float>(gradient, first, sums);
}

inline void merge(const MergeCall& call, int batch, Span rows) {
  if (call.problem.dtype == DType::float64) return merge_rows<Wide>(call, batch, rows);
  merge_rows<float>(call, batch, rows);
}

inline double spin(DType dtype, int rounds) {
#ifdef IOATTN_AMX
  if (dtype == DType::bfloat16) return spin_squares(rounds);
#endif
  if (dtype == DType::float64) return spin_registers<Wide>(rounds);
  return spin_registers<float>(rounds);
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each includer has a namespace of its own.
const Kernels kKernels = {.forward = forward,
                          .backward = backward,
                          .tangent = tangent,
                          .dbias = dbias,
                          .dsink = dsink,
                          .summarize_mask = summarize,
                          .classify = classify,
                          .dcaptured = dcaptured,
                          .write_captured = write_gradient,
                          .merge = merge,
                          .append = append,
                          .spin = spin};

}  // namespace ioattn::cpu::IOATTN_ISA

IOATTN_END_TARGET
