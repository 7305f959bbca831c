// Validates the shapes, dtypes and devices of a call with a cache.
#include <stdexcept>

#include "api/broadcast.h"
#include "api/cache_values.h"
#include "api/options.h"
#include "api/queries.h"
#include "api/validate.h"

namespace ioattn {
namespace {

void expect_both(const char* name, const ConstTensor& tensor, const char* other_name,
                 const ConstTensor& other) {
  if (tensor.given() == other.given()) return;
  throw std::invalid_argument(std::string(tensor.given() ? other_name : name) + " is missing; " +
                              (tensor.given() ? name : other_name) + " needs it");
}

class CacheInputs : public Queries {
 public:
  CacheInputs(const CacheTensors& tensors, const Options& options)
      : Queries(tensors.q, options.cu_seqlens_q.given(), &tensors.out),
        tensors_(tensors),
        k_("k_cache", tensors.k_cache, cache_axes()),
        v_("v_cache", tensors.v_cache, cache_axes()) {
    take_caches();
    if (tensors.page_table.given()) take_page_table();
    take_options(options);
    take_sequences();
    problem.q_scale = take_scale("q_scale", tensors.q_scale, "q", tensors.q.dtype);
    problem.k_scale = scale("k_scale", tensors.k_scale);
    if (problem.latent && tensors.new_k.given()) expect_keys_alone();
    const bool shares_scale = problem.latent && !tensors.v_scale.given();
    problem.v_scale = shares_scale ? problem.k_scale : scale("v_scale", tensors.v_scale);
    take_rotary();
    if (tensors.draft_mask.given()) take_draft_mask();
    take_shared_prefix();
  }

  CacheCall call() {
    CacheCall call;
    const bool appends = tensors_.new_k.given();
    if (!(problem.latent && appends)) expect_both("new_k", tensors_.new_k, "new_v", tensors_.new_v);
    if (appends) {
      const int tokens = rows("new_k", tensors_.new_k).extent(Axis::row, "length");
      problem.cache.new_tokens = packed ? problem.queries : tokens;
      call.new_k = read(new_rows("new_k", tensors_.new_k, problem.dim));
      call.new_v =
          problem.latent ? call.new_k : read(new_rows("new_v", tensors_.new_v, problem.v_dim));
    }
    call.problem = problem;
    call.q = q.view();
    call.k = appends ? write(k_) : read(k_);
    call.v = appends && !problem.latent ? write(v_) : read(v_);
    call.out = write(per_query("out", tensors_.out, problem.v_dim));
    if (tensors_.lse.given()) call.lse = write(statistic("lse", tensors_.lse));
    call.problem.has_lse = tensors_.lse.given();
    call.problem.has_max_scores = tensors_.max_scores.given();
    if (tensors_.max_scores.given())
      call.max_scores = write(statistic("max_scores", tensors_.max_scores));
    return call;
  }

 private:
  [[nodiscard]] const Axes& cache_axes() const {
    return tensors_.page_table.given() ? axes::kPages : axes::kCache;
  }

  void take_caches() {
    Problem& p = problem;
    if (p.q_has_8_bits) k_.expect_dtype({DType::float8_e4m3});
    k_.expect_dtype({p.dtype, DType::float8_e4m3});
    p.kv_dtype = tensors_.k_cache.dtype;
    p.cache.on = true;
    p.cache.row_count = k_.extent(Axis::batch, "first axis");
    p.keys = k_.extent(Axis::row, "second axis");
    p.v_dim = v_.extent(Axis::column, "head dim", 1, kMaxHeadDim);
    take_heads(k_);
    k_.expect({p.cache.row_count, p.keys, p.kv_heads, p.dim}, p.kv_dtype, p.device);
    v_.expect({p.cache.row_count, p.keys, p.kv_heads, p.v_dim}, p.kv_dtype, p.device, "k_cache");
    // Empty caches have no memory to tell by.
    problem.latent = v_.empty() ? !tensors_.new_v.given() : is_latent(k_, v_);
  }

  /// An append to a latent cache stores each token once, so nothing may set its value apart.
  void expect_keys_alone() const {
    const auto refuse = [](const std::string& name, const char* remedy) {
      throw std::invalid_argument(
          name + " is given, but v_cache is a view of k_cache's first channels; " + remedy);
    };
    if (tensors_.new_v.given())
      refuse("new_v", "pass new_k alone for a latent cache, or give v_cache memory of its own");
    if (tensors_.v_scale.given()) refuse("v_scale", "k_scale serves both");
    if (tensors_.rotary.cos.given())
      refuse("rotary", "it would turn the values, so turn q and new_k before the call");
  }

  void take_page_table() {
    const Argument table("page_table", tensors_.page_table, axes::kPageTable);
    table.expect_device(problem.device);
    table.expect_dtype({DType::int32, DType::int64});
    const View view = read(table);
    rules::Cache& cache = problem.cache;
    cache.pages = {view.data, view.column_stride, table.tensor().dtype == DType::int64};
    cache.table_stride = view.batch_stride;
    cache.page_count = cache.row_count;
    cache.page_size = k_.extent(Axis::row, "page size", 1);
    cache.row_count = table.extent(Axis::batch, "row count");
    const i64 capacity = i64{table.extent(Axis::column, "pages in a row")} * cache.page_size;
    problem.keys = static_cast<int>(min<i64>(capacity, rules::kMaxLength));
  }

  void take_sequences() {
    rules::Cache& cache = problem.cache;
    const int count = problem.sequences.count;
    const auto each = [&](const char* name, const ConstTensor& tensor) {
      return integers(name, tensor, problem.device, count, "one for each sequence");
    };
    cache.lengths = each("cache_lengths", tensors_.cache_lengths);
    if (tensors_.cache_starts.given()) cache.starts = each("cache_starts", tensors_.cache_starts);
    if (tensors_.cache_rows.given()) {
      cache.rows = each("cache_rows", tensors_.cache_rows);
    } else if (cache.row_count < count) {
      throw std::invalid_argument(std::string(cache.paged() ? "page_table" : "k_cache") + " has " +
                                  std::to_string(cache.row_count) +
                                  " rows; without cache_rows it needs one for each of " +
                                  std::to_string(count) + " sequences");
    }
  }

  rules::Broadcast scale(const char* name, const ConstTensor& tensor) {
    const bool quantises = tensors_.new_k.given() && problem.kv_dtype != problem.q_dtype();
    if (quantises && !tensor.given()) {
      throw std::invalid_argument(
          std::string(name) + " is missing; an append to a cache of float8_e4m3 needs " +
          (problem.latent ? "it" : "k_scale and v_scale") +
          ", since it"
          " cuts off values beyond 448 times the scale. Pass scales of 1 to store values as they"
          " are");
    }
    return take_scale(name, tensor, "k_cache", problem.kv_dtype);
  }

  void take_draft_mask() {
    const Argument mask("draft_mask", tensors_.draft_mask, axes::kDrafts);
    mask.expect_device(problem.device);
    mask.expect_dtype({DType::boolean});
    expect_broadcast(mask, Axis::batch, "batch size", problem.sequences.count);
    if (!packed) {
      expect_broadcast(mask, Axis::row, "query count", problem.queries);
      expect_broadcast(mask, Axis::column, "draft count", problem.queries);
    } else if (mask.empty() && problem.sequences.count > 0 && problem.queries > 0) {
      mask.reject_shape(
          "its last two axes must each be 1 or more, and if more, cover the longest sequence");
    }
    read(mask);
    problem.cache.draft_mask = broadcast_of(mask);
  }

  void take_shared_prefix() {
    const i64 length = tensors_.shared_prefix;
    expect_prefix_length(length);
    problem.cache.shared_prefix = static_cast<int>(min<i64>(length, problem.keys));
    const ConstTensor& tensor = tensors_.shared_prefix_tensor;
    if (!tensor.given()) return;
    const Argument prefix("shared_prefix", tensor, axes::kScalar);
    if (length != 0) prefix.reject("is given both as a number and as a tensor; give one");
    prefix.expect_device(problem.device);
    prefix.expect_dtype({DType::int32, DType::int64});
    read(prefix);
    problem.cache.shared_prefix_tensor = {.data = tensor.data,
                                          .wide = tensor.dtype == DType::int64};
  }

  void take_rotary() {
    const Rotary& given = tensors_.rotary;
    expect_both("rotary.cos", given.cos, "rotary.sin", given.sin);
    if (!given.cos.given()) return;
    if (!tensors_.new_k.given()) throw std::invalid_argument("new_k is missing; rotary needs it");
    if (problem.q_has_8_bits) {
      throw std::invalid_argument(
          "rotary is given, but q has dtype float8_e4m3; turn q and new_k before you round them");
    }
    const Argument cos("rotary.cos", given.cos, axes::kAngles);
    const Argument sin("rotary.sin", given.sin, axes::kAngles);
    expect_numbers(cos, problem);
    const int positions = cos.extent(Axis::row, "positions", 1);
    const int pairs = cos.extent(Axis::column, "pairs of channels", 1, problem.dim / 2);
    cos.expect_device(problem.device);
    sin.expect({1, positions, 1, pairs}, given.cos.dtype, problem.device, "rotary.cos");
    read(cos);
    read(sin);
    problem.cache.rotary = {.cos = broadcast_of(cos),
                            .sin = broadcast_of(sin),
                            .interleaved = given.interleaved,
                            .queries_advance = !given.same_query_position};
  }

  [[nodiscard]] Argument new_rows(const char* name, const ConstTensor& tensor, int columns) const {
    const Problem& p = problem;
    const Argument argument = rows(name, tensor);
    argument.expect({p.batch, p.cache.new_tokens, p.kv_heads, columns}, p.q_dtype(), p.device);
    return argument;
  }

  const CacheTensors& tensors_;
  Argument k_, v_;
};

}  // namespace

CacheCall validate(const CacheTensors& tensors, const Options& options) {
  return CacheInputs(tensors, options).call();
}

}  // namespace ioattn
