// Makes and runs the C interface's plans.
#include <omp.h>

#include <stdexcept>
#include <string>

#include "c_api/pointers.h"
#include "c_api/reader.h"

struct ioattn_plan {
  ioattn::Plan plan;
  bool shapes_only;
};

namespace ioattn::c_api {
namespace {

/// A plan takes its number of threads from OpenMP. This sets that number, for the calling thread
/// alone and for as long as it lives. Zero leaves it alone.
class ScopedThreads {
 public:
  explicit ScopedThreads(int count) : previous_(count == 0 ? 0 : omp_get_max_threads()) {
    if (count != 0) omp_set_num_threads(count);
  }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;
  ~ScopedThreads() {
    if (previous_ != 0) omp_set_num_threads(previous_);
  }

 private:
  int previous_;
};

ioattn_planning planning_of(const ioattn_planning* given) {
  if (given == nullptr) return {};
  const auto planning = read_struct("planning", given);
  if (planning.cpu_threads < 0) {
    throw std::invalid_argument("cpu_threads is " + std::to_string(planning.cpu_threads) +
                                "; it must be positive, or 0 for OpenMP's number");
  }
  return planning;
}

/// The arguments are those of an overload of plan(), as C's structs.
template <class... Arguments>
ioattn_status make_plan(const ioattn_planning* given, ioattn_plan** result,
                        const Arguments*... arguments) noexcept {
  return create("plan", result, [&] {
    const ioattn_planning planning = planning_of(given);
    const bool shapes_only = planning.shapes_only != 0;
    const ScopedThreads threads(planning.cpu_threads);
    Reader reader(shapes_only);
    return ioattn_plan{plan(reader.read(arguments)...), shapes_only};
  });
}

}  // namespace
}  // namespace ioattn::c_api

using namespace ioattn::c_api;

ioattn_status ioattn_plan_forward(const ioattn_forward_tensors* tensors,
                                  const ioattn_options* options, const ioattn_planning* planning,
                                  ioattn_plan** plan) {
  return make_plan(planning, plan, tensors, options);
}

ioattn_status ioattn_plan_backward(const ioattn_backward_tensors* tensors,
                                   const ioattn_options* options, const ioattn_planning* planning,
                                   ioattn_plan** plan) {
  return make_plan(planning, plan, tensors, options);
}

ioattn_status ioattn_plan_tangent(const ioattn_tangent_tensors* tensors,
                                  const ioattn_options* options, const ioattn_planning* planning,
                                  ioattn_plan** plan) {
  return make_plan(planning, plan, tensors, options);
}

ioattn_status ioattn_plan_forward_with_cache(const ioattn_cache_tensors* tensors,
                                             const ioattn_options* options,
                                             const ioattn_planning* planning, ioattn_plan** plan) {
  return make_plan(planning, plan, tensors, options);
}

ioattn_status ioattn_plan_merge(const ioattn_merge_tensors* tensors,
                                const ioattn_planning* planning, ioattn_plan** plan) {
  return make_plan(planning, plan, tensors);
}

ioattn_status ioattn_plan_merge_backward(const ioattn_merge_backward_tensors* tensors,
                                         const ioattn_planning* planning, ioattn_plan** plan) {
  return make_plan(planning, plan, tensors);
}

ioattn_status ioattn_plan_classify_blocks(const ioattn_classify_tensors* tensors,
                                          const ioattn_function* mask_mod,
                                          const ioattn_planning* planning, ioattn_plan** plan) {
  return make_plan(planning, plan, tensors, mask_mod);
}

ioattn_status ioattn_plan_workspace_size(const ioattn_plan* plan, size_t* bytes) {
  return guarded([&] { required("bytes", bytes) = required("plan", plan).plan.workspace_size(); });
}

ioattn_status ioattn_plan_run(const ioattn_plan* plan, void* workspace, size_t workspace_bytes,
                              void* stream) {
  return guarded([&] {
    if (required("plan", plan).shapes_only) {
      throw std::invalid_argument(
          "plan was made with shapes_only, and cannot run; make another with the tensors' memory");
    }
    plan->plan.run({.data = workspace, .bytes = workspace_bytes}, stream);
  });
}

ioattn_status ioattn_plan_warmup(const ioattn_plan* plan) {
  return guarded([&] { required("plan", plan).plan.warmup(); });
}

void ioattn_plan_destroy(ioattn_plan* plan) { delete plan; }
