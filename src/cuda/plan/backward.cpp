#include "cuda/launch/chunks.h"
#include "cuda/launch/mask_mod.h"
#include "cuda/launch/options.h"
#include "cuda/launch/score_mod.h"
#include "cuda/launch/staging.h"
#include "cuda/launch/unseen_keys.h"
#include "cuda/plan/calls.h"
#include "cuda/plan/family.h"

namespace ioattn::cuda {
namespace {

bool every_query_sees_a_key(const Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  const rules::Visibility all = sequences.widest();
  return !sequences.packed() && !sequences.key_counts.given() && !problem.mask.on() &&
         !problem.block_mask.on() && problem.mask_mod == nullptr && !all.keys_of(0).empty() &&
         !all.keys_of(all.queries - 1).empty();
}

/// Tells whether the bias's gradient is just the main kernel's dS, summed over sequences or not.
bool bias_takes_plain_sums(const BackwardCall& call) {
  const Problem& problem = call.problem;
  const rules::Broadcast& dbias = call.dbias;
  // A softcap's derivative is part of dS, but comes before the bias.
  return dbias.on() && !problem.sequences.packed() && problem.changes.softcap == 0 &&
         problem.group() == 1 && dbias.heads == problem.heads && dbias.rows == problem.queries &&
         dbias.columns == problem.keys;
}

class BackwardPlanner {
 public:
  /// Stages the tensors, and takes the rest of the workspace.
  BackwardPlanner(const BackwardCall& call, LaunchList& launches);

  void add_launches();

 private:
  void take_tiles(const Division& division);
  void list_tiles(int cut) const;
  void add_packing();
  void add_long_sequences() const;
  void add_short_sequences() const;
  void add_sums_of_scores() const;
  void add_chunk(rules::Span kv_heads) const;
  void add_prepare(const QueryTiles& tiles) const;
  void add_finish(const QueryTiles& tiles) const;
  void sum_splits(rules::Span kv_heads) const;

  /// Such a kernel has a block for each tile of queries, unless most of those may not exist.
  template <class Kernel, class Params>
  void add_side(const Kernel& kernel, const Params& params) const {
    unsigned blocks = params.query_tiles.tiling.order.size();
    if (has_short() || chunks_.positions.count() > 1)
      blocks = min(blocks, 16U * launches_.gpu.multiprocessors);
    launches_.add(kernel, {.blocks = blocks, .threads = kSideThreads}, relocated(params));
  }

  [[nodiscard]] RowInputs row_inputs() const;
  [[nodiscard]] bool has_short() const { return !short_kernels_.empty(); }
  [[nodiscard]] bool has_long() const { return !has_short() || problem_.sequences.packed(); }
  [[nodiscard]] bool sums_bias() const {
    return has_short() && short_kernels_[0].pass.sums_bias != 0;
  }
  [[nodiscard]] bool recomputes() const {
    return (call_.dbias.on() && !sums_bias()) || !call_.dcaptured.empty();
  }

  [[nodiscard]] Rows rows_of(const View& per_row) const {
    return statistic(problem_, per_row).as_rows();
  }
  [[nodiscard]] Rows rows_of(const rules::Broadcast& floats) const {
    return array_of(problem_, floats).as_rows();
  }

  const BackwardCall& call_;
  const Problem& problem_;
  LaunchList& launches_;
  BackwardKernel kernel_;
  std::vector<sm80::ShortBackward> short_kernels_;
  Staging staging_;
  Arrays arrays_;
  Arrays split_arrays_;  ///< These are as `arrays_`, but dK and dV have a head for each split.
  int* key_counts_;
  int* served_;
  UnseenKeyParams unseen_;
  Survey* surveys_ = nullptr;
  Chunks chunks_ = {};
  CommonBackward params_;
  bool walks_queries_ = false;  ///< Some kernel asks which keys a tile of queries visits.
  // These stay empty unless the gradient of the bias, a captured tensor or the sinks needs them.
  rules::Broadcast deltas_, sink_terms_;
};

BackwardPlanner::BackwardPlanner(const BackwardCall& call, LaunchList& launches)
    : call_(call),
      problem_(call.problem),
      launches_(launches),
      kernel_(choose_backward(problem_, launches)),
      short_kernels_(
          sm80::short_backward_kernels(problem_, launches.target, bias_takes_plain_sums(call))),
      staging_(launches, kernel_.geometry().has_tma && !has_short()),
      arrays_{.q = staging_.input(per_query(problem_, call.q, problem_.dim)),
              .k = staging_.input(per_key(problem_, call.k, problem_.dim)),
              .v = staging_.input(per_key(problem_, call.v, problem_.v_dim)),
              .out = staging_.input(per_query(problem_, call.out, problem_.v_dim)),
              .dout = staging_.input(per_query(problem_, call.dout, problem_.v_dim)),
              .dq = staging_.output(per_query(problem_, call.dq, problem_.dim)),
              .dk = staging_.output(per_key(problem_, call.dk, problem_.dim)),
              .dv = staging_.output(per_key(problem_, call.dv, problem_.v_dim))},
      split_arrays_(arrays_),
      // The kernels that recompute dS share the mask's bits, but not these lengths.
      key_counts_(recomputes() ? nullptr : take_key_counts(problem_, launches.arena)),
      served_(take_served(problem_, launches.arena)),
      unseen_(
          take_unseen_keys(problem_, arrays_.k, arrays_.v, served_, launches.gpu, launches.arena)),
      params_{weighting_of(problem_), static_cast<float>(problem_.scale)} {
  Arena& arena = launches.arena;
  if (has_long())
    take_tiles(divide_backward(problem_, kernel_.geometry(), launches.gpu.multiprocessors));
  params_.sequences = sequences_with(problem_, key_counts_);
  params_.by_key = take_masks(problem_, Side::keys, arena);
  params_.unseen = unseen_.marks;
  walks_queries_ = params_.query_tiles.dq_semaphores != nullptr || recomputes();
  if (walks_queries_ || key_counts_ != nullptr)
    params_.by_query = take_masks(problem_, Side::queries, arena);
  const auto per_row = [&](int floats) {
    return take_floats({problem_.batch, problem_.queries, problem_.heads, floats}, arena);
  };
  if (call.dsinks.on()) sink_terms_ = per_row(1);
  if (recomputes()) deltas_ = per_row(2);
}

void BackwardPlanner::take_tiles(const Division& division) {
  Arena& arena = launches_.arena;
  const Geometry tile = kernel_.geometry();
  if (tile.holds_bias) params_.scores.bias = stage_bias(problem_, tile.has_tma, launches_);
  params_.splits = division.splits;
  params_.group /= division.splits.heads;
  chunks_ = chunks_of(problem_, tile, division.splits, has_short());
  if (division.splits.count() > 1) {
    split_arrays_.dk = take_splits(arrays_.dk, division.splits, chunks_, arena);
    split_arrays_.dv = take_splits(arrays_.dv, division.splits, chunks_, arena);
  }
  params_.query_tiles = take_query_tiles(problem_, tile, division, chunks_, arena);
  Problem divided = problem_;
  divided.kv_heads *= division.splits.count();
  params_.schedule = {take_balanced_tiling(divided, Side::keys, tile.keys, division.blocks, arena,
                                           chunks_.listed()),
                      arena.take<int>(1)};
  params_.schedule.tiling.order.set_head_interleave(division.head_interleave);
  if (has_short()) surveys_ = take_surveys(problem_, arena);
}

void BackwardPlanner::list_tiles(int cut) const {
  pack_tiles({.sequences = problem_.sequences,
              .lists = {params_.query_tiles.tiling, params_.schedule.tiling},
              .served = served_,
              .surveys = surveys_,
              .chunk = chunks_.positions[cut]},
             launches_);
}

void BackwardPlanner::add_launches() {
  add_packing();
  params_.scores.function = tabulate(problem_, served_, launches_);
  if (has_long()) add_long_sequences();
  if (has_short()) add_short_sequences();
  add_sums_of_scores();
  if (call_.dsinks.on()) reduce(problem_, sink_terms_, call_.dsinks, launches_);
  staging_.copy_outputs();
}

void BackwardPlanner::add_long_sequences() const {
  const int cuts = chunks_.positions.count();
  for (int i = 0; i < chunks_.kv_heads.count(); ++i) {
    for (int cut = 0; cut < cuts; ++cut) {
      if (cuts > 1 && i + cut > 0) list_tiles(cut);
      add_chunk(chunks_.kv_heads[i]);
    }
    if (params_.splits.count() > 1) sum_splits(chunks_.kv_heads[i]);
  }
}

void BackwardPlanner::add_chunk(rules::Span kv_heads) const {
  const auto keep = [&](rules::Tiling& tiling, int each) {
    tiling = tiling.with_heads({kv_heads.begin * each, kv_heads.end * each});
  };
  CommonBackward params = params_;
  const int splits = params.splits.count();
  keep(params.query_tiles.tiling, problem_.group());
  keep(params.schedule.tiling, splits);
  params.first_split = splits > 1 ? kv_heads.begin * splits : 0;
  add_prepare(params.query_tiles);
  kernel_.add_to(launches_, problem_, split_arrays_, params);
  if (!params.query_tiles.reduces_in_kernel || !every_query_sees_a_key(problem_))
    add_finish(params.query_tiles);
}

/// They come second, as the sum of the splits writes all rows of dK and dV.
void BackwardPlanner::add_short_sequences() const {
  CommonBackward params = params_;
  params.group = problem_.group();
  SequenceRuns runs = sm80::runs_for(problem_, short_kernels_[0], launches_.gpu);
  runs.served = served_;
  const rules::Broadcast& dbias = call_.dbias;
  if (dbias.batches > 1 && sums_bias()) runs.length = 1;
  const int count = ceil_div(problem_.sequences.count, runs.length);
  const bool reduces = sums_bias() && count > dbias.batches;
  const rules::Broadcast sums =
      reduces
          ? take_floats({count, problem_.queries, problem_.heads, problem_.keys}, launches_.arena)
          : dbias;
  for (const sm80::ShortBackward& kernel : short_kernels_)
    add_launch(kernel, arrays_, params, {runs, row_inputs(), sums}, launches_);
  if (reduces) reduce(problem_, sums, dbias, launches_);
}

void BackwardPlanner::add_packing() {
  if (problem_.sequences.packed()) list_tiles(0);
  // The marks go with mask_mod, or else with the lengths, or else with the bits that always exist.
  const UnseenKeyParams none = {};
  const UnseenKeyParams& marks = problem_.mask_mod != nullptr ? none : unseen_;
  const bool trims = key_counts_ != nullptr;
  pack_mask({params_.by_query.dense, key_counts_, nullptr, trims ? marks : none}, launches_);
  pack_mask({.dense = params_.by_key.dense, .unseen = trims ? none : marks}, launches_);
  params_.by_key.function = classify(problem_, Side::keys, served_, {unseen_}, launches_);
  if (walks_queries_)
    params_.by_query.function = classify(problem_, Side::queries, served_, {}, launches_);
}

void BackwardPlanner::add_sums_of_scores() const {
  if (!recomputes()) return;
  const RecomputationInputs inputs = {arrays_, params_.by_query, params_.scores.function, served_,
                                      rows_of(deltas_)};
  if (call_.dbias.on() && !sums_bias()) plan_bias_gradient(call_, inputs, launches_);
  if (!call_.dcaptured.empty()) plan_captured_gradients(call_, inputs, launches_);
}

RowInputs BackwardPlanner::row_inputs() const {
  return {.q = arrays_.q.as_input(),
          .out = arrays_.out.as_rows(),
          .dout = arrays_.dout.as_rows(),
          .lse = rows_of(call_.lse),
          .dlse = rows_of(call_.dlse),
          .lse_rest = rows_of(call_.lse_rest),
          .deltas = rows_of(deltas_),
          .sink_terms = rows_of(sink_terms_),
          .sinks = problem_.sinks,
          .v_dim = problem_.v_dim,
          .delta_scale = static_cast<float>(1 / problem_.dropout_gain)};
}

void BackwardPlanner::add_prepare(const QueryTiles& tiles) const {
  const PrepareParams params = {row_inputs(), tiles, problem_.sequences, params_.schedule.counter};
  std::visit([&](const auto& kernel) { add_side(kernel, params); },
             choose_prepare(kernel_, problem_, launches_.target));
}

void BackwardPlanner::add_finish(const QueryTiles& tiles) const {
  const FinishParams params = {.dq = arrays_.dq.as_rows(),
                               .query_tiles = tiles,
                               .sequences = problem_.sequences,
                               .dim = problem_.dim,
                               .scale = static_cast<float>(problem_.scale * problem_.dropout_gain)};
  add_side(choose_finish(kernel_, problem_, launches_.target), params);
}

void BackwardPlanner::sum_splits(rules::Span kv_heads) const {
  const auto gradient = [&](const Array& from, const Array& to) {
    const int vecs = from.columns * from.element_bytes / kAccessBytes;
    return SumSplitsParams::Gradient{
        from.as_rows(), to.as_rows(), {kv_heads.size(), to.rows, 1, vecs}};
  };
  const SumSplitsParams params = {
      {gradient(split_arrays_.dk, arrays_.dk), gradient(split_arrays_.dv, arrays_.dv)},
      params_.splits.count(),
      kv_heads.begin,
      problem_.kv_heads};
  add_utility(Utility::sum_splits, params.gradients[0].vecs.count(), params, launches_,
              static_cast<int>(element_of(problem_.dtype)));
}

}  // namespace

void plan_backward(const BackwardCall& call, LaunchList& launches) {
  BackwardPlanner(call, launches).add_launches();
}

}  // namespace ioattn::cuda
