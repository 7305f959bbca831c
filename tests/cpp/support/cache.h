// Makes, runs and judges calls with a KV cache.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "support/harness.h"

namespace ioattn::testing {

struct CacheSizes {
  Integers lengths;
  int queries = 1;
  std::optional<int> new_tokens = queries;  ///< Without a value, there is no new_k.
  Integers packed;  ///< If given, each sequence's count of queries, and of any new tokens.
  int before = 0;   ///< Packed tokens in no sequence.
  int after = 0;
  int heads = 4;
  int kv_heads = 2;
  int dim = 64;
  int v_dim = dim;
  int page_size = 0;
  int spare = 3;  ///< The capacity beyond the longest sequence, before it is rounded up to pages.
  Integers rows, starts;
  Integers seeds;  ///< Of each sequence's values. By default, its number.
  bool float8 = false;
  /// The pages that hold so many first positions are shared. Without pages, `rows` must agree.
  int shared_prefix = 0;
};

struct Angles {
  Array cos, sin;  ///< (1, positions, 1, pairs)
  DType dtype = DType::float32;
  bool interleaved = false;
  bool same_query_position = false;
};

/// `k` and `v` are the caches before the call.
struct CacheInputs : Inputs {
  DType cache_dtype = DType::float32;
  Integers lengths, rows, starts;
  std::optional<Array> new_k, new_v;
  std::optional<Array> page_table;  ///< (1, rows, 1, pages in a row)
  std::optional<Angles> rotary;
  std::vector<double> k_scale, v_scale;  ///< None, one, or one for each KV head.
  bool own_scales = false;  ///< Each sequence then has one of both scales for each KV head.
  std::optional<Array>
      draft_mask;  ///< (sequences, queries, 1, queries), where any extent may be 1.
  std::int64_t shared_prefix = 0;
  bool prefix_is_tensor = false;
  Layout cache_layout;
  Layout layout;  ///< Of the other tensors.
};

/// Slots that no sequence has hold NaN, as do the queries of no sequence or of an idle one. Pages
/// are in no order, and unused entries of their table hold garbage.
CacheInputs cache_inputs(DType dtype, const CacheSizes& sizes, const Options& options = {});

/// With tables that just reach the last new token or query.
void add_rotary(CacheInputs& inputs, int pairs, bool interleaved, DType dtype);

/// One that just covers the longest sequence, and shows each draft with an even chance.
void add_random_drafts(CacheInputs& inputs);

/// Different ones for each sequence and KV head.
void add_own_scales(CacheInputs& inputs);

/// `add` gives masks and the like to packed inputs of the same lengths, from which they are taken.
void add_operands(CacheInputs& inputs, const std::function<void(Inputs&)>& add);

struct CacheResults {
  Array out, lse, k, v;
};

/// One call's tensors on a device. The outputs start as NaN.
class CacheBuffers {
 public:
  CacheBuffers(const CacheInputs& inputs, Device device);

  /// With a guarded workspace of just the size that the call asks for.
  [[nodiscard]] CacheResults run() const;
  [[nodiscard]] CacheResults read() const;

  DeviceOptions options;
  CacheTensors tensors;

 private:
  Buffer out_, lse_, k_, v_;
  std::vector<Buffer> inputs_;
};

/// One sequence's rows of q, out or lse, with a batch of one.
Array queries_of(const CacheInputs& inputs, const Array& array, int sequence);

/// The caches hold the new tokens and are otherwise unchanged, and each sequence keeps to the
/// accuracy rule on the keys that they hold. The `faulty` one has written nothing, and has NaN.
void expect_served(const CacheInputs& inputs, const CacheResults& actual, int faulty = -1);

void expect_nothing_written(const CacheInputs& inputs, const CacheResults& actual);

/// The GPU keeps to one head dim, which saves compiles, and the CPU to a smaller one.
class CacheTest : public BackendTest {
 protected:
  static CacheInputs inputs_of(CacheSizes sizes, const Options& options = {});
  static CacheResults run(const CacheInputs& in) { return CacheBuffers(in, device()).run(); }
  static void check(const CacheInputs& inputs) { expect_served(inputs, run(inputs)); }
  static void check(const CacheSizes& sizes, const Options& options = {});
};

}  // namespace ioattn::testing
