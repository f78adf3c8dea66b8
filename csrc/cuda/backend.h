#pragma once

#include <vector>

#include "core/backend.h"

namespace voxloss::cuda {

// Launches on Runtime::stream, which must belong to the current device. Throws std::runtime_error
// if a launch fails.
const Backend& backend();

// What the kernels were compiled for: 900 stands for sm_90.
std::vector<int> architectures();

}  // namespace voxloss::cuda
