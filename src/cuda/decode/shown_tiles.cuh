// What mask_mod's bounds say of a work tile's keys. With many rows, that is far cheaper than to ask
// the function itself.
#pragma once

#include "cuda/common/functions/bounds.cuh"
#include "cuda/decode/place.cuh"

namespace ioattn::cuda::decode {

/// Bounds mask_mod over all of a work tile's rows. The whole warp calls this, and each lane has
/// `keys` of its own, which lie in one or two cells. Were it inlined, a kernel could take twice as
/// long to compile.
template <class Function>
__device__ __noinline__ ops::Truth bound_mask_mod(const AttendParams& p, const Place& place,
                                                  rules::Span keys) {
  using Query = Function::BoundedQuery;
  using Key = Function::BoundedKey;
  const rules::Span queries = place.queries();
  const int first_head = place.kv_head * place.group.value;
  const int end = first_head + (Function::kByHead ? place.group.value : 1);
  // Full blocks are visible whatever the function says.
  ops::Truth all = ops::truth(true, p.full_blocks.row_size > 0);
  IOATTN_NO_UNROLL for (int head = first_head; head < end; ++head) {
    const auto at = [&](int query, int key) {
      return point_at(p.mask_arguments, p.sequences.positions, place.sequence, head, query, key);
    };
    const Point first = at(queries.begin, keys.begin);
    auto of_queries = bounds_at<Query>(first);
    if constexpr (!Query::Type::kEmpty) {
      IOATTN_NO_UNROLL for (int query = queries.begin + ptx::lane(); query < queries.end;
                            query += 32)
        of_queries = joined(of_queries, bounds_at<Query>(at(query, 0)));
    }
    auto of_keys = bounds_at<Key>(first);
    if (!Key::Type::kEmpty && keys.size() > 1) {
      const i64 entry = p.key_bounds.first(place.sequence, place.kv_head);
      const auto of_cell = [&](u32 key) {
        return of_keys.load(p.key_bounds.entries, entry + key / rules::kCell);
      };
      of_keys = joined(of_cell(keys.begin), of_cell(keys.end - 1));
    }
    const Box box = {.arguments = p.mask_arguments,
                     .batch = first.batch,
                     .head = head,
                     .query = {first.query, first.query + queries.size() - 1},
                     .key = {keys.begin, keys.end - 1}};
    const ops::Truth own = Function::bounds(box, joined_in_warp(of_queries), of_keys);
    all = ops::truth(all.low > 0 && own.low > 0, all.high != 0 || own.high != 0);
  }
  return all;
}

/// Tells which tiles of `kKeys` keys mask_mod hides, and which are *whole*, with no score hidden.
/// The whole warp makes every call, and its lanes bound 32 tiles at a time. Without `kMaskMod`, all
/// tiles are whole.
template <bool kMaskMod, int kKeys>
class ShownTiles {
 public:
  /// Only `keys` count.
  IOATTN_DEVICE ShownTiles(const AttendParams& p, const Place& place, rules::Span keys)
      : p_(p), place_(place), keys_(keys) {}

  IOATTN_DEVICE bool shows_any(int tile) { return (word_of(tile).any >> tile % 32 & 1) != 0; }
  IOATTN_DEVICE bool shows_all(int tile) { return (word_of(tile).all >> tile % 32 & 1) != 0; }

  /// Counts the tiles that are not hidden.
  IOATTN_DEVICE int count() {
    const rules::Span all = tiles();
    if constexpr (!kMaskMod) return all.size();
    int shown = 0;
    IOATTN_NO_UNROLL for (int tile = all.begin / 32 * 32; tile < all.end; tile += 32)
      shown += count_bits(word_of(tile).any);
    return shown;
  }

  /// Counts the consecutive hidden tiles that end with `last`.
  IOATTN_DEVICE int hidden_up_to(int last) {
    int tile = last;
    IOATTN_NO_UNROLL while (kMaskMod && tiles().contains(tile) && !shows_any(tile))
      tile -= ones_up_to(~word_.any, tile);
    return last - tile;
  }

  /// Counts the consecutive whole tiles, among the present 32, that end where hidden_up_to()
  /// stopped.
  [[nodiscard]] IOATTN_DEVICE int whole_up_to(int last) const {
    return kMaskMod ? ones_up_to(word_.all, last) : rules::kMaxLength;
  }

  /// Returns the keys without the hidden tiles at both ends.
  IOATTN_DEVICE rules::Span trimmed() {
    if (!kMaskMod || keys_.empty()) return keys_;
    rules::Span left = tiles();
    left.end -= hidden_up_to(left.end - 1);
    IOATTN_NO_UNROLL while (!left.empty() && !shows_any(left.begin))
      left.begin += word_.any == 0 ? 32 - left.begin % 32 : 1;
    return left.empty() ? rules::Span{} : within_keys(left);
  }

 private:
  static_assert(kKeys <= 2 * rules::kCell);

  [[nodiscard]] IOATTN_DEVICE rules::Span tiles() const { return rules::tiles_of(keys_, kKeys); }

  [[nodiscard]] IOATTN_DEVICE rules::Span within_keys(rules::Span some) const {
    return {max(some.begin * kKeys, keys_.begin), min(some.end * kKeys, keys_.end)};
  }

  /// Counts the consecutive ones from the tile's bit downwards.
  static IOATTN_DEVICE int ones_up_to(u32 bits, int tile) {
    const u32 zeros = ~bits & low_bits(tile % 32 + 1);
    return tile % 32 - (zeros != 0 ? highest_bit(zeros) : -1);
  }

  IOATTN_DEVICE rules::Cells word_of(int tile) {
    if constexpr (!kMaskMod) return {~0U, ~0U};
    if (tile / 32 == number_) return word_;
    number_ = tile / 32;
    const int own = number_ * 32 + ptx::lane();
    const bool exists = tiles().contains(own);
    const ops::Truth shown = bound_mask_mod<MaskMod<kMaskMod>>(
        p_, place_, exists ? within_keys({own, own + 1}) : rules::Span{0, 1});
    word_ = {ptx::ballot(exists && shown.high != 0), ptx::ballot(exists && shown.low > 0)};
    return word_;
  }

  const AttendParams& p_;
  const Place& place_;
  rules::Span keys_;
  int number_ = -1;  ///< This is the number of `word_`, which has a bit for each of 32 tiles.
  rules::Cells word_;
};

}  // namespace ioattn::cuda::decode
