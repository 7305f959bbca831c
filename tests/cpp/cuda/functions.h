// Score and mask functions for the tile tables' problems.
#pragma once

#include <vector>

#include "api/functions.h"
#include "compile.h"
#include "ioattn/function.h"

namespace ioattn::cuda {

/// Each call gives another tensor.
inline ConstTensor captured(DType dtype, const Dims& shape) {
  alignas(8) static char addresses[1 << 12];
  static int used = 0;
  return {addresses + (used += 8) % sizeof addresses, dtype, shape};
}

/// All of a score function's floating-point tensors are `learned`, or none.
inline void set_functions(Problem& problem, const Options& options, bool learned = false) {
  std::vector<Tensor> gradients;
  for (const ConstTensor& tensor : options.score_mod.tensors) {
    const bool gets_one = learned && tensor.dtype <= DType::float64;
    gradients.push_back(gets_one ? Tensor{memory, tensor.dtype, tensor.shape} : Tensor{});
  }
  apply_functions(options, gradients, problem);
}

inline Function softcap_function() {
  return score_function([](const Value& s, const Value&, const Value&, const Value&, const Value&) {
    return 30.0 * tanh(s / 30.0);
  });
}

inline Function relative_table_function() {
  const ConstTensor table = captured(DType::bfloat16, {32, 16});
  return score_function(
      [&](const Value& s, const Value&, const Value& h, const Value& i, const Value& j) {
        return s + at(table, {minimum(to_integer(log(abs(j - i) + 1.0) * 4), 31), h});
      });
}

/// It has learned values along every axis, a load for each score, and is too long to unroll.
inline Function costly_score_function() {
  const ConstTensor gains = captured(DType::float32, {16});
  const ConstTensor terms = captured(DType::float16, {4096});
  const ConstTensor pairs = captured(DType::float32, {9, 9});
  const ConstTensor kinds = captured(DType::int32, {2, 4096});
  return score_function(
      [&](const Value& s, const Value& b, const Value& h, const Value& i, const Value& j) {
        const Value pair = at(pairs, {at(kinds, {b, i}), at(kinds, {b, j})});
        const Value wave = sin(s * at(gains, {h})) + erf(s + at(terms, {j})) * at(terms, {i - j});
        return where(i * j % 7 == 0, pair + pow(abs(s), 1.5), wave);
      });
}

inline Function neighbourhood_function() {
  return mask_function([](const Value&, const Value&, const Value& i, const Value& j) {
    const auto near = [](const Value& a, const Value& b) { return abs(clamp(a, 6, 57) - b) <= 6; };
    return near(floor_divide(i, 64), floor_divide(j, 64)) && near(i % 64, j % 64);
  });
}

/// It has every type, a part along every axis, and a load for each score.
inline Function costly_mask_function() {
  const ConstTensor shown = captured(DType::boolean, {16, 64, 64});
  const ConstTensor times = captured(DType::float32, {2, 4096});
  return mask_function([&](const Value& b, const Value& h, const Value& i, const Value& j) {
    const Value recent = sqrt(abs(at(times, {b, i}) - at(times, {b, j}))) < 3.0 + to_float(h);
    return (at(shown, {h, i % 64, j >> 6}) && (i - j) % 3 == 0) || (recent && !(j % 2 == 1)) ||
           to_integer(i / (j + 1)) == (i ^ j);
  });
}

}  // namespace ioattn::cuda
