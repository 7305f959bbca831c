// The random numbers of one generated sample.
#pragma once

#include <cstdint>
#include <random>

namespace ioattn::tasks {

/// The standard fixes this engine's numbers but not its distributions', so none of those is used.
class Random {
 public:
  Random(std::uint64_t seed, std::uint64_t sample) : engine_(std::mt19937_64(seed)() + sample) {}

  /// It lies in [0, 1).
  double uniform() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

  int between(int least, int most) {
    return least + static_cast<int>(uniform() * (most - least + 1));
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace ioattn::tasks
