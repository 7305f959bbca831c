// Random calls that a Model allows, on tensors with no memory behind them, for the mock driver.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <random>

#include "ioattn/ioattn.h"

namespace ioattn::cuda {

/// Makes a call on the workspace at the given address.
struct MakeCall {
  template <class... Arguments>
  void operator()(void* workspace, const Arguments&... arguments) const {
    const Plan made = plan(arguments...);
    made.run({workspace, made.workspace_size()});
  }
};

/// Hands each call's arguments to an `Action`.
template <class Action = MakeCall>
class ModelCalls {
 public:
  /// Draws the model too. Only addresses show that a cache is latent.
  explicit ModelCalls(unsigned seed, bool has_addresses = true)
      : random_(seed), has_addresses_(has_addresses) {
    Model& m = model_;
    m.device = Device::cuda();
    m.dtype = pick({DType::bfloat16, DType::bfloat16, DType::float16, DType::float32});
    m.dim = pick({3, 24, 64, 64, 64, 100, 128, 128, 192, 256, 512});
    if (m.dtype != DType::float32 && one_in(8)) m.dim = kMaxKeyDim;
    if (one_in(4) || m.dim > kMaxHeadDim) m.v_dim = pick({20, 64, 128, 320, 512});
    if (one_in(2)) m.cache_dtype = DType::float8_e4m3;
    if (one_in(3)) m.bias = pick({m.dtype, DType::float32});
    for (bool* option : {&m.window, &m.mask, &m.block_mask, &m.alibi, &m.softcap, &m.dropout,
                         &m.allow_tf32, &m.deterministic, &m.unaligned, &m.lse_rest}) {
      *option = one_in(5);
    }
    m.fp8_inputs = m.dtype != DType::float32 && one_in(3);
    m.allow_fp8 = one_in(3);
    m.sinks = one_in(3);
    m.training = !one_in(3);
    m.max_scores = one_in(5);
    if (one_in(3)) m.score_mod = draw_score_mod();
    if (m.score_mod.given()) m.learned = {one_in(2)};
    if (one_in(3)) m.mask_mod = draw_mask_mod();
  }

  [[nodiscard]] const Model& model() const { return model_; }

  void call() {
    draw_sizes();
    if (one_in(10)) return join();
    one_in(3) ? decode() : attend();
  }

  /// Asks for weights or derivatives along a direction, whose kernels a warm-up does not promise.
  void inspect() {
    draw_sizes();
    const Options o = options_without_cache();
    if (model_.dim <= kMaxHeadDim && one_in(2)) return differentiate(o);
    const Dims shape =
        packed_ ? Dims{heads_, queries_, keys_} : Dims{batch_, heads_, queries_, keys_};
    const WeightsTensors w = {per_query(model_.dim), per_key(model_.dim, true),
                              tensor(model_.dtype, shape)};
    make(w, o);
  }

 private:
  using Size = std::int64_t;

  void draw_sizes() {
    packed_ = one_in(3);
    batch_ = pick({0, 1, 1, 2, 7, packed_ ? 500 : 64});
    kv_heads_ = pick({0, 1, 1, 2, 2, 8});
    heads_ = kv_heads_ * pick({1, 4, 7});
    queries_ = length();
    keys_ = one_in(2) ? queries_ : length();
  }

  bool one_in(int count) { return random_() % count == 0; }
  bool uses(bool listed) { return listed && one_in(2); }
  Size length() { return pick({0, 1, 1, 5, 16, 30, 49, 140, 200, 256, 1001, 4096, 40000}); }
  [[nodiscard]] int v_dim() const { return model_.v_dim.value_or(model_.dim); }

  template <class T>
  T pick(std::initializer_list<T> values) {
    return values.begin()[random_() % values.size()];
  }

  void* fresh_address() { return reinterpret_cast<void*>(address_ += std::uintptr_t{1} << 44); }

  Tensor tensor(DType dtype, const Dims& shape, bool any_layout = true) {
    Tensor made = {fresh_address(), dtype, shape, {}, model_.device};
    if (!any_layout || !one_in(3)) return made;
    made.data = static_cast<char*>(made.data) + pick({0, 1}) * size_of(dtype);
    made.strides = shape;
    Size stride = pick({1, 1, 2});
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      made.strides[axis] = stride;
      stride *= shape[axis] + 1;
    }
    return made;
  }

  Tensor rows(Size length, Size heads, Size dim, bool any_layout = true) {
    const Dims shape = packed_ ? Dims{length, heads, dim} : Dims{batch_, length, heads, dim};
    return tensor(model_.dtype, shape, any_layout);
  }
  Tensor per_query(Size dim) { return rows(queries_, heads_, dim); }
  Tensor per_key(Size dim, bool any_layout) { return rows(keys_, kv_heads_, dim, any_layout); }
  Tensor statistic() {
    return tensor(DType::float32,
                  packed_ ? Dims{heads_, queries_} : Dims{batch_, heads_, queries_});
  }
  Tensor integers(const Dims& shape) { return tensor(pick({DType::int32, DType::int64}), shape); }
  Tensor per_head() { return tensor(pick({model_.dtype, DType::float32}), {heads_}); }
  Tensor per_score(DType dtype) {
    const auto either = [&](Size full) { return one_in(3) ? 1 : full; };
    return tensor(dtype, {either(batch_), either(heads_), either(queries_), either(keys_)});
  }

  template <class... Arguments>
  void make(const Arguments&... arguments) {
    Action{}(fresh_address(), arguments...);
  }

  Function draw_score_mod() {
    const Tensor table = tensor(model_.dtype, {8, 1 + length()});
    return score_function([&](const Value& s, const Value&, const Value& h, const Value& i,
                              const Value& j) { return s + at(table, {h, i - j}) * length(); });
  }

  /// It is a window alone in all calls of a model, or in none.
  Function draw_mask_mod() {
    const Tensor documents = tensor(DType::int32, {1 + length()});
    return mask_function([&](const Value&, const Value&, const Value& i, const Value& j) {
      const Value window = i - j <= length();
      return model_.dim == 64 ? window : window && at(documents, {i}) == at(documents, {j});
    });
  }

  Options options() {
    const Model& m = model_;
    Options o = {.causal = one_in(2),
                 .anchor = pick({Anchor::end(), Anchor::start(), Anchor::at(100)}),
                 .deterministic = uses(m.deterministic),
                 .allow_tf32 = uses(m.allow_tf32)};
    if (packed_) o.cu_seqlens_q = integers({batch_ + 1});
    if (uses(m.window)) o.window.left = length();
    if (one_in(4)) o.window.right = length();
    if (uses(m.mask)) o.mask = per_score(DType::boolean);
    if (uses(m.bias.has_value())) o.bias = per_score(*m.bias);
    if (uses(m.alibi)) o.alibi_slopes = per_head();
    if (uses(m.softcap)) o.softcap = 30;
    if (uses(m.sinks)) o.sinks = per_head();
    if (uses(m.dropout)) {
      o.dropout_p = pick({0.1, 1.0});
      o.dropout_seed = tensor(DType::int64, {2});
    }
    if (uses(m.block_mask)) {
      const BlockLayout layout = {
          tensor(DType::boolean, {(queries_ + 127) / 128, (keys_ + 127) / 128})};
      o.block_mask = prepare(layout, {fresh_address(), prepared_size(layout)});
    }
    if (uses(m.score_mod.given())) o.score_mod = draw_score_mod();
    if (uses(m.mask_mod.given())) o.mask_mod = draw_mask_mod();
    if (uses(o.mask_mod.given() && o.block_mask.layout.blocks.given())) {
      o.full_blocks = o.block_mask;
      const Dims blocks = {batch_, heads_, (queries_ + 127) / 128, (keys_ + 127) / 128};
      make(ClassifyTensors{.any = tensor(DType::boolean, blocks),
                           .all = tensor(DType::boolean, blocks),
                           .queries = queries_,
                           .keys = keys_},
           o.mask_mod);
    }
    return o;
  }

  Options options_without_cache() {
    Options o = options();
    if (packed_) o.cu_seqlens_k = integers({batch_ + 1});
    if (!packed_ && one_in(3)) o.kv_lengths = integers({batch_});
    if (o.anchor == Anchor()) o.anchor = Anchor::length();
    return o;
  }

  void attend() {
    const Model& m = model_;
    Options o = options_without_cache();
    const bool any_layout = m.unaligned || (!packed_ && queries_ >= 200);
    const bool trains = uses(m.training);
    ForwardTensors f = {per_query(m.dim), per_key(m.dim, any_layout), per_key(v_dim(), any_layout),
                        per_query(v_dim())};
    if (trains || one_in(2)) f.lse = statistic();
    const bool needs_rest = trains && (o.bias.given() || m.dtype == DType::float32);
    if (f.lse.given() && uses(needs_rest || m.lse_rest)) f.lse_rest = statistic();
    if (uses(m.max_scores)) f.max_scores = statistic();
    o.allow_fp8 = !trains && uses(m.allow_fp8);
    if (!trains && uses(m.fp8_inputs)) f.q.dtype = f.k.dtype = f.v.dtype = DType::float8_e4m3;
    make(f, o);
    if (!trains) return;

    BackwardTensors b = {f.q,
                         f.k,
                         f.v,
                         f.out,
                         f.lse,
                         per_query(v_dim()),
                         statistic(),
                         per_query(m.dim),
                         per_key(m.dim, true),
                         per_key(v_dim(), true),
                         f.lse_rest};
    if (uses(o.bias.given())) b.dbias = tensor(o.bias.dtype, o.bias.shape);
    if (uses(o.sinks.given())) b.dsinks = tensor(o.sinks.dtype, o.sinks.shape);
    std::array<Tensor, 1> dcaptured;
    if (o.score_mod.given() && m.learned[0] && !o.deterministic) {
      dcaptured[0] = tensor(m.dtype, o.score_mod.tensors[0].shape, false);
      b.dcaptured = dcaptured;
    }
    make(b, o);
  }

  void differentiate(const Options& o) {
    const auto like = [&](const ConstTensor& x) {
      return uses(x.given()) ? tensor(x.dtype, x.shape) : Tensor{};
    };
    const auto direction = [&] {
      return Tangents{per_query(model_.dim),
                      per_key(model_.dim, true),
                      per_key(v_dim(), true),
                      like(o.bias),
                      like(o.sinks),
                      per_query(v_dim()),
                      statistic()};
    };
    const Tangents at = direction();
    TangentTensors t = {
        at.q, at.k, at.v, at.out, at.lse, {}, direction(), {}, per_query(v_dim()), statistic()};
    if (one_in(2)) t.then_along = direction();
    make(t, o);
    BackwardTensors b = {at.q,
                         at.k,
                         at.v,
                         at.out,
                         at.lse,
                         per_query(v_dim()),
                         statistic(),
                         per_query(model_.dim),
                         per_key(model_.dim, true),
                         per_key(v_dim(), true)};
    b.dbias = like(o.bias);
    b.dsinks = like(o.sinks);
    b.along = direction();
    make(b, o);
  }

  void decode() {
    const Model& m = model_;
    const bool paged = one_in(2);
    const Size page = pick({1, 16, 256});
    if (paged) keys_ = keys_ / page * page;
    Options o = options();
    o.batch_invariant = one_in(2);
    const DType stored = pick({m.dtype, m.cache_dtype.value_or(m.dtype)});
    const auto cache = [&](Size dim) {
      return tensor(stored, {paged ? 100 : batch_, paged ? page : keys_, kv_heads_, dim},
                    m.unaligned);
    };
    CacheTensors c = {per_query(m.dim), cache(m.dim), cache(v_dim()), integers({batch_}),
                      per_query(v_dim())};
    if (one_in(2)) c.lse = statistic();
    if (paged) c.page_table = integers({batch_, keys_ / page});
    if (one_in(2)) {
      c.new_k = rows(queries_, kv_heads_, m.dim);
      c.new_v = rows(queries_, kv_heads_, v_dim());
      if (stored != m.dtype) c.k_scale = c.v_scale = tensor(DType::float32, {1});
      const auto angles = [&] { return tensor(DType::float32, {keys_ + 1, m.dim / 2}); };
      if (one_in(2)) c.rotary = {angles(), angles(), one_in(2)};
    }
    if (has_addresses_ && v_dim() <= m.dim && one_in(2)) share_latent(c);
    if (uses(m.fp8_inputs) && !c.new_k.given())
      c.q.dtype = c.k_cache.dtype = c.v_cache.dtype = DType::float8_e4m3;
    make(c, o);
  }

  /// Makes the values the first channels of the keys.
  void share_latent(CacheTensors& c) const {
    if (c.k_cache.strides.empty()) {
      const Dims& shape = c.k_cache.shape;
      c.k_cache.strides = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1};
    }
    c.v_cache = c.k_cache;
    c.v_cache.shape[3] = v_dim();
    c.new_v = c.v_scale = {};
    c.rotary = {};
  }

  void join() {
    const std::array<ConstTensor, 2> outs = {per_query(v_dim()), per_query(v_dim())};
    const std::array<ConstTensor, 2> lses = {statistic(), statistic()};
    const MergeTensors f = {outs, lses, per_query(v_dim()), statistic()};
    make(f);
    if (!model_.training) return;
    const std::array douts = {per_query(v_dim()), per_query(v_dim())};
    const std::array dlses = {statistic(), statistic()};
    const MergeBackwardTensors b = {outs, lses, per_query(v_dim()), statistic(), douts, dlses};
    make(b);
  }

  std::mt19937 random_;
  bool has_addresses_;
  Model model_;
  std::uintptr_t address_ = 0;
  bool packed_ = false;
  Size batch_ = 0, heads_ = 0, kv_heads_ = 0, queries_ = 0, keys_ = 0;
};

}  // namespace ioattn::cuda
