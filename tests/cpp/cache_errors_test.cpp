// The tensors and options that a call with a cache refuses.
#include <cmath>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "support/cache.h"

namespace ioattn::testing {
namespace {

class CacheValidation : public ::testing::Test {
 protected:
  static CacheInputs with_every_tensor() {
    CacheInputs in = cache_inputs(DType::float32, {.lengths = {5, 2},
                                                   .queries = 3,
                                                   .dim = 8,
                                                   .v_dim = 6,
                                                   .page_size = 4,
                                                   .rows = {1, 0},
                                                   .starts = {0, 0},
                                                   .float8 = true});
    in.k_scale = in.v_scale = {1, 2};
    add_rotary(in, 4, false, DType::float32);
    return in;
  }

  void expect_refused(const std::string& name, const std::string& detail) {
    expect_refusal([&] { forward_with_cache(t, options, workspace.get()); }, name, detail);
    expect_refusal([&] { workspace_size(t, options); }, name, detail);
    t = buffers.tensors;
    options = {};
  }

  /// Spoils each tensor in turn but q, which sets what the others must be.
  template <class Spoil>
  void expect_each_refused(const std::string& detail, Spoil spoil) {
    for (const auto& [name, tensor] : {std::pair{"k_cache", &t.k_cache},
                                       {"v_cache", &t.v_cache},
                                       {"out", &t.out},
                                       {"lse", &t.lse}}) {
      spoil(*tensor);
      expect_refused(name, detail);
    }
    for (const auto& [name, tensor] : {std::pair{"cache_lengths", &t.cache_lengths},
                                       {"new_k", &t.new_k},
                                       {"new_v", &t.new_v},
                                       {"page_table", &t.page_table},
                                       {"cache_rows", &t.cache_rows},
                                       {"cache_starts", &t.cache_starts},
                                       {"rotary.cos", &t.rotary.cos},
                                       {"rotary.sin", &t.rotary.sin},
                                       {"k_scale", &t.k_scale},
                                       {"v_scale", &t.v_scale}}) {
      spoil(*tensor);
      expect_refused(name, detail);
    }
  }

  void TearDown() override { expect_nothing_written(inputs, buffers.read()); }

  const CacheInputs inputs = with_every_tensor();
  const CacheBuffers buffers{inputs, Device::cpu()};
  CacheTensors t = buffers.tensors;
  Options options;
  const GuardedWorkspace workspace{workspace_size(t), Device::cpu()};
};

TEST_F(CacheValidation, EachTensor) {
  expect_each_refused("dtype bfloat16", [](auto& tensor) { tensor.dtype = DType::bfloat16; });
  expect_each_refused("cuda:1", [](auto& tensor) { tensor.device = Device::cuda(1); });
  expect_each_refused("it must have", [](auto& tensor) { tensor.shape = {1, 1, 1, 1, 1}; });
  expect_each_refused("strides", [](auto& tensor) { tensor.strides = {1, 1, 1, 1, 1}; });
  expect_each_refused("null", [](auto& tensor) { tensor.data = nullptr; });
}

TEST_F(CacheValidation, MissingTensors) {
  t.cache_lengths = {};
  expect_refused("cache_lengths", "it must have 1 axis");
  t.new_k = t.new_v = {};
  expect_refused("new_k", "is missing; rotary needs it");
  t.new_k = {};
  t.rotary = {};
  expect_refused("new_k", "is missing; new_v needs it");
  t.new_v = {};
  expect_refused("new_v", "is missing; new_k needs it");
  t.rotary.cos = {};
  expect_refused("rotary.cos", "is missing; rotary.sin needs it");
  t.rotary.sin = {};
  expect_refused("rotary.sin", "is missing; rotary.cos needs it");
}

TEST_F(CacheValidation, Caches) {
  t.k_cache.dtype = DType::float16;
  expect_refused("k_cache", "it must be float32 or float8_e4m3");
  t.v_cache.dtype = DType::float32;
  expect_refused("v_cache", "to suit k_cache it must be float8_e4m3");
  t.q.dtype = DType::float8_e4m3;
  expect_refused("out", "it must be float16 or bfloat16");
  t.k_cache.shape[2] = 3;
  expect_refused("k_cache", "has 3 heads; that must divide q's 4");
  t.k_cache.shape[3] = 7;
  expect_refused("k_cache", "(pages, page size, heads, dim) must be (6, 4, 2, 8)");
  t.v_cache.shape[1] = 3;
  expect_refused("v_cache", "must be (6, 4, 2, 6)");
  t.v_cache.shape[3] = 513;
  expect_refused("v_cache", "its head dim must be from 1 to 512");
  t.k_cache.shape[1] = t.v_cache.shape[1] = 0;
  expect_refused("k_cache", "its page size must be from 1");
}

TEST_F(CacheValidation, OneEntryForEachSequence) {
  for (const auto& [name, tensor] : {std::pair{"cache_lengths", &t.cache_lengths},
                                     {"cache_rows", &t.cache_rows},
                                     {"cache_starts", &t.cache_starts}}) {
    tensor->shape = {1};
    expect_refused(name, "it must be (2), one for each sequence");
  }
  t.cache_rows = {};
  t.page_table.shape[0] = 1;
  expect_refused("page_table", "has 1 rows; without cache_rows it needs one for each of 2");
  t.cache_rows = t.page_table = {};
  t.k_cache.shape[0] = t.v_cache.shape[0] = 1;
  expect_refused("k_cache", "has 1 rows; without cache_rows it needs one for each of 2");
}

TEST_F(CacheValidation, NewTokensAndResults) {
  t.new_k.shape[2] = 4;
  expect_refused("new_k", "must be (2, 3, 2, 8)");
  t.new_v.shape[1] = 2;
  expect_refused("new_v", "must be (2, 3, 2, 6)");
  t.new_k.dtype = DType::float8_e4m3;
  expect_refused("new_k", "to suit q it must be float32");
  t.out.shape[3] = 8;
  expect_refused("out", "must be (2, 3, 4, 6)");
  t.lse.shape = {2, 3, 4};
  expect_refused("lse", "must be (2, 4, 3)");
}

TEST_F(CacheValidation, PackedNewTokensAreAsTheQueries) {
  const CacheBuffers packed(cache_inputs(DType::float32, {.lengths = {5, 2}, .packed = {1, 3}}),
                            Device::cpu());
  t = packed.tensors;
  options.cu_seqlens_q = packed.options.cu_seqlens_q;
  t.new_k.shape[0] = t.new_v.shape[0] = 3;
  expect_refused("new_k", "must be (4, 2, 64)");
  options.cu_seqlens_q = packed.options.cu_seqlens_q;
  expect_refused("q", "it must have 3 axes");
}

TEST_F(CacheValidation, Rotary) {
  t.rotary.cos.shape[1] = 5;
  expect_refused("rotary.cos", "its pairs of channels must be from 1 to 4");
  t.rotary.cos.shape[0] = 0;
  expect_refused("rotary.cos", "its positions must be from 1");
  t.rotary.sin.shape[0] = 7;
  expect_refused("rotary.sin", "must be (8, 4)");
}

TEST_F(CacheValidation, Scales) {
  t.k_scale = {};
  expect_refused("k_scale", "Pass scales of 1");
  t.v_scale = {};
  expect_refused("v_scale", "Pass scales of 1");
  t.k_scale.shape = {4};
  expect_refused("k_scale", "its head count must be 1 or 2");
  t.k_cache.dtype = t.v_cache.dtype = DType::float32;
  t.k_scale = {};
  expect_refused("v_scale", "only a tensor of float8_e4m3 has a scale");
}

TEST_F(CacheValidation, ScalesOfEachSequence) {
  t.k_scale = {t.k_scale.data, DType::float32, {3, 2}, {0, 1}};
  expect_refused("k_scale", "its batch size must be 1 or 2");
}

TEST_F(CacheValidation, DraftMask) {
  const bool mark = true;
  for (const auto& [shape, detail] : {std::pair{Dims{3, 3, 3}, "its batch size must be 1 or 2"},
                                      {Dims{4, 3}, "its query count must be 1 or 3"},
                                      {Dims{2, 3, 2}, "its draft count must be 1 or 3"},
                                      {Dims{2, 1, 3, 3}, "(batch, queries, queries)"}}) {
    t.draft_mask = {&mark, DType::boolean, shape};
    expect_refused("draft_mask", detail);
  }
  t.draft_mask = t.cache_lengths;
  expect_refused("draft_mask", "it must be bool");
}

TEST_F(CacheValidation, SharedPrefix) {
  const std::int32_t length = 0;
  t.shared_prefix = -1;
  expect_refused("shared_prefix", "it must not be negative");
  t.shared_prefix_tensor = {&length, DType::int32, {1}};
  expect_refused("shared_prefix", "it must have no axes");
  t.shared_prefix_tensor = {&length, DType::float32};
  expect_refused("shared_prefix", "it must be int32 or int64");
  t.shared_prefix_tensor = {&length, DType::int32};
  t.shared_prefix = 1;
  expect_refused("shared_prefix", "both as a number and as a tensor");
}

TEST_F(CacheValidation, Overlaps) {
  t.k_cache.strides[0] = 0;
  expect_refused("k_cache", "must not overlap");
  t.v_cache.data = t.k_cache.data;
  expect_refused("v_cache", "shares its memory with k_cache");
  t.out.data = t.v_cache.data;
  expect_refused("out", "shares its memory with v_cache");
  t.new_k.data = t.k_cache.data;
  expect_refused("k_cache", "shares its memory with new_k");
}

TEST_F(CacheValidation, OptionsThatDoNotApply) {
  options.kv_lengths = t.cache_lengths;
  expect_refused("kv_lengths", "does not apply to a cache");
  options.cu_seqlens_k = t.cache_lengths;
  expect_refused("cu_seqlens_k", "does not apply to a cache");
  const Tensors plain(random_inputs(DType::float32, {.queries = 1, .keys = 2}), Device::cpu());
  expect_refusal([&] { workspace_size(plain.for_forward(), {.batch_invariant = true}); },
                 "batch_invariant", "applies only to attention with a cache");
  expect_refusal([&] { workspace_size(plain.for_backward(), {.allow_fp8 = true}); }, "allow_fp8",
                 "applies only to a forward pass");
}

TEST_F(CacheValidation, SmallWorkspace) {
  expect_refusal([&] { forward_with_cache(t, {}, {workspace.get().data, 16}); }, "workspace",
                 std::to_string(workspace_size(t)));
}

}  // namespace
}  // namespace ioattn::testing
