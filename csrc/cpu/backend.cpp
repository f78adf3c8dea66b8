#include "cpu/backend.h"

#include "core/finish.h"
#include "cpu/pages.h"
#include "cpu/schedule.h"

namespace voxloss::cpu {
namespace {

template <class Visitor>
void with_real(bool is_double, Visitor visitor) {
  is_double ? visitor(double{}) : visitor(float{});
}

// Publishes the first fault, if the mass is NaN because of one.
bool report_fault(const Suspect& suspect, double mass, Runtime& runtime) {
  if (mass == mass) return false;
  const auto is_fault_at = suspect.problem.is_double() ? is_fault<double> : is_fault<float>;
  for (int code = 0; code < static_cast<int>(FaultKind::kCount); ++code) {
    const auto kind = static_cast<FaultKind>(code);
    for (int64_t index = 0, size = search_size(suspect, kind); index < size; ++index) {
      if (!is_fault_at(suspect, kind, index)) continue;
      describe_fault(suspect, kind, index, runtime.fault_slot->fault);
      runtime.fault_slot->published = runtime.fault_slot->taken + 1;
      return true;
    }
  }
  return false;
}

void reduce(const Routine& routine, const Problem& problem, const Reduction& reduction,
            const Suspect& suspect, Runtime& runtime) {
  with_real(problem.is_double(), [&](auto real) {
    using Real = decltype(real);
    const Totals totals =
        run_tasks(routine, {problem}, runtime, static_cast<Real*>(reduction.sums));
    finish_loss<Real>(reduction, totals.loss, totals.mass);
    report_fault(suspect, totals.mass, runtime);
  });
}

}  // namespace

void CpuBackend::forward(const Problem& problem, const Reduction& reduction, const Suspect& suspect,
                         Runtime& runtime) const {
  prefer_huge_pages(problem);
  reduce(choose_(Work::kForward, {problem}), problem, reduction, suspect, runtime);
}

void CpuBackend::weigh(const Problem& problem, const Reduction& reduction, const Suspect& suspect,
                       Runtime& runtime) const {
  reduce(choose_(Work::kWeigh, {problem}), problem, reduction, suspect, runtime);
}

void CpuBackend::backward(const Problem& problem, const Upstream& upstream,
                          Runtime& runtime) const {
  prefer_huge_pages(problem);
  const Job job{problem, &upstream};
  run_tasks(choose_(Work::kBackward, job), job, runtime);
}

void CpuBackend::ratio(const Ratio& ratio, Runtime&) const {
  with_real(ratio.is_double, [&](auto real) {
    using Real = decltype(real);
    double total = 0;
    for (int64_t item = 0; item < ratio_items(ratio); ++item)
      total += ratio_item<Real>(ratio, item);
    finish_ratio<Real>(ratio, total);
  });
}

void CpuBackend::count(const Counts& counts, const Suspect& suspect, Runtime& runtime) const {
  const Problem& problem = suspect.problem;
  const int64_t cells = problem.classes * (problem.form.uses_softmax() ? problem.classes : 4);
  std::fill_n(counts.confusion, cells, 0);
  const Job job{problem, nullptr, &counts};
  Totals totals = run_tasks(choose_(Work::kCount, job), job, runtime, counts.per_sample);
  if (report_fault(suspect, totals.mass, runtime)) {
    std::fill_n(counts.confusion, cells, 0);
    std::fill_n(counts.per_sample, kOverlapSums * problem.samples * problem.classes, 0);
    totals = {};
  }
  counts.totals[kLossTotal] = totals.loss;
  counts.totals[kMassTotal] = totals.mass;
}

void CpuBackend::predict(const Problem& problem, Runtime& runtime) const {
  run_tasks(choose_(Work::kPredict, {problem}), {problem}, runtime);
}

const std::vector<const Backend*>& backends() {
  static const std::vector<const Backend*> runnable = [] {
    static const CpuBackend plain("baseline", baseline::choose);
    std::vector<const Backend*> found{&plain};
#if defined(__x86_64__)
    static const CpuBackend wider("avx2", avx2::choose), widest("avx512", avx512::choose);
    __builtin_cpu_init();
    // Every processor with these two has F16C too, which older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
    found.push_back(&wider);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      found.push_back(&widest);
    }
#endif
    return found;
  }();
  return runnable;
}

}  // namespace voxloss::cpu
