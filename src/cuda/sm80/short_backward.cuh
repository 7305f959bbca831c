// The whole backward pass for short sequences, in one kernel. A block takes one KV head of a
// sequence whose queries and keys fit one tile, so no other block adds to its dQ, and it finds the
// rows' statistics itself. A step takes one query head, and every barrier counts the whole block:
//
//   Barrier in a step         Once it is passed
//   before dO . O             the tiles have arrived
//   before S                  the statistics are complete
//   before dV, dK and dQ      P and dS are in the exchange
//   before the store of dQ    dQ has taken the place of O, and Q and dO are free
//
// For the bias's gradient, a block sums the dS of its run of sequences in registers.
#pragma once

#include "cuda/common/row_statistics.cuh"
#include "cuda/sm80/backward.cuh"
#include "cuda/sm80/short_runs.cuh"

namespace ioattn::cuda::sm80 {

template <KernelTraits kTraits, BackwardTile kTile>
struct ShortBackwardShared : BackwardShared<kTraits, kTile> {
  SharedTile<kTraits.element, kTile.queries, kTile.width, kTile.threads()> out;
  float lse_rests[kTile.queries];
};

template <KernelTraits kTraits, Method kMethod, BackwardTile kTile, ShortPass kPass>
class ShortBackwardBlock : BackwardBlock<kTraits, kMethod, kTile, false> {
  using Block = BackwardBlock<kTraits, kMethod, kTile, false>;

 public:
  IOATTN_DEVICE explicit ShortBackwardBlock(const ShortBackwardParams& p) : Block(p), p_(p) {}

  IOATTN_DEVICE void run() {
    const ShortRun<kTile.keys, kPass> run(p_.sequences, p_.runs);
    const auto bias = bias_of_run<kTraits, kPass, kTile.queries, true>(p_, run.head, this->key());
    run.for_each_sequence([&](const rules::Sequence& sequence) {
      take_sequence(sequence, run.head, bias);
      if constexpr (kPass.has_runs()) ptx::sync_block();
    });
    if constexpr (kPass.sums_bias != 0) store_bias_sums(run.number, run.head);
  }

 private:
  using Block::work;
  using typename Block::Scores;
  using Shared = ShortBackwardShared<kTraits, kTile>;
  static constexpr Element kElement = kTraits.element;
  static_assert(sizeof(Shared) == kTile.short_shared_bytes(kElement));
  static_assert(kTile.queries == kTile.keys && kTile.bands == 1 && kTile.sharers() == 1);

  static IOATTN_DEVICE Shared& shared() { return ptx::shared_memory<Shared>(); }

  [[nodiscard]] IOATTN_DEVICE int first_row() const { return this->warp_ * kWarpRows; }

  IOATTN_DEVICE void take_sequence(const rules::Sequence& sequence, int kv_head, const auto& bias) {
    const Share share = {.kv_head = kv_head, .tiles = this->scheduler_.tiles_seeing(sequence, 0)};
    this->set_work_tile({{sequence, kv_head, 0}, share});
    this->load_keys({});
    this->dk_[0].clear();
    this->dv_[0].clear();
    const int group = kPass.grouped != 0 ? p_.group : 1;
    IOATTN_NO_UNROLL for (int i = 0; i < group; ++i)
      take_step(kv_head * group + i, i == 0, bias);
    this->store_gradients(this->gain_of(work().sequence));
  }

  IOATTN_DEVICE void take_step(int head, bool is_first, const auto& bias) {
    Step step = {{.tile = 0}, head};
    load_queries(step);
    // The statistics and the masks are read while the tiles are on their way.
    const StatisticsWriter<kElement> writer(p_.rows, work().sequence, head,
                                            first_row() + ptx::lane() % kWarpRows,
                                            ptx::lane() < kWarpRows);
    const RowMarks marks = is_first ? this->key_marks() : RowMarks{};
    const rules::Visited visit = is_always_partial<kTraits.features>(p_.by_key)
                                     ? rules::Visited{work().share.tiles.end - 1, true}
                                     : this->scheduler_.query_tiles(work(), head).last_before(1);
    step.partial = visit.partial;
    const bool visited = visit.tile >= 0;
    const bool busy = visited && this->sees_any(step);
    Visible visible = {};
    if (busy && ptx::any_lane(this->masks_of(step) != 0)) visible = this->visible_in(step, 0);
    if (marks.any()) {
      finish_copies();
      this->load_keys(marks);
    }
    store_statistics(writer, head);

    const float gain = this->gain_of(work().sequence);
    const Sources sources = {[&](int) -> auto& { return bias; }, [&](int) { return visible; },
                             [] { return shared().lse_rests; }};
    this->differentiate(step, busy, sources, [&](Scores& ds) {
      if constexpr (kPass.sums_bias != 0)
        bias_sums_.for_each([&](float& x, int r, int c) { x = ptx::fma(ds[0].at(r, c), gain, x); });
    });
    ptx::sync_block();

    typename Block::Dq dq = {};
    if (visited) this->multiply_dq(dq);
    for_each_band<kTile.dq_bands()>(
        [&](int band) { dq[band].scale_rows({p_.scale * gain, p_.scale * gain}); });
    shared().out.rows(this->dq_row(), this->dq_column()).write(dq);
    if (busy) this->add_dv_and_dk();
    ptx::sync_block();
    // The next step's loads need no barrier, as a thread fills just the bytes that it reads here.
    shared().out.store(this->queries(p_.dq, step));
  }

  IOATTN_DEVICE void load_queries(const Step& step) const {
    shared().q[0].template load<kTraits.dim>(this->queries(p_.q, step));
    shared().dout[0].template load<kTraits.v_dim>(this->queries(p_.dout, step));
    shared().out.template load<kTraits.v_dim>(this->queries(p_.out, step));
  }

  /// Waits for the step's tiles. prepare.cuh says why an MMA sums dO . O.
  IOATTN_DEVICE void store_statistics(const StatisticsWriter<kElement>& writer, int head) const {
    const int first = first_row();
    const int row = ptx::lane() % kWarpRows;
    u32 blind = 0;
    if (ptx::any_lane(writer.may_be_blind()))
      blind =
          find_blind_queries<kElement>(p_.rows, work().sequence, head, first, low_bits(kWarpRows));
    finish_copies();

    Accumulator<16> products[1] = {};
    Block::Mma::template add<kTraits.v_dim>(products, shared().out.rows(first),
                                            shared().dout[0].rows(first));
    const float dot = diagonal_of(products[0]);
    if (blind != 0) {
      shared().q[0].clear_rows(first, blind);
      shared().dout[0].clear_rows(first, blind);
    }
    writer.store(dot, (blind >> row & 1) != 0, shared().statistics[0], shared().lse_rests);
    ptx::sync_block();
  }

  IOATTN_DEVICE void store_bias_sums(int run, int head) {
    const rules::Broadcast sums = p_.bias_sums;
    bias_sums_.for_each([&](float x, int r, int c) {
      const int key = this->key() + thread_row(r);
      const int query = thread_column() + column_offset(c);
      if (query >= sums.rows || key >= sums.columns) return;
      const i64 index = sums.offset(run, head, query, key);
      if (sums.is_float32) return store_number<Element::fp32>(x, sums.data, index);
      store_number<kElement>(x, sums.data, index);
    });
  }

  const ShortBackwardParams& p_;
  Accumulator<kTile.queries> bias_sums_ = {};
};

template <KernelTraits kTraits, Method kMethod, BackwardTile kTile, ShortPass kPass>
IOATTN_DEVICE void short_backward(const ShortBackwardParams& p) {
  ShortBackwardBlock<kTraits, kMethod, kTile, kPass>(p).run();
}

}  // namespace ioattn::cuda::sm80
