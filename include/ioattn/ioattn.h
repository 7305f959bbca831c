// Exact, IO-aware attention. This header brings in the whole interface.
#pragma once

#include "ioattn/attention.h"  // IWYU pragma: export
#include "ioattn/block_mask.h"
#include "ioattn/cache.h"
#include "ioattn/function.h"
#include "ioattn/inspect.h"
#include "ioattn/merge.h"     // IWYU pragma: export
#include "ioattn/options.h"   // IWYU pragma: export
#include "ioattn/patterns.h"  // IWYU pragma: export
#include "ioattn/plan.h"      // IWYU pragma: export
#include "ioattn/system.h"    // IWYU pragma: export
#include "ioattn/tangents.h"  // IWYU pragma: export
#include "ioattn/tensor.h"    // IWYU pragma: export
#include "ioattn/warmup.h"    // IWYU pragma: export
