// The gradients of the tensors that score_mod captures. A task rebuilds its tiles of dscores, sums
// them along the tile's rows, columns and diagonals, and only then adds to sums of its own.
#pragma once

#include "cpu/kernel/dscores.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
class CapturedGradients {
 public:
  /// `sums` has room for the elements of call.dcaptured, end to end.
  CapturedGradients(const BackwardCall& call, Arena& arena, double* sums)
      : call_(call), problem_(call.problem), scratch_(arena, problem_), gradients_(call, scratch_) {
    for (const CapturedGradient& gradient : call.dcaptured) {
      sums_[gradient.tensor] = sums;
      sums = std::fill_n(sums, gradient.elements, 0);
    }
  }

  /// Takes every `count`th block of queries from number `first` on, over all sequences and heads.
  void run(int first, int count) {
    const int block_size = backward_block_tiles(problem_) * kQueryTile;
    i64 next = first;
    for (int i = 0; i < problem_.sequences.count; ++i) {
      const rules::Sequence sequence = problem_.sequences[i];
      const Span queries = {0, sequence.visibility.queries};
      const i64 blocks = i64{problem_.heads} * ceil_div(queries.end, block_size);
      for (; next < blocks; next += count) {
        const auto head = static_cast<int>(next % problem_.heads);
        const Tile block = {problem_,
                            sequence,
                            head,
                            head / problem_.group(),
                            chunk_of(queries, static_cast<int>(next / problem_.heads), block_size),
                            {0, sequence.visibility.keys}};
        gradients_.begin_block();
        for_each_tile(call_, block, scratch_, *this);
      }
      next -= blocks;
    }
  }

  void prepare_keys(const Tile& tile, int /*first_key*/) { gradients_.prepare_keys(tile); }

  void step(const Tile& tile, int index, int first_key) {
    gradients_.compute_after_score_mod(tile, index, first_key);
    const TileFunction<T> function(tile, *problem_.score_mod, scratch_.interpreter);
    const program::Staged& staged = function.staged();
    function.compute_lines();
    for (const Axis axis : program::kAxes) {
      const auto slots = staged.along[static_cast<int>(axis)].outputs.size();
      std::memset(function.seeds(axis, 0), 0, slots * InterpreterScratch::kLineLanes * sizeof(u64));
    }
    function.run_core(staged.gradient, scratch_.unmodified_t, scratch_.dscores_t,
                      [&](const Interpreter<T>& core, Span keys) {
                        for (std::size_t i = 1; i < staged.gradient.outputs.size(); ++i)
                          add_from_core(function, core, staged.gradient.output(i), keys,
                                        tile.queries.size());
                        return true;
                      });
    for (const Axis axis : program::kAxes) add_from_line(function, axis);
  }

 private:
  using Axis = program::Axis;

  void add_from_core(const TileFunction<T>& function, const Interpreter<T>& core,
                     const program::Node& sink, Span keys, int queries) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      const int r = key - keys.begin;
      if (sink.op == program::Op::scatter) {
        scatter(core, sink, r, {0, queries});
        continue;
      }
      const T* terms = core.template row<const T>(core.value(sink.operands[0]), r);
      T* sums = function.seeds(sink.axis, sink.slot);
      if (sink.axis == Axis::key) {
        sums[key] = std::accumulate(terms, terms + queries, T{});
        continue;
      }
      if (sink.axis == Axis::distance) sums += kKeyTile - 1 - key;
#pragma omp simd
      for (int i = 0; i < queries; ++i) sums[i] += terms[i];
    }
  }

  void add_from_line(const TileFunction<T>& function, Axis axis) const {
    const program::Program& gradient = function.staged().gradient_along[static_cast<int>(axis)];
    if (gradient.outputs.size() == 1) return;
    const auto line = function.run_along(axis, gradient, scratch_.interpreter.core,
                                         InterpreterScratch::kRegisterWords);
    const Span lanes = function.lanes_along(axis);
    for (std::size_t i = 1; i < gradient.outputs.size(); ++i) {
      for (int r = 0; r * kQueryTile < lanes.end; ++r)
        scatter(line, gradient.output(i), r, part_in(rules::tile_span(r, kQueryTile), lanes));
    }
  }

  void scatter(const Interpreter<T>& values, const program::Node& sink, int r, Span lanes) const {
    const T* terms = values.template row<const T>(values.value(sink.operands[0]), r);
    const i64* offsets = values.template row<const i64>(values.value(sink.operands[1]), r);
    for (int i = lanes.begin; i < lanes.end; ++i) sums_[sink.slot][offsets[i]] += terms[i];
  }

  const BackwardCall& call_;
  const Problem& problem_;
  const BackwardScratch<T> scratch_;
  ScoreGradients<T> gradients_;
  std::array<double*, Function::kMaxTensors> sums_ = {};
};

/// Rounds a run of sums into their gradient, from its element `first` on.
template <class T>
void write_captured(const CapturedGradient& gradient, i64 first, std::span<const double> sums) {
  alignas(IOATTN_VECTOR_BYTES) T rounded[kCapturedRun] = {};
  std::ranges::copy(sums, rounded);
  const View view = {.data = static_cast<char*>(gradient.data) + first * size_of(gradient.dtype),
                     .column_stride = 1};
  unpack(Matrix<T>{.data = rounded}, T{1},
         {view, gradient.dtype, 0, 0, {0, 1}, static_cast<int>(sums.size())});
}

}  // namespace ioattn::cpu::IOATTN_ISA
