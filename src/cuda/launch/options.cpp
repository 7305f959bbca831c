#include "cuda/launch/options.h"

#include "cuda/launch/copy.h"
#include "cuda/launch/device_function.h"
#include "cuda/launch/unseen_keys.h"

namespace ioattn::cuda {

KernelTraits traits_of(const Problem& problem, int multiple) {
  const auto number = [](const auto& function) {
    return function != nullptr ? DeviceFunction::of(*function).number : 0;
  };
  return {.element = element_of(problem.dtype),
          .dim = round_up(problem.dim, multiple),
          .v_dim = round_up(problem.v_dim, multiple),
          .features = features_of(problem),
          .score_function = number(problem.score_mod),
          .mask_function = number(problem.mask_mod)};
}

bool has_long_gradients(const Problem& problem) {
  return i64{problem.queries} * problem.group() > run_terms(element_of(problem.dtype));
}

KernelTraits backward_traits_of(const Problem& problem, int multiple) {
  KernelTraits traits = traits_of(problem, multiple);
  traits.features.max_scores = 0;
  traits.features.sinks = 0;  // Sinks reach the gradients through the LSE alone.
  const bool guards = has_long_gradients(problem) || traits.features.loads_unseen_keys() ||
                      may_load_blind_queries(problem);
  traits.features.guards = guards ? 1 : 0;
  return traits;
}

KernelTraits bias_gradient_traits_of(const Problem& problem, int multiple) {
  KernelTraits traits = backward_traits_of(problem, multiple);
  traits.features.guards = 0;
  return traits;
}

Features features_of(const Problem& problem) {
  const auto flag = [](bool on) { return on ? 1 : 0; };
  const rules::ScoreChanges& changes = problem.changes;
  // A field of Features that is left out here would compile as off.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wmissing-field-initializers"
  return {
      .dropout = flag(problem.dropout.on()),
      .block_mask = flag(problem.block_mask.on()),
      .mask = flag(problem.mask.on()),
      .window = flag(problem.sequences.positions.has_left_bound()),
      .bias = changes.bias.on() ? array_of(problem, changes.bias).element_bytes : 0,
      .alibi = flag(changes.slopes.on()),
      .softcap = flag(changes.softcap != 0),
      .sinks = flag(problem.sinks.on()),
      // Where training keeps the rest, one kernel serves inference too.
      .lse_rest = flag(problem.has_lse_rest || changes.bias.on() || problem.score_mod != nullptr ||
                       problem.dtype == DType::float32),
      .guards = 1,
      .score_mod = problem.score_mod != nullptr ? DeviceFunction::of(*problem.score_mod).flags : 0,
      .mask_mod = flag(problem.mask_mod != nullptr),
      .max_scores = flag(problem.has_max_scores)};
#pragma GCC diagnostic pop
}

namespace {

ScoreParams score_params(const Problem& problem) {
  const rules::ScoreChanges& changes = problem.changes;
  const double factor = changes.softcap != 0 ? changes.softcap : problem.scale;
  const bool divides_safely = 1e-6 <= factor && factor <= 1e6 && problem.dtype != DType::float32;
  const bool scales_first = changes.bias.on() || (changes.slopes.on() && !divides_safely);
  const double scale = scales_first ? 1 : factor;
  return {.softcap = rules::Softcap<float>::of(changes.softcap, problem.scale),
          .slopes = changes.slopes,
          .bias = changes.bias,
          .factor = static_cast<float>(scales_first ? factor : 1),
          .scale = static_cast<float>(scale),
          .inverse_scale = static_cast<float>(divides_safely ? 1 / scale : 1),
          .scale_log2 = static_cast<float>(scale * kLog2E)};
}

void reset_scale(ScoreParams& scores) {
  scores.scale = 1;
  scores.scale_log2 = static_cast<float>(kLog2E);
}

}  // namespace

float scale_before_score_mod(const Problem& problem) { return score_params(problem).scale; }

Weighting weighting_of(const Problem& problem) {
  ScoreParams scores = score_params(problem);
  if (problem.score_mod != nullptr) reset_scale(scores);
  return {.sequences = problem.sequences,
          .scores = scores,
          .dropout = problem.dropout,
          .dropout_gain = static_cast<float>(problem.dropout_gain),
          .group = problem.group()};
}

float take_prescale(ScoreParams& scores) {
  if (scores.scale >= 1e-30F) return 1;
  const float prescale = scores.scale;
  reset_scale(scores);
  return prescale;
}

rules::SideMasks take_masks(const Problem& problem, Side side, Arena& arena) {
  const bool of_keys = side == Side::keys;
  rules::SideMasks masks = {.blocks =
                                of_keys ? problem.block_mask.by_key : problem.block_mask.by_query};
  if (!problem.mask.on()) return masks;
  rules::MaskBits& dense = masks.dense;
  dense = rules::MaskBits::of((of_keys ? problem.mask.transposed() : problem.mask).distinct());
  dense.words.entries = arena.take<rules::Cells>(dense.words.size);
  dense.bits.entries = arena.take<u64>(dense.bits.size);
  return masks;
}

bool has_padding_mask(const Problem& problem) {
  const rules::Broadcast mask = problem.mask.distinct();
  const bool pads = mask.on() && mask.heads == 1 && mask.rows == 1 && mask.columns > 1 &&
                    mask.columns <= rules::MaskBits::kWordColumns;
  return pads && !problem.sequences.packed() && !problem.sequences.key_counts.given();
}

int* take_key_counts(const Problem& problem, Arena& arena) {
  return has_padding_mask(problem) ? arena.take<int>(problem.mask.distinct().batches) : nullptr;
}

rules::Sequences sequences_with(const Problem& problem, const int* key_counts) {
  rules::Sequences sequences = problem.sequences;
  if (key_counts != nullptr) {
    sequences.key_counts = {.data = key_counts, .stride = problem.mask.batch_stride != 0 ? 1 : 0};
  }
  return sequences;
}

bool pack_mask(const PackMaskParams& params, LaunchList& launches) {
  const i64 threads =
      32 * (params.dense.words.size * params.warps_per_word() + params.unseen.warps.count());
  add_utility(Utility::pack_mask, threads, params, launches);
  return threads > 0;
}

}  // namespace ioattn::cuda
