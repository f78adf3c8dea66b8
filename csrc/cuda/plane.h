// The target and the map along one (sample, class) plane, for kernels that treat classes apart.
#pragma once

#include "core/element.h"
#include "cuda/fast_math.h"
#include "cuda/lanes.h"

namespace voxloss::cuda {

// With kAnyTarget false, the target must be dense.
template <class Real, class Lanes, bool kAnyTarget = true>
struct Plane {
  static constexpr int kCount = Lanes::kCount;

  const Problem& problem;
  int64_t sample, cls;
  Factor<Real, Lanes> map;

  VOX_DEVICE Plane(const Problem& posed, int64_t row)
      : problem(posed),
        sample(row / problem.classes),
        cls(row - sample * problem.classes),
        map(problem.voxel_weight, sample, cls) {}

  VOX_DEVICE Raw<kCount> fetch_target(const Lanes& lanes) const {
    return lanes.fetch(problem.target, row_offset(problem.target, sample, cls));
  }

  // Each element's target and checked weight. Missing elements come out as ignored.
  VOX_DEVICE void read(const Lanes& lanes, const Raw<kCount>& raw_target, Real (&t)[kCount],
                       Real (&v)[kCount], bool (&ignored)[kCount]) const {
    const Operand& target = problem.target;

    map.read(lanes, v);
    if (!kAnyTarget || problem.dense) {
      const auto rule = DenseRule<Real>::of(problem);
      decode_values<Lanes>(target.dtype, raw_target, t);
      VOX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        v[i] = lanes.has(i) ? dense_weight(v[i], t[i], rule) : 0;
        ignored[i] = !lanes.has(i) | (t[i] == rule.ignored);
      }
    } else {
      int32_t codes[kCount];
      decode_labels(lanes, target.dtype, raw_target, problem.rule, codes);
      VOX_UNROLL
      for (int i = 0; i < kCount; ++i) {
        t[i] = codes[i] == static_cast<int32_t>(cls) ? 1 : 0;
        v[i] = labelled_weight(v[i], codes[i]);
        ignored[i] = codes[i] == kIgnoredLabel;
      }
    }
  }
};

}  // namespace voxloss::cuda
