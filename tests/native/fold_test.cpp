// Folding axes may reorder a problem's elements, but each must keep its operands.
#include "core/fold.h"

#include <algorithm>
#include <array>

#include "check.h"
#include "random_problem.h"

namespace voxloss::test {
namespace {

using Offsets = std::array<int64_t, 7>;

std::vector<Offsets> elements_of(const Problem& p) {
  std::vector<Offsets> elements;
  for_each_element(p.samples, p.classes, p.voxels, [&](auto n, auto c, auto voxel) {
    Offsets& offsets = elements.emplace_back();
    auto next = offsets.begin();
    for (const Operand* operand :
         {&p.input, &p.target, &p.voxel_weight, &p.weight, &p.pos_weight, &p.upstream, &p.output}) {
      *next++ = operand->present() ? operand->offset(n, c, voxel) : -1;
    }
  });
  std::sort(elements.begin(), elements.end());
  return elements;
}

void test_random_problems() {
  int changed = 0;
  for (uint32_t seed = 0; seed < 300; ++seed) {
    const RandomProblem random(seed, Task::kLoss);
    Problem problem = random.problem();
    problem.upstream = random.upstream;
    problem.output = random.gradient;
    const Problem result = folded(problem);
    CHECK(result.input.planar() || result.input.channels_last(result.classes));
    if (problem.form.uses_softmax() || !problem.dense) CHECK(result.classes == problem.classes);
    if (problem.form.overlaps()) CHECK(result.voxels == problem.voxels);
    if (result.voxels == problem.voxels) continue;
    CHECK(elements_of(result) == elements_of(problem));
    ++changed;
  }
  CHECK(changed >= 20);
}

Operand view(int64_t sample_stride, int64_t class_stride, int64_t voxels, int64_t voxel_stride) {
  static float storage;
  Operand operand{&storage, DType::kFloat32, 0, sample_stride, class_stride};
  append_axis(operand, voxels, voxel_stride);
  close_axes(operand);
  return operand;
}

void test_what_must_fold() {
  Problem binary;
  binary.samples = 2, binary.classes = 3, binary.voxels = 100;
  binary.form.term = Term::kSigmoid;
  binary.dense = true;
  binary.input = binary.target = view(300, 100, 100, 1);
  CHECK(folded(binary).voxels == 600 && folded(binary).input.planar());
  binary.input = binary.target = view(300, 1, 100, 3);
  CHECK(folded(binary).voxels == 600 && folded(binary).input.planar());

  Problem table;
  table.samples = 50, table.classes = 7;
  table.form.term = Term::kSoftmax;
  table.input = view(7, 1, 1, 1);
  table.target = view(1, 0, 1, 1);
  CHECK(folded(table).voxels == 50 && folded(table).input.channels_last(7));
}

}  // namespace
}  // namespace voxloss::test

int main() {
  return run_test([] {
    voxloss::test::test_random_problems();
    voxloss::test::test_what_must_fold();
  });
}
