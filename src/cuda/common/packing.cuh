// One block lists the tiles of packed sequences, whose lengths the host never learns. Long
// sequences come first, so that the work ends on short work tiles.
#pragma once

#include "cuda/common/elements.cuh"
#include "cuda/ptx/sync.cuh"

namespace ioattn::cuda {

IOATTN_DEVICE bool is_bad_offset(const rules::Sequences& given, int i) {
  return !rules::Sequences::in_order(given.query_offsets, i, given.queries) ||
         !rules::Sequences::in_order(given.key_offsets, i, given.keys);
}

/// The whole block calls this. It returns the packed sequences that end before the first bad
/// offset. Later ones could overlap them, and their tiles overflow the lists.
IOATTN_DEVICE rules::Sequences served_sequences(const rules::Sequences& given,
                                                const Survey* surveys = nullptr) {
  __shared__ int first_bad;
  int own = given.count + 1;
  if (surveys != nullptr) {
    for_each_in_block(given.count / 32 + 1, [&](int i) { own = min(own, surveys[i].first_bad); });
  } else {
    for_each_in_block(given.count + 1, [&](int i) {
      if (is_bad_offset(given, i)) own = min(own, i);
    });
  }
  if (threadIdx.x == 0) first_bad = own;
  if (ptx::any_in_block(own <= given.count)) {
    ptx::atomic_min(&first_bad, own);
    ptx::sync_block();
  }
  return given.before_offset(first_bad);
}

/// A warp fills in a Survey.
IOATTN_DEVICE void survey_offsets(const PackParams& p) {
  const rules::Sequences& given = p.sequences;
  for_each_in_grid(i64{32} * p.survey_count(), [&](i64 thread) {
    const auto i = static_cast<int>(thread);
    const u32 bad = ptx::ballot(i <= given.count && is_bad_offset(given, i));
    const bool has_long =
        ptx::any_lane(i < given.count && rows_to_hold(given.packed_sequence(i)) > kLongestShort);
    if (ptx::lane() > 0) return;
    p.surveys[i / 32] = {bad != 0 ? i + lowest_bit(bad) : given.count + 1, has_long ? 1 : 0};
  });
}

/// Calls visit(sequence) in one of the block's threads for each sequence that has tiles to list.
template <class Visit>
IOATTN_DEVICE void for_each_listed(const PackParams& p, const rules::Sequences& sequences,
                                   Visit visit) {
  constexpr int kWarps = kUtilityThreads / 32;
  const Survey* surveys = p.surveys;
  const rules::Span numbers = surveys == nullptr ? p.chunk : rules::Span{0, sequences.size()};
  const int end = ceil_div(min(numbers.end, sequences.size()), 32);
  IOATTN_NO_UNROLL for (int first = numbers.begin / 32 + ptx::warp(); first < end;
                        first += 32 * kWarps) {
    const int own = first + ptx::lane() * kWarps;
    // The tokens in no sequence come last.
    u32 left = ptx::ballot(own < end && (surveys == nullptr || own >= sequences.count / 32 ||
                                         surveys[own].has_long != 0));
    IOATTN_NO_UNROLL for (; left != 0; left &= left - 1) {
      const int i = 32 * (first + lowest_bit(left) * kWarps) + ptx::lane();
      if (i >= sequences.size()) continue;
      const rules::Sequence sequence = sequences.packed_sequence(i);
      const bool has_tiles =
          surveys == nullptr || sequence.outside || rows_to_hold(sequence) > kLongestShort;
      if (has_tiles && p.chunk.contains(p.chunk_position(i, sequence))) visit(sequence);
    }
  }
}

IOATTN_DEVICE void pack_tiles(const PackParams& p) {
  // A counting sort orders the tiles of queries, and those of keys, by the highest bit of their
  // sequence's length.
  constexpr int kBins = 32;
  __shared__ int bins[2][kBins + 1];
  const int thread = static_cast<int>(threadIdx.x);
  if (thread <= kBins) bins[0][thread] = bins[1][thread] = 0;
  if (thread == 0 && p.counter != nullptr) *p.counter = 0;

  const rules::Sequences sequences =
      p.chunk.begin > 0 ? p.sequences.first(p.served) : served_sequences(p.sequences, p.surveys);
  ptx::sync_block();
  if (thread == 0 && p.served != nullptr) *p.served = sequences.count;
  const auto claim_places = [&](auto use) {
    for_each_listed(p, sequences, [&](const rules::Sequence& sequence) {
      const rules::Visibility& lengths = sequence.visibility;
      const int bin = kBins - 1 - highest_bit(max(lengths.queries, lengths.keys) | 1);
      int tiles[2];
      int first[2];
      IOATTN_UNROLL for (int side = 0; side < 2; ++side) {
        tiles[side] = p.lists[side].packed != nullptr ? p.lists[side].tiles_in(sequence) : 0;
        first[side] = ptx::fetch_and_add_shared(&bins[side][bin], tiles[side]);
      }
      use(sequence, tiles, first);
    });
    ptx::sync_block();
  };

  claim_places([](const auto&...) {});
  if (thread < 2) {
    for (int bin = 0, total = 0; bin <= kBins; ++bin) {
      const int count = bins[thread][bin];
      bins[thread][bin] = total;
      total += count;
    }
  }
  ptx::sync_block();
  claim_places([&](const rules::Sequence& sequence, const int (&tiles)[2], const int (&first)[2]) {
    IOATTN_UNROLL for (int side = 0; side < 2; ++side) {
      for (int i = 0; i < tiles[side]; ++i) {
        p.lists[side].packed[first[side] + i] = {sequence, first[side], first[0]};
      }
    }
  });
  IOATTN_UNROLL for (int side = 0; side < 2; ++side) {
    const int used = bins[side][kBins];
    for_each_in_block(p.lists[side].order.tiles - used,
                      [&](int i) { p.lists[side].packed[used + i].first = -1; });
  }
}

}  // namespace ioattn::cuda
