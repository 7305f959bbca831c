// Validates a cache's lengths, rows, starts, pages and shared prefix.
#pragma once

#include "rules/cache.h"

namespace ioattn {

void expect_prefix_length(i64 length);

/// The values must be in the host's memory, and the offsets sound.
void check_cache_values(const rules::Cache& cache, const rules::Sequences& sequences);

}  // namespace ioattn
