#include "program/derivative.h"

#include <numbers>

#include "program/builder.h"

namespace ioattn::program {
namespace {

/// A node of a builder, with the operators that make the rules below read as formulas.
struct Term {
  Builder* builder;
  int id;

  [[nodiscard]] Term apply(Op op) const { return {builder, builder->apply(op, id)}; }
  [[nodiscard]] Term apply(Op op, Term other) const {
    return {builder, builder->apply(op, id, other.id)};
  }
  [[nodiscard]] Term number(double value) const {
    return {builder, builder->literal(Type::real, value)};
  }
  [[nodiscard]] Term choose(Term a, Term b) const {
    return {builder, builder->apply(Op::where, id, a.id, b.id)};
  }

  Term operator-() const { return apply(Op::negate); }
  Term operator+(Term other) const { return apply(Op::add, other); }
  Term operator-(Term other) const { return apply(Op::subtract, other); }
  Term operator*(Term other) const { return apply(Op::multiply, other); }
  Term operator/(Term other) const { return apply(Op::divide, other); }
  Term operator<(Term other) const { return apply(Op::less, other); }
  [[nodiscard]] Term equals(Term other) const { return apply(Op::equal, other); }
};

/// The gradient of operand `i` of the node `y`, whose own gradient is `g`.
Term partial(Term y, int i, Term g) {
  const Node node = (*y.builder)[y.id];
  const Term a = {y.builder, node.operands[0]};
  const Term b = {y.builder, node.operands[1]};
  const Term zero = g.number(0);
  const Term one = g.number(1);
  const auto if_wins = [&](Term wins) {
    return wins.choose(g, a.equals(b).choose(g * g.number(0.5), zero));
  };
  // clang-format off
  switch (node.op) {
    case Op::add:
    case Op::convert: return g;
    case Op::negate: return -g;
    case Op::subtract: return i == 0 ? g : -g;
    case Op::multiply: return g * (i == 0 ? b : a);
    case Op::multiply_add: return i == 2 ? g : g * (i == 0 ? b : a);
    case Op::divide: return i == 0 ? g / b : -(g * y) / b;
    case Op::remainder: return i == 0 ? g : -(g * a.apply(Op::floor_divide, b));
    case Op::abs: return (a < zero).choose(-g, (zero < a).choose(g, zero));
    case Op::minimum: return if_wins(i == 0 ? a < b : b < a);
    case Op::maximum: return if_wins(i == 0 ? b < a : a < b);
    case Op::where: return i == 1 ? a.choose(g, zero) : a.choose(zero, g);
    case Op::power: return i == 0 ? b.equals(zero).choose(zero, g * b * a.apply(Op::power, b - one))
                                  : a.equals(zero).choose(zero, g * y * a.apply(Op::log));
    case Op::exp: return g * y;
    case Op::exp2: return g * y * g.number(std::numbers::ln2);
    case Op::expm1: return g * (y + one);
    case Op::log: return g / a;
    case Op::log2: return g / (a * g.number(std::numbers::ln2));
    case Op::log1p: return g / (a + one);
    case Op::sqrt: return g / (y + y);
    case Op::sin: return g * a.apply(Op::cos);
    case Op::cos: return -(g * a.apply(Op::sin));
    case Op::tanh: return g * Term{g.builder, g.builder->apply(Op::multiply_add, (-y).id, y.id, one.id)};
    case Op::atan: return g / (one + a * a);
    case Op::erf: return g * g.number(2 * std::numbers::inv_sqrtpi) * (-(a * a)).apply(Op::exp);
    case Op::sigmoid: return g * y * (one - y);
    default: return zero;  // The rest are steps.
  }
  // clang-format on
}

class Differentiator {
 public:
  explicit Differentiator(const Program& program)
      : program_(program), gradients_(program.nodes.size(), -1) {
    for (const Node& node : program.nodes) builder_.add(node);
    zero_ = builder_.literal(Type::real, 0);
    outputs_ = {zero_};
  }

  Program run() {
    for (std::size_t slot = 0; slot < program_.outputs.size(); ++slot) seed(static_cast<int>(slot));
    for (auto id = static_cast<int>(program_.nodes.size()); id-- > 0;) {
      if (gradients_[id] >= 0) pass_on(id, gradients_[id]);
    }
    return builder_.finish(outputs_);
  }

 private:
  [[nodiscard]] bool takes_gradient(int id) const {
    return id >= 0 && is_real(builder_[id].type) &&
           (builder_[id].varies & (kByScore | kLearned)) != 0;
  }

  void add_to(int id, int gradient) {
    if (gradient == zero_) return;
    gradients_[id] =
        gradients_[id] < 0 ? gradient : builder_.apply(Op::add, gradients_[id], gradient);
  }

  void seed(int slot) {
    if (!takes_gradient(program_.outputs[slot])) return;
    const int seed =
        builder_.add({.op = Op::seed, .type = Type::real, .slot = slot, .varies = kByScore});
    const int is_zero = builder_.apply(Op::equal, seed, zero_);
    all_zero_ = all_zero_ < 0 ? is_zero : builder_.apply(Op::bit_and, all_zero_, is_zero);
    add_to(program_.outputs[slot], seed);
  }

  int guarded(int gradient) {
    if (builder_[gradient].op == Op::seed) return gradient;
    return builder_.apply(Op::where, all_zero_, zero_, gradient);
  }

  void pass_on(int id, int gradient) {
    const Node& node = program_.nodes[id];
    if (node.op == Op::score) {
      outputs_[0] = guarded(gradient);
    } else if (node.op == Op::hoisted || node.op == Op::load) {
      const Op sink = node.op == Op::load ? Op::scatter : Op::accumulate;
      outputs_.push_back(builder_.add(
          {sink, Type::real, {guarded(gradient), node.operands[1], -1}, node.slot, node.axis}));
    } else {
      for (int i = 0; i < 3; ++i) {
        if (takes_gradient(node.operands[i]))
          add_to(node.operands[i], partial({&builder_, id}, i, {&builder_, gradient}).id);
      }
    }
  }

  const Program& program_;
  Builder builder_;  ///< It starts with the program's nodes, under the same numbers.
  std::vector<int> gradients_;
  std::vector<int> outputs_;
  int zero_ = -1;
  int all_zero_ = -1;
};

}  // namespace

Program differentiate(const Program& program) { return Differentiator(program).run(); }

Program curvature_of(const Program& score_gradient) {
  Builder builder;
  const int slope = Copier(score_gradient, builder).copy(score_gradient.outputs[0], [&](int id) {
    return score_gradient.nodes[id].op == Op::seed ? builder.literal(Type::real, 1) : -1;
  });
  return slice(differentiate(builder.finish(std::array{slope})), 0);
}

}  // namespace ioattn::program
