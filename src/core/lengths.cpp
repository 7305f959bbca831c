#include "core/lengths.h"

#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/cache_values.h"
#include "core/dispatch.h"

namespace ioattn {
namespace {

void check_key_counts(const rules::Sequences& sequences) {
  for (int i = 0; i < sequences.count; ++i) {
    if (sequences[i].visibility.keys == sequences.key_counts[i]) continue;
    reject_entry("kv_lengths", sequences.key_counts, i,
                 "a length must be from 0 to k's " + std::to_string(sequences.keys));
  }
}

void check_offsets(const char* name, const rules::Integers& offsets, int count, int tokens) {
  for (int i = 0; i <= count; ++i) {
    if (rules::Sequences::in_order(offsets, i, tokens)) continue;
    reject_entry(name, offsets, i,
                 "offsets must never fall, and must be from 0 to the token count, " +
                     std::to_string(tokens));
  }
}

void check_coverage(const char* name, const Problem& problem, const Dims& covered) {
  for (int i = 0; i < problem.sequences.count; ++i) {
    const rules::Sequence sequence = problem.cache.sequence(problem.sequences, i);
    if (sequence.outside) continue;
    const rules::Visibility lengths = sequence.visibility;
    if (lengths.queries <= covered[0] && lengths.keys <= covered[1]) continue;
    throw std::invalid_argument(name + (" covers " + to_string(covered)) +
                                " queries and keys, but sequence " + std::to_string(i) + " has " +
                                to_string(Dims{lengths.queries, lengths.keys}));
  }
}

void check_on_host(const Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  if (sequences.key_counts.given()) check_key_counts(sequences);
  if (!problem.has_own_lengths()) return;
  check_offsets("cu_seqlens_q", sequences.query_offsets, sequences.count, sequences.queries);
  check_offsets("cu_seqlens_k", sequences.key_offsets, sequences.count, sequences.keys);
  if (problem.cache.on) check_cache_values(problem.cache, sequences);
  if (const rules::Layout& blocks = problem.block_mask.by_query.layout; problem.block_mask.on()) {
    check_coverage("block_mask", problem,
                   {blocks.rows * blocks.row_size, blocks.columns * blocks.column_size});
  }
  for (const auto& [name, x] : {std::pair{"mask", problem.mask}, {"bias", problem.changes.bias}}) {
    if (!x.on()) continue;
    check_coverage(name, problem,
                   {x.rows_within(sequences.queries), x.columns_within(sequences.keys)});
  }
}

bool checks_requested() {
  const char* value = std::getenv("IOATTN_CHECK");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

/// A problem whose integers have been read back from its GPU.
class HostCopy {
 public:
  HostCopy(const Problem& original, Stream stream) : problem(original), stream_(stream) {
    rules::Sequences& sequences = problem.sequences;
    rules::Cache& cache = problem.cache;
    for (auto* values : {&sequences.key_counts, &cache.lengths, &cache.rows, &cache.starts})
      fetch(*values, sequences.count);
    fetch(sequences.query_offsets, sequences.count + 1);
    fetch(sequences.key_offsets, sequences.count + 1);
    if (!cache.paged()) return;
    const int entries = ceil_div(sequences.keys, cache.page_size);
    fetch(cache.pages, entries, cache.row_count, cache.table_stride);
    cache.table_stride = entries;
  }

  Problem problem;

 private:
  void fetch(rules::Integers& values, int count, int rows = 1, i64 row_stride = 0) {
    if (!values.given() || count == 0 || rows == 0) return;
    if constexpr (kWithCuda) {
      copies_.push_back(cuda::read_back(values, count, rows, row_stride, problem.device, stream_));
      values = {.data = copies_.back().data(), .stride = 1, .wide = true};
    }
  }

  Stream stream_;
  std::vector<std::vector<i64>> copies_;
};

}  // namespace

void reject_entry(const char* name, const rules::Integers& values, int i,
                  const std::string& requirement) {
  throw std::invalid_argument(name + (" has " + std::to_string(values[i])) + " at index " +
                              std::to_string(i) + "; " + requirement);
}

void check_lengths(const Problem& problem, Stream stream) {
  if (on_cpu(problem.device)) return check_on_host(problem);
  if (checks_requested()) check_on_host(HostCopy(problem, stream).problem);
}

}  // namespace ioattn
