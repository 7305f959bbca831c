#include "cpu/backend.h"

#include <omp.h>

#include <forward_list>
#include <functional>
#include <vector>

#include "cpu/auxiliary.h"
#include "cpu/backward_plan.h"
#include "cpu/forward_plan.h"
#include "cpu/function_plans.h"
#include "cpu/parameters.h"
#include "cpu/tangent_plan.h"

namespace ioattn {

inline void relocate(Problem& x, const Relocator& to) { to.update(x.function_state); }

// The views are those that the call for the weights takes from the workspace.
inline void relocate(ForwardCall& x, const Relocator& to) {
  to.update(x.problem, x.v, x.out, x.lse, x.lse_rest);
}

inline void relocate(BackwardCall& x, const Relocator& to) {
  to.update(x.problem, x.v, x.out, x.lse, x.dout, x.lse_rest);
}

inline void relocate(TangentCall& x, const Relocator& to) { to.update(x.problem); }

inline void relocate(ClassifyCall& x, const Relocator& to) { to.update(x.problem); }

inline void relocate(FillCall& x, const Relocator& to) { to.update(x.tensor); }

namespace cpu {
namespace {

class CpuPlan : public DevicePlan {
 public:
  void add(const Call& call) override {
    arena.borrow_for([&] {
      std::visit([this](auto& kept) { add_with_functions(kept); }, calls_.emplace_front(call));
    });
  }

  void run(const Relocator& workspace, Stream /*stream*/) const override {
    for (const Step& step : steps_) step(workspace);
  }

 private:
  using Step = std::function<void(const Relocator&)>;

  template <class Kept>
  void add_with_functions(Kept& call) {
    if constexpr (requires { call.problem; }) {
      Problem& problem = call.problem;
      if (problem.score_mod != nullptr || problem.mask_mod != nullptr) {
        problem.function_state = FunctionState(problem, arena).fault;
        arena.borrow_for([&] {
          const SummaryPlan plan(arena, problem, threads_);
          steps_.emplace_back([&problem, plan](const Relocator& to) { to(plan).run(to(problem)); });
        });
        add_steps(call);
        steps_.emplace_back(
            [&problem](const Relocator& to) { FunctionState(to(problem)).report_fault(); });
        return;
      }
    }
    add_steps(call);
  }

  void add_steps(const ForwardCall& call) {
    arena.borrow_for([&] {
      const ForwardPlan plan(arena, call.problem, threads_for(call.problem, threads_));
      steps_.emplace_back([&call, plan](const Relocator& to) { to(plan).run(to(call)); });
    });
  }

  void add_steps(const CacheCall& call) {
    steps_.emplace_back([this, &call](const Relocator&) { append(call, threads_); });
    add_steps(static_cast<const ForwardCall&>(call));
  }

  void add_steps(const BackwardCall& call) {
    add_gradients<BackwardPlan>(call, call.problem);
    if (call.dbias.on() || call.dsinks.on()) add_gradients<ParameterPlan>(call, call);
    if (!call.dcaptured.empty()) add_gradients<CapturedPlan>(call, call);
  }

  void add_steps(const TangentCall& call) { add_gradients<TangentPlan>(call, call.problem); }

  void add_steps(const WeightsCall& call) { add_gradients<ParameterPlan>(call, call); }

  void add_steps(const ClassifyCall& call) {
    const ClassifyPlan plan(arena, call.problem, threads_);
    steps_.emplace_back([&call, plan](const Relocator& to) { to(plan).run(to(call)); });
  }

  void add_steps(const FillCall& call) {
    steps_.emplace_back([this, &call](const Relocator& to) { cpu::run(to(call), threads_); });
  }

  template <class Auxiliary>
  void add_steps(const Auxiliary& call) {
    steps_.emplace_back([this, &call](const Relocator&) { cpu::run(call, threads_); });
  }

  /// Gradients makes its plan from `source`.
  template <class Gradients, class Pass, class Source>
  void add_gradients(const Pass& call, const Source& source) {
    const Problem& problem = call.problem;
    const Isa& isa = chosen_isa();
    const Kernels& kernels =
        problem.directions > 0 ? *isa.kernels : isa.for_pass(problem.dtype, problem.queries);
    arena.borrow_for([&] {
      const Gradients plan(arena, source, threads_);
      steps_.emplace_back(
          [&call, &kernels, plan](const Relocator& to) { to(plan).run(to(call), kernels); });
    });
  }

  int threads_ = omp_get_max_threads();
  std::forward_list<Call> calls_;  ///< The steps refer to these.
  std::vector<Step> steps_;
};

}  // namespace

std::unique_ptr<DevicePlan> new_plan() { return std::make_unique<CpuPlan>(); }

void describe(SystemInfo& info) {
  info.cpu_backend = chosen_isa().name;
  info.cpu_threads = omp_get_max_threads();
}

}  // namespace cpu
}  // namespace ioattn
