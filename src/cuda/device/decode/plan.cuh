// One block lists the jobs, from lengths that the host never learns. Pieces come first.
#pragma once

#include "cuda/device/decode/params.h"
#include "cuda/device/elements.cuh"
#include "cuda/device/fragment.cuh"
#include "cuda/device/ptx/sync.cuh"

namespace ioattn::cuda::decode {

/// A sequence, and how much work it is.
struct Load {
  rules::CachedSequence sequence;
  int rows;
  int tiles;
  int keys;  ///< Of its last tile, which stands for all.

  /// Unless the offsets are `valid`, one empty sequence has all the queries.
  IOATTN_DEVICE Load(const PrepareParams& p, bool valid, int i)
      : sequence(
            valid ? p.cache.sequence(p.sequences, i)
                  : rules::CachedSequence{rules::Sequences::outside({0, p.sequences.queries}, {})}),
        rows(sequence.visibility.queries * p.group),
        tiles(ceil_div(rows, p.tile_size)) {
    const int queries = sequence.visibility.queries;
    const int first = greater(queries - ceil_div(p.tile_size, p.group), 0);
    keys = sequence.visibility.keys_of_any({first, queries}).size();
  }
};

/// In a fixed order, so that the pieces repeat.
IOATTN_DEVICE float sum_of_block(float x) {
  __shared__ float sums[kUtilityThreads / 32];
  x = sum_of_warp(x);
  if (ptx::lane() == 0) sums[threadIdx.x / 32] = x;
  ptx::sync_block();
  float total = 0;
  for (const float sum : sums) total += sum;
  return total;
}

IOATTN_DEVICE void list_jobs(const PrepareParams& p, bool valid) {
  __shared__ int listed;
  if (p.job_count == 0) return;
  if (threadIdx.x == 0) listed = 0;
  const int count = valid ? p.sequences.size() : 1;
  float work = 0;
  for_each_in_block(count, [&](int i) {
    const Load load(p, valid, i);
    work += static_cast<float>(load.tiles) * static_cast<float>(load.keys);
  });
  work = sum_of_block(work);

  IOATTN_NO_UNROLL for (int whole = 0; whole < 2; ++whole) {
    for_each_in_block(count, [&](int i) {
      const Load load(p, valid, i);
      const int pieces = p.splitting.pieces(load.rows, load.keys, work);
      if ((pieces == 1) != (whole != 0)) return;
      Job* job = p.jobs + ptx::fetch_and_add(&listed, load.tiles * pieces);
      // Under a causal mask the last rows cost most.
      for (int tile = load.tiles - 1; tile >= 0; --tile) {
        for (int piece = 0; piece < pieces; ++piece) *job++ = {load.sequence, tile, piece, pieces};
      }
    });
    ptx::sync_block();
  }
  for_each_in_block(p.job_count - listed, [&](int i) { p.jobs[listed + i].pieces = 0; });
}

}  // namespace ioattn::cuda::decode
