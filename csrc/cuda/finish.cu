// The second stage of every reduction: from the blocks' partial sums to the results.
#include "core/finish.h"
#include "cuda/fault_search.h"
#include "cuda/launchers.h"

namespace voxloss::cuda {
namespace {

constexpr int kThreads = 256;

// The sum of `count` values, for each of `threads` threads its own share. Several loads are in
// flight at a time, since this step is all latency.
VOX_DEVICE double strided_share(const double* values, int64_t stride, int count, int thread,
                                int threads) {
  constexpr int kBatch = 8;
  double sum = 0;
  VOX_NO_UNROLL
  for (int first = thread; first < count; first += kBatch * threads) {
    double batch[kBatch];
    VOX_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int at = first + i * threads;
      batch[i] = at < count ? load(values + at * stride) : 0;
    }
    VOX_UNROLL
    for (int i = 0; i < kBatch; ++i) sum += batch[i];
  }
  return sum;
}

struct Totals {
  double loss, mass;

  VOX_DEVICE static Totals of(const Partials& partials, const BlockSum& block_sum) {
    const int blocks = partials.split.blocks;
    if (blocks == 0) return {0, 0};
    const double loss = strided_share(partials.totals, 2, blocks, thread_index(), kThreads);
    const double mass = strided_share(partials.totals + 1, 2, blocks, thread_index(), kThreads);
    return {block_sum(loss), block_sum(mass)};
  }
};

// Block 0 finishes the loss. In the others, each warp adds up overlap sums.
template <class Real>
struct FinishForward {
  static constexpr int kMaxThreads = kThreads;
  static constexpr int kMinBlocks = 1;
  static constexpr int kWarps = kThreads / kWarpSize;

  Partials partials;
  Reduction reduction;
  FaultSearch search;
  BlockSum block_sum;

  VOX_INLINE int overlap_sums() const {
    // If blocks shared rows, there are few enough sums for an int.
    const int64_t sums = partials.split.rows * kOverlapSums * partials.width;
    return partials.overlaps_are_final() ? 0 : static_cast<int>(sums);
  }

  VOX_DEVICE void run() const {
    if (block_index() > 0) return add_overlaps();
    const Totals totals = Totals::of(partials, block_sum);
    if (thread_index() == 0) finish_loss<Real>(reduction, totals.loss, totals.mass);
    if (totals.mass != totals.mass) search.run<Real>();
  }

  VOX_DEVICE void add_overlaps() const {
    const int width = static_cast<int>(partials.width);
    const int lane = thread_index() % kWarpSize;
    for (int at = (block_index() - 1) * kWarps + thread_index() / kWarpSize; at < overlap_sums();
         at += (block_count() - 1) * kWarps) {
      const double total = lane_sum(strided_share(partials.overlaps + at, overlap_sums(),
                                                  partials.split.spans, lane, kWarpSize));
      const int line = at / width;
      if (lane == 0) {
        partials.store_sum<Real>(line / kOverlapSums, line % kOverlapSums, at % width, total);
      }
    }
  }
};

template <class Real>
struct FinishCounts {
  static constexpr int kMaxThreads = kThreads;
  static constexpr int kMinBlocks = 1;

  Partials partials;
  Counts counts;
  FaultSearch search;
  BlockSum block_sum;

  VOX_DEVICE void run() const {
    Totals totals = Totals::of(partials, block_sum);
    if (totals.mass != totals.mass && search.run<Real>()) {
      totals = {0, 0};
      clear(counts.confusion, confusion_size(search.suspect.problem));
      clear(counts.per_sample, per_sample_size(search.suspect.problem));
    }
    if (thread_index() != 0) return;
    store(counts.totals + kLossTotal, totals.loss);
    store(counts.totals + kMassTotal, totals.mass);
  }

  VOX_DEVICE static void clear(int64_t* values, int64_t size) {
    for (int64_t at = thread_index(); at < size; at += kThreads) store(values + at, int64_t{0});
  }
};

// One block does it all, unless there are many scores. Then a grid leaves its sums in `shares`, and
// a second launch adds those.
template <class Real>
struct EvaluateRatio {
  static constexpr int kMaxThreads = kThreads;
  static constexpr int kMinBlocks = 1;

  Ratio ratio;
  BlockSum block_sum;
  double* shares = nullptr;
  int32_t shares_ready = 0;

  VOX_DEVICE void run() const {
    double sum = strided_share(shares, 1, shares_ready, thread_index(), kThreads);
    const int64_t items = shares_ready > 0 ? 0 : ratio_items(ratio);
    for (int64_t item = block_index() * kThreads + thread_index(); item < items;
         item += block_count() * kThreads) {
      sum += ratio_item<Real>(ratio, item);
    }
    sum = block_sum(sum);
    if (thread_index() != 0) return;
    if (block_count() > 1) return store(shares + block_index(), sum);
    finish_ratio<Real>(ratio, sum);
  }
};

template <class Visitor>
void visit_real(bool is_double, Visitor visitor) {
  is_double ? visitor(double{}) : visitor(float{});
}

}  // namespace

void finish_forward(const Partials& partials, const Reduction& reduction, const Suspect& suspect,
                    Runtime& runtime) {
  visit_real(suspect.problem.is_double(), [&](auto real) {
    SharedLayout layout;
    FinishForward<decltype(real)> kernel{
        partials, reduction, FaultSearch::plan(layout, kThreads, suspect, runtime), {}};
    kernel.block_sum.plan(layout, kThreads);
    const int blocks = 1 + least(ceil_div(kernel.overlap_sums(), kernel.kWarps), block_budget());
    launch(kernel, {blocks, kThreads, layout.bytes()}, runtime.stream);
  });
}

void finish_counts(const Partials& partials, const Counts& counts, const Suspect& suspect,
                   Runtime& runtime) {
  visit_real(suspect.problem.is_double(), [&](auto real) {
    SharedLayout layout;
    FinishCounts<decltype(real)> kernel{
        partials, counts, FaultSearch::plan(layout, kThreads, suspect, runtime), {}};
    kernel.block_sum.plan(layout, kThreads);
    launch(kernel, {1, kThreads, layout.bytes()}, runtime.stream);
  });
}

void evaluate_ratio(const Ratio& ratio, Runtime& runtime) {
  visit_real(ratio.is_double, [&](auto real) {
    SharedLayout layout;
    EvaluateRatio<decltype(real)> kernel{ratio, {}};
    kernel.block_sum.plan(layout, kThreads);
    const auto blocks =
        static_cast<int>(least<int64_t>(ratio_items(ratio) / (4 * kThreads), block_budget()));
    if (blocks > 1) {
      kernel.shares = static_cast<double*>(runtime.scratch(blocks * sizeof(double)));
      launch(kernel, {blocks, kThreads, layout.bytes()}, runtime.stream);
      kernel.shares_ready = blocks;
    }
    launch(kernel, {1, kThreads, layout.bytes()}, runtime.stream);
  });
}

}  // namespace voxloss::cuda
