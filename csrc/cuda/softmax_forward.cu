// Softmax against labels: the loss, its mass and the overlap sums, in one read of the logits.
#include "cuda/launchers.h"
#include "cuda/softmax_tile.h"

namespace voxloss::cuda {
namespace {

template <class Tile>
struct SoftmaxForward {
  using Real = typename Tile::Real;
  using Held = typename Tile::Held;
  using PerVoxel = typename Tile::PerVoxel;
  static constexpr int kVoxels = Tile::kVoxels;
  static constexpr int kMaxThreads = Tile::kMaxThreads;
  static constexpr int kMinBlocks = Tile::kMinBlocks;
  // Bounds the rounding error of `columns`, which are plain sums.
  static constexpr int kTilesPerFlush = 16;

  Tile tile;
  Partials partials;
  // [kOverlapSums, classes, width]: a column for each lane, so that the overlap sums take neither
  // registers nor atomics.
  Shared<Real> columns;

  VOX_DEVICE void run() const {
    const Problem& problem = tile.problem;
    const Split& split = partials.split;
    const bool overlaps = problem.form.overlaps();
    if (overlaps) clear_columns();
    const Real weight_sum = tile.load_weights();
    RunningSum<Real> loss, mass;
    for (int64_t sample = split.first_row(); sample < split.rows; sample += split.blocks) {
      const Factor<Real, typename Tile::Lanes> map(problem.voxel_weight, sample);
      int64_t start = split.first_voxel();
      for (bool first = true; start < problem.voxels; first = false) {
        VOX_NO_UNROLL
        for (int i = 0; i < kTilesPerFlush && start < problem.voxels;
             ++i, start += split.stride()) {
          Held held = tile.hold(start);
          tile.read(held, sample, start, map);
          tile.shift(held);
          PerVoxel shortfall = shortfall_of(held);
          tile.exponentiate(held);
          tile.join_slices(held, shortfall, tile.numbers.spread != 0);
          if (overlaps) add_predicted(held);
          // The first slice does what is left per voxel, while the others start their next loads.
          if (thread_index() >= tile.width()) continue;
          if (overlaps) add_labelled(held);
          add_loss(held, shortfall, weight_sum, sample, loss);
          add_mass(held, mass);
        }
        if (overlaps) flush_columns(sample, first, start >= problem.voxels);
      }
    }
    partials.record_totals(tile.block_sum, loss, mass);
  }

  VOX_DEVICE PerVoxel shortfall_of(const Held& held) const {
    PerVoxel shortfall{};
    if (tile.numbers.spread == 0) return shortfall;
    held.for_each_class([&](int k) {
      const Real weight = tile.weights.get(tile.first_class() + k);
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) shortfall[i] += cost(weight, -held.values[k][i]);
    });
    return shortfall;
  }

  VOX_DEVICE void add_loss(const Held& held, const PerVoxel& shortfall, Real weight_sum,
                           int64_t sample, RunningSum<Real>& loss) const {
    const Operand& output = tile.problem.output;
    if (tile.problem.form.term == Term::kOff) return;
    Real losses[kVoxels];
    Real sum = 0;
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      losses[i] = labelled_loss(tile.numbers, held.voxels[i], shortfall[i], weight_sum);
      sum += losses[i];
    }
    loss.add(sum);
    if (output.present() && held.lanes.has(0)) {
      held.lanes.write(output.at<Real>(row_offset(output, sample) + held.lanes.first), losses);
    }
  }

  VOX_DEVICE void add_mass(const Held& held, RunningSum<Real>& mass) const {
    Real sum = 0;
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      const LabelledVoxel<Real>& voxel = held.voxels[i];
      sum += mass_of(tile.problem.mass, voxel.v, voxel.w, held.codes[i] == kIgnoredLabel);
    }
    mass.add(sum);
  }

  VOX_DEVICE int column(int sum, int cls) const {
    return ((sum * tile.classes + cls) << tile.width_log2) + tile.lane();
  }

  VOX_DEVICE void add_predicted(const Held& held) const {
    Real scale[kVoxels];
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      scale[i] = Math<Real>::divide(held.voxels[i].v, held.voxels[i].partition);
    }
    held.for_each_class([&](int k) {
      const int at = column(kPredicted, tile.first_class() + k);
      Real sum = 0;
      VOX_UNROLL
      for (int i = 0; i < kVoxels; ++i) {
        if (held.voxels[i].v != 0) sum += held.values[k][i] * scale[i];
      }
      columns.add(at, sum);
    });
  }

  VOX_DEVICE void add_labelled(const Held& held) const {
    VOX_UNROLL
    for (int i = 0; i < kVoxels; ++i) {
      const LabelledVoxel<Real>& voxel = held.voxels[i];
      columns.add(column(kIntersection, held.label(i)), if_counted(voxel.v, voxel.v * voxel.p()));
      columns.add(column(kActual, held.label(i)), voxel.v);
    }
  }

  VOX_DEVICE void clear_columns() const {
    const int size = kOverlapSums * tile.classes * tile.width();
    for (int at = thread_index(); at < size; at += block_size()) columns.set(at, 0);
  }

  // Each thread empties whole lines of `columns`, from a start that keeps lanes in different banks.
  VOX_DEVICE void flush_columns(int64_t sample, bool first, bool last) const {
    sync_block();
    VOX_NO_UNROLL
    for (int line = thread_index(); line < kOverlapSums * tile.classes; line += block_size()) {
      RunningSum<Real> total;
      VOX_NO_UNROLL
      for (int lane = 0; lane < tile.width(); lane += 4) {
        Real four[4];
        VOX_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int at = (line << tile.width_log2) + ((line + lane + i) & (tile.width() - 1));
          four[i] = columns.get(at);
          columns.set(at, 0);
        }
        total.add((four[0] + four[1]) + (four[2] + four[3]));
      }
      const int sum = (line >= tile.classes) + (line >= 2 * tile.classes);
      partials.record_overlap<Real>(sample, sum, line - sum * tile.classes, total.total(), first,
                                    last);
    }
    sync_block();
  }
};

}  // namespace

std::optional<Partials> try_softmax_forward(const Problem& problem, void* sums, Runtime& runtime) {
  std::optional<Partials> partials;
  with_softmax_tile(problem, [&](auto tag) {
    SoftmaxForward<typename decltype(tag)::Type> kernel{};
    const int64_t width = problem.form.overlaps() ? problem.classes : 0;
    SharedLayout layout;
    kernel.tile.plan(layout, problem);
    layout.place(kernel.columns, kOverlapSums * width * kernel.tile.width());
    if (!layout.fits()) return false;
    partials = kernel.partials = Partials::of(problem.samples, problem.voxels,
                                              kernel.tile.tile_voxels(), width, sums, runtime);
    launch(kernel, {partials->split.blocks, kernel.tile.threads(), layout.bytes()}, runtime.stream);
    return true;
  });
  return partials;
}

}  // namespace voxloss::cuda
