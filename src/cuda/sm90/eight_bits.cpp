#include "cuda/sm90/eight_bits.h"

#include "cuda/launch/tiling.h"
#include "cuda/sm90/params.h"

namespace ioattn::cuda::sm90 {
namespace {

/// The rows must be padded to whole Vec16B.
Array in_pairs(Array bytes) {
  for (i64* stride : {&bytes.view.batch_stride, &bytes.view.row_stride, &bytes.view.head_stride})
    *stride /= 2;
  bytes.columns = round_up(bytes.columns, kAccessBytes) / 2;
  bytes.element_bytes = 2;
  return bytes;
}

EightBitInputs stage(const ForwardCall& call, LaunchList& launches) {
  const Problem& problem = call.problem;
  Staging staging(launches, false);
  return {staging.input(queries_of(call)), staging.input(per_key(problem, call.k, problem.dim)),
          staging.input(per_key(problem, call.v, problem.v_dim))};
}

EightBitScales take_scales(const Problem& problem, Arena& arena) {
  const rules::Sequences& all = problem.sequences;
  const auto runs = rules::Runs::of(all.size(), problem.keys, all.packed(), kFloat8Keys);
  const Index rows = {problem.batch, problem.queries, problem.heads, 2};
  return {.of_rows = array_of(problem, take_floats(rows, arena)).as_rows(),
          .of_tiles = arena.take<TileScales>(runs.entries * problem.kv_heads),
          .runs = runs};
}

}  // namespace

KernelSource source_of(const QuantiseKernel& kernel) {
  const bool averages = kernel.stage == QuantiseKernel::Stage::average_keys;
  return source_of(
      Stub{.header = "sm90/quantise.cuh",
           .scope = "ioattn::cuda::sm90",
           .function = averages ? "average_keys" : "quantise",
           .template_arguments = to_source(kernel.element) + ", " + std::to_string(kernel.width),
           .params = "QuantiseParams",
           .threads = kUtilityThreads,
           .resident = kernel.width > 128 ? 1 : 3,
           .architecture = Architecture::of(kHopper)});
}

static void relocate(QuantiseParams& x, const Relocator& to) {
  to.update(x.served, x.query_tiles, x.key_tiles, x.q, x.k, x.v, x.q8, x.k8, x.v8, x.means,
            x.scales, x.mask);
}

EightBitInputs stage_float8(const ForwardCall& call, LaunchList& launches) {
  const Problem& problem = call.problem;
  const EightBitInputs given = stage(call, launches);
  return {in_pairs(given.q),
          in_pairs(given.k),
          in_pairs(given.v),
          {.q = problem.q_scale, .k = problem.k_scale, .v = problem.v_scale}};
}

EightBitInputs quantise(const ForwardCall& call, LaunchList& launches) {
  const Problem& problem = call.problem;
  Arena& arena = launches.arena;
  const EightBitInputs given = stage(call, launches);
  const auto take_bytes = [&](Array tensor) {
    tensor.element_bytes = 1;
    return in_pairs(take_padded(tensor, arena));
  };
  const EightBitInputs made = {take_bytes(given.q), take_bytes(given.k), take_bytes(given.v),
                               take_scales(problem, arena)};
  const auto tiling = [&](Side side) {
    return take_tiling(problem, side, kFloat8Keys, arena, most_listed(problem, false));
  };
  const int width = max(problem.dim, problem.v_dim) > 128 ? 256 : 128;
  const i64 kv_heads = i64{problem.sequences.size()} * problem.kv_heads;
  int* served = take_served(problem, arena);
  const QuantiseParams params = {problem.sequences,
                                 served,
                                 tiling(Side::queries),
                                 tiling(Side::keys),
                                 given.q.as_input(),
                                 given.k.as_input(),
                                 given.v.as_input(),
                                 made.q.as_input(),
                                 made.k.as_input(),
                                 made.v.as_input(),
                                 arena.take<float>(kv_heads * width),
                                 made.scales,
                                 problem.mask,
                                 problem.group()};
  if (problem.sequences.packed())
    pack_tiles({problem.sequences, {params.query_tiles, params.key_tiles}, nullptr, served},
               launches);
  const auto add = [&](QuantiseKernel::Stage stage, i64 blocks) {
    launches.add(QuantiseKernel{stage, element_of(problem.dtype), width},
                 {.blocks = static_cast<unsigned>(blocks), .threads = kUtilityThreads},
                 relocated(params));
  };
  add(QuantiseKernel::Stage::average_keys, kv_heads);
  add(QuantiseKernel::Stage::quantise,
      i64{params.query_tiles.order.size()} + params.key_tiles.order.size());
  return made;
}

}  // namespace ioattn::cuda::sm90
