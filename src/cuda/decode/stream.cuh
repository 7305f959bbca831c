// Tiles of keys and of values alternate in one pipeline in shared memory. Each warp loads 16 of a
// tile's keys, so warps that also compute on their own keys never wait for one another.
#pragma once

#include "cuda/decode/eight_bits.cuh"
#include "cuda/decode/masks.cuh"
#include "cuda/decode/page_table.cuh"

namespace ioattn::cuda::decode {

template <KernelTraits kTraits, Tile kTile>
class KeyStream {
 public:
  /// Starts to fill the pipeline. Unless `alone`, every warp will read all of each tile.
  IOATTN_DEVICE KeyStream(const AttendParams& p, const Place& place, char* memory, bool alone)
      : p_(p),
        place_(place),
        memory_(memory),
        alone_(alone),
        masks_(p, place),
        table_(p, place.sequence),
        keys_(masks_.template trimmed<kTile.threads()>(place.keys(kSize))),
        loading_(keys_.begin / kSize * kSize) {
    const bool values = ptx::lane() >= kWarpRows;
    tensor_ = values ? p.v.rows : p.k.rows;
    tensor_.data +=
        place.kv_head * tensor_.head_stride + (values ? place.first_column * p.v.column_stride : 0);
    if (!kLooksAhead && p.cache.paged()) table_.prefetch(keys_);
    if (kLooksAhead && !keys_.empty()) next_ = table_.look_up(nearest_wanted(own_key()));
    IOATTN_NO_UNROLL for (int stage = 0; stage < kStages - 1; ++stage)
      load(stage, stage % 2 != 0);
  }

  /// Returns the numbers of the tiles that the stream brings.
  [[nodiscard]] IOATTN_DEVICE rules::Span tiles() const { return rules::tiles_of(keys_, kSize); }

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
  /// Only the largest tile has no registers to look up a key's page one tile ahead.
  static constexpr bool kLooksAhead = kTile.bands < 2 || kTile.width <= 64;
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
    const bool has_keys = loading_ < keys_.end && !keys_.empty();
    if (has_keys && values) {
      load_rows<kTile.width>(kWarpRows, p_.v, place_.first_column, to);
      loading_ += kSize;
    } else if (has_keys) {
      find_row();
      load_rows<kTraits.dim>(0, p_.k, 0, to);
    }
    sm80::cp_async_commit();
  }

  [[nodiscard]] IOATTN_DEVICE int own_key() const {
    return loading_ + static_cast<int>(threadIdx.x / 32 * kWarpRows + threadIdx.x % kWarpRows);
  }

  /// A key that is not wanted asks for one that is, which takes no branch.
  [[nodiscard]] IOATTN_DEVICE int nearest_wanted(int key) const {
    return clamp(key, keys_.begin, keys_.end - 1);
  }

  IOATTN_DEVICE void find_row() {
    const int key = own_key();
    const int wanted = nearest_wanted(key);
    const auto [page, index] = table_.slot_of(kLooksAhead ? next_ : table_.look_up(wanted));
    if constexpr (kLooksAhead) next_ = table_.look_up(nearest_wanted(key + kSize));
    lost_ |= page < 0;
    const char* row =
        tensor_.data + tensor_.offset(static_cast<u32>(page), static_cast<u32>(index), 0);
    const bool shown =
        key == wanted && masks_.draft_mask_shows_any(wanted) && masks_.show_any(wanted);
    row_ = page >= 0 && shown ? row : nullptr;
    masks_.prefetch_bias(min(wanted + kSize, keys_.end - 1));
  }

  /// Rows that are not wanted, and columns past the tensor's, become zeros.
  template <int kColumns>
  IOATTN_DEVICE void load_rows(int first_lane, const Elements& tensor, int first_column,
                               char* to) const {
    IOATTN_UNROLL for (int r = 0; r < kLaneRows; ++r) {
      const char* from = ptx::shuffle(row_, first_lane + ptx::lane() / 8 + r * kRowsAtOnce);
      const int columns = tensor.size.column - first_column;
      if constexpr (kTile.gathers != 0) {
        gather<kColumns>(from, tensor.column_stride, from != nullptr ? columns : 0, to, r);
      } else {
        IOATTN_UNROLL for (int first = 0; first < kColumns * kStoredBytes;
                           first += sm80::kPanelBytes) {
          const int byte = first + lane_byte();
          if (byte >= kColumns * kStoredBytes) continue;
          char* own = kTile.widens() ? own_bytes(to, r, first, lane_byte())
                                     : own_vec(to, r, first / kStoredBytes);
          sm80::start_copy(own, from + byte, from != nullptr && byte < columns * kStoredBytes);
        }
      }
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
  PageTable table_;
  PageTable::Lookup next_ = {};  ///< This is for the thread's key in the next tile to load.
  rules::Span keys_;
  int loading_;  ///< The next tile to load starts at this key.
  int stage_ = 0;
  /// The first half of the lanes finds the warp's 16 keys, and the second half its values.
  Rows tensor_;
  const char* row_ = nullptr;  ///< It is null if the row is not wanted.
  bool lost_ = false;
};

}  // namespace ioattn::cuda::decode
