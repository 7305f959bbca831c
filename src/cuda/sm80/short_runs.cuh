// What the two kernels for short sequences share: a block's run of sequences, and their bias.
#pragma once

#include "cuda/common/scores.cuh"
#include "cuda/sm80/params.h"

namespace ioattn::cuda::sm80 {

/// Heads are adjacent among the blocks, as they usually are in memory.
template <int kRows, ShortPass kPass>
class ShortRun {
 public:
  int number;
  int head;

  IOATTN_DEVICE ShortRun(const rules::Sequences& sequences, const SequenceRuns& runs)
      : number(static_cast<int>(blockIdx.x / static_cast<u32>(runs.heads))),
        head(static_cast<int>(blockIdx.x % static_cast<u32>(runs.heads))),
        sequences_(sequences),
        runs_(runs) {}

  template <class Visit>
  IOATTN_DEVICE void for_each_sequence(Visit visit) const {
    if constexpr (!kPass.has_runs()) return visit(sequences_.batch_entry(number));
    const rules::Span run = rules::tile_span(number, runs_.length);
    if constexpr (kPass.packed != 0) {
      for_each_packed(run.begin, min(run.end, *runs_.served), visit);
    } else {
      // What all sequences have in common is worked out once.
      rules::Sequence sequence = sequences_.batch_entry(run.begin);
      IOATTN_NO_UNROLL for (int i = run.begin; i < min(run.end, sequences_.count); ++i) {
        if constexpr (kPass.has_lengths != 0) sequence = sequences_.batch_entry(i);
        sequence.number = sequence.batch = i;
        visit(sequence);
      }
    }
  }

 private:
  template <class Visit>
  IOATTN_DEVICE void for_each_packed(int first, int end, Visit visit) const {
    IOATTN_NO_UNROLL for (; first < end; first += 32) {
      const int own = first + ptx::lane();
      u32 left = ptx::ballot(own < end && takes(own));
      IOATTN_NO_UNROLL for (; left != 0; left &= left - 1)
        visit(sequences_.packed_sequence(first + lowest_bit(left)));
    }
  }

  /// Each size of tile has a launch of its own, for the packed sequences that fit no smaller one.
  [[nodiscard]] IOATTN_DEVICE bool takes(int i) const {
    const int rows = rows_to_hold(sequences_.packed_sequence(i));
    return rows <= kRows && rows > (kRows > kWarpRows ? kRows / 2 : 0);
  }

  const rules::Sequences& sequences_;
  const SequenceRuns& runs_;
};

/// A mask that differs from score to score seldom hides or shows all of a short sequence, so its
/// summary is not worth reading.
template <Features kOn>
IOATTN_DEVICE bool is_always_partial(const rules::SideMasks& masks) {
  return kOn.mask != 0 && kOn.block_mask == 0 && kOn.mask_mod == 0 && masks.dense.mask.rows > 1 &&
         masks.dense.mask.columns > 1;
}

/// This source of the bias holds a warp's part of one head in registers.
template <int kColumns>
struct KeptBias {
  Accumulator<16> blocks[kColumns / 16];

  [[nodiscard]] IOATTN_DEVICE Accumulator<16> block(int column, int /*lane*/) const {
    return blocks[column / 16];
  }
};

/// Returns the source of the bias for a warp's `kColumns`, from its row `first` on.
template <KernelTraits kTraits, ShortPass kPass, int kColumns, bool kKeyRows>
IOATTN_DEVICE auto bias_of_run(const Weighting& p, int head, int first) {
  if constexpr (kPass.keeps_bias != 0) {
    const rules::Sequence whole = {
        .visibility = rules::Visibility::full(p.sequences.queries, p.sequences.keys)};
    const WarpTile<kKeyRows> tile = {whole, head, kKeyRows ? 0 : first, kKeyRows ? first : 0};
    const TileMap<kKeyRows> map(p.sequences.positions, tile);
    KeptBias<kColumns> kept;
    IOATTN_UNROLL for (int column = 0; column < kColumns; column += 16) {
      kept.blocks[column / 16] = read_bias<bias_element(kTraits.element, kTraits.features)>(
          p.scores.bias, map, column, ptx::lane());
    }
    return kept;
  } else {
    return GlobalBias{};
  }
}

}  // namespace ioattn::cuda::sm80
