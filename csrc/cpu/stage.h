// Between several rows of a tile and an operand in either layout.
#pragma once

#include "cpu/transpose.h"

namespace voxloss::cpu::VOX_ISA {

// Classes [first, first + count).
struct Chunk {
  int64_t first;
  int count;
};

template <class Real>
class Stage {
 public:
  Stage(const Problem& problem, Arena& arena)
      : classes_(problem.classes),
        chunk_(static_cast<int>(least<int64_t>(classes_, kMostClassesInTile))),
        tile_(tile_size(problem)) {
    const bool transposes =
        problem.input.channels_last(classes_) || problem.target.channels_last(classes_);
    interleaved_ = arena.take<Real>(transposes ? chunk_ * tile_ : 0);
  }

  int tile() const { return tile_; }
  int chunk_size() const { return chunk_; }
  bool one_chunk() const { return chunk_ == classes_; }
  Chunk chunk_at(int64_t first) const {
    return {first, static_cast<int>(least<int64_t>(chunk_, classes_ - first))};
  }

  Real* take_row(Arena& arena) const { return arena.take<Real>(tile_); }

  // An extra cache line keeps the rows out of each other's cache sets.
  Rows<Real> take_rows(Arena& arena, bool needed = true) const {
    const int64_t pitch = tile_ + 64 / sizeof(Real);
    return {arena.take<Real>(needed ? chunk_ * pitch : 0), pitch};
  }

  // The chunk's rows, from row 0 on: in place where they can be, else copied to `buffer`.
  Rows<const Real> read(const Operand& operand, const Tile& tile, Chunk chunk,
                        Rows<Real> buffer) const {
    const int64_t offset = operand.offset(tile.sample, chunk.first, tile.voxel);
    static const int direct = getenv("DI") ? atoi(getenv("DI")) : 1000;
    if (chunk.count <= direct && is_row<Real>(operand, tile))
      return {operand.at<const Real>(offset), operand.class_stride};
    if (!operand.channels_last(classes_)) {
      for (int c = 0; c < chunk.count; ++c) copy_row(operand, tile, chunk.first + c, buffer[c]);
    } else if (chunk.count == 1) {
      copy_row(operand, tile, chunk.first, buffer[0]);
    } else if (in_place(operand, tile)) {
      transpose<true>(operand.at<Real>(offset), chunk.count, tile.padded, buffer);
    } else {
      for_each_stretch(tile, chunk, [&](int64_t from, int to, int count) {
        read_run(operand, offset + from, 1, count, interleaved_ + to);
      });
      fill(interleaved_, tile.count * chunk.count, tile.padded * chunk.count, Real{0});
      transpose<true>(interleaved_, chunk.count, tile.padded, buffer);
    }
    return {buffer.first, buffer.pitch};
  }

  // Where to put rows that are bound for `operand`. Call write with the result afterwards.
  Rows<Real> destination(const Operand& operand, const Tile& tile, Chunk chunk,
                         Rows<Real> buffer) const {
    if (!is_row<Real>(operand, tile)) return buffer;
    const int64_t offset = operand.offset(tile.sample, chunk.first, tile.voxel);
    return {operand.at<Real>(offset), operand.class_stride};
  }

  void write(const Operand& operand, const Tile& tile, Chunk chunk, Rows<Real> rows) const {
    if (is_row<Real>(operand, tile)) return;
    const int64_t offset = operand.offset(tile.sample, chunk.first, tile.voxel);
    if (!operand.channels_last(classes_) || chunk.count == 1) {
      for (int c = 0; c < chunk.count; ++c) write_row(operand, tile, chunk.first + c, rows[c]);
    } else if (in_place(operand, tile)) {
      transpose<false>(operand.at<Real>(offset), chunk.count, tile.padded, rows);
    } else {
      transpose<false>(interleaved_, chunk.count, tile.padded, rows);
      for_each_stretch(tile, chunk, [&](int64_t to, int from, int count) {
        write_run(operand, offset + to, 1, count, interleaved_ + from);
      });
    }
  }

 private:
  bool in_place(const Operand& operand, const Tile& tile) const {
    return operand.dtype == kDTypeOf<Real> && tile.count == tile.padded && one_chunk();
  }

  // Calls copy(offset in a channels-last operand, offset in interleaved_, count).
  template <class Copy>
  void for_each_stretch(const Tile& tile, Chunk chunk, Copy copy) const {
    if (one_chunk()) return copy(0, 0, tile.count * chunk.count);
    for (int i = 0; i < tile.count; ++i) copy(i * classes_, i * chunk.count, chunk.count);
  }

  int64_t classes_;
  int chunk_, tile_;
  Real* interleaved_;
};

}  // namespace voxloss::cpu::VOX_ISA
