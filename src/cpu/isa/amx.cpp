#ifdef __x86_64__
#define IOATTN_ISA amx
#define IOATTN_ISA_FEATURES \
  "amx-tile,amx-bf16,avx512bf16,avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c"
#define IOATTN_VECTOR_BYTES 64
#define IOATTN_BF16_DOT
#define IOATTN_AMX
#include "cpu/kernel/entry.h"
#endif
