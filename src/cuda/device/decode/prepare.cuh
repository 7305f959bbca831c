// What precedes decoding. The first block lists the jobs. In the others, each warp takes one head
// of a token at a time: it appends a key or a value, or rotates and aligns a query.
#pragma once

#include "cuda/device/decode/jobs.cuh"
#include "cuda/device/numbers.cuh"
#include "cuda/device/packing.cuh"
#include "rules/float8.h"

namespace ioattn::cuda::decode {

template <Element kElement>
class TokenCopies {
 public:
  IOATTN_DEVICE explicit TokenCopies(const PrepareParams& p) : p_(p) {}

  IOATTN_DEVICE void append(const Elements& from, const Elements& cache,
                            const rules::Broadcast& scales, const rules::Rotary& rotary) const {
    for_each_head(from.size, [&](const rules::CachedSequence& sequence, Index at) {
      const int position = sequence.appended.begin + at.row - sequence.first_query;
      const auto [page, index] = p_.cache.slot(sequence.row, position);
      if (page < 0) return;
      const float scale = scale_of_head(scales, at.head);
      for (int c = ptx::lane(); c < from.size.column; c += 32) {
        const float x = turned(from, at, c, rotary, position);
        void* to = cache.at({page, index, at.head, c});
        if (p_.eight_bits) {
          *static_cast<unsigned char*>(to) = rules::to_float8(x / scale);
        } else {
          store_number<kElement>(x, to);
        }
      }
    });
  }

  IOATTN_DEVICE void stage_queries() const {
    const rules::Rotary& rotary = p_.cache.rotary;
    for_each_head(p_.staged_q.size, [&](const rules::CachedSequence& sequence, Index at) {
      const int position =
          rotary.position_of_query(sequence.appended.begin, at.row - sequence.first_query);
      for (int c = ptx::lane(); c < p_.staged_q.size.column; c += 32) {
        const float x = c < p_.q.size.column ? turned(p_.q, at, c, rotary, position) : 0;
        store_number<kElement>(x, p_.staged_q.at({at.batch, at.row, at.head, c}));
      }
    });
  }

 private:
  /// Of the sequences that attend.
  template <class Visit>
  IOATTN_DEVICE void for_each_head(Index size, Visit visit) const {
    constexpr int kWarps = kUtilityThreads / 32;
    const int heads = size.batch * size.row * size.head;
    const int first = static_cast<int>((blockIdx.x - 1) * kWarps + threadIdx.x / 32);
    for (int i = first; i < heads; i += static_cast<int>(gridDim.x - 1) * kWarps) {
      const int token = i / size.head;
      const Index at = {.batch = token / size.row, .row = token % size.row, .head = i % size.head};
      const int number = p_.sequences.packed() ? p_.sequences.holder_of(at.row) : at.batch;
      const rules::CachedSequence sequence = p_.cache.sequence(p_.sequences, number);
      if (!sequence.outside) visit(sequence, at);
    }
  }

  static IOATTN_DEVICE float turned(const Elements& tokens, const Index& at, int column,
                                    const rules::Rotary& rotary, int position) {
    return rotary.turned(
        position, column,
        [&](int c) { return load_number<kElement>(tokens.at({at.batch, at.row, at.head, c})); },
        [](const rules::Broadcast& table, i64 index) { return number_at<kElement>(table, index); });
  }

  const PrepareParams& p_;
};

template <Element kElement>
IOATTN_DEVICE void prepare_decoding(const PrepareParams& p) {
  ptx::await_earlier_kernel();
  ptx::admit_next_kernel();
  const bool valid = !p.sequences.packed() || offsets_in_order(p.sequences);
  if (blockIdx.x == 0 && p.jobs != nullptr) list_jobs(p, valid);
  if (blockIdx.x == 0 || !valid) return;
  const TokenCopies<kElement> copies(p);
  copies.append(p.new_k, p.k, p.k_scale, p.cache.rotary);
  copies.append(p.new_v, p.v, p.v_scale, {});
  copies.stage_queries();
}

}  // namespace ioattn::cuda::decode
