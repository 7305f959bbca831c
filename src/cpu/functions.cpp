#include "cpu/functions.h"

#include <stdexcept>
#include <string>

namespace ioattn::cpu {
namespace {

using program::Axis;
using program::Interval;
using rules::kCell;

Interval<i64> interval_of(rules::Span span, i64 shift = 0) {
  return {shift + span.begin, shift + span.end - 1};
}

/// `index` counts chunks of `size` within `length`.
rules::Span chunk_within(int index, int size, int length) {
  return {index * size, min((index + 1) * size, length)};
}

std::string shape_of(const program::BoundFunction& function, int tensor) {
  using program::Signature;
  const Signature& signature = function.analysis->signature;
  std::vector<i64> extents;
  extents.reserve(signature.tensors[tensor].rank);
  for (int axis = 0; axis < signature.tensors[tensor].rank; ++axis)
    extents.push_back(
        function.integer(signature.first_axis_word(tensor) + axis * Signature::kAxisWords));
  return to_string(Dims(extents));
}

std::string describe(const FunctionFault& fault) {
  const program::Parsed& parsed = fault.function->analysis->parsed;
  program::BoundsEvaluator values(parsed.diagnosis, *fault.function);
  const auto point = Interval<i64>::of;
  values.run({point(fault.sequence), point(fault.head), point(fault.query), point(fault.key)});
  for (int i = 0; i < static_cast<int>(parsed.checks.size()); ++i) {
    const program::Check& check = parsed.checks[i];
    if (values.output(2 * i).low != 0) continue;
    if (check.tensor < 0) return "divides an integer by zero";
    const Interval<i64> index = values.output(2 * i + 1);
    return "reads a captured tensor of shape " + shape_of(*fault.function, check.tensor) +
           " out of range on axis " + std::to_string(check.axis) +
           (index.is_point() ? ", at index " + std::to_string(index.low) : "");
  }
  return "reads a captured tensor out of range";
}

}  // namespace

FunctionState::FunctionState(const Problem& problem, Arena& arena)
    : fault(arena.take<FunctionFault>(1)), problem_(problem) {
  if (!summarizes_mask(problem)) return;
  const program::Hoisted& mask = problem.mask_mod->analysis->summarized;
  const bool by_head =
      ((mask[Axis::query].varies() | mask[Axis::key].varies()) & program::kByHead) != 0;
  heads_ = by_head ? problem.heads : 1;
  const rules::Sequences& sequences = problem.sequences;
  const auto take = [&](Axis axis, int rows, bool packed, int step) {
    const auto runs = rules::Runs::of(sequences.count, rows, packed, step);
    const auto slots = static_cast<int>(mask[axis].outputs.size());
    return Table{runs, slots, arena.take<program::Bounds>(runs.entries * heads_ * slots)};
  };
  const bool packs_keys = sequences.packed() && !problem.cache.on;
  tables_ = {take(Axis::query, sequences.queries, sequences.packed(), kCell),
             take(Axis::key, sequences.keys, packs_keys, kCell),
             take(Axis::key, sequences.keys, packs_keys, kWordCells * kCell)};
}

program::Bounds* FunctionState::summary(Level level, const rules::Sequence& sequence, int head,
                                        int index) const {
  const Table& table = tables_[static_cast<int>(level)];
  const int first_row = level == Level::query_cells ? sequence.first_query : sequence.first_key;
  const i64 entry = table.runs.first(sequence.number, first_row) + index;
  return table.entries + (entry * heads_ + (heads_ > 1 ? head : 0)) * table.slots;
}

rules::Cells FunctionState::cells(const rules::Sequence& sequence, int head, int query_cell,
                                  int word, u32 wanted) const {
  const program::BoundFunction& mask = *problem_.mask_mod;
  const rules::Visibility& visibility = sequence.visibility;
  const rules::Span queries = chunk_within(query_cell, kCell, visibility.queries);
  program::BoundsEvaluator values(mask.analysis->summarized.core, mask);
  const auto decide = [&](Level level, int index, int size) -> rules::Cells {
    values.run(
        {.batch = Interval<i64>::of(sequence.number),
         .head = Interval<i64>::of(head),
         .query = interval_of(queries, first_position(problem_.sequences.positions, sequence)),
         .key = interval_of(chunk_within(index, size, visibility.keys)),
         .hoisted = {summary(Level::query_cells, sequence, head, query_cell),
                     summary(level, sequence, head, index)}});
    if (values.output(1).low == 0) return {.any = 1};
    return {static_cast<u32>(values.output(0).high), static_cast<u32>(values.output(0).low)};
  };
  if (wanted == 0) return {};
  if (count_bits(wanted) > 1) {
    const rules::Cells whole = decide(Level::key_words, word, kWordCells * kCell);
    if (whole.any == whole.all) return {whole.any * wanted, whole.all * wanted};
  }
  rules::Cells found;
  for (; wanted != 0; wanted &= wanted - 1) {
    const int bit = std::countr_zero(wanted);
    const rules::Cells cell = decide(Level::key_cells, word * kWordCells + bit, kCell);
    found = {found.any | cell.any << bit, found.all | cell.all << bit};
  }
  return found;
}

void FunctionState::report_fault() const {
  if (!fault->found) return;
  const char* name = fault->function == problem_.mask_mod.get() ? "mask_mod " : "score_mod ";
  throw std::invalid_argument(
      name + describe(*fault) + ", for b = " + std::to_string(fault->sequence) +
      ", h = " + std::to_string(fault->head) + ", i = " + std::to_string(fault->query) +
      " and j = " + std::to_string(fault->key));
}

InterpreterScratch::InterpreterScratch(Arena& arena, const Problem& problem) {
  std::array<std::size_t, program::kAxes.size()> nodes = {};
  std::array<std::size_t, program::kAxes.size()> outputs = {};
  std::size_t core_nodes = 0;
  for (const auto* function : {problem.score_mod.get(), problem.mask_mod.get()}) {
    if (function == nullptr) continue;
    const program::Staged& staged = function->analysis->staged;
    for (const auto* program : {&staged.value, &staged.valid, &staged.gradient})
      core_nodes = max(core_nodes, program->nodes.size());
    if (problem.directions > 0) core_nodes = max(core_nodes, staged.score_curvature.nodes.size());
    for (std::size_t axis = 0; axis < nodes.size(); ++axis) {
      nodes[axis] = max(nodes[axis], staged.along[axis].nodes.size());
      outputs[axis] = max(outputs[axis], staged.along[axis].outputs.size());
      core_nodes = max(core_nodes, staged.gradient_along[axis].nodes.size());
      core_nodes = max(core_nodes, function->analysis->summarized.along[axis].nodes.size());
    }
  }
  const auto take = [&](std::size_t count, int words) {
    return Area{arena.take<u64>(count * words), arena.take<Lanes>(count)};
  };
  core = take(core_nodes, kRegisterWords);
  for (std::size_t axis = 0; axis < nodes.size(); ++axis) {
    along[axis] = take(nodes[axis], kLineLanes);
    seeds[axis] = arena.take<u64>(outputs[axis] * kLineLanes);
  }
}

}  // namespace ioattn::cpu
