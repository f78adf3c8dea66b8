// The argmax over classes.
#include "cuda/argmax.h"
#include "cuda/launchers.h"

namespace voxloss::cuda {
namespace {

template <class Scan>
struct Predict {
  using Lanes = typename Scan::Lanes;
  static constexpr int kMaxThreads = Scan::kThreads;
  static constexpr int kMinBlocks = Scan::kMinBlocks;

  Scan scan;
  Split split;

  VOX_DEVICE void run() const {
    const Problem& problem = scan.problem;
    for (int64_t sample = split.first_row(); sample < split.rows; sample += split.blocks) {
      VOX_NO_UNROLL
      for (int64_t start = split.first_voxel(); start < problem.voxels; start += split.stride()) {
        const Lanes lanes(start, thread_index(), problem.voxels);
        const auto winners = scan(lanes, sample, start, [](const auto&...) {});
        visit_size(problem.output.dtype, [&](auto tag) {
          using Label = typename decltype(tag)::Type;
          Label* labels =
              problem.output.at<Label>(row_offset(problem.output, sample) + lanes.first);
          VOX_UNROLL
          for (int i = 0; i < Lanes::kCount; ++i) {
            if (lanes.has(i)) store(labels + i * Lanes::kStep, static_cast<Label>(winners.cls[i]));
          }
        });
      }
    }
  }
};

}  // namespace

void predict_labels(const Problem& problem, Runtime& runtime) {
  with_class_scan(problem, [&](auto tag) {
    using Scan = typename decltype(tag)::Type;
    Predict<Scan> kernel{{}, Split::of(problem.samples, problem.voxels, Scan::kTileVoxels)};
    SharedLayout layout;
    kernel.scan.plan(layout, problem);
    launch(kernel, {kernel.split.blocks, Scan::kThreads, layout.bytes()}, runtime.stream);
  });
}

}  // namespace voxloss::cuda
