// If there is a lane for each sequence, a warp can work out its block's work tile with no list.
// That saves a launch.
#pragma once

#include "cuda/decode/place.cuh"

namespace ioattn::cuda::decode {

/// Returns the sequence of the lane's number, if there is one. A whole warp must call this.
IOATTN_DEVICE rules::CachedSequence sequence_of_lane(const Planning& p) {
  const rules::Sequences& given = p.sequences;
  if (!given.packed()) return p.cache.batch_entry(given, min(ptx::lane(), given.count - 1));
  const int offset = min(ptx::lane(), given.count);
  const u32 bad =
      ptx::ballot(!rules::Sequences::in_order(given.query_offsets, offset, given.queries) ||
                  !rules::Sequences::in_order(given.key_offsets, offset, given.keys));
  const rules::Sequences served = given.before_offset(bad != 0 ? lowest_bit(bad) : given.count + 1);
  return ptx::lane() < served.size() ? p.cache.sequence(served, ptx::lane())
                                     : rules::CachedSequence{};
}

/// A whole warp must call this.
IOATTN_DEVICE WorkTile unlisted_work_tile(const Planning& p, int number) {
  const rules::CachedSequence sequence = sequence_of_lane(p);
  const int queries = ptx::lane() < p.sequences.size() ? sequence.visibility.queries : 0;
  const int rows = queries * p.group.value;
  const int tiles = (rows + p.tile_rows.value - 1) / p.tile_rows;
  const int keys = queries > 0 ? sequence.visibility.keys_of_any({0, queries}).size() : 0;
  const float cost = sum_of_warp(static_cast<float>(tiles) * static_cast<float>(keys));
  const int num_splits = p.split_kv.num_splits(rows, keys, cost);
  const int end = sum_up_to_lane(tiles * num_splits);
  const int holder = min(count_bits(ptx::ballot(end <= number)), 31);
  const int own = number - ptx::shuffle(end - tiles * num_splits, holder);
  const int splits = ptx::shuffle(number < end ? num_splits : 0, holder);
  const int tile = ptx::shuffle(tiles, holder) == 1 ? 0 : own / max(splits, 1);
  const int split = own - tile * splits;
  return {.sequence = ptx::shuffle(sequence, holder),
          .tile = tile,
          .split = split,
          .num_splits = splits,
          .first_partial = splits > 1 ? (number - split) * p.partial_rows : -1};
}

/// Returns the same, and has a thread that `reports` leave it for the combine kernel.
IOATTN_DEVICE WorkTile take_unlisted(const Planning& p, int number, bool reports) {
  const WorkTile work = unlisted_work_tile(p, number);
  if (reports && p.unfinished_count > 0) store(work, p.unfinished + number);
  return work;
}

}  // namespace ioattn::cuda::decode
