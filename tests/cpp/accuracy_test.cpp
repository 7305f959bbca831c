// Both passes against the reference, on random inputs. Most cases have a head dim of 64, since
// each other one costs the GPU a compile.
#include <cstdint>
#include <random>
#include <utility>

#include "support/harness.h"

namespace ioattn::testing {
namespace {

using Accuracy = BackendTest;

TEST_P(Accuracy, AwkwardLengths) {
  const std::pair<int, int> lengths[] = {{1, 1},   {1, 300},  {300, 1},   {2, 3},     {17, 63},
                                         {64, 64}, {65, 129}, {128, 128}, {127, 257}, {259, 130}};
  for (const auto& [queries, keys] : lengths) {
    for (const bool causal : {false, true}) {
      check({.queries = queries, .keys = keys}, {.causal = causal});
    }
  }
}

TEST_P(Accuracy, SeveralBlocks) {
  check({.queries = 1100, .keys = 200, .heads = 1});
  check({.queries = 530, .keys = 1030, .heads = 1}, {.causal = true});
}

TEST_P(Accuracy, HeadDims) {
  const std::pair<int, int> dims[] = {{1, 1},     {3, 7},     {40, 72},  {80, 33},
                                      {128, 128}, {192, 128}, {17, 255}, {256, 256}};
  bool skip = dtype() == DType::float16;
  for (const auto& [dim, v_dim] : dims) {
    // On a GPU the 16-bit dtypes take turns, and float32 takes the equal dims.
    skip = dtype() == DType::float32 ? dim != v_dim : !skip;
    if (on_gpu() && skip) continue;
    check({.queries = 131, .keys = 150, .dim = dim, .v_dim = v_dim}, {.causal = true});
  }
}

// The pairs and their dtypes are those of the Python tests, so that a GPU compiles each once.
TEST_P(Accuracy, WideHeads) {
  const auto check_dims = [](int dim, int v_dim) {
    const int rows = on_gpu() ? 131 : 35;
    check({.queries = rows, .keys = rows + 39, .kv_heads = 1, .dim = dim, .v_dim = v_dim},
          {.causal = true});
  };
  check_dims(512, 512);
  if (dtype() == DType::float16) check_dims(512, 64);
  if (dtype() == DType::bfloat16) check_dims(300, 300);
  if (dtype() == DType::float32) check_dims(24, 320);
}

// The Python tests hold TF32 to a yardstick of its own.
TEST_P(Accuracy, AllowTf32ChangesOnlyFloat32OnAGpuThatHasIt) {
  Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = 90}, {.deterministic = true});
  const Results strict = run(inputs);
  inputs.options.allow_tf32 = true;
  bool rounds = on_gpu() && dtype() == DType::float32;
  if (rounds) {
    const GpuInfo gpu = system_info().gpus[0];
    rounds = gpu.architecture >= 80 && gpu.backend != "mma_sm75";
  }
  EXPECT_EQ(run(inputs) != strict, rounds);
}

TEST_P(Accuracy, GroupedHeads) {
  check({.batch = 2, .queries = 70, .keys = 90, .heads = 6, .kv_heads = 2}, {.causal = true});
  check({.batch = 3, .queries = 33, .keys = 140, .heads = 5, .kv_heads = 1});
}

TEST_P(Accuracy, Anchors) {
  using Limits = std::numeric_limits<std::int64_t>;
  for (const std::int64_t position : std::initializer_list<std::int64_t>{
           0, 1, -1, 63, -64, 149, -139, -140, Limits::max(), Limits::min()}) {
    SCOPED_TRACE(position);
    check({.queries = 140, .keys = 150, .heads = 1},
          {.causal = true, .anchor = Anchor::at(position)});
  }
}

TEST_P(Accuracy, Scales) {
  for (const double scale : {0.0, -0.2, 1e-6, 1.0}) {
    SCOPED_TRACE(scale);
    for (const bool causal : {false, true}) {
      check({.queries = 70, .keys = 140}, {.scale = scale, .causal = causal});
    }
  }
}

TEST_P(Accuracy, WithoutDlse) {
  for (const int keys : {1, 140}) {
    Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = keys});
    inputs.dlse.reset();
    check(inputs);
  }
}

TEST_P(Accuracy, WithoutLse) {
  const Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = 140});
  const Tensors tensors(inputs, device());
  ForwardTensors arguments = tensors.for_forward();
  arguments.lse = arguments.lse_rest = {};
  const GuardedWorkspace workspace(workspace_size(arguments), device());
  forward(arguments, {}, workspace.get());
  EXPECT_TRUE(tensors.out.read() == run(inputs).out);
}

// As in ring attention.
TEST_P(Accuracy, BackwardOverSomeKeysGivesTheirShare) {
  const Inputs whole = random_inputs(dtype(), {.queries = 70, .keys = 200});
  const Tensors all(whole, device());
  Results results = all.run();
  results.dq = Array(whole.q.shape);
  for (const auto& [begin, end] : {std::pair{0, 77}, {77, 200}}) {
    Inputs part = whole;
    part.k = whole.k.rows(begin, end);
    part.v = whole.v.rows(begin, end);
    Tensors some(part, device());
    some.out = all.out;
    some.lse = all.lse;
    some.lse_rest = all.lse_rest;
    some.run_backward();
    const Results share = some.read();
    for_each_index(whole.q.shape, [&](auto... at) { results.dq(at...) += share.dq(at...); });
    for_each_index(part.k.shape, [&, first = begin](int b, int j, int h, int c) {
      results.dk(b, first + j, h, c) = share.dk(b, j, h, c);
      results.dv(b, first + j, h, c) = share.dv(b, j, h, c);
    });
  }
  expect_accurate(whole, results);
}

TEST_P(Accuracy, RandomProblems) {
  std::mt19937 generator(7);
  const auto draw = [&](int low, int high) {
    return low + static_cast<int>(generator() % (high - low + 1));
  };
  for (int trial = 0; trial < 20; ++trial) {
    Sizes sizes = {.batch = draw(1, 2), .queries = draw(1, 150), .keys = draw(1, 150)};
    sizes.kv_heads = draw(1, 2);
    sizes.heads = sizes.kv_heads * draw(1, 2);
    if (!on_gpu()) {
      sizes.dim = draw(1, 100);
      sizes.v_dim = draw(1, 100);
    }
    const Anchor anchor = draw(0, 1) == 0 ? Anchor::end() : Anchor::at(draw(-40, 80));
    check(sizes, {.causal = draw(0, 1) == 0, .anchor = anchor});
  }
}

IOATTN_TEST_ON(Accuracy, all_backends());

}  // namespace
}  // namespace ioattn::testing
