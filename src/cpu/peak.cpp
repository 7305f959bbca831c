// Measures the rate that no kernel can exceed.
#include <algorithm>
#include <chrono>
#include <limits>

#include "cpu/backend.h"
#include "cpu/isa.h"

namespace ioattn::cpu {

double peak_flops(DType dtype) {
  constexpr int kTrials = 10;
  constexpr int kRounds = 1 << 20;  // A few milliseconds.
  const Kernels& kernels = chosen_isa().for_pass(dtype, std::numeric_limits<int>::max());
  double best = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    double operations = 0;
    const auto start = std::chrono::steady_clock::now();
#pragma omp parallel reduction(+ : operations)
    operations += kernels.spin(dtype, kRounds);
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, operations / seconds.count());
  }
  return best;
}

}  // namespace ioattn::cpu
