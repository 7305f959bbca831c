// Divides the pass for the output's tangent into tasks, each a block of one head's queries.
#pragma once

#include "cpu/isa.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"

namespace ioattn::cpu {

class TangentPlan {
 public:
  TangentPlan(Arena& arena, const Problem& problem, int threads)
      : threads_(threads),
        scratch_(arena,
                 workers(problem, problem.heads, ceil_div(problem.queries, kQueryTile), threads),
                 bytes_of<TangentScratch>(problem)) {}

  void run(const TangentCall& call, const Kernels& kernels) const {
    const Problem& problem = call.problem;
    const i64 copies = i64{problem.sequences.count} * problem.heads;
    with_workers(scratch_.count(), [&](Worker& worker) {
      for (int i = 0; i < problem.sequences.size(); ++i) {
        const rules::Sequence sequence = problem.sequences[i];
        const int length = sequence.visibility.queries;
        const Chunks queries = {
            length,
            chunk_size(length, kQueryTile, backward_block_tiles(problem), copies, threads_)};
        worker.share(queries.count() * problem.heads, [&](i64 index) {
          const TangentTask task = {.sequence = sequence,
                                    .head = static_cast<int>(index % problem.heads),
                                    .queries = queries.from_last(index / problem.heads)};
          kernels.tangent(call, task, scratch_[worker.number()]);
        });
      }
    });
  }

  friend void relocate(TangentPlan& x, const Relocator& to) { to.update(x.scratch_); }

 private:
  int threads_;
  Slots scratch_;
};

}  // namespace ioattn::cpu
