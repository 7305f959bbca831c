// Binds the generators of the data on which `ioattn paper` trains.
#pragma once

#include <nanobind/nanobind.h>

namespace ioattn::python {

void bind_tasks(nanobind::module_& module);

}  // namespace ioattn::python
