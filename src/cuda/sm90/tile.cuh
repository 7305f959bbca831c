// Tiles in shared memory: how they are loaded, written and multiplied.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/origin.cuh"

namespace ioattn::cuda::sm90 {

inline constexpr int kRowBytes = 2 * kPanelColumns;

/// Describes a wgmma operand in shared memory. Its inner axis runs down the rows, or else along
/// them.
template <int kPanelBytes, bool kIsDown>
struct Operand {
  static constexpr bool kDown = kIsDown;

  ptx::Descriptor start;

  /// Returns the same operand, but hides that from the compiler. It would keep all the descriptors
  /// of an operand that a loop does not change, run out of uniform registers, and slow every MMA by
  /// up to a quarter.
  [[nodiscard]] IOATTN_DEVICE Operand afresh(u32 changing_zero) const {
    return {{start.low + changing_zero}};
  }

  /// Returns the part for inner indices from 16 * i on.
  [[nodiscard]] IOATTN_DEVICE ptx::Descriptor block(int i) const {
    return start + (kDown ? i * 16 * kRowBytes : i / 4 * kPanelBytes + i % 4 * 32);
  }
};

/// Lets one producer wait for a tile itself, before the tile's consumers may.
class LoadBarrier {
 public:
  IOATTN_DEVICE void init() {
    barrier.init(1);
    phase_ = 0;
  }

  IOATTN_DEVICE void wait() {
    barrier.wait(phase_);
    phase_ ^= 1;
  }

  ptx::Barrier barrier;

 private:
  u32 phase_;
};

/// A load takes a tensor's columns from `first` on, in at most so many `panels`.
struct ColumnRange {
  static constexpr int kAll = 1024;

  int first = 0;
  int panels = kAll;
};

/// Holds 16-bit values in panels of 64 columns, with the 128-byte swizzle of TMA and wgmma.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kRowBytes;

  char bytes[kPanels * kPanelBytes];

  [[nodiscard]] IOATTN_DEVICE u32 address(int panel = 0) const {
    return ptx::shared_address(bytes) + panel * kPanelBytes;
  }

  /// Returns the rows from `row` on, for an MMA that sums along them from `column`, which must
  /// start a panel.
  [[nodiscard]] IOATTN_DEVICE Operand<kPanelBytes, false> rows(int row = 0, int column = 0) const {
    return {ptx::Descriptor::at(address(column / kPanelColumns) + row * kRowBytes, 16)};
  }

  /// Returns the columns from `column` on, which must start a panel, for an MMA that sums down
  /// them.
  [[nodiscard]] IOATTN_DEVICE Operand<kPanelBytes, true> columns(u32 column = 0) const {
    return {ptx::Descriptor::at(address(column / kPanelColumns), kPanelBytes)};
  }

  /// Returns the byte offset of the eight columns that `column` is among.
  [[nodiscard]] static IOATTN_DEVICE u32 offset(u32 row, u32 column) {
    const u32 chunk = column % kPanelColumns / 8 ^ row % 8;
    return column / kPanelColumns * kPanelBytes + row * kRowBytes + chunk * 16;
  }

  /// Starts to load `kUsed` columns of `range`, and arrives on `done` for them and
  /// `more_bytes`. If they end within a panel, they must be all that the rows have.
  template <int kUsed = kColumns>
  IOATTN_DEVICE void load(Origin origin, ptx::Barrier& done,
                          ptx::Eviction eviction = ptx::Eviction::normal(), u32 more_bytes = 0,
                          ColumnRange range = {}) {
    constexpr int kUsedPanels = ceil_div(kUsed, kPanelColumns);
    done.arrive_expecting(kRows * min(kUsed, range.panels * kPanelColumns) * 2 + more_bytes);
    IOATTN_UNROLL for (int panel = 0; panel < kUsedPanels; ++panel) {
      if (panel >= range.panels) break;
      ptx::tma_load(address(panel), origin.map(panel * kPanelColumns, kUsed),
                    origin.corner(range.first + panel * kPanelColumns), done, eviction);
    }
  }

  /// Loads the tile with zeros in the marked rows. TMA cannot leave rows out, so in that rare case
  /// the thread waits for the tile, clears them, and only then arrives on `done`.
  template <int kUsed = kColumns>
  IOATTN_DEVICE void load(Origin origin, const RowMarks& marks, LoadBarrier& own,
                          ptx::Barrier& done, ptx::Eviction eviction = ptx::Eviction::normal(),
                          u32 more_bytes = 0, ColumnRange range = {}) {
    load<kUsed>(origin, marks.any() ? own.barrier : done, eviction, marks.any() ? 0 : more_bytes,
                range);
    if (!marks.any()) return;
    own.wait();
    IOATTN_NO_UNROLL for (int row = 0; row < kRows; ++row) {
      if (marks.has(row)) clear_row(row);
    }
    ptx::fence_shared_for_async();
    done.arrive_expecting(more_bytes);
  }

  IOATTN_DEVICE void clear_row(int row) {
    constexpr int kFours = kRowBytes / sizeof(ptx::Float4);
    IOATTN_NO_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      auto* fours = reinterpret_cast<ptx::Float4*>(bytes + panel * kPanelBytes + row * kRowBytes);
      IOATTN_UNROLL for (int i = 0; i < kFours; ++i)
        fours[i] = {};
    }
  }

  /// A warp writes 16 x 16 values at multiples of 16.
  IOATTN_DEVICE void write_block(const u32 (&block)[4], u32 row, u32 column, u32 lane) {
    const u32 chunk = (column % kPanelColumns / 8 + lane / 16) ^ (lane % 8);
    ptx::stmatrix(address(column / kPanelColumns) + (row + lane % 16) * kRowBytes + chunk * 16,
                  block);
  }

  template <int kWidth>
  IOATTN_DEVICE void write(const Packed<kWidth>& packed, int row, int column) {
    IOATTN_UNROLL for (int i = 0; i < kWidth / 16; ++i)
      write_block(packed.blocks[i], row, column + 16 * i, ptx::lane());
  }
};

/// TMA leaves a tile's padding alone, so the whole block zeroes it once, before start_block().
template <auto kTile, class... Arrays>
IOATTN_DEVICE void clear_padding(Arrays&... tiles) {
  if constexpr (kTile.columns.are_padded() || kTile.divides_columns != 0) {
    const auto clear = [](auto& array) {
      auto* fours = reinterpret_cast<ptx::Float4*>(&array);
      IOATTN_NO_UNROLL for (u32 i = threadIdx.x; i < sizeof array / sizeof *fours; i += blockDim.x)
        fours[i] = {};
    };
    (clear(tiles), ...);
    ptx::fence_shared_for_async();
  }
}

/// Holds `kCount` tiles, which may be none.
template <class Tile, int kCount>
struct Tiles {
  Tile at[kCount];
};

template <class Tile>
struct Tiles<Tile, 0> {};

template <int kColumns>
IOATTN_DEVICE void fence_operand(Accumulator<kColumns>& tile) {
  tile.for_each([](float& x, int, int) { ptx::fence_operand(x); });
}

template <int kColumns>
IOATTN_DEVICE void fence_operand(Packed<kColumns>& tile) {
  IOATTN_UNROLL for (int i = 0; i < kColumns / 4; ++i)
    ptx::fence_operand(tile.blocks[i / 4][i % 4]);
}

/// Starts result += left * right over `kInner` indices; without `add`, result = left * right.
template <Element kElement, int kInner, int kColumns, class Left, class Right>
IOATTN_DEVICE void start_mma(Accumulator<kColumns>& result, Left&& left, Right right, bool add) {
  constexpr bool kInRegisters = requires { left.blocks; };
  if constexpr (kInRegisters) fence_operand(left);
  if (add) fence_operand(result);
  ptx::wgmma_fence();
  IOATTN_UNROLL for (int i = 0; i < kInner / 16; ++i) {
    using Wgmma = ptx::Wgmma<kColumns>;
    if constexpr (kInRegisters) {
      Wgmma::template run<kElement, false, Right::kDown>(result.values, left.blocks[i],
                                                         right.block(i), add || i > 0);
    } else {
      Wgmma::template run<kElement, Left::kDown, Right::kDown>(result.values, left.block(i),
                                                               right.block(i), add || i > 0);
    }
  }
  ptx::wgmma_commit_group();
}

/// Starts result += left * right as two MMAs, of which the first has `kFirst` columns.
template <Element kElement, int kFirst, int kColumns, int kInner, class Right>
IOATTN_DEVICE void start_split_mma(Accumulator<kColumns>& result, Packed<kInner>& left, Right first,
                                   Right second) {
  auto& early = reinterpret_cast<Accumulator<kFirst>&>(result);
  auto& late = reinterpret_cast<Accumulator<kColumns - kFirst>&>(result.values[kFirst / 2]);
  fence_operand(left);
  fence_operand(result);
  ptx::wgmma_fence();
  IOATTN_UNROLL for (int i = 0; i < kInner / 16; ++i) {
    ptx::Wgmma<kFirst>::template run<kElement, false, true>(early.values, left.blocks[i],
                                                            first.block(i), true);
    ptx::Wgmma<kColumns - kFirst>::template run<kElement, false, true>(late.values, left.blocks[i],
                                                                       second.block(i), true);
  }
  ptx::wgmma_commit_group();
}

/// Waits for all but the latest `kPending` MMAs. Name the registers that the finished ones used:
/// they may be touched only from here on.
template <int kPending, class... Used>
IOATTN_DEVICE void wgmma_wait(Used&... tiles) {
  ptx::wgmma_wait_group<kPending>();
  (fence_operand(tiles), ...);
}

}  // namespace ioattn::cuda::sm90
