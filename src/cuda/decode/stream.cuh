// Tiles of keys and of values alternate in one pipeline in shared memory. Each warp loads 16 of a
// tile's keys, so warps that also compute on their own keys never wait for one another. A latent
// cache has tiles of keys alone.
#pragma once

#include "cuda/decode/eight_bits.cuh"
#include "cuda/decode/key_rows.cuh"
#include "cuda/decode/masks.cuh"

namespace ioattn::cuda::decode {

template <KernelTraits kTraits, Tile kTile>
class KeyStream {
 public:
  using Shown = ShownTiles<kTraits.features.mask_mod != 0 && kTile.has_many_rows(), kTile.keys()>;

  /// Unless `alone`, every warp will read all of each tile.
  IOATTN_DEVICE KeyStream(const AttendParams& p, const Place& place, char* memory, bool alone)
      : p_(p),
        place_(place),
        memory_(memory),
        alone_(alone),
        masks_(p, place),
        rows_(p, place,
              masks_.template trimmed<kTile.threads()>(
                  Shown(p, place, place.keys(kSize)).trimmed())) {}

  /// Starts the loads of all stages but one.
  IOATTN_DEVICE void fill() {
    IOATTN_NO_UNROLL for (int stage = 0; stage < kStages - 1; ++stage)
      load(stage, stage % 2 != 0);
  }

  /// Returns the numbers of the tiles that the stream brings.
  [[nodiscard]] IOATTN_DEVICE rules::Span tiles() const { return rows_.tiles(); }

  /// Tells whether this thread found a key without a page.
  [[nodiscard]] IOATTN_DEVICE bool lost_keys() const { return lost_; }

  /// Returns the next tile, which lasts until the next call, and gives up the one before.
  /// Without `kWide`, 8-bit numbers stay as they are.
  template <bool kValues, bool kWide>
  IOATTN_DEVICE char* next() {
    if constexpr (kStages == 1) {
      sync();
      load(0, kValues);
    }
    sm80::cp_async_wait<max(kStages - 2, 0)>();
    sync();
    if constexpr (kStages > 1)
      load(stage_ == 0 ? kStages - 1 : stage_ - 1, kValues != (kStages % 2 == 0));
    char* tile = memory_ + stage_ * kStageBytes;
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    if constexpr (kTile.widens() && kWide) return widen<kValues ? kTile.width : kTraits.dim>(tile);
    return tile;
  }

 private:
  static constexpr Element kElement = kTraits.element;
  static constexpr int kSize = kTile.keys();
  static constexpr int kStages = kTile.stages;
  static constexpr int kStageBytes = kTile.stage_bytes(kTraits);
  static constexpr int kStoredBytes = kTile.eight_bits != 0 ? 1 : bytes_of(kElement);
  /// Only the largest tile has no registers to look up pages ahead.
  static constexpr bool kLooksAhead = kTile.bands < 2 || kTile.width <= 64;
  static constexpr bool kMayBePlain =
      kTile.gathers == 0 && !kTraits.features.skips_cells() && kTraits.features.bias == 0;
  /// Eight lanes share a row, so a lane has four.
  static constexpr int kLaneRows = 4;
  static constexpr int kRowsAtOnce = kWarpRows / kLaneRows;

  IOATTN_DEVICE void sync() const {
    if (alone_) {
      ptx::sync_warp();
    } else {
      ptx::sync_block();
    }
  }

  [[nodiscard]] static IOATTN_DEVICE int lane_row() {
    return static_cast<int>(threadIdx.x / 32 * kWarpRows + threadIdx.x % 32 / 8);
  }
  [[nodiscard]] static IOATTN_DEVICE int lane_byte() { return ptx::lane() % 8 * Vec16B::kBytes; }

  /// Locates the thread's 16 bytes of row `r`, from the operand's column `first` on.
  static IOATTN_DEVICE char* own_vec(char* tile, int r, int first) {
    // A swizzle repeats every 8 rows, and so takes only whole eights as a constant.
    return sm80::View<kElement, kSize, false>{tile, 0, 0}.at(
        lane_row() + r % 2 * kRowsAtOnce, lane_byte() / bytes_of(kElement), r / 2 * 8, first);
  }

  /// Locates byte `first` + `own` of the thread's row `r`. Only `own` may differ between lanes.
  static IOATTN_DEVICE char* own_bytes(char* stage, int r, int first, int own) {
    return sm80::View<Element::fp16, kSize, false>{stage, 0, 0}.at(lane_row() + r % 2 * kRowsAtOnce,
                                                                   own / 2, r / 2 * 8, first / 2);
  }

  IOATTN_DEVICE void load(int stage, bool values) {
    char* to = memory_ + stage * kStageBytes;
    if constexpr (kTile.latent != 0) {
      load_rows<false>(to);
      rows_.advance();
    } else if (values) {
      load_rows<true>(to);
      rows_.advance();
    } else {
      load_rows<false>(to);
    }
    sm80::cp_async_commit();
  }

  /// Rows that are not wanted, and columns past the tensor's, become zeros.
  template <bool kValues>
  IOATTN_DEVICE void load_rows(char* to) {
    constexpr int kColumns = kValues ? kTile.width : kTraits.dim;
    const Elements& tensor = kValues ? p_.v : p_.k;
    const int columns = tensor.size.column - (kValues ? place_.first_column : 0);
    if (kMayBePlain && rows_.is_plain()) {
      const char* from = rows_.template row<true>(kValues, ptx::fresh_lane() / 8);
      IOATTN_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        copy<kColumns>(from, true, columns, to, r);
        from += kRowsAtOnce * tensor.rows.row_stride;
      }
      return;
    }
    if (rows_.has_ended()) return;
    if constexpr (!kValues) find_shown();
    IOATTN_UNROLL for (int r = 0; r < kLaneRows; ++r) {
      const int index = ptx::fresh_lane() / 8 + r * kRowsAtOnce;
      const char* from = rows_.template row<false>(kValues, index);
      const bool shown = (shown_ >> index & 1) != 0;
      if constexpr (kTile.gathers != 0) {
        gather<kColumns>(from, tensor.column_stride, shown ? columns : 0, to, r);
      } else {
        copy<kColumns>(from, shown, columns, to, r);
      }
    }
  }

  IOATTN_DEVICE void find_shown() {
    const bool has_page = rows_.find();
    lost_ |= !has_page;
    const int key = rows_.own_key();
    const int wanted = rows_.nearest_wanted(key);
    const bool shown =
        kTile.has_many_rows() ? masks_.show_any_of_many(wanted) : masks_.show_any(wanted);
    shown_ = ptx::ballot(has_page && key == wanted && shown && masks_.draft_mask_shows_any(wanted));
    masks_.prefetch_bias(rows_.nearest_wanted(wanted + kSize));
  }

  template <int kColumns>
  static IOATTN_DEVICE void copy(const char* from, bool exists, int columns, char* to, int r) {
    IOATTN_UNROLL for (int first = 0; first < kColumns * kStoredBytes; first += sm80::kPanelBytes) {
      const int byte = first + lane_byte();
      if (byte >= kColumns * kStoredBytes) continue;
      char* own = kTile.widens() ? own_bytes(to, r, first, lane_byte())
                                 : own_vec(to, r, first / kStoredBytes);
      sm80::start_copy(own, from + byte, exists && byte < columns * kStoredBytes);
    }
  }

  template <int kColumns>
  static IOATTN_DEVICE void gather(const char* from, i64 stride, int columns, char* to, int r) {
    constexpr int kCount = Vec16B::kBytes / bytes_of(kElement);
    IOATTN_NO_UNROLL for (int first = 0; first < kColumns; first += 8 * kCount) {
      float values[kCount] = {};
      IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
        const int column = first + ptx::lane() % 8 * kCount + i;
        if (column >= columns) continue;
        const char* number = from + column * stride;
        values[i] =
            kTile.eight_bits != 0 ? rules::from_float8(*number) : load_number<kElement>(number);
      }
      Vec16B::of<kElement>(values).store(own_vec(to, r, first));
    }
  }

  template <int kColumns>
  IOATTN_DEVICE char* widen(char* stage) const {
    constexpr int kCount = Vec16B::kBytes / bytes_of(kElement);
    char* tile = memory_ + kStages * kStageBytes;
    IOATTN_UNROLL for (int first = 0; first < kColumns; first += 8 * kCount) {
      const int column = first + ptx::lane() % 8 * kCount;
      if (column >= kColumns) continue;
      // All are read first, as the compiler cannot tell that a store leaves them alone.
      Vec16B vecs[kLaneRows];
      IOATTN_UNROLL for (int r = 0; r < kLaneRows; ++r)
        vecs[r] = widened<kElement>(own_bytes(stage, r, first, column - first));
      IOATTN_UNROLL for (int r = 0; r < kLaneRows; ++r)
        vecs[r].store(own_vec(tile, r, first));
    }
    sync();
    return tile;
  }

  const AttendParams& p_;
  const Place& place_;
  char* memory_;
  bool alone_;
  WorkTileMasks<kElement, kTraits.features> masks_;
  KeyRows<kSize, kLooksAhead> rows_;
  int stage_ = 0;
  u32 shown_ = 0;  ///< Unless the tile is plain, it has a bit for each of the warp's rows to load.
  bool lost_ = false;
};

}  // namespace ioattn::cuda::decode
