// The part of ioattn._core that compiles kernels ahead of their use.
#pragma once

#include <nanobind/nanobind.h>

#include "exchange.h"

namespace ioattn::python {

void bind_warmup(nanobind::module_& module, Exchange torch);

}  // namespace ioattn::python
