#include "api/validate.h"

#include <algorithm>
#include <stdexcept>

#include "api/broadcast.h"
#include "api/functions.h"
#include "api/options.h"
#include "api/queries.h"

namespace ioattn {
namespace {

// q and k, and the problem that they define with the options.
class Inputs : public Queries {
 public:
  Inputs(const ConstTensor& queries, const ConstTensor& keys, const Options& options,
         std::span<const Tensor> dcaptured = {}, const Tensor* out = nullptr)
      : Queries(queries, options.cu_seqlens_q.given() || options.cu_seqlens_k.given(), out),
        k(rows("k", keys)) {
    if (options.allow_fp8 && out == nullptr)
      throw std::invalid_argument("allow_fp8 applies only to a forward pass");
    problem.keys = k.extent(Axis::row, "length");
    take_heads(k);
    read(per_key("k", keys, problem.dim));
    take_options(options, dcaptured);
  }

  View take_values(const ConstTensor& tensor) {
    problem.v_dim = rows("v", tensor).extent(Axis::column, "head dim", 1, kMaxHeadDim);
    return read(per_key("v", tensor, problem.v_dim));
  }

  [[nodiscard]] Argument per_key(const char* name, const ConstTensor& tensor, int columns) const {
    const Problem& p = problem;
    const Argument argument = rows(name, tensor);
    argument.expect({p.batch, p.keys, p.kv_heads, columns}, p.kv_dtype, p.device);
    return argument;
  }

  /// For a second derivative, the direction also has the tangents of the results.
  Direction take_direction(const Tangents& given, const Options& options, bool with_results) {
    const Problem& p = problem;
    Direction direction = {.q = read(per_query("q's tangent", given.q, p.dim)),
                           .k = read(per_key("k's tangent", given.k, p.dim)),
                           .v = read(per_key("v's tangent", given.v, p.v_dim))};
    if (given.bias.given()) {
      const Argument bias("bias's tangent", given.bias, axes::kBroadcast);
      direction.bias = gradient_of("bias", options.bias, bias);
      read(bias);
    }
    if (given.sinks.given()) {
      const Argument sinks("sinks' tangent", given.sinks, axes::kHeads);
      direction.sinks = gradient_of("sinks", options.sinks, sinks);
      read(sinks);
    }
    if (with_results) {
      direction.out = read(per_query("out's tangent", given.out, p.v_dim));
      direction.lse = read(statistic("lse's tangent", given.lse));
    }
    return direction;
  }

  Argument k;
};

}  // namespace

ForwardCall validate(const ForwardTensors& tensors, const Options& options) {
  Inputs in(tensors.q, tensors.k, options, {}, &tensors.out);
  ForwardCall call = {.q = in.q.view(), .k = in.k.view(), .v = in.take_values(tensors.v)};
  call.problem = in.problem;
  call.problem.q_scale = in.take_scale("q_scale", tensors.q_scale, "q", tensors.q.dtype);
  call.problem.k_scale = in.take_scale("k_scale", tensors.k_scale, "k", tensors.k.dtype);
  call.problem.v_scale = in.take_scale("v_scale", tensors.v_scale, "v", tensors.v.dtype);
  call.problem.has_lse = tensors.lse.given();
  call.problem.has_lse_rest = tensors.lse_rest.given();
  // A backward pass would sum the scores in another order than the kernels for latent caches do.
  call.problem.latent = !tensors.lse.given() && in.problem.v_dim < in.problem.dim &&
                        is_latent(in.k, in.rows("v", tensors.v));
  call.out = in.write(in.per_query("out", tensors.out, in.problem.v_dim));
  if (tensors.lse.given()) call.lse = in.write(in.statistic("lse", tensors.lse));
  if (tensors.lse_rest.given()) {
    const Argument rest = in.statistic("lse_rest", tensors.lse_rest);
    if (!tensors.lse.given()) rest.reject("is given without lse");
    call.lse_rest = in.write(rest);
  }
  call.problem.has_max_scores = tensors.max_scores.given();
  if (tensors.max_scores.given())
    call.max_scores = in.write(in.statistic("max_scores", tensors.max_scores));
  return call;
}

BackwardCall validate(const BackwardTensors& tensors, const Options& options) {
  Inputs in(tensors.q, tensors.k, options, tensors.dcaptured);
  const Problem& p = in.problem;
  BackwardCall call = {.q = in.q.view(), .k = in.k.view(), .v = in.take_values(tensors.v)};
  call.problem = p;
  call.problem.has_lse_rest = tensors.lse_rest.given();
  call.out = in.read(in.per_query("out", tensors.out, p.v_dim));
  call.lse = in.read(in.statistic("lse", tensors.lse));
  call.dout = in.read(in.per_query("dout", tensors.dout, p.v_dim));
  if (tensors.dlse.given()) call.dlse = in.read(in.statistic("dlse", tensors.dlse));
  if (tensors.lse_rest.given()) call.lse_rest = in.read(in.statistic("lse_rest", tensors.lse_rest));
  if (tensors.along) {
    if (std::ranges::any_of(tensors.dcaptured, &Tensor::given))
      throw std::invalid_argument("dcaptured is given with along; it has no second derivative");
    call.along = in.take_direction(*tensors.along, options, true);
    call.problem.directions = 1;
  }
  call.dq = in.write(in.per_query("dq", tensors.dq, p.dim));
  call.dk = in.write(in.per_key("dk", tensors.dk, p.dim));
  call.dv = in.write(in.per_key("dv", tensors.dv, p.v_dim));
  if (tensors.dbias.given()) {
    const Argument dbias("dbias", tensors.dbias, axes::kBroadcast);
    call.dbias = gradient_of("bias", options.bias, dbias);
    in.write(dbias);
  }
  if (tensors.dsinks.given()) {
    const Argument dsinks("dsinks", tensors.dsinks, axes::kHeads);
    call.dsinks = gradient_of("sinks", options.sinks, dsinks);
    in.write(dsinks);
  }
  call.dcaptured = captured_gradients(options.score_mod, tensors.dcaptured, in.memory());
  return call;
}

TangentCall validate(const TangentTensors& tensors, const Options& options) {
  Inputs in(tensors.q, tensors.k, options);
  const Problem& p = in.problem;
  const bool second = tensors.then_along.has_value();
  TangentCall call = {.q = in.q.view(), .k = in.k.view(), .v = in.take_values(tensors.v)};
  call.problem = p;
  call.problem.directions = second ? 2 : 1;
  call.out = in.read(in.per_query("out", tensors.out, p.v_dim));
  call.lse = in.read(in.statistic("lse", tensors.lse));
  if (tensors.lse_rest.given()) call.lse_rest = in.read(in.statistic("lse_rest", tensors.lse_rest));
  call.along[0] = in.take_direction(tensors.along, options, second);
  if (second) call.along[1] = in.take_direction(*tensors.then_along, options, true);
  call.out_tangent = in.write(in.per_query("out_tangent", tensors.out_tangent, p.v_dim));
  call.lse_tangent = in.write(in.statistic("lse_tangent", tensors.lse_tangent));
  return call;
}

ForwardCall validate(const WeightsTensors& tensors, const Options& options) {
  Inputs in(tensors.q, tensors.k, options);
  const Problem& p = in.problem;
  const Argument weights("weights", tensors.weights,
                         in.packed ? axes::kPackedScores : axes::kScores);
  weights.expect({p.batch, p.queries, p.heads, p.keys}, p.dtype, p.device);
  return {.problem = p, .q = in.q.view(), .k = in.k.view(), .out = in.write(weights)};
}

DropoutMaskCall validate_dropout_mask(const Tensor& tensor, const Options& options) {
  const Argument mask("mask", tensor, axes::kScores);
  mask.expect_dtype({DType::boolean});
  Memory().write(mask);
  if (options.dropout_seed.given() && options.dropout_seed.device != tensor.device) {
    mask.reject("is on device " + to_string(tensor.device) + "; it must be on dropout_seed's, " +
                to_string(options.dropout_seed.device));
  }
  return {.dropout = dropout_of(options, tensor.device),
          .mask = mask.view(),
          .batch = mask.extent(Axis::batch, "batch size"),
          .queries = mask.extent(Axis::row, "query count"),
          .heads = mask.extent(Axis::head, "head count"),
          .keys = mask.extent(Axis::column, "key count")};
}

}  // namespace ioattn
