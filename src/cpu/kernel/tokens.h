// What a call with a cache does to its new tokens: the rotary embedding, and the append.
#pragma once

#include "cpu/kernel/broadcast.h"
#include "cpu/kernel/pairs.h"

namespace ioattn::cpu::IOATTN_ISA {

/// One head of one token. T depends on the dtype alone, so a cache's bits never depend on the call.
template <class T>
class Token {
 public:
  explicit Token(const Slice& from) : columns_(from.columns) { pack(from, Matrix<T>{channels_}); }

  IOATTN_OUTLINE void turn(const Problem& problem, int position) {
    rules::Rotary rotary = problem.cache.rotary;
    const Span pairs = {.begin = 0, .end = rotary.cos.columns};
    const auto packed = [&](const rules::Broadcast& table, T* to) {
      const Span row = rules::tile_span(position, 1);
      pack(slice_of(table, dtype_of(table, problem), 0, 0, row, pairs), Matrix<T>{to});
      return rules::Broadcast{.data = to, .column_stride = 1, .columns = pairs.end};
    };
    T cos[kMaxKeyDim / 2], sin[kMaxKeyDim / 2], given[kMaxKeyDim];
    rotary.cos = packed(rotary.cos, cos);
    rotary.sin = packed(rotary.sin, sin);
    std::memcpy(given, channels_, columns_ * sizeof(T));
    for (int c = 0; c < 2 * pairs.end; ++c) {
      channels_[c] = rotary.turned(
          position, c, [&](int i) { return given[i]; },
          [](const rules::Broadcast& table, i64 i) { return static_cast<T*>(table.data)[i]; });
    }
  }

  /// Only 8-bit numbers have a scale.
  IOATTN_OUTLINE void write(const Slice& to, float scale = 1) {
    if (to.dtype != DType::float8_e4m3) return unpack(Matrix<T>{channels_}, T{1}, to);
    auto* bytes = to.view.row<std::uint8_t>(to.batch, to.rows.begin, to.head);
    for (int c = 0; c < columns_; ++c) {
      bytes[c * to.view.column_stride] = rules::to_float8(static_cast<float>(channels_[c]) / scale);
    }
  }

 private:
  int columns_;
  T channels_[kMaxKeyDim];
};

/// Calls use(token) for row `i` of `rows`.
template <class Use>
void with_token(Slice rows, int i, Use use) {
  rows.rows = chunk_of(rows.rows, i, 1);
  if (size_of(rows.dtype) <= 2) return use(Token<float>(rows));
  use(Token<Wide>(rows));
}

/// Packs a tile's queries, turned and rounded to their dtype again if there is a rotary embedding.
template <class T>
void pack_queries(const ForwardCall& call, const rules::CachedSequence& sequence, const Tile& tile,
                  Matrix<T> to) {
  const Problem& problem = call.problem;
  const rules::Rotary& rotary = problem.cache.rotary;
  const Slice queries = tile.rows_of_q(call.q);
  if (!rotary.on() || sequence.outside) return pack(queries, to);
  alignas(double) std::byte rounded[kMaxKeyDim * sizeof(double)];
  const Slice row = {
      {.data = rounded, .column_stride = 1}, problem.dtype, 0, 0, {0, 1}, problem.dim};
  for (int i = 0; i < tile.queries.size(); ++i) {
    with_token(queries, i, [&](auto&& token) {
      token.turn(problem,
                 rotary.position_of_query(sequence.appended.begin, tile.queries.begin + i));
      token.write(row);
    });
    pack(row, to.from(i));
  }
}

/// Writes some of a sequence's new tokens to their slots.
inline void append(const CacheCall& call, const rules::CachedSequence& sequence, Span tokens) {
  const Problem& problem = call.problem;
  const Span rows = shifted(tokens, sequence.first_query);
  for (int i = 0; i < tokens.size(); ++i) {
    const int position = sequence.appended.begin + tokens.begin + i;
    const rules::Slot slot = problem.cache.slot(sequence.row, position);
    for (int head = 0; head < problem.kv_heads; ++head) {
      const auto move = [&](const View& from, const View& to, int columns, bool turns,
                            const rules::Broadcast& scales) {
        with_token(
            {from, problem.q_dtype(), sequence.batch, head, rows, columns}, i, [&](auto&& token) {
              if (turns) token.turn(problem, position);
              token.write(
                  {to, problem.kv_dtype, slot.page, head, rules::tile_span(slot.index, 1), columns},
                  problem.q_has_8_bits ? 1 : scale_of(scales, sequence.number, head));
            });
      };
      move(call.new_k, call.k, problem.dim, problem.cache.rotary.on(), problem.k_scale);
      move(call.new_v, call.v, problem.v_dim, false, problem.v_scale);
    }
  }
}

}  // namespace ioattn::cpu::IOATTN_ISA
