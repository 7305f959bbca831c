#include "support/cache.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <utility>

namespace ioattn::testing {
namespace {

/// Where a sequence lies among the queries, and in the cache.
struct Tenant {
  int batch, first_query, queries;
  int row, start, length, added;

  [[nodiscard]] bool idle() const { return length < 0; }
  [[nodiscard]] int end() const { return idle() ? 0 : length + added; }
  [[nodiscard]] int keys() const { return std::max(end() - start, 0); }
};

Tenant tenant_of(const CacheInputs& in, int s) {
  const auto entry = [&](const Integers& values, int otherwise) {
    return values.empty() ? otherwise
                          : static_cast<int>(std::clamp<std::int64_t>(values[s], -1, 1 << 30));
  };
  const int first = entry(in.cu_seqlens_q, 0);
  const int queries =
      in.packed() ? static_cast<int>(in.cu_seqlens_q[s + 1]) - first : in.q.shape[1];
  return {.batch = in.packed() ? 0 : s,
          .first_query = first,
          .queries = queries,
          .row = entry(in.rows, s),
          .start = entry(in.starts, 0),
          .length = entry(in.lengths, 0),
          .added = !in.new_k     ? 0
                   : in.packed() ? queries
                                 : in.new_k->shape[1]};
}

std::vector<Tenant> tenants_of(const CacheInputs& in) {
  std::vector<Tenant> tenants(in.lengths.size());
  for (int s = 0; s < std::ssize(tenants); ++s) tenants[s] = tenant_of(in, s);
  return tenants;
}

/// The indices on a cache's first two axes.
std::pair<int, int> slot_of(const CacheInputs& in, int row, int position) {
  if (!in.page_table) return {row, position};
  const int size = in.k.shape[1];
  return {static_cast<int>((*in.page_table)(0, row, 0, position / size)), position % size};
}

/// The first and the last page stay unused, so that a clamped page id meets NaN.
int deal_pages(const std::vector<Tenant>& tenants, int page_size, int prefix, Array& table) {
  // A page is known by its owner and its entry, and has the rows that name it. Nobody owns the
  // pages of the prefix.
  std::map<std::pair<int, int>, std::vector<int>> used;
  for (const Tenant& t : tenants) {
    const int first = std::min(t.start, std::max(t.length, 0));
    for (int p = 0; p < t.end(); ++p) {
      const bool shared = p - p % page_size < prefix;
      if (shared || p >= first) used[{shared ? -1 : t.row, p / page_size}].push_back(t.row);
    }
  }
  std::vector<int> ids(used.size());
  std::iota(ids.begin(), ids.end(), 1);
  std::shuffle(ids.begin(), ids.end(), std::mt19937(11));
  const int pages = static_cast<int>(ids.size()) + 2;
  const int garbage[] = {-1, 2'000'000'000, pages, -2'000'000'000, 0};
  for (std::size_t n = 0; n < table.values.size(); ++n) table.values[n] = garbage[n % 5];
  auto id = ids.begin();
  for (const auto& [page, rows] : used) {
    for (const int row : rows) table(0, row, 0, page.second) = *id;
    ++id;
  }
  return pages;
}

void fill_tokens(Array& array, const Tenant& t, int count, DType dtype, unsigned seed) {
  const Array part = random_array({1, count, array.shape[2], array.shape[3]}, dtype, seed);
  for_each_index(part.shape, [&](int, int i, int h, int c) {
    array(t.batch, t.first_query + i, h, c) = part(0, i, h, c);
  });
}

void fill_slots(const CacheInputs& in, Array& cache, const Tenant& t, unsigned seed) {
  const Shape shape = {1, std::max(t.length - t.start, 0), cache.shape[2], cache.shape[3]};
  const Array part = random_array(shape, in.cache_dtype, seed);
  for_each_index(shape, [&](int, int j, int h, int c) {
    const auto [page, index] = slot_of(in, t.row, t.start + j);
    cache(page, index, h, c) = part(0, j, h, c);
  });
}

/// The two terms whose sum is a turned channel.
std::pair<double, double> turned_terms(const Angles& angles, int position, const Array& tokens,
                                       Shape at) {
  const auto [b, i, h, c] = at;
  const int pairs = angles.cos.shape[3];
  if (c >= 2 * pairs) return {tokens(b, i, h, c), 0};
  const int pair = angles.interleaved ? c / 2 : c % pairs;
  const int first = angles.interleaved ? 2 * pair : pair;
  const double x = tokens(b, i, h, first);
  const double y = tokens(b, i, h, first + (angles.interleaved ? 1 : pairs));
  const double cos = angles.cos(0, position, 0, pair);
  const double sin = angles.sin(0, position, 0, pair);
  return c == first ? std::pair{x * cos, -y * sin} : std::pair{x * sin, y * cos};
}

double scale_at(const CacheInputs& in, const std::vector<double>& scales, int s, int head) {
  if (in.own_scales) return scales[s * in.k.shape[2] + head];
  return scales.empty() ? 1 : scales[head % scales.size()];
}

void expect_same_values(const char* name, const Array& actual, const Array& expected) {
  int wrong = 0;
  for_each_index(expected.shape, [&](auto... at) {
    const double a = actual(at...);
    const double e = expected(at...);
    if (a == e || (std::isnan(a) && std::isnan(e)) || wrong++ > 0) return;
    ADD_FAILURE() << name << " has " << a << " for " << e << " at " << to_string(Dims{at...});
  });
  EXPECT_EQ(wrong, 0) << "wrong values in " << name;
}

/// A new value is rounded once. If it is turned or scaled first, the accumulator's own error may
/// take it across a tie.
void expect_appended(const CacheInputs& in, bool keys, const Array& actual, int faulty) {
  Array expected = keys ? in.k : in.v;
  const std::optional<Array>& tokens = keys ? in.new_k : in.new_v;
  const double epsilon = epsilon_of(accumulator_of(in.cache_dtype));
  for (int s = 0; tokens && s < std::ssize(in.lengths); ++s) {
    const Tenant t = tenant_of(in, s);
    if (t.idle() || s == faulty) continue;
    const Shape shape = {1, t.added, actual.shape[2], actual.shape[3]};
    for_each_index(shape, [&](int, int i, int h, int c) {
      const Shape at = {t.batch, t.first_query + i, h, c};
      const auto [x, y] = keys && in.rotary ? turned_terms(*in.rotary, t.length + i, *tokens, at)
                                            : std::pair{(*tokens)(at[0], at[1], h, c), 0.0};
      const double scale = scale_at(in, keys ? in.k_scale : in.v_scale, s, h);
      const bool exact = (y == 0 && scale == 1 && x == round_to(in.dtype, x)) || std::isinf(x);
      const double error = exact ? 0 : 2 * epsilon * (std::abs(x) + std::abs(y));
      const auto stored = [&](double value) { return round_to(in.cache_dtype, value / scale); };
      const double sum = x + y;
      const auto [page, index] = slot_of(in, t.row, t.length + i);
      const double found = actual(page, index, h, c);
      const bool near = stored(sum - error) <= found && found <= stored(sum + error);
      expected(page, index, h, c) = near ? found : stored(sum);
    });
  }
  expect_same_values(keys ? "k_cache" : "v_cache", actual, expected);
}

/// What has no page is NaN.
Array gathered(const CacheInputs& in, int s, const Array& cache,
               const std::vector<double>& scales) {
  const Tenant t = tenant_of(in, s);
  Array keys({1, t.keys(), cache.shape[2], cache.shape[3]}, kNan);
  for_each_index({1, t.keys(), cache.shape[2], 1}, [&](int, int j, int h, int) {
    const auto [page, index] = slot_of(in, t.row, t.start + j);
    if (page < 0 || page >= cache.shape[0]) return;
    const double scale = scale_at(in, scales, s, h);
    for (int c = 0; c < cache.shape[3]; ++c) keys(0, j, h, c) = cache(page, index, h, c) * scale;
  });
  return keys;
}

Array turned_queries(const CacheInputs& in, const Tenant& t, const Array& q) {
  const bool advance = !in.rotary->same_query_position;
  Array turned(q.shape);
  for_each_index(q.shape, [&](int b, int i, int h, int c) {
    const auto [x, y] = turned_terms(*in.rotary, t.length + (advance ? i : 0), q, {b, i, h, c});
    turned(b, i, h, c) = x + y;
  });
  return turned;
}

/// What both the mask and the draft mask show to sequence `s`.
Operand mask_with_drafts(const CacheInputs& in, int s) {
  const Tenant t = tenant_of(in, s);
  const Operand drafts = {.values = *in.draft_mask};
  Array visible({1, t.queries, in.q.shape[2], t.keys()});
  for_each_index(visible.shape, [&](int, int i, int h, int j) {
    const int draft = t.queries - (t.keys() - j);
    const bool shown = draft < 0 || drafts(s, i, 0, draft) != 0;
    visible(0, i, h, j) = shown && (!in.mask || (*in.mask)(s, i, h, j) != 0) ? 1 : 0;
  });
  return {.values = visible, .dtype = DType::boolean};
}

/// A plain call for sequence `s`, after empty ones that leave it its number.
Inputs plain_call(const CacheInputs& in, int s, const CacheResults& actual) {
  const Tenant t = tenant_of(in, s);
  Inputs alone = {.dtype = in.dtype,
                  .options = in.options,
                  .q = queries_of(in, in.q, s),
                  .k = gathered(in, s, actual.k, in.k_scale),
                  .v = gathered(in, s, actual.v, in.v_scale),
                  .dout = Array({1, t.queries, in.q.shape[2], in.v.shape[3]}),
                  .dropout_seed = in.dropout_seed,
                  .cu_seqlens_q = Integers(s + 1),
                  .cu_seqlens_k = Integers(s + 1),
                  .blocks = in.blocks,
                  .mask = in.draft_mask ? mask_with_drafts(in, s) : in.mask,
                  .bias = in.bias,
                  .slopes = in.slopes,
                  .sinks = in.sinks,
                  .wants_gradients = false};
  alone.cu_seqlens_q.push_back(t.queries);
  alone.cu_seqlens_k.push_back(t.keys());
  if (in.rotary) alone.q = turned_queries(in, t, alone.q);
  return alone;
}

void expect_constant(const Array& out, const Array& lse, double out_value, double lse_value) {
  expect_same_values("out", out, Array(out.shape, out_value));
  expect_same_values("lse", lse, Array(lse.shape, lse_value));
}

void expect_attended(const CacheInputs& in, int s, const CacheResults& actual, bool faulty) {
  const Array out = queries_of(in, actual.out, s);
  const Array lse = queries_of(in, actual.lse, s);
  if (faulty) return expect_constant(out, lse, kNan, kNan);
  if (in.lengths[s] < 0) return expect_constant(out, lse, 0, -kInfinity);
  Inputs alone = plain_call(in, s, actual);
  const Results exact = exact_attention(alone);
  // A framework would hold the turned queries in their dtype.
  for (double& x : alone.q.values) x = round_to(in.dtype, x);
  const Results plain = plain_attention(alone, in.dtype);
  expect_within_rule("out", out, exact.out, plain.out, in.dtype, 2);
  expect_accurate_lse(lse, exact.lse, plain.lse, in.rotary ? exact_attention(alone).lse : exact.lse,
                      in.dtype);
  int stray = 0;
  for_each_index(out.shape, [&](int b, int i, int h, int c) {
    stray += exact.lse(b, i, h, 0) == -kInfinity && out(b, i, h, c) != 0;
  });
  EXPECT_EQ(stray, 0) << "values for queries that see no key";
}

}  // namespace

CacheInputs cache_inputs(DType dtype, const CacheSizes& s, const Options& options) {
  CacheInputs in;
  in.dtype = dtype;
  in.options = options;
  in.cache_dtype = s.float8 ? DType::float8_e4m3 : dtype;
  if (s.float8 && s.new_tokens) in.k_scale = in.v_scale = {1};
  in.lengths = s.lengths;
  in.rows = s.rows;
  in.starts = s.starts;
  in.shared_prefix = s.shared_prefix;
  if (!s.packed.empty()) in.cu_seqlens_q = {s.before};
  for (const std::int64_t n : s.packed) in.cu_seqlens_q.push_back(in.cu_seqlens_q.back() + n);
  const int batch = in.packed() ? 1 : static_cast<int>(s.lengths.size());
  const int queries = in.packed() ? static_cast<int>(in.cu_seqlens_q.back()) + s.after : s.queries;
  in.q = Array({batch, queries, s.heads, s.dim}, kNan);
  if (s.new_tokens) {
    // Those that must not be appended are finite, so that they would show among the NaN.
    const int tokens = in.packed() ? queries : *s.new_tokens;
    in.new_k = Array({batch, tokens, s.kv_heads, s.dim}, 1);
    in.new_v = Array({batch, tokens, s.kv_heads, s.v_dim}, 1);
  }

  const std::vector<Tenant> tenants = tenants_of(in);
  int rows = 0;
  int slots = s.spare;
  for (const Tenant& t : tenants) {
    rows = std::max(rows, t.row + 1);
    slots = std::max(slots, t.end() + s.spare);
  }
  if (s.page_size > 0) {
    in.page_table = Array({1, rows, 1, (slots + s.page_size - 1) / s.page_size});
    rows = deal_pages(tenants, s.page_size, s.shared_prefix, *in.page_table);
    slots = s.page_size;
  }
  in.k = Array({rows, slots, s.kv_heads, s.dim}, kNan);
  in.v = Array({rows, slots, s.kv_heads, s.v_dim}, kNan);

  for (std::size_t n = 0; n < tenants.size(); ++n) {
    const Tenant& t = tenants[n];
    if (t.idle()) continue;
    const auto seed = 5 * static_cast<unsigned>(s.seeds.empty() ? n : s.seeds[n]);
    fill_tokens(in.q, t, t.queries, dtype, seed);
    fill_slots(in, in.k, t, seed + 1);
    fill_slots(in, in.v, t, seed + 2);
    if (!s.new_tokens) continue;
    fill_tokens(*in.new_k, t, t.added, dtype, seed + 3);
    fill_tokens(*in.new_v, t, t.added, dtype, seed + 4);
  }
  return in;
}

void add_rotary(CacheInputs& inputs, int pairs, bool interleaved, DType dtype) {
  int positions = 1;
  for (const Tenant& t : tenants_of(inputs)) {
    if (!t.idle()) positions = std::max(positions, t.length + std::max(t.added, t.queries));
  }
  const Array table({1, positions, 1, pairs});
  Angles angles = {.cos = table, .sin = table, .dtype = dtype, .interleaved = interleaved};
  for_each_index(table.shape, [&](int, int position, int, int pair) {
    // Every pair turns far with each position, unlike a model's last ones.
    const double angle = (position + 1) * (1 + 1.0 / (pair + 1));
    angles.cos(0, position, 0, pair) = round_to(dtype, std::cos(angle));
    angles.sin(0, position, 0, pair) = round_to(dtype, std::sin(angle));
  });
  inputs.rotary = angles;
}

void add_random_drafts(CacheInputs& inputs) {
  int most = 1;
  for (const Tenant& t : tenants_of(inputs)) most = std::max(most, t.queries);
  Array marks =
      random_array({static_cast<int>(inputs.lengths.size()), most, 1, most}, DType::float32, 7);
  for (double& mark : marks.values) mark = mark > 0 ? 1 : 0;
  inputs.draft_mask = marks;
}

void add_own_scales(CacheInputs& inputs) {
  inputs.own_scales = true;
  inputs.k_scale = inputs.v_scale = std::vector<double>(inputs.lengths.size() * inputs.k.shape[2]);
  for (int n = 0; n < std::ssize(inputs.k_scale); ++n) {
    inputs.k_scale[n] = 0.375 + 0.125 * (n % 7);
    inputs.v_scale[n] = 2.25 - 0.25 * (n % 5);
  }
}

void add_operands(CacheInputs& inputs, const std::function<void(Inputs&)>& add) {
  Integers queries, keys;
  for (const Tenant& t : tenants_of(inputs)) {
    queries.push_back(t.queries);
    keys.push_back(t.keys());
  }
  Inputs like = packed_inputs(inputs.dtype, {.heads = inputs.q.shape[2], .dim = 0}, queries, keys);
  add(like);
  like = with_unused_nan(like);
  inputs.blocks = like.blocks;
  for (const auto operand : {&Inputs::mask, &Inputs::bias, &Inputs::slopes, &Inputs::sinks}) {
    inputs.*operand = like.*operand;
  }
}

CacheBuffers::CacheBuffers(const CacheInputs& in, Device device)
    : options(in, device, in.layout),
      out_(Array({in.q.shape[0], in.q.shape[1], in.q.shape[2], in.v.shape[3]}, kNan), in.dtype,
           device, in.layout),
      lse_(Array({in.q.shape[0], in.q.shape[1], in.q.shape[2], 1}, kNan), accumulator_of(in.dtype),
           device, statistic_layout(in.layout)),
      k_(in.k, in.cache_dtype, device, in.cache_layout),
      v_(in.v, in.cache_dtype, device, in.cache_layout) {
  const auto kept = [&](const Array& values, DType dtype) -> const Buffer& {
    return inputs_.emplace_back(values, dtype, device, in.layout);
  };
  const auto rows = [&](const Buffer& buffer) {
    return in.packed() ? buffer.tensor({1, 2, 3}) : buffer.tensor();
  };
  const auto vector_of = [&](const auto& values, DType dtype) {
    Array array({1, static_cast<int>(values.size()), 1, 1});
    array.values.assign(values.begin(), values.end());
    return kept(array, dtype).tensor({1});
  };
  tensors = {.q = rows(kept(in.q, in.dtype)),
             .k_cache = k_.tensor(),
             .v_cache = v_.tensor(),
             .cache_lengths = vector_of(in.lengths, in.index_dtype),
             .out = rows(out_),
             .lse = in.packed() ? lse_.tensor({2, 1}) : lse_.statistic()};
  if (in.new_k) tensors.new_k = rows(kept(*in.new_k, in.dtype));
  if (in.new_v) tensors.new_v = rows(kept(*in.new_v, in.dtype));
  if (in.page_table) tensors.page_table = kept(*in.page_table, in.index_dtype).tensor({1, 3});
  if (!in.rows.empty()) tensors.cache_rows = vector_of(in.rows, in.index_dtype);
  if (!in.starts.empty()) tensors.cache_starts = vector_of(in.starts, in.index_dtype);
  const auto scales_of = [&](const std::vector<double>& values) {
    if (!in.own_scales) return vector_of(values, DType::float32);
    Array array({1, static_cast<int>(in.lengths.size()), 1, in.k.shape[2]});
    array.values = values;
    return kept(array, DType::float32).tensor({1, 3});
  };
  if (!in.k_scale.empty()) tensors.k_scale = scales_of(in.k_scale);
  if (!in.v_scale.empty()) tensors.v_scale = scales_of(in.v_scale);
  if (in.draft_mask) tensors.draft_mask = kept(*in.draft_mask, DType::boolean).tensor({0, 1, 3});
  if (in.prefix_is_tensor) {
    const Array length({1, 1, 1, 1}, static_cast<double>(in.shared_prefix));
    tensors.shared_prefix_tensor = kept(length, in.index_dtype).tensor({});
  } else {
    tensors.shared_prefix = in.shared_prefix;
  }
  if (!in.rotary) return;
  tensors.rotary = {.cos = kept(in.rotary->cos, in.rotary->dtype).tensor({1, 3}),
                    .sin = kept(in.rotary->sin, in.rotary->dtype).tensor({1, 3}),
                    .interleaved = in.rotary->interleaved,
                    .same_query_position = in.rotary->same_query_position};
}

CacheResults CacheBuffers::run() const {
  const GuardedWorkspace workspace(workspace_size(tensors, options), tensors.q.device);
  forward_with_cache(tensors, options, workspace.get());
  workspace.expect_guards_intact();
  return read();
}

CacheResults CacheBuffers::read() const {
  return {.out = out_.read(), .lse = lse_.read(), .k = k_.read(), .v = v_.read()};
}

Array queries_of(const CacheInputs& inputs, const Array& array, int sequence) {
  const Tenant t = tenant_of(inputs, sequence);
  Array part({1, t.queries, array.shape[2], array.shape[3]});
  for_each_index(part.shape, [&](int, int i, int h, int c) {
    part(0, i, h, c) = array(t.batch, t.first_query + i, h, c);
  });
  return part;
}

void expect_served(const CacheInputs& inputs, const CacheResults& actual, int faulty) {
  expect_appended(inputs, true, actual.k, faulty);
  expect_appended(inputs, false, actual.v, faulty);
  for (int s = 0; s < std::ssize(inputs.lengths); ++s) {
    SCOPED_TRACE(::testing::Message() << "sequence " << s << " of length " << inputs.lengths[s]);
    expect_attended(inputs, s, actual, s == faulty);
  }
  if (!inputs.packed()) return;
  SCOPED_TRACE("tokens in no sequence");
  for (const auto& [begin, end] : {std::pair<int, int>{0, inputs.cu_seqlens_q.front()},
                                   {inputs.cu_seqlens_q.back(), inputs.q.shape[1]}}) {
    expect_constant(actual.out.rows(begin, end), actual.lse.rows(begin, end), 0, -kInfinity);
  }
}

void expect_nothing_written(const CacheInputs& inputs, const CacheResults& actual) {
  expect_constant(actual.out, actual.lse, kNan, kNan);
  expect_same_values("k_cache", actual.k, inputs.k);
  expect_same_values("v_cache", actual.v, inputs.v);
}

CacheInputs CacheTest::inputs_of(CacheSizes sizes, const Options& options) {
  if (!on_gpu()) sizes.dim = sizes.v_dim = 16;
  return cache_inputs(dtype(), sizes, options);
}

void CacheTest::check(const CacheSizes& s, const Options& options) {
  SCOPED_TRACE(::testing::Message()
               << s.queries << " queries, " << s.new_tokens.value_or(0) << " new tokens, "
               << s.heads << " heads on " << s.kv_heads << ", pages of " << s.page_size
               << (s.packed.empty() ? "" : ", packed") << (options.causal ? ", causal" : ""));
  check(inputs_of(s, options));
}

}  // namespace ioattn::testing
