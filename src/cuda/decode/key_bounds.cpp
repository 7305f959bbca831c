#include "cuda/decode/key_bounds.h"

#include "cuda/decode/relocate.h"
#include "cuda/launch/device_function.h"
#include "cuda/launch/utility.h"

namespace ioattn::cuda::decode {

KeyBounds take_key_bounds(const Problem& problem, const Shape& shape, const u64* arguments,
                          LaunchList& launches) {
  if (problem.mask_mod == nullptr || shape.rows <= kWarpRows) return {};
  const DeviceFunction& function = DeviceFunction::of(*problem.mask_mod);
  const int bytes = function.parts[kKeyAxis].bytes;
  if (bytes == 0) return {};
  const rules::Sequences& sequences = problem.sequences;
  const bool by_head = (function.varies & program::kByHead) != 0;
  const bool packed_keys = sequences.packed() && !problem.cache.on;
  KeyBounds bounds = {
      .runs = rules::Runs::of(sequences.count, problem.keys, packed_keys, rules::kCell),
      .heads = by_head ? problem.kv_heads : 1};
  bounds.entries = launches.arena.take<char>(bounds.heads * bounds.runs.entries * bytes);

  // The capacity may be far more than any length, so the warps are just enough to fill the GPU.
  const i64 rows = i64{sequences.count} * bounds.heads;
  const i64 warps = clamp<i64>(i64{32} * launches.gpu.multiprocessors / max<i64>(rows, 1), 1,
                               problem.keys / rules::kCell + 1);
  const BoundKeysParams params = {.sequences = sequences,
                                  .cache = problem.cache,
                                  .arguments = arguments,
                                  .bounds = bounds,
                                  .group = by_head ? problem.group() : 1,
                                  .warps = static_cast<int>(warps)};
  add_utility(Utility::bound_keys, 32 * rows * warps, params, launches, 0, function.number);
  return bounds;
}

}  // namespace ioattn::cuda::decode
