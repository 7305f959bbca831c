// The kernel that runs before decoding. The first block lists the work tiles. In the others, each
// warp takes one head of a token at a time: it appends a key or a value, or rotates and aligns a
// query.
#pragma once

#include "cuda/common/numbers.cuh"
#include "cuda/common/packing.cuh"
#include "cuda/decode/work_list.cuh"
#include "rules/float8.h"

namespace ioattn::cuda::decode {

/// Copies one head of one token.
template <Element kElement>
class TokenCopy {
 public:
  IOATTN_DEVICE TokenCopy(const PrepareParams& p, const rules::Sequences& sequences,
                          const Elements& tokens, u32 index)
      : p_(p), tokens_(tokens) {
    const Index& size = tokens.size;
    const auto number = static_cast<int>(index);
    const int token = number / size.head;
    at_ = {.batch = token / size.row, .row = token % size.row, .head = number % size.head};
    const rules::Integers& offsets = sequences.query_offsets;
    sequence_ = p.cache.sequence(
        sequences, sequences.packed() ? sequences.holder_of(at_.row, offsets) : at_.batch);
  }

  IOATTN_DEVICE void append(const Elements& cache, const rules::Broadcast& scales,
                            const rules::Rotary& rotary) const {
    if (sequence_.outside) return;
    const int position = sequence_.appended.begin + at_.row - sequence_.first_query;
    const auto [page, index] = p_.cache.slot(sequence_.row, position);
    const float scale =
        p_.tokens_have_8_bits ? 1 : scale_of_head(scales, sequence_.number, at_.head);
    const bool has_page = page >= 0;
    copy(rotary, position, cache, {page, index, at_.head, 0}, [&](float x, void* to) {
      if (has_page && p_.eight_bits) *static_cast<unsigned char*>(to) = rules::to_float8(x / scale);
      if (has_page && !p_.eight_bits) store_number<kElement>(x, to);
    });
  }

  IOATTN_DEVICE void stage_query() const {
    if (sequence_.outside) return;
    const rules::Rotary& rotary = p_.cache.rotary;
    const int position =
        rotary.position_of_query(sequence_.appended.begin, at_.row - sequence_.first_query);
    copy(rotary, position, p_.staged_q, at_,
         [](float x, void* to) { store_number<kElement>(x, to); });
  }

 private:
  /// Calls store(value, address) for each column of `tensor`, with zeros for those the token lacks.
  template <class Store>
  IOATTN_DEVICE void copy(const rules::Rotary& rotary, int position, const Elements& tensor,
                          const Index& row, Store store) const {
    constexpr int kAtOnce = 4;
    const auto* from = static_cast<const char*>(tokens_.at(at_));
    auto* to = static_cast<char*>(tensor.at(row));
    const auto channel = [&](int c) {
      const char* number = from + c * tokens_.column_stride;
      return p_.tokens_have_8_bits ? rules::from_float8(*number) : load_number<kElement>(number);
    };
    const auto angle = [](const rules::Broadcast& table, i64 i) {
      return number_at<kElement>(table, i);
    };
    IOATTN_NO_UNROLL for (int first = ptx::lane(); first < tensor.size.column;
                          first += 32 * kAtOnce) {
      float values[kAtOnce];
      IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i)
        values[i] =
            rotary.turned(position, min(first + 32 * i, tokens_.size.column - 1), channel, angle);
      IOATTN_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const int c = first + 32 * i;
        if (c < tensor.size.column)
          store(c < tokens_.size.column ? values[i] : 0, to + c * tensor.column_stride);
      }
    }
  }

  const PrepareParams& p_;
  const Elements& tokens_;
  Index at_;
  rules::CachedSequence sequence_;
};

template <Element kElement>
IOATTN_DEVICE void prepare_decoding(const PrepareParams& p) {
  constexpr u32 kWarps = kPrepareDecodingThreads / 32;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const rules::Sequences sequences =
      p.sequences.packed() ? served_sequences(p.sequences) : p.sequences;
  if (blockIdx.x == 0 && p.work_tiles != nullptr) WorkLister(p, sequences).run();
  if (blockIdx.x == 0) return;
  const u32 keys = p.new_heads;
  for (u32 i = (blockIdx.x - 1) * kWarps + threadIdx.x / 32; i < p.copies();
       i += (gridDim.x - 1) * kWarps) {
    if (i < keys) {
      TokenCopy<kElement>(p, sequences, p.new_k, i).append(p.k, p.k_scale, p.cache.rotary);
    } else if (i < 2 * keys) {
      TokenCopy<kElement>(p, sequences, p.new_v, i - keys).append(p.v, p.v_scale, {});
    } else {
      TokenCopy<kElement>(p, sequences, p.q, i - 2 * keys).stage_query();
    }
  }
}

}  // namespace ioattn::cuda::decode
