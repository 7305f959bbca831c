#include "cuda/plan/calls.h"

#include <bit>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <type_traits>

#include "cuda/launch/mask_mod.h"
#include "cuda/launch/staging.h"
#include "cuda/plan/family.h"

namespace ioattn::cuda {
namespace {

void expect_gpu_dtype(const Problem& problem, const char* name = "q") {
  if (problem.dtype != DType::float64) return;
  throw std::invalid_argument(
      name + std::string(" has dtype float64; on a GPU it must be float16, bfloat16 or float32"));
}

/// Without keys there are no scores, but sinks still make an LSE, and bad lengths NaN.
bool needs_kernels(const Problem& p) {
  const bool has_lengths = p.sequences.packed() || p.sequences.key_counts.given();
  return p.batch > 0 && p.heads > 0 && p.queries > 0 && (p.keys > 0 || p.sinks.on() || has_lengths);
}

/// Neither a tiling nor a tensor map can be empty, so a call without keys gets one that no query
/// sees.
template <class Pass>
Pass with_a_key(Pass call, Arena& arena) {
  Problem& p = call.problem;
  if (p.keys > 0) return call;
  p.keys = 1;
  p.block_mask = {};
  p.mask = p.changes.bias = {};
  p.score_mod = p.mask_mod = nullptr;
  call.k = call.v = {.data = arena.take<float>(kMaxKeyDim), .column_stride = 1};
  if (p.q_has_8_bits) call.q = call.k;
  p.q_has_8_bits = false;
  p.kv_dtype = p.dtype;
  if constexpr (std::is_same_v<Pass, BackwardCall>) {
    call.dk = call.dv = call.along.k = call.along.v = call.k;
    call.dbias = {};
    call.dcaptured.clear();
  } else if constexpr (std::is_same_v<Pass, TangentCall>) {
    for (Direction& direction : call.along) direction.k = direction.v = call.k;
  }
  return call;
}

void fill_without_scores(const ForwardCall& call, LaunchList& launches) {
  const Problem& p = call.problem;
  constexpr auto kMinusInfinity = std::bit_cast<u32>(-std::numeric_limits<float>::infinity());
  fill(per_query(p, call.out, p.v_dim), 0, launches);
  if (call.lse.data != nullptr) fill(statistic(p, call.lse), kMinusInfinity, launches);
  if (call.lse_rest.data != nullptr) fill(statistic(p, call.lse_rest), 0, launches);
  if (p.has_max_scores) fill(statistic(p, call.max_scores), kMinusInfinity, launches);
}

void fill_without_scores(const BackwardCall& call, LaunchList& launches) {
  const Problem& p = call.problem;
  fill(per_query(p, call.dq, p.dim), 0, launches);
  fill(per_key(p, call.dk, p.dim), 0, launches);
  fill(per_key(p, call.dv, p.v_dim), 0, launches);
  fill(array_of(p, call.dbias), 0, launches);
  fill(array_of(p, call.dsinks), 0, launches);
  for (const CapturedGradient& gradient : call.dcaptured)
    zero(gradient.data, gradient.elements, static_cast<int>(size_of(gradient.dtype)), launches);
}

void fill_without_scores(const TangentCall& call, LaunchList& launches) {
  const Problem& p = call.problem;
  fill(per_query(p, call.out_tangent, p.v_dim), 0, launches);
  fill(statistic(p, call.lse_tangent), 0, launches);
}

template <class Pass, class Planner>
void plan_pass(const Pass& call, Planner planner, LaunchList& launches) {
  const Problem& problem = call.problem;
  expect_gpu_dtype(problem);
  if (!needs_kernels(problem) || problem.keys == 0) fill_without_scores(call, launches);
  if (needs_kernels(problem)) planner(with_a_key(call, launches.arena), launches);
}

/// A copy pays where many queries read each key, and its rows would end on 16 bytes.
ForwardCall with_aligned_keys(ForwardCall call, LaunchList& launches) {
  const Problem& p = call.problem;
  expect_gpu_dtype(p);
  if (std::gcd(p.dim, p.v_dim) * size_of(p.kv_dtype) % kAccessBytes != 0) return call;
  Staging staging(launches, true);
  call.k = staging.input(per_key(p, call.k, p.dim)).view;
  call.v = p.latent ? call.k : staging.input(per_key(p, call.v, p.v_dim)).view;
  return call;
}

void add(const CacheCall& call, LaunchList& launches) {
  expect_gpu_dtype(call.problem);
  plan_with_cache(call, launches);
}

void add(const ForwardCall& call, LaunchList& launches) {
  if (suits_decoding(call.problem, launches.target)) return add(CacheCall{call}, launches);
  const Problem& p = call.problem;
  const bool widens =
      p.q_has_8_bits && !has_8_bit_mma(p, launches.target) && needs_kernels(p) && p.keys > 0;
  if (widens || gains_by_split_kv(p, launches))
    return add(CacheCall{with_aligned_keys(call, launches)}, launches);
  plan_pass(call, plan_forward, launches);
}

void add(const BackwardCall& call, LaunchList& launches) {
  plan_pass(call, call.problem.directions > 0 ? plan_backward_tangent : plan_backward, launches);
}

void add(const WeightsCall& call, LaunchList& launches) { plan_weights(call, launches); }

void add(const MergeCall& call, LaunchList& launches) {
  expect_gpu_dtype(call.problem, "outs[0]");
  plan_merge(call, launches);
}

void add(const DropoutMaskCall& call, LaunchList& launches) {
  const Array mask = {call.mask, call.batch, call.queries, call.heads, call.keys, 1};
  if (!call.dropout.on()) return fill(mask, 1, launches);
  const DropoutMaskParams params = {.dropout = call.dropout, .mask = mask.as_elements()};
  add_utility(Utility::dropout_mask, params.mask.count(), params, launches);
}

void add(const SummaryCall& call, LaunchList& launches) {
  for (const rules::MaskSide* side : {&call.mask.by_query, &call.mask.by_key}) {
    const i64 cells = side->planes() * side->cell_rows() * side->row_words * 32;
    if (cells == 0) continue;
    add_utility(Utility::summarize, cells, *side, launches);
    const i64 threads = 32 * side->planes() * side->strips;
    add_utility(Utility::weigh_strips, threads, *side, launches);
    const OrderParams params = {.side = *side, .last_first = side == &call.mask.by_query};
    add_utility(Utility::order_strips, threads, params, launches);
  }
}

void add(const ClassifyCall& call, LaunchList& launches) { plan_classify(call, launches); }

void add(const FillCall& call, LaunchList& launches) {
  fill({call.tensor, 1, call.rows, call.heads, call.columns, call.element_bytes}, call.bits,
       launches);
}

void add(const TangentCall& call, LaunchList& launches) { plan_pass(call, plan_tangent, launches); }

template <class Any>
void simplify_and_add(const Any& call, LaunchList& launches) {
  if constexpr (requires { call.q; }) {
    if (call.problem.mask_mod != nullptr && call.problem.keys > 0) {
      Any simpler = call;
      move_band_to_positions(simpler.problem);
      return add(simpler, launches);
    }
  }
  add(call, launches);
}

}  // namespace

void plan_call(const Call& call, LaunchList& launches) {
  launches.arena.borrow_for(
      [&] { std::visit([&](const auto& one) { simplify_and_add(one, launches); }, call); });
}

}  // namespace ioattn::cuda
