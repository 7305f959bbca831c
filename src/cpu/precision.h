// The type in which a call is computed.
#pragma once

#include "core/problem.h"

namespace ioattn::cpu {

/// Multiply-adds in the forward pass. One core takes about a millisecond over this many in double.
inline constexpr double kSmallCall = 0x1p24;

/// A small fp32 call is computed in double. Its largest error is the worst of only a few roundings,
/// and so is that of unfused attention, so in fp32 either is at times many times the other.
inline bool in_double(const Problem& problem) {
  if (problem.dtype != DType::float32) return problem.dtype == DType::float64;
  const double rows = static_cast<double>(problem.batch) * problem.heads * problem.queries;
  return rows * problem.keys * (problem.dim + problem.v_dim) <= kSmallCall;
}

/// Of one number in scratch memory.
inline int number_bytes(const Problem& problem) { return in_double(problem) ? 8 : 4; }

}  // namespace ioattn::cpu
