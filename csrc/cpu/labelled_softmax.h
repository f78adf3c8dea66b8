// Softmax losses against labels: one exp for each logit in each pass, and the rest per voxel.
#pragma once

#include "core/terms.h"
#include "cpu/softmax.h"

namespace voxloss::cpu::VOX_ISA {

// A value for each class, in the form that look_up needs.
template <class Real>
class ClassTable {
 public:
  ClassTable(int64_t classes, Arena& arena)
      : classes_(static_cast<int>(classes)), memory_(arena.take<Real>(classes + 2 * kMargin)) {}

  template <class ValueOf>
  void fill_with(ValueOf value_of) {
    fill(memory_, 0, classes_ + 2 * kMargin, Real{0});
    for (int c = 0; c < classes_; ++c) memory_[kMargin + c] = value_of(c);
  }

  VOX_INLINE Real operator[](int cls) const { return memory_[kMargin + cls]; }
  VOX_INLINE Vec<Real> of(const int32_t* codes) const {
    return look_up(memory_ + kMargin, classes_, codes);
  }

 private:
  static constexpr int kMargin = 16;
  int classes_;
  Real* memory_;
};

template <class Real>
class LabelledSoftmax {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  // Up to here, comparing each label with each class beats going to the label's row voxel by voxel.
  static constexpr int kFewClasses = 2 * kWidth;
  // Neighbours often share a label. Separate bins keep their additions from waiting on each other.
  static constexpr int kBinsPerClass = 4;
  using Bin = VectorOf<double, 2>::Type;  // Intersection and actual.

 public:
  LabelledSoftmax(const Problem& problem, Arena& arena)
      : problem_(problem),
        numbers_(Numbers<Real>::of(problem)),
        classes_(static_cast<int>(problem.classes)),
        stage_(problem, arena),
        weight_(classes_, arena),
        d_intersection_(classes_, arena),
        work_(stage_.take_rows(arena)),
        codes_(arena.take<int32_t>(tile())),
        bins_(arena.take<Bin>((classes_ - kBadLabel) * kBinsPerClass)) {
    for (Real** row : {&map_, &upstream_, &top_, &picked_, &partition_, &extra_, &v_, &common_,
                       &per_predicted_, &per_weight_, &spike_}) {
      *row = stage_.take_row(arena);
    }
  }

  int tile() const { return stage_.tile(); }
  int64_t least_span() const { return 4 * tile(); }

  void forward(const Job&, Span span, Partial partial) {
    const bool overlaps = problem_.form.overlaps();
    const bool binned = overlaps && classes_ > kFewClasses;
    read_weights();
    if (binned) fill(bins_, 0, (classes_ - kBadLabel) * kBinsPerClass, Bin{});
    for (int64_t voxel = span.begin; voxel < span.end; voxel += tile()) {
      const Tile tile = tile_at<Real>(span, voxel, this->tile());
      const Rows<const Real> x = read_tile(tile);
      if (numbers_.spread != 0) add_shortfalls(x, tile.padded);
      overlaps ? exponentiate<true, false>(x, tile) : exponentiate<false, false>(x, tile);
      is_plain() ? sum_losses<true>(tile, partial) : sum_losses<false>(tile, partial);
      if (overlaps) sum_overlap(tile.padded, partial.sums);
    }
    for (int c = 0; binned && c < classes_; ++c) {
      for (int k = 0; k < kBinsPerClass; ++k) {
        const Bin bin = bins_[(c - kBadLabel) * kBinsPerClass + k];
        partial.sums[kIntersection * classes_ + c] += bin[0];
        partial.sums[kActual * classes_ + c] += bin[1];
      }
    }
  }

  void backward(const Job& job, Span span, Partial) {
    const auto shared = SharedUpstream<Real>::of(*job.upstream, problem_.form);
    const bool overlaps = problem_.form.overlaps();
    read_weights();
    if (overlaps) {
      const Real* d_sums = static_cast<const Real*>(job.upstream->sums) + span.sample * classes_;
      const int64_t plane = problem_.samples * classes_;
      d_intersection_.fill_with([&](int c) { return d_sums[kIntersection * plane + c]; });
      d_predicted_ = d_sums + kPredicted * plane;
    }
    for (int64_t voxel = span.begin; voxel < span.end; voxel += tile()) {
      const Tile tile = tile_at<Real>(span, voxel, this->tile());
      const Rows<const Real> x = read_tile(tile);
      if (overlaps) {
        fill_vectors(extra_, tile.padded, Real{0});
        exponentiate<true, true>(x, tile);
        weigh_voxels<false, true>(tile, shared);
      } else {
        exponentiate<true, false>(x, tile);
        is_plain() ? weigh_voxels<true, false>(tile, shared)
                   : weigh_voxels<false, false>(tile, shared);
      }
      const Rows<Real> out = stage_.destination(problem_.output, tile, all(), work_);
      if (numbers_.spread != 0) {
        overlaps ? write_gradient<true, true>(out, tile) : write_gradient<false, true>(out, tile);
      } else {
        overlaps ? write_gradient<true, false>(out, tile) : write_gradient<false, false>(out, tile);
      }
      stage_.write(problem_.output, tile, all(), out);
    }
  }

 private:
  Chunk all() const { return {0, classes_}; }

  // Plain cross-entropy gets copies of the per-voxel loops in which the options are constants.
  bool is_plain() const { return numbers_.gamma == 0 && numbers_.spread == 0; }
  template <bool kPlain>
  VOX_INLINE Numbers<Real> numbers() const {
    return kPlain ? Numbers<Real>{1, 0, 0, 1, 1} : numbers_;
  }

  void read_weights() {
    const Operand& weight = problem_.weight;
    weight_.fill_with([&](int c) { return weight.read_or_one<Real>(c * weight.class_stride); });
    double sum = 0;
    for (int c = 0; c < classes_; ++c) sum += weight_[c];
    weight_sum_ = numbers_.spread != 0 ? static_cast<Real>(sum) : 0;
  }

  // Leaves the codes, the map, each voxel's greatest logit and its label's logit.
  VOX_NOINLINE Rows<const Real> read_tile(const Tile& tile) {
    read_codes(problem_.target, tile, problem_.rule, codes_);
    map_row_ = read_row(problem_.voxel_weight, tile, 0, map_);
    const Rows<const Real> x = stage_.read(problem_.input, tile, all(), work_);
    const int classes = classes_, voxels = tile.padded;
    const int32_t* const codes = codes_;
    Real *const top = top_, *const picked = picked_;
    if (classes > kFewClasses) {
      fill_vectors(top, voxels, -kInfinity<Real>);
      raise_top(x, classes, voxels, top);
      for (int i = 0; i < voxels; ++i) picked[i] = x[greatest(codes[i], 0)][i];
      return x;
    }
    for (int i = 0; i < voxels; i += 2 * kWidth) {
      Ints<Real> code[2];
      V highest[2], chosen[2];
      for (int k = 0; k < 2; ++k) {
        code[k] = load_codes<Real>(codes + i + k * kWidth);
        highest[k] = chosen[k] = load(x[0] + i + k * kWidth);
      }
      Ints<Real> cls{};
      for (int c = 1; c < classes; ++c) {
        cls += 1;
        for (int k = 0; k < 2; ++k) {
          const V logit = load(x[c] + i + k * kWidth);
          highest[k] = larger(highest[k], logit);
          chosen[k] = code[k] == cls ? logit : chosen[k];
        }
      }
      for (int k = 0; k < 2; ++k) {
        store(top + i + k * kWidth, highest[k]);
        store(picked + i + k * kWidth, chosen[k]);
      }
    }
    return x;
  }

  VOX_NOINLINE void add_shortfalls(Rows<const Real> x, int voxels) {
    for (int i = 0; i < voxels; i += kWidth) {
      const V top = load(top_ + i);
      V shortfall{};
      for (int c = 0; c < classes_; ++c) shortfall += cost(splat(weight_[c]), top - load(x[c] + i));
      store(extra_ + i, shortfall);
    }
  }

  // Leaves the partition; with kKeep, e in work_; with kDot, the sum of e * d_predicted in extra_.
  template <bool kKeep, bool kDot>
  VOX_NOINLINE void exponentiate(Rows<const Real> x, const Tile& tile) {
    const Lookahead next(problem_.input, classes_, tile, this->tile());
    Real* const dot = extra_;
    fill_vectors(partition_, tile.padded, Real{0});
    for (int c = 0; c < classes_; ++c) {
      const Lookahead ahead = next.row(c);
      Real* const kept = work_[c];
      const V d_predicted = splat(kDot ? d_predicted_[c] : 0);
      exponentiate_row(x[c], top_, tile.padded, partition_, [&](int64_t i, V e) {
        ahead.touch(i);
        if (kKeep) store(kept + i, e);
        if (kDot) store(dot + i, load(dot + i) + e * d_predicted);
      });
    }
  }

  // The rows that the per-voxel loops read, as locals: stores could alias the members.
  struct Voxels {
    const int32_t* codes;
    const Real *map, *top, *picked, *partition;
    ClassTable<Real> weight;
    Lookahead next_labels, next_map;

    VOX_INLINE LabelledVoxel<V> at(int i) const {
      next_labels.touch(i);
      next_map.touch(i);
      return {labelled_weight(load(map + i), load_codes<Real>(codes + i)), weight.of(codes + i),
              load(picked + i) - load(top + i), load(partition + i)};
    }
  };

  VOX_INLINE Voxels voxels_of(const Tile& tile) const {
    return {codes_,
            map_row_,
            top_,
            picked_,
            partition_,
            weight_,
            Lookahead(problem_.target, 1, tile, this->tile()),
            Lookahead(problem_.voxel_weight, 1, tile, this->tile())};
  }

  // A voxel that does not count has coefficients of 0, but 0 * NaN is NaN. Where that can happen,
  // which is rarely, clearing its column of e spares the loops over classes a mask.
  VOX_NOINLINE void hide_uncounted(int voxels) {
    for (int i = 0; i < voxels; ++i) {
      if (v_[i] != 0 || partition_[i] == partition_[i]) continue;
      for (int c = 0; c < classes_; ++c) work_[c][i] = 0;
    }
  }

  template <bool kPlain>
  VOX_NOINLINE void sum_losses(const Tile& tile, Partial partial) {
    const Voxels voxels = voxels_of(tile);
    const Numbers<Real> n = numbers<kPlain>();
    const Mass kind = problem_.mass;
    const Real weight_sum = weight_sum_;
    Real *const losses = spike_, *const v = v_, *const shortfall = extra_;
    V loss{}, mass{};
    for (int i = 0; i < tile.padded; i += kWidth) {
      const LabelledVoxel<V> voxel = voxels.at(i);
      const V each = labelled_loss(n, voxel, n.spread != 0 ? load(shortfall + i) : V{}, weight_sum);
      store(losses + i, each);
      store(v + i, voxel.v);
      loss += each;
      mass += mass_of(kind, voxel.v, voxel.w, load_codes<Real>(voxels.codes + i) == kIgnoredLabel);
    }
    partial.totals[kLossTotal] += sum_lanes(loss);
    partial.totals[kMassTotal] += sum_lanes(mass);
    if (problem_.output.present()) write_row(problem_.output, tile, 0, losses);
  }

  VOX_NOINLINE void sum_overlap(int voxels, double* sums) {
    const int classes = classes_;
    const int32_t* const codes = codes_;
    const Real* const v = v_;
    Real* const share = per_predicted_;
    Ints<Real> spoilt{};
    for (int i = 0; i < voxels; i += kWidth) {
      const V partition = load(partition_ + i), weight = load(v + i);
      store(share + i, if_counted(weight, weight / partition));
      spoilt |= partition != partition;
    }
    if (any_lane(spoilt)) hide_uncounted(voxels);

    for (int c = 0; c < classes; ++c) {
      const Real* const e = work_[c];
      V predicted[2] = {}, intersection[2] = {}, actual[2] = {};
      const bool few = classes <= kFewClasses;
      for (int i = 0; i < voxels; i += 2 * kWidth) {
        for (int k = 0; k < 2; ++k) {
          const int at = i + k * kWidth;
          const V vp = load(e + at) * load(share + at);
          predicted[k] += vp;
          if (!few) continue;
          const Ints<Real> mine = load_codes<Real>(codes + at) == c;
          intersection[k] += mine ? vp : V{};
          actual[k] += mine ? load(v + at) : V{};
        }
      }
      sums[kPredicted * classes + c] += sum_lanes(predicted[0] + predicted[1]);
      if (!few) continue;
      sums[kIntersection * classes + c] += sum_lanes(intersection[0] + intersection[1]);
      sums[kActual * classes + c] += sum_lanes(actual[0] + actual[1]);
    }
    if (classes <= kFewClasses) return;
    const Rows<Real> e = work_;
    Bin* const bins = bins_ - kBadLabel * kBinsPerClass;
    for (int i = 0; i < voxels; ++i) {
      const Real vp = e[greatest(codes[i], 0)][i] * share[i];
      bins[codes[i] * kBinsPerClass + i % kBinsPerClass] += Bin{vp, v[i]};
    }
  }

  // Leaves each voxel's LabelledGradient.
  template <bool kPlain, bool kOverlaps>
  VOX_NOINLINE void weigh_voxels(const Tile& tile, SharedUpstream<Real> shared) {
    if (shared.silent) {
      fill_vectors(map_, tile.padded, Real{0});
      map_row_ = map_;
    }
    const Voxels voxels = voxels_of(tile);
    const Numbers<Real> n = numbers<kPlain>();
    const Real weight_sum = weight_sum_;
    const ClassTable<Real> d_intersection = d_intersection_;
    const Real* const each =
        problem_.upstream.present() ? read_row(problem_.upstream, tile, 0, upstream_) : nullptr;
    Real *const v = v_, *const dot = extra_, *const common = common_, *const spike = spike_;
    Real *const per_predicted = per_predicted_, *const per_weight = per_weight_;
    Ints<Real> spoilt{};
    for (int i = 0; i < tile.padded; i += kWidth) {
      const LabelledVoxel<V> voxel = voxels.at(i);
      const LabelledGradient<V> gradient = labelled_gradient(
          n, kOverlaps, voxel, each ? load(each + i) : splat(shared.scale), weight_sum,
          kOverlaps ? d_intersection.of(voxels.codes + i) : V{}, kOverlaps ? load(dot + i) : V{});
      store(v + i, voxel.v);
      store(common + i, if_counted(voxel.v, gradient.common));
      store(spike + i, if_counted(voxel.v, gradient.spike));
      if (kOverlaps) store(per_predicted + i, if_counted(voxel.v, gradient.per_predicted));
      if (n.spread != 0) store(per_weight + i, if_counted(voxel.v, gradient.per_weight));
      spoilt |= voxel.partition != voxel.partition;
    }
    if (any_lane(spoilt)) hide_uncounted(tile.padded);
  }

  template <bool kOverlaps, bool kSmooths>
  VOX_NOINLINE void write_gradient(Rows<Real> out, const Tile& tile) {
    const int32_t* const codes = codes_;
    const Real *const common = common_, *const spike = spike_;
    const Real *const per_predicted = per_predicted_, *const per_weight = per_weight_;
    const int voxels = tile.padded;
    static const int nt = getenv("NT") ? atoi(getenv("NT")) : 0;
    const bool streams =
        nt && out.first != work_.first && uintptr_t(out.first) % 64 == 0 && out.pitch % 16 == 0;
    for (int c = 0; c < classes_; ++c) {
      const Real* const e = work_[c];
      Real* const to = out[c];
      const V d_predicted = splat(kOverlaps ? d_predicted_[c] : 0), weight = splat(weight_[c]);
#pragma GCC unroll 2
      for (int i = 0; i < voxels; i += kWidth) {
        V factor = load(common + i);
        V offset = load_codes<Real>(codes + i) == c ? load(spike + i) : V{};
        if (kOverlaps) factor += load(per_predicted + i) * d_predicted;
        if (kSmooths) offset += load(per_weight + i) * weight;
        if (streams)
          stream(to + i, load(e + i) * factor + offset);
        else
          store(to + i, load(e + i) * factor + offset);
      }
    }
  }

  const Problem& problem_;
  const Numbers<Real> numbers_;
  const int classes_;
  const Stage<Real> stage_;
  ClassTable<Real> weight_, d_intersection_;
  const Real* d_predicted_ = nullptr;
  Real weight_sum_ = 0;
  const Rows<Real> work_;  // The logits if they must be copied, then e, then perhaps the gradient.
  int32_t* const codes_;
  Bin* const bins_;
  const Real* map_row_ = nullptr;
  Real *map_, *upstream_, *top_, *picked_, *partition_, *extra_, *v_;
  Real *common_, *per_predicted_, *per_weight_, *spike_;
};

}  // namespace voxloss::cpu::VOX_ISA
