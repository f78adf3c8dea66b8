// A Fault in words. voxloss/_faults.py says the same for the reference.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "ops/ops.h"

namespace voxloss::ops {
namespace {

struct Value {
  std::string text;
  bool whole;
};

Value value_of(const Fault& fault) {
  return visit(fault.dtype, [&](auto tag) -> Value {
    typename decltype(tag)::Type stored;
    memcpy(&stored, &fault.bytes, sizeof stored);
    const auto value = widen(stored);
    if constexpr (std::is_integral_v<decltype(value)>) {
      return {std::to_string(value), true};
    } else {
      char text[32];
      const bool is_double = fault.dtype == DType::kFloat64;
      snprintf(text, sizeof text, "%.*g", is_double ? 16 : 9, double{value});
      if (is_double && strtod(text, nullptr) != value)
        snprintf(text, sizeof text, "%.17g", double{value});
      return {value != value ? "nan" : text, std::isfinite(value) && value == std::floor(value)};
    }
  });
}

// As a Python tuple that indexes the tensor at fault.
std::string position_of(const Fault& fault) {
  const Frame& frame = fault.frame;
  const bool has_class_axis = fault.kind == FaultKind::kVoxelWeight  ? frame.map_has_class_axis
                              : fault.kind < FaultKind::kVoxelWeight ? frame.target_has_class_axis
                                                                     : frame.input_has_class_axis;
  std::string tail;
  int64_t voxel = fault.voxel;
  for (int axis = frame.rank - 1; axis >= 2; --axis) {
    tail = ", " + std::to_string(voxel % frame.sizes[axis]) + tail;
    voxel /= frame.sizes[axis];
  }
  if (frame.rank >= 2 && has_class_axis) tail = ", " + std::to_string(fault.cls) + tail;
  if (frame.rank == 0) return "()";
  return "(" + std::to_string(fault.sample) + (tail.empty() ? "," : tail) + ")";
}

}  // namespace

void throw_fault(const Fault& fault, const char* postscript) {
  const Value value = value_of(fault);
  const std::string found =
      " holds " + value.text + " at position " + position_of(fault) + ", but ";
  const std::string labels =
      "labels must be whole numbers in [0, " + std::to_string(fault.rule.classes) + ").";
  const std::string probabilities = "probabilities must be in [0, 1].";
  const std::string skip = " To skip such voxels, pass " +
                           (value.whole ? "ignore_index=" + value.text : "an ignore_index") +
                           " or give them a voxel_weight of 0.";
  std::string message;
  switch (fault.kind) {
    case FaultKind::kLabel: throw std::out_of_range("target" + found + labels + skip + postscript);
    case FaultKind::kPredictedLabel:
      throw std::out_of_range("input" + found + "predicted " + labels + postscript);
    case FaultKind::kBinaryTarget:
      message = "target" + found + "an integer dense target must be 0 or 1." + skip;
      break;
    case FaultKind::kProbabilityTarget: message = "target" + found + probabilities + skip; break;
    case FaultKind::kVoxelWeight:
      message = "voxel_weight" + found + "weights must be finite and in [0, inf).";
      break;
    case FaultKind::kBinaryInput:
      message = "input" + found + "predicted labels must be 0 or 1.";
      break;
    default: message = "input" + found + probabilities + " Is it a logit?";
  }
  throw std::runtime_error(message + postscript);
}

}  // namespace voxloss::ops
