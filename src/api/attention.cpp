#include "ioattn/attention.h"

#include "api/plan.h"
#include "api/validate.h"

namespace ioattn {

Plan plan(const ForwardTensors& tensors, const Options& options) {
  return plan_of(validate(tensors, options));
}

std::size_t workspace_size(const ForwardTensors& tensors, const Options& options) {
  return plan(tensors, options).workspace_size();
}

void forward(const ForwardTensors& tensors, const Options& options, Workspace workspace,
             Stream stream) {
  plan(tensors, options).run(workspace, stream);
}

Plan plan(const BackwardTensors& tensors, const Options& options) {
  return plan_of(validate(tensors, options));
}

std::size_t workspace_size(const BackwardTensors& tensors, const Options& options) {
  return plan(tensors, options).workspace_size();
}

void backward(const BackwardTensors& tensors, const Options& options, Workspace workspace,
              Stream stream) {
  plan(tensors, options).run(workspace, stream);
}

Plan plan(const TangentTensors& tensors, const Options& options) {
  return plan_of(validate(tensors, options));
}

std::size_t workspace_size(const TangentTensors& tensors, const Options& options) {
  return plan(tensors, options).workspace_size();
}

void tangent(const TangentTensors& tensors, const Options& options, Workspace workspace,
             Stream stream) {
  plan(tensors, options).run(workspace, stream);
}

Plan plan(const CacheTensors& tensors, const Options& options) {
  return plan_of(validate(tensors, options));
}

std::size_t workspace_size(const CacheTensors& tensors, const Options& options) {
  return plan(tensors, options).workspace_size();
}

void forward_with_cache(const CacheTensors& tensors, const Options& options, Workspace workspace,
                        Stream stream) {
  plan(tensors, options).run(workspace, stream);
}

}  // namespace ioattn
