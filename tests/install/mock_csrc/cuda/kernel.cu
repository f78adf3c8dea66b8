#include "core/answer.h"

// Registering a kernel is enough to need the CUDA runtime.
__global__ void write_answer(int* out) { *out = kAnswer; }

int kernel_answer() { return -kAnswer; }
