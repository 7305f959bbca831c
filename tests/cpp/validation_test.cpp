// A bad argument is refused by name, before anything is written.
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "support/harness.h"

namespace ioattn::testing {
namespace {

class Validation : public ::testing::Test {
 protected:
  void expect_forward_refused(const std::string& name, const std::string& detail) {
    expect_refusal([&] { forward(f, options, workspace.get()); }, name, detail);
    expect_refusal([&] { workspace_size(f, options); }, name, detail);
    reset();
  }

  void expect_backward_refused(const std::string& name, const std::string& detail) {
    expect_refusal([&] { backward(b, options, workspace.get()); }, name, detail);
    expect_refusal([&] { workspace_size(b, options); }, name, detail);
    reset();
  }

  /// Spoils each tensor in turn but q, which sets what the others must be.
  template <class Spoil>
  void expect_each_refused(const std::string& detail, Spoil spoil) {
    const auto in_forward = [&](const char* name, auto& tensor) {
      spoil(tensor);
      expect_forward_refused(name, detail);
    };
    const auto in_backward = [&](const char* name, auto& tensor) {
      spoil(tensor);
      expect_backward_refused(name, detail);
    };
    in_forward("k", f.k);
    in_forward("v", f.v);
    in_forward("out", f.out);
    in_forward("lse", f.lse);
    for (const auto& [name, tensor] : {std::pair{"k", &b.k},
                                       {"v", &b.v},
                                       {"out", &b.out},
                                       {"lse", &b.lse},
                                       {"dout", &b.dout},
                                       {"dlse", &b.dlse}}) {
      in_backward(name, *tensor);
    }
    in_backward("dq", b.dq);
    in_backward("dk", b.dk);
    in_backward("dv", b.dv);
  }

  void reset() {
    f = tensors.for_forward();
    b = tensors.for_backward();
    options = {};
  }

  void TearDown() override {
    const Results results = tensors.read();
    for (const Array* array : {&results.out, &results.lse, &results.dq, &results.dk, &results.dv}) {
      EXPECT_EQ(count_not_finite(*array), array->values.size()) << "a refused call wrote";
    }
  }

  const Tensors tensors{
      random_inputs(
          DType::float32,
          {.batch = 2, .queries = 3, .keys = 5, .heads = 4, .kv_heads = 2, .dim = 8, .v_dim = 6}),
      Device::cpu()};
  ForwardTensors f = tensors.for_forward();
  BackwardTensors b = tensors.for_backward();
  Options options;
  const GuardedWorkspace workspace{workspace_size(f) + workspace_size(b), Device::cpu()};
};

TEST_F(Validation, WrongDType) {
  expect_each_refused("bfloat16", [](auto& tensor) { tensor.dtype = DType::bfloat16; });
}

TEST_F(Validation, WrongDevice) {
  expect_each_refused("cuda:1", [](auto& tensor) { tensor.device = Device::cuda(1); });
}

TEST_F(Validation, WrongBatchSize) {
  expect_each_refused("(7, ", [](auto& tensor) { tensor.shape[0] = 7; });
}

TEST_F(Validation, WrongRank) {
  expect_each_refused("axes", [](auto& tensor) { tensor.shape = {2, 3}; });
}

TEST_F(Validation, WrongNumberOfStrides) {
  expect_each_refused("strides", [](auto& tensor) { tensor.strides = {1}; });
}

TEST_F(Validation, NullData) {
  expect_each_refused("null", [](auto& tensor) { tensor.data = nullptr; });
}

TEST_F(Validation, MisalignedElements) {
  f.q.data = static_cast<const char*>(f.q.data) + 1;
  expect_forward_refused("q", "aligned");
}

TEST_F(Validation, MissingTensor) {
  f.out = {};
  expect_forward_refused("out", "shape");
  b.lse = {};
  expect_backward_refused("lse", "shape");
}

TEST_F(Validation, HeadDimOutOfRange) {
  for (const int dim : {0, 513}) {
    f.q.shape[3] = dim == 0 ? 0 : 577;
    expect_forward_refused("q", "576");
    f.v.shape[3] = dim;
    expect_forward_refused("v", "512");
  }
}

TEST_F(Validation, LengthOutOfRange) {
  f.q.shape[1] = -1;
  expect_forward_refused("q", "length");
  f.k.shape[1] = std::int64_t{1} << 32;
  expect_forward_refused("k", "length");
}

TEST_F(Validation, KeysThatDoNotSuit) {
  f.k.shape[3] = 7;
  expect_forward_refused("k", "(2, 5, 2, 8)");
  f.v.shape[1] = 4;
  expect_forward_refused("v", "(2, 5, 2, 6)");
  for (const int kv_heads : {0, 3, 8}) {
    f.k.shape[2] = f.v.shape[2] = kv_heads;
    expect_forward_refused("k", "divide");
  }
}

TEST_F(Validation, OverlappingOutputs) {
  f.out.strides[1] = 0;
  expect_forward_refused("out", "overlap");
  b.dk.strides[2] = 4;
  expect_backward_refused("dk", "overlap");
  f.q.data = f.out.data;
  expect_forward_refused("out", "with q");
  b.dv.data = b.dk.data;
  expect_backward_refused("dv", "with dk");
}

TEST_F(Validation, ScaleNotFinite) {
  for (const double scale : {kNan, kInfinity, -1e300}) {
    options.scale = scale;
    expect_forward_refused("scale", "finite");
  }
}

TEST_F(Validation, DropoutRateOutOfRange) {
  for (const double p : {-0.1, 1.5, kNan}) {
    options.dropout_p = p;
    expect_forward_refused("dropout_p", "from 0 to 1");
  }
}

TEST_F(Validation, BadSeed) {
  const std::int64_t seed[3] = {};
  const auto expect_refused = [&](const ConstTensor& tensor, const char* detail) {
    options = {.dropout_p = 0.5, .dropout_seed = tensor};
    expect_backward_refused("dropout_seed", detail);
  };
  expect_refused({}, "missing");
  expect_refused({seed, DType::int32, {2}}, "int64");
  expect_refused({seed, DType::int64, {3}}, "(2)");
  expect_refused({seed, DType::int64, {2}, {}, Device::cuda()}, "cuda:0");
}

TEST_F(Validation, BadTensorOfLengths) {
  const int lengths[3] = {};
  const auto expect_refused = [&](const ConstTensor& tensor, const char* detail) {
    options.kv_lengths = tensor;
    expect_forward_refused("kv_lengths", detail);
  };
  expect_refused({lengths, DType::float32, {2}}, "int32 or int64");
  expect_refused({lengths, DType::int32, {3}}, "(2)");
  expect_refused({lengths, DType::int32, {2, 1}}, "1 axis");
  expect_refused({nullptr, DType::int32, {2}}, "null");
  expect_refused({lengths, DType::int32, {2}, {}, Device::cuda()}, "cuda:0");
}

TEST_F(Validation, BadTensorsOfOffsets) {
  const int values[3] = {};
  const ConstTensor two = {values, DType::int32, {2}};
  const auto expect_refused = [&](const Options& bad, const char* name, const char* detail) {
    options = bad;
    f.q = tensors.q.tensor({1, 2, 3});
    f.k = tensors.k.tensor({1, 2, 3});
    f.v = tensors.v.tensor({1, 2, 3});
    expect_forward_refused(name, detail);
  };
  expect_refused({.cu_seqlens_q = two}, "cu_seqlens_k", "missing");
  expect_refused({.cu_seqlens_k = two}, "cu_seqlens_q", "missing");
  expect_refused({.cu_seqlens_q = two, .cu_seqlens_k = {values, DType::int32, {3}}}, "cu_seqlens_k",
                 "(2)");
  expect_refused({.cu_seqlens_q = {values, DType::int32, {0}}, .cu_seqlens_k = two}, "cu_seqlens_q",
                 "from 1");
  expect_refused({.cu_seqlens_q = {values, DType::float32, {2}}, .cu_seqlens_k = two},
                 "cu_seqlens_q", "int32 or int64");
  expect_refused({.kv_lengths = two, .cu_seqlens_q = two, .cu_seqlens_k = two}, "kv_lengths",
                 "packed");
  expect_refused({.cu_seqlens_q = two, .cu_seqlens_k = two}, "out", "(tokens, heads, dim)");
}

TEST_F(Validation, BadBlockLayout) {
  alignas(2) const bool blocks[2] = {};
  const auto expect_refused = [&](const BlockLayout& layout, const char* detail) {
    expect_refusal([&] { prepared_size(layout); }, "layout", detail);
    expect_refusal([&] { prepare(layout, workspace.get()); }, "layout", detail);
    options.block_mask = {layout, workspace.get()};
    expect_forward_refused("block_mask", detail);
  };
  const ConstTensor one = {blocks, DType::boolean, {1, 1}};
  expect_refused({.blocks = one, .query_block = 15}, "from 16");
  expect_refused({.blocks = one, .key_block = std::int64_t{1} << 32}, "from 16");
  expect_refused({.blocks = {blocks, DType::float16, {1, 1}}}, "dtype");
  expect_refused({.blocks = {blocks, DType::boolean, {1}}}, "2 to 4 axes");
}

TEST_F(Validation, BlockMaskThatDoesNotSuit) {
  const bool blocks[3] = {};
  const auto expect_refused = [&](const Dims& shape, const char* detail) {
    options.block_mask = prepare({{blocks, DType::boolean, shape}}, workspace.get());
    expect_backward_refused("block_mask", detail);
  };
  expect_refused({1, 2}, "(1, 1)");
  expect_refused({3, 1, 1}, "1 or 4");
  expect_refused({3, 1, 1, 1}, "1 or 2");
  options.block_mask = {{{blocks, DType::boolean, {1, 1}, {}, Device::cuda()}}, workspace.get()};
  expect_forward_refused("block_mask", "cuda:0");
}

TEST_F(Validation, BlockMaskWithoutRoom) {
  const bool blocks[1] = {};
  const BlockLayout layout = {{blocks, DType::boolean, {1, 1}}};
  const std::string needed = std::to_string(prepared_size(layout));
  expect_refusal([&] { prepare(layout, {workspace.get().data, 16}); }, "block_mask", needed);
  options.block_mask = {.layout = layout};
  expect_forward_refused("block_mask", needed);
}

TEST_F(Validation, NegativeWindowBound) {
  options.window = {-1, 0};
  expect_forward_refused("window", "left bound of -1");
  options = {.causal = true, .window = {.right = -7}};
  expect_backward_refused("window", "right bound of -7");
}

TEST_F(Validation, SoftcapOutOfRange) {
  for (const double cap : {0.0, -1.0, 1e-31, 1e31, kInfinity, kNan}) {
    options.softcap = cap;
    expect_forward_refused("softcap", "positive");
  }
}

TEST_F(Validation, BadMaskOrBias) {
  const double data[1] = {};
  for (const bool is_mask : {true, false}) {
    const DType dtype = is_mask ? DType::boolean : DType::float32;
    const auto expect_refused = [&](const ConstTensor& tensor, const char* detail) {
      (is_mask ? options.mask : options.bias) = tensor;
      expect_forward_refused(is_mask ? "mask" : "bias", detail);
    };
    expect_refused({data, DType::float16, {1}}, is_mask ? "bool" : "float32 or q's");
    expect_refused({data, DType::float64, {1}}, "float64");
    expect_refused({data, dtype, {4}}, "key count must be 1 or 5");
    expect_refused({data, dtype, {2, 5}}, "query count must be 1 or 3");
    expect_refused({data, dtype, {2, 3, 5}}, "head count must be 1 or 4");
    expect_refused({data, dtype, {3, 1, 1, 1}}, "batch size must be 1 or 2");
    expect_refused({data, dtype, {1, 1, 1, 1, 1}}, "0 to 4 axes");
    expect_refused({nullptr, dtype, {1}}, "null");
    expect_refused({data, dtype, {1}, {}, Device::cuda()}, "cuda:0");
  }
}

TEST_F(Validation, BadSlopesOrSinks) {
  const float data[8] = {};
  const auto expect_refused = [&](const Options& bad, const char* detail) {
    options = bad;
    expect_backward_refused(bad.sinks.given() ? "sinks" : "alibi_slopes", detail);
  };
  expect_refused({.alibi_slopes = {data, DType::int32, {4}}}, "float32 or q's");
  expect_refused({.alibi_slopes = {data, DType::float32, {2}}}, "1 or 4");
  expect_refused({.alibi_slopes = {data, DType::float32, {3, 1}}}, "1 or 2");
  expect_refused({.alibi_slopes = {data, DType::float32, {2, 4, 1}}}, "1 to 2 axes");
  expect_refused({.sinks = {data, DType::bfloat16, {4}}}, "float32 or q's");
  expect_refused({.sinks = {data, DType::float32, {1}}}, "(4)");
  expect_refused({.sinks = {data, DType::float32, {1, 4}}}, "1 axis");
  expect_refused({.sinks = {data, DType::float32, {4}, {}, Device::cuda()}}, "cuda:0");
}

TEST_F(Validation, BadGradientOfBiasOrSinks) {
  float values[5] = {};
  float gradient[5] = {};
  for (const bool of_bias : {true, false}) {
    const Dims shape = {of_bias ? 5 : 4};
    const char* name = of_bias ? "dbias" : "dsinks";
    Tensor& output = of_bias ? b.dbias : b.dsinks;
    const auto expect_refused = [&](const Tensor& tensor, const char* detail) {
      (of_bias ? options.bias : options.sinks) = {values, DType::float32, shape};
      output = tensor;
      expect_backward_refused(name, detail);
    };
    expect_refused({gradient, DType::float16, shape}, "float32");
    expect_refused({gradient, DType::float32, {1}}, "must be that of");
    expect_refused({gradient, DType::float32, shape, {0}}, "overlap");
    expect_refused({gradient, DType::float32, shape, {}, Device::cuda()}, "cuda:0");
    expect_refused({values, DType::float32, shape}, "shares its memory");
    output = {gradient, DType::float32, shape};
    expect_backward_refused(name, "the options have no");
  }
}

TEST_F(Validation, BadLseRest) {
  f.lse_rest = f.lse;
  expect_forward_refused("lse_rest", "with lse");
  f.lse_rest = std::exchange(f.lse, {});
  expect_forward_refused("lse_rest", "without lse");
  b.lse_rest = b.lse;
  b.lse_rest.shape[2] = 2;
  expect_backward_refused("lse_rest", "(2, 4, 3)");
}

TEST_F(Validation, BadMerge) {
  const ConstTensor outs[] = {b.dout, b.dout};
  const ConstTensor lses[] = {b.dlse, b.dlse};
  const auto expect_refused = [&](const MergeTensors& bad, const char* name, const char* detail) {
    expect_refusal([&] { merge(bad, workspace.get()); }, name, detail);
    expect_refusal([&] { workspace_size(bad); }, name, detail);
  };
  expect_refused({{}, {}, f.out, f.lse}, "outs", "at least one");
  expect_refused({outs, std::span(lses, 1), f.out, f.lse}, "lses", "outs has 2");
  expect_refused({std::array{b.dout, b.q}, lses, f.out, f.lse}, "outs[1]", "(2, 3, 4, 6)");
  expect_refused({outs, outs, f.out, f.lse}, "lses[0]", "3 axes");
  expect_refused({outs, lses, b.dq, f.lse}, "out", "(2, 3, 4, 6)");
  expect_refused({outs, lses, f.out, {}}, "lse", "shape");
  expect_refused({std::array{b.dout, b.out}, lses, f.out, f.lse}, "out", "with outs[1]");
}

TEST_F(Validation, BadMergeBackward) {
  const ConstTensor outs[] = {b.dout, b.dout};
  const ConstTensor lses[] = {b.dlse, b.dlse};
  const Tensor douts[] = {f.out, f.out};
  const Tensor dlses[] = {f.lse, f.lse};
  const auto expect_refused = [&](const MergeBackwardTensors& bad, const char* name,
                                  const char* detail) {
    expect_refusal([&] { merge_backward(bad, workspace.get()); }, name, detail);
  };
  expect_refused({outs, lses, b.dout, {}, {}, dlses}, "douts", "outs has 2");
  expect_refused({outs, lses, b.dout, {}, douts, {}}, "dlses", "outs has 2");
  expect_refused({outs, lses, b.q, {}, douts, dlses}, "dout", "(2, 3, 4, 6)");
  expect_refused({outs, lses, b.dout, {}, douts, dlses}, "douts[1]", "with douts[0]");
}

TEST_F(Validation, BadTensorsToInspect) {
  const Tensor out = tensors.out.tensor({0, 2, 1, 3});
  expect_refusal([&] { dropout_mask(out, {}); }, "mask", "dtype");
  expect_refusal([&] { attention_weights({f.q, f.k, out}, {}, workspace.get()); }, "weights",
                 "(2, 4, 3, 5)");
  WeightsTensors weights = {f.q, f.k, out};
  weights.weights.shape[3] = 5;
  expect_refusal([&] { attention_weights(weights, {}, {}); }, "workspace",
                 std::to_string(workspace_size(weights)));
}

TEST_F(Validation, SmallWorkspace) {
  const std::string needed = std::to_string(workspace_size(f));
  expect_refusal([&] { forward(f, {}, {workspace.get().data, 16}); }, "workspace", needed);
  expect_refusal([&] { forward(f, {}, {nullptr, workspace_size(f)}); }, "workspace", needed);
  expect_refusal([&] { backward(b, {}, {}); }, "workspace", std::to_string(workspace_size(b)));
}

}  // namespace
}  // namespace ioattn::testing
