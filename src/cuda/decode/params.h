// The decoding kernels' compile-time configurations and run-time parameters. It compiles on both
// sides.
//
// A *row* is a query of one of the heads that share a KV head, with the heads adjacent (packed
// GQA). A work tile is a tile of a sequence's rows against one *split* of their keys (split-KV, as
// in Flash-Decoding). A block takes it for one KV head. The prefill kernel shares all but the Tile.
#pragma once

#include "cuda/decode/balance.h"
#include "cuda/sm80/params.h"
#include "rules/cache.h"
#include "rules/divisor.h"
#include "rules/lines.h"

namespace ioattn::cuda::decode {

/// A partial holds a row's sums, its row_max, its row_sum, and padding against bank conflicts.
IOATTN_RULE int partial_floats(int width) { return width + 8; }

/// In the workspace, a wider row leaves several partials.
inline constexpr int kPartialWidth = 128;

inline constexpr int kPlaceBytes = 128;

inline constexpr int kMaxSplits = 128;

/// Where rows are few, a warp loads this many of a row's partials in one round.
inline constexpr int kSplitsAtOnce = 32;

struct Tile {
  int warps;
  int bands;   ///< A warp has this many bands of 16 rows. With none, all warps share one band.
  int width;   ///< A block takes this many columns of V. A wider dim takes a block for each slice.
  int stages;  ///< Keys and values share one pipeline of this depth.
  int eight_bits;
  int gathers;          ///< Threads read a number at a time, which suits any strides.
  int latent;           ///< The values are read from the tiles of keys.
  int sums_as_cluster;  ///< A score is the sum of two parts; see kBlockColumns.

  [[nodiscard]] IOATTN_RULE int keys() const { return warps * kWarpRows; }
  [[nodiscard]] IOATTN_RULE int rows() const { return bands > 0 ? bands * keys() : kWarpRows; }
  [[nodiscard]] IOATTN_RULE int threads() const { return 32 * warps; }

  [[nodiscard]] IOATTN_RULE bool has_many_rows() const { return rows() > kWarpRows; }

  /// The largest tiles leave no registers for the block's Place, which follows them in shared
  /// memory.
  [[nodiscard]] IOATTN_RULE bool keeps_place() const {
    return rows() >= 4 * kWarpRows || width > 192;
  }

  /// The pipeline holds bytes, which are widened into one more tile, or in registers.
  [[nodiscard]] IOATTN_RULE bool widens() const { return eight_bits != 0 && gathers == 0; }

  [[nodiscard]] IOATTN_RULE int columns(const KernelTraits& traits) const {
    return max(traits.dim, latent != 0 ? round_up(traits.v_dim, width) : width);
  }
  [[nodiscard]] IOATTN_RULE int query_bytes(const KernelTraits& traits) const {
    return sm80::tile_bytes(traits.element, rows(), traits.dim);
  }
  [[nodiscard]] IOATTN_RULE int operand_bytes(const KernelTraits& traits) const {
    return sm80::tile_bytes(traits.element, keys(), columns(traits));
  }
  [[nodiscard]] IOATTN_RULE int stage_bytes(const KernelTraits& traits) const {
    return widens() ? keys() * round_up(columns(traits), sm80::kPanelBytes) : operand_bytes(traits);
  }
  [[nodiscard]] IOATTN_RULE int stream_bytes(const KernelTraits& traits) const {
    return stages * stage_bytes(traits) + (widens() ? operand_bytes(traits) : 0);
  }

  /// In the end, the warps' sums may take the place of the tiles.
  [[nodiscard]] IOATTN_RULE int tiles_bytes(const KernelTraits& traits) const {
    return max(query_bytes(traits) + stream_bytes(traits), keys() * partial_floats(width) * 4);
  }
  [[nodiscard]] IOATTN_RULE int shared_bytes(const KernelTraits& traits) const {
    return tiles_bytes(traits) + (keeps_place() ? kPlaceBytes : 0);
  }
};

struct alignas(16) WorkTile {
  rules::CachedSequence sequence;
  int tile;
  int split;
  int num_splits;  ///< It is 0 in the unused entries at a list's end.
  /// The partials of the tile's splits follow those of this many rows. It is -1 if the work tile
  /// writes its results itself.
  int first_partial;
  int prefix_keys;  ///< The sequence's first so many keys are left to the pass over the prefix.

  [[nodiscard]] IOATTN_RULE bool leaves_partials() const { return first_partial >= 0; }
};

/// Describes a tile before it is split and listed.
struct FoundTile {
  WorkTile work;
  int rows;  ///< It is 0 if there is no such tile.
  int keys;
  bool is_only;  ///< Its sequence has no other.
};

/// Cascade attention. A first pass takes the queries of all sequences as one sequence, whose keys
/// are the shared prefix, and leaves a partial for each row. A second pass takes each sequence's
/// other keys, and combines the two. A sequence takes part if all its queries see all the prefix.
struct Cascade {
  enum class Pass : int { none, prefix, suffix };

  /// A shorter prefix does not pay for the partials.
  static constexpr int kLeastKeys = 256;

  Pass pass = Pass::none;
  int multiple = 1;  ///< The prefix is cut to whole tiles of the second pass's keys.
  float* partials = nullptr;
  int width = 0;  ///< Each head of each token has one partial of this width.

  [[nodiscard]] IOATTN_FUNCTION int keys(const rules::Cache& cache) const {
    const auto given = static_cast<int>(clamp<i64>(cache.prefix_length(), 0, rules::kMaxLength));
    return given < kLeastKeys ? 0 : given / multiple * multiple;
  }

  [[nodiscard]] static IOATTN_RULE bool takes_part(const rules::Cache& cache,
                                                   const rules::Sequence& sequence, int keys) {
    const rules::Visibility& visibility = sequence.visibility;
    return keys > 0 && visibility.queries > 0 && sequence.first_key == 0 &&
           visibility.sees_all({0, visibility.queries}, {0, keys}) &&
           (!cache.draft_mask.on() || keys <= rules::Cache::first_draft(sequence));
  }
};

struct Planning {
  rules::Sequences sequences;
  rules::Cache cache;
  Cascade cascade;
  SplitKv split_kv;
  rules::Divisor group;
  rules::Divisor tile_rows;
  rules::Divisor blocks_per_work_tile;
  /// It is null if there is no list, which needs at most 32 sequences.
  WorkTile* work_tiles;
  int work_tile_count;
  FoundTile* found;  ///< The block that makes the list keeps the tiles here meanwhile.
  /// This lists the work tiles that leave partials once more, if the combine kernel follows.
  WorkTile* unfinished;
  int unfinished_count;
  Queues* queues;       ///< Only persistent blocks have them.
  int resident_blocks;  ///< This many run at a time.
  bool balances;        ///< A Balance decides the splits, within the limits of `split_kv`.
  int partial_rows;     ///< A tile that leaves partials has no more rows than this.

  /// This many work tiles run at a time.
  [[nodiscard]] IOATTN_RULE float at_once() const {
    return static_cast<float>(resident_blocks) / static_cast<float>(blocks_per_work_tile.value);
  }
};

struct PrepareParams : Planning {
  bool eight_bits;
  bool tokens_have_8_bits;  ///< Then q is widened, and the new tokens are stored as they are.
  Elements new_k, new_v, k, v;
  rules::Broadcast k_scale, v_scale;
  Elements q, staged_q;
  u32 new_heads;     ///< This counts the heads of all new tokens.
  u32 staged_heads;  ///< This counts the heads of all queries, or is 0 if q serves as it is.

  [[nodiscard]] IOATTN_RULE u32 copies() const { return 2 * new_heads + staged_heads; }
};

/// The kernels that attend and the combine kernel can all finish a row, and take these.
struct Results : Planning {
  rules::Divisor slices;
  int width;
  float* partials;
  rules::Divisor combine_parts;  ///< This many blocks combine for each that left partials.
  /// Unless it is 0, the decoding kernel combines its own splits; see split_counter.cuh. Its lowest
  /// byte, where the count goes, is zero.
  u64 counter_tag;
  float prescale;  ///< It has the meaning of CommonForward::prescale.
  float scale;     ///< This and `scale_log2` repeat those of ScoreParams.
  float scale_log2;
  float dropout_gain;
  rules::Broadcast sinks, q_scale, k_scale, v_scale;
  Elements out;  ///< Its rows are in whole Vec16B.
  Rows lse, lse_rest, max_scores;
};

/// For each cell of a sequence's keys, this holds the least and the largest of mask_mod's values
/// that change only with the key. Only kernels with more than 16 rows read it.
struct KeyBounds {
  void* entries;
  rules::Runs runs;
  int heads;  ///< It counts the KV heads, or is 1 if they share the mask.

  [[nodiscard]] IOATTN_RULE i64 first(const rules::Sequence& sequence, int kv_head) const {
    return (heads > 1 ? kv_head : 0) * runs.entries +
           runs.first(sequence.number, sequence.first_key);
  }
};

struct BoundKeysParams {
  rules::Sequences sequences;
  rules::Cache cache;
  const u64* arguments;
  KeyBounds bounds;
  int group;  ///< An entry covers this many heads.
  int warps;  ///< This many share the cells of one sequence and KV head.
};

struct AttendParams : Results {
  sm80::Matrix q;
  Elements k, v;
  ScoreParams scores;
  rules::Broadcast mask;
  rules::Layout blocks, full_blocks;
  const u64* mask_arguments;
  KeyBounds key_bounds;
  rules::Dropout dropout;
  rules::Divisor page_size;
};

}  // namespace ioattn::cuda::decode
