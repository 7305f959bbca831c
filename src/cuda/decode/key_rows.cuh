// Finds the rows of a warp's 16 keys and values in one tile after another. The first half of the
// lanes holds addresses in K, and the second half in V. If those keys always lie in successive
// slots of one page, lane i holds the address of the warp's first key in tile i of a run of 16
// tiles. Otherwise it holds that of key i in the present tile.
#pragma once

#include "cuda/decode/page_table.cuh"
#include "cuda/decode/place.cuh"

namespace ioattn::cuda::decode {

/// With `kLooksAhead`, the page table is read for the next addresses as soon as these are found.
template <int kKeys, bool kLooksAhead>
class KeyRows {
 public:
  /// Only `keys` are wanted, and the first tile is the one that they begin in.
  IOATTN_DEVICE KeyRows(const AttendParams& p, const Place& place, rules::Span keys)
      : p_(p),
        place_(place),
        keys_(keys),
        tile_(tiles().begin),
        adjacent_(ptx::any_lane(!p.cache.paged() ||
                                (p.cache.page_size | place.sequence.first_key) % kWarpRows == 0)) {
    if (kLooksAhead && !keys.empty()) ahead_ = look_up(tile_);
    if (!kLooksAhead && p.cache.paged()) PageTable(p, place.sequence).prefetch(keys);
  }

  [[nodiscard]] IOATTN_DEVICE rules::Span tiles() const { return rules::tiles_of(keys_, kKeys); }
  [[nodiscard]] IOATTN_DEVICE bool has_ended() const { return tile_ >= tiles().end; }

  /// A tile is *plain* if its rows are found, adjacent and all wanted, and none is a draft.
  [[nodiscard]] IOATTN_DEVICE bool is_plain() const { return (plain_ & 1) != 0; }

  IOATTN_DEVICE void advance() {
    ++tile_;
    plain_ >>= 1;
  }

  /// Finds the rows of a tile that is not known to be plain. Tells whether the lane's key has a
  /// page.
  IOATTN_DEVICE bool find() {
    if (!adjacent_ || tile_ % kRun == 0 || tile_ == tiles().begin) locate();
    return (ptx::ballot(address_ != nullptr) >> holder(ptx::fresh_lane() % kWarpRows) & 1) != 0;
  }

  [[nodiscard]] IOATTN_DEVICE int own_key() const {
    return first_key(tile_) + ptx::fresh_lane() % kWarpRows;
  }

  /// A key that is not wanted asks for one that is, which takes no branch.
  [[nodiscard]] IOATTN_DEVICE int nearest_wanted(int key) const {
    return clamp(key, keys_.begin, keys_.end - 1);
  }

  /// Returns the row `index` among the warp's 16.
  template <bool kPlain>
  [[nodiscard]] IOATTN_DEVICE const char* row(bool values, u32 index) const {
    const int lane = (values ? kWarpRows : 0) + (kPlain ? tile_ % kRun : holder(index));
    const i64 stride = (values ? p_.v : p_.k).rows.row_stride;
    return ptx::shuffle(address_, lane) + (kPlain || adjacent_ ? index : 0) * stride;
  }

 private:
  static constexpr u32 kRun = 16;

  static IOATTN_DEVICE int first_key(int tile) {
    return tile * kKeys + static_cast<int>(ptx::fresh_thread() / 32 * kWarpRows);
  }

  /// Returns the lane, within its half of the warp, whose address leads to row `index`.
  [[nodiscard]] IOATTN_DEVICE int holder(int index) const {
    return adjacent_ ? tile_ % kRun : index;
  }

  /// Returns the key whose address this lane holds during that tile.
  [[nodiscard]] IOATTN_DEVICE int held_key(int tile) const {
    const int own = ptx::fresh_lane() % kWarpRows;
    return adjacent_ ? first_key(tile / kRun * kRun + own) : first_key(tile) + own;
  }

  [[nodiscard]] IOATTN_DEVICE PageTable::Lookup look_up(int tile) const {
    const int key = held_key(tile);
    PageTable::Lookup found = PageTable(p_, place_.sequence).look_up(nearest_wanted(key));
    found.index += key - nearest_wanted(key);
    return found;
  }

  IOATTN_DEVICE void locate() {
    const auto [page, index] =
        PageTable(p_, place_.sequence).slot_of(kLooksAhead ? ahead_ : look_up(tile_));
    if constexpr (kLooksAhead) ahead_ = look_up(tile_ + (adjacent_ ? kRun : 1));
    const bool values = ptx::fresh_lane() >= kWarpRows;
    const Rows rows = values ? Rows(p_.v.rows) : Rows(p_.k.rows);
    address_ = rows.data + rows.offset(page, index, place_.kv_head) +
               (values ? place_.first_column * p_.v.column_stride : 0);
    if (page < 0) address_ = nullptr;
    const int key = held_key(tile_);
    const bool wanted =
        keys_.holds({key, key + kWarpRows}) && key + kWarpRows <= place_.first_draft;
    plain_ = ptx::ballot(adjacent_ && wanted && page >= 0 && !values) >> tile_ % kRun;
  }

  const AttendParams& p_;
  const Place& place_;
  rules::Span keys_;
  int tile_;
  bool adjacent_;
  PageTable::Lookup ahead_ = {};
  const char* address_ = nullptr;  ///< It is null if there is no page.
  u32 plain_ = 0;                  ///< It has a bit for this tile, and for those that follow.
};

}  // namespace ioattn::cuda::decode
