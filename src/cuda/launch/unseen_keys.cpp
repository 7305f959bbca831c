#include "cuda/launch/unseen_keys.h"

namespace ioattn::cuda {
namespace {

/// Keys after the last one in sight count as padding, which is never loaded.
bool window_leaves_out_first_keys(const rules::Sequences& sequences) {
  const rules::Positions& positions = sequences.positions;
  if (!positions.has_left_bound()) return false;
  if (!sequences.packed()) return sequences.widest().keys_of(0).begin > 0;
  const bool square = sequences.query_offsets == sequences.key_offsets;
  return positions.back > 0 || (positions.ends_meet && !square);
}

/// Tells whether a tile that the block mask leaves is sure to show each of its keys to some query.
bool blocks_follow_tiles(const Problem& problem) {
  const rules::Layout& layout = problem.block_mask.by_query.layout;
  const rules::Sequences& sequences = problem.sequences;
  const rules::Visibility widest = sequences.widest();
  const bool moves = sequences.packed() || sequences.positions.at_length;
  const bool diagonal_on_grid = sequences.positions.reach == rules::Positions::kFar ||
                                (!moves && widest.reach % rules::kStrip == 0);
  return layout.row_size % rules::kStrip == 0 && layout.column_size % rules::kStrip == 0 &&
         diagonal_on_grid && !sequences.positions.has_left_bound();
}

bool may_load_unseen_keys(const Problem& problem) {
  return problem.mask.on() || problem.mask_mod != nullptr || problem.changes.bias.on() ||
         (problem.block_mask.on() && !blocks_follow_tiles(problem)) ||
         window_leaves_out_first_keys(problem.sequences);
}

}  // namespace

UnseenKeyParams take_unseen_keys(const Problem& problem, const Array& k, const Array& v,
                                 const int* served, const Gpu& gpu, Arena& arena) {
  if (problem.sequences.keys == 0 || !may_load_unseen_keys(problem)) return {};
  const Index words = {problem.batch, ceil_div(problem.keys, 32), problem.kv_heads, 1};
  // A warp takes several heads if that still fills the GPU, as they usually share their suspects.
  // Left padding, which leaves them rows to read, comes with a causal mask and gets more warps.
  const i64 wanted = i64{problem.sequences.widest().uniform() ? 32 : 64} * gpu.multiprocessors;
  Index warps = words;
  warps.head = static_cast<int>(clamp<i64>(wanted / (i64{words.batch} * words.row), 1, words.head));
  return {.marks = {arena.take<u32>(words.count()), words.head, words.row},
          .served = served,
          .sequences = problem.sequences,
          .mask = problem.mask,
          .bias = problem.changes.bias,
          .blocks = problem.block_mask.by_query.layout,
          .k = k.as_input(),
          .v = v.as_input(),
          .element = element_of(problem.dtype),
          .eight_bits = problem.kv_dtype == DType::float8_e4m3,
          .group = problem.group(),
          .warps = warps};
}

bool may_load_blind_queries(const Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  const rules::Positions& positions = sequences.positions;
  if (problem.changes.bias.on() || problem.block_mask.on() || problem.mask_mod != nullptr)
    return true;
  // In the cases that remain false below, a sequence's queries are all blind or none is.
  const bool has_lengths = sequences.packed() || sequences.key_counts.given();
  if (problem.sinks.on() && (has_lengths || problem.mask.on())) return true;
  const bool bounded = positions.has_left_bound() || positions.reach < rules::Positions::kFar;
  if (problem.mask.on()) return bounded || has_lengths || problem.mask.row_stride != 0;
  if (!bounded) return problem.sinks.on() && sequences.keys == 0;
  if (sequences.packed())
    return sequences.query_offsets != sequences.key_offsets || positions.back > 0 ||
           positions.reach < 0;
  if (has_lengths && (positions.at_length || positions.has_left_bound())) return true;
  const rules::Visibility all = sequences.widest();
  return all.keys_of(0).empty() || all.keys_of(all.queries - 1).empty();
}

}  // namespace ioattn::cuda
