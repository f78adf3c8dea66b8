// A channels-last tile on its way through shared memory. In global memory it is one gapless run,
// which the block copies in whole packs; threads then pick out their voxels' classes.
#pragma once

#include "cuda/lanes.h"

namespace voxloss::cuda {

template <class T>
struct Stage {
  static constexpr int kPerPack = kPackBytes / sizeof(T);

  Shared<T> tile;
  int32_t classes = 0;
  int32_t pitch = 0;        // From one voxel to the next.
  uint32_t voxel_rate = 0;  // 2^32 / packs per voxel if voxels are padded, else 0.

  void plan(SharedLayout& layout, const Problem& problem, int voxels) {
    const auto aligned = [&](const Operand& operand) {
      return !operand.channels_last(problem.classes) ||
             rows_aligned(operand, problem.samples, 1, kPackBytes);
    };
    // Lanes read one class of neighbouring voxels. Where a voxel is an even number of packs they
    // would crowd into a few banks, so one more pack makes it odd.
    classes = pitch = static_cast<int32_t>(problem.classes);
    if (classes % (2 * kPerPack) == 0 && aligned(problem.input) && aligned(problem.output)) {
      pitch += kPerPack;
      voxel_rate = static_cast<uint32_t>(ceil_div<int64_t>(int64_t{1} << 32, classes / kPerPack));
    }
    layout.place(tile, int64_t{voxels} * pitch + kPerPack);
  }

  // Where class 0 of a voxel is, for a tile that begins at `start` in global memory. The tile keeps
  // its misalignment, so that packs are aligned on both sides.
  VOX_DEVICE int index(const T* start, int voxel) const { return skew(start) + voxel * pitch; }

  // For the whole block. The tile is there after finish_copies() and a barrier.
  VOX_DEVICE void start_filling(const T* start, int voxels) const {
    walk(
        start, voxels,
        [&](int from, int to) { start_copy(tile.region, tile.byte(to), start + from); },
        [&](int from, int to) { tile.set(to, load(start + from)); });
  }

  VOX_DEVICE void drain(T* start, int voxels) const {
    using Whole = Pack<uint32_t, kPackBytes / 4>;
    walk(
        start, voxels,
        [&](int to, int from) {
          store(reinterpret_cast<Whole*>(start + to),
                shared_load<Whole>(tile.region, tile.byte(from)));
        },
        [&](int to, int from) { store(start + to, tile.get(from)); });
  }

 private:
  VOX_DEVICE static int skew(const T* start) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(start) % kPackBytes / sizeof(T));
  }

  // Calls move(global index, shared index) for each whole pack, and each element outside them.
  template <class MovePack, class MoveOne>
  VOX_DEVICE void walk(const T* start, int voxels, MovePack move_pack, MoveOne move_one) const {
    const int size = voxels * classes;
    const int head = least(size, -skew(start) & (kPerPack - 1));
    const int packs = (size - head) / kPerPack;
    VOX_NO_UNROLL
    for (int pack = thread_index(); pack < packs; pack += block_size()) {
      const auto pads = static_cast<int>(uint64_t{voxel_rate} * static_cast<uint32_t>(pack) >> 32);
      const int at = head + pack * kPerPack;
      move_pack(at, skew(start) + at + pads * kPerPack);
    }
    const int at = thread_index() + (thread_index() < head ? 0 : packs * kPerPack);
    if (at < size) move_one(at, skew(start) + at);
  }
};

}  // namespace voxloss::cuda
