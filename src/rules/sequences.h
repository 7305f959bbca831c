// The sequences of a call: where each lies in the tensors, and what its queries see.
#pragma once

#include "rules/visibility.h"

namespace ioattn::rules {

/// Views a vector of 32-bit or 64-bit integers.
struct Integers {
  const void* data = nullptr;
  i64 stride = 0;
  bool wide = false;

  bool operator==(const Integers&) const = default;

  [[nodiscard]] IOATTN_RULE bool given() const { return data != nullptr; }

  [[nodiscard]] IOATTN_FUNCTION const void* address(i64 i) const {
    return static_cast<const char*>(data) + i * stride * (wide ? 8 : 4);
  }

  [[nodiscard]] IOATTN_FUNCTION i64 operator[](i64 i) const {
    return wide ? static_cast<const i64*>(data)[i * stride]
                : static_cast<const int*>(data)[i * stride];
  }
};

/// Holds the options that depend on positions, before they meet a sequence's lengths.
struct Positions {
  /// This is further than any key, and far from overflow.
  static constexpr int kFar = 2 * kMaxLength;

  /// These two bound a query's keys as in Visibility. If the ends meet, they hold for as many
  /// queries as keys.
  int back = -kFar;
  int reach = kFar;
  bool ends_meet = true;   ///< The last query stands at the last key.
  bool at_length = false;  ///< That is the last key before the padding, which key_counts gives.
  i64 first_query = 0;     ///< Unless the ends meet, the first query stands at this key.

  /// A query sees from `left` keys before its position to `right` after it; -1 is unbounded.
  static IOATTN_RULE Positions of(bool ends_meet, i64 first_query, i64 left, i64 right) {
    constexpr i64 kLargest = i64{1} << 62;
    const i64 first = ends_meet ? 0 : first_query;
    const auto near = [](i64 x) { return static_cast<int>(clamp<i64>(x, -kFar, kFar)); };
    return {.back = left < 0 ? -kFar : near(max<i64>(first, left - kFar) - left),
            .reach = right < 0 ? kFar : near(min<i64>(first, kFar - right) + right),
            .ends_meet = ends_meet,
            .first_query = clamp(first, -kLargest, kLargest)};
  }

  [[nodiscard]] IOATTN_RULE bool has_left_bound() const { return back > -kFar; }

  [[nodiscard]] IOATTN_RULE i64 of_first_query(int queries, int keys) const {
    return ends_meet ? keys - queries : first_query;
  }

  [[nodiscard]] IOATTN_RULE Visibility visibility(int queries, int keys) const {
    const i64 shift = ends_meet ? keys - queries : 0;
    return Visibility::band(queries, keys, shift + back, shift + reach);
  }
};

/// Says why a sequence cannot be served. The CPU throws. A GPU cannot without a synchronisation, so
/// there the sequence sees no key, and its results and gradients are NaN.
enum class Fault : unsigned char { none, length, offsets, uncovered, row, start, overflow, rotary };

/// Everything but `first_query` and `first_key` counts from the start of the sequence.
struct Sequence {
  int number = 0;  ///< Masks and dropout take this as the batch index.
  int batch = 0;   ///< The tensors take this as the batch index.
  int first_query = 0;
  int first_key = 0;
  /// Rows from visibility.keys on are padding: they are never read, and get a zero gradient.
  int key_rows = 0;
  Visibility visibility;
  /// The packed tokens are in none of the caller's sequences, and have no sink.
  bool outside = false;
  Fault fault = Fault::none;

  /// These two return the sequence's rows of the tensors.
  [[nodiscard]] IOATTN_RULE Span query_span() const {
    return {first_query, first_query + visibility.queries};
  }
  [[nodiscard]] IOATTN_RULE Span key_span() const { return {first_key, first_key + key_rows}; }

  [[nodiscard]] IOATTN_RULE bool faulty() const { return fault != Fault::none; }
};

/// The position among the keys of a sequence's first query.
IOATTN_RULE i64 first_position(const Positions& positions, const Sequence& sequence) {
  const int keys = positions.at_length ? sequence.visibility.keys : sequence.key_rows;
  return positions.of_first_query(sequence.visibility.queries, keys);
}

/// Every row of the tensors belongs to one sequence. No sequence reaches outside the tensors,
/// whatever the lengths and offsets hold.
struct Sequences {
  int count = 0;    ///< This is the batch size, or the number of packed sequences.
  int queries = 0;  ///< This and `keys` are the tensors' lengths.
  int keys = 0;
  Positions positions;
  Integers key_counts;
  Integers query_offsets;
  Integers key_offsets;
  /// The masks and the bias cover a sequence of at most these lengths.
  int covered_queries = kMaxLength;
  int covered_keys = kMaxLength;
  Fault outside_fault = Fault::none;  ///< The packed tokens in no sequence have this fault.

  [[nodiscard]] IOATTN_RULE bool packed() const { return query_offsets.given(); }

  /// The tokens before the first offset, and those after the last, make two more sequences, whose
  /// keys are all padding.
  [[nodiscard]] IOATTN_RULE int size() const { return packed() ? count + 2 : count; }

  /// Returns how many sequences share the rows of one batch entry, which is at least 1.
  [[nodiscard]] IOATTN_RULE int per_entry() const { return packed() ? max(count, 1) : 1; }

  [[nodiscard]] IOATTN_RULE bool covered(int query_count, int key_count) const {
    return query_count <= covered_queries && key_count <= covered_keys;
  }

  /// Returns the sequences that end before offset `first_bad`. All other tokens are faulty.
  [[nodiscard]] IOATTN_RULE Sequences before_offset(int first_bad) const {
    Sequences served = *this;
    if (first_bad > count) return served;
    served.count = max(first_bad - 1, 0);
    served.outside_fault = Fault::offsets;
    return served;
  }

  /// Returns as many sequences as `served` points to, or all if it is null.
  [[nodiscard]] IOATTN_RULE Sequences first(const int* served) const {
    return before_offset(served != nullptr ? *served + 1 : count + 1);
  }

  /// Returns the visibility of a sequence as long as the tensors.
  [[nodiscard]] IOATTN_RULE Visibility widest() const {
    return positions.visibility(queries, keys);
  }

  [[nodiscard]] IOATTN_FUNCTION Sequence operator[](int i) const {
    return packed() ? packed_sequence(i) : batch_entry(i);
  }

  [[nodiscard]] IOATTN_FUNCTION Span query_rows(int i) const {
    return packed() ? rows_of(i, query_offsets, queries) : Span{.begin = 0, .end = queries};
  }

  [[nodiscard]] IOATTN_FUNCTION Sequence batch_entry(int i) const {
    const i64 given = key_counts.given() ? key_counts[i] : keys;
    const bool valid = 0 <= given && given <= keys;
    const int length = valid ? static_cast<int>(given) : 0;
    Visibility visibility = widest();
    if (positions.at_length) {
      visibility.reach -= keys - length;
      visibility.back = max(visibility.back - (keys - length), -queries);
    }
    return {.number = i,
            .batch = i,
            .key_rows = keys,
            .visibility = visibility.trimmed(length),
            .fault = valid ? Fault::none : Fault::length};
  }

  [[nodiscard]] IOATTN_FUNCTION Sequence packed_sequence(int i) const {
    const Span q = rows_of(i, query_offsets, queries);
    const Span k = rows_of(i, key_offsets, keys);
    if (i >= count) return outside(q, k);
    const bool valid = covered(q.size(), k.size());
    return {.number = i,
            .first_query = q.begin,
            .first_key = k.begin,
            .key_rows = k.size(),
            .visibility = positions.visibility(q.size(), k.size()).trimmed(valid ? k.size() : 0),
            .fault = valid ? Fault::none : Fault::uncovered};
  }

  /// Returns the number of the sequence that has a packed row, if the `offsets` are in order.
  [[nodiscard]] IOATTN_FUNCTION int holder_of(int row, const Integers& offsets) const {
    if (row < offsets[0]) return count + 1;
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = high - (high - low) / 2;
      if (offsets[middle] <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  /// Returns a sequence of packed tokens that attend to nothing.
  [[nodiscard]] IOATTN_RULE Sequence outside(Span query_span, Span key_span) const {
    return {.first_query = query_span.begin,
            .first_key = key_span.begin,
            .key_rows = key_span.size(),
            .visibility = Visibility::full(query_span.size(), 0),
            .outside = true,
            .fault = outside_fault};
  }

  /// Tells whether offset `i`, from 0 to `count`, lies between the one before and the end of
  /// `rows`.
  static IOATTN_FUNCTION bool in_order(const Integers& offsets, int i, int rows) {
    return !offsets.given() || ((i == 0 ? 0 : offsets[i - 1]) <= offsets[i] && offsets[i] <= rows);
  }

 private:
  [[nodiscard]] IOATTN_FUNCTION Span rows_of(int i, const Integers& offsets, int rows) const {
    const i64 begin = i == count + 1 ? 0 : clamp<i64>(offsets[i], 0, rows);
    const i64 end = i == count ? rows : clamp<i64>(offsets[i < count ? i + 1 : 0], begin, rows);
    return {.begin = static_cast<int>(begin), .end = static_cast<int>(end)};
  }
};

}  // namespace ioattn::rules
