// A user's function in one call: its programs, which calls share, and its arguments.
#pragma once

#include <bit>
#include <vector>

#include "program/hoist.h"
#include "program/parse.h"

namespace ioattn::program {

/// A function with its values hoisted, and the derivatives of those parts.
struct Staged {
  explicit Staged(const Hoisted& hoisted);

  std::array<Program, kAxes.size()> along;
  Program value;
  Program valid;           ///< Whether the checks hold. It takes what `value` does.
  Program score_gradient;  ///< The first output of `gradient` alone.
  Program score_curvature;
  Program gradient;
  std::array<Program, kAxes.size()> gradient_along;

  /// Whether the function adds to the score something that does not depend on it.
  [[nodiscard]] bool is_additive() const { return score_gradient.output().op == Op::seed; }
};

/// All that follows from a signature. It is worked out once, and lasts as long as the process.
struct Analysis {
  /// Throws as parse() does.
  static const Analysis& of(const Signature& signature);

  explicit Analysis(const Signature& given);

  Signature signature;
  Parsed parsed;
  Staged staged;  ///< Everything that can be hoisted is.
  /// For a mask's bounds. Each tile has the least and the largest of the values that are hoisted
  /// along queries and keys, which is far tighter than interval arithmetic through a load or a
  /// remainder.
  Hoisted summarized;
};

struct BoundFunction {
  const Analysis* analysis;
  std::vector<u64> words;  ///< As Signature orders them.
  bool wide;               ///< Whether Type::real is float64.

  [[nodiscard]] i64 integer(int word) const { return std::bit_cast<i64>(words[word]); }
  [[nodiscard]] double real(int word) const { return std::bit_cast<double>(words[word]); }
  [[nodiscard]] const void* address(int word) const {
    return std::bit_cast<const void*>(words[word]);
  }
};

/// An element of a captured tensor in the host's memory.
template <class T>
IOATTN_RULE T read_element(DType dtype, const void* data, i64 offset) {
  const auto at = [&]<class Element>(Element) { return static_cast<const Element*>(data)[offset]; };
  if constexpr (rules::ops::kIsReal<T>) {
    if (dtype == DType::float32) return at(float{});
    if (dtype == DType::float64) return static_cast<T>(at(double{}));
    const u32 bits = at(std::uint16_t{});
    return dtype == DType::float16 ? rules::ops::from_float16(bits)
                                   : rules::ops::from_bfloat16(bits);
  } else {
    if (dtype == DType::boolean) return at(std::uint8_t{}) != 0 ? 1 : 0;
    return dtype == DType::int32 ? at(std::int32_t{}) : at(i64{});
  }
}

}  // namespace ioattn::program
