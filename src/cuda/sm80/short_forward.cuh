// The forward pass for short sequences. A block takes one head of a sequence whose queries and
// keys fit one tile. Memory sets the speed, so all loads start at once, and blocks are small enough
// for many to be in flight. A block barrier follows the loads, and another precedes the store.
#pragma once

#include "cuda/sm80/forward.cuh"
#include "cuda/sm80/short_runs.cuh"

namespace ioattn::cuda::sm80 {

template <KernelTraits kTraits, Method kMethod, ForwardTile kTile, ShortPass kPass>
class ShortForwardBlock : ForwardBlock<kTraits, kMethod, kTile> {
  using Block = ForwardBlock<kTraits, kMethod, kTile>;

 public:
  using Block::Block;

  IOATTN_DEVICE void run() {
    const ShortRun<kTile.keys, kPass> run(p_.sequences, p_.runs);
    const auto bias =
        bias_of_run<kTraits, kPass, kTile.keys, false>(p_, run.head, this->warp_row());
    // A thread loads Q into just the bytes that it has stored O from, and a barrier comes before
    // the next O.
    run.for_each_sequence([&](const rules::Sequence& sequence) {
      work_ = {sequence, run.head, 0};
      this->softmax_[0] = {};
      this->out_[0].clear();
      attend(bias);
      this->store_results();
    });
  }

 private:
  using Block::p_;
  using Block::shared_;
  using Block::work_;

  IOATTN_DEVICE void attend(const auto& bias) {
    rules::Visited step = {.tile = 0};
    shared_.q.template load<kTraits.dim>(this->queries());
    shared_.k.template load<kTraits.dim>(this->keys(p_.k, step));
    this->load_values(step, {});
    // The masks are read while the tiles are on their way.
    const RowMarks marks = this->marks_in(step);
    step = is_always_partial<kTraits.features>(p_.masks)
               ? rules::Visited{0, true}
               : this->scheduler_.key_tiles(work_).last_before(1);
    const bool busy = step.tile == 0 && this->sees_any(step);
    Visible visible = {};
    if (busy && ptx::any_lane(this->masks_of(step) != 0)) visible = this->visible_in(step, 0);
    finish_copies();
    if (marks.any()) {
      this->load_values({.tile = 0}, marks);
      finish_copies();
    }
    if (!busy) return;
    typename Block::Scores scores[1] = {};
    this->multiply_keys(scores, step);
    this->weigh(scores, step, [&](int) -> auto& { return bias; }, [&](int) { return visible; });
    Block::Mma::template add<kTile.keys>(this->out_, scores, shared_.v.columns());
  }
};

template <KernelTraits kTraits, Method kMethod, ForwardTile kTile, ShortPass kPass>
IOATTN_DEVICE void short_forward(const ForwardParams& p) {
  ShortForwardBlock<kTraits, kMethod, kTile, kPass>(p).run();
}

}  // namespace ioattn::cuda::sm80
