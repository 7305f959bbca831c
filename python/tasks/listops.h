// ListOps, by the recipe of the Long Range Arena (arXiv:2011.04006): nested operations on digits.
#pragma once

#include <cstdint>
#include <span>

#include "random.h"

namespace ioattn::tasks {

/// The tokens below these are the digits. An operator's token opens it.
enum Symbol : std::uint8_t { kMin = 10, kMax, kMedian, kSumModulo10, kClose };

struct Expression {
  int length;
  int value;
};

/// Writes an expression of more than `shortest` tokens, which is shorter than `tokens`.
Expression draw_expression(int shortest, std::span<std::uint8_t> tokens, Random& random);

}  // namespace ioattn::tasks
