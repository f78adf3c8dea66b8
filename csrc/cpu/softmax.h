// The passes over a tile's rows that every softmax kernel makes.
#pragma once

#include "cpu/stage.h"

namespace voxloss::cpu::VOX_ISA {

// Raises top[i] to the greatest of `count` rows.
template <class Real>
VOX_INLINE void raise_top(Rows<const Real> x, int count, int voxels, Real* top) {
  // A few rows at a time. Classes often lie a power of two apart, and then a walk across all of
  // them misses the TLB and L1 at every step.
  for (int c = 0; c < count; c += 4) {
    const Real *const first = x[c], *const last = x[least(c + 3, count - 1)];
    const Real *const second = x[least(c + 1, count - 1)], *const third =
                                                               x[least(c + 2, count - 1)];
    for (int64_t i = 0; i < voxels; i += kLanes<Real>) {
      const Vec<Real> highest = larger(larger(load(first + i), load(second + i)),
                                       larger(load(third + i), load(last + i)));
      store(top + i, larger(highest, load(top + i)));
    }
  }
}

// picked[i] = x[codes[i]][i], and something harmless for a negative code.
template <class Real>
VOX_INLINE void pick(Rows<const Real> x, int classes, int voxels, const int32_t* codes,
                     Real* picked) {
  if (classes > kLanes<Real>) {
    for (int64_t i = 0; i < voxels; ++i) picked[i] = x[greatest(codes[i], 0)][i];
    return;
  }
  const Real* so_far = x[0];
  for (int c = least(1, classes - 1); c < classes; ++c, so_far = picked) {
    for (int64_t i = 0; i < voxels; i += kLanes<Real>) {
      const Vec<Real> own = load(x[c] + i), other = load(so_far + i);
      store(picked + i, load_codes<Real>(codes + i) == c ? own : other);
    }
  }
}

// Adds e = exp(x - top) of `count` rows to `partition`, while it prefetches `next`. With kKeep it
// stores e in `kept`, which may be x. With kDot it adds e * factors[row] to `dot`.
template <bool kKeep, bool kDot = false, class Real>
VOX_NOINLINE void exponentiate_rows(Rows<const Real> x, int count, int voxels, const Real* top,
                                    Lookahead next, Real* partition, Rows<Real> kept = {},
                                    const Real* factors = nullptr, Real* dot = nullptr) {
  constexpr int kWidth = kLanes<Real>;
  for (int c = 0; c < count; ++c) {
    const Lookahead ahead = next.row(c);
    const Vec<Real> factor = splat(kDot ? factors[c] : 0);
    for (int64_t i = 0; i < voxels; i += 2 * kWidth) {
      ahead.touch(i);
      if (kVectorBytes == 64) ahead.touch(i + kWidth);
      // Both before any store, so that their chains of dependent steps can overlap.
      const Vec<Real> pair[2] = {
          VectorMath<Real>::exp(load(x[c] + i) - load(top + i)),
          VectorMath<Real>::exp(load(x[c] + i + kWidth) - load(top + i + kWidth))};
      for (int k = 0; k < 2; ++k) {
        const int64_t at = i + k * kWidth;
        store(partition + at, load(partition + at) + pair[k]);
        if (kKeep) store(kept[c] + at, pair[k]);
        if (kDot) store(dot + at, load(dot + at) + pair[k] * factor);
      }
    }
  }
}

// Whether a sum over classes should be absorbed after this one.
VOX_INLINE bool ends_block(int64_t cls, int64_t classes) {
  return cls % 8 == 7 || cls == classes - 1;
}

// Moves `pending` into `total`, and leaves there what rounding kept out (Kahan's summation). A
// plain running float loses digits over hundreds of classes, and stalls over millions.
template <class Real>
VOX_INLINE void absorb(Real* pending, Real* total, int voxels) {
  for (int64_t i = 0; i < voxels; i += kLanes<Real>) {
    const Vec<Real> before = load(total + i), after = before + load(pending + i);
    const Vec<Real> left_out = load(pending + i) - (after - before);
    store(pending + i, VectorMath<Real>::abs(after) < kInfinity<Real> ? left_out : Vec<Real>{});
    store(total + i, after);
  }
}

}  // namespace voxloss::cpu::VOX_ISA
