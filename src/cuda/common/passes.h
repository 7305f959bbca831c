// What the host passes to the forward and backward kernels of every family, which add their own
// way to describe tensors. It compiles on both sides.
#pragma once

#include "cuda/common/params.h"
#include "rules/lines.h"

namespace ioattn::cuda {

/// A kernel is specialised for these. The dims are rounded up to a multiple of 16.
struct KernelTraits {
  Element element;
  int dim;
  int v_dim;
  Features features;
  /// The host numbers the users' functions, and prints their source in place of these numbers.
  int score_function = 0;
  int mask_function = 0;
};

struct Schedule {
  rules::Tiling tiling;
  int* counter;  ///< It starts at zero. If it is null, a block's number decides its work tiles.
};

/// Holds all that a kernel needs to turn q.k into a weight.
struct Weighting {
  rules::Sequences sequences;
  ScoreParams scores;
  rules::Dropout dropout;
  float dropout_gain;
  int group;
};

/// A block of a kernel for short sequences takes one head of a run of them.
struct SequenceRuns {
  int heads;
  int length;
  const int* served;  ///< For packed sequences, it holds what PackParams::served was set to.
};

/// Of a tile of 8-bit keys and values, each number stands for itself times one of these.
struct alignas(8) TileScales {
  float k;
  float v;
};

/// Of an int8 query, a product q.k stands for itself times `scale` and the keys', plus `shift`.
struct alignas(8) RowScales {
  float scale;
  float shift;
};

/// The caller gives the first three. The rest are made where the inputs are quantised.
struct EightBitScales {
  rules::Broadcast q, k, v;
  Rows of_rows;  ///< Its entries have type RowScales.
  TileScales* of_tiles;
  rules::Runs runs;

  [[nodiscard]] IOATTN_FUNCTION RowScales& of_row(const rules::Sequence& s, int query,
                                                  int head) const {
    return *reinterpret_cast<RowScales*>(of_rows.at(s, query, head));
  }
  [[nodiscard]] IOATTN_RULE TileScales& of_tile(const rules::Sequence& s, int kv_head,
                                                int tile) const {
    return of_tiles[kv_head * runs.entries + runs.first(s.number, s.first_key) + tile];
  }
};

/// The scores' scale is positive.
struct CommonForward : Weighting {
  /// This takes the place of a scale that is negative or next to zero. Otherwise it is 1, and costs
  /// no multiplication.
  float prescale;
  Schedule schedule;
  rules::SideMasks masks;
  UnseenKeys unseen;
  rules::Broadcast sinks;
  Rows lse, lse_rest, max_scores;
  SequenceRuns runs;
  EightBitScales scales;
};

template <int kQueries>
struct alignas(128) RowStatistics {
  /// It is times log2(e) unless `huge`, and +inf for a row that has no gradient.
  float lse[kQueries];
  /// It is divided by the dropout gain, which multiplies the gradients at the end.
  float delta[kQueries];
  int huge;  ///< Some row's LSE is beyond kLargestOffset, or the inputs are fp32.
};

template <Element kElement, int kQueries>
struct Statistics : RowStatistics<kQueries> {};

/// Results in fp32 would show the roundings that these two arrays keep.
template <int kQueries>
struct Statistics<Element::fp32, kQueries> : RowStatistics<kQueries> {
  alignas(128) float lse_rest[kQueries];
  /// This is -dLSE, kept apart because dO.O alone can cancel dP exactly.
  float delta_rest[kQueries];
};

IOATTN_RULE int statistics_bytes(Element element, int queries) {
  return 4 * bytes_of(element) * queries + 128;
}

/// The three backward kernels share these arrays, which have one entry for each tile of queries.
struct QueryTiles {
  void* statistics;  ///< Its entries have type Statistics.
  float* lse_rests;  ///< A `huge` tile keeps its rests here if Statistics has none.
  float* dq;         ///< This is the unscaled dQ accumulator of dq_accum.cuh.
  int dq_columns;    ///< Its rows have so many, which is the dim rounded up to a multiple of 8.
  u32* blind;        ///< It marks the queries that see no key, and is null if there can be none.
  /// Each part of a tile of dQ has a semaphore, which tells how far its contributors have got. The
  /// pointer is null if they add in any order. A work tile waits only for those with earlier keys,
  /// which were scheduled before it and so are running: there is no deadlock, however few blocks
  /// are resident.
  int* dq_semaphores;
  int semaphores_per_tile;
  bool ordered;  ///< Each key tile adds after the one before.
  /// The first contributor stores, and the last writes dQ itself. Only sm90 can do that.
  bool reduces_in_kernel;
  /// The dQ store warp releases a semaphore after every step, rather than every second one.
  bool release_every_step;
  rules::Tiling tiling;

  template <Element kElement, int kQueries>
  [[nodiscard]] IOATTN_RULE auto& statistics_of(int index) const {
    static_assert(sizeof(Statistics<kElement, kQueries>) == statistics_bytes(kElement, kQueries));
    return static_cast<Statistics<kElement, kQueries>*>(statistics)[index];
  }

  [[nodiscard]] IOATTN_RULE RowMarks marks_of(int index, int queries) const {
    if (blind == nullptr) return {};
    return RowMarks{blind + i64{index} * (queries / 32), 0, queries}.of_tile(queries);
  }

  [[nodiscard]] IOATTN_RULE int* semaphore_of(int index, int part) const {
    return dq_semaphores + i64{index} * semaphores_per_tile + part;
  }
};

/// A block of this size prepares or finishes one tile, which has at least 32 queries.
inline constexpr int kSideThreads = 256;

/// Holds what the rows' statistics follow from.
struct RowInputs {
  InputRows q;
  Rows out, dout, lse, dlse, lse_rest;
  Rows deltas;      ///< If given, it gets each row's delta, and beside it the delta's rest.
  Rows sink_terms;  ///< If given, it gets each row's term of its sink's gradient.
  rules::Broadcast sinks;
  int v_dim;
  float delta_scale;
};

struct PrepareParams : RowInputs {
  QueryTiles query_tiles;
  rules::Sequences sequences;
  int* counter;
};

/// Where tiles of keys are too few to fill the GPU, several work tiles divide the query heads and
/// the queries that see one. Each such split writes a head of dK and dV of its own.
struct Splits {
  int heads = 1;
  int queries = 1;

  [[nodiscard]] IOATTN_RULE int count() const { return heads * queries; }
};

struct CommonBackward : Weighting {
  float scale;
  Splits splits;    ///< Each split takes `group` query heads.
  int first_split;  ///< dK and dV start with this one, which counts over the whole batch.
  Schedule schedule;
  QueryTiles query_tiles;
  rules::SideMasks by_query, by_key;
  UnseenKeys unseen;
};

struct FinishParams {
  Rows dq;
  QueryTiles query_tiles;
  rules::Sequences sequences;
  int dim;
  float scale;
};

/// In both dK and dV, `from` has `splits` adjacent heads for each of some of the whole batch's KV
/// heads, from `first` on.
struct SumSplitsParams {
  struct Gradient {
    Rows from, to;
    Index vecs;  ///< Its batch counts those KV heads, and its columns Vec16B.
  } gradients[2];
  int splits;
  int first;
  int kv_heads;
};

/// Each work tile makes one tile of `sums`.
struct BiasWorkTiles {
  rules::Broadcast sums;  ///< This is the gradient, or partial sums that a reduction adds up to it.
  Index count;  ///< Its rows and columns count tiles. If it has one head, that sums all heads.
  int sequences_each;
  bool sums_rows;     ///< All queries are summed, into a row for each warp.
  bool sums_columns;  ///< All keys are summed, into one column.

  [[nodiscard]] IOATTN_RULE u32 blocks() const {
    return static_cast<u32>(min<i64>(count.count(), 1 << 30));
  }
};

/// The kernel for the bias's gradient recomputes dS, and so also serves these other ends.
enum class SumOfScores : int {
  bias,
  by_token,  ///< The result has a row and a column for each packed token.
  captured   ///< It gives the gradients of the tensors that score_mod captures.
};

/// Holds the sums from which the captured tensors' gradients follow. They are in fp64, since one
/// element may take a term from every tile of a call.
struct CapturedSums {
  static constexpr int kTensors = 8;

  /// A small tensor's sums have copies, as many as a power of two, so that few blocks add to one
  /// address.
  struct Tensor {
    double* data = nullptr;
    i64 elements = 0;
    int copies = 0;
  };

  Line lines[kAxisCount];  ///< Each has one table after another, for each learned value.
  Tensor tensors[kTensors];
  double* fault = nullptr;  ///< It becomes NaN if a sequence is faulty.
};

struct CommonBiasGradient : Weighting {
  int heads;
  BiasWorkTiles work_tiles;
  rules::SideMasks masks;
  Rows lse, lse_rest;
  Rows deltas;        ///< Without them the result is attention_weights, which takes no derivative.
  const int* served;  ///< For packed sequences, it holds what PackParams::served was set to.
  CapturedSums captured;
};

}  // namespace ioattn::cuda
