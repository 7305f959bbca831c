// The bytes of registers that each class of kernel may spill.
#pragma once

namespace ioattn::cuda {

struct SpillBudget {
  int in_sample;  ///< For the kernels that `make test` compiles.
  int in_all;     ///< For those of `make test-all`.
};

/// The classes of a family that serves every dtype and architecture.
struct SpillBudgets {
  SpillBudget halves;   ///< 16-bit inputs, from Ampere on.
  SpillBudget float32;  ///< On any architecture.
  SpillBudget turing;   ///< 16-bit inputs. Turing multiplies bfloat16 without tensor cores.
};

// Each comment gives the worst that NVRTC 13.0 does in the sample and, after a slash, among all. A
// class with no second figure has only been sampled, and has its family's ceiling among all.

// Hopper's 16-bit kernels. Backward spills at a dim of 64, or with every option at once.
inline constexpr SpillBudget kSm90Plain = {0, 0};                        // 0 / 0
inline constexpr SpillBudget kSm90ForwardOptions = {16, 16};             // 8 / 8
inline constexpr SpillBudget kSm90ForwardEveryOption = {64, 64};         // 32 / 32
inline constexpr SpillBudget kSm90BackwardOptions = {128, 128};          // 94 / 94
inline constexpr SpillBudget kSm90BackwardEveryOption = {320, 320};      // 292
inline constexpr SpillBudget kSm90BiasGradient = {192, 192};             // 184 / 184
inline constexpr SpillBudget kSm90BiasGradientEveryOption = {288, 288};  // 236 / 236
/// Beside three groups, the one thread that loads an 8-bit K and V has too few registers.
inline constexpr SpillBudget kFloat8ThreeGroups = {32, 32};    // 24
inline constexpr SpillBudget kFloat8EveryOption = {192, 192};  // 174

// The prefill kernel. With a fourth warp group, the producers and the rare branches spill.
inline constexpr SpillBudget kPrefillThreeGroups = {0, 16};  // 0
inline constexpr SpillBudget kPrefillFourGroups = {64, 64};  // 40
/// The producers save registers around their calls of mask_mod's bounds.
inline constexpr SpillBudget kPrefillMaskMod = {288, 288};  // 264

inline constexpr SpillBudgets kSm80Plain = {
    .halves = {16, 96},    // 16 / 96, forward at dims of 128 and 192
    .float32 = {96, 320},  // 80
    .turing = {128, 320},  // 100
};
inline constexpr SpillBudgets kSm80EveryOption = {
    .halves = {96, 416},    // 56
    .float32 = {128, 416},  // 80
    .turing = {192, 416},   // 140
};

inline constexpr SpillBudgets kDecodePlain = {
    .halves = {0, 16},      // 0 / 12
    .float32 = {512, 512},  // Not in the sample.
    .turing = {0, 512},     // 0
};
inline constexpr SpillBudgets kDecodeEightBits = {
    .halves = {0, 224},    // 0 / 200, at dims of 256 and 512
    .float32 = {32, 512},  // 24
    .turing = {0, 512},    // 0
};
/// These have the sm80 forward kernel's tile, which leaves no register over, and a page table too.
inline constexpr SpillBudgets kDecodeTwoBands = {
    .halves = {96, 224},  // 32 at dim 128
    .float32 = {0, 0},    // There is no such kernel.
    .turing = {128, 320},
};
inline constexpr SpillBudgets kDecodeEveryOption = {
    .halves = {96, 512},    // 44
    .float32 = {512, 512},  // Not in the sample.
    .turing = {512, 512},   // Not in the sample.
};

inline constexpr SpillBudget kTangents = {128, 512};  // 0

/// A long score function with a long mask function, in any family.
inline constexpr SpillBudget kCostlyFunctions = {512, 512};  // 480

inline constexpr SpillBudget kUtilities = {0, 16};      // 0 / 12
inline constexpr SpillBudget kPrepareFloat32 = {0, 0};  // 0 / 0

}  // namespace ioattn::cuda
