// Tiles in shared memory. They lie in panels that are 128 or 64 bytes wide, in which a row's
// 16-byte vectors are permuted by the row's number, so that eight rows of one column lie in
// different banks.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/sm80/copy.cuh"

namespace ioattn::cuda::sm80 {

/// Views a tile from one corner on. As an operand, its inner axis runs down the rows, or else along
/// them.
template <Element kElement, int kRows, bool kIsDown, int kPanel = kPanelBytes>
struct View {
  static constexpr bool kDown = kIsDown;
  static constexpr int kBytes = bytes_of(kElement);

  char* bytes;
  u32 row;     ///< This is a multiple of 8.
  u32 column;  ///< This is a multiple of the power of two that holds the columns in use.

  /// The lane's own place and a constant step are apart, so that all steps share a few registers.
  /// A step goes down by multiples of 8, and its columns share no bit with the lane's.
  template <class T = char>
  [[nodiscard]] IOATTN_DEVICE T* at(u32 lane_row, u32 lane_column, u32 down, u32 across) const {
    const u32 byte = (column + lane_column) * kBytes;
    const u32 own = (byte / kPanel * kRows + row + lane_row) * kPanel +
                    (byte % kPanel ^ lane_row % 8 / (kPanelBytes / kPanel) * Vec16B::kBytes);
    const u32 step = across * kBytes;
    const u32 within = step % Vec16B::kBytes;
    const u32 beyond = (step / kPanel * kRows + down) * kPanel + within;
    return reinterpret_cast<T*>(bytes + (own ^ (step % kPanel - within)) + beyond);
  }

  /// A warp writes one block of Packed, `across` columns on.
  IOATTN_DEVICE void write_block(const u32 (&block)[4], int across, int lane, int down = 0) const {
    if constexpr (ptx::kCodePath >= 90) {
      ptx::stmatrix(ptx::shared_address(at(lane % 16, lane / 16 * 8, down, across)), block);
    } else {
      IOATTN_UNROLL for (int i = 0; i < 4; ++i)
        *at<u32>(thread_row(0, lane), thread_column(lane), down + i % 2 * 8, across + i / 2 * 8) =
            block[i];
    }
  }

  /// A warp rounds its values, and writes them.
  template <int kBands, int kColumns>
  IOATTN_DEVICE void write(Accumulator<kColumns> (&bands)[kBands]) const {
    IOATTN_UNROLL for (int band = 0; band < kBands; ++band) {
      if constexpr (kElement == Element::fp32) {
        bands[band].for_each([&](float& x, int r, int c) {
          if (c % 2 != 0) return;
          *at<ptx::Float2>(thread_row(0), thread_column(), band * kWarpRows + 8 * r,
                           column_offset(c)) = {x, bands[band].at(r, c + 1)};
        });
      } else {
        const Packed<kColumns> packed = bands[band].template pack<kElement>();
        IOATTN_UNROLL for (int i = 0; i < kColumns / 16; ++i)
          write_block(packed.blocks[i], 16 * i, ptx::lane(), band * kWarpRows);
      }
    }
  }
};

/// All `kThreads` of a block load and store it together.
template <Element kElement, int kRows, int kColumns, int kThreads>
class alignas(kPanelBytes) SharedTile {
  static constexpr TileShape kShape = {bytes_of(kElement), kRows, kColumns, kThreads};
  static constexpr int kPanel = kShape.panel_bytes();

 public:
  static constexpr int kWidth = kColumns;

  /// Returns an operand for an MMA that sums along the rows.
  IOATTN_DEVICE View<kElement, kRows, false, kPanel> rows(u32 row = 0, u32 column = 0) {
    return {bytes_, row, column};
  }

  /// Returns an operand for an MMA that sums down the columns.
  IOATTN_DEVICE View<kElement, kRows, true, kPanel> columns(u32 column = 0) {
    return {bytes_, 0, column};
  }

  /// Starts to load the panels of the first `kUsed` columns, with zeros for what the region lacks
  /// and for the marked rows.
  template <int kUsed = kColumns>
  IOATTN_DEVICE void load(const Region& from, const RowMarks& marks = {}) {
    if (marks.any()) return load_unmarked<kUsed>(from, marks);
    for_each_vec<kUsed>(from,
                        [](char* own, char* far, bool exists) { start_copy(own, far, exists); });
  }

  /// A warp zeroes those of the 16 rows from `first` on that have a bit in `marks`.
  IOATTN_DEVICE void clear_rows(int first, u32 marks) {
    IOATTN_NO_UNROLL for (int row = ptx::lane() / kPanelVecs; row < kWarpRows;
                          row += 32 / kPanelVecs) {
      IOATTN_NO_UNROLL for (int byte = ptx::lane() % kPanelVecs * Vec16B::kBytes;
                            byte < kColumns * kBytes; byte += kPanel) {
        if ((marks >> row & 1) != 0) Vec16B{}.store(rows(first).at(row, byte / kBytes, 0, 0));
      }
    }
  }

  IOATTN_DEVICE void store(const Region& to) {
    for_each_vec<kColumns>(to, [](char* own, char* far, bool exists) {
      const Vec16B vec = *reinterpret_cast<const Vec16B*>(own);
      if (exists) vec.store(far);
    });
  }

 private:
  static constexpr int kBytes = bytes_of(kElement);
  static constexpr int kPanelVecs = kPanel / Vec16B::kBytes;
  static constexpr int kRowsAtOnce = kThreads / kPanelVecs;

  /// This is rare, so its code is short rather than fast.
  template <int kUsed>
  IOATTN_DEVICE void load_unmarked(const Region& from, const RowMarks& marks) {
    constexpr u32 kRowVecs = round_up(kUsed * kBytes, kPanel) / Vec16B::kBytes;
    IOATTN_NO_UNROLL for (u32 i = ptx::fresh_thread(); i < kRows * kRowVecs; i += kThreads) {
      const auto row = static_cast<int>(i / kRowVecs);
      const auto byte = static_cast<int>(i % kRowVecs * Vec16B::kBytes);
      start_copy(rows().at(row, byte / kBytes, 0, 0), from.from_row(row).data + byte,
                 row < from.rows && byte < from.row_bytes && !marks.has(row));
    }
  }

  /// Calls visit(here, in the region, whether the region has it) for the thread's vectors.
  template <int kUsed, class Visit>
  IOATTN_DEVICE void for_each_vec(const Region& region, Visit visit) {
    const u32 thread = ptx::fresh_thread();
    const int row = static_cast<int>(thread / kPanelVecs);
    const int byte = static_cast<int>(thread % kPanelVecs * Vec16B::kBytes);
    static_assert(kRows % kRowsAtOnce == 0);
    char* far = region.data + (row * region.row_stride + byte);
    IOATTN_UNROLL for (int down = 0; down < kRows; down += kRowsAtOnce) {
      IOATTN_UNROLL for (int first = 0; first < kUsed * kBytes; first += kPanel) {
        const bool exists = row < region.rows - down && byte < region.row_bytes - first;
        visit(rows().at(row + down % 8, byte / kBytes, down / 8 * 8, first / kBytes), far + first,
              exists);
      }
      far += kRowsAtOnce * region.row_stride;
    }
  }

  char bytes_[kShape.size()];
};

}  // namespace ioattn::cuda::sm80
