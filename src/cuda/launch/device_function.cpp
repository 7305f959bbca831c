#include "cuda/launch/device_function.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <mutex>

#include "program/builder.h"
#include "program/derivative.h"
#include "program/factors.h"
#include "program/print.h"

namespace ioattn::cuda {
namespace {

using program::Dialect;
using program::Node;
using program::Op;
using program::Place;
using program::Program;
using program::Type;

constexpr std::array<const char*, kAxisCount> kPartNames = {"Query", "Key", "Distance"};
constexpr const char* kCoreParameters = "const auto& query, const auto& key, const auto& distance";
/// A kernel repeats a function for each of a thread's scores only up to this many instructions.
constexpr int kMostRepeated = 64;

std::string constant(const std::string& type, const std::string& name, i64 value) {
  return "  static constexpr " + type + " " + name + " = " + std::to_string(value) + ";\n";
}

std::string function(const std::string& head, const std::string& statements,
                     const std::string& result = "") {
  return "  " + head + " {\n" + statements +
         (result.empty() ? "" : "    return " + result + ";\n") + "  }\n";
}

std::string result_of(const Program& program) { return program::name_of(program.outputs[0]); }

bool has(const Program& program, Op op) {
  return std::ranges::find(program.nodes, op, &Node::op) != program.nodes.end();
}

bool is_among(const Node& node, std::initializer_list<Op> ops) {
  return std::ranges::find(ops, node.op) != ops.end();
}

/// Estimates an operation's instructions. One that branches counts for more, since many copies of
/// it take the compiler tens of seconds.
int instructions(const Node& node) {
  if (node.uniform() || node.operands[0] < 0) return 0;
  if (!program::is_costly(node.op) ||
      is_among(node, {Op::load, Op::multiply_add, Op::floor, Op::round}))
    return 2;
  const bool of_score = (node.varies & program::kByScore) != 0;
  if (of_score && is_among(node, {Op::tanh, Op::divide, Op::exp, Op::log, Op::sigmoid})) return 2;
  return is_among(node, {Op::tanh, Op::exp, Op::exp2, Op::log, Op::log2, Op::erf}) ? 24 : 100;
}

int instructions(const Program& program) {
  int count = 0;
  for (const Node& node : program.nodes) count += instructions(node);
  return count;
}

/// Tells whether a slope is finite at every finite score, as a softcap's is.
bool is_bounded(const Program& slope) {
  std::vector<bool> bounded;
  for (const Node& node : slope.nodes) {
    const bool squashes = is_among(node, {Op::tanh, Op::sigmoid});
    const bool combines = is_among(
        node, {Op::negate, Op::add, Op::subtract, Op::multiply, Op::multiply_add, Op::where});
    if (!node.uniform() && !squashes && !combines && node.op != Op::score) return false;
    const auto is_known = [&](int id) { return id < 0 || bounded[id]; };
    bounded.push_back(node.uniform() || squashes ||
                      (combines && std::ranges::all_of(node.operands, is_known)));
  }
  return bounded[slope.outputs[0]];
}

/// Lays out the outputs of one part.
struct PartLayout {
  std::vector<Place> places;
  std::array<int, 3> counts = {};
  int learned = 0;

  explicit PartLayout(const Program& part) : places(part.outputs.size()) {
    for (const bool with_gradient : {true, false}) {
      for (std::size_t i = 0; i < places.size(); ++i) {
        const Node& node = part.output(static_cast<int>(i));
        if (((node.varies & program::kLearned) != 0) != with_gradient) continue;
        const Place::Kind kind = is_real(node.type)           ? Place::reals
                                 : node.type == Type::integer ? Place::integers
                                                              : Place::flags;
        places[i] = {kind, counts[kind]++};
        learned += with_gradient ? 1 : 0;
      }
    }
  }

  [[nodiscard]] int bytes() const {
    const auto [integers, reals, flags] = counts;
    return round_up(8 * integers + 4 * (reals + flags), integers > 0 ? 8 : 4);
  }

  [[nodiscard]] int bytes_of_bounds() const {
    const auto [integers, reals, flags] = counts;
    return 16 * (integers + flags) + 8 * reals;
  }
};

/// Prints a part as a struct like EmptyPart.
std::string print_part(const std::string& name, const Program& part) {
  if (part.outputs.empty()) return "  using " + name + " = EmptyPart;\n";
  const PartLayout layout(part);
  const auto [integers, reals, flags] = layout.counts;
  std::string statements = print(part, {}, Dialect::exact) + "    Type values = {};\n";
  for (std::size_t i = 0; i < part.outputs.size(); ++i) {
    statements.append("    values").append(layout.places[i].member()).append(" = ");
    statements.append(program::name_of(part.outputs[i])).append(";\n");
  }
  std::string text = "  struct " + name + " {\n  using Type = Values<" + std::to_string(integers) +
                     ", " + std::to_string(reals) + ", " + std::to_string(flags) + ">;\n" +
                     "  static_assert(Type::kBytes == " + std::to_string(layout.bytes()) + ");\n" +
                     constant("int", "kLearned", layout.learned) +
                     function("static IOATTN_DEVICE Type at(const Point& p)", statements, "values");
  if (layout.learned > 0) {
    Program derivative = differentiate(part);
    for (Node& node : derivative.nodes) {
      if (node.op == Op::seed) node.slot = layout.places[node.slot].index;
    }
    text += function(
        "static IOATTN_DEVICE void pass_back(const Point& p, const float* seeds, auto scatter)",
        print(derivative, {}, Dialect::exact));
  }
  return text + "  };\n";
}

program::Places places_of(const program::Hoisted& hoisted) {
  program::Places places;
  for (int axis = 0; axis < kAxisCount; ++axis)
    places[axis] = PartLayout(hoisted.along[axis]).places;
  return places;
}

std::string print_parts(const program::Hoisted& hoisted) {
  std::string text;
  for (int axis = 0; axis < kAxisCount; ++axis)
    text += print_part(kPartNames[axis], hoisted.along[axis]);
  return text;
}

void define_score_mod(const program::Signature& signature, const Program& whole,
                      DeviceFunction& result) {
  const program::Hoisted hoisted = hoist(whole, {.least_cost = 1, .keeps_distances = true});
  const program::Places places = places_of(hoisted);
  const int scale_slot = signature.first_axis_word(static_cast<int>(signature.tensors.size()));
  Program derivative = differentiate(hoisted.core);
  const bool additive = derivative.output().op == Op::seed;
  const Program value = gather_factors(hoisted.core, scale_slot);
  const Program slope = gather_factors(slice(derivative, 0), scale_slot, true);
  const Program curvature = gather_factors(curvature_of(slice(derivative, 0)), scale_slot, true);
  derivative.outputs.erase(derivative.outputs.begin());
  const Program back = gather_factors(derivative, scale_slot);

  result.flags =
      Features::kModifies | (additive ? 0 : Features::kHasSlope) |
      (is_bounded(slope) ? 0 : Features::kUnboundedSlope) |
      (max(instructions(value), instructions(slope)) > kMostRepeated ? Features::kCostly : 0);
  for (int axis = 0; axis < kAxisCount; ++axis) {
    const PartLayout layout(hoisted.along[axis]);
    result.parts[axis] = {layout.bytes(), layout.learned, hoisted.along[axis].varies()};
    if (layout.bytes() > 0) result.flags |= Features::kReadsTables;
  }
  const std::string head = "template <bool kApproximate>\n  static IOATTN_DEVICE ";
  const std::string parameters = std::string("const Point& p, ") + kCoreParameters + ", float x";
  const auto closure = [&](const std::string& name, const Program& core) {
    const auto statements = [&](program::Nodes which) {
      return print(core, places, Dialect::scores, which);
    };
    return function(
        head + "auto " + name + "(const Point& p)", statements(program::Nodes::uniform),
        function("[=](" + parameters + ")", statements(program::Nodes::varying), result_of(core)));
  };
  const bool costly_gradient = instructions(back) > kMostRepeated || has(back, Op::scatter);
  result.source =
      "template <>\nstruct ScoreMod<true> {\n" + print_parts(hoisted) +
      constant("bool", "kCostlyWithParts", instructions(whole) > kMostRepeated / 2 ? 1 : 0) +
      constant("bool", "kCostlyGradient", costly_gradient ? 1 : 0) + closure("value", value) +
      closure("slope", slope) + closure("curvature", curvature) +
      function(
          head + "void pass_back(" + parameters + ", const float* seeds, auto add, auto scatter)",
          print(back, places, Dialect::scores)) +
      "};\n";
}

/// Returns MaskMod::kLargestAsFloat. It bounds each integer by a multiple of the largest input.
i64 largest_as_float(const Program& core) {
  constexpr double kUnbounded = std::numeric_limits<double>::infinity();
  std::vector<double> multiples;
  for (const Node& node : core.nodes) {
    const auto operand = [&](int i) {
      return node.operands[i] < 0 ? 0 : multiples[node.operands[i]];
    };
    const auto multiple = [&]() -> double {
      // clang-format off
      switch (node.op) {
        case Op::hoisted: return 1;
        case Op::literal: return max(std::abs(node.value), 1.0);
        case Op::convert: return is_real(core.nodes[node.operands[0]].type) ? kUnbounded : 1;
        case Op::add:
        case Op::subtract: return operand(0) + operand(1);
        case Op::negate:
        case Op::abs:
        case Op::minimum:
        case Op::maximum:
        case Op::where: return std::max({operand(0), operand(1), operand(2)});
        default: return kUnbounded;
      }
      // clang-format on
    };
    multiples.push_back(node.type == Type::integer ? multiple() : 0);
  }
  const double largest = std::ranges::max(multiples);
  return largest == 0 ? 0 : static_cast<i64>(0x1p24 / largest);
}

void define_mask_mod(const Program& whole, DeviceFunction& result) {
  const program::Hoisted exact = hoist(whole, {.moves_uniform = true});
  // Interval arithmetic is tight enough for sums and products.
  const program::Hoisted bounded =
      hoist(whole, {.least_cost = program::kCostly, .axes = program::kByQuery | program::kByKey});
  result.source = "template <>\nstruct MaskMod<true> {\n" + print_parts(exact);
  for (const Axis axis : {kQueryAxis, kKeyAxis}) {
    result.parts[axis].bytes = PartLayout(bounded.along[axis]).bytes_of_bounds();
    result.source += print_part("Bounded" + std::string(kPartNames[axis]), bounded.along[axis]);
  }
  result.source +=
      constant("bool", "kByHead", (whole.varies() & program::kByHead) != 0 ? 1 : 0) +
      constant("i64", "kLargestAsFloat", largest_as_float(exact.core)) +
      function("template <class Integer>\n  static IOATTN_DEVICE bool value(const Point& p, " +
                   std::string(kCoreParameters) + ")",
               print(exact.core, places_of(exact), Dialect::integer), result_of(exact.core)) +
      function(
          "static IOATTN_DEVICE ops::Truth bounds(const Box& p, const auto& query, const auto& "
          "key)",
          print(bounded.core, places_of(bounded), Dialect::bounds), result_of(bounded.core)) +
      "};\n";
}

struct Registry {
  std::mutex lookup;
  std::deque<DeviceFunction> functions;
  std::map<const program::Analysis*, const DeviceFunction*> by_analysis;
};

Registry& registry() {
  static Registry all;
  return all;
}

}  // namespace

const DeviceFunction& DeviceFunction::of(const program::BoundFunction& function) {
  Registry& all = registry();
  const std::scoped_lock lock(all.lookup);
  const DeviceFunction*& found = all.by_analysis[function.analysis];
  if (found != nullptr) return *found;
  const program::Signature& signature = function.analysis->signature;
  const Program whole = slice(function.analysis->parsed.program, 0);
  DeviceFunction result = {.number = static_cast<int>(all.functions.size()) + 1,
                           .varies = whole.varies()};
  if (signature.is_mask) {
    define_mask_mod(whole, result);
  } else {
    define_score_mod(signature, whole, result);
  }
  found = &all.functions.emplace_back(std::move(result));
  return *found;
}

std::string DeviceFunction::source_of(int number) {
  if (number == 0) return "";
  Registry& all = registry();
  const std::scoped_lock lock(all.lookup);
  return all.functions[number - 1].source;
}

}  // namespace ioattn::cuda
