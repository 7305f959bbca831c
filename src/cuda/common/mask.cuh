// Which of a thread's scores are visible. A hidden score is replaced, not added to, so a NaN in it
// is lost.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/functions/function.cuh"

namespace ioattn::cuda {

/// Bit c of rows[r] stands for the thread's value at (r, c), in a tile of up to 128 columns.
struct Visible {
  u32 rows[2];

  IOATTN_DEVICE void operator&=(const Visible& other) {
    rows[0] &= other.rows[0];
    rows[1] &= other.rows[1];
  }

  IOATTN_DEVICE void operator|=(const Visible& other) {
    rows[0] |= other.rows[0];
    rows[1] |= other.rows[1];
  }

  template <int kColumns>
  IOATTN_DEVICE void hide_others(Accumulator<kColumns>& scores) const {
    static_assert(Accumulator<kColumns>::kThreadColumns <= 32);
    IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
      IOATTN_UNROLL for (int c = 0; c < scores.kThreadColumns; ++c) {
        scores.at(r, c) = (rows[r] & 1U << c) != 0 ? scores.at(r, c) : -ptx::infinity();
      }
    }
  }
};

/// Counts the thread's columns that are among the tile's first `count`.
IOATTN_DEVICE u32 columns_before(int count, int lane) {
  const u32 ahead = max(count - thread_column(lane), 0);
  return ahead / 8 * 2 + min(ahead % 8, 2U);
}

/// Returns a bit for each of the thread's columns within `span`, in a tile that starts at `first`.
/// A side that is not bounded is left open.
template <bool kBegins = true, bool kEnds = true>
IOATTN_DEVICE u32 columns_within(rules::Span span, int first, int lane) {
  const u32 begin = kBegins ? columns_before(span.begin - first, lane) : 0;
  const u32 end = columns_before(span.end - first, lane);
  return ptx::run_of_bits(begin, kEnds ? end - begin : 32);
}

/// Without `kWindow`, keys are hidden on one side only.
template <bool kWindow, bool kKeyRows>
IOATTN_DEVICE Visible in_sight(const WarpTile<kKeyRows>& tile) {
  const int lane = ptx::fresh_lane();
  const rules::Visibility& visibility = tile.sequence.visibility;
  const auto bits = [&](int r) {
    const int row = tile.row() + thread_row(r, lane);
    const rules::Span seen = kKeyRows ? visibility.queries_of(row) : visibility.keys_of(row);
    return columns_within < kWindow || kKeyRows, kWindow || !kKeyRows > (seen, tile.column(), lane);
  };
  return {{bits(0), bits(1)}};
}

/// read(row, cell) gives a bit for each of a row's columns in one cell.
template <int kColumns, class Read>
IOATTN_DEVICE Visible in_bits(u32 row, u32 column, Read read) {
  const int lane = ptx::fresh_lane();
  Visible visible = {};
  IOATTN_UNROLL for (int r = 0; r < 2; ++r) {
    IOATTN_UNROLL for (int first = 0; first < kColumns; first += rules::kCell) {
      u64 bits = read(static_cast<int>(row) + thread_row(r, lane),
                      static_cast<int>((column + first) / rules::kCell));
      bits >>= thread_column(lane) + (kColumns < rules::kCell ? column % rules::kCell : 0);
      // The thread has two bits of each byte. The product gathers four such pairs at the top.
      const auto gather = [](u32 x) { return (x & 0x03030303U) * 0x01041040U >> 24; };
      visible.rows[r] |= (gather(bits) | gather(bits >> 32) << 8) << first / 4;
    }
  }
  return visible;
}

template <int kColumns>
IOATTN_DEVICE Visible in_mask(const rules::MaskBits& mask, int sequence, int head, u32 row,
                              u32 column) {
  return in_bits<kColumns>(
      row, column, [&](int own, int cell) { return mask.bits.read(sequence, head, own, cell); });
}

/// shows(r, n) tests the value n columns past the thread's first. The loop keeps the code short.
template <int kColumns, int kAtOnce = 1, class Shows>
IOATTN_DEVICE Visible one_by_one(Shows shows) {
  Visible visible = {};
  IOATTN_UNROLL_BY(kAtOnce) for (int c = 0; c < Accumulator<kColumns>::kThreadColumns; ++c) {
    IOATTN_UNROLL for (int r = 0; r < 2; ++r)
      visible.rows[r] |= shows(r, column_offset(c)) ? 1U << c : 0;
  }
  return visible;
}

template <class Function, int kColumns, bool kKeyRows>
IOATTN_DEVICE Visible in_function(const rules::FunctionCells& all, const WarpTile<kKeyRows>& tile) {
  const u32 row = tile.row();
  const u32 column = tile.column();
  const int cell_row = static_cast<int>(row / rules::kCell);
  const rules::CellRows rows = all.rows_of<kKeyRows>(tile.sequence, tile.head);
  if (cell_row >= rows.rows) return {};
  const u32 index = rows.index(cell_row, static_cast<int>(column / all.kWordColumns));
  const rules::Cells word = all.words[index];
  const u32 stored = all.stored[index];
  const u64* places = all.bits_of<kKeyRows>(tile.sequence, tile.head, cell_row);
  Visible visible = in_bits<kColumns>(row, column, [&](u32 own, u32 cell) {
    // This load does not wait for the word's, and so may read a place that holds nothing.
    const u64 bits = places[all.place_of(cell) * rules::kCell + own % rules::kCell];
    return (stored >> cell % 32 & 1) != 0 ? bits : 0 - u64{word.any >> cell % 32 & 1};
  });
  const u32 unstored = (word.any & ~word.all & ~stored) >> column / rules::kCell % 32 &
                       low_bits(ceil_div(kColumns, rules::kCell));
  if (!ptx::any_lane(unstored != 0)) return visible;
  const int lane = ptx::fresh_lane();
  visible &= one_by_one<kColumns>([&](int r, int n) {
    const int down = tile.row() + thread_row(r, lane);
    const int across = tile.column() + thread_column(lane) + n;
    return (unstored >> n / rules::kCell & 1) == 0 ||
           function_shows<Function>(point_at(all.arguments, all.positions, tile.sequence, tile.head,
                                             kKeyRows ? across : down, kKeyRows ? down : across));
  });
  return visible;
}

IOATTN_DEVICE Visible in_blocks(const rules::Layout& layout, int sequence, int head, u32 row,
                                u32 column) {
  // A warp's tile touches at most two rows of nine blocks; each half of the warp reads one.
  const int lane = ptx::fresh_lane();
  const u32 top = row / layout.row_size;
  const u32 left = column / layout.column_size;
  const u32 blocks =
      ptx::ballot(layout.has_block(sequence, head, top + lane / 16, left + lane % 16));

  // Lane c looks up column number c for each of the four threads that share a row.
  u32 upper = 0;
  u32 lower = 0;
  IOATTN_UNROLL for (int thread = 0; thread < 4; ++thread) {
    const u32 block = (column + 2 * thread + column_offset(lane)) / layout.column_size - left;
    const u32 in_upper = ptx::ballot((blocks >> block & 1) != 0);
    const u32 in_lower = ptx::ballot((blocks >> block & 1 << 16) != 0);
    if (lane % 4 == thread) {
      upper = in_upper;
      lower = in_lower;
    }
  }
  const int upper_rows = (top + 1) * layout.row_size - row;
  return {{thread_row(0, lane) < upper_rows ? upper : lower,
           thread_row(1, lane) < upper_rows ? upper : lower}};
}

/// These flags say why a tile of scores needs a mask.
enum Masks : int { kPositions = 1, kCells = 2 };

IOATTN_RULE int masks_for(bool all_in_sight, bool hidden_cells) {
  return (all_in_sight ? 0 : kPositions) | (hidden_cells ? kCells : 0);
}

/// Tells whether a backward pass's tile needs no mask for its positions. Queries past the last get
/// no weight anyway, unless score_mod makes NaN of their scores.
template <Features kOn>
IOATTN_DEVICE bool backward_sees_all(const rules::Visibility& visibility, rules::Span queries,
                                     rules::Span keys) {
  return visibility.sees_all(queries, keys) &&
         (kOn.score_mod == 0 || queries.end <= visibility.queries);
}

template <Features kOn, int kColumns, bool kKeyRows>
IOATTN_DEVICE Visible find_visible(const rules::SideMasks& masks, const WarpTile<kKeyRows>& tile,
                                   int why) {
  Visible visible = in_sight < kOn.window != 0 || (kKeyRows && kOn.score_mod != 0) > (tile);
  if (!kOn.skips_cells() || !ptx::any_lane((why & kCells) != 0)) return visible;
  const int sequence = tile.sequence.number;
  if constexpr (kOn.mask != 0) {
    visible &= in_mask<kColumns>(masks.dense, sequence, tile.head, tile.row(), tile.column());
  }
  if constexpr (kOn.block_mask != 0) {
    if (kOn.mask_mod == 0 || !masks.function.holds_blocks)
      visible &= in_blocks(masks.blocks.layout, sequence, tile.head, tile.row(), tile.column());
  }
  if constexpr (kOn.mask_mod != 0)
    visible &= in_function<MaskMod<kOn.mask_mod != 0>, kColumns>(masks.function, tile);
  return visible;
}

/// Returns the tiles `within` a row of tiles that the masks do not hide wholly.
template <Features kOn, int kRows, int kColumns, bool kKeyRows = false>
IOATTN_DEVICE auto visited_tiles(const rules::SideMasks& masks, const rules::Sequence& sequence,
                                 int head, int row, rules::Span within) {
  rules::CellRows shown;
  if constexpr (kOn.mask_mod != 0) shown = masks.function.rows_of<kKeyRows>(sequence, head);
  return masks.visited<kOn.block_mask != 0, kOn.mask != 0, kRows, kColumns, kOn.mask_mod != 0>(
      sequence.number, head, row, within, shown);
}

}  // namespace ioattn::cuda
