// Every form of loss, element by element, for any number of classes.
#pragma once

#include "core/element.h"
#include "cpu/softmax.h"
#include "cpu/targets.h"

namespace voxloss::cpu::VOX_ISA {

// A form that is known at compile time, or one that is not.
template <Term kTerm, Activation kActivation>
struct FixedForm {
  VOX_INLINE Form get() const { return {kTerm, kActivation, Moments::kLinear}; }
};

struct VariableForm {
  Form form;
  VOX_INLINE Form get() const { return form; }
};

// Calls use(a FixedForm) for the common forms in float, and use(a VariableForm) for the rest.
template <class Real, class Use>
VOX_INLINE void specialise(Form form, Use use) {
  if constexpr (std::is_same_v<Real, float>) {
    const auto tries = [&](auto fixed) {
      const bool same = fixed.get().term == form.term && fixed.get().moments == form.moments &&
                        fixed.get().activation == form.activation;
      if (same) use(fixed);
      return same;
    };
    if (tries(FixedForm<Term::kSigmoid, Activation::kOff>{}) ||
        tries(FixedForm<Term::kProbability, Activation::kOff>{}) ||
        tries(FixedForm<Term::kSigmoid, Activation::kSigmoid>{}) ||
        tries(FixedForm<Term::kSoftmax, Activation::kOff>{}) ||
        tries(FixedForm<Term::kSoftmax, Activation::kSoftmax>{})) {
      return;
    }
  }
  use(VariableForm{form});
}

template <class Real>
class AnyLoss {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  AnyLoss(const Problem& problem, Arena& arena)
      : problem_(problem),
        numbers_(Numbers<Real>::of(problem)),
        softmax_(problem.form.uses_softmax()),
        stage_(problem, arena),
        targets_(problem, stage_, arena),
        x_buffer_(stage_.take_rows(arena)),
        e_(stage_.take_rows(arena, softmax_)),
        out_buffer_(stage_.take_rows(arena, problem.output.present())) {
    for (Real** row : {&weight_, &pos_weight_, &upstream_, &top_, &inverse_, &log_partition_,
                       &per_voxel_, &v_, &discard_}) {
      *row = stage_.take_row(arena);
    }
  }

  int tile() const { return stage_.tile(); }
  int64_t least_span() const { return 0; }

  void forward(const Job&, Span span, Partial partial) {
    const bool per_voxel = problem_.output.present() && problem_.form.term == Term::kSoftmax;
    const bool per_element = problem_.output.present() && !per_voxel;
    for (int64_t voxel = span.begin; voxel < span.end; voxel += tile()) {
      const Tile tile = begin_tile(span, voxel, false);
      for_each_chunk(tile, [&](Chunk chunk) {
        const Rows<Real> out = per_element
                                   ? stage_.destination(problem_.output, tile, chunk, out_buffer_)
                                   : Rows<Real>{per_voxel ? per_voxel_ : nullptr, 0};
        for (int c = 0; c < chunk.count; ++c) {
          specialise<Real>(form_of(chunk.first + c), [&](auto form) {
            sum_row(form, row_of(tile, chunk, c), tile.padded, out[c], per_voxel, partial);
          });
        }
        if (per_element) stage_.write(problem_.output, tile, chunk, out);
      });
      if (per_voxel) write_row(problem_.output, tile, 0, per_voxel_);
    }
  }

  void backward(const Job& job, Span span, Partial) {
    const auto shared = SharedUpstream<Real>::of(*job.upstream, problem_.form);
    const auto* d_sums = static_cast<const Real*>(job.upstream->sums);
    const Operand& output = problem_.output;
    if (!problem_.upstream.present()) fill_vectors(upstream_, tile(), shared.scale);
    for (int64_t voxel = span.begin; voxel < span.end; voxel += tile()) {
      const Tile tile = begin_tile(span, voxel, shared.silent);
      const auto differentiate = [&](Chunk chunk, Rows<Real> own, Real* by_log_p) {
        for (int c = 0; c < chunk.count; ++c) {
          const int64_t cls = chunk.first + c;
          const auto d_sum = [&](int sum) {
            return d_sums ? d_sums[(sum * problem_.samples + span.sample) * problem_.classes + cls]
                          : 0;
          };
          const Real* upstream = problem_.upstream.present()
                                     ? read_row(problem_.upstream, tile, cls, upstream_)
                                     : upstream_;
          specialise<Real>(form_of(cls), [&](auto form) {
            differentiate_row(form, row_of(tile, chunk, c), tile.padded, upstream,
                              d_sum(kIntersection), d_sum(kPredicted), own[c], by_log_p);
          });
        }
      };
      // A softmax couples the classes: all must be differentiated before any can be written.
      if (softmax_) {
        for_each_chunk(tile, [&](Chunk chunk) { differentiate(chunk, out_buffer_, per_voxel_); });
      }
      const auto finish = [&](Chunk chunk) {
        const Rows<Real> out = stage_.destination(output, tile, chunk, out_buffer_);
        if (!softmax_ || !stage_.one_chunk()) {
          differentiate(chunk, softmax_ ? out_buffer_ : out, discard_);
        }
        if (softmax_) couple(chunk, tile.padded, out);
        stage_.write(output, tile, chunk, out);
      };
      softmax_&& stage_.one_chunk() ? finish(stage_.chunk_at(0)) : for_each_chunk(tile, finish);
    }
  }

 private:
  // One class of the tile.
  struct Row {
    TargetRow<Real> target;
    const Real *x, *weight, *pos_weight, *e, *top, *inverse, *log_partition;
    Lookahead next_x;

    struct Lanes {
      Element<V> element;
      Sigmoid<V> sigmoid;
      Ints<Real> ignored;
    };

    VOX_INLINE Lanes at(Form form, int i) const {
      next_x.touch(i);
      const auto lanes = target.at(i);
      Element<V> el{load(x + i), lanes.t, lanes.v, load(weight + i), load(pos_weight + i), {}, {}};
      if (form.term == Term::kProbability) el.v = probability_weight(el.v, el.x, el.t);
      if (form.uses_softmax()) {
        el.p = load(e + i) * load(inverse + i);
        el.surprise = load(log_partition + i) - (el.x - load(top + i));
      }
      return {el, form.uses_sigmoid() ? Sigmoid<V>::of(el.x) : Sigmoid<V>{}, lanes.ignored};
    }
  };

  Form form_of(int64_t cls) const {
    Form form = problem_.form;
    if (cls < problem_.first_class) form.term = Term::kOff;
    return form;
  }

  Row row_of(const Tile& tile, Chunk chunk, int c) {
    const int64_t cls = chunk.first + c;
    const auto optional = [&](const Operand& operand, Real* buffer) {
      return operand.present() ? read_row(operand, tile, cls, buffer) : targets_.ones();
    };
    return {targets_.row(tile, chunk, c),
            x_[c],
            optional(problem_.weight, weight_),
            optional(problem_.pos_weight, pos_weight_),
            softmax_ ? e_[c] : nullptr,
            top_,
            inverse_,
            log_partition_,
            Lookahead(problem_.input, problem_.classes, tile, this->tile()).row(cls)};
  }

  // The first of a chunk's rows that is in the softmax.
  int softmax_start(Chunk chunk) const {
    const int64_t skipped = problem_.first_softmax_class() - chunk.first;
    return static_cast<int>(greatest<int64_t>(least<int64_t>(skipped, chunk.count), 0));
  }

  void read_logits(const Tile& tile, Chunk chunk) {
    x_ = stage_.read(problem_.input, tile, chunk, x_buffer_);
  }

  VOX_NOINLINE void exponentiate(const Tile& tile, Chunk chunk, Real* partition) {
    for (int c = softmax_start(chunk); c < chunk.count; ++c) {
      Real* const kept = e_[c];
      exponentiate_row(x_[c], top_, tile.padded, partition,
                       [&](int64_t i, V e) { store(kept + i, e); });
    }
  }

  // With a softmax this finds its partition, and if there is one chunk leaves x_ and e_ ready.
  Tile begin_tile(const Span& span, int64_t voxel, bool silent) {
    const Tile tile = tile_at<Real>(span, voxel, this->tile());
    targets_.begin_tile(tile, silent);
    if (!softmax_) return tile;
    fill_vectors(top_, tile.padded, -kInfinity<Real>);
    for (Real* row : {inverse_, per_voxel_, discard_}) fill_vectors(row, tile.padded, Real{0});
    for (int64_t first = 0; first < problem_.classes; first += stage_.chunk_size()) {
      const Chunk chunk = stage_.chunk_at(first);
      const int start = softmax_start(chunk);
      read_logits(tile, chunk);
      raise_top<Real>({x_[start], x_.pitch}, chunk.count - start, tile.padded, top_);
    }
    if (stage_.one_chunk()) {
      exponentiate(tile, stage_.chunk_at(0), inverse_);
    } else {
      add_up_chunks(tile);
    }
    for (int i = 0; i < tile.padded; i += kWidth) {
      const V partition = load(inverse_ + i);
      store(log_partition_ + i, log_partition(partition));
      store(inverse_ + i, Real{1} / partition);
    }
    return tile;
  }

  void add_up_chunks(const Tile& tile) {
    Real* const pending = log_partition_;
    fill_vectors(pending, tile.padded, Real{0});
    for (int64_t first = 0; first < problem_.classes; first += stage_.chunk_size()) {
      read_logits(tile, stage_.chunk_at(first));
      exponentiate(tile, stage_.chunk_at(first), pending);
      absorb(pending, inverse_, tile.padded);
    }
  }

  template <class Use>
  void for_each_chunk(const Tile& tile, Use use) {
    for (int64_t first = 0; first < problem_.classes; first += stage_.chunk_size()) {
      const Chunk chunk = stage_.chunk_at(first);
      if (!softmax_ || !stage_.one_chunk()) read_logits(tile, chunk);
      if (softmax_ && !stage_.one_chunk()) exponentiate(tile, chunk, discard_);
      targets_.begin_chunk(tile, chunk);
      use(chunk);
    }
  }

  // Each element's loss goes to `out` if that is not null, on top of what is there if `adds`.
  template <class Known>
  VOX_NOINLINE void sum_row(Known known, const Row row, int voxels, Real* out, bool adds,
                            Partial partial) const {
    const Form form = known.get();
    const Numbers<Real> n = numbers_;
    const Mass kind = problem_.mass;
    const int64_t cls = row.target.cls, first_class = problem_.first_class;
    V loss{}, mass{};
    Overlap<V> sums{};
    for (int i = 0; i < voxels; i += kWidth) {
      const auto [el, sigmoid, ignored] = row.at(form, i);
      const V each = element_loss(form, n, el, sigmoid);
      if (out) store(out + i, adds ? load(out + i) + each : each);
      loss += each;
      mass +=
          mass_share(form, kind, el.t, cls, first_class) * mass_of(kind, el.v, el.weight, ignored);
      if (!form.overlaps()) continue;
      const Overlap<V> part = element_overlap(form, el, sigmoid);
      sums.intersection += part.intersection;
      sums.predicted += part.predicted;
      sums.actual += part.actual;
    }
    partial.totals[kLossTotal] += sum_lanes(loss);
    partial.totals[kMassTotal] += sum_lanes(mass);
    if (!form.overlaps()) return;
    partial.sums[kIntersection * problem_.classes + cls] += sum_lanes(sums.intersection);
    partial.sums[kPredicted * problem_.classes + cls] += sum_lanes(sums.predicted);
    partial.sums[kActual * problem_.classes + cls] += sum_lanes(sums.actual);
  }

  template <class Known>
  VOX_NOINLINE void differentiate_row(Known known, const Row row, int voxels, const Real* upstream,
                                      Real d_intersection, Real d_predicted, Real* own,
                                      Real* by_log_p) const {
    const Form form = known.get();
    const Numbers<Real> n = numbers_;
    Real* const v = v_;
    for (int i = 0; i < voxels; i += kWidth) {
      const auto lanes = row.at(form, i);
      const ElementGradient<V> gradient = element_gradient(
          form, n, lanes.element, lanes.sigmoid, load(upstream + i), d_intersection, d_predicted);
      store(own + i, gradient.own);
      if (!form.uses_softmax()) continue;
      store(by_log_p + i, load(by_log_p + i) + gradient.by_log_p);
      store(v + i, lanes.element.v);
    }
  }

  // From each class's own gradient in out_buffer_, and their sum by log p in per_voxel_.
  VOX_NOINLINE void couple(Chunk chunk, int voxels, Rows<Real> out) const {
    const Real *const v = v_, *const inverse = inverse_, *const by_log_p = per_voxel_;
    for (int c = 0, start = softmax_start(chunk); c < chunk.count; ++c) {
      const Real *const own = out_buffer_[c], *const e = e_[c];
      Real* const to = out[c];
      for (int i = 0; i < voxels; i += kWidth) {
        const V shared = c < start ? V{} : load(e + i) * load(inverse + i) * load(by_log_p + i);
        store(to + i, if_counted(load(v + i), load(own + i) - shared));
      }
    }
  }

  const Problem& problem_;
  const Numbers<Real> numbers_;
  const bool softmax_;
  const Stage<Real> stage_;
  Targets<Real> targets_;
  const Rows<Real> x_buffer_, e_, out_buffer_;
  Rows<const Real> x_{};
  Real *weight_, *pos_weight_, *upstream_, *top_, *inverse_, *log_partition_;
  Real* per_voxel_;  // Forward: the unreduced softmax loss. Backward: the sum of by_log_p.
  Real *v_, *discard_;
};

}  // namespace voxloss::cpu::VOX_ISA
