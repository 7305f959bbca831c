// What only the CPU back end has or promises.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <thread>

#include "support/harness.h"

namespace ioattn::testing {
namespace {

class Cpu : public BackendTest {
 protected:
  ~Cpu() override { omp_set_num_threads(threads_); }

  /// The output of one query over the keys of `v`, all of equal weight.
  static Array mean_of_rows(const Array& v) {
    const auto [batch, keys, heads, v_dim] = v.shape;
    Inputs inputs = random_inputs(
        dtype(), {.batch = batch, .queries = 1, .keys = keys, .heads = 1, .dim = 1, .v_dim = v_dim},
        {.scale = 0});
    inputs.v = v;
    return run(inputs).out;
  }

 private:
  int threads_ = omp_get_max_threads();
};

TEST_P(Cpu, ThreadCountChangesNoBit) {
  const Inputs inputs =
      random_inputs(dtype(), {.queries = 500, .keys = 450, .heads = 6, .kv_heads = 3, .dim = 24},
                    {.causal = true});
  omp_set_num_threads(1);
  const Results serial = run(inputs);
  for (const int threads : {2, 3, 4, 13}) {
    omp_set_num_threads(threads);
    EXPECT_TRUE(run(inputs) == serial) << threads << " threads";
  }
}

std::set<std::filesystem::path> living_threads() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

TEST(CpuPlans, MadeForOneThreadStartNoOther) {
  if (!std::filesystem::exists("/proc/self/task")) GTEST_SKIP() << "needs Linux's /proc";
  constexpr std::int64_t kRows = 512;
  std::array<std::vector<float>, 5> memory;
  memory.fill(std::vector<float>(kRows * kRows));
  const auto floats = [&](int number, const Dims& shape) {
    return Tensor{memory.at(number).data(), DType::float32, shape};
  };
  const auto rows = [&](int number) { return floats(number, {1, kRows, 1, 8}); };
  std::array<std::int32_t, 2> bounds = {0, kRows};
  const Tensor offsets = {bounds.data(), DType::int32, {2}};
  const std::array<ConstTensor, 1> outs = {rows(0)};
  const std::array<ConstTensor, 1> lses = {floats(1, {1, 1, kRows})};
  CacheTensors cache = {rows(0), rows(1), rows(2), Tensor{bounds.data(), DType::int32, {1}},
                        rows(3)};
  cache.new_k = cache.new_v = rows(0);
  const Tensor packed = floats(0, {kRows, 1, 8});

  // A new thread has no team yet, so any parallel region would have to start threads.
  std::thread([&] {
    omp_set_num_threads(1);
    const std::array plans = {plan(cache),
                              plan(MergeTensors{outs, lses, rows(2), floats(3, {1, 1, kRows})}),
                              plan(WeightsTensors{packed, packed, floats(4, {1, kRows, kRows})},
                                   {.cu_seqlens_q = offsets, .cu_seqlens_k = offsets})};
    omp_set_num_threads(4);
    const auto before = living_threads();
    for (std::size_t i = 0; i < plans.size(); ++i) {
      std::vector<std::byte> workspace(plans[i].workspace_size());
      plans[i].run({workspace.data(), workspace.size()});
      EXPECT_TRUE(std::ranges::includes(before, living_threads())) << "plan " << i;
    }
  }).join();
}

TEST_P(Cpu, ThreadCountChangesNoBitOfUnevenSequences) {
  const Sizes sizes = {
      .batch = 3, .queries = 130, .keys = 1100, .heads = 6, .kv_heads = 3, .dim = 8};
  const Options options = {.causal = true, .dropout_p = 0.2};
  Inputs padded = random_inputs(dtype(), sizes, options);
  padded.kv_lengths = {40, 1090, 0};
  Inputs packed =
      packed_inputs(dtype(), sizes, {70, 0, 300, 200, 5}, {90, 9, 1100, 210, 0}, options, 3, 70);
  add_random_blocks(packed, 48, 80, 0.5, {5, 6});
  for (const Inputs& inputs : {padded, packed}) {
    omp_set_num_threads(1);
    const Results serial = run(inputs);
    for (const int threads : {2, 3, 4, 13}) {
      omp_set_num_threads(threads);
      EXPECT_TRUE(run(inputs) == serial) << threads << " threads";
    }
  }
}

TEST_P(Cpu, FewQueriesShareTheirKeysAmongThreads) {
  const Sizes one = {.queries = 1, .keys = 6100, .heads = 1, .dim = 9, .v_dim = 15};
  const Sizes some = {.batch = 3, .queries = 19, .keys = 2100, .kv_heads = 1, .dim = 8};
  Inputs padded = random_inputs(dtype(), some, {.dropout_p = 0.2});
  padded.kv_lengths = {2049, 700, 0};
  padded.sinks = random_sinks(2);
  Inputs windowed = random_inputs(dtype(), some, {.window = {1031, 0}});
  windowed.bias = random_bias(scores_shape(windowed, kOverQueries));
  const Inputs packed =
      packed_inputs(dtype(), some, {17, 0, 1, 2}, {1500, 1100, 0, 30}, {.causal = true}, 3, 7);
  for (const Inputs& inputs : {random_inputs(dtype(), one), padded, windowed, packed}) {
    omp_set_num_threads(1);
    const Results serial = run(inputs);
    expect_accurate(inputs, serial);
    for (const int threads : {2, 13}) {
      omp_set_num_threads(threads);
      EXPECT_TRUE(run(inputs) == serial) << threads << " threads";
    }
  }
}

TEST_P(Cpu, PeakIsMeasuredNotOptimisedAway) {
  omp_set_num_threads(1);
  const double flops = cpu_peak_flops(dtype());
  EXPECT_GT(flops, 1e6);
  EXPECT_LT(flops, GetParam().name == "amx" ? 1e13 : 2e12);  // AMX does 1024 a cycle.
}

TEST_P(Cpu, ThreadCountChangesNoBitOfDbiasOrDsinks) {
  Inputs inputs =
      random_inputs(dtype(), {.batch = 2, .queries = 270, .keys = 600, .kv_heads = 1, .dim = 8},
                    {.window = {400, 9}});
  inputs.sinks = random_sinks(2);
  for (const unsigned axes : {kOverBatch | kOverHeads, kOverQueries, kOverKeys, 15U}) {
    inputs.bias = random_bias(scores_shape(inputs, axes));
    omp_set_num_threads(1);
    const Results serial = run(inputs);
    for (const int threads : {2, 13}) {
      omp_set_num_threads(threads);
      EXPECT_TRUE(run(inputs) == serial) << threads << " threads, over " << axes;
    }
  }
}

TEST_P(Cpu, DbiasNeedsNoWorkspaceThatGrows) {
  const auto extra_bytes = [](int batch, int length) {
    Inputs inputs =
        random_inputs(dtype(), {.batch = batch, .queries = length, .keys = length, .dim = 1});
    inputs.bias = random_bias({1, 1, 1, 1});
    const Tensors tensors(inputs, device());
    // The size query reads no element.
    Options options = tensors.options;
    BackwardTensors b = tensors.for_backward();
    options.bias.shape = b.dbias.shape = {length, length};
    options.bias.strides = b.dbias.strides = {};
    const std::size_t with = workspace_size(b, options);
    b.dbias = {};
    return with - workspace_size(b, options);
  };
  omp_set_num_threads(2);
  EXPECT_LE(extra_bytes(8, 4096), extra_bytes(1, 1024));
}

TEST_P(Cpu, TilesThatTheMaskOrWindowHidesAreNeverRead) {
  Inputs masked = random_inputs(dtype(), {.queries = 192, .keys = 192, .heads = 1, .dim = 8});
  Inputs windowed = masked;
  windowed.options.window = {40, 0};
  masked.mask = random_mask(scores_shape(masked));
  for (Inputs inputs : {masked, windowed}) {
    const Results clean = run(inputs);
    inputs.v.fill(1, 10, kNan);
    const Results results = run(inputs);
    EXPECT_TRUE(results.out.rows(128, 192) == clean.out.rows(128, 192));
    EXPECT_TRUE(results.dq.rows(128, 192) == clean.dq.rows(128, 192));
  }
}

TEST_P(Cpu, AnyByteButZeroIsTrue) {
  Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = 128, .dim = 8});
  inputs.mask = random_mask({1, 1, 1, 128});
  Tensors tensors(inputs, device());
  std::uint8_t bytes[128];
  for (int j = 0; j < 128; ++j) bytes[j] = inputs.mask->values.values[j] == 0 ? 0 : 1 << j % 8;
  tensors.options.mask = {bytes, DType::boolean, {128}};
  EXPECT_TRUE(tensors.run() == run(inputs));
}

// With one key, the LSE is the capped score.
TEST_P(Cpu, SoftcapKeepsItsRelativeAccuracy) {
  constexpr int kCount = 4000;
  Inputs inputs =
      random_inputs(dtype(), {.queries = kCount, .keys = 1, .heads = 1, .dim = 1}, {.softcap = 1});
  inputs.k.values = {1};
  for (int i = 0; i < kCount; ++i) {
    inputs.q.values[i] =
        round_to(dtype(), (i % 2 == 0 ? 1 : -1) * std::exp2(23.0 * i / kCount - 13));
  }
  const Array lse = run(inputs).lse;
  for (int i = 0; i < kCount; ++i) {
    const long double expected = std::tanh(static_cast<long double>(inputs.q.values[i]));
    ASSERT_LE(std::abs(lse.values[i] / expected - 1), 2 * epsilon_of(accumulator_of(dtype())))
        << inputs.q.values[i];
  }
}

TEST_P(Cpu, HiddenCellsAreNeverRead) {
  Inputs inputs = random_inputs(dtype(), {.queries = 192, .keys = 2200, .heads = 1, .dim = 8});
  add_random_blocks(inputs, 64, 64, 0.5);
  // Only the first queries see key block 33, and they see no other.
  Array& visible = inputs.blocks->visible;
  visible.fill(1, 0, 0);
  visible.fill(3, 33, 0);
  visible(0, 0, 0, 33) = 1;
  const Results clean = run(inputs);
  inputs.k.fill(1, 33 * 64, kNan);
  inputs.v.fill(1, 33 * 64, kNan);
  const Results results = run(inputs);
  EXPECT_TRUE(results.out.rows(64, 192) == clean.out.rows(64, 192));
  EXPECT_TRUE(results.dq.rows(64, 192) == clean.dq.rows(64, 192));
  EXPECT_TRUE(results.dk.rows(0, 33 * 64) == clean.dk.rows(0, 33 * 64));
}

TEST_P(Cpu, PackedWorkspaceIsLinearWhateverTheOffsets) {
  const auto bytes = [](int tokens, const Integers& offsets) {
    Inputs inputs = random_inputs(dtype(), {.queries = tokens, .keys = tokens, .dim = 2});
    inputs.cu_seqlens_q = inputs.cu_seqlens_k = offsets;
    const Tensors tensors(inputs, device());
    return workspace_size(tensors.for_backward(), tensors.options);
  };
  omp_set_num_threads(64);
  Integers offsets(100, 0);
  const std::size_t small = bytes(2048, offsets);
  offsets.back() = 2048;
  EXPECT_EQ(bytes(2048, offsets), small);
  // A key has 48 sums for each of its two heads, however many threads and sequences there are.
  EXPECT_EQ(bytes(4096, offsets) - small, 2048 * 2 * 48 * size_of(accumulator_of(dtype())));
}

TEST_P(Cpu, ThreadCountMayChangeAfterTheSizeQuery) {
  const Inputs inputs = random_inputs(dtype(), {.queries = 200, .keys = 200, .heads = 3});
  const Results expected = run(inputs);
  for (const int threads : {1, 2, 3, 9}) {
    const Tensors tensors(inputs, device());
    omp_set_num_threads(4);
    const GuardedWorkspace first(workspace_size(tensors.for_forward()), device());
    const GuardedWorkspace second(workspace_size(tensors.for_backward()), device());
    const std::array plans = {plan(tensors.for_forward()), plan(tensors.for_backward())};
    omp_set_num_threads(threads);
    if (threads <= 4) {
      forward(tensors.for_forward(), {}, first.get());
      backward(tensors.for_backward(), {}, second.get());
    } else {
      // A plan keeps to the threads that it was made for.
      plans[0].run(first.get());
      plans[1].run(second.get());
    }
    first.expect_guards_intact();
    second.expect_guards_intact();
    EXPECT_TRUE(tensors.read() == expected) << threads << " threads";
  }
}

TEST_P(Cpu, RunsInsideAParallelRegion) {
  const Inputs inputs = random_inputs(dtype(), {.queries = 130, .keys = 130, .heads = 3});
  const Results expected = run(inputs);
#pragma omp parallel num_threads(2)
  EXPECT_TRUE(run(inputs) == expected);
}

TEST_P(Cpu, EmptyRowsIgnoreTheirQueryAndDout) {
  Inputs inputs = random_inputs(dtype(), {.queries = 34, .keys = 5}, {.causal = true});
  Inputs capped = inputs;
  capped.options.softcap = 2;
  capped.bias = random_bias(scores_shape(capped, kOverQueries));
  for (Inputs* in : {&inputs, &capped}) {
    const Results clean = run(*in);
    in->q.fill(1, 20, kNan);
    in->dout.fill(1, 21, kInfinity);
    EXPECT_TRUE(run(*in) == clean);
  }
}

TEST_P(Cpu, LoneKeyHasNoScoreGradientUnderDropout) {
  // A 16-bit output is rounded once more, unless the gain is a power of two.
  const double p = size_of(dtype()) == 2 ? 0.5 : 0.3;
  for (const int length : {5, 70}) {
    Inputs inputs = random_inputs(dtype(), {.queries = length, .keys = length},
                                  {.dropout_p = p, .window = {0, 0}});
    inputs.dlse.reset();
    EXPECT_TRUE(run(inputs).dq == Array(inputs.q.shape)) << length;
  }
}

TEST_P(Cpu, LoneKeyHasAllTheWeightWithoutTheLsesRest) {
  const Options options = {.scale = 1000, .window = {0, 0}};
  // The decode kernel takes the short sequences, and backward must rebuild its very scores.
  for (const Inputs& inputs : {random_inputs(dtype(), {.queries = 70, .keys = 70}, options),
                               random_inputs(dtype(), {.queries = 7, .keys = 7}, options),
                               packed_inputs(dtype(), {}, {3, 70, 8}, {3, 70, 8}, options)}) {
    EXPECT_TRUE(run(inputs).dv == inputs.dout);
  }
}

TEST_P(Cpu, AskingForTheLseChangesNoBit) {
  for (const int queries : {1, 8, 9, 70}) {
    const Inputs inputs =
        random_inputs(dtype(), {.queries = queries, .keys = 1100, .heads = 3, .kv_heads = 1});
    const Tensors with(inputs, device());
    with.run_forward();
    const Tensors without(inputs, device());
    ForwardTensors f = without.for_forward();
    f.lse = f.lse_rest = {};
    forward(f, {}, GuardedWorkspace(workspace_size(f), device()).get());
    EXPECT_TRUE(without.out.read() == with.out.read()) << queries << " queries";
  }
}

TEST_P(Cpu, SizeOfTheBatchChangesNoBitOfAShortSequence) {
  for (const int queries : {1, 40}) {
    const Sizes sizes = {.batch = 60, .queries = queries, .keys = 40, .heads = 4, .kv_heads = 2};
    const Inputs all = random_inputs(dtype(), sizes);
    Inputs first = all;
    for (Array* array : {&first.q, &first.k, &first.v, &first.dout, &*first.dlse}) {
      array->values.resize(array->values.size() / sizes.batch);
      array->shape[0] = 1;
    }
    const Results alone = run(first);
    const Results among = run(all);
    for (const auto array : {&Results::out, &Results::dq, &Results::dk, &Results::dv}) {
      const auto& values = (alone.*array).values;
      EXPECT_TRUE(std::equal(values.begin(), values.end(), (among.*array).values.begin()));
    }
  }
}

TEST_P(Cpu, HeadsOfAGroupShareABlock) {
  for (const int queries : {9, 33, 130}) {
    Inputs inputs = random_inputs(
        dtype(), {.queries = queries, .keys = 150, .heads = 14, .kv_heads = 2, .dim = 8},
        {.causal = true, .dropout_p = 0.1});
    inputs.bias = random_bias(scores_shape(inputs));
    inputs.mask = random_mask(scores_shape(inputs));
    inputs.sinks = random_sinks(14);
    omp_set_num_threads(1);
    const Results together = run(inputs);
    expect_accurate(inputs, together);
    omp_set_num_threads(13);
    EXPECT_TRUE(run(inputs) == together) << queries << " queries";
  }
}

// The matrix unit takes several tiles of keys in a step, unless a mask hides a part of one.
TEST_P(Cpu, MasksBreakLongSteps) {
  Inputs inputs = random_inputs(dtype(), {.queries = 70, .keys = 1000, .heads = 1, .dim = 40},
                                {.window = {950, 0}});
  inputs.mask = {Array(scores_shape(inputs), 1), DType::boolean};
  for (int key = 320; key < 384; ++key) inputs.mask->values.fill(3, key, 0);
  for (int key = 601; key < 640; ++key) inputs.mask->values.fill(3, key, 0);
  inputs.mask->values(0, 5, 0, 700) = 0;
  const Results clean = run(inputs);
  expect_accurate(inputs, clean);
  for (const int key : {330, 601}) inputs.v.fill(1, key, kNan);
  EXPECT_TRUE(run(inputs) == clean);
}

TEST_P(Cpu, LowLseRebuildsNoProbabilityAboveOne) {
  const Inputs inputs = random_inputs(dtype(), {.queries = 1, .keys = 1});
  Tensors tensors(inputs, device());
  tensors.run_forward();
  tensors.lse = Buffer(Array({1, 1, 2, 1}, -200), accumulator_of(dtype()), device());
  tensors.run_backward();
  EXPECT_TRUE(tensors.dv.read() == inputs.dout);
}

TEST_P(Cpu, OffsetsPass32Bits) {
  const Inputs inputs = random_inputs(dtype(), {.batch = 2, .queries = 2, .keys = 2, .heads = 2});
  const Tensors dense(inputs, device());
  const Results expected = dense.run();

  // Only the pages that hold rows are ever backed by memory.
  constexpr std::int64_t kFar = std::int64_t{1} << 31;
  const std::size_t element = size_of(dtype());
  const std::size_t bytes = 8 * kFar * element;
  void* space = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (space == MAP_FAILED) GTEST_SKIP() << "cannot reserve " << bytes << " bytes of addresses";
  auto* next = static_cast<std::byte*>(space);
  const auto spread = [&](const Array& values) {
    Tensor far = {next, dtype(), {2, 2, 2, 64}, {4 * kFar, 2 * kFar, kFar, 1}};
    for (std::size_t i = 0; i < values.values.size(); ++i) {
      encode(dtype(), values.values[i], next + (i / 64 * kFar + i % 64) * element);
    }
    next += 64 * element;
    return far;
  };
  const auto gather = [&](const Tensor& far) {
    Array values(inputs.q.shape);
    for (std::size_t i = 0; i < values.values.size(); ++i) {
      values.values[i] =
          decode(dtype(), static_cast<std::byte*>(far.data) + (i / 64 * kFar + i % 64) * element);
    }
    return values;
  };

  const Array unset(inputs.q.shape, kNan);
  const Tensor out = spread(unset);
  const Tensor lse = dense.lse.statistic();
  const Tensor lse_rest = dense.for_forward().lse_rest;
  const ForwardTensors f = {spread(inputs.q), spread(inputs.k), spread(inputs.v), out, lse,
                            lse_rest};
  const BackwardTensors b = {f.q,
                             f.k,
                             f.v,
                             out,
                             lse,
                             spread(inputs.dout),
                             dense.dlse->statistic(),
                             spread(unset),
                             spread(unset),
                             spread(unset),
                             lse_rest};
  forward(f, {}, GuardedWorkspace(workspace_size(f), device()).get());
  backward(b, {}, GuardedWorkspace(workspace_size(b), device()).get());
  const Results far = {gather(out), dense.lse.read(), gather(b.dq), gather(b.dk), gather(b.dv)};
  EXPECT_TRUE(far == expected);
  munmap(space, bytes);
}

// Over scores of 0 and x, and values of 0 and 1, the output is the logistic function of x.
TEST_P(Cpu, SmallWeightsKeepTheirRelativeAccuracy) {
  constexpr int kCount = 4000;
  const double lowest = dtype() == DType::float16 ? -9 : dtype() == DType::float64 ? -590 : -68;
  Inputs inputs = random_inputs(dtype(), {.queries = kCount, .keys = 2, .heads = 1, .dim = 1});
  for (const int key : {0, 1}) inputs.k.values[key] = inputs.v.values[key] = key;
  for (int i = 0; i < kCount; ++i) inputs.q.values[i] = round_to(dtype(), lowest * i / kCount);
  const Array out = run(inputs).out;
  for (int i = 0; i < kCount; ++i) {
    const long double expected = 1 / (1 + std::exp(-static_cast<long double>(inputs.q.values[i])));
    ASSERT_LE(std::abs(out.values[i] / expected - 1), 2 * epsilon_of(dtype()))
        << inputs.q.values[i];
  }
}

IOATTN_TEST_ON(Cpu, cpu_backends());

class CpuHalves : public Cpu {
 protected:
  static double number(int bits) {
    const auto code = static_cast<std::uint16_t>(bits);
    return decode(dtype(), reinterpret_cast<const std::byte*>(&code));
  }
};

TEST_P(CpuHalves, EveryNumberPassesThrough) {
  Array v({256, 1, 1, 256});
  for (int bits = 0; bits < 65536; ++bits) v.values[bits] = number(bits);
  const Array out = mean_of_rows(v);
  for (int bits = 0; bits < 65536; ++bits) {
    const double x = number(bits);
    ASSERT_TRUE(std::isnan(x) ? std::isnan(out.values[bits]) : out.values[bits] == x) << bits;
  }
}

TEST_P(CpuHalves, RoundsToTheNearestAndTiesToEven) {
  for (const int upper_rows : {1, 2, 3}) {
    Array v({256, 4, 1, 256});
    Array expected({256, 1, 1, 256});
    for_each_index(v.shape, [&](int b, int j, int h, int c) {
      const int bits = b * 256 + c;
      const bool moderate = std::abs(number(bits + 1)) < 1e37 && std::abs(number(bits)) < 1e37;
      if (!moderate) return;
      v(b, j, h, c) = number(j < upper_rows ? bits + 1 : bits);
      expected(b, 0, h, c) += v(b, j, h, c) / 4;
    });
    for (double& x : expected.values) x = round_to(dtype(), x);
    EXPECT_TRUE(mean_of_rows(v) == expected) << upper_rows << " quarters of the way";
  }
}

std::vector<Backend> half_backends() {
  std::vector<Backend> backends = cpu_backends();
  std::erase_if(backends, [](const Backend& backend) { return size_of(backend.dtype) != 2; });
  return backends;
}

IOATTN_TEST_ON(CpuHalves, half_backends());

using CpuChoice = BackendTest;

TEST_P(CpuChoice, UnknownInstructionSetIsRefusedByName) {
  setenv("IOATTN_CPU_ISA", "mmx", 1);
  expect_refusal([] { run(random_inputs(dtype(), {.queries = 1, .keys = 1})); }, "IOATTN_CPU_ISA",
                 "baseline");
}

IOATTN_TEST_ON(CpuChoice, (std::vector<Backend>{{"baseline", DType::float32}}));

}  // namespace
}  // namespace ioattn::testing
