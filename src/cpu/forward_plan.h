// Divides a forward pass into tasks, and its workspace among the threads that take them.
#pragma once

#include "cpu/isa.h"
#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "cpu/split_kv.h"

namespace ioattn::cpu {

class ForwardPlan {
 public:
  ForwardPlan(Arena& arena, const Problem& problem, int threads)
      : problem_(problem),
        threads_(threads),
        block_size_(chunk_size(problem.queries, kQueryTile, forward_block_tiles(problem),
                               i64{problem.batch} * problem.heads, threads)),
        // A task that decodes takes a whole group, so the same parts would make fewer tasks.
        split_(arena, problem, forward_part_rows(problem),
               problem.queries <= kFewQueries ? min(problem.group(), 4) : 1),
        scratch_(arena,
                 workers(problem, problem.heads,
                         max(ceil_div(problem.queries, kQueryTile), split_.max_splits()), threads),
                 scratch_bytes(problem)) {}

  void run(const ForwardCall& call) const {
    const Isa& isa = chosen_isa();
    if (scratch_.count() == 0) return;
    for (const bool combines : {false, true}) {
      if (combines && !split_.on()) return;
      // A few rows are combined sooner than threads are woken.
      const bool alone = combines && problem_.queries <= kFewQueries;
      with_workers(alone ? 1 : scratch_.count(), [&](Worker& worker) {
        for (int i = 0; i < problem_.sequences.size(); ++i) share(worker, call, isa, i, combines);
      });
    }
  }

  friend void relocate(ForwardPlan& x, const Relocator& to) { to.update(x.split_, x.scratch_); }

 private:
  /// Packed sequences may take either kernel.
  static std::size_t scratch_bytes(const Problem& problem) {
    if (problem.queries <= kFewQueries) return bytes_of<DecodeScratch>(problem);
    const std::size_t bytes = bytes_of<ForwardScratch>(problem);
    return problem.sequences.packed() ? max(bytes, bytes_of<DecodeScratch>(problem)) : bytes;
  }

  /// The tasks of sequence `i`: those that attend, or those that combine their parts.
  void share(Worker& worker, const ForwardCall& call, const Isa& isa, int i, bool combines) const {
    const rules::CachedSequence sequence = problem_.cache.sequence(problem_.sequences, i);
    const int queries = sequence.visibility.queries;
    const Parts parts = split_.on() ? split_.parts_of(i, sequence) : Parts{};
    const bool split = parts.count > 1;
    if (queries == 0 || (combines && !split)) return;
    const Stage stage = combines ? Stage::combine : split ? Stage::part : Stage::whole;
    const i64 num_splits = stage == Stage::part ? parts.count : 1;
    const Chunks keys = {sequence.key_rows, split ? parts.keys_per_split : sequence.key_rows};
    const Chunks blocks = {queries, block_size_};
    const bool decodes = has_few_queries(sequence);
    // The heads of a task lie within one run of this many.
    const int run = decodes ? problem_.heads : problem_.group();
    const Chunks heads = {run, heads_together(sequence, num_splits)};
    const i64 head_chunks = problem_.heads / run * heads.count();
    const Kernels& kernels =
        isa.for_pass(problem_.dtype, decodes || problem_.cache.on ? queries : problem_.queries);
    worker.share(num_splits * head_chunks * blocks.count(), [&](i64 index) {
      const i64 chunk = index / blocks.count() % head_chunks;
      const auto first_head = static_cast<int>(chunk / heads.count()) * run;
      // Under a causal mask the last block is the longest task, so it starts first.
      const ForwardTask task = {
          .sequence = sequence,
          .heads = shifted(heads.from_first(chunk % heads.count()), first_head),
          .queries = blocks.from_last(index % blocks.count()),
          .keys = keys.from_first(index / blocks.count() / head_chunks),
          .stage = stage,
          .parts = parts};
      kernels.forward(call, task, scratch_[worker.number()]);
    });
  }

  /// As many heads as fit in a task and keep the threads busy. Decoding takes whole groups.
  [[nodiscard]] int heads_together(const rules::Sequence& sequence, i64 num_splits) const {
    const int queries = sequence.visibility.queries;
    const i64 copies = num_splits * problem_.sequences.count;
    if (has_few_queries(sequence)) {
      const int most = kQueryTile / queries;
      const int group = min(problem_.group(), most);
      return chunk_size(problem_.heads, group, most / group, copies, threads_);
    }
    if (queries > block_size_) return 1;
    const int most = forward_block_tiles(problem_) / ceil_div(queries, kQueryTile);
    return chunk_size(problem_.group(), 1, most, copies * problem_.kv_heads, threads_);
  }

  const Problem& problem_;
  int threads_;
  int block_size_;
  SplitKv split_;
  Slots scratch_;
};

}  // namespace ioattn::cpu
