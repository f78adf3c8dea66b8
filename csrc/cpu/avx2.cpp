#if defined(__x86_64__)
#include "cpu/routine.h"

#define VOX_ISA avx2
#define VOX_VECTOR_BYTES 32
#define VOX_TARGET "avx2,fma,f16c"
#define VOX_AVX2
#include "cpu/routines.h"
#endif
