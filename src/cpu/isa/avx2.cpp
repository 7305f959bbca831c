#ifdef __x86_64__
#define IOATTN_ISA avx2
#define IOATTN_ISA_FEATURES "avx2,fma,f16c"
#define IOATTN_VECTOR_BYTES 32
#include "cpu/kernel/entry.h"
#endif
