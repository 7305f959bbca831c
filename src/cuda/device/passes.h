// What the host passes to the forward and backward kernels of every family, which add their own
// way to describe tensors. It compiles on both sides.
#pragma once

#include "cuda/device/params.h"

namespace ioattn::cuda {

/// What a kernel is specialised for. Dims are rounded up to a multiple of 16.
struct Operands {
  Element element;
  int dim;
  int v_dim;
  Features features;
};

struct Schedule {
  rules::Tiling tiling;
  int* counter;  ///< Starts at zero. If null, the blocks take tiles in rotation.
};

/// What it takes to compute a weight.
struct Weighting {
  rules::Sequences sequences;
  ScoreParams scores;
  rules::Dropout dropout;
  float dropout_gain;
  int group;
};

/// The scores' scale is positive.
struct CommonForward : Weighting {
  /// Takes the place of a scale that is negative or next to zero. Otherwise it is 1, and costs no
  /// multiplication.
  float prescale;
  Schedule schedule;
  rules::SideMasks masks;
  rules::Broadcast sinks;
  Rows lse, lse_rest;
};

template <int kQueries>
struct alignas(128) RowStatistics {
  float lse[kQueries];    ///< Times log2(e) unless `huge`; +inf for a row that has no gradient.
  float delta[kQueries];  ///< Over the dropout gain, which multiplies the gradients at the end.
  int huge;               ///< Some row's LSE is beyond kLargestOffset, or the inputs are fp32.
};

IOATTN_RULE int statistics_bytes(int queries) { return 8 * queries + 128; }
static_assert(statistics_bytes(64) == sizeof(RowStatistics<64>));

/// What the three backward kernels share. Each array has one entry for each tile of queries.
struct QueryTiles {
  void* statistics;  ///< Of type RowStatistics.
  float* lse_rests;  ///< A tile's are set only if it is `huge`.
  float* dq;         ///< Unscaled sums. See dq_sums.cuh.
  int* turns;        ///< Tell a tile's adders which key tile may add next. Null if unordered.
  int turns_each;
  rules::Tiling tiling;

  template <int kQueries>
  [[nodiscard]] IOATTN_RULE RowStatistics<kQueries>& statistics_of(int index) const {
    return static_cast<RowStatistics<kQueries>*>(statistics)[index];
  }
};

/// The threads of a block that prepares or finishes a tile of queries.
IOATTN_RULE int side_threads(int queries) { return lesser(8 * queries, 256); }

struct PrepareParams {
  Rows out, dout, lse, dlse, lse_rest;
  Rows deltas;      ///< Optional, as is the next: RowStatistics::delta, laid out like the LSE.
  Rows sink_terms;  ///< Each row's part of its sink's gradient.
  rules::Broadcast sinks;
  QueryTiles query_tiles;
  rules::Sequences sequences;
  int* counter;
  int v_dim;
  float delta_scale;
};

struct CommonBackward : Weighting {
  float scale;
  Schedule schedule;
  QueryTiles query_tiles;
  rules::SideMasks by_query, by_key;
};

struct FinishParams {
  Rows dq;
  QueryTiles query_tiles;
  rules::Sequences sequences;
  int dim;
  float scale;
};

/// Each job makes one tile of `sums`.
struct BiasJobs {
  rules::Broadcast sums;  ///< The gradient, or parts that a reduction adds up to it.
  Index count;            ///< Its rows and columns count tiles. One head stands for all.
  int sequences_each;
  bool sums_rows;     ///< Over all queries, into a row for each warp.
  bool sums_columns;  ///< Over all keys, into one column.
};

struct CommonBiasGradient : Weighting {
  int heads;
  BiasJobs jobs;
  rules::SideMasks masks;
  Rows lse, lse_rest, deltas;
};

}  // namespace ioattn::cuda
