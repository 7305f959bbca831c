// The two kernels that bring 16-bit inputs to 8 bits for allow_fp8, as in SageAttention2 (Zhang et
// al., 2025). Q and K become int8, which is far finer than e4m3, and V becomes e4m3. Each query has
// a scale, and so has each tile of keys and of values.
//
// The keys first lose their mean, which in real models dwarfs their differences. Any vector would
// leave the softmax as it is, so the mean is taken over a sample. Each query keeps its product with
// it, for the LSE and for the options that change scores.
//
// A key that no query sees enters no mean and no scale, and nor does a row with an extreme number.
// Such a query gets a scale of NaN, and such a key or value a value of NaN.
#pragma once

#include "cuda/common/extremes.cuh"
#include "cuda/common/fragment.cuh"
#include "cuda/common/shown.cuh"
#include "cuda/ptx/sync.cuh"
#include "cuda/sm90/params.h"
#include "rules/float8.h"

namespace ioattn::cuda::sm90 {

/// A block holds 128 rows of `kWidth`. A thread has eight adjacent numbers of each of its rows.
template <Element kElement, int kWidth>
class BlockRows {
 public:
  static constexpr int kLanes = kWidth / 8;
  static constexpr int kAtOnce = kUtilityThreads / kLanes;
  static constexpr int kCount = kFloat8Keys / kAtOnce;

  u32 extreme = 0;  ///< It has a bit for each of the thread's rows that is extreme.

  static IOATTN_DEVICE int row(int i) {
    return static_cast<int>(threadIdx.x / kLanes) + i * kAtOnce;
  }
  static IOATTN_DEVICE int column() { return static_cast<int>(threadIdx.x % kLanes * 8); }

  /// Returns a bit for each of the thread's rows that passes the test.
  template <class Test>
  static IOATTN_DEVICE u32 select(Test test) {
    u32 found = 0;
    IOATTN_NO_UNROLL for (int i = 0; i < kCount; ++i)
      found |= test(row(i)) ? 1U << i : 0;
    return found;
  }

  /// Loads the `wanted` rows, which lie `stride` apart from `first` on. The others are zeros.
  IOATTN_DEVICE BlockRows(const char* first, i64 stride, int bytes, u32 wanted) {
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
      vecs_[i] = {};
      if ((wanted >> i & 1) != 0 && 2 * column() < bytes)
        ptx::load_read_only(first + row(i) * stride + 2 * column(), vecs_[i].words);
    }
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
      extreme |= MagnitudeTest::extreme(kElement).finds(vecs_[i]) ? 1U << i : 0;
    IOATTN_UNROLL for (int lanes = 1; lanes < kLanes; lanes *= 2)
      extreme |= ptx::shuffle_xor(extreme, lanes);
    used_ = wanted & ~extreme;
  }

  [[nodiscard]] IOATTN_DEVICE bool is_extreme(int i) const { return (extreme >> i & 1) != 0; }
  [[nodiscard]] IOATTN_DEVICE bool is_used(int i) const { return (used_ >> i & 1) != 0; }
  [[nodiscard]] IOATTN_DEVICE float at(int i, int c) const {
    return vecs_[i].template at<kElement>(c);
  }

  /// Returns the thread's largest magnitude in a row, less `mean`.
  [[nodiscard]] IOATTN_DEVICE float largest(int i, const float (&mean)[8]) const {
    float found = kLeast;
    IOATTN_UNROLL for (int c = 0; c < 8; ++c)
      found = ptx::max(found, ptx::abs(at(i, c) - mean[c]));
    return is_used(i) ? found : kLeast;
  }

  /// The whole block calls this.
  [[nodiscard]] IOATTN_DEVICE float largest(const float (&mean)[8]) const {
    __shared__ float of_warps[kUtilityThreads / 32];
    const auto larger = [](float a, float b) { return ptx::max(a, b); };
    float found = kLeast;
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i)
      found = ptx::max(found, largest(i, mean));
    found = among_lanes<32>(found, larger);
    ptx::sync_block();
    of_warps[threadIdx.x / 32] = found;
    ptx::sync_block();
    return among_lanes<kUtilityThreads / 32>(of_warps[threadIdx.x % (kUtilityThreads / 32)],
                                             larger);
  }

  [[nodiscard]] IOATTN_DEVICE u64 as_int8(int i, const float (&mean)[8], float factor) const {
    // Beside this, a float's last byte is a whole number in two's complement.
    const auto bits = [&](int c) {
      return ptx::to_bits(ptx::fma(at(i, c) - mean[c], factor, 0x1.8p23F));
    };
    const auto two = [&](int c) { return ptx::permute_bytes(bits(c), bits(c + 1), 0x40); };
    const auto four = [&](int c) { return ptx::permute_bytes(two(c), two(c + 2), 0x5410); };
    return is_used(i) ? four(0) | u64{four(4)} << 32 : 0;
  }

  [[nodiscard]] IOATTN_DEVICE u64 as_float8(int i, float factor) const {
    const auto x = [&](int c) { return at(i, c) * factor; };
    return ptx::pack_float8(x(0), x(1), x(2), x(3)) | u64{ptx::pack_float8(x(4), x(5), x(6), x(7))}
                                                          << 32;
  }

  /// Stores bytes(i) for the thread's rows below `rows`.
  template <class Bytes>
  static IOATTN_DEVICE void store(const InputRows& tensor, i64 offset, int rows, Bytes bytes) {
    char* first = tensor.rows.data + offset + column();
    IOATTN_UNROLL for (int i = 0; i < kCount; ++i) {
      const u64 eight = bytes(i);
      if (row(i) < rows && column() < tensor.bytes)
        *reinterpret_cast<u64*>(first + row(i) * tensor.rows.row_stride) = eight;
    }
  }

 private:
  static constexpr float kLeast = 1e-30F;

  Vec16B vecs_[kCount];
  u32 used_;
};

IOATTN_DEVICE rules::Span keys_in_sight(const rules::Sequence& sequence) {
  return sequence.visibility.keys_of_any({0, sequence.visibility.queries});
}

IOATTN_DEVICE bool is_seen(const QuantiseParams& p, const rules::Sequence& sequence, int key) {
  return keys_in_sight(sequence).contains(key) &&
         (!p.mask.on() || mask_shows(p.mask, {sequence.number, 0, 0, key}));
}

/// A block takes one KV head of a sequence.
template <Element kElement, int kWidth>
IOATTN_DEVICE void average_keys(const QuantiseParams& p) {
  using Block = BlockRows<kElement, kWidth>;
  __shared__ float sums[Block::kAtOnce][kWidth + 1];
  const int number = static_cast<int>(blockIdx.x) / p.key_tiles.heads;
  const int kv_head = static_cast<int>(blockIdx.x) % p.key_tiles.heads;
  const rules::Sequences all = p.sequences.first(p.served);
  if (number >= all.size()) return;
  const rules::Sequence sequence = all[number];
  const rules::Span keys = keys_in_sight(sequence);
  const int step = max(keys.size() / kFloat8Keys, 1) | 1;  // An even one could follow a pattern.
  const Rows& k = p.k.rows;
  const u32 sample =
      Block::select([&](int i) { return is_seen(p, sequence, keys.begin + i * step); });
  const Block rows(k.data + k.offset(sequence.batch, sequence.first_key + keys.begin, kv_head),
                   step * k.row_stride, p.k.bytes, sample);
  IOATTN_UNROLL for (int c = 0; c <= 8; ++c) {
    float sum = 0;
    IOATTN_UNROLL for (int i = 0; i < Block::kCount; ++i)
      sum += !rows.is_used(i) ? 0 : c < 8 ? rows.at(i, c) : 1;
    if (c < 8 || Block::column() == 0)
      sums[Block::row(0)][c < 8 ? Block::column() + c : kWidth] = sum;
  }
  ptx::sync_block();
  if (threadIdx.x >= kWidth) return;
  float sum = 0;
  float count = 0;
  for (const auto& row : sums) {
    sum += row[threadIdx.x];
    count += row[kWidth];
  }
  p.means[i64{blockIdx.x} * kWidth + threadIdx.x] = sum / max(count, 1.0F);
}

template <Element kElement, int kWidth>
class Quantiser {
 public:
  IOATTN_DEVICE Quantiser(const QuantiseParams& p, const rules::Tiling::Place& place, int kv_head)
      : p_(p), sequence_(place.sequence), head_(place.head), tile_(place.rank) {
    const i64 own =
        (i64{sequence_.number} * p.key_tiles.heads + kv_head) * kWidth + Block::column();
    IOATTN_UNROLL for (int c = 0; c < 8; ++c)
      mean_[c] = p.means[own + c];
  }

  IOATTN_DEVICE void take_queries() const {
    const int count = sequence_.visibility.queries - first();
    const Block q =
        load(p_.q, sequence_.first_query, Block::select([&](int i) { return i < count; }));
    Block::store(p_.q8, offset(p_.q8, sequence_.first_query), count, [&](int i) {
      float shift = 0;
      IOATTN_UNROLL for (int c = 0; c < 8; ++c)
        shift = ptx::fma(q.at(i, c), mean_[c], shift);
      shift = among_lanes<Block::kLanes>(shift, [](float a, float b) { return a + b; });
      const float scale = among_lanes<Block::kLanes>(
                              q.largest(i, {}), [](float a, float b) { return ptx::max(a, b); }) *
                          (1 / kLargestInt8);
      if (Block::column() == 0 && Block::row(i) < count) {
        p_.scales.of_row(sequence_, first() + Block::row(i), head_) = {
            q.is_extreme(i) ? ptx::nan() : scale, shift};
      }
      return q.as_int8(i, {}, ptx::reciprocal(scale));
    });
  }

  IOATTN_DEVICE void take_keys_and_values() const {
    const int count = sequence_.visibility.keys - first();
    // Tokens outside the sequences have no scales of their own, and would overwrite others.
    if (count <= 0) return;
    const u32 wanted = Block::select([&](int i) { return is_seen(p_, sequence_, first() + i); });
    const Block k = load(p_.k, sequence_.first_key, wanted);
    const float k_scale = k.largest(mean_) * (1 / kLargestInt8);
    Block::store(p_.k8, offset(p_.k8, sequence_.first_key), count,
                 [&](int i) { return k.as_int8(i, mean_, ptx::reciprocal(k_scale)); });
    const Block v = load(p_.v, sequence_.first_key, wanted);
    const float v_scale = v.largest({}) * (1 / rules::kLargestFloat8);
    Block::store(p_.v8, offset(p_.v8, sequence_.first_key), count, [&](int i) {
      return k.is_extreme(i) || v.is_extreme(i) ? ~u64{0}
                                                : v.as_float8(i, ptx::reciprocal(v_scale));
    });
    if (threadIdx.x == 0) p_.scales.of_tile(sequence_, head_, tile_) = {k_scale, v_scale};
  }

 private:
  using Block = BlockRows<kElement, kWidth>;
  static constexpr float kLargestInt8 = 127;

  [[nodiscard]] IOATTN_DEVICE int first() const { return tile_ * kFloat8Keys; }

  /// Locates the tile in a tensor in which the sequence starts at `start`.
  [[nodiscard]] IOATTN_DEVICE i64 offset(const InputRows& tensor, int start) const {
    return tensor.rows.offset(sequence_.batch, start + first(), head_);
  }

  [[nodiscard]] IOATTN_DEVICE Block load(const InputRows& tensor, int start, u32 wanted) const {
    return {tensor.rows.data + offset(tensor, start), tensor.rows.row_stride, tensor.bytes, wanted};
  }

  const QuantiseParams& p_;
  rules::Sequence sequence_;
  int head_;
  int tile_;
  float mean_[8];
};

/// A block takes one tile of keys and values, or of queries.
template <Element kElement, int kWidth>
IOATTN_DEVICE void quantise(const QuantiseParams& p) {
  ptx::pdl_launch_dependents();
  const int index = static_cast<int>(blockIdx.x);
  const int key_tiles = p.key_tiles.order.size();
  const bool of_keys = index < key_tiles;
  const rules::Tiling::Place place = of_keys ? p.key_tiles.at(p.sequences, index)
                                             : p.query_tiles.at(p.sequences, index - key_tiles);
  if (place.rank < 0) return;
  const Quantiser<kElement, kWidth> quantiser(p, place,
                                              of_keys ? place.head : place.head / p.group);
  of_keys ? quantiser.take_keys_and_values() : quantiser.take_queries();
}

}  // namespace ioattn::cuda::sm90
