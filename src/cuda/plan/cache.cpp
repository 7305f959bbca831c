// Plans a call on a cache: the append and the list of work tiles, attention, and the combination of
// splits. With a shared prefix, a pass over that comes first.
#include <optional>
#include <stdexcept>

#include "cuda/decode/key_bounds.h"
#include "cuda/decode/relocate.h"
#include "cuda/decode/work_tiles.h"
#include "cuda/launch/options.h"
#include "cuda/launch/score_mod.h"
#include "cuda/launch/staging.h"
#include "cuda/plan/calls.h"
#include "cuda/plan/family.h"

namespace ioattn::cuda {
namespace {

using decode::AttendParams;
using decode::Cascade;

Array new_tokens(const Problem& problem, const View& view, int columns) {
  Array array = per_query(problem, view, columns);
  array.rows = problem.cache.new_tokens;
  array.heads = problem.kv_heads;
  array.element_bytes = static_cast<int>(size_of(problem.q_dtype()));
  return array;
}

Array stored(const Problem& problem, const View& view, int columns) {
  Array array = per_key(problem, view, columns);
  if (const rules::Cache& cache = problem.cache; cache.on) {
    array.batch = cache.paged() ? cache.page_count : cache.row_count;
    array.rows = cache.paged() ? cache.page_size : problem.keys;
  }
  return array;
}

/// Counts the heads of all tokens, and throws if they are too many to number.
u32 count_heads(const char* name, const Array& tokens) {
  const double count = static_cast<double>(tokens.batch) * tokens.rows * tokens.heads;
  if (count <= rules::kMaxLength) return static_cast<u32>(count);
  throw std::invalid_argument(name + (" has more than " + std::to_string(rules::kMaxLength)) +
                              " rows over all its heads, too many for a GPU; split the batch");
}

void take_options(const CacheCall& call, AttendParams& attend) {
  const Problem& problem = call.problem;
  attend.scores = weighting_of(problem).scores;
  attend.prescale = take_prescale(attend.scores);
  attend.scale = attend.scores.scale;
  attend.scale_log2 = attend.scores.scale_log2;
  attend.mask = problem.mask;
  attend.blocks = problem.block_mask.by_query.layout;
  attend.dropout = problem.dropout;
  attend.dropout_gain = static_cast<float>(problem.dropout_gain);
  attend.sinks = problem.sinks;
  attend.lse = statistic(problem, call.lse).as_rows();
  attend.lse_rest = statistic(problem, call.lse_rest).as_rows();
  attend.max_scores = statistic(problem, call.max_scores).as_rows();
}

void take_functions(const Problem& problem, AttendParams& attend, LaunchList& launches) {
  if (problem.score_mod != nullptr) {
    attend.scores.function.arguments =
        upload_arguments(*problem.score_mod, scale_before_score_mod(problem), launches);
  }
  if (problem.mask_mod != nullptr)
    attend.mask_arguments = upload_arguments(*problem.mask_mod, 1, launches);
  attend.full_blocks = problem.full_blocks.by_query.layout;
}

/// One pass can take the rows of all sequences only if a score depends on nothing but its product.
bool suits_cascade(const Problem& problem) {
  const rules::Cache& cache = problem.cache;
  const Features on = features_of(problem);
  const bool is_long = cache.shared_prefix_tensor.given()
                           ? problem.keys >= Cascade::kLeastKeys
                           : cache.shared_prefix >= Cascade::kLeastKeys;
  return is_long && problem.sequences.count > 1 && !problem.batch_invariant &&
         prefill::serves(on) && on.alibi == 0 && on.score_mod == 0 && on.mask_mod == 0 &&
         problem.k_scale.batch_stride == 0 && problem.q_scale.batch_stride == 0;
}

/// Returns the distance between tokens, if it is the same throughout the batch.
std::optional<i64> token_stride(const Array& q) {
  const Rows rows = q.as_rows();
  if (q.rows == 1) return rows.batch_stride;
  if (q.batch == 1 || rows.batch_stride == q.rows * rows.row_stride) return rows.row_stride;
  return std::nullopt;
}

/// Returns q as the kernels read it.
Array take_queries(const CacheCall& call, const CacheKernel& kernel, bool cascades,
                   decode::PrepareParams& prepare, LaunchList& launches) {
  const Problem& problem = call.problem;
  const Array q = queries_of(call);
  const u32 heads = count_heads("q", q);
  if (kernel.takes_8_bit_queries()) {
    Array bytes = Staging(launches, false).input(q);
    bytes.columns = round_up(bytes.columns, kAccessBytes);
    return bytes;
  }
  const bool changes = problem.cache.rotary.on() || problem.q_has_8_bits;
  if (!changes && in_whole_vecs(q) && (!cascades || token_stride(q))) return q;
  const Array staged = take_padded(per_query(problem, {}, problem.dim), launches.arena);
  prepare.staged_heads = heads;
  prepare.q = q.as_elements();
  prepare.staged_q = staged.as_elements();
  return staged;
}

decode::PrepareParams append_of(const CacheCall& call, const AttendParams& attend) {
  const Problem& problem = call.problem;
  const Array new_k = new_tokens(problem, call.new_k, problem.dim);
  decode::PrepareParams prepare = {attend};
  prepare.eight_bits = problem.kv_dtype == DType::float8_e4m3;
  prepare.tokens_have_8_bits = problem.q_has_8_bits;
  prepare.new_heads = count_heads("new_k", new_k);
  prepare.new_k = new_k.as_elements();
  prepare.new_v = new_tokens(problem, call.new_v, problem.v_dim).as_elements();
  prepare.k = attend.k;
  prepare.v = attend.v;
  prepare.k_scale = problem.k_scale;
  prepare.v_scale = problem.v_scale;
  return prepare;
}

void add_prepare(const decode::PrepareParams& prepare, Element element, LaunchList& launches) {
  const i64 copies = prepare.copies();
  if (copies == 0 && prepare.work_tiles == nullptr) return;
  const i64 copiers = min(ceil_div<i64>(32 * copies, kPrepareDecodingThreads),
                          i64{16} * launches.gpu.multiprocessors);
  launches.add(UtilityKernel{Utility::prepare_decoding, launches.target.architecture,
                             static_cast<int>(element)},
               decode::dependent_launch(1 + copiers, kPrepareDecodingThreads, 0, launches.target),
               relocated(prepare));
}

/// The first launch also makes the copies that `prepare` has.
void add_pass(const Problem& problem, const CacheKernel& kernel, const decode::Caches& caches,
              AttendParams attend, decode::PrepareParams prepare, LaunchList& launches) {
  launches.arena.borrow_for([&] {
    decode::take_work_tiles(problem, kernel.shape(), attend, launches);
    static_cast<decode::Planning&>(prepare) = attend;
    add_prepare(prepare, element_of(problem.dtype), launches);
    kernel.add_to(launches, attend, caches);
    decode::add_combine(attend, element_of(problem.dtype), launches);
  });
}

/// Returns the problem whose one sequence has the queries of all.
Problem as_one_sequence(Problem problem) {
  problem.queries *= problem.batch;
  problem.batch = 1;
  problem.sequences = {.count = 1, .queries = problem.queries, .keys = problem.keys};
  return problem;
}

}  // namespace

void plan_with_cache(const CacheCall& call, LaunchList& launches) {
  const Problem& problem = call.problem;
  const decode::Caches caches = {stored(problem, call.k, problem.dim),
                                 stored(problem, call.v, problem.v_dim)};
  AttendParams attend = {};
  attend.sequences = problem.sequences;
  attend.cache = problem.cache;
  attend.page_size = rules::Divisor::of(max(problem.cache.page_size, 1));
  attend.k = caches.k.as_elements();
  attend.v = caches.v.as_elements();
  attend.q_scale = problem.q_scale;
  attend.k_scale = problem.k_scale;
  attend.v_scale = problem.v_scale;
  decode::PrepareParams prepare = append_of(call, attend);
  if (problem.batch == 0 || problem.heads == 0 || problem.queries == 0)
    return add_prepare(prepare, element_of(problem.dtype), launches);

  take_options(call, attend);
  take_functions(problem, attend, launches);
  const bool cascades = suits_cascade(problem);
  Problem as_read = problem;
  as_read.q_has_8_bits &= !cascades;  // The two passes share one q, which any kernel can read.
  const CacheKernel kernel = choose_with_cache(as_read, caches, launches.target);
  const Array q = take_queries(call, kernel, cascades, prepare, launches);
  attend.q = {.rows = q.as_rows(), .row_bytes = q.columns * q.element_bytes};
  Staging staging(launches, false);
  attend.out = staging.output(per_query(problem, call.out, problem.v_dim)).as_elements();
  attend.key_bounds =
      decode::take_key_bounds(problem, kernel.shape(), attend.mask_arguments, launches);

  if (cascades) {
    const int width = round_up(problem.v_dim, 16);
    const i64 rows = i64{problem.batch} * problem.queries * problem.heads;
    attend.cascade = {.pass = Cascade::Pass::prefix,
                      .multiple = kernel.shape().keys,
                      .partials = launches.arena.take<float>(rows * decode::partial_floats(width)),
                      .width = width};
    AttendParams over_prefix = attend;
    over_prefix.q.rows.row_stride = token_stride(q).value_or(0);
    const Problem all = as_one_sequence(as_read);
    add_pass(all, choose_with_cache(all, caches, launches.target), caches, over_prefix, prepare,
             launches);
    attend.cascade.pass = Cascade::Pass::suffix;
    prepare.new_heads = prepare.staged_heads = 0;
  }
  add_pass(problem, kernel, caches, attend, prepare, launches);
  staging.copy_outputs();
}

}  // namespace ioattn::cuda
