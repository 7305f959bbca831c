#include "program/function.h"

#include <map>
#include <mutex>

#include "program/builder.h"
#include "program/derivative.h"

namespace ioattn::program {

Staged::Staged(const Hoisted& hoisted)
    : along(hoisted.along), value(slice(hoisted.core, 0)), valid(slice(hoisted.core, 1)) {
  gradient = differentiate(value);
  score_gradient = slice(gradient, 0);
  score_curvature = curvature_of(score_gradient);
  for (std::size_t axis = 0; axis < kAxes.size(); ++axis)
    gradient_along[axis] = differentiate(along[axis]);
}

const Analysis& Analysis::of(const Signature& signature) {
  static std::mutex lookup;
  static std::map<Signature, Analysis> analyses;
  const std::scoped_lock lock(lookup);
  return analyses.try_emplace(signature, signature).first->second;
}

Analysis::Analysis(const Signature& given)
    : signature(given),
      parsed(parse(given)),
      staged(hoist(parsed.program, {})),
      summarized(hoist(parsed.program, {.axes = kByQuery | kByKey})) {}

}  // namespace ioattn::program
