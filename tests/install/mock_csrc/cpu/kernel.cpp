#include "core/answer.h"

int kernel_answer() { return kAnswer; }
