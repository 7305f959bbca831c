// What every CPU of the architecture has, such as SSE2 on x86-64. On AArch64 that is neon.cpp.
#ifndef __aarch64__
#define IOATTN_ISA baseline
#define IOATTN_VECTOR_BYTES 16
#include "cpu/kernel/entry.h"
#endif
