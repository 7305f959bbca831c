#include "listops.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>

namespace ioattn::tasks {
namespace {

constexpr int kDeepest = 10, kMostOperands = 10;
constexpr double kOperatorShare = 0.25;

int evaluate(int symbol, std::span<int> operands) {
  std::ranges::sort(operands);
  const std::size_t count = operands.size();
  switch (symbol) {
    case kMin:
      return operands.front();
    case kMax:
      return operands.back();
    case kMedian:
      return (operands[(count - 1) / 2] + operands[count / 2]) / 2;
    default:
      return std::reduce(operands.begin(), operands.end()) % 10;
  }
}

struct Writer {
  /// Writes a tree and gives its value, or nothing once it is too long.
  std::optional<int> write_tree(int depth) {
    if (depth == kDeepest || random.uniform() >= kOperatorShare) {
      const int digit = random.between(0, 9);
      return write(digit) ? std::optional(digit) : std::nullopt;
    }
    const int symbol = random.between(kMin, kSumModulo10);
    if (!write(symbol)) return std::nullopt;
    std::array<int, kMostOperands> room{};
    const auto operands = std::span(room).first(random.between(2, kMostOperands));
    for (int& operand : operands) {
      const std::optional<int> value = write_tree(depth + 1);
      if (!value) return std::nullopt;
      operand = *value;
    }
    return write(kClose) ? std::optional(evaluate(symbol, operands)) : std::nullopt;
  }

  bool write(int token) {
    tokens[length++] = token;
    return length < std::ssize(tokens);
  }

  std::span<std::uint8_t> tokens;
  Random& random;
  int length = 0;
};

}  // namespace

Expression draw_expression(int shortest, std::span<std::uint8_t> tokens, Random& random) {
  for (;;) {
    Writer writer = {tokens, random};
    const std::optional<int> value = writer.write_tree(1);
    if (!value || writer.length <= shortest) continue;
    std::ranges::fill(tokens.subspan(writer.length), 0);
    return {writer.length, *value};
  }
}

}  // namespace ioattn::tasks
