#include "api/cache_values.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

#include "api/lengths.h"

namespace ioattn {
namespace {

using rules::Fault;
using std::to_string;

void check_drafts(const rules::Broadcast& mask, int queries, int i) {
  const int covered = min(mask.rows_within(queries), mask.columns_within(queries));
  if (!mask.on() || covered == queries) return;
  throw std::invalid_argument("draft_mask covers " + to_string(covered) +
                              " queries, but sequence " + to_string(i) + " has " +
                              to_string(queries));
}

void check_fault(const rules::Cache& cache, const rules::Sequences& sequences, Fault fault, int i) {
  const int added = cache.new_tokens_with(sequences, sequences.query_rows(i));
  switch (fault) {
    case Fault::row:
      reject_entry("cache_rows", cache.rows, i,
                   std::string(cache.paged() ? "page_table" : "k_cache") + " has " +
                       to_string(cache.row_count) + " rows");
    case Fault::start:
      reject_entry("cache_starts", cache.starts, i, "a start must not be negative");
    case Fault::overflow:
      reject_entry("cache_lengths", cache.lengths, i,
                   "with " + to_string(added) + " new tokens that overflows a row of " +
                       (cache.paged() ? "page_table" : "k_cache") + ", which holds " +
                       to_string(sequences.keys));
    case Fault::rotary:
      reject_entry("cache_lengths", cache.lengths, i,
                   "that takes the new tokens beyond the " + to_string(cache.rotary.cos.rows) +
                       " positions of rotary.cos");
    case Fault::uncovered:
      return check_drafts(cache.draft_mask, sequences.query_rows(i).size(), i);
    default:  // The others are not the cache's.
      return;
  }
}

void check_pages(const rules::Cache& cache, int row, rules::Span positions) {
  const rules::Span entries = rules::tiles_of(positions, cache.page_size);
  for (int entry = entries.begin; entry < entries.end; ++entry) {
    if (cache.slot(row, entry * cache.page_size).page >= 0) continue;
    throw std::invalid_argument("page_table has " + to_string(cache.table_row(row)[entry]) +
                                " at index (" + to_string(row) + ", " + to_string(entry) +
                                "), which is in use; k_cache has " + to_string(cache.page_count) +
                                " pages");
  }
}

/// Adjacent slots that a sequence appends to.
struct Claim {
  int page, begin, end, sequence;
};

void claim_slots(const rules::Cache& cache, const rules::CachedSequence& sequence,
                 std::vector<Claim>& claims) {
  for (rules::Span left = sequence.appended; !left.empty();) {
    const auto [page, index] = cache.slot(sequence.row, left.begin);
    const int count = cache.paged() ? min(left.size(), cache.page_size - index) : left.size();
    claims.push_back({page, index, index + count, sequence.number});
    left.begin += count;
  }
}

void check_distinct(const rules::Cache& cache, std::vector<Claim>& claims) {
  std::ranges::sort(claims, {},
                    [](const Claim& c) { return std::tie(c.page, c.begin, c.sequence); });
  const auto clash = std::ranges::adjacent_find(
      claims, [](const Claim& a, const Claim& b) { return a.page == b.page && b.begin < a.end; });
  if (clash == claims.end()) return;
  throw std::invalid_argument(std::string(cache.paged() ? "page_table" : "cache_rows") +
                              " sends new tokens of sequences " + to_string(clash[0].sequence) +
                              " and " + to_string(clash[1].sequence) + " to one slot, " +
                              to_string(clash[1].begin) +
                              (cache.paged() ? " of page " : " of row ") + to_string(clash->page));
}

/// Returns the first of `count` positions that two rows keep in different slots, or else `count`.
int first_unshared(const rules::Cache& cache, int row, int other_row, int count) {
  if (row == other_row) return count;
  if (!cache.paged()) return 0;
  for (int position = 0; position < count; position += cache.page_size) {
    if (cache.slot(row, position).page != cache.slot(other_row, position).page) return position;
  }
  return count;
}

/// Each sequence is compared with the longest before it, which agrees with all the others.
void check_shared_prefix(const rules::Cache& cache, const rules::Sequences& sequences) {
  const i64 prefix = cache.prefix_length();
  expect_prefix_length(prefix);
  rules::CachedSequence longest;
  for (int i = 0; i < sequences.count && prefix > 0; ++i) {
    const rules::CachedSequence sequence = cache.sequence(sequences, i);
    const int common = min(sequence.appended.end, longest.appended.end);
    const int count = static_cast<int>(min<i64>(prefix, common));
    const int position = first_unshared(cache, sequence.row, longest.row, count);
    if (position < count) {
      throw std::invalid_argument("shared_prefix is " + to_string(prefix) + ", but sequences " +
                                  to_string(longest.number) + " and " + to_string(i) +
                                  " have position " + to_string(position) + " in different " +
                                  (cache.paged() ? "pages" : "rows"));
    }
    if (sequence.appended.end > longest.appended.end) longest = sequence;
  }
}

}  // namespace

void expect_prefix_length(i64 length) {
  if (length >= 0) return;
  throw std::invalid_argument("shared_prefix is " + to_string(length) +
                              "; it must not be negative");
}

void check_cache_values(const rules::Cache& cache, const rules::Sequences& sequences) {
  std::vector<Claim> claims;
  for (int i = 0; i < sequences.count; ++i) {
    const rules::CachedSequence sequence = cache.sequence(sequences, i);
    check_fault(cache, sequences, sequence.fault, i);
    if (cache.paged()) {
      const rules::Span seen = sequence.visibility.keys_of_any({0, sequence.visibility.queries});
      check_pages(cache, sequence.row,
                  {sequence.first_key + seen.begin, sequence.first_key + seen.end});
      check_pages(cache, sequence.row, sequence.appended);
    }
    claim_slots(cache, sequence, claims);
  }
  check_distinct(cache, claims);
  check_shared_prefix(cache, sequences);
}

}  // namespace ioattn
