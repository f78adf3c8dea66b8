// What forward and backward share for softmax against labels.
//
// A thread keeps up to kClasses classes of a few voxels in registers, so each logit is read once
// and costs one exp. Where there are more classes, the block is cut into slices of whole warps.
// They hold different classes of the same voxels, and exchange maxima and then sums.
#pragma once

#include "core/terms.h"
#include "cuda/stage.h"
#include "cuda/sums.h"

namespace voxloss::cuda {

enum class Access { kPacked, kLoose, kChannelsLast };

template <class Stored, int kClassesPerThread, int kVoxelsPerThread, Access kHow>
struct SoftmaxTile {
  using T = Stored;
  using Real = RealFor<T>;
  using M = Math<Real>;
  static constexpr int kClasses = kClassesPerThread;
  static constexpr int kVoxels = kVoxelsPerThread;
  static constexpr bool kStaged = kHow == Access::kChannelsLast;
  using Lanes = std::conditional_t<kHow == Access::kPacked, Packed<kVoxels>, Loose<kVoxels>>;
  using PerVoxel = Pack<Real, kVoxels>;

  static constexpr int kMaxSlices = 8;
  static constexpr int kMaxThreads = kMaxSlices * kWarpSize;
  // That is 80 or 128 registers for floats.
  static constexpr int kMinBlocks = sizeof(Real) == 8 ? 1 : kClasses * kVoxels <= 16 ? 3 : 2;

  Problem problem;
  Numbers<Real> numbers;
  int32_t classes;
  int32_t slices;
  int32_t slice_classes;
  int32_t width_log2;  // Of a slice, in threads.
  Shared<Real> weights;
  Shared<PerVoxel> maxima, partitions, extras;  // By thread.
  Shared<Real> picks;                           // By voxel.
  Stage<T> stage;
  BlockSum block_sum;

  void plan(SharedLayout& layout, const Problem& posed) {
    problem = posed;
    numbers = Numbers<Real>::of(problem);
    classes = static_cast<int32_t>(problem.classes);
    slices = ceil_div(classes, kClasses);
    slice_classes = ceil_div(classes, slices);
    width_log2 = slices == 1 ? 7 : slices == 2 ? 6 : 5;
    layout.place(weights, classes);
    if (slices > 1) {
      for (auto* exchange : {&maxima, &partitions, &extras}) layout.place(*exchange, threads());
      layout.place(picks, tile_voxels());
    }
    if (kStaged) stage.plan(layout, problem, tile_voxels());
    block_sum.plan(layout, threads());
  }

  VOX_INLINE int width() const { return 1 << width_log2; }
  VOX_INLINE int threads() const { return slices * width(); }
  VOX_INLINE int tile_voxels() const { return width() * kVoxels; }

  VOX_DEVICE int lane() const { return thread_index() & (width() - 1); }
  VOX_DEVICE int first_class() const { return (thread_index() >> width_log2) * slice_classes; }

  // Fills `weights`, and returns their sum if smoothing needs it.
  VOX_DEVICE Real load_weights() const {
    double sum = 0;
    for (int cls = thread_index(); cls < classes; cls += block_size()) {
      const Real weight = read_or_one<Real>(problem.weight, cls * problem.weight.class_stride);
      weights.set(cls, weight);
      sum += weight;
    }
    sync_block();
    return numbers.spread != 0 ? static_cast<Real>(block_sum(sum)) : 0;
  }

  // What a thread holds of a tile.
  struct Held {
    Lanes lanes;
    int count;                       // Of classes: 0 past the row's end.
    Real values[kClasses][kVoxels];  // x, then x - max x, then exp of that.
    int32_t codes[kVoxels];
    LabelledVoxel<Real> voxels[kVoxels];

    // A safe index. A voxel without a class has weight 0 or NaN, so any class will do.
    VOX_DEVICE int label(int i) const { return greatest(codes[i], 0); }

    // Calls visitor(k) for each class, unrolled so that `values` stays in registers.
    template <class Visitor>
    VOX_DEVICE void for_each_class(Visitor visitor) const {
      VOX_UNROLL
      for (int k = 0; k < kClasses; ++k) {
        if (k >= count) break;
        visitor(k);
      }
    }
  };

  VOX_DEVICE Held hold(int64_t start) const {
    Held held{Lanes(start, lane(), problem.voxels), 0, {}, {}, {}};
    if (held.lanes.has(0)) held.count = least(slice_classes, classes - first_class());
    return held;
  }

  // Where a channels-last tile begins, and how many voxels it has.
  VOX_DEVICE T* staged_start(const Operand& operand, int64_t sample, int64_t start) const {
    return operand.at<T>(row_offset(operand, sample) + start * classes);
  }
  VOX_DEVICE int staged_voxels(int64_t start) const {
    return static_cast<int>(least<int64_t>(problem.voxels - start, tile_voxels()));
  }
  VOX_DEVICE int staged_index(const T* tile_start, int i) const {
    return stage.index(tile_start, Lanes::place(lane()) + i * Lanes::kStep) + first_class();
  }

  // Reads logits, labels and the map, with every load in flight before the first is used.
  VOX_DEVICE void read(Held& held, int64_t sample, int64_t start,
                       const Factor<Real, Lanes>& map) const {
    const Lanes& lanes = held.lanes;
    const T* source;
    if constexpr (kStaged) {
      source = staged_start(problem.input, sample, start);
      sync_block();
      stage.start_filling(source, staged_voxels(start));
    }
    const auto raw_labels = lanes.fetch(problem.target, row_offset(problem.target, sample));
    const auto raw_map = map.fetch(lanes);
    Raw<kVoxels> raw[kClasses];
    if constexpr (!kStaged) {
      source = problem.input.at<T>(row_offset(problem.input, sample, first_class()) + lanes.first);
      held.for_each_class([&](int k) {
        lanes.read(source, raw[k]);
        source += problem.input.class_stride;
      });
    }

    Real v[kVoxels];
    decode_labels(lanes, problem.target.dtype, raw_labels, problem.rule, held.codes);
    map.decode(raw_map, v);
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      held.voxels[i].v = labelled_weight(v[i], held.codes[i]);
      held.voxels[i].w = weights.get(held.label(i));
    }

    int at[kVoxels];
    if constexpr (kStaged) {
      finish_copies();
      sync_block();
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) at[i] = staged_index(source, lanes.has(i) ? i : 0);
    }
    held.for_each_class([&](int k) {
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) {
        held.values[k][i] =
            widen(kStaged ? stage.tile.get(at[i] + k) : Lanes::template get<T>(raw[k], i));
      }
    });
  }

  // Subtracts each voxel's greatest logit, and picks out the label's if this slice has it.
  VOX_DEVICE void shift(Held& held) const {
    PerVoxel max;
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) max[i] = -kInfinity<Real>;
    held.for_each_class([&](int k) {
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) max[i] = M::max(max[i], held.values[k][i]);
    });
    if (slices > 1) {
      maxima.set(thread_index(), max);
      sync_block();
      max = across_slices(maxima, [](Real a, Real b) { return M::max(a, b); });
    }
    held.for_each_class([&](int k) {
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) {
        held.values[k][i] -= max[i];
        if (own_label(held, i) == k) held.voxels[i].shifted = held.values[k][i];
      }
    });
  }

  VOX_DEVICE void exponentiate(Held& held) const {
    held.for_each_class([&](int k) {
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) {
        held.values[k][i] = M::exp(held.values[k][i]);
        held.voxels[i].partition += held.values[k][i];
      }
    });
  }

  // Completes each voxel with the other slices' classes, and likewise one more sum if `with_extra`.
  // The barriers here and in shift() also keep each exchange apart from the next tile's.
  VOX_DEVICE void join_slices(Held& held, PerVoxel& extra, bool with_extra) const {
    if (slices == 1) return;
    PerVoxel partition;
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      partition[i] = held.voxels[i].partition;
      if (static_cast<uint32_t>(own_label(held, i)) < static_cast<uint32_t>(slice_classes)) {
        picks.set(i * width() + lane(), held.voxels[i].shifted);
      }
    }
    partitions.set(thread_index(), partition);
    if (with_extra) extras.set(thread_index(), extra);
    sync_block();
    const auto add = [](Real a, Real b) { return a + b; };
    partition = across_slices(partitions, add);
    if (with_extra) extra = across_slices(extras, add);
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      held.voxels[i].partition = partition[i];
      held.voxels[i].shifted = picks.get(i * width() + lane());
    }
  }

  // The label as an index into Held::values.
  VOX_DEVICE int own_label(const Held& held, int i) const { return held.label(i) - first_class(); }

 private:
  template <class Combine>
  VOX_DEVICE PerVoxel across_slices(Shared<PerVoxel> exchange, Combine combine) const {
    PerVoxel result = exchange.get(lane());
    VOX_NO_UNROLL
    for (int thread = lane() + width(); thread < block_size(); thread += width()) {
      const PerVoxel other = exchange.get(thread);
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) result[i] = combine(result[i], other[i]);
    }
    return result;
  }
};

// Returns launch(Tag<SoftmaxTile<...>>{}) for the tile that suits the problem, or false if none
// does.
template <class T, int kClasses, int kVoxels, class Launch>
bool with_softmax_access(const Problem& problem, Launch launch) {
  using LooseTile = SoftmaxTile<T, kClasses, least(kVoxels, 4), Access::kLoose>;
  if (problem.classes > kClasses * LooseTile::kMaxSlices) return false;
  if (!problem.input.planar()) {
    return launch(Tag<SoftmaxTile<T, kClasses, least(kVoxels, 4), Access::kChannelsLast>>{});
  }
  if (!packable(problem, kVoxels)) return launch(Tag<LooseTile>{});
  return launch(Tag<SoftmaxTile<T, kClasses, kVoxels, Access::kPacked>>{});
}

template <class Launch>
bool with_softmax_tile(const Problem& problem, Launch launch) {
  return problem.is_labelled_softmax() && visit_floating(problem.input.dtype, [&](auto tag) {
           using T = typename decltype(tag)::Type;
           if constexpr (std::is_same_v<T, double>) {
             return with_softmax_access<T, 16, 2>(problem, launch);
           } else {
             constexpr int kPack = kPackBytes / sizeof(T);
             if (problem.classes <= 4) return with_softmax_access<T, 4, kPack>(problem, launch);
             if (problem.classes <= 128) return with_softmax_access<T, 16, 4>(problem, launch);
             return with_softmax_access<T, 32, 2>(problem, launch);
           }
         });
}

}  // namespace voxloss::cuda
