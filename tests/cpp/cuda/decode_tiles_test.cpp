// Checks the decoding kernels' tiles, and compiles them for each known architecture.
#include <random>

#include "compile.h"
#include "cuda/decode/kernel.h"

namespace ioattn::cuda::decode {
namespace {

/// Calls visit(problem, target, aligned) for each dtype, form of cache and architecture.
template <class Visit>
void for_each_cache(const std::vector<std::pair<int, int>>& dims, Option option, Visit visit) {
  for (const auto& [dim, v_dim] : dims) {
    for (const DType dtype : {DType::bfloat16, DType::float32, DType::float16}) {
      Problem problem = problem_of(dtype, 4096, dim, v_dim, {option});
      for (const DType stored : {DType::float8_e4m3, dtype}) {
        problem.kv_dtype = stored;
        for (const Target& target : known_targets()) {
          for (const bool aligned : {true, false}) visit(problem, target, aligned);
        }
      }
    }
  }
}

void no_option(Problem& /*problem*/) {}

TEST(TileTable, DecodeTilesFitEveryArchitecture) {
  std::vector<std::pair<int, int>> dims;
  for (int dim = 16; dim <= kMaxHeadDim; dim += 16) {
    for (const int v_dim : {16, 128, 300, dim}) dims.emplace_back(dim, v_dim);
  }
  for_each_cache(dims, no_option, [](const Problem& p, const Target& target, bool aligned) {
    for (const bool many_rows : {false, true}) {
      const auto [build, tile] = kernel_of(p, target, aligned, many_rows);
      EXPECT_LE(tile.shared_bytes(build.traits), target.shared_bytes);
      EXPECT_EQ(tile.width % 16, 0);
      EXPECT_TRUE(aligned || tile.gathers != 0);
      EXPECT_EQ(tile.rows(), kernel_of(p, target, !aligned, many_rows).tile.rows());
    }
  });
}

const SpillBudgets& budgets_of(const Kernel& kernel) {
  if (kernel.build.traits.features.mask != 0) return kDecodeEveryOption;
  if (kernel.tile.bands == 2) return kDecodeTwoBands;
  return kernel.tile.eight_bits != 0 ? kDecodeEightBits : kDecodePlain;
}

/// CI's sample has each code path, method and way to load once, and Hopper's plain bfloat16
/// kernels.
TEST(TileTable, DecodeKernelsCompileCleanly) {
  std::set<std::string> seen;
  KernelSet<Kernel> kernels;
  const auto offer_one = [&](const Problem& p, const Target& target, bool aligned, bool many_rows) {
    const Kernel kernel = kernel_of(p, target, aligned, many_rows);
    const auto& [build, tile] = kernel;
    const int path = build.architecture.code_path;
    bool is_new = compiles_everything() && (aligned || p.dim == 64);
    is_new |= build.architecture.number == kHopper && aligned && p.kv_dtype == DType::bfloat16 &&
              !p.mask.on() && !many_rows;
    for (const std::string& trait :
         {to_source("widens", std::array{tile.widens() ? path : 0}),
          to_source("bands", std::array{tile.bands}),
          to_source("method", std::array{static_cast<int>(build.method)}),
          to_source("loads", std::array{tile.eight_bits, tile.gathers}),
          to_source("options", std::array{path == kHopper ? build.traits.features.mask : 0})}) {
      is_new |= seen.insert(trait).second;
    }
    if (is_new) kernels.insert(kernel);
  };
  const auto offer = [&](const Problem& p, const Target& target, bool aligned) {
    for (const bool many_rows : {true, false}) offer_one(p, target, aligned, many_rows);
  };
  for_each_cache({{64, 64}, {256, 256}, {512, 512}}, no_option, offer);
  for_each_cache({{128, 128}}, everything, offer);
  std::vector<BudgetedSource> sources;
  sources.reserve(kernels.size());
  for (const Kernel& kernel : kernels) sources.push_back(budgeted(kernel, budgets_of(kernel)));
  expect_clean(sources);
}

TEST(Divisor, AgreesWithDivision) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  std::mt19937 random(0);
  const auto any = [&] { return static_cast<int>(random() >> (1 + random() % 31)); };
  for (int trial = 0; trial < 20000; ++trial) {
    const int value = trial < 1000 ? trial + 1 : max(any(), 1);
    const auto by = rules::Divisor::of(value);
    const int last_multiple = kLargest / value * value;
    for (const int n : {0, value - 1, value, any(), last_multiple - 1, last_multiple, kLargest}) {
      ASSERT_EQ(n / by, n / value) << n << " / " << value;
      ASSERT_EQ(n % by, n % value) << n << " % " << value;
    }
  }
}

}  // namespace
}  // namespace ioattn::cuda::decode
