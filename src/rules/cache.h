// A KV cache: which positions a sequence has, and the slots in which they lie.
#pragma once

#include "rules/broadcast.h"
#include "rules/rotary.h"
#include "rules/sequences.h"

namespace ioattn::rules {

/// Holds a token's indices on the first two axes of the keys and the values.
struct Slot {
  int page = -1;  ///< It is -1 where the page table names no page. Without a table, it is the row.
  int index = 0;
};

/// A *position* counts from the start of a row. The sequence's key j is at `first_key` + j.
struct CachedSequence : Sequence {
  int row = 0;
  Span appended;  ///< The new tokens take these positions.
};

/// A cache that is not `on` describes a plain call's keys.
struct Cache {
  bool on = false;
  Integers lengths, rows, starts;
  Integers pages;        ///< This is the page table's first row.
  i64 table_stride = 0;  ///< The table's rows lie this far apart.
  /// This counts the page table's rows, if there is a table, and else the cache's.
  int row_count = 0;
  int page_count = 0;
  int page_size = 0;
  /// The tensors hold this many. If they are packed, each sequence has as many as it has queries.
  int new_tokens = 0;
  Rotary rotary;
  /// Bool. Its rows are a sequence's queries, and its columns are as many last keys, the *drafts*.
  Broadcast draft_mask;
  /// All sequences' first so many positions lie in the same slots. A tensor, if given, holds it.
  int shared_prefix = 0;
  Integers shared_prefix_tensor;

  [[nodiscard]] IOATTN_RULE bool paged() const { return page_size > 0; }

  /// It is negative if a sequence has more queries than keys.
  [[nodiscard]] static IOATTN_RULE int first_draft(const Sequence& sequence) {
    return sequence.key_rows - sequence.visibility.queries;
  }

  /// There must be a draft mask, and the sequence must have the query and the key.
  [[nodiscard]] IOATTN_FUNCTION bool draft_mask_shows(const Sequence& sequence, int query,
                                                      int key) const {
    const int draft = key - first_draft(sequence);
    const auto* marks = static_cast<const unsigned char*>(draft_mask.data);
    return draft < 0 || marks[draft_mask.offset(sequence.number, 0, query, draft)] != 0;
  }

  [[nodiscard]] IOATTN_FUNCTION i64 prefix_length() const {
    return shared_prefix_tensor.given() ? shared_prefix_tensor[0] : shared_prefix;
  }

  [[nodiscard]] IOATTN_FUNCTION int new_tokens_with(const Sequences& sequences,
                                                    Span queries) const {
    return sequences.packed() && new_tokens > 0 ? queries.size() : new_tokens;
  }

  /// `sequences.keys` is a row's capacity. An idle or a faulty sequence has no keys and no sink,
  /// and appends nothing.
  [[nodiscard]] IOATTN_FUNCTION CachedSequence sequence(const Sequences& sequences, int i) const {
    if (!sequences.packed()) return batch_entry(sequences, i);
    if (!on) return {sequences.packed_sequence(i)};
    const Span queries = sequences.query_rows(i);
    return i < sequences.count ? find(sequences, i, 0, queries)
                               : CachedSequence{sequences.outside(queries, {})};
  }

  [[nodiscard]] IOATTN_FUNCTION CachedSequence batch_entry(const Sequences& sequences,
                                                           int i) const {
    return on ? find(sequences, i, i, {0, sequences.queries})
              : CachedSequence{sequences.batch_entry(i), i};
  }

  /// The position must be within the capacity.
  [[nodiscard]] IOATTN_FUNCTION Slot slot(int row, int position) const {
    if (!paged()) return {row, position};
    const u32 entry = static_cast<u32>(position) / page_size;
    return {page_named(table_row(row)[entry]), position - static_cast<int>(entry) * page_size};
  }

  /// Returns -1 if there is no such page.
  [[nodiscard]] IOATTN_RULE int page_named(i64 entry) const {
    return 0 <= entry && entry < page_count ? static_cast<int>(entry) : -1;
  }

  [[nodiscard]] IOATTN_FUNCTION Integers table_row(int row) const {
    return {Integers{pages.data, table_stride, pages.wide}.address(row), pages.stride, pages.wide};
  }

 private:
  [[nodiscard]] IOATTN_RULE bool covers_drafts(int count) const {
    return !draft_mask.on() ||
           min(draft_mask.rows_within(count), draft_mask.columns_within(count)) == count;
  }

  [[nodiscard]] IOATTN_FUNCTION CachedSequence find(const Sequences& sequences, int i, int batch,
                                                    Span queries) const {
    CachedSequence found = {sequences.outside(queries, {})};
    found.fault = Fault::none;
    found.number = i;
    found.batch = batch;
    const i64 length = lengths[i];
    const i64 row = rows.given() ? rows[i] : i;
    const i64 start = starts.given() ? starts[i] : 0;
    const int added = new_tokens_with(sequences, queries);
    if (length < 0) return found;
    const int turned = rotary.on() ? rotary.rows_taken(added, queries.size()) : 0;
    if (turned > 0 && length > rotary.cos.rows - turned) found.fault = Fault::rotary;
    if (length > sequences.keys - added) found.fault = Fault::overflow;
    if (start < 0) found.fault = Fault::start;
    if (row < 0 || row >= row_count) found.fault = Fault::row;
    if (found.faulty()) return found;
    const int end = static_cast<int>(length) + added;
    const int first = static_cast<int>(min<i64>(start, end));
    if (!sequences.covered(queries.size(), end - first) || !covers_drafts(queries.size()))
      found.fault = Fault::uncovered;
    if (found.faulty()) return found;
    found.row = static_cast<int>(row);
    found.appended = {end - added, end};
    found.first_key = first;
    found.key_rows = end - first;
    found.visibility = sequences.positions.visibility(queries.size(), found.key_rows);
    found.outside = false;
    return found;
  }
};

}  // namespace ioattn::rules
