// The online softmax for a few queries of several heads. Each query of each head is a row, and the
// rows of a KV head share its loads.
#pragma once

#include "cpu/kernel/dropout.h"
#include "cpu/kernel/scores.h"
#include "cpu/kernel/streams.h"
#include "cpu/kernel/tokens.h"
#include "cpu/kernel/walk.h"

namespace ioattn::cpu::IOATTN_ISA {

template <class T>
class Decode {
 public:
  Decode(const ForwardCall& call, const ForwardTask& task, const ForwardScratch<T>& scratch,
         TileDropout<T>& dropout)
      : call_(call),
        problem_(call.problem),
        task_(task),
        scratch_(scratch),
        rows_(scratch.rows),
        dropout_(dropout),
        seen_(keys_seen(block_of(problem_, task, task.heads.begin))) {}

  void run() {
    const int count = rows_of(task_.heads).end;
    for (int head = task_.heads.begin; head < task_.heads.end; ++head) {
      pack_queries(call_, task_.sequence, block_of(problem_, task_, head),
                   rows_.q.from(rows_of(head).begin));
    }
    clear(rows_.out, count);
    clear(rows_.sums, count);
    for (int row = 0; row < count; ++row) rows_.max[row] = -kInfinity<T>;
    const Span tiles = rules::tiles_of(seen_, kKeyTile);
    for (int i = tiles.begin; i < tiles.end && (i % kWordCells != 0 || !must_stop()); ++i)
      step(overlap(rules::tile_span(i, kKeyTile), seen_));
  }

  /// Leaves a head's sums as the kernel for many queries would have.
  void hand_over(int head, const typename ForwardScratch<T>::Queries& to) const {
    const Span rows = rows_of(head);
    to_columns(rows_.out, rows, problem_.v_dim, to.out_t);
    for (int i = 0; i < rows.size(); ++i) {
      to.max[i] = rows_.max[rows.begin + i];
      for (int lane = 0; lane < kLanes<T>; ++lane) to.sum[i] += rows_.sums[rows.begin + i][lane];
    }
  }

 private:
  /// A tile's keys, and the chunk that follows them.
  static constexpr int kSlots = kKeyTile + kChunk;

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
      if (survey(tile, word_of(tile, number / kWordCells), number % kWordCells)) {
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
        dot_rows<count>(rows_.q.from(row), k, problem_.dim, scale,
                        rows_.scores.from(row, chunk.begin));
      });
    });
    for_each_head(keys, [&](const Tile& tile, Span rows) { make_weights(tile, rows); });

    clear(rows_.fresh, rows_of(task_.heads).end);
    stream(call_.v, problem_.v_dim, keys, shown,
           [&](auto v, Span chunk, int, Span rows) { add_values(v, chunk, rows); });
    const int count = rows_of(task_.heads).end;
    if (has_masks(problem_) && has_extreme(rows_.fresh, count, problem_.v_dim))
      for_each_head(keys, [&](const Tile& tile, Span rows) { redo_with_seen_values(tile, rows); });
    for (; shown != 0; shown &= shown - 1) {
      const int row = std::countr_zero(shown);
      const Vec<T> rescale = splat(scratch_.rescale[row]);
      for (int c = 0; c < problem_.v_dim; c += kLanes<T>) {
        T* out = rows_.out[row] + c;
        store(out, mul_add(load(out), rescale, load(rows_.fresh[row] + c)));
      }
    }
  }

  template <class Values>
  void add_values(Values v, Span chunk, Span rows) const {
    in_patches(rows, [&](int row, auto count) {
      weigh_rows<count>(rows_.scores.from(row, chunk.begin), v, chunk.size(), problem_.v_dim,
                        rows_.fresh.from(row));
    });
  }

  /// Replaces what one head's rows have added for the tile.
  IOATTN_OUTLINE void redo_with_seen_values(const Tile& tile, Span rows) const {
    pack_keys(tile, call_.v, problem_.v_dim, scratch_.v);
    clear_unseen_keys<T>(tile, tile.keys, scratch_);
    i64 offsets[kSlots];
    for (int i = 0; i < kSlots; ++i) offsets[i] = i % kKeyTile * scratch_.v.stride;
    clear(rows_.fresh.from(rows.begin), rows.size());
    add_values(Chunk<Plain<T>>{scratch_.v.data, offsets}, {0, tile.keys.size()}, rows);
  }

  static_assert(kQueryTile <= 64);
  static u64 bits_of(Span rows) { return ~u64{} >> (64 - rows.size()) << rows.begin; }

  /// Calls use(chunk, its span in the tile, KV head, rows) for the KV heads of the `shown` rows.
  /// A chunk's heads follow one another, as they usually do in memory. Channels that are not
  /// adjacent, or not whole vectors, are packed first.
  template <class Use>
  void stream(const View& view, int columns, Span keys, u64 shown, Use use) const {
    const bool in_place = view.column_stride == 1 && columns % kLanes<T> == 0;
    const Matrix<T> room = scratch_.staging;
    i64 offsets[kSlots];
    for (int i = 0; i < kSlots; ++i) {
      offsets[i] = in_place ? slots_[i].page * view.batch_stride + slots_[i].index * view.row_stride
                            : i % kChunk * room.stride;
    }
    const int group = problem_.group();
    const Span kv_heads = rules::tiles_of(task_.heads, group);
    for (int i = 0; i * kChunk < keys.size(); ++i) {
      const Span chunk = part_in(keys, chunk_of(keys, i, kChunk));
      for (int kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
        const Span rows = rows_of(rules::tile_span(kv_head, group));
        if ((shown & bits_of(rows)) == 0) continue;
        if (in_place) {
          with_format<T>(problem_.kv_dtype, [&]<class Format>(Format) {
            const auto* data = view.row<typename Format::Element>(0, 0, kv_head);
            use(Chunk<Format>{data, offsets + chunk.begin}, chunk, kv_head, rows);
          });
        } else {
          pack_keys(tile_of(kv_head * group, shifted(chunk, keys.begin)), view, columns, room);
          clear(room.from(chunk.size()), kChunk - chunk.size());
          use(Chunk<Plain<T>>{room.data, offsets}, chunk, kv_head, rows);
        }
      }
    }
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
    T* scores = rows_.scores[row];
    const int vectors = ceil_div(keys, kLanes<T>);
    for (int key = keys; key < vectors * kLanes<T>; ++key) scores[key] = -kInfinity<T>;
    const T old_max = rows_.max[row];
    Vec<T> tops = splat(old_max);
    for (int i = 0; i < vectors; ++i) tops = larger(tops, load(scores + i * kLanes<T>));
    T max = old_max;
    for (int lane = 0; lane < kLanes<T>; ++lane) max = larger(max, tops[lane]);
    const Vec<T> shift = shift_of<T>(splat(max));
    Vec<T> sum{};
    const auto exponent = [&](int i) { return load(scores + i * kLanes<T>) - shift; };
    for_each_exp<T>(vectors, exponent, [&](int i, Vec<T> weight) {
      store(scores + i * kLanes<T>, weight);
      sum += weight;
    });
    const Vec<T> rescale = exp_nonpositive<T>(old_max - shift);
    scratch_.rescale[row] = rescale[0];
    rows_.max[row] = max;
    store(rows_.sums[row], mul_add(load(rows_.sums[row]), rescale, sum));
  }

  /// Options work on scratch.scores_t, which has a column for each query.
  template <class Change>
  void in_columns(Span rows, int keys, Change change) const {
    to_columns(rows_.scores, rows, keys, scratch_.scores_t);
    change();
    transpose(scratch_.scores_t, keys, rows.size(), scratch_.staging);
    copy(scratch_.staging, rows.size(), keys, rows_.scores.from(rows.begin));
  }

  void to_columns(Matrix<T> from, Span rows, int columns, Matrix<T> to) const {
    copy(from.from(rows.begin), rows.size(), columns, scratch_.staging);
    transpose_queries(scratch_.staging, rows.size(), columns, to);
  }

  const ForwardCall& call_;
  const Problem& problem_;
  const ForwardTask& task_;
  const ForwardScratch<T>& scratch_;
  const DecodeRows<T> rows_;
  TileDropout<T>& dropout_;
  Span seen_;
  rules::Slot slots_[kSlots];
};

}  // namespace ioattn::cpu::IOATTN_ISA
