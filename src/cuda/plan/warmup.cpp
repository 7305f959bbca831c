// Finds a model's kernels by planning calls that stand for all of its calls.
#include "cuda/plan/warmup.h"

#include "cuda/decode/kernel.h"
#include "cuda/plan/backend.h"
#include "cuda/plan/calls.h"

namespace ioattn::cuda {
namespace {

constexpr int kShortCall = 96;      // This is too long for the decoding and short kernels.
constexpr int kLongCall = 1 << 20;  // No tile table changes beyond this length.

/// Returns an address for a tensor. Planning looks at addresses and strides, and never at elements.
void* somewhere() {
  alignas(16) static char memory;
  return &memory;
}

rules::Broadcast stand_in(i64 row_stride, bool is_float32 = false) {
  return {.data = somewhere(),
          .row_stride = row_stride,
          .column_stride = 1,
          .batches = 1,
          .heads = 1,
          .rows = row_stride == 0 ? 1 : kLongCall,
          .columns = kLongCall,
          .is_float32 = is_float32};
}

rules::BlockMask stand_in_blocks() {
  constexpr int kBlocks = kLongCall / rules::kSmallestBlock;
  const rules::Layout layout = {.rows = kBlocks,
                                .columns = kBlocks,
                                .row_size = rules::kSmallestBlock,
                                .column_size = rules::kSmallestBlock};
  const rules::MaskSide side = rules::MaskSide::of(layout, 1, 1);
  return {.by_query = side, .by_key = side};
}

class Representatives {
 public:
  Representatives(const Model& model, const ModelFunctions& functions)
      : problems{{.device = model.device,
                  .dtype = model.dtype,
                  .kv_dtype = model.dtype,
                  .batch = 1,
                  .queries = kShortCall,
                  .keys = kShortCall,
                  .heads = 1,
                  .kv_heads = 1,
                  .dim = model.dim,
                  .v_dim = model.v_dim.value_or(model.dim),
                  .sequences = {.count = 1, .queries = kShortCall, .keys = kShortCall}}} {
    vary_shapes();
    add_short_sequences();
    add_odd_length();
    vary_options(model);
    vary_functions(functions);
  }

  std::vector<Problem> problems;

 private:
  /// Adds a copy of each problem under each of the changes.
  template <class... Changes>
  void vary(bool listed, const Changes&... changes) {
    const std::size_t count = listed ? problems.size() : 0;
    for (std::size_t i = 0; i < count; ++i) (changes(problems.emplace_back(problems[i])), ...);
  }

  /// Any model may have few or many queries and keys, packing and grouped heads. Under some anchors
  /// and lengths, it has queries that see no key.
  void vary_shapes() {
    vary(true, [](Problem& p) { p.queries = p.sequences.queries = kLongCall; });
    vary(true, [](Problem& p) { p.keys = p.sequences.keys = kLongCall; });
    vary(
        true, [](Problem& p) { p.keys = p.sequences.keys = 0; }, [](Problem& p) { p.heads = 64; },
        [](Problem& p) { p.sequences.query_offsets = p.sequences.key_offsets = {somewhere()}; },
        [](Problem& p) { p.sequences.positions = rules::Positions::of(false, -1, -1, 0); });
  }

  /// They have a tile for each power of two. Packing and grouped heads each have their own form.
  void add_short_sequences() {
    for (const int heads : {1, 2}) {
      Problem plain = problems.front();
      plain.heads = heads;
      for (int length = kWarpRows; length <= kLongestShort; length *= 2) {
        Problem& p = problems.emplace_back(plain);
        p.queries = p.keys = p.sequences.queries = p.sequences.keys = length;
      }
      rules::Sequences& packed = problems.emplace_back(plain).sequences;
      packed.query_offsets = packed.key_offsets = {somewhere()};
      packed.count = kLongCall;
    }
  }

  /// Hopper has tiles for lengths that the usual one fits badly, with few heads and with many.
  void add_odd_length() {
    Problem odd = problems.front();
    odd.queries = odd.keys = odd.sequences.queries = odd.sequences.keys = 150;
    for (const int heads : {1, 1024}) {
      odd.heads = odd.kv_heads = heads;
      problems.push_back(odd);
    }
  }

  void vary_options(const Model& model) {
    const auto bias = [&](i64 row_stride) {
      return [=, is_float32 = model.bias == DType::float32](Problem& p) {
        p.changes.bias = stand_in(row_stride, is_float32);
      };
    };
    vary(model.window, [](Problem& p) { p.sequences.positions.back = -1; });
    vary(
        model.mask, [](Problem& p) { p.mask = stand_in(0); },
        [](Problem& p) { p.mask = stand_in(kLongCall); });
    vary(model.block_mask, [](Problem& p) { p.block_mask = stand_in_blocks(); });
    // The number of keys decides whether a bias's rows are aligned, so both cases are warmed.
    // One that is the same for all keys goes through no tile.
    vary(model.bias.has_value(), bias(kLongCall), bias(kLongCall + 1), [&](Problem& p) {
      bias(1)(p);
      p.changes.bias.column_stride = 0;
    });
    vary(model.bias.has_value(), [](Problem& p) { p.changes.bias.batch_stride = kLongCall; });
    vary(model.bias.has_value(), [](Problem& p) {
      if (p.queries <= kLongestShort) p.sequences.key_counts = {somewhere()};
    });
    vary(model.alibi, [](Problem& p) { p.changes.slopes = stand_in(0); });
    vary(model.softcap, [](Problem& p) { p.changes.softcap = 1; });
    vary(model.sinks, [](Problem& p) { p.sinks = stand_in(0); });
    vary(model.dropout, [](Problem& p) { p.dropout.seed.data = somewhere(); });
    vary(model.max_scores, [](Problem& p) { p.has_max_scores = true; });
    vary(model.fp8_inputs || model.allow_fp8, [](Problem& p) { p.has_lse = true; });
    vary(model.allow_tf32, [](Problem& p) { p.allow_tf32 = true; });
    vary(model.deterministic, [](Problem& p) { p.deterministic = true; });
    // A call drops a bias that has no scores to change, but not the rest that came with it.
    vary(model.lse_rest || (model.training && model.bias),
         [](Problem& p) { p.has_lse_rest = true; });
  }

  void vary_functions(const ModelFunctions& functions) {
    vary(functions.score_mod != nullptr, [&](Problem& p) { p.score_mod = functions.score_mod; });
    vary(
        functions.mask_mod != nullptr, [&](Problem& p) { p.mask_mod = functions.mask_mod; },
        [&](Problem& p) {
          p.mask_mod = functions.mask_mod;
          p.full_blocks = p.block_mask;
        });
  }
};

/// These rows still take the smallest decoding tile, but are too many for that kernel to combine
/// many splits itself. So they also reach the combine kernel.
CacheCall with_few_queries(CacheCall call) {
  call.problem.queries = call.problem.sequences.queries = kWarpRows;
  return call;
}

template <class Visit>
void for_each_cached_call(const Model& model, const ForwardCall& forward, const Visit& visit) {
  const Problem& problem = forward.problem;
  CacheCall cached = {forward};
  if (!decode::fits(problem, target_of(gpu(model.device.index)))) return;
  for (const int stride : {1, model.unaligned ? 2 : 1}) {
    cached.k.column_stride = stride;
    for (const bool latent : {false, problem.v_dim <= problem.dim}) {
      cached.problem.latent = latent;
      visit(cached);
      if (problem.queries == kShortCall) visit(with_few_queries(cached));
    }
  }
}

template <class Visit>
void for_each_forward_call(const Model& model, ForwardCall forward, const Visit& visit) {
  Problem& problem = forward.problem;
  visit(forward);
  problem.allow_fp8 = model.allow_fp8;
  if (model.allow_fp8) visit(forward);
  for_each_cached_call(model, forward, visit);
  const bool has_8_bit_inputs = model.fp8_inputs && size_of(model.dtype) == 2;
  if (model.cache_dtype != DType::float8_e4m3 && !has_8_bit_inputs) return;
  problem.kv_dtype = DType::float8_e4m3;
  for_each_cached_call(model, forward, visit);
  if (!has_8_bit_inputs) return;
  problem.q_has_8_bits = true;
  visit(forward);
  for_each_cached_call(model, forward, visit);
  forward.k.column_stride = 2;  // This reaches the kernel that copies bytes.
  visit(forward);
}

template <class Visit>
void for_each_backward_call(BackwardCall backward, const Visit& visit) {
  const Problem& problem = backward.problem;
  visit(backward);
  // Among long sequences, a gradient that sums over the queries needs every kernel that another
  // does. Short ones have a kernel of their own for one that has every score.
  if (problem.changes.bias.on() && problem.queries <= kLongestShort) {
    backward.dbias = stand_in(problem.keys, problem.changes.bias.is_float32);
    backward.dbias.rows = problem.queries;
    backward.dbias.columns = problem.keys;
    visit(backward);
  }
  if (problem.changes.bias.on()) backward.dbias = stand_in(0, problem.changes.bias.is_float32);
  for (const bool is_float32 : {false, true}) {
    if (problem.sinks.on()) backward.dsinks = stand_in(0, is_float32);
    visit(backward);
  }
}

/// Calls visit(call) for the model's calls that have this problem.
template <class Visit>
void for_each_call(const Model& model, const ModelFunctions& functions, const Problem& problem,
                   const Visit& visit) {
  const View x = {.data = somewhere(), .column_stride = 1};
  for_each_forward_call(model, {problem, x, x, x, x, x}, visit);
  visit(MergeCall{.problem = problem, .parts = {{}}});
  if (problem.block_mask.on()) visit(SummaryCall{problem.block_mask});
  if (problem.full_blocks.on()) visit(ClassifyCall{problem, x, x, rules::kStrip, rules::kStrip});

  if (!model.training) return;
  visit(MergeCall{.problem = problem, .parts = {{}}, .backward = true});
  BackwardCall backward = {problem, x, x, x, x, x, x, {}, x, x, x};
  for_each_backward_call(backward, visit);
  if (problem.score_mod == nullptr || functions.dcaptured.empty() || problem.deterministic) return;
  backward.problem.score_mod = functions.learned_score_mod;
  backward.dcaptured = functions.dcaptured;
  for_each_backward_call(backward, visit);
}

}  // namespace

WarmupCounts warm_up(const std::set<LazyKernel*>& kernels) {
  const KernelCounts counts = load_all(std::vector(kernels.begin(), kernels.end()));
  return {.kernels = kernels.size(), .compiled = counts.compiled, .from_disk = counts.from_disk};
}

WarmupCounts warmup(const Model& model, const ModelFunctions& functions) {
  const Gpu& device = gpu(model.device.index);
  const Representatives representatives(model, functions);
  std::set<LazyKernel*> kernels;
  for (const Problem& problem : representatives.problems) {
    for_each_call(model, functions, problem, [&](const Call& call) {
      Arena arena;
      LaunchList launches(device, arena);
      plan_call(call, launches);
      for (LazyKernel* kernel : launches.kernels()) kernels.insert(kernel);
    });
  }
  return warm_up(kernels);
}

}  // namespace ioattn::cuda
