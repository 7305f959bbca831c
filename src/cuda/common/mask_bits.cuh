// Packs a dense mask into bits, and summarises its cells. A block takes a word's worth of cells, or
// each of its warps does if a word has only one. The same kernel marks the unseen keys, which saves
// a launch.
#pragma once

#include "cuda/common/unseen_keys.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda {

/// Lane i holds rows i and i + 32.
struct CellBits {
  u64 rows[2];
};

/// The lanes go down the rows, which suits a mask whose rows are nearer in memory than its columns.
IOATTN_DEVICE CellBits read_down(const rules::Broadcast& mask, int batch, int head, int top,
                                 int left) {
  constexpr int kAtOnce = 16;
  const int row = top + ptx::lane();
  const int rows = mask.rows_within(top + rules::kCell);
  const auto* bytes = static_cast<const char*>(mask.data) + mask.offset(batch, head, row, left);
  const int columns = mask.columns_within(left + rules::kCell) - left;
  const auto visible = [&](int half, int column) {
    const bool exists = row + 32 * half < rows && column < columns;
    return (exists ? bytes[mask.offset(0, 0, 32 * half, column)] : 0) != 0;
  };
  if (mask.columns == 1) return {{visible(0, 0) ? ~u64{0} : 0, visible(1, 0) ? ~u64{0} : 0}};

  CellBits cell = {};
  IOATTN_NO_UNROLL for (int first = 0; first < rules::kCell; first += kAtOnce) {
    IOATTN_UNROLL for (int half = 0; half < 2; ++half) {
      u32 bits = 0;
      IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i)
        bits |= visible(half, first + i) ? 1U << i : 0;
      cell.rows[half] |= u64{bits} << first;
    }
  }
  return cell;
}

/// The mask must have one row.
IOATTN_DEVICE CellBits read_row(const rules::Broadcast& mask, int batch, int head, int left) {
  const auto half = [&](int key) -> u64 {
    key += ptx::lane();
    return ptx::ballot(key < mask.columns && mask_shows(mask, {batch, head, 0, key}));
  };
  const u64 bits = half(left) | half(left + 32) << 32;
  return {{bits, bits}};
}

/// Tells whether the cell's columns are adjacent in memory, and the aligned Vec16B that hold them
/// lie within the mask.
IOATTN_DEVICE bool has_vectors(const rules::Broadcast& mask, int batch, int head, int top,
                               int left) {
  if (mask.column_stride != 1 || (mask.batch_stride | mask.head_stride | mask.row_stride) < 0)
    return false;
  const auto end = [&](int b, int h, int rows, int columns) {
    return reinterpret_cast<u64>(mask.data) + mask.offset(b, h, rows - 1, columns);
  };
  const u64 first = end(batch, head, top + 1, left);
  const u64 last =
      end(batch, head, min(top + rules::kCell, mask.rows), min(left + rules::kCell, mask.columns));
  return first - first % Vec16B::kBytes >= end(0, 0, 1, 0) &&
         round_up<u64>(last, Vec16B::kBytes) <=
             end(mask.batches - 1, mask.heads - 1, mask.rows, mask.columns);
}

/// Returns a bit for each byte that is not zero.
IOATTN_DEVICE u64 bits_of(const Vec16B& vec) {
  u32 bits = 0;
  IOATTN_UNROLL for (int i = 0; i < 4; ++i) {
    // Such a byte sets its top bit, and the product gathers those four bits.
    const u32 word = vec.words[i];
    const u32 tops = (((word & 0x7f7f7f7fU) + 0x7f7f7f7fU) | word) & 0x80808080U;
    bits |= tops * 0x00204081U >> 28 << 4 * i;
  }
  return bits;
}

/// Each lane reads its own rows, which must pass has_vectors().
IOATTN_DEVICE CellBits read_across(const rules::Broadcast& mask, int batch, int head, int top,
                                   int left) {
  const int columns = min(mask.columns - left, int{rules::kCell});
  CellBits cell = {};
  IOATTN_UNROLL for (int half = 0; half < 2; ++half) {
    const int row = top + 32 * half + ptx::lane();
    if (row >= mask.rows_within(top + rules::kCell)) continue;
    const auto* bytes = static_cast<const char*>(mask.data) + mask.offset(batch, head, row, left);
    const auto lead = static_cast<int>(reinterpret_cast<u64>(bytes) % Vec16B::kBytes);
    IOATTN_UNROLL for (int i = 0; i <= rules::kCell; i += Vec16B::kBytes) {
      const int first = i - lead;
      const u64 bits = bits_of(Vec16B::load(bytes + first, first < columns ? Vec16B::kBytes : 0));
      cell.rows[half] |= i == 0 ? bits >> lead : bits << first % rules::kCell;
    }
    cell.rows[half] &= ~u64{0} >> (rules::kCell - columns);
  }
  return cell;
}

/// Transposes the 32 x 32 bits of which each lane has a row, by swapping ever smaller blocks.
IOATTN_DEVICE u32 transposed(u32 row) {
  IOATTN_UNROLL for (int size = 16; size > 0; size /= 2) {
    const u32 left = ~0U / ((1U << size) + 1);
    const u32 other = ptx::shuffle_xor(row, size);
    row = (ptx::lane() & size) == 0 ? (row & left) | (other & left) << size
                                    : (row & ~left) | (other & ~left) >> size;
  }
  return row;
}

IOATTN_DEVICE CellBits transposed(const CellBits& cell) {
  const auto columns = [&](int first) {
    const auto part = [&](int half) -> u64 {
      return transposed(static_cast<u32>(cell.rows[half] >> first));
    };
    return part(0) | part(1) << 32;
  };
  return {{columns(0), columns(32)}};
}

/// Without vectors, lanes go along whichever axis is nearer in memory.
IOATTN_DEVICE CellBits read_cell(const rules::Broadcast& mask, int batch, int head, int top,
                                 int left) {
  if (mask.rows == 1 && mask.columns > 1) return read_row(mask, batch, head, left);
  // Less 1 and unsigned, the stride of an axis that broadcasts counts as the longest.
  const auto length = [](i64 stride) { return static_cast<u64>(max(stride, -stride) - 1); };
  const bool down = length(mask.row_stride) <= length(mask.column_stride);
  // In this view, a row's columns are the nearer in memory.
  const rules::Broadcast near = down ? mask.transposed() : mask;
  const int row = down ? left : top;
  const int column = down ? top : left;
  const bool across = mask.columns > 1 && has_vectors(near, batch, head, row, column);
  const CellBits cell = across ? read_across(near, batch, head, row, column)
                               : read_down(near.transposed(), batch, head, column, row);
  return across == down ? transposed(cell) : cell;
}

/// All cells of the word must have the same row. Returns the number of keys up to the last visible
/// one. The rest become padding, and so no longer keep a cell from being whole.
IOATTN_DEVICE int cut_off_padding(rules::Cells& cells, const u64* rows) {
  const int last = highest_bit(cells.any | 1);
  const u64 bits = rows[last];
  const bool whole = (bits & (bits + 1)) == 0;
  cells.all |= ~low_bits(whole ? last : last + 1);
  const u32 high = bits >> 32;
  return last * rules::kCell + (high != 0 ? 32 + highest_bit(high) : highest_bit(bits)) + 1;
}

IOATTN_DEVICE void pack_mask(const PackMaskParams& params) {
  __shared__ bool any[32];
  __shared__ bool all[32];
  __shared__ u64 top_rows[32];
  ptx::pdl_launch_dependents();
  if (params.counter != nullptr && blockIdx.x == 0 && threadIdx.x == 0) *params.counter = 0;
  const rules::MaskBits& p = params.dense;
  const rules::Broadcast& mask = p.mask;
  const Index words = {mask.batches, ceil_div(mask.rows, int{rules::kCell}), mask.heads,
                       ceil_div(mask.columns, int{p.kWordColumns})};
  const int lane = ptx::lane();
  const int warps = params.warps_per_word();
  const int teams = kUtilityThreads / 32 / warps;
  const int team = ptx::warp() / warps;
  for (i64 next = i64{blockIdx.x} * teams; next < words.count(); next += i64{gridDim.x} * teams) {
    const bool exists = next + team < words.count();
    const Index word = words.at(next + team);
    const int top = word.row * rules::kCell;
    const int first = word.column * 32;
    const int count = exists ? min(ceil_div(mask.columns, int{rules::kCell}) - first, 32) : 0;
    for (int i = ptx::warp() % warps; i < count; i += warps) {
      const CellBits cell = read_cell(mask, word.batch, word.head, top, (first + i) * rules::kCell);
      IOATTN_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = top + 32 * half + lane;
        if (row < mask.rows) p.bits.at(word.batch, word.head, row, first + i) = cell.rows[half];
      }
      const bool some_visible = ptx::any_lane((cell.rows[0] | cell.rows[1]) != 0);
      const bool some_hidden = ptx::any_lane(~(cell.rows[0] & cell.rows[1]) != 0);
      if (lane == 0) {
        any[team + i] = some_visible;
        all[team + i] = !some_hidden;
        top_rows[team + i] = cell.rows[0];
      }
    }
    ptx::sync_block();
    const int i = mask.columns == 1 ? 0 : lane;
    rules::Cells cells = {.any = ptx::ballot(i < count && any[team + i]),
                          .all = ptx::ballot(i < count && all[team + i])};
    if (exists && threadIdx.x == 32 * team) {
      if (params.key_counts != nullptr)
        params.key_counts[word.batch] = cut_off_padding(cells, top_rows + team);
      p.words.at(word.batch, word.head, word.row, word.column) = cells;
    }
    ptx::sync_block();
  }
  mark_unseen_keys(params.unseen, params.key_counts != nullptr);
}

}  // namespace ioattn::cuda
