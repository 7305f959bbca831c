// Plans the passes that differentiate along a direction.
#include "cuda/launch/mask_mod.h"
#include "cuda/launch/options.h"
#include "cuda/launch/score_mod.h"
#include "cuda/launch/staging.h"
#include "cuda/plan/calls.h"
#include "cuda/sm80/launch.h"

namespace ioattn::cuda {
namespace {

using tangent::Matrix;
using tangent::Of;

class TangentPlanner {
 public:
  /// Stages the tensors of the forward pass, and those of one or two directions.
  template <class Pass>
  TangentPlanner(const Pass& call, std::span<const Direction> along, LaunchList& launches)
      : problem_(call.problem),
        launches_(launches),
        staging_(launches, false),
        served_(take_served(problem_, launches.arena)),
        params_{weighting_of(problem_)} {
    using namespace tangent;
    Inputs& inputs = params_.inputs;
    QueryInputs& per_query = params_.per_query;
    const auto stage = [&](const auto& from, QueryOperand q, KeyOperand k, KeyOperand v) {
      inputs.of_queries[q] = query_input(from.q, problem_.dim);
      inputs.of_keys[k] = input(per_key(problem_, from.k, problem_.dim));
      inputs.of_keys[v] = input(per_key(problem_, from.v, problem_.v_dim));
    };
    stage(call, kQ, kK, kV);
    stage(along[0], kQ1, kK1, kV1);
    if (along.size() == 2) stage(along[1], kQ2, kK2, kV2);
    inputs.scale = static_cast<float>(problem_.scale);
    per_query = {.out = query_input(call.out, problem_.v_dim),
                 .lse = rows_of(call.lse),
                 .lse_rest = rows_of(call.lse_rest),
                 .sinks = problem_.sinks};
    for (std::size_t i = 0; i < along.size(); ++i) {
      inputs.bias_tangents[i] = along[i].bias;
      per_query.lse_tangents[i] = rows_of(along[i].lse);
      per_query.sink_tangents[i] = along[i].sinks;
    }
    if (served_ != nullptr)
      pack_tiles({.sequences = problem_.sequences, .served = served_}, launches);
    params_.scores.function = tabulate(problem_, served_, launches);
  }

  void add_output(const TangentCall& call) {
    find_masks(Side::queries);
    params_.statistic = rows_of(call.lse_tangent);
    add(problem_.directions == 2 ? Of::out_tangent : Of::out,
        per_query(problem_, call.out_tangent, problem_.v_dim));
    staging_.copy_outputs();
  }

  void add_gradients(const BackwardCall& call) {
    const auto take_per_query = [&](int floats) {
      return take_floats({problem_.batch, problem_.queries, problem_.heads, floats},
                         launches_.arena);
    };
    const rules::Broadcast numbers = take_per_query(sizeof(tangent::QueryNumbers) / sizeof(float));
    const rules::Broadcast sink_terms = call.dsinks.on() ? take_per_query(1) : rules::Broadcast{};
    params_.inputs.of_queries[tangent::kDout] = query_input(call.dout, problem_.v_dim);
    params_.inputs.numbers = array_of(problem_, numbers).as_rows();
    params_.per_query.out_tangent = query_input(call.along.out, problem_.v_dim);
    params_.per_query.dlse = rows_of(call.dlse);
    params_.statistic = array_of(problem_, sink_terms).as_rows();

    find_masks(Side::queries);
    add(Of::dq, per_query(problem_, call.dq, problem_.dim));
    if (call.dsinks.on()) reduce(problem_, sink_terms, call.dsinks, launches_);
    if (call.dbias.on()) {
      plan_bias_tangent(call, {{}, params_.masks, params_.scores.function, served_}, params_.inputs,
                        launches_);
    }
    find_masks(Side::keys);
    add(Of::dk, per_key(problem_, call.dk, problem_.dim));
    add(Of::dv, per_key(problem_, call.dv, problem_.v_dim));
    staging_.copy_outputs();
  }

 private:
  Matrix input(const Array& tensor) { return sm80::matrix(staging_.input_with_own_rows(tensor)); }
  Matrix query_input(const View& view, int columns) {
    return input(per_query(problem_, view, columns));
  }
  [[nodiscard]] Rows rows_of(const View& per_row) const {
    return statistic(problem_, per_row).as_rows();
  }

  void find_masks(Side side) {
    params_.masks = take_masks(problem_, side, launches_.arena);
    pack_mask({params_.masks.dense}, launches_);
    params_.masks.function = classify(problem_, side, served_, {}, launches_);
  }

  void add(Of of, const Array& result) {
    const tangent::Kernel kernel = kernel_of(problem_, of, launches_.target);
    const bool of_keys = kernel.tile.keeps_keys();
    params_.tiling = take_tiling(problem_, of_keys ? Side::keys : Side::queries, kernel.tile.rows(),
                                 launches_.arena, problem_.sequences.size());
    if (problem_.sequences.packed()) {
      PackParams packing = {.sequences = problem_.sequences};
      packing.lists[of_keys ? 1 : 0] = params_.tiling;
      pack_tiles(packing, launches_);
    }
    params_.result = sm80::matrix(staging_.output(result));
    add_launch(kernel, params_, launches_);
  }

  const Problem& problem_;
  LaunchList& launches_;
  Staging staging_;
  int* served_;
  tangent::Params params_;
};

}  // namespace

void plan_tangent(const TangentCall& call, LaunchList& launches) {
  const auto along = std::span(call.along).first(call.problem.directions);
  TangentPlanner(call, along, launches).add_output(call);
}

void plan_backward_tangent(const BackwardCall& call, LaunchList& launches) {
  TangentPlanner(call, {&call.along, 1}, launches).add_gradients(call);
}

}  // namespace ioattn::cuda
