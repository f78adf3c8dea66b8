// Between one row of a tile and an operand of any dtype and strides. The dtype is looked at once a
// row, so kernels are compiled for the computing type alone.
#pragma once

#include "cpu/tile.h"

#define VOX_NOINLINE __attribute__((noinline))

namespace voxloss::cpu::VOX_ISA {

template <class T>
VOX_INLINE void fill(T* to, int begin, int end, T value) {
  for (int i = begin; i < end; ++i) to[i] = value;
}

// `count` is a multiple of the lanes.
template <class Real>
VOX_INLINE void fill_vectors(Real* to, int count, Real value) {
  for (int i = 0; i < count; i += kLanes<Real>) store(to + i, splat(value));
}

template <class Stored, class Real>
VOX_INLINE void widen_run(const Stored* __restrict from, int count, Real* __restrict to) {
  int i = 0;
  if constexpr (std::is_same_v<Stored, Real>) {
    for (; i + kLanes<Real> <= count; i += kLanes<Real>) store(to + i, load(from + i));
  } else if constexpr (std::is_same_v<Stored, Float16> && std::is_same_v<Real, float>) {
#if defined(VOX_AVX2) || defined(VOX_AVX512)
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
#endif
  }
  for (; i < count; ++i) to[i] = static_cast<Real>(widen(from[i]));
}

template <class Stored, class Real>
VOX_INLINE void narrow_run(const Real* __restrict from, int count, Stored* __restrict to) {
  int i = 0;
  if constexpr (std::is_same_v<Stored, Real>) {
    for (; i + kLanes<Real> <= count; i += kLanes<Real>) store(to + i, load(from + i));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
#if defined(VOX_AVX2) || defined(VOX_AVX512)
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
#endif
  }
  for (; i < count; ++i) to[i] = narrow<Stored>(from[i]);
}

// `count` elements of `operand`, `stride` apart.
template <class Real>
VOX_NOINLINE void read_run(const Operand& operand, int64_t offset, int64_t stride, int count,
                           Real* to) {
  visit(operand.dtype, [&](auto tag) {
    const auto* from = operand.at<const typename decltype(tag)::Type>(offset);
    if (stride == 1) return widen_run(from, count, to);
    for (int i = 0; i < count; ++i) to[i] = static_cast<Real>(widen(from[i * stride]));
  });
}

template <class Real>
VOX_NOINLINE void write_run(const Operand& operand, int64_t offset, int64_t stride, int count,
                            const Real* from) {
  visit_floating(operand.dtype, [&](auto tag) {
    using Stored = typename decltype(tag)::Type;
    if constexpr (std::is_same_v<RealFor<Stored>, Real>) {
      Stored* to = operand.at<Stored>(offset);
      if (stride == 1) return narrow_run(from, count, to);
      for (int i = 0; i < count; ++i) to[i * stride] = narrow<Stored>(from[i]);
    }
  });
}

VOX_NOINLINE inline void decode_run(const Operand& labels, int64_t offset, int64_t stride,
                                    int count, const LabelRule& shared_rule, int32_t* codes) {
  visit(labels.dtype, [&](auto tag) {
    const auto* __restrict from = labels.at<const typename decltype(tag)::Type>(offset);
    int32_t* __restrict to = codes;
    const LabelRule rule = shared_rule;
    const int size = count;
    if (stride == 1) {
      for (int i = 0; i < size; ++i) to[i] = label_code(from[i], rule);
    } else {
      for (int i = 0; i < size; ++i) to[i] = label_code(from[i * stride], rule);
    }
  });
}

// Calls run(offset, first, count) for each stretch of a row whose voxels are strides[0] apart.
template <class Run>
VOX_INLINE void for_each_run(const Operand& operand, const Tile& tile, int64_t cls, Run run) {
  for (int first = 0, count = tile.count; first < tile.count; first += count) {
    const int64_t voxel = tile.voxel + first;
    if (operand.rank > 1) {
      const int64_t left = operand.sizes[0] - (operand.first_voxel + voxel) % operand.sizes[0];
      count = static_cast<int>(least<int64_t>(left, tile.count - first));
    }
    run(operand.offset(tile.sample, cls, voxel), first, count);
  }
}

template <class Real>
inline constexpr DType kDTypeOf = sizeof(Real) == 4 ? DType::kFloat32 : DType::kFloat64;

// Whether the operand's memory can serve as a row as it is.
template <class Real>
VOX_INLINE bool is_row(const Operand& operand, const Tile& tile) {
  return operand.dtype == kDTypeOf<Real> && operand.planar() && tile.count == tile.padded;
}

// Copies a row to `to`, padded with 0. An absent operand reads as 1.
template <class Real>
VOX_NOINLINE void copy_row(const Operand& operand, const Tile& tile, int64_t cls, Real* to) {
  if (!operand.present() || operand.uniform()) {
    fill_vectors(to, tile.padded, operand.read_or_one<Real>(operand.offset(tile.sample, cls, 0)));
  } else {
    for_each_run(operand, tile, cls, [&](int64_t offset, int first, int count) {
      read_run(operand, offset, operand.strides[0], count, to + first);
    });
  }
  fill(to, tile.count, tile.padded, Real{0});
}

// A row of the operand: in place where it can be, else copied to `buffer`.
template <class Real>
VOX_INLINE const Real* read_row(const Operand& operand, const Tile& tile, int64_t cls,
                                Real* buffer) {
  if (is_row<Real>(operand, tile)) {
    return operand.at<const Real>(operand.offset(tile.sample, cls, tile.voxel));
  }
  copy_row(operand, tile, cls, buffer);
  return buffer;
}

template <class Real>
VOX_INLINE void write_row(const Operand& operand, const Tile& tile, int64_t cls, const Real* from) {
  write_run(operand, operand.offset(tile.sample, cls, tile.voxel), operand.strides[0], tile.count,
            from);
}

// The codes of a tile's labels, padded with kIgnoredLabel.
inline void read_codes(const Operand& labels, const Tile& tile, const LabelRule& rule,
                       int32_t* codes) {
  for_each_run(labels, tile, 0, [&](int64_t offset, int first, int count) {
    decode_run(labels, offset, labels.strides[0], count, rule, codes + first);
  });
  fill(codes, tile.count, tile.padded, kIgnoredLabel);
}

}  // namespace voxloss::cpu::VOX_ISA
