#include "cuda/decode/plan.h"

#include <algorithm>
#include <stdexcept>

#include "cuda/options.h"
#include "cuda/staging.h"

namespace ioattn::cuda::decode {
namespace {

Splitting splitting_of(const Problem& problem, int tile_size, i64 blocks_a_job, const Gpu& gpu) {
  Splitting splitting = {
      .wanted_jobs = static_cast<int>(greater<i64>(2 * gpu.multiprocessors / blocks_a_job, 1)),
      .least_keys = 256,
      .most_pieces = 128,
      .most_rows = rules::kMaxLength};
  // The workspace must then provide for every sequence, which keeps the pieces few and the rows
  // too.
  if (problem.batch_invariant) {
    splitting = {.least_keys = 512,
                 .most_pieces = 16,
                 .most_rows = clamped(problem.group(), kWarpRows, tile_size)};
  }
  splitting.most_pieces = splitting.pieces(0, problem.keys, 0);
  return splitting;
}

Array new_tokens(const Problem& problem, const View& view, int columns) {
  Array array = per_query(problem, view, columns);
  array.rows = problem.cache.new_tokens;
  array.heads = problem.kv_heads;
  return array;
}

Array stored(const Problem& problem, const View& view, int columns) {
  Array array = per_key(problem, view, columns);
  array.element_bytes = static_cast<int>(size_of(problem.kv_dtype));
  if (const rules::Cache& cache = problem.cache; cache.on) {
    array.batch = cache.paged() ? cache.page_count : cache.row_count;
    array.rows = cache.paged() ? cache.page_size : problem.keys;
  }
  return array;
}

}  // namespace

bool suits(const Problem& problem) {
  // With fewer keys, the launches before and after cost more than they gain.
  const i64 sequences = problem.sequences.packed() ? greater(problem.sequences.count, 1) : 1;
  const bool few_queries = problem.queries <= 16 * sequences && problem.keys >= 256 * sequences;
  // The other families skip hidden blocks.
  return few_queries && !problem.block_mask.on();
}

Plan::Plan(const CacheCall& call, const Gpu& gpu, const Target& target, Arena& arena) {
  const Problem& problem = call.problem;
  const Array k = stored(problem, call.k, problem.dim);
  const Array v = stored(problem, call.v, problem.v_dim);
  kernel_ = kernel_of(problem, target, in_whole_pieces(k) && in_whole_pieces(v));
  const Tile& tile = kernel_.tile;
  prepare_ = {.sequences = problem.sequences,
              .cache = problem.cache,
              .group = problem.group(),
              .tile_size = tile.size(),
              .eight_bits = tile.eight_bits != 0,
              .new_k = new_tokens(problem, call.new_k, problem.dim).as_elements(),
              .new_v = new_tokens(problem, call.new_v, problem.v_dim).as_elements(),
              .k = k.as_elements(),
              .v = v.as_elements(),
              .k_scale = problem.k_scale,
              .v_scale = problem.v_scale};

  ScoreParams scores = weighting_of(problem).scores;
  const float prescale = take_prescale(scores);
  attend_ = {{.kv_heads = problem.kv_heads,
              .slices = ceil_div(problem.v_dim, tile.width),
              .group = problem.group(),
              .tile_size = tile.size(),
              .width = tile.width,
              .scale = scores.scale,
              .rate = scores.rate,
              .dropout_gain = static_cast<float>(problem.dropout_gain),
              .sinks = problem.sinks,
              .v_scale = problem.v_scale,
              .out = per_query(problem, call.out, problem.v_dim).as_elements(),
              .lse = statistic(problem, call.lse).as_rows(),
              .lse_rest = statistic(problem, call.lse_rest).as_rows()},
             problem.sequences.positions,
             problem.cache,
             {},
             prepare_.k,
             prepare_.v,
             scores,
             prescale,
             problem.k_scale,
             problem.mask,
             problem.block_mask.by_query.layout,
             problem.dropout};
  if (problem.batch == 0 || problem.heads == 0 || problem.queries == 0) return;
  take_queries(call, arena);
  take_jobs(problem, gpu, arena);
}

void Plan::take_queries(const CacheCall& call, Arena& arena) {
  Array q = per_query(call.problem, call.q, call.problem.dim);
  if (call.problem.cache.rotary.on() || !in_whole_pieces(q)) {
    prepare_.q = q.as_elements();
    q = take_padded(q, arena);
    prepare_.staged_q = q.as_elements();
  }
  attend_.q = {.rows = q.as_rows(), .row_bytes = q.columns * q.element_bytes};
}

void Plan::take_jobs(const Problem& problem, const Gpu& gpu, Arena& arena) {
  const int size = kernel_.tile.size();
  const i64 blocks_a_job = i64{attend_.kv_heads} * attend_.slices;
  const i64 rows = i64{problem.queries} * problem.group();
  if (rows > rules::kMaxLength) {
    throw std::invalid_argument("q has more than " + std::to_string(rules::kMaxLength) +
                                " queries for each KV head of a sequence; split the call");
  }
  const i64 tiles = problem.batch * most_tiles(problem, static_cast<int>(rows), size);
  const i64 sequences = lesser<i64>(problem.sequences.size(), i64{problem.batch} * problem.queries);
  const Splitting splitting = splitting_of(problem, size, blocks_a_job, gpu);
  const i64 cut = splitting.most_cut_jobs(problem.batch_invariant ? sequences : tiles);
  expect_few_tiles(tiles + cut, blocks_a_job, size);

  prepare_.splitting = splitting;
  prepare_.job_count = static_cast<int>(tiles + cut);
  attend_.jobs = prepare_.jobs = arena.take<Job>(prepare_.job_count);
  attend_.part_rows = static_cast<int>(std::min<i64>({rows, size, splitting.most_rows}));
  blocks_ = prepare_.job_count * blocks_a_job;
  cut_blocks_ = cut * blocks_a_job;
  attend_.parts =
      arena.take<float>(i64{cut_blocks_} * attend_.part_rows * part_floats(attend_.width));
}

void Plan::run(const Queue& queue) const {
  const i64 copies = greater(prepare_.new_k.count() / prepare_.new_k.size.column,
                             prepare_.staged_q.count() / greater(prepare_.staged_q.size.column, 1));
  if (blocks_ == 0 && copies == 0) return;
  const Operands& operands = kernel_.build.operands;
  const auto utility = [&](Utility which) {
    return kernel_for(queue.gpu, UtilityKernel{which, queue.target.architecture,
                                               static_cast<int>(operands.element)});
  };
  // All are loaded first, so that a failure appends nothing.
  CUfunction prepare = utility(Utility::prepare_decoding);
  CUfunction attend = kernel_for(queue.gpu, kernel_);
  CUfunction join = utility(Utility::join_pieces);

  const auto shape = [&](unsigned blocks, int threads, int shared_bytes = 0) {
    return Launch{.blocks = blocks,
                  .threads = static_cast<unsigned>(threads),
                  .shared_bytes = static_cast<unsigned>(shared_bytes),
                  .stream = queue.stream,
                  .early = queue.target.architecture.code_path >= kHopper};
  };
  launch(prepare, shape(1 + utility_blocks(32 * copies, queue.gpu), kUtilityThreads), &prepare_);
  launch(attend, shape(blocks_, kernel_.tile.threads(), kernel_.tile.shared_bytes(operands)),
         &attend_);
  launch(join, shape(cut_blocks_, kUtilityThreads), static_cast<const Results*>(&attend_));
}

}  // namespace ioattn::cuda::decode
