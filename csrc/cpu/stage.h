// Between several rows of a tile and an operand in either layout.
#pragma once

#include "cpu/transpose.h"

namespace voxloss::cpu::VOX_ISA {

// Classes [first, first + count).
struct Chunk {
  int64_t first;
  int count;
};

// An output this large leaves the caches before anything reads it, so it is better never put there.
// One that replaces the input is there already.
inline bool outgrows_cache(const Problem& problem) {
  const int64_t elements = problem.samples * problem.classes * problem.voxels;
  return elements * size_of(problem.output.dtype) >= (16 << 20) &&
         problem.output.data != problem.input.data;
}

// Rows on their way to the output: a buffer, or the output's own memory.
template <class Real>
struct Destination {
  Rows<Real> rows;
  bool direct, streams;
};

template <class Real>
class Stage {
 public:
  // `buffers` is about how many sets of rows the kernel will take.
  Stage(const Problem& problem, Arena& arena, int buffers = 1)
      : classes_(problem.classes),
        chunk_(static_cast<int>(least<int64_t>(classes_, kMostClassesInTile))),
        tile_(tile_size(problem, buffers)),
        streams_(outgrows_cache(problem)) {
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
    if (is_row<Real>(operand, tile)) return {operand.at<const Real>(offset), operand.class_stride};
    if (!operand.channels_last(classes_)) {
      for (int c = 0; c < chunk.count; ++c) copy_row(operand, tile, chunk.first + c, buffer[c]);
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

  // Where to put rows that are bound for `output`. Call write with the result afterwards.
  Destination<Real> destination(const Operand& output, const Tile& tile, Chunk chunk,
                                Rows<Real> buffer) const {
    if (!is_row<Real>(output, tile)) return {buffer, false, false};
    Real* const first = output.at<Real>(output.offset(tile.sample, chunk.first, tile.voxel));
    const uintptr_t bits = reinterpret_cast<uintptr_t>(first) | output.class_stride * sizeof(Real);
    if (streams_ && bits % 64 != 0) return {buffer, false, false};
    return {{first, output.class_stride}, true, streams_};
  }

  void write(const Operand& output, const Tile& tile, Chunk chunk, Destination<Real> from) const {
    if (from.direct) return;
    const int64_t offset = output.offset(tile.sample, chunk.first, tile.voxel);
    if (output.planar()) {
      for (int c = 0; c < chunk.count; ++c) {
        write_run(output, offset + c * output.class_stride, tile.count, from.rows[c], streams_);
      }
    } else if (!streams_ && in_place(output, tile)) {
      transpose<false>(output.at<Real>(offset), chunk.count, tile.padded, from.rows);
    } else {
      transpose<false>(interleaved_, chunk.count, tile.padded, from.rows);
      for_each_stretch(tile, chunk, [&](int64_t to, int at, int count) {
        write_run(output, offset + to, count, interleaved_ + at, streams_);
      });
    }
  }

  // The one row of an output that has no classes.
  void write_voxels(const Operand& output, const Tile& tile, const Real* row) const {
    write_run(output, output.offset(tile.sample, 0, tile.voxel), tile.count, row, false);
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
  bool streams_;
  Real* interleaved_;
};

}  // namespace voxloss::cpu::VOX_ISA
