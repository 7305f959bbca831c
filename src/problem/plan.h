// What a back end makes of validated calls: work whose every choice is made, ready to run.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "ioattn/resources.h"
#include "ioattn/warmup.h"
#include "problem/arena.h"
#include "problem/problem.h"

namespace ioattn {

using Call = std::variant<ForwardCall, CacheCall, BackwardCall, TangentCall, WeightsCall, MergeCall,
                          DropoutMaskCall, SummaryCall, ClassifyCall, FillCall>;

class DevicePlan {
 public:
  DevicePlan() = default;
  DevicePlan(const DevicePlan&) = delete;
  DevicePlan& operator=(const DevicePlan&) = delete;
  virtual ~DevicePlan() = default;

  /// Appends a call, whose views may hold placeholders that were taken from `arena` before. Throws
  /// std::invalid_argument if the device cannot serve it.
  virtual void add(const Call& call) = 0;

  /// The workspace holds at least arena.bytes().
  virtual void run(const Relocator& workspace, Stream stream) const = 0;

  /// These two are as in ioattn::Plan. A device that compiles nothing keeps the defaults.
  [[nodiscard]] virtual std::vector<std::string> kernels() const { return {}; }
  [[nodiscard]] virtual WarmupCounts warmup() const { return {}; }

  Arena arena;
};

inline void relocate(View& x, const Relocator& to) { to.update(x.data); }

}  // namespace ioattn
