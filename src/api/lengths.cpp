#include "api/lengths.h"

#include <bit>
#include <cmath>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include "api/backends.h"
#include "api/cache_values.h"

namespace ioattn {
namespace {

void check_key_counts(const rules::Sequences& sequences) {
  for (int i = 0; i < sequences.count; ++i) {
    if (!sequences[i].faulty()) continue;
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

void check_coverage(const Problem& problem, int i) {
  rules::Sequences unlimited = problem.sequences;
  unlimited.covered_queries = unlimited.covered_keys = rules::kMaxLength;
  const rules::Sequence sequence = problem.cache.sequence(unlimited, i);
  const Dims lengths = {sequence.visibility.queries, sequence.key_rows};
  for (const auto& [name, queries, keys] : coverages_of(problem)) {
    if (lengths[0] <= queries && lengths[1] <= keys) continue;
    const Dims covered = {queries == rules::kMaxLength ? unlimited.queries : queries,
                          keys == rules::kMaxLength ? unlimited.keys : keys};
    throw std::invalid_argument(name + (" covers " + to_string(covered)) +
                                " queries and keys, but sequence " + std::to_string(i) + " has " +
                                to_string(lengths));
  }
}

void check_sequences(const Problem& problem) {
  const rules::Sequences& sequences = problem.sequences;
  if (sequences.key_counts.given()) check_key_counts(sequences);
  if (!problem.has_own_lengths()) return;
  check_offsets("cu_seqlens_q", sequences.query_offsets, sequences.count, sequences.queries);
  check_offsets("cu_seqlens_k", sequences.key_offsets, sequences.count, sequences.keys);
  if (problem.cache.on) check_cache_values(problem.cache, sequences);
  for (int i = 0; i < sequences.count; ++i) {
    if (problem.cache.sequence(sequences, i).faulty()) check_coverage(problem, i);
  }
}

/// A scale's values, as the integers with their bits.
struct ScaleBits {
  explicit ScaleBits(const rules::Broadcast& scale)
      : first_row{scale.data, scale.head_stride},
        row_stride(scale.batch_stride),
        rows(scale.on() ? scale.batches : 0),
        heads(scale.heads) {}

  [[nodiscard]] float at(int row, int head) const {
    const void* start = rules::Integers{first_row.data, row_stride, first_row.wide}.address(row);
    const rules::Integers bits = {start, first_row.stride, first_row.wide};
    return std::bit_cast<float>(static_cast<int>(bits[head]));
  }

  rules::Integers first_row;
  i64 row_stride;
  int rows;
  int heads;
};

void check_scale(const char* name, const ScaleBits& bits) {
  for (int row = 0; row < bits.rows; ++row) {
    for (int head = 0; head < bits.heads; ++head) {
      const float scale = bits.at(row, head);
      if (scale > 0 && std::isfinite(scale)) continue;
      const std::string index = bits.rows == 1 ? std::to_string(head) : to_string(Dims{row, head});
      throw std::invalid_argument(name + (" has " + std::to_string(scale)) + " at index " + index +
                                  "; a scale must be positive and finite");
    }
  }
}

bool checks_requested() {
  const char* value = std::getenv("IOATTN_CHECK");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

/// A problem's values in the host's memory. Those of a GPU are read back.
class HostValues {
 public:
  HostValues(const Problem& problem, Stream stream)
      : problem_(problem),
        stream_(stream),
        q_scale_(problem.q_scale),
        k_scale_(problem.k_scale),
        v_scale_(problem.v_scale) {
    if (on_cpu(problem.device)) return;
    rules::Sequences& sequences = problem_.sequences;
    rules::Cache& cache = problem_.cache;
    for (auto* values : {&sequences.key_counts, &cache.lengths, &cache.rows, &cache.starts})
      fetch(*values, sequences.count);
    fetch(sequences.query_offsets, sequences.count + 1);
    fetch(sequences.key_offsets, sequences.count + 1);
    fetch(cache.shared_prefix_tensor, 1);
    for (ScaleBits* scale : {&q_scale_, &k_scale_, &v_scale_}) {
      fetch(scale->first_row, scale->heads, scale->rows, scale->row_stride);
      scale->row_stride = scale->heads;
    }
    if (!cache.paged()) return;
    const int entries = ceil_div(sequences.keys, cache.page_size);
    fetch(cache.pages, entries, cache.row_count, cache.table_stride);
    cache.table_stride = entries;
  }

  void check() const {
    check_sequences(problem_);
    check_scale("q_scale", q_scale_);
    check_scale("k_scale", k_scale_);
    check_scale("v_scale", v_scale_);
  }

 private:
  void fetch(rules::Integers& values, int count, int rows = 1, i64 row_stride = 0) {
    if (!values.given() || count == 0 || rows == 0) return;
    if constexpr (kWithCuda) {
      copies_.push_back(cuda::read_back(values, count, rows, row_stride, problem_.device, stream_));
      values = {.data = copies_.back().data(), .stride = 1, .wide = true};
    }
  }

  Problem problem_;
  Stream stream_;
  ScaleBits q_scale_, k_scale_, v_scale_;
  std::vector<std::vector<i64>> copies_;
};

}  // namespace

void reject_entry(const char* name, const rules::Integers& values, int i,
                  const std::string& requirement) {
  throw std::invalid_argument(name + (" has " + std::to_string(values[i])) + " at index " +
                              std::to_string(i) + "; " + requirement);
}

std::array<Coverage, 3> coverages_of(const Problem& problem) {
  const auto of_tensor = [](const char* name, const rules::Broadcast& x) {
    if (!x.on()) return Coverage{name};
    return Coverage{name, x.rows_within(rules::kMaxLength), x.columns_within(rules::kMaxLength)};
  };
  const rules::Layout& blocks = problem.block_mask.by_query.layout;
  const Coverage of_blocks = {"block_mask", blocks.rows * blocks.row_size,
                              blocks.columns * blocks.column_size};
  return {problem.block_mask.on() ? of_blocks : Coverage{of_blocks.name},
          of_tensor("mask", problem.mask), of_tensor("bias", problem.changes.bias)};
}

void check_lengths(const Problem& problem, Stream stream) {
  if (on_cpu(problem.device) || checks_requested()) HostValues(problem, stream).check();
}

}  // namespace ioattn
