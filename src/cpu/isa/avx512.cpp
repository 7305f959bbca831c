#ifdef __x86_64__
#define IOATTN_ISA avx512
#define IOATTN_ISA_FEATURES "avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"
#define IOATTN_VECTOR_BYTES 64
#include "cpu/kernel/entry.h"
#endif
