// Keeps the references' results. They take most of a CPU test's time, and the back ends that share
// a dtype ask for the same ones.
#pragma once

#include <functional>
#include <string>

#include "support/reference.h"

namespace ioattn::testing {

/// What `compute` gave, if it ran lately under this name on equal inputs. Otherwise it runs now.
Results recall(const std::string& name, const Inputs& inputs,
               const std::function<Results()>& compute);

}  // namespace ioattn::testing
