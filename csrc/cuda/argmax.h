// One streaming pass over a voxel's classes, for scoring and predicting. It keeps nothing per
// class, so it takes any number of them.
#pragma once

#include "core/terms.h"
#include "cuda/fast_math.h"
#include "cuda/stage.h"

namespace voxloss::cuda {

// Lanes is Packed<4> for aligned planar inputs, Loose<4> for any strides, and Loose<1> for
// channels-last voxels so long that they are better staged.
template <class Stored, class Lanes_>
struct ClassScan {
  using T = Stored;
  using Lanes = Lanes_;
  using Real = RealFor<T>;
  static constexpr int kVoxels = Lanes::kCount;
  static constexpr bool kStaged = kVoxels == 1;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = sizeof(T) == 8 ? 2 : 4;
  static constexpr int kTileVoxels = kThreads * kVoxels;
  static constexpr int kBatch = 8;  // Classes whose loads are in flight together.

  Problem problem;
  Stage<T> stage;

  void plan(SharedLayout& layout, const Problem& posed) {
    problem = posed;
    if (kStaged) stage.plan(layout, problem, kTileVoxels);
  }

  struct Winners {
    Real best[kVoxels];
    int32_t cls[kVoxels];
  };

  // For the whole block. Calls visitor(winners so far, first class, x) for each batch of classes.
  // Past the last class, x is -inf.
  template <class Visitor>
  VOX_DEVICE Winners operator()(const Lanes& lanes, int64_t sample, int64_t start,
                                Visitor visitor) const {
    const Operand& input = problem.input;
    const T* row = input.at<T>(row_offset(input, sample));
    const T* source = row + (kStaged ? start : lanes.first) * input.strides[0];
    if constexpr (kStaged) {
      sync_block();
      stage.start_filling(source,
                          static_cast<int>(least<int64_t>(problem.voxels - start, kTileVoxels)));
      finish_copies();
      sync_block();
    }
    Winners winners;
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      winners.best[i] = -kInfinity<Real>;
      winners.cls[i] = 0;
    }
    VOX_NO_UNROLL
    for (auto left = lanes.has(0) ? static_cast<int32_t>(problem.classes) : 0; left > 0;
         left -= kBatch) {
      const int32_t first = static_cast<int32_t>(problem.classes) - left;
      Raw<kVoxels> raw[kBatch] = {};
      VOX_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (k >= left) break;
        if constexpr (kStaged) {
          raw[k].set_single(0, stage.tile.get(stage.index(source, thread_index()) + first + k));
          continue;
        } else if constexpr (Lanes::kStep == 1) {
          lanes.read(source, raw[k]);
        } else {
          lanes.read(source, raw[k], input.strides[0]);
        }
        source += input.class_stride;
      }
      Real x[kBatch][kVoxels];
      VOX_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        VOX_UNROLL
        for (int i = 0; i < kVoxels; ++i) {
          x[k][i] = k < left ? widen(Lanes::template get<T>(raw[k], i)) : -kInfinity<Real>;
          if (!beats(x[k][i], winners.best[i])) continue;
          winners.best[i] = x[k][i];
          winners.cls[i] = first + k;
        }
      }
      visitor(winners, first, x);
    }
    return winners;
  }
};

// Returns launch(Tag<ClassScan<...>>{}) for the scan that suits the input.
template <class Launch>
auto with_class_scan(const Problem& problem, Launch launch) {
  return visit_floating(problem.input.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (!std::is_same_v<T, double>) {
      // Short voxels share their cache lines with the neighbours', and need no staging.
      const int64_t voxel_bytes = problem.classes * sizeof(T);
      if (!problem.input.planar() && voxel_bytes > 32 && voxel_bytes <= 432) {
        return launch(Tag<ClassScan<T, Loose<1>>>{});
      }
      if (packable(problem, 4)) return launch(Tag<ClassScan<T, Packed<4>>>{});
    }
    return launch(Tag<ClassScan<T, Loose<4>>>{});
  });
}

}  // namespace voxloss::cuda
