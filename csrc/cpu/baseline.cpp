// Whatever the compiler targets by default: SSE2 on x86-64, NEON on 64-bit Arm.
#include "cpu/routine.h"

#define VOX_ISA baseline
#define VOX_VECTOR_BYTES 16
#include "cpu/routines.h"
