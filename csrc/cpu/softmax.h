// The passes over a tile's rows that every softmax kernel makes.
#pragma once

#include "cpu/stage.h"

namespace voxloss::cpu::VOX_ISA {

// Raises top[i] to the greatest of `count` rows.
template <class Real>
VOX_INLINE void raise_top(Rows<const Real> x, int count, int voxels, Real* top) {
  constexpr int kWidth = kLanes<Real>;
  for (int i = 0; i < voxels; i += 2 * kWidth) {
    Vec<Real> left = load(top + i), right = load(top + i + kWidth);
    for (int c = 0; c < count; ++c) {
      left = larger(left, load(x[c] + i));
      right = larger(right, load(x[c] + i + kWidth));
    }
    store(top + i, left);
    store(top + i + kWidth, right);
  }
}

// Adds exp(x - top) to `partition`, and hands each vector to use(i, e).
template <class Real, class Use>
VOX_INLINE void exponentiate_row(const Real* x, const Real* top, int voxels, Real* partition,
                                 Use use) {
  constexpr int kWidth = kLanes<Real>;
  for (int64_t i = 0; i < voxels; i += 2 * kWidth) {
    const Vec<Real> left = VectorMath<Real>::exp(load(x + i) - load(top + i));
    const Vec<Real> right = VectorMath<Real>::exp(load(x + i + kWidth) - load(top + i + kWidth));
    store(partition + i, load(partition + i) + left);
    store(partition + i + kWidth, load(partition + i + kWidth) + right);
    use(i, left);
    use(i + kWidth, right);
  }
}

// Moves `pending` into `total`, and leaves there what rounding kept out (Kahan's summation). A
// plain running float would stall over millions of classes.
template <class Real>
VOX_INLINE void absorb(Real* pending, Real* total, int voxels) {
  for (int i = 0; i < voxels; i += kLanes<Real>) {
    const Vec<Real> before = load(total + i), after = before + load(pending + i);
    store(pending + i, load(pending + i) - (after - before));
    store(total + i, after);
  }
}

}  // namespace voxloss::cpu::VOX_ISA
