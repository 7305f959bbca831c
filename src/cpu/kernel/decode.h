// The online softmax for a few queries of several heads. Each query of each head is a row, and the
// rows of a KV head share its loads.
#pragma once

#include "cpu/kernel/dropout.h"
#include "cpu/kernel/epilogue.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/streams.h"
#include "cpu/kernel/tokens.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
class Decode {
 public:
  Decode(const ForwardCall& call, const ForwardTask& task, Arena& arena)
      : call_(call),
        problem_(call.problem),
        task_(task),
        scratch_(arena, problem_),
        dropout_(problem_.dropout),
        seen_(keys_seen(block_of(problem_, task, task.heads.begin))) {}

  void run() {
    const int count = rows_of(task_.heads).end;
    clear(scratch_.out, count, problem_.v_dim);
    clear(scratch_.sums, count, 1);
    for (int row = 0; row < count; ++row) scratch_.max[row] = -kInfinity<T>;
    if (task_.stage != Stage::combine) attend();
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      if (task_.stage == Stage::combine) combine(head);
      task_.stage == Stage::part ? leave_part(head) : finish(head);
    }
  }

 private:
  void attend() {
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      pack_queries(call_, task_.sequence, block_of(problem_, task_, head),
                   scratch_.q.from(rows_of(head).begin));
    }
    const Span tiles = rules::tiles_of(seen_, kKeyTile);
    for (int i = tiles.begin; i < tiles.end && ((i + 1) % kWordCells != 0 || !must_stop()); ++i)
      step(overlap(rules::tile_span(i, kKeyTile), seen_));
  }

  /// Writes a head's results.
  void finish(int head) const {
    const Tile tile = block_of(problem_, task_, head);
    const Span rows = rows_of(head);
    const Matrix<T> out = scratch_.out.from(rows.begin);
    T sums[kFewQueries];
    for (int i = 0; i < rows.size(); ++i) sums[i] = sum_of(rows.begin + i);
    finish_totals(call_, tile, scratch_.max + rows.begin, sums);
    for (int i = 0; i < rows.size(); ++i) {
      for (int c = 0; c < problem_.v_dim; c += kLanes<T>) normalize(out[i] + c, splat(sums[i]));
    }
    unpack(out, output_scale<T>(tile), tile.query_rows(call_.out, problem_.v_dim));
  }

  void leave_part(int head) const {
    T* part = own_part<T>(task_, head).data;
    const Span rows = rows_of(head);
    for (int row = rows.begin; row < rows.end; ++row) {
      part = std::copy_n(scratch_.out[row], problem_.v_dim, part);
      *part++ = scratch_.max[row];
      *part++ = sum_of(row);
    }
  }

  void combine(int head) const {
    const int v_dim = problem_.v_dim;
    const Span rows = rows_of(head);
    for (int row = rows.begin; row < rows.end; ++row) {
      const auto part = [&](int split) {
        return part_at<T>(task_.parts, head, split).data + (row - rows.begin) * (v_dim + 2);
      };
      T& max = scratch_.max[row];
      for (int split = 0; split < task_.parts.count; ++split) max = larger(max, part(split)[v_dim]);
      for (int split = 0; split < task_.parts.count; ++split) {
        const T* more = part(split);
        const T weight = exp_nonpositive<T>(more[v_dim] - shift_of<T>(splat(max)))[0];
        T* out = scratch_.out[row];
#pragma omp simd
        for (int c = 0; c < v_dim; ++c) out[c] += weight * more[c];
        scratch_.sums[row][0] += weight * more[v_dim + 1];
      }
    }
  }

  [[nodiscard]] T sum_of(int row) const {
    return std::accumulate(scratch_.sums[row], scratch_.sums[row] + kLanes<T>, T{});
  }

  [[nodiscard]] Tile tile_of(int head, Span keys) const {
    Tile tile = block_of(problem_, task_, head);
    tile.keys = keys;
    return tile;
  }

  [[nodiscard]] Span rows_of(Span heads) const {
    const Span own = part_in(task_.heads, heads);
    return {.begin = own.begin * task_.queries.size(), .end = own.end * task_.queries.size()};
  }
  [[nodiscard]] Span rows_of(int head) const { return rows_of(rules::tile_span(head, 1)); }

  /// Calls visit(tile, rows) for each head from which no mask hides all of `keys`.
  template <class Visit>
  void for_each_head(Span keys, Visit visit) const {
    const int number = keys.begin / kKeyTile;
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      Tile tile = tile_of(head, keys);
      if (!has_masks(problem_) ||
          survey(tile, word_of(tile, number / kWordCells), number % kWordCells, false)) {
        visit(tile, rows_of(head));
      }
    }
  }

  void step(Span keys) {
    u64 shown = 0;  // A bit for each row.
    for_each_head(keys, [&](const Tile&, Span rows) { shown |= bits_of(rows); });
    if (shown == 0) return;
    for (int i = 0; i < kSlots; ++i) {
      const int key = min(keys.begin + i, seen_.end - 1);  // Later ones may lie in no page.
      slots_[i] = problem_.cache.slot(task_.sequence.row, task_.sequence.first_key + key);
    }

    stream(call_.k, problem_.dim, keys, shown, [&](auto k, Span chunk, int kv_head, Span rows) {
      const T scale = product_scale<T>(problem_, task_.sequence.number, kv_head);
      in_patches(rows, [&](int row, auto count) {
        dot_rows<count>(scratch_.q.from(row), k, problem_.dim, scale,
                        scratch_.scores.from(row, chunk.begin));
      });
    });
    for_each_head(keys, [&](const Tile& tile, Span rows) { make_weights(tile, rows); });

    const int count = rows_of(task_.heads).end;
    clear(scratch_.fresh, count, problem_.v_dim);
    stream(call_.v, problem_.v_dim, keys, shown,
           [&](auto v, Span chunk, int, Span rows) { add_values(v, chunk, rows); });
    if (has_masks(problem_) && has_extreme(scratch_.fresh, count, problem_.v_dim))
      for_each_head(keys, [&](const Tile& tile, Span rows) { redo_with_seen_values(tile, rows); });
    for (; shown != 0; shown &= shown - 1) {
      const int row = std::countr_zero(shown);
      const Vec<T> rescale = splat(scratch_.rescale[row]);
      for (int c = 0; c < problem_.v_dim; c += kLanes<T>) {
        T* out = scratch_.out[row] + c;
        store(out, mul_add(load(out), rescale, load(scratch_.fresh[row] + c)));
      }
    }
  }

  template <class Values>
  void add_values(Values v, Span chunk, Span rows) const {
    in_patches(rows, [&](int row, auto count) {
      weigh_rows<count>(scratch_.scores.from(row, chunk.begin), v, chunk.size(), problem_.v_dim,
                        scratch_.fresh.from(row));
    });
  }

  /// Replaces what one head's rows have added for the tile.
  IOATTN_OUTLINE void redo_with_seen_values(const Tile& tile, Span rows) const {
    pack_keys(tile, call_.v, problem_.v_dim, scratch_.v);
    clear_unseen_keys<T>(tile, tile.keys, scratch_);
    i64 offsets[kSlots];
    for (int i = 0; i < kSlots; ++i) offsets[i] = i % kKeyTile * scratch_.v.stride;
    clear(scratch_.fresh.from(rows.begin), rows.size());
    add_values(Chunk<Plain<T>>{scratch_.v.data, offsets}, {0, tile.keys.size()}, rows);
  }

  static_assert(kQueryTile <= 64);
  static u64 bits_of(Span rows) { return ~u64{} >> (64 - rows.size()) << rows.begin; }

  /// Calls use(chunk, its span in the tile, KV head, rows) for the KV heads of the `shown` rows.
  /// A chunk's heads follow one another, as they usually do in memory. Channels that are not
  /// adjacent, or not whole vectors, are packed first.
  template <class Use>
  void stream(const View& view, int columns, Span keys, u64 shown, Use use) const {
    const int group = problem_.group();
    const auto for_each_chunk = [&](auto visit) IOATTN_INLINE {
      const Span kv_heads = rules::tiles_of(task_.heads, group);
      for (int i = 0; i * kChunk < keys.size(); ++i) {
        const Span chunk = part_in(keys, chunk_of(keys, i, kChunk));
        for (int kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
          const Span rows = rows_of(rules::tile_span(kv_head, group));
          if ((shown & bits_of(rows)) != 0) visit(chunk, kv_head, rows);
        }
      }
    };
    i64 offsets[kSlots];
    if (view.column_stride == 1 && columns % kLanes<T> == 0) {
      for (int i = 0; i < kSlots; ++i)
        offsets[i] = slots_[i].page * view.batch_stride + slots_[i].index * view.row_stride;
      return with_format<T>(problem_.kv_dtype, [&]<class Format>(Format) {
        for_each_chunk([&](Span chunk, int kv_head, Span rows) IOATTN_INLINE {
          const auto* data = view.row<typename Format::Element>(0, 0, kv_head);
          use(Chunk<Format>{data, offsets + chunk.begin}, chunk, kv_head, rows);
        });
      });
    }
    const Matrix<T> room = scratch_.staging;
    for (int i = 0; i < kSlots; ++i) offsets[i] = i % kChunk * room.stride;
    for_each_chunk([&](Span chunk, int kv_head, Span rows) {
      pack_keys(tile_of(kv_head * group, shifted(chunk, keys.begin)), view, columns, room);
      clear(room.from(chunk.size()), kChunk - chunk.size());
      use(Chunk<Plain<T>>{room.data, offsets}, chunk, kv_head, rows);
    });
  }

  /// From one head's scaled products.
  void make_weights(const Tile& tile, Span rows) {
    const int keys = tile.keys.size();
    if (!products_are_scores(tile)) in_columns(rows, keys, [&] { finish_scores(tile, scratch_); });
    for (int row = rows.begin; row < rows.end; ++row) update_softmax(row, keys);
    if (!problem_.dropout.on()) return;
    dropout_.draw(tile);
    in_columns(rows, keys, [&] { dropout_.apply(tile, scratch_.scores_t); });
  }

  void update_softmax(int row, int keys) {
    T* scores = scratch_.scores[row];
    const int vectors = ceil_div(keys, kLanes<T>);
    T* last = scores + (vectors - 1) * kLanes<T>;
    const auto in_last = static_cast<T>(scores + keys - last);
    store(last, lane_numbers<T>() < in_last ? load(last) : splat(-kInfinity<T>));
    const T old_max = scratch_.max[row];
    Vec<T> tops = splat(old_max);
    for (int i = 0; i < vectors; ++i) tops = larger(tops, load(scores + i * kLanes<T>));
    const Vec<T> max = largest_lane<T>(tops);
    const Vec<T> shift = shift_of<T>(max);
    Vec<T> sum{};
    const auto exponent = [&](int i) { return load(scores + i * kLanes<T>) - shift; };
    for_each_exp<T>(vectors, exponent, [&](int i, Vec<T> weight) {
      store(scores + i * kLanes<T>, weight);
      sum += weight;
    });
    const Vec<T> rescale = exp_nonpositive<T>(old_max - shift);
    scratch_.rescale[row] = rescale[0];
    scratch_.max[row] = max[0];
    store(scratch_.sums[row], mul_add(load(scratch_.sums[row]), rescale, sum));
  }

  /// Options work on scratch.scores_t, which has a column for each query.
  template <class Change>
  void in_columns(Span rows, int keys, Change change) const {
    copy(scratch_.scores.from(rows.begin), rows.size(), keys, scratch_.staging);
    transpose_queries(scratch_.staging, rows.size(), keys, scratch_.scores_t);
    change();
    transpose(scratch_.scores_t, keys, rows.size(), scratch_.staging);
    copy(scratch_.staging, rows.size(), keys, scratch_.scores.from(rows.begin));
  }

  const ForwardCall& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const DecodeScratch<T> scratch_;
  TileDropout<T> dropout_;
  Span seen_;
  rules::Slot slots_[kSlots];
};

}  // namespace ioattn::cpu::IOATTN_ISA
