// Switches the compiler to the instruction set of the including file in isa/.
//
// The switch is a pragma after all shared headers, not a flag. A flag would also apply to their
// inline functions, and the linker could keep the AVX-512 copy of one for every caller. So the
// headers in this folder include nothing from outside it, and define everything in IOATTN_ISA.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>

#if defined(__x86_64__) && defined(IOATTN_ISA_FEATURES)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/interruption.h"
#include "cpu/isa.h"
#include "cpu/scratch.h"
#include "cpu/task.h"
#include "ioattn/function.h"
#include "rules/float8.h"
#include "rules/tangents.h"
#include "rules/total.h"

#define IOATTN_INLINE __attribute__((always_inline))
// For what runs once a tile and has many callers. A copy in each would lengthen the build.
#define IOATTN_OUTLINE __attribute__((noinline))
#define IOATTN_PRAGMA_TEXT(text) _Pragma(#text)
#define IOATTN_PRAGMA(text) IOATTN_PRAGMA_TEXT(text)

// clang-format off
#if !defined(IOATTN_ISA_FEATURES)
#define IOATTN_END_TARGET
#elif defined(__clang__)
IOATTN_PRAGMA(clang attribute push(__attribute__((target(IOATTN_ISA_FEATURES))), apply_to = function))
#define IOATTN_END_TARGET _Pragma("clang attribute pop")
#else
IOATTN_PRAGMA(GCC target(IOATTN_ISA_FEATURES))
#define IOATTN_END_TARGET
#endif
// clang-format on
