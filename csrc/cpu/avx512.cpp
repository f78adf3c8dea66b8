#if defined(__x86_64__)
#include "cpu/routine.h"

#define VOX_ISA avx512
#define VOX_VECTOR_BYTES 64
#define VOX_TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"
#define VOX_AVX512
#include "cpu/routines.h"
#endif
