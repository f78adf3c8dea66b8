// The functions that formulas are written in. This is the version for one float or double; the CPU
// back end specialises Math for its vectors. Arithmetic, comparisons, &, | and ?: work on both.
#pragma once

#include <math.h>

#include "core/dtype.h"

namespace voxloss {

template <class V>
struct Math {
  using Real = V;

  static VOX_INLINE V splat(Real x) { return x; }
  static VOX_INLINE bool any(bool mask) { return mask; }
  static VOX_INLINE V abs(V x) { return ::fabs(x); }
  // Which of the two a NaN yields is unspecified.
  static VOX_INLINE V max(V a, V b) { return ::fmax(a, b); }
  static VOX_INLINE V divide(V a, V b) { return a / b; }
  // The ranges below are all that formulas rely on. Each function passes NaN through.
  static VOX_INLINE V exp(V x) { return ::exp(x); }      // [-inf, 0]
  static VOX_INLINE V log(V x) { return ::log(x); }      // [0, 2^32]
  static VOX_INLINE V log1p(V x) { return ::log1p(x); }  // (-1, 2^32]
};

}  // namespace voxloss
