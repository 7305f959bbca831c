// Every AArch64 CPU has NEON, so the compiler needs no switch.
#ifdef __aarch64__
#define IOATTN_ISA neon
#define IOATTN_VECTOR_BYTES 16
#include "cpu/kernel/entry.h"
#endif
